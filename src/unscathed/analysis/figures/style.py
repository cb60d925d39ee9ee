"""One look for all figures: sized for a paper, and told apart by marker and dash as well as colour."""

import io
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeVar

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
P = ParamSpec("P")
R = TypeVar("R")


def styled(draw: Callable[P, R]) -> Callable[P, R]:
    """Draw in our style without changing the caller's."""

    @wraps(draw)
    def within(*args: P.args, **kwargs: P.kwargs) -> R:
        with matplotlib.rc_context(_RC):
            return draw(*args, **kwargs)

    return within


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


def text(name: object) -> str:
    """A user's name for something, kept from being read as mathematics."""
    return "".join(letter if letter.isprintable() else " " for letter in str(name)).replace("$", r"\$")


def legend(figure: Figure, handles: Sequence[Any], labels: Sequence[object]) -> None:
    # matplotlib hides a label that starts with an underscore, unless something comes before it.
    shown = [text(label) for label in labels]
    figure.legend(handles[:24], [f" {s}" if s.startswith("_") else s for s in shown[:24]], loc="outside right upper")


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
