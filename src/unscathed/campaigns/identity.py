"""Telling work by what it computes. Settings can agree while a module, a measure or a fault's code has changed."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from unscathed.campaigns.trials import InjectionPlan, Subject, TrialChunk
from unscathed.faults.damage import Damage
from unscathed.faults.sampling import count_of
from unscathed.models.evaluator import Evaluator
from unscathed.support.errors import InputError, listing
from unscathed.support.identity import digest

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
    operands = [np.mean(np.asarray(edit.operand, np.float64)) for edit in damage.edits if edit.operation != "flip"]
    return {
        "outputs": _numbers(outputs @ np.cos(np.arange(outputs.shape[1]))),
        "measure": _numbers(scores),
        "fault": [f"{edit.operation} {count_of(edit.index)}" for edit in damage.edits],
        "operands": _numbers(operands),
    }


def sweep_sketch(evaluator: Evaluator, injection: InjectionPlan, subject: Subject) -> Sketch:
    """`sketch`, with the first trial at the highest level as its damage."""
    chunk = TrialChunk(injection.selections[0], injection.levels[-1], 0, 1)
    return sketch(evaluator, injection.damages(evaluator, subject, chunk)[0])


def task_record(*evaluators: Evaluator) -> tuple[dict[str, Any], dict[str, Any]]:
    """What a run's settings and its notes say of the task. Accuracy needs no setting."""
    # Models that are swept together are held to one drop, the smallest.
    task, scale = evaluators[0].asked, min((each.scale for each in evaluators), key=lambda scale: scale.drop)
    if len(names := {each.scale.name for each in evaluators}) > 1:
        raise InputError(f"models can be swept together only on one score, and these have {listing(sorted(names))}.")
    function = getattr(task, "function", None)
    settings: dict[str, Any] = {"measure": function and getattr(function, "__name__", type(function).__name__)}
    if scale.column != "accuracy":
        directions = {True: ", greater is better", False: ", lower is better", None: ""}
        settings["task"] = scale.name + directions[scale.greater_is_better]
    notes: dict[str, Any] = {"score": scale.note}
    if code := getattr(function, "__code__", None):
        # Every lambda has the same name, and `paired` must tell them apart.
        constants = [each for each in code.co_consts if np.isscalar(each)]
        notes["measure's code"] = digest(code.co_code.hex(), code.co_names, constants)
    elif not type(task).__module__.startswith("unscathed."):
        own = {name: repr(value) for name, value in vars(task).items() if np.isscalar(value) and name != "drop"}
        notes["measure's code"] = digest(type(task).__qualname__, own)
    return settings, notes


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
    rows, slack = mine.iloc[places].to_dict("records"), len(evaluator) // _ROWS_A_FLIP
    chunks = (TrialChunk(row["only"], row[injection.axis], row["trial"], row["trial"] + 1) for row in rows)
    damages = [injection.damages(evaluator, subject, chunk)[0] for chunk in chunks]
    room = evaluator.scale.range * max(slack / len(evaluator), 1e-6)
    for row, damage, altered, _, changed, _, score in zip(rows, damages, *evaluator.score(damages), strict=True):
        counts = [len(evaluator), damage.sites, damage.faulted, altered]
        same = counts == [row[name] for name in ("samples", "sites", "faulted", "altered")]
        if damage.sites != row["sites"]:
            return f'the sites of "{subject.method}" that the fault can hit ({row["sites"]:,} against {damage.sites:,})'
        if not (
            same and abs(row["changed"] - changed) <= slack and np.isclose(row["score"], score, _ROUNDING, room, True)
        ):
            return (
                f'trial {row["trial"]} of "{subject.method}" at {injection.axis} {row[injection.axis]:g} (it scored '
                f"{row['score']:.4g} on {row['samples']:,} rows with {row['changed']:,} answers changed, and now "
                f"{score:.4g} on {len(evaluator):,} with {changed:,})"
            )
    return None
