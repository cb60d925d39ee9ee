from typing import Annotated, Any

from cyclopts import Parameter

from unscathed.cli import options as o
from unscathed.cli.steps import read_both, read_data, read_model
from unscathed.cli.terminal import printable, show, show_json
from unscathed.formats.recognition import form_of

_GUESSED = "The module did not run, so its groups, formats and bits are guessed from its layers. Give data to see them."


def info(
    source: Annotated[str, Parameter(help="A model, or data.")],
    data: Annotated[
        str | None, Parameter(help="Data to run the model on. A module shows its neurons only then.")
    ] = None,
    /,
    *,
    task: o.Task = None,
    json: o.Json = False,
    table: o.Table = o.NO_TABLE,
    foreign: o.Foreign = o.NOT_FOREIGN,
) -> None:
    """Describe a model's sites and the faults that fit them, or the classes of some data."""
    facts, rows = _model(source, data, foreign, table, task) if data or form_of(source) else _data(source, table, task)
    if json:
        show_json(**facts, table=rows)
        return
    for name, value in facts.items():
        if isinstance(value, dict):
            print(printable("".join(f"left out: {part}: {reason}\n" for part, reason in value.items())), end="")
        elif value is not None and value != []:
            words = ", ".join(map(str, value)) if isinstance(value, list) else value
            print(printable(f"{name.replace('_', ' ')}: {words}"))
    if len(rows):
        show(rows)


def _model(
    source: str, data: str | None, foreign: o.Foreign, table: o.Table, task: str | None
) -> tuple[dict[str, Any], Any]:
    import pandas as pd

    from unscathed.data.sources import as_source
    from unscathed.faults.base import fitting
    from unscathed.models.batches import PreparedBatches

    if data:
        model, rows = read_both(source, data, foreign, table, labelled=False, task=task)
        batches = PreparedBatches(model.network, model.encode, as_source(rows), "cpu")
        sites, inputs = model.physical(batches.sites), batches.first
    else:
        model = read_model(source, foreign)
        sites, inputs = model.physical(model.network.sites), None
    size, origin = model.network.size(inputs), model.origin
    facts = {
        "method": model.method,
        "engine": model.network.engine,
        "neurons": size.neurons or None,
        "synapses": size.synapses,
        "bits": model.bits,
        "steps": model.network.settings.get("steps"),
        "rounding": model.network.settings.get("rounding"),
        "classes": list(model.classes or ()),
        "columns": list(model.columns.names if model.columns else ()),
        "made_from": origin
        and f"{origin.data}, with {len(origin.held_out):,} rows held out (split seed {origin.split_seed})",
        "rows_learned_from": sum(map(len, model.seen)) or None,
        "protection": model.protection and model.protection.scheme,
        "outside_the_fault_domain": model.off_chip,
        "assumed": " ".join([*model.assumptions, *[_GUESSED] * model.network.guesses_sites]) or None,
        "left_out": model.network.left_out(inputs),
        "faults": fitting(sites),
    }
    groups = [(g.name, g.kind, g.role, " × ".join(map(str, g.shape)), str(g.word)) for g in sites]
    return facts, pd.DataFrame(groups, columns=["group", "kind", "role", "shape", "storage"])


def _data(source: str, table: o.Table, task: str | None) -> tuple[dict[str, Any], Any]:
    import numpy as np
    import pandas as pd

    data = read_data(source, table, task=task)
    has_classes = data.y is not None and data.y.ndim == 1 and not data.continuous
    classes, counts = np.unique(data.y if has_classes else [], return_counts=True)
    facts = {
        "rows": len(data),
        "features": int(np.prod(data.X.shape[1:])),
        "columns": list(getattr(data.X, "columns", ())),
        "target": data.target,
        "classes": len(classes) or None,
        "notes": list(data.notes),
    }
    return facts, pd.DataFrame({"class": classes, "rows": counts})
