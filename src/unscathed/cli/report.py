from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from unscathed.cli import options as o
from unscathed.cli.steps import present
from unscathed.support.errors import InputError


def report(
    *folders: Annotated[Path, Parameter(help="One result folder, or the shards of one campaign.")],
    out: Annotated[
        Path | None,
        Parameter(help="A new folder for the merged results. Without it the page goes into the first."),
    ] = None,
    json: o.Json = False,
) -> None:
    """Write the report of result folders, merging them if there are several."""
    from unscathed.campaigns.folder import locked
    from unscathed.campaigns.merge import read_results, write_results
    from unscathed.studies.loading import report_for

    results = read_results(*folders)
    if out and any(out.resolve() == folder.resolve() for folder in folders):
        raise InputError(f"{out} is one of the folders to merge. Choose a new one for --out.")
    if out:
        write_results(results, out, folders)
    with locked(out or folders[0]):
        page = report_for(results, out or folders[0])
    present(results, page, json)
