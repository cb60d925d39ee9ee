"""The results of a sweep or a comparison."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from unscathed.analysis import curves
from unscathed.analysis.intervals import Estimate
from unscathed.campaigns import tables
from unscathed.campaigns.folder import write_if_changed
from unscathed.campaigns.trials import Subject
from unscathed.support.errors import InputError, check_choice, check_number, listing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

AREA_RATE = 0.3
TOLERATED_DROP = 0.05
_SUBJECT = list(Subject._fields)


@dataclass(frozen=True, eq=False, repr=False)
class Results:
    """Trials, and what follows from them. Every interval is 95%, and conditional on the rows scored.

    Attributes
    ----------
    trials
        A row a trial, as trials.csv.
    run
        The settings and notes, as run.json.
    """

    trials: pd.DataFrame
    _networks: pd.DataFrame
    run: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def networks(self) -> pd.DataFrame:
        """A row a network, as networks.csv."""
        if self.trials.empty or self.trials["only"].nunique() > 1:
            return self._networks
        areas = curves.network_areas(self.from_zero, AREA_RATE).droplevel(["fault", "only"]).rename("g_0.3")
        return self._networks.drop(columns="g_0.3").join(areas, on=areas.index.names)[list(tables.NETWORKS)]

    @cached_property
    def summary(self) -> pd.DataFrame:
        """A row for each method, fault and rate, as summary.csv."""
        return curves.summary(self.trials)

    @cached_property
    def _clean(self) -> pd.Series:
        """The undamaged score of each trial's network."""
        return self.trials[_SUBJECT].join(self._networks.set_index(_SUBJECT)["accuracy"], on=_SUBJECT)["accuracy"]

    @cached_property
    def from_zero(self) -> pd.DataFrame:
        """The trials, with those of rate 0 where it was not swept: they all score as the undamaged network."""
        needed = self.trials[[*curves.CURVE, *curves.NETWORK, "rate", "trial", "score"]]
        if needed.empty or needed["rate"].min() == 0:
            return needed
        zero = needed.assign(rate=0.0, score=self._clean)[needed["rate"] == needed["rate"].min()]
        return pd.concat([zero, needed], ignore_index=True)

    @property
    def area_rate(self) -> float:
        """The r of the g_r that headlines these results: 0.3, or the highest rate where that is lower."""
        return min(AREA_RATE, float(self.trials["rate"].max()))

    def curve(self, method: str | None = None) -> pd.DataFrame:
        """The scores of the only curve, or of one method's."""
        rows = self.from_zero
        if method is not None:
            check_choice("method", method, rows["method"].unique())
            rows = rows[rows["method"] == method]
        found = list(curves.curves(rows))
        if len(found) != 1:
            names = listing(" ".join(filter(None, (k["data"], k["method"], k["only"]))) for k, _ in found)
            raise InputError(f"these results hold {len(found)} curves ({names}). Name a method, or use table().")
        return found[0][1]

    def area(self, rate: float = AREA_RATE, *, method: str | None = None) -> Estimate:
        """g: the mean accuracy over rates from 0 to `rate`, as a float with `.low` and `.high`."""
        check_number("the area's rate", rate, np.nextafter(0, 1).item(), self.trials["rate"].max().item())
        return curves.area(curves.by_unit(self.curve(method)), rate)

    def tolerated_rate(self, drop: float = TOLERATED_DROP, *, method: str | None = None) -> float:
        """Where mean accuracy first falls `drop` (0.05 is five points) below the undamaged; inf for nowhere."""
        check_number("drop", drop, 0, 1)
        return curves.tolerated_rate(curves.by_unit(self.curve(method)).mean(), drop)

    def chip_yield(self, target: float | None = None) -> pd.DataFrame:
        """By rate, the share of chips at or above a `target` accuracy; by default within five points of undamaged.

        Real chips' sites fail independently, so sweep with `count=binomial` for it.
        """
        return curves.chip_yield(self.trials, self._clean - TOLERATED_DROP if target is None else target)

    def network_areas(self, rate: float = AREA_RATE) -> pd.DataFrame:
        """Each network's g, in the column "area"."""
        return curves.network_areas(self.from_zero, rate).rename("area").reset_index()

    def table(self, rate: float | None = None) -> pd.DataFrame:
        """The answer, a row a curve: clean accuracy, g with its interval, tolerated rate, and mean costs."""
        found = []
        for key, rows in curves.curves(self.from_zero):
            scores = curves.by_unit(rows)
            area = curves.area(scores, self.area_rate if rate is None else rate)
            mine = self._networks[(self._networks["data"] == key["data"]) & (self._networks["method"] == key["method"])]
            costs = mine[
                ["accuracy", "neurons", "synapses", "input_neurons", "input_spikes", "bits", "baseline"]
            ].mean()
            answer = {"area": float(area), "low": area.low, "high": area.high}
            answer["tolerated_rate"] = curves.tolerated_rate(scores.mean(), TOLERATED_DROP)
            found.append({**key, "networks": len(mine), "accuracy": costs["accuracy"], **answer, **costs})
        return pd.DataFrame(found)

    def paired(self, first: str, second: str) -> pd.DataFrame:
        """By rate, how much higher method `second` scores than `first`, trial by trial."""
        return _paired(self.curve(first), self.curve(second))

    def where(self, **wanted: Any) -> "Results":
        """The part with these values of `data`, `method` or `only`. A list stands for any of its values."""

        def part(table: pd.DataFrame) -> pd.DataFrame:
            for name, values in wanted.items():
                table = table[table[name].isin(np.atleast_1d(values))] if name in table else table
            return table

        return Results(part(self.trials), part(self._networks), self.run)

    def plot(self) -> "Figure":
        """The resilience curves with their intervals, as a matplotlib figure."""
        from unscathed.plots.curves import resilience

        return resilience(self.summary, self._networks["baseline"].mean())

    def write_tables(self, folder: Path) -> None:
        write_if_changed(folder / "networks.csv", tables.to_csv(self.networks))
        write_if_changed(folder / "summary.csv", tables.to_csv(self.summary))

    def __repr__(self) -> str:
        return f"Results of {len(self.trials):,} trials\n{self.table().to_string(index=False)}"


