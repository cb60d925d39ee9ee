from pathlib import Path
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
    to: Annotated[str, Parameter(help="risp (TENNLab JSON), nir, nir-native (with Delay nodes) or tflite.")],
    out: o.File,
    defects: Annotated[
        Path | None, Parameter(help="For tflite: a defect map whose faults the file is to hold.")
    ] = None,
    force: o.Force = False,
    json: o.Json = False,
    foreign: o.Foreign = o.NOT_FOREIGN,
) -> None:
    """Write a model for TENNLab's processor, as a NIR graph, or as its own TFLite file with faults in it."""
    from unscathed.formats import loading
    from unscathed.formats.defects import load_defects

    check_choice("format", to, loading.EXPORTS)
    with writing(force, model, foreign.weights, defects):
        out = model_output(out, to)
        loads = loading.export(
            read_model(model, foreign), out, to=to, damage=load_defects(defects) if defects else None
        )
    if json:
        show_json(model=out, **({"loads_in": loads} if loads else {}))
    for framework, answer in loads.items():
        say(f"Loads in {framework}? {answer[0].upper()}{answer[1:]}.")
    say(f"Model: {out}")
