from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from unscathed.cli import options as o
from unscathed.cli.steps import check_output, read_both
from unscathed.cli.terminal import say, show, show_json


def repair(
    model: o.Source,
    data: o.Data,
    /,
    *,
    defects: Annotated[Path, Parameter(help="The chip's defect map.")],
    out: o.File,
    report: Annotated[Path | None, Parameter(help="A folder for a page of before and after.")] = None,
    seed: o.Seed = 0,
    split_seed: o.SplitSeed = 0,
    jobs: o.Jobs = None,
    device: o.Device = "cpu",
    json: o.Json = False,
    table: o.Table = o.NO_TABLE,
    foreign: o.Foreign = o.NOT_FOREIGN,
) -> None:
    """Fit a model to one chip's defects: move important neurons away from them, then retrain."""
    from unscathed.formats.defects import load_defects
    from unscathed.formats.model_file import save
    from unscathed.hardening import repair as hardening
    from unscathed.report.answers import repair_answer
    from unscathed.report.sections import Section
    from unscathed.support.errors import InputError

    check_output(out, model, data, defects, foreign.weights)
    if report and (report / "run.json").exists():
        raise InputError(f"{report} holds a campaign's results. Choose another --report.")
    damage = load_defects(defects)
    before, rows = read_both(model, data, foreign, table)
    after = hardening.repair(before, rows, defects=damage, seed=seed, split_seed=split_seed, jobs=jobs, device=device)
    save(after, out)
    outcome = hardening.before_and_after(before, after, rows, damage, device)
    if json:
        show_json(table=outcome, model=out)
    else:
        show(repair_answer(outcome))
    say(f"Model: {out}")
    if report:
        from unscathed.report.page import write_page

        words = f"Scored on held-out rows, with the {damage.faulted:,} defects of {defects.name}."
        section = Section("Before and after", words, repair_answer(outcome))
        say(f"Report: {write_page(report, f'Repair of {before.method} on {rows.name}', [section])}")
