"""Figures of sweeps and comparisons."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatterSciNotation, LogLocator, MaxNLocator, PercentFormatter

from unscathed.analysis.curves import axis_of
from unscathed.analysis.figures.style import GREY, legend, line, look, name_rows, panels, styled, text
from unscathed.models.tasks.scale import Scale


def _curves(table: pd.DataFrame) -> dict[Any, pd.DataFrame]:
    """Each curve's rows, named by what tells it from the others: its data, method, fault or selection."""
    varying = [name for name in ("data", "method", "fault", "only") if name in table and table[name].nunique() > 1]
    names = table[varying or ["method"]].astype(str).agg(", ".join, axis=1)
    return dict(list(table.groupby(names, sort=False)))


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
    table: pd.DataFrame, column: str, label: str, baseline: float = np.nan, *, percent: bool = True
) -> Figure:
    """One line a curve of `table[column]` against rate, in a band from "low" to "high".

    `baseline` is what the best constant answer scores.
    """
    figure, (axes,) = panels()
    curves, axis = _curves(table), axis_of(table)
    for number, rows in enumerate(curves.values()):
        line(axes, number, rows[axis], rows[column], rows["low"], rows["high"])
    names = list(curves)
    if np.isfinite(baseline):
        axes.axhline(baseline, color=GREY, linestyle=":", linewidth=1.2)
        names.append("majority class" if percent else "a constant answer")
    rate_axis(axes, table[axis], axis)
    _score_axis(axes, table[column], label, percent)
    legend(axes, names)
    return figure


def _score_axis(axes: Axes, scores: pd.Series, label: str, percent: bool) -> None:
    axes.set_ylabel(text(label))
    # An error can grow by many decades, and a linear scale would then show only the last point.
    positive = scores[(scores > 0) & np.isfinite(scores)]
    if percent:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    elif len(positive) and positive.max() > 100 * positive.min() and not (scores < 0).any():
        if (scores == 0).any():
            axes.set_yscale("symlog", linthresh=10 ** np.floor(np.log10(positive.min())))
            axes.set_ylim(bottom=0)
        else:
            axes.set_yscale("log")
            axes.set_ylim(bottom=positive.min() / 2)


@styled
def spread(areas: pd.DataFrame, label: str) -> Figure:
    """Each curve's values of "area": a box of the quartiles, and a dot for each of the first 200."""
    curves = _curves(areas)
    figure, (axes,) = panels(height=0.9 + 0.36 * len(curves))
    for number, rows in enumerate(curves.values()):
        values, style = rows["area"].dropna().to_numpy(), look(number, linestyle="none")
        box: Any = {part: {"color": GREY} for part in ("boxprops", "whiskerprops", "medianprops")}
        axes.boxplot(
            values, positions=[number], orientation="horizontal", widths=0.6, whis=(0, 100), showcaps=False, **box
        )
        jitter = np.random.default_rng(0).uniform(-0.18, 0.18, len(values[:200]))
        axes.plot(values[:200], number + jitter, alpha=0.75, markeredgewidth=0, **style)
    name_rows(axes, list(curves))
    axes.set_xlabel(label)
    return figure


def pareto_front(size: np.ndarray, merit: np.ndarray) -> np.ndarray:
    """The places of the points that no other beats on both counts, from the smallest."""
    order = np.lexsort((-merit, size))
    return order[merit[order] > np.maximum.accumulate(np.append(-np.inf, merit[order][:-1]))]


@styled
def size_against_area(networks: pd.DataFrame, label: str, size: str, sign: int) -> Figure:
    """Each network's "area" against its column `size`. `sign` is −1 where a lower area is better."""
    figure, (axes,) = panels()
    curves = _curves(networks)
    for number, rows in enumerate(curves.values()):
        axes.plot(rows[size], rows["area"], alpha=0.8, **look(number, linestyle="none", markersize=5))
    front = networks.iloc[pareto_front(networks[size].to_numpy(), sign * networks["area"].to_numpy())]
    reach = np.append(front[size], networks[size].max()), np.append(front["area"], front["area"].iloc[-1])
    axes.step(*reach, where="post", color=GREY, linewidth=1, zorder=1)
    if networks[size].max() > 10 * networks[size].min():
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5), numticks=8))
        axes.xaxis.set_minor_formatter("")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set(xlabel=size, ylabel=label)
    legend(axes, [*curves, "Pareto front"])
    return figure


@styled
def worst_against_random(table: pd.DataFrame, scale: Scale) -> Figure:
    figure, (axes,) = panels()
    line(axes, 0, table["faults"], table["random"], table["low"], table["high"])
    line(axes, 1, table["faults"], table[scale.column])
    axes.set_xlabel("faults")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _score_axis(axes, table[scale.column], f"{scale.name} on held-out rows", scale.is_share)
    legend(axes, ["random faults", "worst found"])
    return figure
