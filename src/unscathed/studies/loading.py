"""Study files: finding, checking and running them."""

import tomllib
from collections.abc import Sequence
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from unscathed.campaigns.executors.execution import Execution
from unscathed.campaigns.merge import merge_into, read_results
from unscathed.campaigns.results import Results
from unscathed.campaigns.scan.result import Scan
from unscathed.campaigns.store.folder import locked, read_run
from unscathed.report.page import write_report
from unscathed.studies.speech import settings as speech_settings
from unscathed.studies.spiking import report as spiking_report
from unscathed.support import files
from unscathed.support.errors import InputError, check_choice, reading

_HERE = Path(__file__).parent
_KINDS = {"spiking": "SpikingStudy", "speech": "SpeechStudy"}


def run_study(name: str, out: Path, execution: Execution, *, quick: bool = False, **changes: Any) -> Path:
    """Run a built-in study or a TOML file, with any `changes` that are not None. Returns the report's path."""
    if name.lower().endswith(".toml"):
        if quick:
            raise InputError("--quick is for the built-in studies. Make your file's numbers smaller instead.")
        path = files.existing(name, 2**20)
    else:
        check_choice("study", name, sorted(file.stem for file in _HERE.glob("*.toml") if "quick" not in file.stem))
        path = _HERE / f"{name.partition('-')[0] + '-quick' if quick else name}.toml"
    with reading(path, "study file"):
        text = path.read_text("utf-8-sig")
        content = tomllib.loads(text) | {key: value for key, value in changes.items() if value is not None}
        check_choice("kind of study", content.get("kind"), _KINDS)
        module = import_module(f"unscathed.studies.{content['kind']}.study")
        try:
            study = getattr(module, _KINDS[content["kind"]]).model_validate(content)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg'].lower()}" for each in error.errors())
            raise InputError("; ".join(problems) + ".") from error
    page = module.run(study, out, execution)
    if not (out / "study.toml").exists():
        files.write(out / "study.toml", text)
    return page


def report_on(folders: Sequence[Path], out: Path | None) -> tuple[Results | Scan | None, Path]:
    """Merge result folders into any `out`, and write the page that suits them: a study's own, or the usual one.

    Returns the results, which a speech study does not have in one piece, and the page's path.
    """
    command, folder = read_run(folders[0])["settings"]["command"], out or folders[0]
    if command == speech_settings.COMMAND:
        with nullcontext() if out else locked(folder):
            return None, import_module("unscathed.studies.speech.study").merge(folders, out)
    results = merge_into(out, folders) if out else read_results(*folders)
    write: Any = spiking_report.write if command == spiking_report.COMMAND else write_report
    with locked(folder):
        return results, write(results, folder)
