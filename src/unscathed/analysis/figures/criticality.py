"""Figures of scans."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize, PowerNorm
from matplotlib.figure import Figure
from matplotlib.patches import Circle, FancyArrowPatch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from unscathed.analysis.figures.style import COLOURS, legend, line, look, name_rows, panels, styled, text

# Light for harmless and dark for critical, which survives printing in grey.
_HEAT = ListedColormap(colormaps["magma_r"](np.linspace(0.0, 0.92, 256)))
_MOST_PIXELS = 256
_MOST_ARROWS = 600


class HeatMap(NamedTuple):
    """A matrix of predictions changed, with what its rows and its columns are."""

    matrix: np.ndarray
    rows: str
    columns: str


@styled
def by_layer(table: pd.DataFrame, label: str, ends: tuple[str, str] | None = None) -> Figure:
    """A bar of "mean_changed" for each "group", with an interval between the columns `ends`."""
    figure, (axes,) = panels(height=0.9 + 0.3 * len(table))
    means = table["mean_changed"]
    reach = ends and (means - table[ends[0]], table[ends[1]] - means)
    axes.barh(range(len(table)), means, 0.6, xerr=reach, color=COLOURS[0])
    name_rows(axes, list(table["group"]))
    axes.set(xlabel=label, xlim=(0, None))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    return figure


@styled
def by_bit(table: pd.DataFrame, label: str) -> Figure:
    figure, (axes,) = panels()
    for number, (_, rows) in enumerate(table.groupby("group", sort=False)):
        line(axes, number, rows["bit"], rows["mean_changed"])
    axes.set(xlabel="bit position (0 is the least significant)", ylabel=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    if any(table["group"]):
        legend(axes, list(table["group"].unique()))
    return figure


def _scale(largest: float) -> Normalize:
    return PowerNorm(0.5, 0, max(1, largest))


def _colour_bar(figure: Figure, axes: Any, scale: Normalize, shrink: float) -> None:
    label, ticks = "predictions changed by the worst value", MaxNLocator(6, integer=True)
    figure.colorbar(ScalarMappable(scale, _HEAT), ax=axes, label=label, ticks=ticks, shrink=shrink)


@styled
def heat_maps(layers: dict[str, HeatMap]) -> Figure:
    """A map of each matrix. Where one is too large to show whole, a pixel is the worst of its sites."""
    figure, axes = panels(len(layers), height=3.0, across=2)
    scale = _scale(max(layer.matrix.max() for layer in layers.values()))
    for panel, (name, (matrix, rows, columns)) in zip(axes, layers.items(), strict=True):
        shown = matrix
        for axis, length in enumerate(matrix.shape):
            shown = np.maximum.reduceat(shown, np.arange(0, length, -(-length // _MOST_PIXELS)), axis)
        extent = (-0.5, matrix.shape[1] - 0.5, matrix.shape[0] - 0.5, -0.5)
        panel.imshow(shown, cmap=_HEAT, norm=scale, aspect="auto", interpolation="none", extent=extent)
        panel.set(title=text(name), xlabel=columns, ylabel=rows)
        panel.grid(visible=False)
        for ticks in (panel.xaxis, panel.yaxis):
            ticks.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    _colour_bar(figure, axes, scale, min(1.0, 2.4 / len(layers)))
    return figure


@styled
def graph(wiring: dict[str, np.ndarray], changed: np.ndarray) -> Figure:
    """Inputs on the left, outputs on the right and hidden neurons in a ring, with the most critical synapses."""
    drawn = np.argsort(changed, kind="stable")[-_MOST_ARROWS:]
    sources, targets = wiring["sources"][drawn], wiring["targets"][drawn]
    used = np.union1d(sources, targets)
    outputs = wiring["outputs"]
    inputs = np.setdiff1d(np.intersect1d(wiring["inputs"], used), outputs)
    hidden = np.setdiff1d(used, np.union1d(inputs, outputs))
    turn = 2 * np.pi * (np.arange(len(hidden)) + 0.25) / max(1, len(hidden))
    places = {"hidden": (hidden, np.cos(turn), np.sin(turn))}
    for role, neurons, x in (("input", inputs, -1.7), ("output", outputs, 1.7)):
        places[role] = neurons, np.full(len(neurons), x), np.linspace(1.2, -1.2, len(neurons) + 2)[1:-1]
    at: dict[int, Any] = {n: (x, y) for role in places.values() for n, x, y in zip(*role, strict=True)}

    figure, (axes,) = panels(width=7.2, height=4.4)
    scale = _scale(changed.max())
    for source, target, count in zip(sources, targets, changed[drawn], strict=True):
        style: Any = {
            "color": _HEAT(scale(count)) if count else "#d4d4d4",
            "linewidth": 0.5 + 1.3 * scale(count),
        }
        if source == target:
            axes.add_patch(Circle((at[source][0], at[source][1] + 0.06), 0.06, fill=False, **style))
        else:
            bend: Any = {"connectionstyle": "arc3,rad=0.12", "shrinkA": 4, "shrinkB": 4, "mutation_scale": 7}
            axes.add_patch(FancyArrowPatch(at[source], at[target], arrowstyle="-|>", **bend, **style))
    roles = [role for role in ("input", "hidden", "output") if len(places[role][0])]
    dots = {"linestyle": "none", "markersize": 6 if len(at) < 60 else 3.5, "zorder": 3}
    handles = [axes.plot(*places[role][1:], **look(2 * n, **dots))[0] for n, role in enumerate(roles)]
    for neuron, (x, y) in at.items() if len(at) <= 60 else ():
        axes.annotate(
            str(neuron),
            (x, y),
            (-6 if x < 0 else 6, 0),
            textcoords="offset points",
            fontsize=7,
            va="center",
            ha="right" if x < 0 else "left",
        )
    axes.set(xlim=(-1.95, 1.95), ylim=(-1.25, 1.25), aspect="equal")
    axes.set_axis_off()
    figure.legend(handles, roles, loc="outside lower center", ncols=3)
    _colour_bar(figure, axes, scale, 0.8)
    return figure
