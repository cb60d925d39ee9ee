from typing import Annotated

from cyclopts import Parameter

from unscathed.cli import options as o
from unscathed.cli.steps import model_output, read_data, writing
from unscathed.cli.terminal import printable, say, show_json
from unscathed.support.options import parse_settings


def train(
    data: o.Data,
    /,
    *,
    method: Annotated[str, Parameter(help="eons, reservoir, whetstone, slayer, fixed-point or compact.")],
    out: o.File,
    aware: Annotated[str | None, Parameter(help="FAULT:RATE to train against, such as synapse-dead:0.3.")] = None,
    settings: o.Settings = None,
    seed: o.Seed = 0,
    split_seed: o.SplitSeed = 0,
    jobs: o.Jobs = None,
    device: o.Device = "cpu",
    force: o.Force = False,
    json: o.Json = False,
    table: o.Table = o.NO_TABLE,
) -> None:
    """Train one model on the training rows, and save it."""
    from unscathed.data.labels import never_seen
    from unscathed.formats.model_file import save
    from unscathed.models.evaluator import Evaluator
    from unscathed.support import files, threads
    from unscathed.support.devices import check_device
    from unscathed.support.progress import log
    from unscathed.training import methods
    from unscathed.training.checkpoints import checkpoint_files

    with writing(force, data):
        out = model_output(out)
    check_device(device)
    chosen = {"aware": aware, "random_state": seed} | parse_settings(settings or (), None, "setting")
    trainer = methods.trainer_for(method, chosen, device)
    rows = read_data(data, table)
    checkpoints = out.with_name(f".{out.name}.checkpoints")
    with threads.limited(jobs):
        model = methods.train(trainer, rows, split_seed, checkpoints)
        save(model, out)
        files.remove(checkpoint_files(checkpoints), within=out.parent)
        evaluator = Evaluator(model, rows.take(rows.split(split_seed)[1]), device=device)
    for warning in never_seen(evaluator.data.y, evaluator.scorer.truth >= len(model.labels)):
        log.warning(warning)
    costs = evaluator.costs()
    if json:
        show_json(method=model.method, accuracy=evaluator.clean_score, held_out=len(evaluator), **costs, model=out)
    else:
        size = f"{costs['neurons']:,} neurons, {costs['synapses']:,} synapses"
        print(
            printable(f"{model.method}: {evaluator.clean_score:.1%} right on {len(evaluator):,} held-out rows; {size}.")
        )
    say(f"Model: {out}")
