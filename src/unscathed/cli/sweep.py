from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from unscathed.cli import options as o
from unscathed.cli.steps import present_folder, read_both, read_model, writing
from unscathed.formats.recognition import ModelForm, form_of


def sweep(
    model: o.Source,
    data: o.Data,
    /,
    *,
    out: o.Folder,
    fault: o.Faults = None,
    rates: o.Rates = None,
    counts: o.Counts = None,
    task: o.Task = None,
    trials: o.Trials = 100,
    only: o.Only = None,
    per_layer: Annotated[bool, Parameter(help="One curve for each group, damaged alone.", show_default=False)] = False,
    per_bit: Annotated[bool, Parameter(help="One curve for each bit position, hit alone.", show_default=False)] = False,
    upset_rate: Annotated[
        float | None, Parameter(help="The raw upsets of one bit in 10⁹ hours, to give a transient fault's FIT.")
    ] = None,
    precision: Annotated[float | None, Parameter(help="Run as many trials as intervals of ± this much need.")] = None,
    against: Annotated[list[str] | None, o.Several, Parameter(help="Other models to compare, trial by trial.")] = None,
    seed: o.Seed = 0,
    force: o.Force = False,
    json: o.Json = False,
    table: o.Table = o.NO_TABLE,
    foreign: o.Foreign = o.NOT_FOREIGN,
    running: o.Running = o.HERE,
) -> None:
    """Measure a model's score against the fault rate."""
    from unscathed.campaigns import sweep as campaign

    saved = {
        source: read_model(source, o.NOT_FOREIGN) for source in against or () if form_of(source) is ModelForm.MODEL_FILE
    }
    first, rows = read_both(model, data, foreign, table, others=list(saved.values()), task=task)
    models = {first.method: first}
    for source in against or ():
        other = saved.get(source) or read_model(source, foreign, rows)
        names = other.method, Path(source).stem, source, f"{source} again"
        models[next(name for name in names if name not in models)] = other
    with writing(force, model, data, foreign.weights, *(against or ())):
        results = campaign.sweep(
            models,
            rows,
            fault=fault or "synapse-dead",
            rates=rates,
            counts=counts,
            task=task,
            trials=trials,
            seed=seed,
            only=only,
            per_layer=per_layer,
            per_bit=per_bit,
            upset_rate=upset_rate,
            precision=precision,
            out=out,
            **asdict(running),
        )
        present_folder(results, out, json)
