"""The tables that answer a campaign's question, as text. The page and the terminal show the same."""

import numpy as np
import pandas as pd

from unscathed.analysis.tolerance import ToleratedRate
from unscathed.campaigns.plan import levels
from unscathed.campaigns.results import TOLERATED, Results
from unscathed.campaigns.scan.result import Scan
from unscathed.models.tasks.scale import Scale
from unscathed.report.sections import interval, number, score_form


def _who(table: pd.DataFrame) -> pd.DataFrame:
    varying = [name for name in ("data", "method", "only") if name == "method" or table[name].nunique() > 1]
    return table[varying].astype(str)


def _intervals(table: pd.DataFrame, form: str) -> list[str]:
    return [interval(mean, low, high, form) for mean, low, high in table.to_numpy()]


def has_curves(results: Results) -> bool:
    """The usual experiment with a transient fault has one count, and so no curve and no tolerated rate."""
    return not results.is_transient or sum(level > 0 for level in levels(results.run)) != 1


def headlines(results: Results) -> list[pd.DataFrame]:
    tables = [corruption(results)] if results.is_transient else []
    return [*tables, answer(results)] if has_curves(results) else tables


def corruption(results: Results) -> pd.DataFrame:
    table, of_counts = results.corruption(), results.axis == "count"
    flips = "flips of each fault" if "&" in results.run["settings"]["fault"] else "flips"
    columns = {
        flips if of_counts else "rate": [f"{level:g}" for level in table[results.axis]],
        "bits exposed": [number(bits, ",.0f") for bits in table["sites"]],
        "silent data corruption [95%]": _intervals(table[["sdc", "low", "high"]], ".3%"),
    }
    if "fit" in table:
        columns["FIT [95%]"] = _intervals(table[["fit", "fit_low", "fit_high"]], ".3g")
    return _who(table).assign(**columns)


def answer(results: Results) -> pd.DataFrame:
    table, scale = results.table(), results.scale
    columns = {f"clean {scale.name}": [number(value, score_form(scale)) for value in table["score"]]}
    if np.isfinite(results.area_rate):
        areas = table[["area", "low", "high"]]
        columns[f"g_{results.area_rate:g} [95%]"] = _intervals(areas, ".3f" if scale.is_share else ".4g")
    if scale.greater_is_better is not None:
        limits = table[[f"tolerated_{results.axis}", *TOLERATED]].to_numpy()
        tolerated = [ToleratedRate(rate, low, high, (before, after)) for rate, low, high, before, after in limits]
        # Five points of a share go without saying. Any other mark must stand beside the figure.
        mark = "" if scale.is_share and scale.drop == 0.05 else f" for {-scale.sign('a report') * scale.drop:+.3g}"
        title = f"tolerated {results.axis}{mark}" + (" [95%]" if any(each.located for each in tolerated) else "")
        columns[title] = list(map(repr, tolerated))
    return _who(table).assign(
        **columns, **{name: [number(v, ",.0f") for v in table[name]] for name in ("neurons", "synapses")}
    )


def costs(results: Results) -> pd.DataFrame:
    table = results.table()
    names = ("neurons", "synapses", "input_neurons", "input_spikes", "bits")
    return _who(table).assign(**{name.replace("_", " "): [number(v, ",.0f") for v in table[name]] for name in names})


def scan_answer(scan: Scan) -> pd.DataFrame:
    table, scale = scan.table(), scan.scale
    most_lost = f"most {scale.name} {'lost' if scale.greater_is_better else 'added'}"
    return pd.DataFrame(
        {
            "group": table["group"],
            "faults": [f"{count:,}" for count in table["faults"]],
            "scanned": [f"{count:,}" for count in table["scanned"]],
            "mean predictions changed": [number(share, ".3%") for share in table["mean_changed"]],
            "most changed": [number(share, ".1%") for share in table["most_changed"]],
            most_lost: [number(share, score_form(scale)) for share in table["most_lost"]],
            "change any": _intervals(table[["critical", "low", "high"]], ".2%"),
        }
    )


def critical_sites(scan: Scan, count: int) -> pd.DataFrame:
    table = scan.critical.head(count)
    changes = scan.scale.sign("a scan") * scan.score_gained(table["gained"])
    bits = [scan.groups[name].bits for name in table["group"]]
    columns = {
        "group": table["group"].astype(str),
        "site": table["position"],
        "index": table["site"].astype(str),
        "bit": [str(each[variant]) if each else "" for each, variant in zip(bits, table["variant"], strict=True)],
        "value": [number(value, _form_of(value)) for value in table["value"]],
        "becomes": [format(value, _form_of(value)) for value in table["becomes"]],
        "predictions changed": [f"{changed:,}" for changed in table["changed"]],
        scan.scale.name: [number(change, score_form(scan.scale, "+")) for change in changes],
    }
    # A value in flight differs from sample to sample.
    unsaid = ["value", "becomes"] if table[["value", "becomes"]].isna().all(axis=None) else []
    # A defect map names a site by its flat index.
    unsaid += ["index"] if (table["site"].astype(str) == table["position"]).all() else []
    return pd.DataFrame(columns).drop(columns=unsaid + ([] if any(bits) else ["bit"]))


def _form_of(value: float) -> str:
    """Integer codes are given in full, up to a bias's 32 bits."""
    return ".0f" if abs(value) < 2**32 and value % 1 == 0 else ".4g"


def worst_faults(scan: Scan) -> pd.DataFrame:
    """The score as the faults of the worst case are added one by one. Empty if there was no search for them."""
    if scan.worst_case is None:
        return pd.DataFrame()
    found, form = scan.worst_case.iloc[1:], score_form(scan.scale)
    return (
        found[["faults", "group", "site"]]
        .astype(str)
        .assign(
            **{
                f"worst {scan.scale.name}": [number(score, form) for score in found[scan.scale.column]],
                "with random faults": [number(score, form) for score in found["random"]],
            }
        )
    )


def repair_answer(outcome: pd.DataFrame, scale: Scale) -> pd.DataFrame:
    outcome = outcome.rename(columns={scale.column: scale.name})
    forms = {scale.name: score_form(scale), "share_of_clean": ".1%", "neurons": ",", "synapses": ",", "bits": ","}
    forms = {name: form for name, form in forms.items() if name in outcome}
    columns = {name.replace("_", " "): [format(value, form) for value in outcome[name]] for name, form in forms.items()}
    return outcome[["model"]].assign(**columns)
