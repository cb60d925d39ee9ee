"""Choosing the synapses that are most worth protecting."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from unscathed.campaigns.rows import at_most, rows_to_choose_on
from unscathed.campaigns.scan.effects import check_scannable, gain_unit
from unscathed.campaigns.scan.run import one_fault
from unscathed.campaigns.scan.spot_check import checked_scan
from unscathed.campaigns.trials import InjectionPlan
from unscathed.data.sources import as_source
from unscathed.faults.base import Fault, FaultLike
from unscathed.faults.damage import Damage, Edit
from unscathed.faults.editing import damaged
from unscathed.faults.sites import Group, Sites
from unscathed.faults.storage import Float
from unscathed.hardening.benefit import helps
from unscathed.hardware.hardware import DIRECT
from unscathed.hardware.schemes import SCHEMES
from unscathed.models.batches import PreparedBatches
from unscathed.models.evaluator import Evaluator
from unscathed.models.model import Model
from unscathed.models.tasks.choice import MeasureLike, TaskLike, as_task
from unscathed.support import threads
from unscathed.support.errors import InputError, check_choice, check_number
from unscathed.support.identity import stream
from unscathed.support.progress import advance, log

_SCAN_ROWS = 1000
_BLOCK = 2**19
# Damaged copies are drawn at the lowest rate that changes this share of predictions.
_SHAKEN = 0.1
_MOST_COPIES, _WORK = 32, 6e11
# Changed predictions that a neuron must show before it counts as more or less critical than the others.
_PRIOR = 3.0


def protect(
    model: Model,
    X: Any,
    y: Any = None,
    *,
    budget: float | None = None,
    fault: FaultLike = "synapse-dead",
    scheme: str = "triple",
    clip: bool = True,
    only: str | Sequence[str] | None = None,
    rates: Sequence[float] | None = None,
    counts: Sequence[int] | None = None,
    split_seed: int = 0,
    task: TaskLike = None,
    measure: MeasureLike = None,
    jobs: int | None = None,
    device: str = "cpu",
) -> Model:
    """A model whose most critical synapses are stored redundantly, chosen by a scan of training rows.

    Against a transient fault it only clips, since no copy of a weight helps there.

    Parameters
    ----------
    budget
        The extra bits allowed, as a share of the bits of all weights. Tripling every weight takes 2. A transient
        fault needs none.
    scheme
        "triple" for three copies and a vote, or "ecc" for check bits that mend one wrong bit in a word.
    clip
        Also hold the signals to the range that they have on the training rows.
    rates, counts
        Those that matter, by default the rates of a sweep. The clipping and the redundancy are each kept only
        if they help on the rows chosen on, at the lowest of these rates at which they make a difference.

    Returns
    -------
    The protected model or, where nothing helps, the model as it was, with a warning. Either remembers the rows that
    were chosen on, so a sweep leaves them out.
    """
    check_choice("scheme", scheme, SCHEMES)
    kind = one_fault(fault)
    if kind.transient and not clip:
        raise InputError(f'only clipping helps against "{kind.name}", so it cannot be switched off.')
    if not (kind.transient or kind.kind.is_weight):
        raise InputError(
            f'protection is for stored weights, which "{kind.name}" does not hit. Train with --aware instead.'
        )
    if budget is None and not kind.transient:
        raise InputError("give a budget: the extra bits allowed, as a share of the weights' own, such as 0.2.")
    check_number("budget", budget or 0, 0, 2)
    if budget and kind.transient:
        log.warning(f"No copy of a weight helps against {kind}, so the budget is not spent.")
    if scheme == "ecc" and not kind.hits_bits:
        raise InputError(f'error correction mends single bits, so it does not help against "{kind.name}". Use triple.')
    injection = InjectionPlan.of(kind, rates, 0, only, counts)
    if not injection.levels[-1]:
        raise InputError("protection can help only at a rate above 0. Give one.")
    data = as_source(X, y)
    chosen = as_task(data, task, measure)
    given, training, _ = rows_to_choose_on(model, data, split_seed, classes=chosen.has_labels)
    # Protection of the weights is chosen anew, unless this call chooses none.
    model = given if kind.transient else replace(given, hardware=DIRECT)
    with threads.limited(jobs, model.network.work * _SCAN_ROWS):
        best = plain = Evaluator(model, at_most(training, _SCAN_ROWS), task=chosen, device=device)
        check_scannable(plain)
        plain.warn_of_missed(kind, only)
        groups = injection.groups(plain)

        def if_it_helps(what: str, **change: Any) -> Evaluator:
            hardened = plain.with_model(replace(best.model, **change))
            if helps(best, hardened, injection):
                return hardened
            log.warning(f"{what} does not help against {kind} on the {len(plain):,} rows chosen on, so it is left out.")
            return best

        # Of weights, only a float can become so large that clipping matters.
        if clip and (kind.transient or any(isinstance(group.storage, Float) for group in groups)):
            batches = (each.inputs for each in PreparedBatches(model.network, model.encode, training, device))
            if clipped := model.network.clipped(batches):
                best = if_it_helps("Clipping", network=clipped)
        if budget and not kind.transient:
            sites = most_worth(groups, criticality(best, kind, groups), scheme, budget * model.bits)
            best = if_it_helps(f'The protection "{scheme}"', hardware=SCHEMES[scheme](sites))
    if best is plain:
        log.warning("Nothing was protected: the model is as it was.")
        return given
    name = model.method.removesuffix("+protected") + "+protected"
    return replace(best.model, method=name, hardware=best.model.protection or SCHEMES[scheme]())


def criticality(evaluator: Evaluator, fault: Fault, groups: list[Group]) -> dict[str, np.ndarray]:
    """For each synapse of the groups, a number that grows with what a fault there costs.

    A sound network shrugs off most single faults, so damaged copies of it are scanned too: what one more
    fault costs there is what protecting that site saves.
    """
    rng, sites, model = stream(0, "protect"), Sites(groups, chosen=True), evaluator.model
    for rate in fault.default_rates[1:]:
        if evaluator.score(fault.draw(sites, rate, rng, 10)).changed.mean() >= _SHAKEN * len(evaluator):
            break
    stand_ins = {group.name: fault.scannable(group) for group in groups}
    faults = {group.name: group.size * len(stand_ins[group.name].single(group, np.arange(1))) for group in groups}
    work = sum(faults.values()) * (len(evaluator) * model.network.work + model.network.scan_overhead(evaluator.inputs))
    copies = fault.draw(sites, rate, rng, int(np.clip(_WORK // work, 2, _MOST_COPIES)))
    changed, lost = ({group.name: np.zeros(group.size) for group in groups} for _ in range(2))
    for number, damage in enumerate([Damage(), *copies]):
        try:
            values = {name: _tamed(sites[name], edits) for name, edits in damage.by_group().items()}
            shaken = (
                evaluator.with_model(replace(model, network=model.network.with_values(values))) if values else evaluator
            )
        except NotImplementedError:
            break
        for name in faults if np.isfinite(shaken.clean_score) else ():
            group = shaken.model.network.sites[name]
            for block in np.array_split(np.arange(group.size), -(-faults[name] // _BLOCK)):
                effects = checked_scan(shaken, stand_ins[name], group, block)
                changed[name][block] += effects.changed.mean(axis=1)
                shares = shaken.scale.share_of_range(effects.gained / gain_unit(shaken))
                lost[name][block] -= len(shaken) * shares.mean(axis=1)
        advance("Scanning", number + 1, len(copies) + 1)
    # The score lost is what matters. Where little is seen, any change of answer is the next best sign.
    return {name: lost[name] + 0.1 * (changed[name] + _borrowed(sites[name], changed[name])) for name in faults}


def _tamed(group: Group, edits: list[Edit]) -> np.ndarray:
    """A group's damaged values, kept within its own range so that they still make a valid network."""
    return np.nan_to_num(damaged(group, edits)).clip(*np.array(group.span, group.flat.dtype)).reshape(group.shape)


