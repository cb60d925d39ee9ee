"""The parts that a page is made of."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from unscathed.campaigns.store.folder import shard_names
from unscathed.models.tasks.scale import Scale

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Section:
    """A heading, a paragraph, a table of text, and figures by the names of their files."""

    title: str
    text: str = ""
    table: pd.DataFrame | None = None
    figures: dict[str, "Figure"] = field(default_factory=dict)


def number(value: float, form: str) -> str:
    return "–" if np.isnan(value) else format(value, form).replace("inf%", "∞").replace("inf", "∞")


def score_form(scale: Scale, sign: str = "") -> str:
    """The format of a score or, with the sign "+", of a change in it."""
    return sign + (".1%" if scale.is_share else ".4g")


def drop_in_words(scale: Scale) -> str:
    return f"{100 * scale.drop:.3g} points" if scale.is_share else f"{scale.drop:.3g}"


def interval(mean: float, low: float, high: float, form: str = ".3f") -> str:
    if not np.isfinite(low) or low == high:
        return number(mean, form)
    return f"{mean:{form}} [{low:{form}}, {high:{form}}]"


def settings_section(run: dict[str, Any]) -> Section:
    def words(value: Any) -> str:
        if isinstance(value, dict):
            return ", ".join(f"{name}={words(each)}" for name, each in value.items())
        return ", ".join(map(words, value)) if isinstance(value, list) else str(value)

    settings, notes = dict(run["settings"]), dict(run["notes"])
    shard, shards = settings.get("shard", (0, 1))
    settings["shard"] = f"{shard_names([shard], shards)} of {shards}" if shards > 1 else None
    notes["missing shards"] = shard_names(notes.get("missing shards", []), notes.get("shards", 0))
    rows = [
        *settings.pop("methods").items(),
        *settings.items(),
        *(
            (name, note)
            for name, note in notes.items()
            if name
            not in ("warnings", "added rates", "score", "gain unit", "groups in the graph", "domain", "off_chip")
        ),
        ("versions", run.get("versions")),
    ]
    table = pd.DataFrame([(name, words(value)) for name, value in rows if value is not None and words(value)])
    return Section("Settings", table=table.set_axis(["name", "value"], axis=1))
