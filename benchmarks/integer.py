"""The integer engine against LiteRT's XNNPACK, on one core.

    python -m benchmarks.integer [FOLDER]

FOLDER, by default $UNSCATHED_TEST_DATA/tiny, holds MLPerf Tiny's keyword model and ResNet-8 with inputs for them.
Times are the least CPU time of several rounds, with both sides in turns. XNNPACK is timed on `invoke` alone: setting
its inputs, and building an interpreter anew for each fault, are not counted.
"""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import unscathed as us
from benchmarks.common import peer, show
from unscathed.campaigns.scan.effects import scan_edits
from unscathed.data.dataset import Dataset
from unscathed.faults.base import as_fault
from unscathed.models.evaluator import Evaluator
from unscathed.support import threads

MODELS = {"kws_dscnn_int8.tflite": "kws_1000.npz", "resnet8_int8.tflite": "cifar10_100.npz"}
SAMPLES, ROUNDS, TRIALS = 1000, 7, 4
# The scan is timed on every so-manyth weight of each layer, on so many samples.
EVERY, SCANNED_SAMPLES = 11, 40


def cpu_time(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def xnnpack(path: Path, sample: np.ndarray) -> Callable[[], float] | None:
    """What times one inference."""
    if not (litert := peer("ai_edge_litert.interpreter")):
        return None
    interpreter = litert.Interpreter(model_path=str(path), num_threads=1)
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], sample[None])
    return lambda: cpu_time(lambda: [interpreter.invoke() for _ in range(SAMPLES)]) / SAMPLES


def in_turns(what: str, ours: Callable[[], object], inferences: int, theirs: Callable | None, rounds: int) -> None:
    times = [(cpu_time(ours) / inferences, theirs() if theirs else 0) for _ in range(rounds)]
    show(what, *np.min(times, axis=0), "XNNPACK")


def compare(path: Path, X: np.ndarray, y: np.ndarray) -> None:
    model, theirs, rng = us.load(path), xnnpack(path, X[0]), np.random.default_rng(0)
    evaluator, bit_flip = Evaluator(model, Dataset(X, y)), as_fault("bit-flip")
    sites = evaluator.sites()
    print(f"{path.name}, rounding as {model.network.settings['rounding']}, for each inference")

    def trials(what: str, draw: Callable, level: float) -> None:
        in_turns(what, lambda: evaluator.score(draw(sites, level, rng, TRIALS)), TRIALS * len(X), theirs, ROUNDS)

    trials("  a sweep's trial, 0.1% of weight bits flipped", bit_flip.draw, 1e-3)
    trials("  one activation flip", as_fault("activation-flip").draw_exactly, 1)
    trials("  one accumulator flip", as_fault("accumulator-flip").draw_exactly, 1)

    few = Evaluator(model, Dataset(X[:SCANNED_SAMPLES], y[:SCANNED_SAMPLES]))
    blocks = [(group, bit_flip.single(group, np.arange(0, group.size, EVERY))) for group in bit_flip.groups(sites)]
    pairs = len(few) * sum(len(edit.index) for _, variants in blocks for edit in variants)
    in_turns("  the exact scan of weight bits", lambda: [scan_edits(few, *block) for block in blocks], pairs, theirs, 3)


def main(folder: str | None = None) -> None:
    folder = folder or os.path.join(os.environ.get("UNSCATHED_TEST_DATA", ""), "tiny")
    for model_file, data_file in MODELS.items():
        if not (path := Path(folder, model_file)).exists():
            print(f"{path} is missing, so it is not timed.")
            continue
        data = np.load(Path(folder, data_file))
        rows = np.arange(SAMPLES) % len(data["y"])
        compare(path, data["X"][rows], data["y"][rows])


if __name__ == "__main__":
    with threads.limited(1):
        main(*sys.argv[1:])