def _borrowed(group: Group, changed: np.ndarray) -> np.ndarray:
    """Few single faults change a prediction, so each synapse also borrows from those that share its neurons.

    What they do per unit of weight, times this synapse's weight, says what it would do among other faults.
    """
    size = np.abs(group.flat.astype(np.float64) - group.zero_at())
    size = size / (size.mean() or 1) + 0.05
    usual = (changed.sum() + 0.5) / size.sum()
    expected = usual * size
    for neuron in group.ends():
        share = (np.bincount(neuron, changed) + _PRIOR) / (np.bincount(neuron, usual * size) + _PRIOR)
        expected = expected * share[neuron]
    return expected


def most_worth(groups: list[Group], worth: dict[str, np.ndarray], scheme: str, bits: float) -> dict[str, np.ndarray]:
    """The sites with the most worth for each extra bit, as many as `bits` pay for."""
    prices = np.concatenate([np.full(group.size, SCHEMES[scheme].spare_bits(group.storage.bits)) for group in groups])
    order = np.argsort(-np.concatenate([worth[group.name] for group in groups]) / prices, kind="stable")
    taken = np.zeros(len(order), np.bool_)
    taken[order[np.cumsum(prices[order]) <= bits + 1e-9]] = True
    parts = np.split(taken, np.cumsum([group.size for group in groups])[:-1])
    return {group.name: np.flatnonzero(part) for group, part in zip(groups, parts, strict=True) if part.any()}
