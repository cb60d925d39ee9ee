"""Telling work by what it computes. Settings can agree while a module, a measure or a fault's code has changed."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from unscathed.campaigns.trials import InjectionPlan, Subject, TrialChunk, patterns
from unscathed.faults.damage import Damage
from unscathed.faults.sampling import count_of
from unscathed.models.evaluator import Evaluator

_SKETCHED_ROWS = 50
_FEWEST_TRIALS = 4
# Floats round differently on other machines, and now and then that flips a spike or a near tie.
_ROUNDING, _ROWS_THAT_MAY_DIFFER, _ROWS_A_FLIP = 1e-4, 0.05, 2000

Sketch = dict[str, Any]


def sketch(evaluator: Evaluator, damage: Damage) -> Sketch:
    """A few numbers that follow from a model's undamaged outputs, from its score, and from a `damage` of its fault."""
    clean = evaluator.clean_outputs
    rows = np.unique(np.linspace(0, len(clean) - 1, _SKETCHED_ROWS).astype(np.int64))
    outputs = np.nan_to_num(clean[rows].reshape(len(rows), -1), posinf=0, neginf=0).astype(np.float64)
    # On outputs that belong to other rows, two scores differ even where both are perfect otherwise.
    scores = [evaluator.clean_score, evaluator.chance_score()]
    operands = [np.mean(np.asarray(edit.operand, np.float64)) for edit in damage.edits]
    return {
        "outputs": _numbers(outputs @ np.cos(np.arange(outputs.shape[1]))),
        "measure": _numbers(scores),
        "fault": [f"{edit.operation} {count_of(edit.index)}" for edit in damage.edits],
        "operands": _numbers(operands),
    }


def sweep_sketch(evaluator: Evaluator, injection: InjectionPlan, subject: Subject) -> Sketch:
    """`sketch`, with the first trial at the highest rate as its damage."""
    sites = evaluator.sites(injection.fault, patterns(injection.selections[0]))
    return sketch(evaluator, injection.fault.from_keys(sites, injection.rates[-1], np.zeros(1, np.uint64))[0])


def _numbers(values: Any) -> list[float]:
    return [float(f"{value:.7g}") for value in np.nan_to_num(np.asarray(values, np.float64), posinf=0, neginf=0)]


def what_computes_otherwise(old: Mapping[str, Sketch], new: Mapping[str, Sketch]) -> list[str]:
    """Words for each difference between the sketches of two runs' models, beyond rounding."""
    found = []
    for name in (name for name in old if name in new):
        one, two = old[name], new[name]
        if _share_apart(one["outputs"], two["outputs"]) > _ROWS_THAT_MAY_DIFFER:
            found.append(f'what the undamaged model "{name}" outputs')
        elif _share_apart(one["measure"], two["measure"], 1 / _ROWS_A_FLIP):
            found.append("what the measure gives")
        elif one["fault"] != two["fault"] or _share_apart(one["operands"], two["operands"]):
            found.append("what the fault does")
    return list(dict.fromkeys(found))


def _share_apart(old: list[float], new: list[float], rounding: float = _ROUNDING) -> float:
    if len(old) != len(new) or not old:
        return float(old != new)
    return float(np.mean(~np.isclose(old, new, rtol=rounding, atol=rounding * np.median(np.abs(old)))))


def trial_that_differs(
    evaluator: Evaluator, injection: InjectionPlan, subject: Subject, trials: pd.DataFrame, count: int
) -> str | None:
    """Run about `count` of a network's stored `trials` again. Returns words for the first that comes out otherwise."""
    mine = trials[(trials[list(Subject._fields)] == list(subject)).all(axis=1)]
    places = np.linspace(0, len(mine) - 1, min(len(mine), max(count, _FEWEST_TRIALS))).astype(np.int64)
    slack = len(evaluator) // _ROWS_A_FLIP
    for row in mine.iloc[places].itertuples():
        (damage,) = injection.damages(evaluator, subject, TrialChunk(row.only, row.rate, row.trial, row.trial + 1))
        again = evaluator.score([damage])
        same = (row.samples, row.sites, row.faulted, row.altered) == (
            len(evaluator),
            damage.sites,
            damage.faulted,
            again.altered[0],
        )
        same &= max(abs(row.correct - again.total[0]), abs(row.changed - again.changed[0])) <= slack
        if not (same and np.isclose(row.score, again.score[0], _ROUNDING, slack / len(evaluator), equal_nan=True)):
            return (
                f'trial {row.trial} of "{subject.method}" at rate {row.rate:g} (it scored {row.score:.4g} on '
                f"{row.samples:,} rows with {row.changed:,} answers changed, and now {again.score[0]:.4g} on "
                f"{len(evaluator):,} with {again.changed[0]:,})"
            )
    return None
