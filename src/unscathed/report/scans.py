"""What the page says of a scan."""

from collections.abc import Iterator

import numpy as np

from unscathed.analysis.figures import criticality
from unscathed.analysis.figures.curves import worst_against_random
from unscathed.campaigns.scan.result import Scan, ranks_by_changed
from unscathed.faults.sites import Axes
from unscathed.report import answers, domain
from unscathed.report.sections import Section, score_form

_MOST_MAPS = 8
_MEAN = "mean predictions changed by one fault"


def sections(scan: Scan) -> Iterator[Section]:
    notes = scan.run["notes"]
    whole = [name for name, group in scan.groups.items() if group.faults is None]
    words = (
        f"Each fault was tried alone, on {notes['rows']}, where the undamaged model's {scan.scale.name} is "
        f"{scan.clean_score:{score_form(scan.scale)}}. A sample's prediction has changed if {scan.scale.change}. "
        "Near ties change under almost any fault, so the share of faults that change any prediction grows with the "
        "number of rows, and the mean does not. "
    )
    if len(whole) < len(scan.groups) and not scan.missing:
        words += "Where faults were sampled, the brackets hold a Clopper–Pearson 95% interval. "
    yield Section("The answer", words, answers.scan_answer(scan))
    if scan.critical.empty:
        yield Section("The most critical sites", "No single fault that was tried changes a prediction.")
    else:
        yield from _critical(scan, whole)
    if scan.worst_case is not None:
        rows = notes.get("worst case", {}).get("rows", "held-out rows")
        words = (
            f"The faults that together do most damage, found greedily on training rows and scored on {rows}, "
            "beside as many random ones. The band is a 95% interval. worst_case.csv lists them."
        )
        figure = worst_against_random(scan.worst_case, scan.scale)
        yield Section("The worst case", words, figures={"worst-case": figure})
    yield from domain.sections(scan.run, dict.fromkeys(scan.run["settings"]["methods"], notes["off_chip"]))


def _critical(scan: Scan, whole: list[str]) -> Iterator[Section]:
    order = (
        "that change most predictions" if ranks_by_changed(scan.run) else f"after which the {scan.scale.name} is worst"
    )
    words = f"The faults {order}. scan.npz holds the effect of every fault."
    yield Section("The most critical sites", words, answers.critical_sites(scan, 15))
    if len(table := scan.table()) > 1:
        yield Section("By layer", figures={"by-layer": criticality.by_layer(table, _MEAN)})
    if len(bits := scan.by_bit()):
        yield Section("By bit position", figures={"by-bit": criticality.by_bit(bits, _MEAN)})
    worst = {name: scan.changed[name].max(axis=-1) for name in whole}
    if dense := [name for name, each in worst.items() if each.ndim > 1]:
        most, axes = sorted(dense, key=lambda name: -worst[name].max())[:_MOST_MAPS], scan.run["notes"].get("axes", {})
        maps = criticality.heat_maps({name: _heat_map(worst[name], axes.get(name)) for name in dense if name in most})
        yield Section(
            "Heat maps",
            "In a large layer a pixel shows the worst of the sites it covers.",
            figures={"maps": maps},
        )
    for name, sites in worst.items():
        if scan.graph and name in scan.run["notes"].get("groups in the graph", ["synapses", "synapses.delay"]):
            words = "Grey synapses change no prediction. Of a large network, only the most critical are drawn."
            yield Section("The network", words, figures={"graph": criticality.graph(scan.graph, sites)})


def _heat_map(changed: np.ndarray, axes: list[int] | None) -> criticality.HeatMap:
    """Only weights have `axes`, and with them targets and sources."""
    if axes is None:
        shape = " × ".join(map(str, changed.shape))
        return criticality.HeatMap(changed.reshape(len(changed), -1), f"first axis of {shape}", "the other axes")
    joined = Axes(*axes)
    return criticality.HeatMap(joined.by_target(changed), "target", "source" + " in its group" * (joined.groups > 1))
