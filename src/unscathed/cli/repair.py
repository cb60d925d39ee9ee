from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from unscathed.cli import options as o
from unscathed.cli.steps import model_output, read_both, writing
from unscathed.cli.terminal import say, show, show_json


def repair(
    model: o.Source,
    data: o.Data,
    /,
    *,
    defects: Annotated[Path, Parameter(help="The chip's defect map.")],
    out: o.File,
    report: Annotated[Path | None, Parameter(help="A folder for a page of before and after.")] = None,
    task: o.Task = None,
    seed: o.Seed = 0,
    split_seed: o.SplitSeed = 0,
    jobs: o.Jobs = None,
    device: o.Device = "cpu",
    force: o.Force = False,
    json: o.Json = False,
    table: o.Table = o.NO_TABLE,
    foreign: o.Foreign = o.NOT_FOREIGN,
) -> None:
    """Fit a model to one chip's defects: move important neurons away from them, then retrain."""
    from unscathed.campaigns.rows import rows_to_score
    from unscathed.campaigns.store import written
    from unscathed.campaigns.store.folder import holds_a_run
    from unscathed.formats.defects import load_defects
    from unscathed.formats.model_file import save
    from unscathed.hardening import repair as hardening
    from unscathed.models.evaluator import Evaluator
    from unscathed.models.tasks.choice import as_task
    from unscathed.report.answers import repair_answer
    from unscathed.report.sections import Section
    from unscathed.support.errors import InputError

    with writing(force, model, data, defects, foreign.weights):
        out = model_output(out)
        if report:
            if holds_a_run(report):
                raise InputError(f"{report} holds a campaign's results. Choose another --report.")
            written.check(report, "report.html")
        damage = load_defects(defects)
        before, rows = read_both(model, data, foreign, table, task=task)
        after = hardening.repair(
            before, rows, defects=damage, seed=seed, split_seed=split_seed, task=task, jobs=jobs, device=device
        )
        save(after, out)
        chosen = as_task(rows, task)
        scored = rows_to_score([after], rows, classes=chosen.has_labels).announce()
        original = Evaluator(before, scored.data, task=chosen, device=device)
        outcome = hardening.before_and_after(original, after, damage)
        if json:
            show_json(table=outcome, warnings=scored.warnings, model=out)
        else:
            show(repair_answer(outcome, original.scale))
        say(f"Model: {out}")
        if report:
            from unscathed.report.page import write_page

            words = f"Scored on {scored.words}, with the {damage.faulted:,} defects of {defects.name}."
            section = Section("Before and after", words, repair_answer(outcome, original.scale))
            page = write_page(report, f"Repair of {before.method} on {rows.name}", [section], scored.warnings)
            say(f"Report: {page}")
