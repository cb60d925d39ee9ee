"""One look for all figures: sized for a paper, and told apart by marker and dash as well as colour."""

import io
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Okabe and Ito's palette, less its yellow, which is too pale for a line.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
GREY = "#666666"
_MARKERS = "os^Dv<>Ph"
_DASHES = ("-", "--", "-.", (0, (5, 1)), (0, (3, 1, 1, 1, 1, 1)))
_RC: Any = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "lines.markersize": 4,
    "lines.linewidth": 1.4,
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": "unscathed",
    "text.usetex": False,
}
# A decorator for whatever draws: it does so in our style, without changing the caller's.
styled = matplotlib.rc_context(_RC)


def panels(
    count: int = 1, *, width: float = 6.4, height: float = 3.4, across: int = 3, **shared: Any
) -> tuple[Figure, list[Axes]]:
    """A figure of `count` panels, each row `height` inches high."""
    columns = min(count, across)
    rows = -(-count // columns)
    figure = Figure(figsize=(width, height * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for spare in axes[count:]:
        spare.remove()
    return figure, axes[:count]


def look(number: int, **changes: Any) -> dict[str, Any]:
    """The colour, marker and dash of the `number`-th series."""
    choices = {"color": COLOURS, "marker": _MARKERS, "linestyle": _DASHES}
    return {name: each[number % len(each)] for name, each in choices.items()} | changes


def line(axes: Axes, number: int, x: Any, y: Any, low: Any = None, high: Any = None) -> None:
    """Draw the `number`-th series, in a band from `low` to `high` if those are given."""
    axes.plot(x, y, **look(number))
    if low is not None:
        axes.fill_between(x, low, high, color=look(number)["color"], alpha=0.15, lw=0)


def text(name: object) -> str:
    """A user's name for something, kept from being read as mathematics."""
    return "".join(letter if letter.isprintable() else " " for letter in str(name)).replace("$", r"\$")


def name_rows(axes: Axes, names: Sequence[object]) -> None:
    """Label the horizontal bars or boxes at the heights 0, 1, ..., with the first at the top."""
    axes.set_yticks(range(len(names)), [text(name) for name in names])
    axes.invert_yaxis()
    axes.grid(axis="y", visible=False)


def legend(axes: Axes, names: Sequence[object]) -> None:
    """Name a panel's first 24 lines, in the order that they were drawn, beside its figure."""
    # matplotlib hides a label that starts with an underscore, unless something comes before it.
    labels = [f" {label}" if label.startswith("_") else label for label in map(text, names[:24])]
    axes.figure.legend(axes.lines[:24], labels, loc="outside right upper")


@styled
def render(figure: Figure) -> dict[str, bytes]:
    """A figure as the contents of an "svg" and a "pdf" file, which are the same each time. Its layout is then fixed."""
    contents = {}
    for kind, undated in (("svg", "Date"), ("pdf", "CreationDate")):
        figure.savefig(content := io.BytesIO(), format=kind, metadata={undated: None, "Creator": None})
        contents[kind] = content.getvalue()
        # Laying it out takes as long as drawing it, and once is enough.
        figure.set_layout_engine(None)
    return contents
