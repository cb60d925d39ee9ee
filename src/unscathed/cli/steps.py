"""The steps that several commands take: reading their inputs, and presenting their results."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unscathed.cli.options import Foreign, Table
from unscathed.cli.terminal import say, show, show_json
from unscathed.formats.recognition import ModelForm, file_of, form_of
from unscathed.support.errors import InputError
from unscathed.support.options import parse_settings
from unscathed.support.overwriting import check_replaceable, overwriting
from unscathed.support.progress import log

if TYPE_CHECKING:
    from unscathed.campaigns.results import Results
    from unscathed.data.dataset import Dataset
    from unscathed.models.model import Model


def read_data(source: str, table: Table, **wanted: Any) -> "Dataset":
    from unscathed.data.loading import load_data

    data = load_data(source, **asdict(table), **wanted)
    say(data.describe())
    return data


def read_model(source: str, foreign: Foreign, data: "Dataset | None" = None) -> "Model":
    from unscathed.formats.loading import load

    return load(source, data=data, **_options(foreign))


def _options(foreign: Foreign) -> dict[str, Any]:
    named = {"weights": foreign.weights, "rounding": foreign.rounding}
    return parse_settings(foreign.settings, None, "option") | {name: value for name, value in named.items() if value}


def read_both(
    source: str,
    rows: str,
    foreign: Foreign,
    table: Table,
    labelled: bool = True,
    others: Sequence["Model"] = (),
    task: str | None = None,
) -> tuple["Model", "Dataset"]:
    """A model and its data. A model says how to read a table, but a bare TENNLab network needs the data first.

    `others` are further models to be run on this data, whose columns are read too.
    """
    from unscathed.formats.loading import configured, load

    bare = load(source) if form_of(source) in (ModelForm.TENNLAB, None) else None
    if bare and not bare.encoder:
        data = read_data(rows, table, labelled=labelled or table.target is not None, task=task)
        return configured(bare, data, _options(foreign)), data
    model = configured(bare, None, _options(foreign)) if bare else read_model(source, foreign)
    return model, read_data(
        rows, table, expected=model.expected.joined([m.expected for m in others]), labelled=labelled, task=task
    )


def writing(force: bool, *inputs: str | Path | None) -> AbstractContextManager[None]:
    """The block in which a command writes. `inputs` are its MODEL and DATA arguments, and other files that it reads."""
    return overwriting(force=force, inputs=(file_of(source) for source in inputs if source))


def model_output(out: Path, to: str = "safetensors") -> Path:
    """Where to write a model in the format `to`. Before any work, this refuses a place that will not do."""
    from unscathed.formats.loading import is_ours

    if out.suffix.lower() in {".tflite", ".onnx"} - {f".{to}"}:
        raise InputError(
            f"this command writes {to}, which no runtime could read as {out.name}. Choose another --out. "
            "Only `export --to tflite` writes a .tflite file."
        )
    # A folder that is not there yet may still lead back to a file that is: new/../table.csv.
    out = out.resolve() if ".." in out.parts else out
    check_replaceable(out, ours=out.is_file() and (not out.stat().st_size or is_ours(out)))
    parent = next(folder for folder in out.absolute().parents if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"{out} cannot be written: {parent} is not a folder that you may write to.")
    return out


def page_for(results: Any, folder: Path) -> Path:
    """The folder's report, written anew only if its tables are newer."""
    from unscathed.campaigns.store.folder import page_is_current

    if not page_is_current(folder):
        from unscathed.report.page import write_report

        write_report(results, folder)
    return folder / "report.html"


def present(results: Any, page: Path | None, as_json: bool) -> None:
    """Print the answer of a sweep or a scan, its warnings, and where its page is. A speech study has no `results`."""
    from unscathed.campaigns.scan.result import Scan
    from unscathed.report import answers

    content: dict[str, Any] = {}
    tables, warnings = [], results.warnings if results else []
    if isinstance(results, Scan):
        content = {"groups": results.table(), "critical": results.critical, "worst_case": results.worst_case}
        tables = [answers.scan_answer(results), answers.critical_sites(results, 5), answers.worst_faults(results)]
    elif results:
        content = {"table": results.table(), "summary": results.summary}
        if results.is_transient and not results.trials.empty:
            content["corruption"] = results.corruption()
        tables = [] if results.trials.empty else answers.headlines(results)
    if as_json:
        show_json(**content, warnings=warnings, report=page)
    else:
        for table in filter(len, tables):
            show(table)
    for warning in warnings:
        log.warning(warning)
    if page:
        say(f"Report: {page}")


def present_folder(results: "Results", folder: Path, as_json: bool) -> None:
    if results.trials.empty:
        say("No trial falls to this shard.")
    present(results, None if results.trials.empty else page_for(results, folder), as_json)
