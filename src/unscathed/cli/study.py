from dataclasses import asdict
from typing import Annotated

from cyclopts import Parameter

from unscathed.cli import options as o
from unscathed.cli.steps import writing
from unscathed.cli.terminal import say, show_json


def study(
    name: Annotated[str, Parameter(help="spiking, speech, speech-paper, or a TOML file of your own.")],
    /,
    *,
    out: o.Folder,
    data: Annotated[str | None, Parameter(help="The speech study's corpus, or other data for the spiking one.")] = None,
    quick: Annotated[bool, Parameter(help="Run a small version.", show_default=False)] = False,
    seed: Annotated[int | None, Parameter(help="Replaces the study's seed.")] = None,
    force: o.Force = False,
    json: o.Json = False,
    running: o.Running = o.HERE,
) -> None:
    """Run one of the two papers, or a study file of your own."""
    from unscathed.campaigns.executors.execution import Execution
    from unscathed.studies.loading import run_study

    with writing(force, name, data):
        page = run_study(name, out, Execution(**asdict(running)), quick=quick, data=data, seed=seed)
    if json:
        show_json(report=page)
    say(f"Report: {page}")
