"""Timing, and the networks that several benchmarks share."""

import time
from collections.abc import Callable
from importlib import import_module
from types import ModuleType

import numpy as np

from unscathed.engines.event.network import EventNetwork
from unscathed.engines.event.processor import Processor


def seconds(work: Callable[[], object], budget: float = 0.3) -> float:
    """The median time of a call, over five rounds that share `budget` seconds, after one call to warm up."""
    work()
    start = time.perf_counter()
    work()
    calls = max(1, int(budget / 5 / (time.perf_counter() - start)))
    rounds = []
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(calls):
            work()
        rounds.append((time.perf_counter() - start) / calls)
    return float(np.median(rounds))


def peer(name: str) -> ModuleType | None:
    try:
        return import_module(name)
    except ImportError as error:
        print(f"{name} is missing ({error}), so it is not timed.")
        return None


def show(what: str, ours: float, theirs: float | None = None, name: str = "") -> None:
    versus = f"   {name} {duration(theirs)}   {theirs / ours:,.2f}×" if theirs else ""
    print(f"{what:<66}{duration(ours):>10}{versus}", flush=True)


def duration(time: float) -> str:
    scale, unit = next(((s, u) for s, u in ((1, "s"), (1e-3, "ms")) if time >= s), (1e-6, "µs"))
    return f"{time / scale:.3g} {unit}"


def random_network(rng: np.random.Generator, neurons: int, synapses: int, outputs: int, steps: int) -> EventNetwork:
    """Weights ±127, thresholds 1..127, delays 1..15 and four inputs."""
    sources, targets = np.divmod(rng.choice(neurons**2, synapses, replace=False), neurons)
    weights, delays = rng.integers(-127, 128, synapses), rng.integers(1, 16, synapses)
    ends = np.arange(4), 4 + np.arange(outputs)
    return EventNetwork(
        rng.integers(1, 128, neurons),
        np.zeros(neurons),
        sources,
        targets,
        weights,
        delays,
        *ends,
        Processor(max_delay=15),
        steps,
    )


def random_spikes(rng: np.random.Generator, samples: int) -> np.ndarray:
    """Four inputs of 0..10 spikes, spread over 50 steps."""
    spikes = np.zeros((samples, 50, 4))
    spikes[:, ::5] = np.arange(10)[:, None] < rng.integers(0, 11, (samples, 1, 4))
    return spikes
