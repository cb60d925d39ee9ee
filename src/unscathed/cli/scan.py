from dataclasses import asdict
from typing import Annotated

from cyclopts import Parameter

from unscathed.cli import options as o
from unscathed.cli.steps import page_for, present, read_both, writing
from unscathed.support.errors import check_count


def scan(
    model: o.Source,
    data: o.Data,
    /,
    *,
    out: o.Folder,
    fault: Annotated[o.Faults, Parameter(help="name[,key=value...], by default synapse-dead.")] = None,
    task: o.Task = None,
    only: o.Only = None,
    margin: Annotated[
        float | None, Parameter(help="Sample each layer's faults, for shares within ± this much.")
    ] = None,
    worst: Annotated[
        int | None, Parameter(help="Also search for this many faults that together do most damage.")
    ] = None,
    seed: o.Seed = 0,
    split_seed: o.SplitSeed = 0,
    force: o.Force = False,
    json: o.Json = False,
    table: o.Table = o.NO_TABLE,
    foreign: o.Foreign = o.NOT_FOREIGN,
    running: o.Running = o.HERE,
) -> None:
    """Find the exact effect of every single fault."""
    from unscathed.campaigns.executors.execution import Execution
    from unscathed.campaigns.scan import run as campaign
    from unscathed.hardening.worst_case import add_worst_case

    if worst is not None:
        check_count("--worst", worst)
        campaign.one_fault(fault or "synapse-dead").check_lasts("the worst case")
    loaded, rows = read_both(model, data, foreign, table, task=task)
    with writing(force, model, data, foreign.weights):
        found = campaign.scan(
            loaded,
            rows,
            fault=fault or "synapse-dead",
            only=only,
            margin=margin,
            seed=seed,
            task=task,
            out=out,
            **asdict(running),
        )
        if worst:
            found = add_worst_case(
                found,
                out,
                loaded,
                rows,
                task,
                worst,
                split_seed,
                Execution(running.jobs, running.device, running.scheduler),
            )
        present(found, page_for(found, out), json)
