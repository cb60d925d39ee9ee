from dataclasses import asdict
from typing import Annotated

from cyclopts import Parameter

from unscathed.cli import options as o
from unscathed.cli.steps import present_folder, read_data, writing
from unscathed.support.options import parse_settings


def compare(
    data: o.Data,
    /,
    *,
    out: o.Folder,
    methods: Annotated[
        list[str] | None,
        o.Several,
        Parameter(
            help="eons, reservoir, whetstone, slayer, fixed-point, compact; each also with +aware. "
            "By default the first four and eons+aware."
        ),
    ] = None,
    networks: Annotated[int, Parameter(help="Networks to train with each method, on each split.")] = 5,
    fault: o.Faults = None,
    rates: o.Rates = None,
    trials: o.Trials = 20,
    only: o.Only = None,
    aware_rate: Annotated[
        float | None, Parameter(help="The rate that +aware trains at: 0.3, or 0.01 for bits.")
    ] = None,
    settings: Annotated[
        o.Settings, Parameter(help="NAME=VALUE for every method that has it, or METHOD.NAME=VALUE.")
    ] = None,
    seed: o.Seed = 0,
    split_seed: Annotated[list[int] | None, o.Several, Parameter(help="One or more splits; by default 0.")] = None,
    force: o.Force = False,
    json: o.Json = False,
    table: o.Table = o.NO_TABLE,
    running: o.Running = o.HERE,
) -> None:
    """Train networks with several methods, damage them, and report how they fare."""
    from unscathed.campaigns import compare as campaign

    with writing(force, data):
        results = campaign.compare(
            read_data(data, table),
            methods=methods or campaign.DEFAULT_METHODS,
            networks=networks,
            settings=parse_settings(settings or (), None, "setting"),
            aware_rate=aware_rate,
            fault=fault or "synapse-dead",
            rates=rates,
            trials=trials,
            seed=seed,
            split_seed=split_seed or 0,
            only=only,
            out=out,
            **asdict(running),
        )
        present_folder(results, out, json)
