"""The trials of one network: which there are, and running a piece of them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from unscathed.campaigns.store.tables import NETWORKS, TableLog, line
from unscathed.engines.network import Network
from unscathed.faults.base import Fault, FaultLike, as_fault
from unscathed.faults.damage import Damage
from unscathed.models.evaluator import Evaluator
from unscathed.support import limits
from unscathed.support.errors import InputError, check_count, check_number
from unscathed.support.identity import digest, stream
from unscathed.support.progress import advance

SEPARATOR = " | "
_WORK_A_PIECE = 1e10
_LARGEST_PIECE = 250


class Subject(NamedTuple):
    """Which network a trial is of."""

    data: str
    split: int
    method: str
    network: int


class TrialChunk(NamedTuple):
    """Trials `start` to `stop` at one rate. Those in `done` are drawn and run with the rest, but not reported."""

    only: str
    rate: float
    start: int
    stop: int
    done: tuple[int, ...] = ()

    @property
    def new(self) -> int:
        return self.stop - self.start - len(self.done)


def selection(only: str | Sequence[str] | None) -> str:
    """Glob patterns as the `only` column holds them."""
    return only or "" if only is None or isinstance(only, str) else SEPARATOR.join(only)


def patterns(only: str) -> list[str]:
    return only.split(SEPARATOR) if only else []


@dataclass(frozen=True)
class InjectionPlan:
    """What each network is put through. With `default_rates`, more rates may be added to locate the tolerated one."""

    fault: Fault
    rates: tuple[float, ...]
    seed: int
    selections: tuple[str, ...] = ("",)
    default_rates: bool = False

    @classmethod
    def of(
        cls, fault: FaultLike, rates: Sequence[float] | None, seed: int, only: str | Sequence[str] | None
    ) -> "InjectionPlan":
        fault = as_fault(fault)
        given = min(part.default_rates for part in fault.parts) if rates is None else np.ravel(rates).tolist()
        for rate in given:
            check_number("a rate", rate, 0, 1)
        if not given:
            raise InputError("give at least one rate.")
        check_count("seed", seed, 0)
        # Rounding makes 0.1 + 0.2 the same rate, with the same damages, as 0.3.
        digits = 6 if rates is not None and np.ravel(rates).dtype == np.float32 else 12
        return cls(
            fault,
            tuple(sorted({float(f"{rate + 0.0:.{digits}g}") for rate in given})),
            int(seed),
            (selection(only),),
            rates is None,
        )

    @property
    def settings(self) -> dict[str, Any]:
        return {"fault": str(self.fault), "rates": self.rates, "only": self.selections, "seed": self.seed}

    def check_trials(self, trials: int, networks: int) -> None:
        check_count("trials", trials)
        total = trials * networks * len(self.rates) * len(self.selections)
        limits.check_limit("the number of trials in all", total, limits.TRIALS)

    def damages(
        self, evaluator: Evaluator, subject: Subject, piece: TrialChunk, purpose: str = "trial"
    ) -> list[Damage]:
        """The stream leaves out every name, so models of one shape meet the same damages and can be paired."""
        rng = stream(self.seed, purpose, subject.split, subject.network, str(self.fault), piece.rate)
        rng.bit_generator.advance(piece.start)  # type: ignore[attr-defined]
        return self.fault.draw(
            evaluator.sites(self.fault, patterns(piece.only)), piece.rate, rng, piece.stop - piece.start
        )

    def pieces(
        self, subject: Subject, trials: int, size: int, done: "Done", added: Sequence[tuple[str, float]] = ()
    ) -> Iterator[tuple[int, TrialChunk]]:
        """The pieces that are not finished, each with a number that spreads them evenly over shards.

        Those at the `added` selections and rates all have the number 0.
        """
        points = [(only, rate) for only in self.selections for rate in self.rates]
        for place, (only, rate) in enumerate([*points, *added]):
            have = done.get((*subject, only, rate), np.empty(0, np.int64))
            for start in range(0, trials, size):
                stop = min(trials, start + size)
                found = have[have.searchsorted(start) : have.searchsorted(stop)]
                if len(found) < stop - start:
                    yield (
                        (place + start // size) * (place < len(points)),
                        TrialChunk(only, rate, start, stop, tuple(found.tolist())),
                    )

    def run(self, evaluator: Evaluator, subject: Subject, piece: TrialChunk, fingerprint: str) -> str:
        """A piece's rows of trials.csv."""
        damages = self.damages(evaluator, subject, piece)
        point = (*subject, str(self.fault), piece.only, piece.rate)
        task, shared, samples, done = (
            digest(fingerprint, self.seed, point),
            line(point),
            len(evaluator),
            set(piece.done),
        )
        columns = zip(
            range(piece.start, piece.stop), damages, *(c.tolist() for c in evaluator.score(damages)), strict=True
        )
        return "".join(
            f"t{task}-{n},{shared},{n},{d.sites},{d.faulted},{altered},{samples},{correct},{changed},{nonfinite},{score!r}\n"
            for n, d, altered, correct, changed, nonfinite, score in columns
            if n not in done
        )


Done = dict[tuple, np.ndarray]


def finished(trials: pd.DataFrame) -> Done:
    """The ascending numbers of the trials that each network has at each selection and rate."""
    if trials.empty:
        return {}
    numbers = trials["trial"].to_numpy()
    groups = trials.groupby([*Subject._fields, "only", "rate"], observed=True).indices
    return {key: np.unique(numbers[rows]) for key, rows in groups.items()}


def append_trials(table: TableLog, pieces: Iterable[str], total: int) -> None:
    """Add the rows of each piece as it finishes, and show how many of the `total` trials are done."""
    count = 0
    for rows in pieces:
        table.append(rows)
        advance("Trials", count := count + rows.count("\n"), total)


def trial_work(network: Network, samples: int) -> float:
    """Drawing and applying a damage counts for about as much as a thousand samples' use of each synapse."""
    return network.work * samples + 1000.0 * sum(group.size for group in network.sites.synapses())


def piece_size(work: float) -> int:
    """Trials that take about a tenth of a second. It follows from the network alone, so reruns cut alike."""
    return int(np.clip(_WORK_A_PIECE // max(work, 1.0), 1, _LARGEST_PIECE))


def network_row(evaluator: Evaluator, subject: Subject, seconds: float = np.nan) -> str:
    """A network's row of networks.csv."""
    model = evaluator.model
    biases = ["the biases"] if any(group.role == "bias" for group in model.network.sites) else []
    facts: dict[str, Any] = {
        "accuracy": evaluator.clean_score,
        "seconds": round(seconds, 3),
        "baseline": evaluator.task.baseline,
    }
    facts |= {**subject._asdict(), **evaluator.costs(), "off_chip": "; ".join(model.off_chip + biases)}
    return line(facts.get(name) for name in NETWORKS) + "\n"
