"""What the page says of a sweep of a transient fault."""

from collections.abc import Iterator

from unscathed.analysis.figures import criticality
from unscathed.campaigns.results import Results
from unscathed.campaigns.trials import selection, split_selection
from unscathed.report import answers
from unscathed.report.sections import Section, score_form


def sections(results: Results, several_networks: bool) -> Iterator[Section]:
    table, notes, scale = results.corruption(), results.run["notes"], results.scale
    clean = ", ".join(
        format(score, score_form(scale))
        for score in results.networks.groupby("method", observed=True, sort=False)[scale.column].mean()
    )
    unit = "Student's 95% intervals over trained networks" if several_networks else "Clopper–Pearson 95% intervals"
    words = (
        f"Silent data corruption is the share of inferences whose answer has changed. It has if {scale.change}. "
        f"Each row has {table['inferences'].min():,} inferences, and each inference flips of its own. "
        f"Intervals are {unit}, conditional on the rows scored: {notes['rows']}. "
        f"The undamaged {scale.name} is {clean}."
    )
    if spoiled := int(results.trials["nonfinite"].sum()):
        words += f" In all, {spoiled:,} inferences had a NaN or infinite output."
    if "fit" in table:
        words += (
            f" FIT is failures in 10⁹ hours: {notes['upset rate']:g} upsets of each bit in that time, times the bits "
            "exposed, times the corruption by one flip. It takes every bit to be exposed all the time, so it is an "
            "upper bound where layers share their memory or the device sleeps."
        )
    yield Section("Silent data corruption", words, answers.corruption(results))
    if answers.has_curves(results) or len(table) < 2:
        return
    patterns, bits = zip(*map(split_selection, table["only"]), strict=True)
    names = table[["method"] * (table["method"].nunique() > 1)].astype(str).assign(only=list(map(selection, patterns)))
    shares = table.assign(group=names.agg(" ".join, axis=1).str.strip(), bit=bits, mean_changed=table["sdc"])
    label = "silent data corruption"
    if None in bits:
        title = "By layer" if any(patterns) else "By model"
        yield Section(title, figures={"by-layer": criticality.by_layer(shares, label, ("low", "high"))})
    else:
        yield Section("By bit position", figures={"by-bit": criticality.by_bit(shares, label)})
