from dataclasses import asdict, replace
from typing import Annotated, Any

from cyclopts import Parameter

from unscathed.cli import options as o
from unscathed.cli.steps import page_for, present, read_both
from unscathed.support.errors import check_count


def scan(
    model: o.Source,
    data: o.Data,
    /,
    *,
    out: o.Folder,
    fault: Annotated[o.Faults, Parameter(help="name[,key=value...], by default synapse-dead.")] = None,
    only: o.Only = None,
    margin: Annotated[
        float | None, Parameter(help="Sample each layer's faults, for shares within ± this much.")
    ] = None,
    worst: Annotated[int | None, Parameter(help="Also search for this many faults that together hurt most.")] = None,
    seed: o.Seed = 0,
    split_seed: o.SplitSeed = 0,
    json: o.Json = False,
    table: o.Table = o.NO_TABLE,
    foreign: o.Foreign = o.NOT_FOREIGN,
    running: o.Running = o.HERE,
) -> None:
    """Find the exact effect of every single fault."""
    from unscathed.campaigns import scan as campaign
    from unscathed.campaigns.folder import locked
    from unscathed.campaigns.worst_case import worst_case

    if worst is not None:
        check_count("--worst", worst)
    loaded, rows = read_both(model, data, foreign, table)
    what: dict[str, Any] = {"fault": fault or "synapse-dead", "only": only, "margin": margin, "seed": seed}
    found = campaign.scan(loaded, rows, **what, out=out, **asdict(running))
    if worst and (found.worst_case is None or len(found.worst_case) != worst + 1):
        searched = worst_case(
            loaded,
            rows,
            faults=worst,
            **what,
            split_seed=split_seed,
            jobs=running.jobs,
            device=running.device,
        )
        found = replace(found, worst_case=searched)
        with locked(out):
            found.write(out)
    present(found, page_for(found, out), json)
