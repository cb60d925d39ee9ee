"""Sinabs's neurons, against the same faults put into Sinabs by hand."""

import numpy as np
import pytest
import sinabs
import sinabs.layers as sl
import torch
from sinabs.activation import MembraneReset, MembraneSubtract, MultiSpike, SingleSpike
from torch import nn

import unscathed as us
from tests.engines.torch.spiking.faults import SAMPLES, STEPS, WIDTH, X, check, ends

TAU, TAU_SYN, THETA = 3.0, 2.0, torch.tensor(0.3)
# The class, its options, and the gain of the layer before it.
KINDS = {
    "IAF": (sl.IAF, {}, 1),
    "IAF with a floor": (sl.IAF, {"min_v_mem": -0.05}, 1),
    "LIF": (sl.LIF, {"tau_mem": TAU}, 2),
    "LIF, whole input": (sl.LIF, {"tau_mem": TAU, "norm_input": False}, 1),
    "LIF, current": (sl.LIF, {"tau_mem": TAU, "tau_syn": TAU_SYN, "norm_input": False}, 0.5),
    "LIF, alphas": (sl.LIF, {"tau_mem": TAU, "train_alphas": True}, 2),
    "ALIF": (sl.ALIF, {"tau_mem": TAU, "tau_adapt": 4.0}, 2),
}


def stepped(fault, first, last, cell, options, recurrent=torch.zeros_like):
    """`cell` has neither a synaptic current nor recurrent weights: both are applied here."""
    total, current, sent = 0, 0, None
    for step in range(STEPS):
        tau = TAU * fault.factors("tau", step)
        if hasattr(cell, "b0"):
            cell.b0 = THETA * fault.factors("threshold", step)
        elif cell.does_spike:
            cell.spike_threshold.data = THETA * fault.factors("threshold", step)
        if "train_alphas" in options:
            cell.alpha_mem.data = torch.exp(-1 / tau)
        elif "tau_mem" in options:
            cell.tau_mem.data = tau
        inputs = first(X[:, step]) + (0 if sent is None else recurrent(sent))
        current = np.exp(-1 / TAU_SYN) * (current + inputs) if "tau_syn" in options else inputs
        gain = 1 if options.get("norm_input", True) else torch.expm1(-1 / tau) / np.expm1(-1 / TAU)
        sent = fault.sent(cell((current * gain)[:, None])[:, 0], step)
        total = total + last(sent)
    return total


@pytest.mark.parametrize(
    ("spike_fn", "reset_fn"),
    [(MultiSpike, MembraneSubtract()), (SingleSpike, MembraneSubtract()), (MultiSpike, MembraneReset())],
    ids=["several", "single", "to zero"],
)
@pytest.mark.parametrize("kind", KINDS)
def test_plain_recurrent_and_squeezed_layers(kind, spike_fn, reset_fn):
    layer_class, options, gain = KINDS[kind]
    (first, last), without = ends(gain), ["tau"] * (layer_class is sl.IAF)
    recurrent = nn.Linear(WIDTH, WIDTH)

    def make(suffix="", **more):
        settings = {"spike_threshold": THETA.clone(), "spike_fn": spike_fn, "reset_fn": reset_fn, **options, **more}
        return getattr(sl, layer_class.__name__ + suffix, None)(**settings)

    def reference(fault, **more):
        return stepped(fault, first, last, make(tau_syn=None), options, **more)

    module = nn.Sequential(first, make(), last)
    # An earlier call leaves its potentials behind.
    module(X[:4])
    check(module, reference, "1", without)
    if spike_fn is MultiSpike and isinstance(reset_fn, MembraneSubtract):
        module = nn.Sequential(first, make("Recurrent", rec_connect=recurrent), last)
        check(module, lambda fault: reference(fault, recurrent=recurrent), "1", without)
        if layer_class is not sl.ALIF:
            check(nn.Sequential(first, make("Squeeze", num_timesteps=STEPS), last), reference, "1", without)


def test_a_leaky_integrator():
    (first, last), options = ends(), {"tau_mem": TAU, "norm_input": False}
    module = nn.Sequential(first, sl.ExpLeak(**options), last)
    check(
        module,
        lambda fault: stepped(fault, first, last, sl.ExpLeak(**options), options),
        "1",
        ["threshold", "random", "drop"],
    )


def test_a_module_that_folds_the_steps_itself_takes_batches_of_any_size():
    first, last = ends()
    cell = sl.IAFSqueeze(batch_size=32, spike_threshold=THETA.clone())
    module = nn.Sequential(sl.FlattenTime(), first, cell, last, sl.UnflattenTime(32))
    check(module, lambda fault: stepped(fault, first, last, sl.IAF(), {}), "2", ["tau"])


@pytest.mark.parametrize("told", [{"batch_size": 2}, {"num_timesteps": 4}])
def test_a_converted_network(told):
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 2, 3, bias=False), nn.ReLU(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(8, 3, bias=False)
    ann, frames = nn.Sequential(*layers), 6 * torch.rand(SAMPLES, 4, 1, 6, 6)
    network = sinabs.from_model(ann, (1, 6, 6), **told)
    twin = sinabs.from_model(ann, batch_size=SAMPLES).spiking_model
    model, alive = us.from_torch(network), torch.arange(32).view(2, 4, 4) % 3 > 0
    with torch.no_grad():
        spikes = twin[:2](frames.flatten(0, 1))
        expected = twin[2:](spikes * alive).unflatten(0, (SAMPLES, 4)).sum(1)
    assert spikes.max() > 1
    damage = us.Damage((us.Edit("spiking_model.1", np.flatnonzero(~alive), "remove"),))
    np.testing.assert_allclose(model.outputs(frames, damage=damage), expected, atol=1e-5)
    with pytest.raises(us.InputError, match="steps="):
        us.from_torch(network).predict(frames[:, 0])
    np.testing.assert_allclose(
        us.from_torch(network, steps=4).outputs(frames[:, 0]), model.outputs(frames[:, :1].expand_as(frames)), atol=1e-5
    )


def test_each_of_several_spikes_in_a_step_is_lost_by_itself():
    model = us.from_torch(sl.IAF())
    counts = model.outputs(
        torch.full((400, 1, 10), 8.0), damage=us.Damage((us.Edit("output", np.arange(10), "drop", 0.25),))
    )
    assert counts.mean() == pytest.approx(6, abs=0.1) and counts.var() == pytest.approx(8 * 0.25 * 0.75, abs=0.15)
