import numpy as np
import pytest

from tests.engines.event.reference import any_network, any_spikes
from tests.scorers import class_scorer
from unscathed.engines.event.circuit import Circuit
from unscathed.engines.event.pruning import can_matter
from unscathed.engines.single_faults import one_by_one
from unscathed.faults.base import as_fault

FAULTS = [
    "synapse-dead",
    "synapse-dead,window=2:9",
    "weight-stuck",
    "weight-random",
    "bit-flip",
    "delay-shift",
    "neuron-dead",
    "neuron-saturated",
    "neuron-random",
    "threshold-shift,factor=0",
]


def fingerprint(counts):
    """A decoder that any change of a count changes, so that no wrongly pruned fault can hide."""
    return counts @ 1000 ** np.arange(counts.shape[-1])


@pytest.mark.parametrize("name", FAULTS)
def test_the_scan_equals_brute_force(name):
    fault, pruned, felt = as_fault(name), 0, 0
    for seed in range(4 if name == "weight-random" else 20):
        rng = np.random.default_rng(seed)
        network = any_network(rng, neurons=12, synapses=20, steps=20, discrete=True)
        inputs = network.prepare(any_spikes(rng, network, 140 if seed % 2 else 3, 8))
        clean = fingerprint(network.respond(inputs))
        scorer = class_scorer(fingerprint, clean, np.roll(clean, 1), None)
        for group in fault.groups(network.sites.select("*")):
            variants = fault.single(group, np.arange(group.size))
            plain = one_by_one(lambda damages, n=network, i=inputs: n.evaluate(i, damages), variants, scorer)
            np.testing.assert_array_equal(network.scan(inputs, group, variants, scorer), plain)
            pruned += np.count_nonzero(~can_matter(Circuit(network), inputs, 21, group, variants))
            felt += np.count_nonzero(plain.changed)
    assert pruned
    assert felt
