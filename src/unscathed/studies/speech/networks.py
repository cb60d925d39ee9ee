"""Training the speech study's networks: each stage once, saved as it finishes."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from unscathed.campaigns.executors.execution import Execution
from unscathed.campaigns.store import written
from unscathed.data.dataset import Dataset
from unscathed.data.seen.records import SeenRows
from unscathed.formats.model_file import read_model, to_bytes
from unscathed.models.encoders import Standardiser
from unscathed.models.evaluator import Evaluator
from unscathed.models.model import Model
from unscathed.studies.speech.settings import CONVENTIONAL, DEPLOYED, SpeechStudy
from unscathed.support import files
from unscathed.support.errors import reading
from unscathed.support.progress import advance
from unscathed.training.aware import Aware
from unscathed.training.checkpoints import Checkpointer, checkpoint_files
from unscathed.training.fixed_point.recipe import Recipe
from unscathed.training.fixed_point.stages import Stages
from unscathed.training.fixed_point.trainer import FixedPoint
from unscathed.training.methods import remembering
from unscathed.training.trainer import TrainingSet

_STAGES = {
    "pretrained": "Pre-training",
    "float": "Fine-tuning",
    "direct": "Quantising",
    "retrained": "Retraining",
}
_QUANTISED = ("direct", "retrained")
# Float inputs for this many frames take 56 MB.
_SCORED_AT_ONCE = 2**15


class Entry(NamedTuple):
    """One network of the study."""

    stage: str
    width: int
    method: str = CONVENTIONAL
    levels: int = DEPLOYED[0]
    bits: int = DEPLOYED[1]

    def __str__(self) -> str:
        method = "" if self.stage == "pretrained" else f"-{self.method}"
        grid = f"-m{self.levels}-b{self.bits}" if self.stage in _QUANTISED else ""
        return f"{self.width}{method}-{self.stage}{grid}"

    @property
    def file(self) -> str:
        """Where the result folder keeps its model."""
        return f"models/{self}.safetensors"

    @property
    def errors_file(self) -> str:
        """Where it keeps the wrong frames and the scored frames of each test recording."""
        return f"models/{self}.errors.json"

    @property
    def levels_file(self) -> str:
        """Where it keeps how often the hidden neurons output each level."""
        return f"models/{self}.levels.json"

    @property
    def needs(self) -> list["Entry"]:
        """The networks that this one is made from."""
        real = Entry("float", self.width, self.method)
        return {
            "pretrained": [],
            "float": [Entry("pretrained", self.width)],
            "direct": [real],
            "retrained": [real, self._replace(stage="direct")],
        }[self.stage]


def entries(study: SpeechStudy, execution: Execution | None = None) -> list[Entry]:
    """Every network, or those of one shard, after those that it needs.

    Shards divide the retrained networks. Each trains for itself the earlier stages that its own need.
    """
    last = [Entry("retrained", *network) for network in reversed(study.networks)]
    last += [Entry("retrained", study.widest, CONVENTIONAL, *c) for c in product(study.levels, study.signal_bits)]
    found = [entry for number, entry in enumerate(dict.fromkeys(last)) if not execution or execution.owns(number)]
    for entry in found:
        found += [need for need in entry.needs if need not in found]
    return sorted(found, key=lambda entry: list(_STAGES).index(entry.stage))


def read_measured(folder: Path, name: str) -> Any:
    """What a JSON file beside a model holds, or None if it is not there as it was written."""
    with reading(folder / name, "list of counts"):
        return json.loads((folder / name).read_bytes()) if written.is_ours(folder, name) else None


@dataclass(frozen=True)
class StudyTraining:
    """What all of a study's training shares."""

    study: SpeechStudy
    data: Dataset
    out: Path
    device: str = "cpu"

    def load(self, entry: Entry) -> Model:
        with reading(self.out / entry.file, "model file"):
            return read_model(self.out / entry.file)

    @cached_property
    def test(self) -> Dataset:
        return self.data.take(self.data.split()[1])

    def train_all(self, execution: Execution) -> None:
        """Train what the folder lacks. Networks of one stage train side by side, each on one thread."""
        missing = [entry for entry in entries(self.study, execution) if not written.is_ours(self.out, entry.file)]
        if not missing:
            return
        with execution.executor(self, "processes" if self.device == "cpu" else "inline") as executor:
            for stage, title in _STAGES.items():
                wave = [entry for entry in missing if entry.stage == stage]
                needed = {need: self.load(need) for need in {need for entry in wave for need in entry.needs}}
                tasks = [(entry, [needed[need] for need in entry.needs]) for entry in wave]
                advance(title, 0, len(tasks))
                for done, (entry, model) in enumerate(executor.map(_train, tasks), 1):
                    written.write(self.out, entry.file, to_bytes(model))
                    advance(title, done, len(tasks))
        for entry in missing:
            files.remove(checkpoint_files(self.out / "checkpoints" / str(entry)), within=self.out)

    def measure(self, entry: Entry, execution: Execution) -> None:
        """Count a network's errors on the test frames, unless the folder holds them."""
        if not written.is_ours(self.out, entry.errors_file):
            with execution.on_device(self) as on_device:
                errors = on_device(StudyTraining.errors, self.load(entry))
            written.write(self.out, entry.errors_file, json.dumps(errors))

    def errors(self, model: Model) -> dict[str, list[int]]:
        """For each test recording: the frames that the model gets wrong, and all frames."""
        wrong, starts = [], []
        for rows in np.array_split(np.arange(len(self.test)), -(-len(self.test) // _SCORED_AT_ONCE)):
            evaluator = Evaluator(model, self.test.take(rows), device=self.device)
            wrong += [batch.clean_scores == 0 for batch in evaluator.batches()]
            starts += [batch.inputs.bounds[batch.inputs.rows, 0] for batch in evaluator.data.batches()]
        _, recording, frames = np.unique(np.concatenate(starts), return_inverse=True, return_counts=True)
        counts = np.bincount(recording, np.concatenate(wrong)).astype(int)
        return {"wrong": counts.tolist(), "frames": frames.tolist()}

    def count_levels(self, entry: Entry, frames: Dataset) -> None:
        model: Any = self.load(entry)
        counts = model.network.level_counts(model.prepare(frames.X))
        written.write(self.out, entry.levels_file, json.dumps(counts.tolist()))


def _train(shared: StudyTraining, task: tuple[Entry, list[Model]]) -> tuple[Entry, Model]:
    (entry, parents), study, data = task, shared.study, shared.data
    own = {"width": entry.width, "levels": entry.levels, "signal_bits": entry.bits, "device": shared.device}
    trainer = FixedPoint().set_params(**study.training, **study.methods[entry.method], **own)
    rows = data.split()[0]
    classes, y = np.unique(data.y[rows], return_inverse=True)
    # A cluster's worker can keep checkpoints only where it sees the result folder.
    checkpointer = Checkpointer(study.seed, shared.out / "checkpoints" / str(entry) if shared.out.is_dir() else None)
    training = TrainingSet(
        data.X[rows], y, len(classes), Aware.parse(trainer.aware) if trainer.aware else None, checkpointer
    )
    encoder: Any = parents[0].encoder if parents else Standardiser.fit(training.X)
    stages = Stages(training, Recipe.suiting(len(y), trainer.get_params()), encoder)
    make: Any = {
        "pretrained": stages.pretrained,
        "float": stages.fine_tuned,
        "direct": stages.direct,
        "retrained": stages.retrained,
    }[entry.stage]
    network = make(*(parent.network for parent in parents))
    encoder = stages.integer_encoder if entry.stage in _QUANTISED else encoder
    name = trainer.method + ("+aware" if trainer.aware else "")
    if parents:
        return entry, replace(parents[0], network=network, method=name, encoder=encoder)
    model = Model(
        network, name, tuple(classes.tolist()), encoder=encoder, seen=(SeenRows.of(training.X, data.y[rows]),)
    )
    return entry, remembering(model, data, 0)
