"""The tables that answer a campaign's question, as text. The page and the terminal show the same."""

import numpy as np
import pandas as pd

from unscathed.analysis.tolerance import ToleratedRate
from unscathed.campaigns.results import TOLERATED, Results
from unscathed.campaigns.scan.result import Scan
from unscathed.models.tasks.scale import Scale
from unscathed.report.sections import interval, number, score_form


def _who(table: pd.DataFrame) -> pd.DataFrame:
    varying = [name for name in ("data", "method", "only") if name == "method" or table[name].nunique() > 1]
    return table[varying].astype(str)


def answer(results: Results) -> pd.DataFrame:
    table, scale = results.table(), results.scale
    columns = {f"clean {scale.name}": [number(value, score_form(scale)) for value in table["score"]]}
    if np.isfinite(results.area_rate):
        areas = table[["area", "low", "high"]].to_numpy()
        columns[f"g_{results.area_rate:g} [95%]"] = [
            interval(g, low, high, ".3f" if scale.is_share else ".4g") for g, low, high in areas
        ]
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
            "critical": [
                interval(mean, low, high, ".2%") for mean, low, high in table[["critical", "low", "high"]].to_numpy()
            ],
            "mean predictions changed": [number(share, ".3%") for share in table["mean_changed"]],
            most_lost: [number(share, score_form(scale)) for share in table["most_lost"]],
        }
    )


def critical_sites(scan: Scan, count: int) -> pd.DataFrame:
    table = scan.critical.head(count)
    changes = scan.scale.sign("a scan") * scan.score_gained(table["gained"])
    bits = [scan.groups[name].bits for name in table["group"]]
    columns = {
        "group": table["group"].astype(str),
        "site": table["position"],
        "bit": [str(each[variant]) if each else "" for each, variant in zip(bits, table["variant"], strict=True)],
        "value": [number(value, ".4g") for value in table["value"]],
        "becomes": [f"{value:.4g}" for value in table["becomes"]],
        "predictions changed": [f"{changed:,}" for changed in table["changed"]],
        scan.scale.name: [number(change, score_form(scan.scale, "+")) for change in changes],
    }
    return pd.DataFrame(columns).drop(columns=[] if any(bits) else ["bit"])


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
