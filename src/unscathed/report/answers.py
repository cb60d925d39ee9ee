"""The tables that answer a campaign's question, as text. The page and the terminal show the same."""

import numpy as np
import pandas as pd

from unscathed.analysis.tolerance import ToleratedRate
from unscathed.campaigns.results import TOLERATED, Results
from unscathed.campaigns.scan.result import Scan
from unscathed.report.sections import interval, number


def _who(table: pd.DataFrame) -> pd.DataFrame:
    varying = [name for name in ("data", "method", "only") if name == "method" or table[name].nunique() > 1]
    return table[varying].astype(str)


def answer(results: Results) -> pd.DataFrame:
    table = results.table()
    accuracy = table["baseline"].notna().all()
    columns = {
        "clean accuracy" if accuracy else "clean score": [
            number(v, ".1%" if accuracy else ".4g") for v in table["accuracy"]
        ]
    }
    if np.isfinite(results.area_rate):
        columns[f"g_{results.area_rate:g} [95%]"] = list(map(interval, table["area"], table["low"], table["high"]))
    tolerated = [
        ToleratedRate(rate, low, high, (before, after))
        for rate, low, high, before, after in table[TOLERATED].to_numpy()
    ]
    columns["tolerated rate" + (" [95%]" if any(each.located for each in tolerated) else "")] = list(
        map(repr, tolerated)
    )
    return _who(table).assign(
        **columns, **{name: [number(v, ",.0f") for v in table[name]] for name in ("neurons", "synapses")}
    )


def costs(results: Results) -> pd.DataFrame:
    table = results.table()
    names = ("neurons", "synapses", "input_neurons", "input_spikes", "bits")
    return _who(table).assign(**{name.replace("_", " "): [number(v, ",.0f") for v in table[name]] for name in names})


def scan_answer(scan: Scan) -> pd.DataFrame:
    table = scan.table()
    return pd.DataFrame(
        {
            "group": table["group"],
            "faults": [f"{count:,}" for count in table["faults"]],
            "scanned": [f"{count:,}" for count in table["scanned"]],
            "critical": [
                interval(mean, low, high, ".2%") for mean, low, high in table[["critical", "low", "high"]].to_numpy()
            ],
            "mean predictions changed": [number(share, ".3%") for share in table["mean_changed"]],
            "most accuracy lost": [number(share, ".1%") for share in table["most_lost"]],
        }
    )


def critical_sites(scan: Scan, count: int) -> pd.DataFrame:
    table = scan.critical.head(count)
    bits = [scan.groups[name].bits for name in table["group"]]
    columns = {
        "group": table["group"].astype(str),
        "site": table["position"],
        "bit": [str(each[variant]) if each else "" for each, variant in zip(bits, table["variant"], strict=True)],
        "value": [number(value, ".4g") for value in table["value"]],
        "becomes": [f"{value:.4g}" for value in table["becomes"]],
        "predictions changed": [f"{changed:,}" for changed in table["changed"]],
        "accuracy": [f"{gained / scan.samples:+.1%}" for gained in table["gained"]],
    }
    return pd.DataFrame(columns).drop(columns=[] if any(bits) else ["bit"])


def repair_answer(outcome: pd.DataFrame) -> pd.DataFrame:
    forms = {"accuracy": ".1%", "share_of_clean": ".1%"} | dict.fromkeys(("neurons", "synapses", "bits"), ",")
    columns = {name.replace("_", " "): [format(value, form) for value in outcome[name]] for name, form in forms.items()}
    return outcome[["model"]].assign(**columns)
