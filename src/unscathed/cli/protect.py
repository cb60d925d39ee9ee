from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from unscathed.cli import options as o
from unscathed.cli.steps import model_output, page_for, present, read_both, writing
from unscathed.cli.terminal import say


def protect(
    model: o.Source,
    data: o.Data,
    /,
    *,
    out: o.File,
    budget: Annotated[
        float | None,
        Parameter(
            help="The extra bits allowed, as a share of the weights' own: 0.2 adds a fifth. Needed for stored faults."
        ),
    ] = None,
    fault: Annotated[o.Faults, Parameter(help="The fault to protect against, by default synapse-dead.")] = None,
    scheme: Annotated[str, Parameter(help="triple (three copies and a vote) or ecc (Hamming check bits).")] = "triple",
    clip: Annotated[
        bool, Parameter(help="Clip the signals to their training range, where that helps.", negative="--no-clip")
    ] = True,
    task: o.Task = None,
    only: o.Only = None,
    rates: Annotated[o.Rates, Parameter(help="The rates to judge the protection at, and to sweep.")] = None,
    counts: o.Counts = None,
    trials: o.Trials = 100,
    report: Annotated[Path | None, Parameter(help="A folder for the sweep of before and after, with its page.")] = None,
    seed: o.Seed = 0,
    split_seed: o.SplitSeed = 0,
    jobs: o.Jobs = None,
    device: o.Device = "cpu",
    force: o.Force = False,
    json: o.Json = False,
    table: o.Table = o.NO_TABLE,
    foreign: o.Foreign = o.NOT_FOREIGN,
) -> None:
    """Protect the synapses that matter most, within a budget, and show before and after."""
    from unscathed.campaigns.store import written
    from unscathed.campaigns.sweep import sweep
    from unscathed.campaigns.trials import InjectionPlan
    from unscathed.formats.model_file import save
    from unscathed.hardening import protect as hardening

    injection = InjectionPlan.of(fault or "synapse-dead", rates, seed, only, counts)
    injection.check_trials(trials, 2)
    shared: dict[str, Any] = {
        "fault": injection.fault,
        "only": only,
        "rates": rates,
        "counts": counts,
        "task": task,
        "jobs": jobs,
        "device": device,
    }
    with writing(force, model, data, foreign.weights):
        out = model_output(out)
        if report:
            written.check(report, "report.html", "summary.csv")
        before, rows = read_both(model, data, foreign, table, task=task)
        after = hardening.protect(
            before, rows, budget=budget, scheme=scheme, clip=clip, split_seed=split_seed, **shared
        )
        # Both are scored on the rows that steered no choice. Where nothing helped, the two are one.
        models = {before.method: replace(before, origin=after.origin, seen=after.seen), after.method: after}
        results = sweep(models, rows, trials=trials, seed=seed, out=report, **shared)
        # Only now, since the folder may be refused as that of the model which this one would replace.
        save(after, out)
        say(f"Model: {out}")
        present(results, report and page_for(results, report), json)
