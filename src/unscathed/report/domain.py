"""What the page says of the fault domain: the parts of a model that the fault can hit, and those that it cannot."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from unscathed.report.sections import Section
from unscathed.support.errors import listing

_NOT_MODELLED = "taken to be sound"


def sections(run: dict[str, Any], off_chip: Mapping[str, list[str]]) -> Iterator[Section]:
    """`off_chip` names, for each model, the parts around its network."""
    domains = run["notes"].get("domain", {})
    exposed = [
        (method, name, kind, f"{size:,}", storage)
        for method, domain in domains.items()
        for name, kind, size, storage in domain["exposed"]
    ]
    words = f"The fault is {run['settings']['fault']}. "
    if exposed:
        table = _of_models(exposed, ["group", "kind", "values", "format"], len(off_chip))
        yield Section("The fault domain", words + "It hits these groups, and no others.", table)
    elif only := listing(filter(None, run["settings"]["only"])):
        words += f"It hits only {only}. "
    outside = [
        (method, part, reason)
        for method, parts in off_chip.items()
        for part, reason in (dict.fromkeys(parts, _NOT_MODELLED) | domains.get(method, {}).get("left out", {})).items()
    ]
    if outside or not exposed:
        yield Section(
            "What lies outside the fault domain",
            words * (not exposed) + ("No fault of this run hits these." if outside else "No part is left out."),
            _of_models(outside, ["not exposed", "reason"], len(off_chip)) if outside else None,
        )


def _of_models(rows: list[Any], columns: list[str], models: int) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=["model", *columns]).drop(columns=[] if models > 1 else ["model"])
