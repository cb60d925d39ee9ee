"""Holding a scan's results against whole runs of the network, since an engine's shortcut may misread it."""

from collections.abc import Sequence

import numpy as np

from unscathed.engines.single_faults import Effects, one_by_one
from unscathed.faults.base import Fault
from unscathed.faults.damage import Damage, Edit
from unscathed.faults.sites import Group
from unscathed.models.evaluator import Evaluator
from unscathed.support.progress import log

_FEWEST, _MOST, _WORK = 8, 64, 1e10
_CANDIDATES = 4096
# A shortcut adds in another order, so it may break a tie this close the other way.
_NEAR_TIE = 1e-5


def scan_edits(evaluator: Evaluator, group: Group, variants: Sequence[Edit], *, plain: bool = False) -> Effects:
    """The effect of each variant on each of its sites, alone: by the engine's shortcut, or by whole runs."""
    network = evaluator.model.network
    if plain:
        return one_by_one(lambda damages: network.evaluate(evaluator.inputs, damages), variants, evaluator.scorer)
    return network.scan(evaluator.inputs, group, variants, evaluator.scorer)


def checked_scan(evaluator: Evaluator, fault: Fault, group: Group, sites: np.ndarray) -> Effects:
    """The effect of each single fault at these ascending `sites`, in a model without protection.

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
    count = int(np.clip(_WORK / (evaluator.model.network.work * len(evaluator) + 1), _FEWEST, most))
    places = _telling_places(group, faults, variants, effects.changed, count)
    numbers = places if faults is None else faults[places]
    damages = [Damage((fault.single(group, np.array([n // variants]))[n % variants],)) for n in numbers.tolist()]
    whole = evaluator.score([Damage(), *damages])
    gaps = np.maximum(
        np.abs(whole.changed[1:] - effects.changed[places]),
        np.abs(whole.total[1:] - whole.total[0] - effects.gained[places]),
    )
    return all(gap <= _near_ties(evaluator, damage) for gap, damage in zip(gaps, damages, strict=True) if gap)


def _telling_places(
    group: Group, faults: np.ndarray | None, variants: int, changed: np.ndarray, count: int
) -> np.ndarray:
    """In equal parts: the most critical faults, other critical ones, harmless ones at large values, and any."""
    rng, part = np.random.default_rng(0), count // 4
    critical = np.flatnonzero(changed)
    worst = critical[np.argpartition(-changed[critical], part)[:part]] if len(critical) > part else critical
    others = rng.choice(critical, min(len(critical), part), replace=False)
    anywhere = rng.choice(len(changed), min(len(changed), _CANDIDATES), replace=False)
    harmless = anywhere[changed[anywhere] == 0]
    sizes = np.abs(group.flat[(harmless if faults is None else faults[harmless]) // variants].astype(np.float64))
    return np.unique(np.concatenate([worst, others, harmless[np.argsort(-sizes)[:part]], anywhere[:part]]))


def _near_ties(evaluator: Evaluator, damage: Damage) -> int:
    """How many samples have their two best classes apart by no more than rounding."""
    model = evaluator.model
    scores = model.decoder(model.network.respond(evaluator.inputs, model.logical(damage)))
    if scores.dtype.kind != "f":
        return 0
    second, best = np.sort(scores, axis=-1)[:, -2:].T
    with np.errstate(invalid="ignore", over="ignore"):
        return int(np.count_nonzero((best > second) & (best - second < _NEAR_TIE * np.abs(scores).max(axis=-1))))
