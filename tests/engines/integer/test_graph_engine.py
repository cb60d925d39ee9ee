"""Random integer graphs on the kernels and on tensors against their plain twin, and their scans against brute force."""

import numpy as np

from tests.engines.integer.graphs import random_graph
from tests.engines.integer.twin import twin
from unscathed.engines.single_faults import Scorer, one_by_one
from unscathed.faults.base import as_fault
from unscathed.faults.damage import Damage, Edit
from unscathed.faults.sites import Sites

FAULTS = [
    "synapse-dead", "weight-random", "weight-noise", "bit-flip", "bit-stuck-1", "column-dead,tile=4", "neuron-dead",
    "neuron-saturated", "neuron-random", "activation-flip", "accumulator-flip",
]  # fmt: skip
SCANNED = ["synapse-dead", "bit-flip", "neuron-dead", "neuron-saturated", "activation-flip", "accumulator-flip"]


def damages_of(network, rng):
    """Each fault at one site and at many, in all groups and in one; then mixtures, and edits that no fault makes."""
    everything, damages = Sites(network.sites, chosen=True), []
    for fault in map(as_fault, FAULTS):
        if groups := [group.name for group in everything if fault.fits(group)]:
            one = network.sites.select(f"{rng.choice(groups)}$")
            damages += [*fault.draw(everything, 0.05, rng), *fault.draw(one, 0.3, rng)]
            for sites in (everything, one) if fault.picks_sites else ():
                damages += fault.draw_exactly(sites, 1, rng)
    for group in everything:
        if group.kind.is_signal:
            index = rng.choice(group.size, min(3, group.size), replace=False)
            if group.in_flight:
                masks = rng.integers(0, 2**group.storage.bits, len(index))
                damages.append(Damage((Edit(group.name, index, "xor", masks),)))
            if group.kind == "neuron":
                shifted = Edit(group.name, index, "add", rng.integers(-9, 9, len(index)) / 2)
                damages += [Damage((shifted,)), Damage((Edit(group.name, index, "scale", 1.7),))]
    mixtures = [sum(rng.choice(damages, 3), Damage()) for _ in range(8)] if damages else []
    return [Damage(), *damages, *mixtures]


def assert_is_twin(network, inputs, damages, prepared):
    found = np.concatenate([chunk.values for chunk in network.evaluate(prepared, damages)])
    for values, damage in zip(found, damages, strict=True):
        np.testing.assert_array_equal(values, twin(network, inputs, damage), str(damage.edits))
    return found


def check_runs(seed, samples=5, **sizes):
    rng = np.random.default_rng(seed)
    network, inputs = random_graph(rng, samples, **sizes)
    return assert_is_twin(network, inputs, damages_of(network, rng), network.prepare(inputs))


def exact_scorer(clean):
    """Any change in any output shows, in a gain that differs with each."""
    weights = np.random.default_rng(0).integers(1, 2**10, clean[0].size)

    def compare(outputs, rows):
        change = np.rint(8 * (outputs.astype(np.float64) - clean[rows])).reshape(len(outputs), -1)
        return change.any(axis=1), change % 2**20 @ weights

    return Scorer(compare, np.float64, None, clean, clean)


def check_scans(seed, samples=4, **sizes):
    rng = np.random.default_rng(seed)
    network, inputs = random_graph(rng, samples, **sizes)
    prepared, changed = network.prepare(inputs), 0
    scorer = exact_scorer(network.respond(prepared))
    for fault in map(as_fault, SCANNED):
        for group in filter(fault.fits, network.sites):
            index = np.sort(rng.choice(group.size, min(3, group.size), replace=False))
            variants = fault.single(group, index)
            variants = variants if len(variants) <= 8 else variants[3::4]
            found = network.scan(prepared, group, variants, scorer)
            wanted = one_by_one(lambda damages: network.evaluate(prepared, damages), variants, scorer)
            np.testing.assert_array_equal(found, wanted, f"{fault} in {group.name}")
            changed += found.changed.sum()
    return changed
