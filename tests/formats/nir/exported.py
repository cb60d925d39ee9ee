"""Networks in each framework: how it runs them, and the graph that its own exporter makes of them."""

from collections.abc import Callable
from typing import NamedTuple

import nir
import norse.torch as norse
import numpy as np
import sinabs
import sinabs.activation as act
import sinabs.layers as sl
import snntorch as snn
import torch
from snntorch.export_nir import export_to_nir
from spikingjelly.activation_based import functional, layer, neuron, nir_exchange
from torch import nn

STEPS = 14


class Case(NamedTuple):
    """`make` gives the layers, for one step's input of `shape`. `options` say what the file cannot."""

    framework: str
    make: Callable[[], list[nn.Module]]
    options: dict
    shape: tuple[int, ...] = (9,)

    def build(self):
        """The module, and spikes of shape (samples, steps, *shape)."""
        with torch.random.fork_rng():
            torch.manual_seed(0)
            module = (norse.SequentialState if self.framework == "norse" else nn.Sequential)(*self.make()).eval()
            return module, (torch.rand(12, STEPS, *self.shape) < 0.4).float()


def lifted(each, gain):
    with torch.no_grad():
        each.weight.mul_(gain).add_(0.08 * gain)
    return each


def dense(cell, gain=2.0, last=None):
    return lambda: [lifted(nn.Linear(9, 7), gain), cell(7), lifted(nn.Linear(7, 4), gain), (last or cell)(4)]


def between(low, high, *shape):
    return low + (high - low) * torch.rand(shape)


def leaky(*shape, beta=(0.5, 0.95), **options):
    return snn.Leaky(between(*beta, *shape), between(0.7, 1.2, *shape), init_hidden=True, **options)


def synaptic(n, **options):
    return snn.Synaptic(between(0.2, 0.6, n), between(0.5, 0.9, n), between(0.7, 1.2, n), init_hidden=True, **options)


def rleaky(n, **options):
    return snn.RLeaky(between(0.5, 0.9, n), linear_features=n, init_hidden=True, **options)


def rleaky_one_to_one(n, **options):
    return snn.RLeaky(0.8, V=between(-1, 1, n), all_to_all=False, init_hidden=True, **options)


def rsynaptic(n, **options):
    return snn.RSynaptic(0.5, 0.8, linear_features=n, init_hidden=True, **options)


def snntorch_cases():
    for cell in (leaky, synaptic, rleaky, rleaky_one_to_one, rsynaptic):
        yield cell.__name__, dense(cell), {}
        for mechanism, delay in [("subtract", False), ("zero", True), ("zero", False), ("none", True)]:
            # With a hidden state and no delay, RSynaptic fails. A test of its own hands it its state.
            if delay or cell is not rsynaptic:
                options = {"reset_mechanism": mechanism, "reset_delay": delay}
                yield f"{cell.__name__} {mechanism} {delay=}", dense(lambda n, c=cell, o=options: c(n, **o)), options
    yield "decays beyond 0 to 1", dense(lambda n: leaky(n, beta=(-0.5, 1.5))), {}
    yield "no leak", dense(lambda n: leaky(n, beta=(1, 1))), {}
    yield "two resets", dense(leaky, last=lambda n: leaky(n, reset_mechanism="none")), {"3.reset_mechanism": "none"}

    def convolutional():
        first, second = lifted(nn.Conv2d(2, 4, 3, padding=1, groups=2), 2), lifted(nn.Linear(36, 4), 2)
        return [first, leaky(4, 6, 6), nn.AvgPool2d((2, 2)), nn.Flatten(), second, leaky(4)]

    yield "convolution", convolutional, {}, (2, 6, 6)


def norse_cases():
    def box(n, **more):
        own = {"tau_mem_inv": between(100, 400, n), "v_leak": between(-0.3, 0.5, n), "v_th": between(0.7, 1, n)}
        return norse.LIFBoxCell(norse.LIFBoxParameters(**own, **more))

    def lif(n, dt=0.001, **more):
        own = [between(200, 500, n), between(100, 400, n), between(-0.3, 0.5, n), between(0.7, 1, n)]
        return norse.LIFCell(norse.LIFParameters(*own, **more), dt=dt)

    def iaf(n, **more):
        return norse.IAFCell(norse.IAFParameters(v_th=between(0.7, 1.2, n), **more))

    def integrator(n):
        return norse.LIBoxCell(norse.LIBoxParameters(between(100, 400, n), between(-0.3, 0.5, n)))

    low = {"v_reset": torch.tensor(-0.25)}
    for cell in (box, lif, iaf):
        yield cell.__name__, dense(cell, 4), {}
        yield f"{cell.__name__} reset below 0", dense(lambda n, c=cell: c(n, **low), 4), {"v_reset": -0.25}
    yield "defaults", dense(lambda n: norse.LIFCell(), 6), {}
    yield "subtraction", dense(lambda n: box(n, reset_method=norse.reset_subtract), 4), {"reset": "subtract"}
    yield "integrator", dense(box, 4, integrator), {}
    yield "another dt", dense(lambda n: lif(n, dt=0.0005), 4), {"dt": 0.0005}

    def convolutions():
        return [lifted(nn.Conv2d(2, 3, 3), 5), norse.LIFCell(), lifted(nn.Conv2d(3, 2, 2), 5), norse.IAFCell()]

    yield "convolution", convolutions, {}, (2, 5, 5)


