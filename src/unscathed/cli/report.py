from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from unscathed.cli import options as o
from unscathed.cli.steps import present, writing
from unscathed.support.errors import InputError


def report(
    *folders: Annotated[Path, Parameter(help="One result folder, or the shards of one campaign.")],
    out: Annotated[
        Path | None,
        Parameter(help="A new folder for the merged results. Without it the page goes into the first."),
    ] = None,
    force: o.Force = False,
    json: o.Json = False,
) -> None:
    """Write the report of result folders, merging them if there are several."""
    from unscathed.studies.loading import report_on

    if not folders:
        raise InputError("name at least one result folder.")
    if out and any(out.resolve() == folder.resolve() for folder in folders):
        raise InputError(f"{out} is one of the folders to merge. Choose a new one for --out.")
    with writing(force):
        results, page = report_on(folders, out)
    present(results, page, json)
