"""One network, as a framework's module and as the graph that it exports, under the same damages."""

import numpy as np
import pytest
from torch import nn

import unscathed as us
from tests.formats.nir.exported import CASES, export, is_squeezed
from unscathed.faults.base import as_fault, fitting

# Further settings of faults, beside each fault's defaults.
VARIANTS = {
    "leak-shift": ["leak-shift,factor=0.3", "leak-shift,factor=3,window=3:9"],
    "threshold-shift": ["threshold-shift,factor=0.5,window=3:9"],
    "neuron-dead": ["neuron-dead,window=3:9"],
    "synapse-dead": ["synapse-dead,window=3:9"],
}
ONE_OF_EACH = ["snntorch rsynaptic", "norse lif", "spikingjelly Conv2d", "sinabs LIF floor"]


class Squeezing(nn.Module):
    """Sinabs's converted networks take samples and steps along one axis."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x.flatten(0, 1)).unflatten(0, x.shape[:2])


def both(load, name, **options):
    case = CASES[name]
    module, x = case.build()
    graph = load(export(case, module, x), framework=case.framework, **case.options, **options)
    if case.framework == "sinabs":
        return us.from_torch(Squeezing(module) if is_squeezed(module) else module, **options), graph, x
    return us.from_torch(module, stepwise=True, **options), graph, x


def outputs_under(model, inputs, fault, only=None):
    fault, sites = as_fault(fault), model.network.sites_on(inputs).select(only)
    damages = fault.draw(sites, 0.003 if fault.hits_bits else 0.3, np.random.default_rng(0), 2)
    chunks = list(model.network.evaluate(inputs, damages))
    values = np.concatenate([chunk.values.reshape(*chunk.values.shape[:2], -1) for chunk in chunks])
    return values, [(damage.sites, damage.faulted) for damage in damages], [n for c in chunks for n in c.altered]


@pytest.mark.parametrize("name", CASES)
def test_every_fault_has_the_same_effect(load, name):
    module, graph, x = both(load, name)
    inputs = {model: model.prepare(x) for model in (module, graph)}
    faults = fitting(graph.network.sites_on(inputs[graph]))
    # Only a module takes a transient fault.
    assert {*faults, "activation-flip"} == set(fitting(module.network.sites_on(inputs[module]))) and len(faults) > 10
    if CASES[name].options:
        # These cases differ from others only in their neurons.
        faults = [each for each in faults if not as_fault(each).kind.is_weight]
    for fault in (each for plain in faults for each in (plain, *VARIANTS.get(plain, ()))):
        # A Sinabs module applies its weights to all steps at once, so it takes no window on them.
        if not (name.startswith("sinabs") and fault.startswith("synapse-dead,")):
            first, second = (outputs_under(model, inputs[model], fault) for model in inputs)
            np.testing.assert_allclose(first[0], second[0], rtol=1e-4, atol=1e-3, err_msg=fault)
            assert first[1:] == second[1:], fault


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_bits_of_thresholds_flip_alike(load, name):
    *models, x = both(load, name)
    first, second = (
        outputs_under(m, m.prepare(x), "bit-flip,bits=21,share=100", ["*.weight", "*.threshold"]) for m in models
    )
    np.testing.assert_equal(first, second)


@pytest.mark.parametrize("name", ONE_OF_EACH)
@pytest.mark.parametrize(
    ("fault", "storage"), [("synapse-dead & neuron-random & spike-drop & leak-shift", None), ("bit-flip", "int8")]
)
def test_sweeps_give_the_same_trials(load, name, fault, storage):
    *models, x = both(load, name, storage=storage)
    columns = ["rate", "trial", "sites", "faulted", "altered", "changed", "nonfinite", "score"]
    options = {"fault": fault, "rates": [0.02, 0.2], "trials": 4, "jobs": 1}
    first, second = (us.sweep(each, x, np.arange(len(x)) % 4, **options).trials[columns] for each in models)
    assert first.equals(second) and first["changed"].any()


def test_layers_go_in_the_order_of_running(load):
    class Backwards(nn.Module):
        def __init__(self, layers):
            super().__init__()
            self.d, self.c, self.b, self.a = reversed(layers)

        def forward(self, x):
            return self.d(self.c(self.b(self.a(x))))

    case = CASES["snntorch leaky"]
    layers, x = case.build()
    module = Backwards(list(layers))
    models = us.from_torch(module, stepwise=True), load(export(case, module, x), framework="snntorch")
    first, second = (us.sweep(each, x, fault="synapse-dead", rates=[0.2], trials=6, jobs=1).trials for each in models)
    assert first["changed"].equals(second["changed"]) and first["changed"].any()


def test_input_spikes_are_dropped_on_request(load):
    _, graph, x = both(load, "snntorch leaky")
    found, counts, _ = outputs_under(graph, graph.prepare(x), "spike-drop", "input")
    assert counts[0] == (9, 9) and np.any(found != graph.outputs(x))
