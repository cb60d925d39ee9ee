"""Tables I–III and Figures 1–13 of Schuman et al. 2020, from our own runs."""

from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from unscathed.analysis import curves
from unscathed.analysis.figures.curves import against_rate, rate_axis
from unscathed.analysis.figures.style import legend, look, panels, styled, text
from unscathed.campaigns.results import Results
from unscathed.report import sweeps
from unscathed.report.page import write_page
from unscathed.report.sections import Section, number, settings_section

COMMAND = "spiking study"
_RESILIENT = "eons ω="
# The paper scores these on one draw at each rate.
_ONE_DRAW = ("whetstone", "slayer")


def resilient_name(omega: float) -> str:
    return f"{_RESILIENT}{omega:g}"


def _as_in_paper(results: Results) -> pd.DataFrame:
    """Each network's accuracy by rate: the first trial for Whetstone and SLAYER, and the mean for the others."""
    rows = results.from_zero
    rows = rows[~rows["method"].isin(_ONE_DRAW) | (rows["trial"] == 0)]
    return (
        rows.groupby(["data", "method", "network", "rate"], observed=True, sort=False)["score"].mean().unstack("rate")
    )


def best_networks(results: Results) -> pd.DataFrame:
    """The paper's rule: of each method's networks, the one with the highest g on the test rows."""
    scores = _as_in_paper(results)
    weights = curves.area_weights(scores.columns, results.area_rate)
    weights = pd.Series({0.0: 1.0}) if weights is None else weights
    table = scores[weights.index].assign(g=scores[weights.index] @ weights).dropna()
    best = table.loc[table.groupby(["data", "method"], observed=True, sort=False)["g"].idxmax()].reset_index()
    return best.merge(results.networks[["data", "method", "network", "neurons", "synapses"]])


def _best_table(best: pd.DataFrame, methods: list[str], label: str) -> pd.DataFrame:
    rows = best[best["method"].isin(methods)]
    columns = {f"rate {rate:g}": [f"{v:.1%}" for v in rows[rate]] for rate in rows if isinstance(rate, float)}
    sizes = {name: [f"{v:,}" for v in rows[name]] for name in ("neurons", "synapses")}
    return rows[["data", "method"]].assign(**columns, **{label: [number(g, ".2f") for g in rows["g"]]}, **sizes)


def _mean_curves(results: Results, methods: list[str]) -> Figure:
    """The mean over networks, in a band of one standard deviation."""
    results = results.where(method=methods)
    means = results.trials.groupby(["method", "network", "rate"], observed=True, sort=False)["score"].mean()
    table = means.groupby(["method", "rate"], observed=True, sort=False).agg(["mean", "std"]).reset_index()
    table = table.assign(low=table["mean"] - table["std"], high=(table["mean"] + table["std"]).clip(upper=1))
    return against_rate(table, "mean", "accuracy", results.networks["baseline"].mean())


@styled
def _gaussians(results: Results, methods: list[str]) -> Figure:
    areas = results.network_areas(results.area_rate).groupby("method", observed=True)["area"].agg(["mean", "std"])
    areas = areas.reindex(methods).dropna(subset="mean").fillna(0).clip(lower=1e-3)
    figure, (axes,) = panels(height=2.8)
    grid = np.linspace((areas["mean"] - 4 * areas["std"]).min(), min(1, (areas["mean"] + 4 * areas["std"]).max()), 400)
    for place, (mean, deviation) in enumerate(areas.to_numpy()):
        density = np.exp(-0.5 * ((grid - mean) / deviation) ** 2) / (deviation * np.sqrt(2 * np.pi))
        axes.plot(grid, density, markevery=[int(density.argmax())], **look(place))
    axes.set(xlabel=f"g_{results.area_rate:g}", ylabel="density of the fitted Gaussian")
    legend(axes, list(areas.index))
    return figure


@styled
def _every_network(results: Results, methods: list[str]) -> Figure:
    scores = _as_in_paper(results).droplevel("data")
    figure, axes = panels(len(methods), height=2.3, across=2, sharex=True, sharey=True)
    for place, (panel, method) in enumerate(zip(axes, methods, strict=True)):
        mine = scores[scores.index.get_level_values("method") == method]
        panel.plot(mine.columns, mine.T.to_numpy(), color=look(place)["color"], alpha=0.3, linewidth=0.6)
        panel.set(title=text(method), ylabel="accuracy")
        panel.yaxis.set_major_formatter(PercentFormatter(1))
        rate_axis(panel, scores.columns)
        panel.label_outer()
    return figure


def _sections(results: Results) -> Iterator[Section]:
    label, best = f"g_{results.area_rate:g}", best_networks(results)
    sets, methods = (list(dict.fromkeys(results.networks[name])) for name in ("data", "method"))
    resilient = [name for name in methods if name.startswith(_RESILIENT)]
    plain = [name for name in methods if name not in resilient]
    places = count(1)

    def figures(title: str, words: str, draw: Callable, shown: list[str], on: list[str] = sets) -> Iterator[Section]:
        """A numbered figure of the methods `shown`, for each data set."""
        for name in on:
            place, figure = next(places), draw(results.where(data=name), shown)
            yield Section(f"Figure {place}. {title} on {name}", words, figures={f"figure-{place:02}": figure})

    yield sweeps.opening(results)
    shapes = pd.DataFrame(results.run["notes"]["shapes"]).T.reset_index(names="data")
    yield Section("Table I. The data sets", table=shapes)
    rule = (
        "The paper's rule, which flatters: each method's best network, chosen on the test rows, "
        "with one draw a rate for Whetstone and SLAYER."
    )
    yield Section("Table II. The best networks", rule, _best_table(best, plain, label))
    band = "The mean over networks, in a band of one standard deviation."
    yield from figures("Resilience", band, _mean_curves, plain)
    yield from figures(label, "", _gaussians, plain)
    words = "A line a network: one draw a rate for Whetstone and SLAYER, and the mean of all draws for the others."
    yield from figures("Every network", words, _every_network, plain, on=sets[-1:])
    if resilient:
        yield from figures("Resilient EONS", band, _mean_curves, ["eons", *resilient])
        shown = [name for name in plain if name != "reservoir"] + resilient[-1:]
        yield from figures(f"{label} with resilient EONS", "", _gaussians, shown)
        yield Section("Table III. The best resilient networks", rule, _best_table(best, ["eons", resilient[-1]], label))
    yield from sweeps.fault_domain(results)
    yield settings_section(results.run)


def write(results: Results, folder: Path) -> Path:
    sections = [Section("No trials yet")] if results.trials.empty else _sections(results)
    return write_page(folder, "Resilience of spiking networks, after Schuman et al. 2020", sections, results.warnings)