def _paired(first: pd.DataFrame, second: pd.DataFrame) -> pd.DataFrame:
    gaps = curves.differences(first, second)
    found = {rate: curves.at_rate(gaps, rate, lowest=-1) for rate in gaps}
    rows = [(rate, float(gap), gap.low, gap.high) for rate, gap in found.items()]
    return pd.DataFrame(rows, columns=["rate", "difference", "low", "high"])


def paired(first: Results, second: Results) -> pd.DataFrame:
    """By rate, how much higher the second sweep scores than the first, with a 95% interval.

    Sweeps of one seed give models of one shape the same damages, which narrows the interval.
    """
    return _paired(first.curve(), second.curve())


def finish(trials: tables.Ledger, networks: tables.Ledger, run: dict[str, Any]) -> Results:
    """Put a campaign's tables in order and, if they are in a folder, summarise them there."""
    results = Results(trials.sorted(listed(run)), networks.sorted(listed(run)), run)
    if trials.path:
        results.write_tables(trials.path.parent)
    return results


def listed(run: dict[str, Any]) -> dict[str, Any]:
    """The order in which a run names its data, methods and selections."""
    settings = run["settings"]
    return {"data": list(settings["data"]), "method": list(settings["methods"]), "only": settings["only"]}


def ledgers(out: str | Path | None) -> tuple[tables.Ledger, tables.Ledger]:
    trials, networks = (Path(out, name) if out else None for name in ("trials.csv", "networks.csv"))
    return tables.Ledger(trials, tables.TRIALS), tables.Ledger(networks, tables.NETWORKS)
