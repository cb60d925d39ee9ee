"""Holding a scan's results against whole runs of the network, since an engine's shortcut may misread it."""

import numpy as np

from unscathed.campaigns.scan.effects import effects_of, scan_edits
from unscathed.engines.single_faults import Effects
from unscathed.faults.base import Fault
from unscathed.faults.damage import Damage
from unscathed.faults.sites import Group
from unscathed.models.evaluator import Evaluator
from unscathed.support.progress import log

# How many faults of a group are run whole, at most what share of them, and for how many operations.
_FEWEST, _MOST, _SHARE, _WORK = 8, 64, 0.04, 1e10
_CANDIDATES = 4096
# A shortcut adds in another order, so it may break a tie this close the other way.
_NEAR_TIE, _NUDGES = 1e-5, 12


def checked_scan(evaluator: Evaluator, fault: Fault, group: Group, sites: np.ndarray) -> Effects:
    """The effect of each single fault at these ascending `sites`.

    It is found by the engine's shortcut, unless a few whole runs contradict that.
    """
    variants = fault.single(group, sites)
    effects = scan_edits(evaluator, group, variants)
    faults = (sites[:, None] * len(variants) + np.arange(len(variants))).ravel()
    if is_confirmed(evaluator, fault, group, faults, Effects(*(each.ravel() for each in effects)), most=_FEWEST):
        return effects
    warn_of_whole_runs(group)
    return scan_edits(evaluator, group, variants, plain=True)


def warn_of_whole_runs(group: Group) -> None:
    log.warning(f'The quick scan of "{group.name}" differs from whole runs, so each of its faults is run whole.')


def is_confirmed(
    evaluator: Evaluator, fault: Fault, group: Group, faults: np.ndarray | None, effects: Effects, most: int = _MOST
) -> bool:
    """Whether whole runs give these flat `effects` for a few of the `faults`, or of all the group's for None.

    A fault's number is its site × the number of variants + its variant.
    """
    variants = len(fault.single(group, np.arange(1)))
    affordable = _WORK / (evaluator.model.network.work * len(evaluator) + 1)
    count = int(np.clip(min(affordable, max(2 * _FEWEST, _SHARE * len(effects.changed))), _FEWEST, most))
    places = _telling_places(group, faults, variants, effects.changed, count)
    numbers = places if faults is None else faults[places]
    damages = [Damage((fault.single(group, np.array([n // variants]))[n % variants],)) for n in numbers.tolist()]
    whole = effects_of(evaluator, evaluator.score(damages))
    gaps, gained = np.abs(whole.changed - effects.changed[places]), effects.gained[places]
    if gained.dtype.kind == "i":
        miscounted = np.abs(whole.gained - gained)
    elif np.allclose(gained, whole.gained, 1e-3, 1e-3 * evaluator.scale.drop):
        miscounted = np.zeros_like(gaps)
    else:
        return False
    pairs = zip(np.maximum(gaps, miscounted), damages, strict=True)
    return all(gap <= _near_ties(evaluator, damage) for gap, damage in pairs if gap)


def _telling_places(
    group: Group, faults: np.ndarray | None, variants: int, changed: np.ndarray, count: int
) -> np.ndarray:
    """In equal parts: the most critical faults, other critical ones, harmless ones at large values, and any."""
    rng, part = np.random.default_rng(0), count // 4
    critical = np.flatnonzero(changed > 0)
    worst = critical[np.argpartition(-changed[critical], part)[:part]] if len(critical) > part else critical
    others = rng.choice(critical, min(len(critical), part), replace=False)
    anywhere = rng.choice(len(changed), min(len(changed), _CANDIDATES), replace=False)
    harmless = anywhere[changed[anywhere] == 0]
    sites = (harmless if faults is None else faults[harmless]) // variants
    sizes = np.abs(group.flat[sites].astype(np.float64) - group.zero_at(sites))
    return np.unique(np.concatenate([worst, others, harmless[np.argsort(-sizes)[:part]], anywhere[:part]]))


def _near_ties(evaluator: Evaluator, damage: Damage) -> int:
    """How many answers a rounding error in the outputs can change, or turn from right to wrong."""
    model, rng, count = evaluator.model, np.random.default_rng(0), 0
    for batch in evaluator.batches():
        outputs = model.network.respond(batch.inputs, *evaluator.met_by([model.logical(damage)], batch))
        with np.errstate(all="ignore"):
            # Whole numbers, such as counts of spikes, are exact.
            if not np.any(outputs % 1):
                continue
            reach = _NEAR_TIE * np.abs(outputs).max(axis=tuple(range(1, outputs.ndim)), keepdims=True)
            nudges = (
                sign * reach * step for step in rng.uniform(-1, 1, (_NUDGES, *outputs.shape[1:])) for sign in (1, -1)
            )
            changed, scores = zip(*(batch.compare(outputs + nudge, slice(None)) for nudge in nudges), strict=True)
        verdicts = (changed,) if scores[0].dtype.kind == "f" else (changed, scores)
        count += int(np.ptp(np.array(verdicts, np.int64), axis=1).max(axis=0).sum())
    return count
