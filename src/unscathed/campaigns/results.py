"""The results of a sweep or a comparison."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from unscathed.analysis import curves
from unscathed.analysis.intervals import Estimate
from unscathed.analysis.tolerance import ToleratedRate, tolerated_rate
from unscathed.campaigns import plan
from unscathed.campaigns.store import tables, written
from unscathed.campaigns.store.folder import unfinished
from unscathed.campaigns.trials import Subject
from unscathed.faults.base import as_fault, has_log_rates, is_transient
from unscathed.models.tasks.scale import Scale
from unscathed.support import files
from unscathed.support.errors import InputError, check_choice, check_number, listing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

AREA_RATE = 0.3
# The columns of `table` that follow the tolerated rate or count itself.
TOLERATED = ["tolerated_low", "tolerated_high", "bracket_low", "bracket_high"]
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
    run: dict[str, Any]

    @cached_property
    def scale(self) -> Scale:
        """What the score is: its `name`, whether `greater_is_better`, and the `drop` that marks the tolerated rate."""
        return Scale.of_run(self.run)

    @property
    def axis(self) -> str:
        """What was swept: the "rate" of faults, or their "count"."""
        return curves.axis_of(self.trials)

    @cached_property
    def missing(self) -> int:
        """How many of the campaign's trials these results lack. It is 0 once the campaign is finished."""
        return plan.missing_trials(self.run, self.trials)

    @cached_property
    def warnings(self) -> list[str]:
        """What a reader of these results must know first, such as that they are unfinished."""
        notes, found = self.run["notes"], []
        if self.missing:
            found.append(unfinished(self.run, self.missing, plan.planned_trials(self.run), "trials"))
        elif plan.ADDED in notes and plan.rates_to_add(self.run, self.trials):
            found.append(
                "The tolerated rate is not located yet. To add the rates that do so, run the command again without "
                "--shard. Shards must first be merged into a folder for it, with report --out."
            )
        return found + notes.get("warnings", [])

    @cached_property
    def networks(self) -> pd.DataFrame:
        """A row a network, as networks.csv."""
        if self.trials.empty or self.trials["only"].nunique() > 1:
            return self._networks
        areas = self.network_areas().set_index(_SUBJECT)["area"].rename("g_0.3")
        return self._networks.drop(columns="g_0.3").join(areas, on=_SUBJECT)[list(self._networks)]

    @cached_property
    def summary(self) -> pd.DataFrame:
        """A row for each method, fault and rate, as summary.csv."""
        return curves.summary(self.trials, self.scale, self.is_transient)

    @property
    def is_transient(self) -> bool:
        """Whether the fault hit single inferences, so that a trial stands for no chip."""
        return is_transient(self.run["settings"]["fault"])

    def corruption(self, upset_rate: float | None = None) -> pd.DataFrame:
        """The rate of silent data corruption: the share of inferences whose answer has changed.

        Parameters
        ----------
        upset_rate
            The raw upsets of one bit in 10⁹ hours, by default those given to `sweep`.

        Returns
        -------
        A row for each curve and rate above 0, with the `sites` exposed, the `inferences` run, and `sdc` from `low`
        to `high`. With an upset rate, the rows of one flip an inference have the failures in 10⁹ hours: `fit`, from
        `fit_low` to `fit_high`. That is the upset rate × the bits exposed × `sdc`.
        """
        point, notes = [*curves.CURVE, *dict.fromkeys([self.axis, "rate"])], self.run["notes"]
        sizes = self.trials.groupby(point, observed=True).agg(sites=("sites", "mean"), inferences=("samples", "sum"))
        table = self.summary[self.summary["rate"] > 0].reset_index(drop=True)
        shares = {"sdc": table["changed"], "low": table["changed_low"], "high": table["changed_high"]}
        table = table[point].join(sizes, on=point).assign(**shares)
        if (upset_rate := notes.get("upset rate") if upset_rate is None else upset_rate) is None:
            return table
        check_upset_rate(upset_rate, self.run["settings"]["fault"], self.run["settings"].get("counts"))
        upsets = (upset_rate * table["sites"]).where(table["count"] == 1)
        return table.assign(fit=upsets * table["sdc"], fit_low=upsets * table["low"], fit_high=upsets * table["high"])

    @cached_property
    def _clean(self) -> pd.Series:
        """The undamaged score of each trial's network."""
        clean = self._networks.set_index(_SUBJECT)[self.scale.column].rename("clean")
        return self.trials[_SUBJECT].join(clean, on=_SUBJECT)["clean"]

    @cached_property
    def from_zero(self) -> pd.DataFrame:
        """The trials, with those of rate 0 where it was not swept: they all score as the undamaged network."""
        axes = list(dict.fromkeys([self.axis, "rate"]))
        needed = self.trials[[*curves.CURVE, *curves.NETWORK, *axes, "trial", "score"]]
        if 0 in plan.levels(self.run) and not self.missing:
            return needed
        zero = needed.assign(**{axis: 0 * needed[axis] for axis in axes}, score=self._clean)
        zero = zero.drop_duplicates([*curves.CURVE, *curves.NETWORK, "trial"])
        return pd.concat([zero, needed[needed["rate"] > 0]], ignore_index=True)

    @cached_property
    def _area_rates(self) -> pd.Index:
        """The swept rates that an area may rest on."""
        rates = pd.Index([0.0, *self.run["settings"].get("rates", ())])
        # Such a fault has done its damage far below 0.1, and a straight line from 0 to there would hide that.
        too_coarse = has_log_rates(self.run["settings"]["fault"]) and np.any((rates > 0) & (rates < 0.1))
        return rates[:1] if too_coarse else rates

    @property
    def area_rate(self) -> float:
        """The r of the g_r that headlines these results: 0.3, or 0.2 or 0.1 where the rates swept support no more.

        It is NaN where they support none, and for a bit fault, whose headline is its tolerated rate.
        """
        supported = [rate for rate in (0.1, 0.2, AREA_RATE) if self._supported(rate) == rate]
        return np.nan if has_log_rates(self.run["settings"]["fault"]) else max(supported, default=np.nan)

    def _supported(self, rate: float) -> float:
        return np.nan if curves.area_weights(self._area_rates, rate) is None else rate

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
        """g: the mean score over rates from 0 to `rate`, as a float with `.low` and `.high`.

        It is Equation 1 of Schuman et al., so it needs every step of 0.1 up to `rate` among the rates swept.
        """
        check_number("the area's rate", rate, 0, 1)
        if np.isnan(self._supported(rate)):
            raise InputError(
                f"the rates swept do not support g_{rate:g}. It needs every step of 0.1 up to a multiple of 0.1, and "
                "says nothing of a bit fault swept below 0.1. Sweep those rates, or use tolerated_rate()."
            )
        return curves.area(curves.by_unit(self.curve(method)), rate, self.scale)

    def tolerated_rate(
        self, drop: float | None = None, *, method: str | None = None, greater_is_better: bool | None = None
    ) -> ToleratedRate:
        """Where the mean score is first worse than the undamaged one by `drop`; inf for nowhere.

        The float has the two swept rates around that in `.bracket`, and a 95% interval in `.low` and `.high`.
        Unless it is `.located`, with a bracket within 25%, its value is the lower end of the bracket.

        Parameters
        ----------
        drop
            In the score's own units, and by default the task's: 0.05, or five points, for accuracy.
        greater_is_better
            The direction of a bare `measure` function, which has none of its own.
        """
        return self._tolerated(self.curve(method), "rate", self._directed(greater_is_better, drop))

    def tolerated_count(
        self, drop: float | None = None, *, method: str | None = None, greater_is_better: bool | None = None
    ) -> ToleratedRate:
        """`tolerated_rate` as a number of faults, for a sweep of `counts`."""
        if self.axis != "count":
            raise InputError("these results are of rates. Sweep with counts=, or use tolerated_rate().")
        return self._tolerated(self.curve(method), "count", self._directed(greater_is_better, drop))

    def _directed(self, greater_is_better: bool | None, drop: float | None = None) -> Scale:
        scale = self.scale if drop is None else replace(self.scale, drop=drop)
        check_number("drop", scale.drop, 0, 1 if scale.is_share else np.inf)
        if None not in (greater_is_better, scale.greater_is_better) and greater_is_better != scale.greater_is_better:
            raise InputError(f'"{scale.name}" has the other direction. Leave greater_is_better out.')
        return scale if greater_is_better is None else replace(scale, greater_is_better=greater_is_better)

    def _tolerated(self, rows: pd.DataFrame, axis: str, scale: Scale) -> ToleratedRate:
        return tolerated_rate(rows, scale, axis, pooled=plan.ADDED in self.run["notes"])

    def chip_yield(self, target: float | None = None, *, greater_is_better: bool | None = None) -> pd.DataFrame:
        """By rate, the share of chips that score as well as `target`; by default within the task's drop of undamaged.

        Real chips' sites fail independently, so sweep with `count=binomial` for it.
        """
        sign = self._directed(greater_is_better).sign("the yield")
        return curves.chip_yield(self.trials, self._clean - sign * self.scale.drop if target is None else target, sign)

    def network_areas(self, rate: float = AREA_RATE) -> pd.DataFrame:
        """Each network's g, in the column "area". It is NaN where the rates swept do not support it."""
        return curves.network_areas(self.from_zero, self._supported(rate)).rename("area").reset_index()

    def table(self, rate: float | None = None) -> pd.DataFrame:
        """The answer, a row a curve: the undamaged score, g with its interval, tolerated rate, and mean costs.

        The tolerated rate's interval is `tolerated_low` to `tolerated_high`, and the two swept rates around it are
        `bracket_low` and `bracket_high`.
        """
        found, scale, upto = [], self.scale, self.area_rate if rate is None else self._supported(rate)
        for key, rows in curves.curves(self.from_zero):
            area = curves.area(curves.by_unit(rows), upto, scale)
            mine = self._networks[(self._networks["data"] == key["data"]) & (self._networks["method"] == key["method"])]
            costs = mine[["neurons", "synapses", "input_neurons", "input_spikes", "bits", "baseline"]].mean()
            clean, directed = mine[scale.column].mean(skipna=False), scale.greater_is_better is not None
            limit = self._tolerated(rows, self.axis, scale) if directed else ToleratedRate(np.nan)
            answer = {"area": float(area), "low": area.low, "high": area.high, f"tolerated_{self.axis}": float(limit)}
            answer |= zip(TOLERATED, (limit.low, limit.high, *limit.bracket), strict=True)
            found.append({**key, "networks": len(mine), scale.column: clean, **answer, **costs, "score": clean})
        return pd.DataFrame(found)

    def paired(self, first: str, second: str) -> pd.DataFrame:
        """By rate, how much higher method `second` scores than `first`, trial by trial."""
        return _paired(self.curve(first), self.curve(second), self.scale)

    def where(self, **wanted: Any) -> "Results":
        """The part with these values of `data`, `method` or `only`. A list stands for any of its values."""

        def part(table: pd.DataFrame) -> pd.DataFrame:
            for name, values in wanted.items():
                table = table[table[name].isin(np.atleast_1d(values))] if name in table else table
            return table

        results = Results(part(self.trials), part(self._networks), self.run)
        vars(results)["missing"] = self.missing
        return results

    def plot(self) -> "Figure":
        """The resilience curves with their intervals, as a matplotlib figure."""
        from unscathed.analysis.figures.curves import against_rate

        baseline = self._networks["baseline"].mean()
        return against_rate(self.summary, "score", self.scale.name, baseline, percent=self.scale.is_share)

    def write_tables(self, folder: Path) -> None:
        files.write_if_changed(folder / "networks.csv", tables.to_csv(self.networks))
        written.write(folder, "summary.csv", tables.to_csv(self.summary))

    def __repr__(self) -> str:
        return "\n".join(
            [f"Results of {len(self.trials):,} trials", *self.warnings, self.table().to_string(index=False)]
        )


