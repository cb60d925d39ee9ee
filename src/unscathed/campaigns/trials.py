"""The trials of one network: which there are, and running a chunk of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from unscathed.analysis.curves import axis_of
from unscathed.campaigns.store.tables import line
from unscathed.engines.network import Network
from unscathed.faults.base import Fault, FaultLike, as_fault
from unscathed.faults.damage import Damage
from unscathed.models.evaluator import Evaluator
from unscathed.support import limits
from unscathed.support.errors import InputError, check_count, check_number
from unscathed.support.identity import digest, stream

SEPARATOR = " | "
_WORK_A_CHUNK = 1e10
_LARGEST_CHUNK = 250
# A stream is read once for a chunk, so its chunks have up to so many trials, while their damages stay this small.
_TRIALS_A_PASS, _SITES_A_PASS = 25, 2**27


class Subject(NamedTuple):
    """Which network a trial is of."""

    data: str
    split: int
    method: str
    network: int


class TrialChunk(NamedTuple):
    """Trials `start` to `stop` at one `level`, which is a rate or a count.

    Those in `done` are drawn and run with the rest, but not reported.
    """

    only: str
    level: float
    start: int
    stop: int
    done: tuple[int, ...] = ()

    @property
    def new(self) -> int:
        return self.stop - self.start - len(self.done)


# The ascending numbers of the trials that each network has at each selection and level.
Done = dict[tuple, np.ndarray]


def selection(only: str | Sequence[str] | None) -> str:
    """Glob patterns as the `only` column holds them."""
    return only or "" if only is None or isinstance(only, str) else SEPARATOR.join(only)


def patterns(only: str) -> list[str]:
    return only.split(SEPARATOR) if only else []


@dataclass(frozen=True)
class InjectionPlan:
    """What each network is put through.

    Attributes
    ----------
    levels, axis
        The values swept, and whether each is a "rate" of faults or their "count".
    default_rates
        Whether the user left the rates open, so that more may be added to locate the tolerated one.
    """

    fault: Fault
    levels: tuple[float, ...]
    seed: int
    selections: tuple[str, ...] = ("",)
    default_rates: bool = False
    axis: str = "rate"

    @classmethod
    def of(
        cls,
        fault: FaultLike,
        rates: Sequence[float] | None,
        seed: int,
        only: str | Sequence[str] | None,
        counts: Sequence[int] | None = None,
    ) -> "InjectionPlan":
        fault = as_fault(fault)
        check_count("seed", seed, 0)
        if rates is not None and counts is not None:
            raise InputError("give rates or counts, not both.")
        axis, given = ("rate", rates) if counts is None else ("count", counts)
        values = np.ravel(min(part.default_rates for part in fault.parts) if given is None else given)
        if not len(values):
            raise InputError(f"give at least one {axis}.")
        levels = values.tolist()
        for level in levels:
            check_number(f"a {axis}", level, 0, 1 if counts is None else float("inf"), whole=counts is not None)
        if counts is None:
            # Rounding makes 0.1 + 0.2 the same rate, with the same damages, as 0.3.
            levels = [float(f"{rate + 0.0:.{6 if values.dtype == np.float32 else 12}g}") for rate in levels]
        return cls(fault, tuple(sorted(set(levels))), int(seed), (selection(only),), given is None, axis)

    @property
    def settings(self) -> dict[str, Any]:
        return {"fault": str(self.fault), f"{self.axis}s": self.levels, "only": self.selections, "seed": self.seed}

    def check_trials(self, trials: int, networks: int) -> None:
        check_count("trials", trials)
        total = trials * networks * len(self.levels) * len(self.selections)
        limits.check_limit("the number of trials in all", total, limits.TRIALS)

    def damages(
        self, evaluator: Evaluator, subject: Subject, chunk: TrialChunk, purpose: str = "trial"
    ) -> list[Damage]:
        """The stream leaves out every name, so models of one shape meet the same damages and can be paired."""
        draw: Any = self.fault.draw if self.axis == "rate" else self.fault.draw_exactly
        level = float(chunk.level) if self.axis == "rate" else int(chunk.level)
        rng = stream(self.seed, purpose, subject.split, subject.network, str(self.fault), level)
        rng.bit_generator.advance(int(chunk.start))  # type: ignore[attr-defined]
        return draw(evaluator.sites(self.fault, patterns(chunk.only)), level, rng, int(chunk.stop - chunk.start))

    def chunks(
        self, subject: Subject, trials: int, size: int, done: Done, added: Sequence[tuple[str, float]] = ()
    ) -> Iterator[tuple[int, TrialChunk]]:
        """The chunks that are not finished, each with a number that spreads them evenly over shards.

        Those at the `added` selections and rates all have the number 0.
        """
        points = [(only, level) for only in self.selections for level in self.levels]
        for place, (only, level) in enumerate([*points, *added]):
            have = done.get((*subject, only, level), np.empty(0, np.int64))
            for start in range(0, trials, size):
                stop = min(trials, start + size)
                found = have[have.searchsorted(start) : have.searchsorted(stop)]
                if len(found) < stop - start:
                    number = (place + start // size) * (place < len(points))
                    yield number, TrialChunk(only, level, start, stop, tuple(found.tolist()))

    def run(self, evaluator: Evaluator, subject: Subject, chunk: TrialChunk, fingerprint: str) -> str:
        """A chunk's rows of trials.csv."""
        damages, done = self.damages(evaluator, subject, chunk), set(chunk.done)
        point = (*subject, str(self.fault), chunk.only, chunk.level)
        shared = line(point if self.axis == "rate" else (*point, damages[0].faulted / damages[0].sites))
        task, scores, samples = digest(fingerprint, self.seed, point), evaluator.score(damages), len(evaluator)
        counted = evaluator.scale.column == "accuracy"
        columns = zip(range(chunk.start, chunk.stop), damages, *(column.tolist() for column in scores), strict=True)
        return "".join(
            f"t{task}-{n},{shared},{n},{d.sites},{d.faulted},{altered},{samples},"
            f"{f'{total},' if counted else ''}{changed},{nonfinite},{score!r}\n"
            for n, d, altered, total, changed, nonfinite, score in columns
            if n not in done
        )