def spikingjelly_cases():
    cells = {
        "IF": neuron.IFNode,
        "LIF": lambda **more: neuron.LIFNode(tau=3.0, v_threshold=0.4, **more),
        "LIF whole input": lambda **more: neuron.LIFNode(tau=3.0, decay_input=False, **more),
        "PLIF": lambda **more: neuron.ParametricLIFNode(init_tau=2.5, v_threshold=0.5, **more),
        "CUBALIF": neuron.CUBALIFNode,
    }
    for name, cell in cells.items():
        yield name, dense(lambda n, c=cell: c()), {}
        yield f"{name} reset below 0", dense(lambda n, c=cell: c(v_reset=-0.25), 3), {}

    def convolutional(convolution, *between):
        return lambda: [
            lifted(convolution(), 3),
            cells["LIF"](),
            *between,
            lifted(layer.Linear(12, 4), 3),
            cells["IF"](),
        ]

    yield "Conv1d", convolutional(lambda: layer.Conv1d(2, 3, 3, stride=2), layer.Flatten()), {}, (2, 9)
    yield "Conv2d", convolutional(lambda: layer.Conv2d(2, 3, 3), layer.AvgPool2d(2), layer.Flatten()), {}, (2, 6, 6)


def sinabs_cases():
    cells = {
        "IAF": lambda n, **more: sl.IAF(spike_threshold=between(0.7, 1.2, n), **more),
        "LIF": lambda n, **more: sl.LIF(between(0.7, 4, n), spike_threshold=between(0.3, 0.6, n), **more),
    }
    variants = {
        "": ({}, {}),
        "floor": ({"min_v_mem": -0.1}, {"floor": -0.1}),
        "single spikes": ({"spike_fn": act.SingleSpike}, {"firing": ">="}),
        "zero reset": ({"reset_fn": act.MembraneReset()}, {"reset": "zero"}),
        "synapse": ({"tau_syn": 2.0}, {"tau_syn": 2.0}),
    }
    for name, cell in cells.items():
        for variant, (own, options) in variants.items():
            yield f"{name} {variant}".strip(), dense(lambda n, c=cell, o=own: c(n, **o), 3), options
    yield "whole input", dense(lambda n: sl.LIF(5.0, norm_input=False)), {"norm_input": False}
    yield "integrator", dense(cells["LIF"], 3, lambda n: sl.ExpLeak(3.0)), {}
    floored = dense(cells["IAF"], 3, lambda n: sl.ExpLeak(3.0, min_v_mem=0.2, norm_input=True))
    yield "floored integrator", floored, {"3.floor": 0.2, "3.norm_input": True}

    def converted():
        first, second = lifted(nn.Conv2d(2, 3, 3), 2), lifted(nn.Linear(12, 4), 1)
        plain = nn.Sequential(first, nn.ReLU(), sl.SumPool2d(2), nn.Flatten(), second, nn.ReLU())
        return list(sinabs.from_model(plain, num_timesteps=STEPS).spiking_model)

    yield "from_model", converted, {"floor": -1}, (2, 6, 6)


CASES = {
    f"{framework} {name}": Case(framework, *rest)
    for framework, cases in {
        "snntorch": snntorch_cases,
        "norse": norse_cases,
        "spikingjelly": spikingjelly_cases,
        "sinabs": sinabs_cases,
    }.items()
    for name, *rest in cases()
}


def is_squeezed(module):
    """Whether a Sinabs network takes samples and steps along one axis."""
    return any(isinstance(each, sl.SqueezeMixin) for each in module)


@torch.no_grad()
def run(framework, module, x):
    """The module's outputs at each step from a cleared state, shape (samples, steps, outputs)."""
    if framework == "sinabs":
        sinabs.reset_states(module)
        return (module(x.flatten(0, 1)).unflatten(0, x.shape[:2]) if is_squeezed(module) else module(x)).numpy()
    functional.reset_net(module) if framework == "spikingjelly" else None
    for each in module if framework == "snntorch" else ():
        getattr(each, "reset_mem", int)()
    outputs, state = [], None
    for step in x.unbind(1):
        output, state = module(step, state) if framework == "norse" else (module(step), None)
        outputs.append(output.flatten(1))
    return torch.stack(outputs, 1).numpy()


def export(case, module, x):
    if case.framework == "snntorch":
        return export_to_nir(module, x[:1, 0], ignore_dims=[0])
    if case.framework == "spikingjelly":
        return nir_exchange.export_to_nir(module, x[:1, 0])
    if case.framework == "norse":
        graph = norse.to_nir(module, x[:3, 0], dt=case.options.get("dt", 0.001))
    else:
        graph = sinabs.to_nir(module, x[0] if is_squeezed(module) else x[:1])
    # These two leave out the shapes that a file must have.
    for node in graph.nodes.values():
        if isinstance(node, nir.Conv2d):
            node.input_shape = case.shape[1:]
        elif isinstance(node, nir.Flatten):
            node.input_type = {"input": np.array([1])}
    return graph