def check_upset_rate(upset_rate: float, fault: str, counts: Sequence[int] | None) -> None:
    """FIT follows from what one flip does, so it needs a sweep with exactly one in each inference."""
    check_number("the upset rate", upset_rate, 0, np.inf)
    single = is_transient(fault) and "&" not in fault and as_fault(fault).share == 1
    if not single or 1 not in np.ravel(() if counts is None else counts):
        raise InputError("FIT needs one transient fault, such as activation-flip, swept with a count of 1.")


def _paired(first: pd.DataFrame, second: pd.DataFrame, scale: Scale) -> pd.DataFrame:
    gaps = curves.differences(first, second)
    if gaps.empty:
        raise InputError("these sweeps have no trial in common. Sweep the models together, as {name: model}.")
    found = {rate: curves.at_rate(gaps, rate, scale.of_differences()) for rate in gaps}
    rows = [(rate, float(gap), gap.low, gap.high) for rate, gap in found.items()]
    return pd.DataFrame(rows, columns=[curves.axis_of(first), "difference", "low", "high"])


def paired(first: Results, second: Results) -> pd.DataFrame:
    """By rate, how much higher the second sweep scores than the first, with a 95% interval.

    Sweeps of one seed give models of one shape the same damages, which narrows the interval.
    Sweeps of unlike faults, measures or rows are refused.
    """
    for name, (one, two) in (("fault", map(_fault, (first, second))), ("measure", map(_measure, (first, second)))):
        if one != two:
            raise InputError(f'only sweeps of one {name} can be paired, and these are of "{one}" and "{two}".')
    if first.axis != second.axis:
        raise InputError("a sweep of rates cannot be paired with one of counts.")
    if not _same_rows(first, second):
        raise InputError(
            "only sweeps of the same rows can be paired, and these scored other rows. "
            "Sweep the models together, as {name: model} or with --against."
        )
    return _paired(first.curve(), second.curve(), first.scale)


def _fault(results: Results) -> str:
    fault, only = results.curve()[["fault", "only"]].iloc[0]
    return f"{fault} in {only}" if only else fault


def _measure(results: Results) -> str:
    name, code = results.run["settings"].get("measure"), results.run["notes"].get("measure's code")
    return f"{name} {code}" if code else name or results.scale.name


def _same_rows(first: Results, second: Results) -> bool:
    prints = [each.run["notes"].get("rows' fingerprint") for each in (first, second)]
    if all(prints):
        return prints[0] == prints[1]
    # A comparison, or a folder of version 0.1.0, says which rows it scored only by its data and splits.
    one, two = (
        {
            (each.run["settings"]["data"][data], *rest)
            for data, *rest in each.trials[["data", "split", "samples"]].drop_duplicates().to_numpy()
        }
        for each in (first, second)
    )
    return one == two


def listed(run: dict[str, Any]) -> dict[str, Any]:
    """The order in which a run names its data, methods and selections."""
    settings = run["settings"]
    names = {"data": settings["data"], "method": settings["methods"], "only": settings["only"]}
    return {column: [tables.one_line(name) for name in each] for column, each in names.items()}
