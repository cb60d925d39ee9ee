from typing import Annotated

from cyclopts import Parameter

from unscathed.cli import options as o
from unscathed.cli.steps import model_output, read_model, writing
from unscathed.cli.terminal import say, show_json
from unscathed.support.errors import check_choice


def export(
    model: o.Source,
    /,
    *,
    to: Annotated[str, Parameter(help="risp (TENNLab JSON) or nir.")],
    out: o.File,
    force: o.Force = False,
    json: o.Json = False,
    foreign: o.Foreign = o.NOT_FOREIGN,
) -> None:
    """Write a model for TENNLab's processor, or as a NIR graph."""
    from unscathed.formats import loading

    check_choice("format", to, loading.EXPORTS)
    with writing(force, model, foreign.weights):
        out = model_output(out)
        loading.export(read_model(model, foreign), out, to=to)
    if json:
        show_json(model=out)
    say(f"Model: {out}")
