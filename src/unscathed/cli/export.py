from typing import Annotated

from cyclopts import Parameter

from unscathed.cli import options as o
from unscathed.cli.steps import check_output, read_model
from unscathed.cli.terminal import say, show_json


def export(
    model: o.Source,
    /,
    *,
    to: Annotated[str, Parameter(help="risp (TENNLab JSON) or nir.")],
    out: o.File,
    json: o.Json = False,
    foreign: o.Foreign = o.NOT_FOREIGN,
) -> None:
    """Write a model for TENNLab's processor, or as a NIR graph."""
    from unscathed.formats import loading

    check_output(out, model)
    loading.export(read_model(model, foreign), out, to=to)
    if json:
        show_json(model=out)
    say(f"Model: {out}")
