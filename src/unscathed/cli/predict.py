import csv
import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from unscathed.cli import options as o
from unscathed.cli.steps import read_both
from unscathed.cli.terminal import printable, show_json
from unscathed.support.files import as_cell


def predict(
    model: o.Source,
    data: o.Data,
    /,
    *,
    defects: Annotated[Path | None, Parameter(help="A defect map: predict as that chip would.")] = None,
    jobs: o.Jobs = None,
    device: o.Device = "cpu",
    json: o.Json = False,
    table: o.Table = o.NO_TABLE,
    foreign: o.Foreign = o.NOT_FOREIGN,
) -> None:
    """Print the label of every row, one a line."""
    from unscathed.formats.defects import load_defects
    from unscathed.support import threads
    from unscathed.support.devices import check_device

    check_device(device)
    damage = load_defects(defects) if defects else None
    loaded, rows = read_both(model, data, foreign, table, labelled=False)
    with threads.limited(jobs):
        labels = loaded.predict(rows.X, damage=damage, device=device).tolist()
    if json:
        show_json(predictions=labels)
    else:
        cells = {label: "" if label is None else as_cell(printable(label)) for label in set(labels)}
        csv.writer(sys.stdout, lineterminator="\n").writerows([cells[label]] for label in labels)
