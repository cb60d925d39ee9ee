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
    from unscathed.campaigns.merge import merge_into, read_results
    from unscathed.campaigns.store.folder import locked
    from unscathed.studies.loading import report_for

    if out and any(out.resolve() == folder.resolve() for folder in folders):
        raise InputError(f"{out} is one of the folders to merge. Choose a new one for --out.")
    with writing(force):
        results = merge_into(out, folders) if out else read_results(*folders)
        with locked(folder := out or folders[0]):
            report_for(results, folder)
    present(results, folder / "report.html", json)
