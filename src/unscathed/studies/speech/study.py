"""The study of Lee, Hwang and Sung (2014): fault tolerance of fixed-point phone recognisers."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from unscathed.campaigns.executors.execution import Execution
from unscathed.campaigns.merge import common_run, copy_models, merge_into
from unscathed.campaigns.store.folder import claimed, holds_a_run, new_run
from unscathed.campaigns.sweep import sweep_models
from unscathed.campaigns.trials import InjectionPlan
from unscathed.data.speech.corpus import read_corpus
from unscathed.models.tasks.classification import Classification
from unscathed.studies.speech.findings import curve_name
from unscathed.studies.speech.networks import Entry, StudyTraining, entries
from unscathed.studies.speech.report import write_report
from unscathed.studies.speech.settings import COMMAND, FAULTS, SpeechStudy
from unscathed.support import threads
from unscathed.support.errors import InputError
from unscathed.support.progress import log


def run(study: SpeechStudy, out: Path, execution: Execution) -> Path:
    """Train, sweep and report whatever of the study `out` lacks. Returns the report's path."""
    study.check()
    if study.data is None or not Path(study.data).is_dir():
        given = f", and {study.data} is no folder" if study.data else ""
        raise InputError(f"the speech study needs a folder of labelled speech{given}. Name one with --data.")
    data = read_corpus(Path(study.data))
    log.info(data.describe())
    settings = {"command": COMMAND, "data": {data.name: data.fingerprint}, **study.settings, "shard": execution.share}
    with claimed(out, new_run(settings, {"device": execution.device})) as record, threads.limited(execution.jobs):
        training, mine = StudyTraining(study, data, out.resolve(), execution.device), entries(study, execution)
        training.train_all(execution)
        for entry in (each for each in mine if each.stage != "pretrained"):
            training.measure(entry, execution)
        frames = training.test.take(np.arange(0, len(training.test), study.stride))
        if (widest := Entry("retrained", study.widest)) in mine:
            training.count_levels(widest, frames)
        swept = {curve_name(*each): Entry("retrained", *each) for each in study.networks}
        models = {name: training.load(entry) for name, entry in swept.items() if entry in mine}
        for fault in FAULTS if models else ():
            injection = InjectionPlan.of(fault, [0, *study.rates], study.seed, None)
            sweep_models(
                models, frames, injection, Classification(), execution, out / fault, study.trials, names=list(swept)
            )
        return write_report([out], out, record)


def merge(folders: Sequence[Path], out: Path | None) -> Path:
    """Write the page of a study's folders. With `out` they are first merged there, and the study can go on in it."""
    record = common_run([*([out] if out and holds_a_run(out) else []), *folders])
    if out is None:
        return write_report(folders, folders[0], record)
    with claimed(out, record):
        copy_models(folders, out)
        for fault in FAULTS:
            if sweeps := [folder / fault for folder in folders if holds_a_run(folder / fault)]:
                merge_into(out / fault, sweeps)
        return write_report([out], out, record)
