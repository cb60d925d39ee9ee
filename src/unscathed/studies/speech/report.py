"""Tables 1–2 and Figures 1–4 of Lee, Hwang and Sung (2014), from our own runs."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from unscathed.analysis.figures.style import COLOURS, GREY, legend, line, panels, styled
from unscathed.campaigns.merge import merged
from unscathed.campaigns.store import written
from unscathed.campaigns.store.folder import holds_a_run, unfinished
from unscathed.campaigns.store.tables import to_csv
from unscathed.report.page import write_page
from unscathed.report.sections import Section, interval, settings_section
from unscathed.studies.speech.findings import MODEST, NEGLIGIBLE, Findings
from unscathed.studies.speech.networks import Entry, entries, read_measured
from unscathed.studies.speech.settings import CONVENTIONAL, FAULTS, SpeechStudy
from unscathed.support.errors import InputError
from unscathed.support.progress import log

_WEIGHT_FAULTS, _UNIT_FAULTS = FAULTS[:2], FAULTS[2:]


@styled
def _levels(shares: np.ndarray) -> Figure:
    figure, (axes,) = panels(height=2.4)
    axes.bar(np.linspace(0, 1, len(shares)), 100 * shares, width=0.7 / len(shares), color=COLOURS[0])
    axes.set(xlabel="output of a hidden unit", ylabel="share of outputs (%)")
    axes.grid(axis="x", visible=False)
    return figure


@styled
def _curves(findings: Findings, faults: tuple[str, ...], networks: Mapping[str, tuple[int, str]]) -> Figure:
    """A panel a fault and a line a network, in a band from its best trial to its worst."""
    figure, every = panels(len(faults), height=2.7, across=2, sharey=True)
    for place, (axes, fault) in enumerate(zip(every, faults, strict=True)):
        for number, network in enumerate(networks.values()):
            errors = findings.curve(fault, *network)
            line(axes, number, 100 * errors.columns, errors.mean(), errors.min(), errors.max())
        axes.axhline(100 * (1 - findings.baseline), color=GREY, linestyle=":", linewidth=1.2)
        axes.set(title=fault, xlabel="fault rate (%)", ylabel="" if place % 2 else "frame error (%)")
    legend(every[-1], [*networks, "majority class"])
    return figure


def _worded(table: pd.DataFrame, estimate: str | None = None) -> pd.DataFrame:
    """Numbers as text, with the columns "low" and "high" joined to the column `estimate`."""
    if estimate:
        texts = [interval(mean, low, high, ".2f") for mean, low, high in table[[estimate, "low", "high"]].values]
        table = table.drop(columns=["low", "high"]).assign(**{estimate: texts})
    return table.map(lambda cell: f"{cell:.2f}" if isinstance(cell, float) else cell)


def _sections(findings: Findings, tables: dict[str, pd.DataFrame], levels: list[int] | None) -> Iterator[Section]:
    study, wide = findings.study, findings.study.widest
    swept = f"{study.trials} trials a rate on {findings.trials['samples'].max():,} test frames"
    claims = _worded(tables["claims"], "points")
    claims["claim"] += ": " + claims.pop("measured")
    yield Section(
        "The paper's claims",
        "Differences of frame error in points, with 95% intervals. Each is conditional on one trained "
        f"network of each kind. Those over trials ({swept}) are Student's: they also take the test frames "
        "as given, and do not allow for rare catastrophic damages, as those in each sweep's summary.csv do. "
        f"Those over recordings are bootstrap intervals. “Barely” is read as within {NEGLIGIBLE:g} point, "
        f"and “modest” as under {MODEST:g}. Faults reach neither the input encoder nor the biases.",
        claims,
    )
    yield Section(
        "Table 1: weight levels and signal bits",
        f"Frame error (%) of the conventional {wide}-unit network on all test frames.",
        _worded(tables["table-1"]),
    )
    yield Section(
        "Table 2: width and training method",
        "Frame error (%) on all test frames. Fixed point is ternary weights with 3-bit signals, retrained. "
        "The interval of its loss is a bootstrap over test recordings.",
        _worded(tables["table-2"], "loss"),
    )
    figures = {"speech-1": _levels(np.array(levels) / sum(levels))} if levels else {}
    yield Section(
        "Figure 1: outputs of the hidden units", "" if levels else "Run the study again to draw it.", figures=figures
    )
    bands = f"Means of {swept}. A band spans the trials."
    widths = {f"{width} units": (width, method) for width, method in study.networks if method == CONVENTIONAL}
    methods = {method: (wide, method) for method in study.methods}
    for number, title, faults, networks in (
        (2, "conventional networks by width", FAULTS, widths),
        (3, "unit faults by training method", _UNIT_FAULTS, methods),
        (4, "weight faults by training method", _WEIGHT_FAULTS, methods),
    ):
        figures = {f"speech-{number}": _curves(findings, faults, networks)}
        yield Section(f"Figure {number}: {title}", bands, figures=figures)
    if "hardening" in tables:
        words = f"Frame error (%) under the fault that the aware network trained against, over {swept}."
        yield Section(f"Training against {study.aware}", words, _worded(tables["hardening"], "rise"))


def write_report(folders: Sequence[Path], out: Path, run: dict[str, Any]) -> Path:
    """Write into `out` the page of what the folders hold, its figures, and each table as CSV."""
    study = SpeechStudy.of_settings(run["settings"])
    title = f"Fault tolerance of fixed-point speech networks on {next(iter(run['settings']['data']))}"

    def measured(name: str) -> Any:
        return next(filter(None, (read_measured(folder, name) for folder in folders)), None)

    errors = [measured(entry.errors_file) for entry in entries(study) if entry.stage == "retrained"]
    parts = ([folder / fault for folder in folders if holds_a_run(folder / fault)] for fault in FAULTS)
    sweeps: list[Any] = [merged(paths) for paths in parts if paths]
    absent, unswept = errors.count(None), len(FAULTS) - sum(not each.missing for each in sweeps)
    if absent or unswept:
        left = (absent, len(errors), "networks") if absent else (unswept, len(FAULTS), "sweeps")
        log.warning(warning := unfinished(run, *left))
        return write_page(out, title, [settings_section(run)], [warning])
    trials = pd.concat([each.trials for each in sweeps])
    study = study.model_copy(update={"trials": trials["trial"].nunique()})

    @cache
    def errors_of(entry: Entry) -> np.ndarray:
        if (counts := measured(entry.errors_file)) is None:
            raise InputError(f"{entry.errors_file} is missing or was edited. Run the study again to mend it.")
        return np.array([counts["wrong"], counts["frames"]])

    findings = Findings(study, errors_of, trials, sweeps[0].networks["baseline"].mean())
    tables = {"table-1": findings.table_1(), "table-2": findings.table_2(), "claims": findings.claims()}
    if not (hardening := findings.hardening()).empty:
        tables["hardening"] = hardening
    for name, table in tables.items():
        written.write(out, f"{name}.csv", to_csv(table))
    levels = measured(Entry("retrained", study.widest).levels_file)
    return write_page(out, title, [*_sections(findings, tables, levels), settings_section(run)])
