"""Figures of sweeps and comparisons."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatterSciNotation, LogLocator, MaxNLocator, PercentFormatter

from unscathed.analysis.curves import axis_of
from unscathed.analysis.figures.style import GREY, legend, look, panels, styled, text
from unscathed.models.tasks.scale import Scale


def curve_names(table: pd.DataFrame) -> pd.Series:
    """What tells each row's curve from the others: those of its data, method, fault and selection that vary."""
    varying = [name for name in ("data", "method", "fault", "only") if name in table and table[name].nunique() > 1]
    return table[varying or ["method"]].astype(str).agg(", ".join, axis=1)


def rate_axis(axes: Axes, rates: Sequence[float] | pd.Series, axis: str = "rate") -> None:
    """A log scale where the rates span decades, with room for 0 at the left. Every step of 0.1 keeps it linear."""
    values = np.unique(rates)
    positive = values[values > 0]
    axes.set_xlabel("fault rate" if axis == "rate" else "faults")
    if axis == "count":
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if len(positive) > 1 and positive[-1] >= 100 * positive[0] and not np.isin(np.arange(1, 10) / 10, values).all():
        if values[0] == 0:
            axes.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(positive[0]) + 1e-9), linscale=0.9)
            axes.set_xlim(-0.2 * positive[0], 1.5 * positive[-1])
        else:
            axes.set_xscale("log")
        axes.xaxis.set_major_formatter(LogFormatterSciNotation())


@styled
def against_rate(
    table: pd.DataFrame,
    column: str,
    label: str,
    baseline: float = np.nan,
    *,
    percent: bool = True,
    constant: str = "majority class",
) -> Figure:
    """One line a curve of `table[column]` against rate, in a band from "low" to "high" where the table has those."""
    figure, (axes,) = panels()
    handles, names, axis = [], [], axis_of(table)
    for number, (name, rows) in enumerate(table.groupby(curve_names(table), sort=False)):
        handles += axes.plot(rows[axis], rows[column], **look(number))
        names.append(name)
        if "low" in rows:
            axes.fill_between(rows[axis], rows["low"], rows["high"], color=look(number)["color"], alpha=0.15, lw=0)
    if np.isfinite(baseline):
        handles.append(axes.axhline(baseline, color=GREY, linestyle=":", linewidth=1.2))
        names.append(constant)
    rate_axis(axes, table[axis], axis)
    axes.set_ylabel(text(label))
    if not percent:
        _score_axis(axes, table[column])
    if percent:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    legend(figure, handles, names)
    return figure


def _score_axis(axes: Axes, scores: pd.Series) -> None:
    """An error can grow by many decades, and a linear scale would then show only the last point."""
    positive = scores[(scores > 0) & np.isfinite(scores)]
    if len(positive) and positive.max() > 100 * positive.min() and not (scores < 0).any():
        if (scores == 0).any():
            axes.set_yscale("symlog", linthresh=10 ** np.floor(np.log10(positive.min())))
            axes.set_ylim(bottom=0)
        else:
            axes.set_yscale("log")
            axes.set_ylim(bottom=positive.min() / 2)


def resilience(summary: pd.DataFrame, baseline: float, scale: Scale) -> Figure:
    """The score against the rate."""
    constant = "majority class" if scale.is_share else "a constant answer"
    return against_rate(summary, "score", scale.name, baseline, percent=scale.is_share, constant=constant)


@styled
def spread(areas: pd.DataFrame, label: str) -> Figure:
    """Each curve's values of "area": a box of the quartiles, and a dot for each of the first 200."""
    groups = list(areas.groupby(curve_names(areas), sort=False)["area"])
    figure, (axes,) = panels(height=0.9 + 0.36 * len(groups))
    for number, (_, values) in enumerate(groups):
        values, style = values.dropna().to_numpy(), look(number, linestyle="none")
        lines: Any = {part: {"color": GREY} for part in ("boxprops", "whiskerprops", "medianprops")}
        axes.boxplot(
            values,
            positions=[number],
            orientation="horizontal",
            widths=0.6,
            whis=(0, 100),
            showcaps=False,
            **lines,
        )
        jitter = np.random.default_rng(0).uniform(-0.18, 0.18, len(values[:200]))
        axes.plot(values[:200], number + jitter, alpha=0.75, markeredgewidth=0, **style)
    axes.set_yticks(range(len(groups)), [text(name) for name, _ in groups])
    axes.invert_yaxis()
    axes.grid(axis="y", visible=False)
    axes.set_xlabel(label)
    return figure


def pareto_front(size: np.ndarray, merit: np.ndarray) -> np.ndarray:
    """The places of the points that no other beats on both counts, from the smallest."""
    order = np.lexsort((-merit, size))
    return order[merit[order] > np.maximum.accumulate(np.append(-np.inf, merit[order][:-1]))]


@styled
def size_against_area(networks: pd.DataFrame, label: str, size: str = "synapses", sign: int = 1) -> Figure:
    figure, (axes,) = panels()
    handles, names = [], []
    for number, (name, rows) in enumerate(networks.groupby(curve_names(networks), sort=False)):
        handles += axes.plot(rows[size], rows["area"], alpha=0.8, **look(number, linestyle="none", markersize=5))
        names.append(name)
    front = networks.iloc[pareto_front(networks[size].to_numpy(), sign * networks["area"].to_numpy())]
    reach = np.append(front[size], networks[size].max()), np.append(front["area"], front["area"].iloc[-1])
    handles += axes.step(*reach, where="post", color=GREY, linewidth=1, zorder=1)
    if networks[size].max() > 10 * networks[size].min():
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5), numticks=8))
        axes.xaxis.set_minor_formatter("")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set(xlabel=size, ylabel=label)
    legend(figure, handles, [*names, "Pareto front"])
    return figure


@styled
def worst_against_random(table: pd.DataFrame, scale: Scale) -> Figure:
    figure, (axes,) = panels()
    handles = axes.plot(table["faults"], table["random"], **look(0))
    handles += axes.plot(table["faults"], table[scale.column], **look(1))
    axes.fill_between(table["faults"], table["low"], table["high"], color=look(0)["color"], alpha=0.15, lw=0)
    axes.set(xlabel="faults", ylabel=text(f"{scale.name} on held-out rows"))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if scale.is_share:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    else:
        _score_axis(axes, table[scale.column])
    legend(figure, handles, ["random faults", "worst found"])
    return figure
