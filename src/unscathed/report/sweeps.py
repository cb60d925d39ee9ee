"""What the page says of a sweep or a comparison."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from unscathed.analysis import curves
from unscathed.analysis.figures import curves as plots
from unscathed.campaigns.results import Results
from unscathed.faults.base import CATALOGUE
from unscathed.report import answers, domain, transients
from unscathed.report.sections import Section, drop_in_words, interval, number, score_form


def _several_networks(results: Results) -> bool:
    return len(results.networks) > len(results.networks[["data", "method"]].drop_duplicates())


def coverage(results: Results) -> str:
    """What the intervals are, and what they are conditional on."""
    rows = results.run["notes"]["rows"]
    if _several_networks(results):
        return f"Intervals are Student's 95% intervals over trained networks, conditional on the rows scored: {rows}."
    scale, scores = results.scale, results.trials["score"]
    if np.isfinite(scale.high - scale.low) and scores.between(scale.low, scale.high).all():
        kind = "Gaffke's 95% intervals over trials, which allow for rare catastrophic ones"
    else:
        kind = "Student's 95% intervals over trials, which do not allow for a catastrophic one that was not seen"
    return f"Intervals are {kind}. They are conditional on the one network, and on the rows scored: {rows}."


def opening(results: Results) -> Section:
    rate, scale, axis = f"{results.area_rate:g}", results.scale, results.axis
    area = f"g_{rate} is the mean {scale.name} over fault rates from 0 to {rate}, on steps of 0.1. "
    way = f"falls {drop_in_words(scale)} below" if scale.greater_is_better else f"rises {drop_in_words(scale)} above"
    words = (
        f"The tolerated {axis} is where the {scale.name} first {way} that of the undamaged network. "
        f"It is one number where the two swept {axis}s around it are within 25%, and otherwise those two. "
    )
    if np.isinf(scale.high - scale.low):
        words += f"For it and its interval, a trial counts as at most {scale.range:.3g} worse, however wild it is. "
    if scale.greater_is_better is None:
        words = "The measure does not say whether a greater score is better, so there is no tolerated rate or yield. "
    return Section("The answer", area * _has_area(results) + words + coverage(results), answers.answer(results))


def _has_area(results: Results) -> bool:
    return bool(np.isfinite(results.area_rate))


def sections(results: Results) -> Iterator[Section]:
    label = f"g_{results.area_rate:g}"
    if results.is_transient:
        yield from transients.sections(results, _several_networks(results))
    if not answers.has_curves(results):
        yield from fault_domain(results)
        return
    yield opening(results)
    words = "Bands are the intervals. Any dotted line is what the best constant answer scores."
    if spoiled := int((~np.isfinite(results.trials["score"])).sum()):
        words += f" {spoiled:,} trials have no finite score. A mean that includes one has none, and is not drawn."
    yield Section("Resilience", words, figures={"resilience": results.plot()})
    yield from _spread(results, label)
    yield from _before_and_after(results, label)
    yield _costs(results, label)
    yield from _chips(results)
    yield from fault_domain(results)


def _spread(results: Results, label: str) -> Iterator[Section]:
    parts = []
    for key, rows in curves.curves(results.from_zero):
        scores = curves.by_unit(rows)
        weights = curves.area_weights(scores.columns, results.area_rate)
        if weights is not None:
            parts.append((scores[weights.index] @ weights).to_frame("area").assign(**key))
    if parts:
        unit = "a trained network" if _several_networks(results) else "one trial at each rate"
        figure = plots.spread(pd.concat(parts, ignore_index=True).replace([np.inf, -np.inf], np.nan), label)
        yield Section(
            f"The spread of {label}",
            f"Each dot is {unit}. Boxes show the quartiles.",
            figures={"spread": figure},
        )


def _before_and_after(results: Results, label: str) -> Iterator[Section]:
    """Each hardened model against its plain twin, or every model of a sweep against the first."""
    table, rows = results.table(), []
    methods = list(dict.fromkeys(table["method"]))
    pairs = [(name.rpartition("+")[0], name) for name in methods if name.rpartition("+")[0] in methods]
    if not pairs and results.run["settings"]["command"] == "sweep":
        pairs = [(methods[0], name) for name in methods[1:]]
    if len(table) > len(methods):
        return
    table = table.set_index("method")
    for first, second in pairs:
        both, before, after = [results.curve(name) for name in (first, second)], table.loc[first], table.loc[second]
        gain = curves.area(curves.differences(*both), results.area_rate, results.scale.of_differences())
        title = f"{label} gained" if results.scale.greater_is_better else f"change of {label}"
        headline = {title: interval(gain, gain.low, gain.high, "+.3f" if results.scale.is_share else "+.3g")}
        if not _has_area(results):
            headline = _tolerated_change(results, first, second)
        rows.append(
            {
                "before → after": f"{first} → {second}",
                **headline,
                f"clean {results.scale.name}": number(after["score"] - before["score"], score_form(results.scale, "+")),
                **{
                    name.replace("_", " "): number(after[name] - before[name], "+,.0f")
                    for name in ("synapses", "neurons", "input_spikes", "bits")
                },
            }
        )
    if rows:
        words = "Paired differences on fresh damages, which no training or selection has seen, and what they cost."
        yield Section("Before and after", words, pd.DataFrame(rows))


def _tolerated_change(results: Results, *methods: str) -> dict[str, str]:
    if results.scale.greater_is_better is None:
        return {}
    find = results.tolerated_rate if results.axis == "rate" else results.tolerated_count
    limits = (find(method=name) for name in methods)
    return {f"tolerated {results.axis}": " → ".join(f"{each:.2g}" if each.located else repr(each) for each in limits)}


def _costs(results: Results, label: str) -> Section:
    words = "Means over networks. Input spikes are per sample. Bits are those of the weights and their protection."
    sized = results.network_areas(results.area_rate).merge(results.networks).dropna(subset="area")
    size = "synapses" if sized["synapses"].nunique() > 1 else "bits"
    figures = {}
    if sized[size].nunique() > 1 and results.scale.greater_is_better is not None:
        figures["size"] = plots.size_against_area(sized, label, size, results.scale.sign("a report"))
    return Section("Size and cost", words, answers.costs(results), figures)


def _chips(results: Results) -> Iterator[Section]:
    words = (
        "The rate of silent data corruption: the share of samples whose prediction has changed, for better or worse. "
        f"It has if {results.scale.change}. Bands are 95% intervals."
    )
    if spoiled := int(results.trials["nonfinite"].sum()):
        words += f" In all, {spoiled:,} samples had a NaN or infinite output."
    summary = results.summary.assign(low=results.summary["changed_low"], high=results.summary["changed_high"])
    changed = plots.against_rate(summary, "changed", "predictions changed")
    yield Section("Changed predictions", words, figures={"changed": changed})
    if (scale := results.scale).greater_is_better is not None and not results.is_transient:
        words = f"The share of chips, one a trial, at most {drop_in_words(scale)} worse in {scale.name} than undamaged."
        if results.axis == "rate" and any(
            _draws_exact_counts(part) for part in results.run["settings"]["fault"].split(" & ")
        ):
            words += (
                " Every chip here has the same number of faults. On real chips that number varies: "
                "add count=binomial to the fault for a true yield."
            )
        yield Section("Yield", words, figures={"yield": plots.against_rate(results.chip_yield(), "yield", "yield")})


def _draws_exact_counts(fault: str) -> bool:
    kind = CATALOGUE.get(fault.partition(",")[0])
    usually = kind is None or (kind.count == "exact" and kind.picks_sites)
    return "count=exact" in fault or (usually and "count=binomial" not in fault)


def fault_domain(results: Results) -> Iterator[Section]:
    parts = results.networks.drop_duplicates("method")[["method", "off_chip"]].astype(str).to_numpy()
    return domain.sections(results.run, {method: listed.split("; ") if listed else [] for method, listed in parts})