def finished(trials: pd.DataFrame) -> Done:
    if trials.empty:
        return {}
    numbers = trials["trial"].to_numpy()
    groups = trials.groupby([*Subject._fields, "only", axis_of(trials)], observed=True).indices
    return {key: np.unique(numbers[rows]) for key, rows in groups.items()}


def trial_work(network: Network, samples: int) -> float:
    """Drawing and applying a damage counts for about as much as a thousand samples' use of each synapse."""
    return network.work * samples + 1000.0 * _synapses(network)


def chunk_size(network: Network, samples: int, streams: bool = False) -> int:
    """Trials that take about a tenth of a second. It follows from the network alone, so reruns cut alike."""
    fewest = np.clip(_SITES_A_PASS // (_synapses(network) + 1), 1, _TRIALS_A_PASS) if streams else 1
    return int(np.clip(_WORK_A_CHUNK // max(trial_work(network, samples), 1.0), fewest, _LARGEST_CHUNK))


def _synapses(network: Network) -> int:
    return sum(group.size for group in network.sites.synapses())


def network_row(evaluator: Evaluator, subject: Subject, seconds: float) -> dict[str, Any]:
    """What networks.csv says of a network."""
    model = evaluator.model
    biases = ["the biases"] if any(group.role == "bias" for group in model.network.sites) else []
    facts = {evaluator.scale.column: evaluator.clean_score, "baseline": evaluator.task.baseline}
    off_chip = "; ".join(model.off_chip + biases)
    return {**subject._asdict(), **facts, **evaluator.costs(), "seconds": round(seconds, 3), "off_chip": off_chip}
