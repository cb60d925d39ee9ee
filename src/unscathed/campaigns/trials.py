"""The trials of one network: which there are, and running a chunk of them."""

import glob
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from unscathed.analysis.curves import axis_of
from unscathed.campaigns.store.tables import line
from unscathed.engines.network import Network
from unscathed.faults.base import Fault, FaultLike, as_fault
from unscathed.faults.damage import Damage
from unscathed.faults.sites import Group
from unscathed.models.evaluator import Evaluator
from unscathed.support import limits
from unscathed.support.errors import InputError, check_count, check_number
from unscathed.support.identity import digest, stream

SEPARATOR = " | "
_WORK_A_CHUNK = 1e10
_LARGEST_CHUNK = 250
# Trials that share a pass over the data have chunks of up to so many, while their damages stay this small.
_TRIALS_A_PASS, _SITES_A_PASS = 25, 2**27
# The larger a network, the less of its undamaged run stays in memory, and the more transient trials should share it.
_WORK_A_SHARED_RUN = 2e6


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


def at_bit(only: str, bit: int) -> str:
    """A selection, held to one bit position."""
    return selection([*patterns(only), f"bit {bit}"])


def split_selection(only: str) -> tuple[list[str], int | None]:
    """A selection's patterns, and the bit position that it is held to, if any."""
    found = re.fullmatch(r"bit (\d+)", ["", *patterns(only)][-1])
    return (patterns(only)[:-1], int(found[1])) if found else (patterns(only), None)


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

    def split(self, evaluator: Evaluator, per_layer: bool, per_bit: bool) -> "InjectionPlan":
        """This plan with a selection for each group that it hits, for each bit position, or for each pair of those."""
        groups = [group for group in self.groups(evaluator) if not group.spare_of]
        parts = {self.selections[0]: groups}
        if per_layer:
            # A layer's name also selects the groups under it, unless it ends in "$".
            above = {group.name for group in groups if any(each.name.startswith(f"{group.name}.") for each in groups)}
            parts = {glob.escape(group.name) + "$" * (group.name in above): [group] for group in groups}
        if not per_bit:
            return replace(self, selections=tuple(parts))
        self.fault.at_bit(0)
        bits = {only: {bit for g in hit for bit in self.fault.bit_positions(g) or ()} for only, hit in parts.items()}
        return replace(self, selections=tuple(at_bit(only, bit) for only in bits for bit in sorted(bits[only])))

    def groups(self, evaluator: Evaluator, only: str | None = None) -> list[Group]:
        """The groups that a selection hits, by default the first."""
        chosen, _ = split_selection(self.selections[0] if only is None else only)
        return self.fault.groups(evaluator.sites(self.fault, chosen))

    def damages(
        self, evaluator: Evaluator, subject: Subject, chunk: TrialChunk, purpose: str = "trial"
    ) -> list[Damage]:
        """The stream leaves out every name, so models of one shape meet the same damages and can be paired."""
        only, bit = split_selection(chunk.only)
        fault = self.fault if bit is None else self.fault.at_bit(bit)
        draw: Any = fault.draw if self.axis == "rate" else fault.draw_exactly
        level = float(chunk.level) if self.axis == "rate" else int(chunk.level)
        rng = stream(self.seed, purpose, subject.split, subject.network, str(self.fault), level)
        rng.bit_generator.advance(int(chunk.start))  # type: ignore[attr-defined]
        return draw(evaluator.sites(self.fault, only), level, rng, int(chunk.stop - chunk.start))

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
    return network.work * samples + 1000.0 * network.weight_count


def chunk_size(network: Network, samples: int, streams: bool = False, transient: bool = False) -> int:
    """Trials that take about a tenth of a second. It follows from the network alone, so reruns cut alike.

    A chunk's trials share the reading of data that `streams`, and the undamaged run if the fault is `transient`.
    """
    fewest = np.clip(_SITES_A_PASS // (network.weight_count + 1), 1, _TRIALS_A_PASS) if streams else 1
    if transient:
        fewest = max(fewest, min(network.work // _WORK_A_SHARED_RUN, 2 * _TRIALS_A_PASS))
    return int(np.clip(_WORK_A_CHUNK // max(trial_work(network, samples), 1.0), fewest, _LARGEST_CHUNK))


def network_row(evaluator: Evaluator, injection: InjectionPlan, subject: Subject, seconds: float) -> dict[str, Any]:
    """What networks.csv says of a network."""
    model, hit = evaluator.model, {g.name for only in injection.selections for g in injection.groups(evaluator, only)}
    sound = [group.name not in hit for group in model.network.sites if group.role == "bias"]
    biases = ["the biases" if all(sound) else "the other biases"] * any(sound)
    facts = {evaluator.scale.column: evaluator.clean_score, "baseline": evaluator.task.baseline}
    off_chip = "; ".join(model.off_chip + biases)
    return {**subject._asdict(), **facts, **evaluator.costs(), "seconds": round(seconds, 3), "off_chip": off_chip}
