"""Choosing the synapses that are most worth protecting."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from unscathed.campaigns.rows import at_most, rows_to_choose_on
from unscathed.campaigns.scan.run import one_fault
from unscathed.campaigns.scan.spot_check import checked_scan
from unscathed.campaigns.trials import InjectionPlan
from unscathed.data.dataset import Dataset, as_dataset
from unscathed.faults.base import Fault, FaultLike
from unscathed.faults.bit_faults import BitFault
from unscathed.faults.damage import Damage, Edit
from unscathed.faults.editing import damaged
from unscathed.faults.sites import Group, Sites
from unscathed.faults.storage import Float
from unscathed.faults.synapse_faults import SynapseDead, WeightStuck
from unscathed.hardening.benefit import helps
from unscathed.hardware.hardware import DIRECT
from unscathed.hardware.schemes import SCHEMES
from unscathed.models.evaluator import Evaluator
from unscathed.models.model import Model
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
    budget: float,
    fault: FaultLike = "synapse-dead",
    scheme: str = "triple",
    clip: bool = True,
    only: str | Sequence[str] | None = None,
    rates: Sequence[float] | None = None,
    split_seed: int = 0,
    jobs: int | None = None,
    device: str = "cpu",
) -> Model:
    """A model whose most critical synapses are stored redundantly, chosen by a scan of training rows.

    Parameters
    ----------
    budget
        The extra bits allowed, as a share of the bits of all weights. Tripling every weight takes 2.
    scheme
        "triple" for three copies and a vote, or "ecc" for check bits that mend one wrong bit in a word.
    clip
        Also hold a float module's signals to the range that they have on the training rows.
    rates
        The fault rates that matter, by default those of a sweep. The clipping and the redundancy are each kept only
        if they help on the rows chosen on, at the lowest of these rates at which they make a difference.

    Returns
    -------
    The protected model or, where nothing helps, the model as it was, with a warning. Either remembers the rows that
    were chosen on, so a sweep leaves them out.
    """
    check_number("budget", budget, 0, 2)
    check_choice("scheme", scheme, SCHEMES)
    kind = one_fault(fault)
    if kind.kind != "synapse":
        raise InputError(
            f'protection is for stored weights, which "{kind.name}" does not strike. Train with --aware instead.'
        )
    if scheme == "ecc" and not isinstance(kind, BitFault):
        raise InputError(f'error correction mends single bits, so it does not help against "{kind.name}". Use triple.')
    rates = [rate for rate in InjectionPlan.of(kind, rates, 0, only).rates if rate > 0]
    if not rates:
        raise InputError("protection can help only at a rate above 0. Give one.")
    given, training, _ = rows_to_choose_on(model, as_dataset(X, y), split_seed)
    rows, model = at_most(training, _SCAN_ROWS), replace(given, hardware=DIRECT)
    groups = kind.groups(model.network.sites.select(only))

    def if_it_helps(hardened: Model, what: str) -> Model:
        if helps(Evaluator(model, rows, device=device), Evaluator(hardened, rows, device=device), kind, only, rates):
            return hardened
        log.warning(f"{what} does not help against {kind} on the {len(rows):,} rows chosen on, so it is left out.")
        return model

    unprotected = model
    with threads.limited(jobs, model.network.work * _SCAN_ROWS):
        # Only a float weight can become so large that clipping matters.
        clip &= any(isinstance(group.storage, Float) for group in groups)
        if clip and (clipped := model.network.clipped([model.prepare(training.X, device)])):
            model = if_it_helps(replace(model, network=clipped), "Clipping")
        if budget:
            chosen = most_worth(groups, criticality(model, rows, kind, groups, device), scheme, budget * model.bits)
            model = if_it_helps(replace(model, hardware=SCHEMES[scheme](chosen)), f'The protection "{scheme}"')
    if model is unprotected:
        log.warning("Nothing was protected: the model is as it was.")
        return given
    name = model.method.removesuffix("+protected") + "+protected"
    return replace(model, method=name, hardware=model.protection or SCHEMES[scheme]())


def criticality(model: Model, data: Dataset, fault: Fault, groups: list[Group], device: str) -> dict[str, np.ndarray]:
    """For each synapse of the groups, a score that grows with the harm that a fault there does.

    A sound network shrugs off most single faults, so damaged copies of it are scanned too: what one more
    fault costs there is what protecting that site saves.
    """
    rng = stream(0, "protect")
    evaluator, sites = Evaluator(model, data, device=device), Sites(groups, chosen=True)
    for rate in fault.default_rates[1:]:
        if evaluator.score(fault.draw(sites, rate, rng, 10)).changed.mean() >= _SHAKEN * len(evaluator):
            break
    singles = {group.name: _scannable(fault, group).single(group, np.arange(group.size)) for group in groups}
    work = sum(len(each) * len(each[0].index) for each in singles.values()) * len(evaluator) * model.network.work
    copies = fault.draw(sites, rate, rng, int(np.clip(_WORK // work, 2, _MOST_COPIES)))
    changed, lost = ({group.name: np.zeros(group.size) for group in groups} for _ in range(2))
    for number, damage in enumerate([Damage(), *copies]):
        values = {name: _tamed(sites[name], edits) for name, edits in damage.by_group().items()}
        shaken = Evaluator(replace(model, network=model.network.with_values(values)), data, device=device)
        for name in singles:
            group = shaken.model.network.sites[name]
            for block in np.array_split(np.arange(group.size), -(-group.size * len(singles[name]) // _BLOCK)):
                effects = checked_scan(shaken, _scannable(fault, sites[name]), group, block)
                changed[name][block] += effects.changed.mean(axis=1)
                lost[name][block] -= effects.gained.mean(axis=1)
        advance("Scanning", number + 1, len(copies) + 1)
    # Right answers lost are what matters. Where few are seen, any change of answer is the next best sign.
    return {name: lost[name] + 0.1 * (changed[name] + _borrowed(sites[name], changed[name])) for name in singles}


def _tamed(group: Group, edits: list[Edit]) -> np.ndarray:
    """A group's damaged values, kept within its own range so that they still make a valid network."""
    return np.nan_to_num(damaged(group, edits)).clip(*np.array(group.span, group.flat.dtype)).reshape(group.shape)


def _scannable(fault: Fault, group: Group) -> Fault:
    """The fault or, where it has no finite list of values, the nearest one that has."""
    try:
        fault.variants(group, np.arange(1))
    except InputError:
        return SynapseDead() if fault.name.endswith("dead") else WeightStuck()
    return fault


def _borrowed(group: Group, harm: np.ndarray) -> np.ndarray:
    """Few single faults change a prediction, so each synapse also borrows from those that share its neurons.

    What they do per unit of weight, times this synapse's weight, says what it would do among other faults.
    """
    size = np.abs(group.flat.astype(np.float64))
    size = size / (size.mean() or 1) + 0.05
    usual = (harm.sum() + 0.5) / size.sum()
    expected = usual * size
    for neuron in group.ends():
        share = (np.bincount(neuron, harm) + _PRIOR) / (np.bincount(neuron, usual * size) + _PRIOR)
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
