"""The study of Lee, Hwang and Sung (2014): fault tolerance of fixed-point phone recognisers."""

from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from unscathed.campaigns.executors.execution import Execution
from unscathed.campaigns.store.folder import claimed, new_run
from unscathed.campaigns.sweep import sweep
from unscathed.data.speech.corpus import read_corpus
from unscathed.studies.speech.findings import Findings, curve_name
from unscathed.studies.speech.networks import Entry, Workshop
from unscathed.studies.speech.report import level_shares, write_report
from unscathed.studies.speech.settings import CONVENTIONAL, FAULTS, SpeechStudy
from unscathed.support import threads
from unscathed.support.errors import InputError
from unscathed.support.progress import log

__all__ = ["SpeechStudy", "run"]


def run(study: SpeechStudy, out: Path, execution: Execution) -> Path:
    """Train, sweep and report whatever of the study `out` lacks. Returns the report's path."""
    study.check()
    if study.data is None or not Path(study.data).is_dir():
        given = f", and {study.data} is no folder" if study.data else ""
        raise InputError(f"the speech study needs a folder of labelled speech{given}. Name one with --data.")
    if execution.shard:
        raise InputError(
            "the speech study's networks are made from one another, so it takes no --shard. "
            "Spread it with --jobs or --scheduler."
        )
    data = read_corpus(Path(study.data))
    log.info(data.describe())
    settings = {
        "command": "speech study",
        "data": {data.name: data.fingerprint},
        "methods": study.methods,
        **study.model_dump(include={"seed", "widths", "levels", "signal_bits", "training", "rates", "stride"}),
    }
    record = new_run(settings, {"device": execution.device})
    with claimed(out, record) as record, threads.limited(execution.jobs):
        workshop = Workshop(study, data, out.resolve(), execution.device)
        workshop.train_all(execution)
        models = {curve_name(*each): workshop.load(Entry("retrained", *each)) for each in study.networks}
        frames = workshop.test.take(np.arange(0, len(workshop.test), study.stride))
        plan = {"rates": [0, *study.rates], "trials": study.trials, "seed": study.seed, **vars(execution)}
        sweeps = [sweep(models, frames, fault=fault, out=out / fault, **plan) for fault in FAULTS]
        trials = pd.concat([each.trials for each in sweeps])
        findings = Findings(study, cache(workshop.errors), trials, sweeps[0].networks["baseline"].mean())
        shares = level_shares(models[curve_name(study.widest, CONVENTIONAL)], frames)
        return write_report(findings, shares, out, record)
