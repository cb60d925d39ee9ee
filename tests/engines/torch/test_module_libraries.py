"""Modules made with snnTorch, Norse and Brevitas, and the same faults in PyTorchFI."""

import numpy as np
import pytest
import snntorch
import torch
from torch import nn

from tests.engines.torch.zoo import draw, outputs_under, plain_outputs, ready
from unscathed.faults.damage import Damage, Edit
from unscathed.formats.modules import from_torch
from unscathed.support.errors import InputError

STEPS = 8
SPIKES = (np.random.default_rng(0).random((STEPS, STEPS, 6)) < 0.5).astype(np.float32)


class Looping(nn.Module):
    """As in snnTorch's tutorials: it loops over time itself, and returns a record with time first."""

    def __init__(self, **options):
        super().__init__()
        torch.manual_seed(2)
        self.fc1, self.lif1 = nn.Linear(6, 10), snntorch.Leaky(0.9, 0.5, **options)
        self.fc2, self.lif2 = nn.Linear(10, 3), snntorch.Leaky(0.8, 0.1, **options)
        self.fc1.weight.data += 0.05
        self.fc2.weight.data += 0.08

    def forward(self, x):
        first, second, record = self.lif1.reset_mem(), self.lif2.reset_mem(), []
        for step in range(x.shape[1]):
            spikes, first = self.lif1(self.fc1(x[:, step]), first)
            spikes, second = self.lif2(self.fc2(spikes), second)
            record.append(spikes)
        return torch.stack(record), second


class Stepping(Looping):
    """The same network, called once a step, with its state hidden in the neurons."""

    def __init__(self):
        super().__init__(init_hidden=True)

    def forward(self, x):
        return self.lif2(self.fc2(self.lif1(self.fc1(x))))


def by_hand(net, weight=lambda w, step: w, spikes=lambda s, step: s, threshold=0.5, beta=0.9):
    w1, b1, w2, b2 = (each.detach().numpy() for each in net.parameters())
    first, second, counts = np.zeros((STEPS, 10)), np.zeros((STEPS, 3)), 0
    for step in range(STEPS):
        current = (SPIKES[:, step] @ weight(w1, step).T + b1) * (1 - beta) / 0.1
        first = beta * first + current - (first > threshold) * threshold
        second = 0.8 * second + spikes(first > threshold, step) @ w2.T + b2 - (second > 0.1) * 0.1
        counts += second > 0.1
    return counts


EVEN = np.arange(10) % 2 == 0
CASES = {
    "clean": ([], {}),
    "weights": (
        [Edit("fc1.weight", np.arange(30), "remove")],
        {"weight": lambda w, _: w * (np.arange(10) >= 5)[:, None]},
    ),
    "weights in a window": (
        [Edit("fc1.weight", np.arange(60), "set", 1.0, (2, 5))],
        {"weight": lambda w, step: np.ones_like(w) if 2 <= step < 5 else w},
    ),
    "neurons in a window": (
        [Edit("lif1", EVEN, "set", 1.0, (3, 6))],
        {"spikes": lambda s, step: s | (EVEN & (3 <= step < 6))},
    ),
    "all spikes dropped": ([Edit("lif1", EVEN, "drop", 1.0)], {"spikes": lambda s, _: s & ~EVEN}),
    "threshold": ([Edit("lif1.threshold", EVEN, "scale", 3.0)], {"threshold": np.where(EVEN, 1.5, 0.5)}),
    "leak": ([Edit("lif1.tau", EVEN, "scale", 0.2)], {"beta": np.where(EVEN, 0.5, 0.9)}),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("batch_size", [3, STEPS])
@pytest.mark.parametrize("stepwise", [False, True])
def test_snntorch_under_damage_equals_its_equations(case, batch_size, stepwise):
    net, (edits, changes) = Stepping() if stepwise else Looping(), CASES[case]
    # Training leaves potentials behind.
    net(torch.ones(batch_size, 6) if stepwise else torch.ones(batch_size, 2, 6))
    left = net.lif1.mem
    network, inputs = ready(net, SPIKES, stepwise=stepwise, batch_size=batch_size)
    damage = Damage(tuple(edits))
    damage.check(network.sites_on(inputs))
    for found in outputs_under(network, inputs, [damage] * 4):
        np.testing.assert_array_equal(found, by_hand(net, **changes))
    assert net.lif1.mem is left and left.any()
    assert case == "clean" or not np.array_equal(by_hand(net, **changes), by_hand(net))


def test_a_constant_input_is_repeated():
    net, X = Stepping(), SPIKES[:, 0]
    np.testing.assert_array_equal(
        outputs_under(*ready(net, X, steps=5), [Damage()]),
        outputs_under(*ready(net, np.stack([X] * 5, axis=1), stepwise=True), [Damage()]),
    )


def test_spikes_are_dropped_at_the_rate_and_anew_each_step():
    net = nn.Sequential(snntorch.Leaky(0.5, 0.1, init_hidden=True))
    network, inputs = ready(net, np.ones((50, 20)), steps=20)
    counts = network.respond(inputs, draw(network, inputs, "spike-drop", 0.25)[0])
    assert counts.mean() == pytest.approx(15, abs=0.3) and counts.std() == pytest.approx(1.94, abs=0.2)


def test_the_cells_of_a_spiking_convolution_are_its_neurons():
    first, last = (
        snntorch.Leaky(0.5, init_hidden=True),
        snntorch.Leaky(0.5, init_hidden=True, output=True, learn_beta=True),
    )
    net = nn.Sequential(nn.Conv2d(1, 2, 3), nn.MaxPool2d(2), first, nn.Flatten(), nn.Linear(8, 3), last)
    network, inputs = ready(net, np.ones((4, 1, 6, 6)), steps=3)
    found = {g.name: (g.kind, g.shape, g.role) for g in network.sites_on(inputs) if g.kind != "synapse"}
    assert found["2"] == ("neuron", (2, 2, 2), "hidden") and found["5.tau"] == ("leak", (3,), "output")
    assert len(found) == 6


@pytest.mark.parametrize("cells", [False, True])
def test_norse_by_step_and_by_sequence(cells):
    norse = pytest.importorskip("norse.torch")
    torch.manual_seed(0)
    spiking, readout = (norse.LIFCell(), norse.LICell()) if cells else (norse.LIF(), norse.LI())
    net = norse.SequentialState(nn.Linear(6, 10), spiking, nn.Linear(10, 3), readout)
    net[0].weight.data *= 20
    network, inputs = ready(net, SPIKES, stepwise=cells, time_first=not cells, batch_size=STEPS)
    found = network.respond(inputs, Damage((Edit("1", EVEN, "remove", window=(2, 6)),)))
    hidden, outer, total, cell, integrator = None, None, 0, norse.LIFCell(), norse.LICell()
    for step in range(STEPS):
        spikes, hidden = cell(net[0](torch.tensor(SPIKES[:, step])), hidden)
        out, outer = integrator(net[2](spikes * torch.tensor(~(EVEN & (2 <= step < 6)))), outer)
        total = total + out.detach()
    np.testing.assert_allclose(found, total, atol=1e-5)
    assert not np.allclose(found, network.respond(inputs), atol=1e-3)


@pytest.mark.parametrize("carried", [False, True])
def test_brevitas_codes_are_the_sites(carried):
    quant = pytest.importorskip("brevitas.nn")
    torch.manual_seed(0)
    first = quant.QuantLinear(6, 8, bias=False, weight_bit_width=4)
    last = quant.QuantLinear(8, 3, bias=False, weight_bit_width=2)
    net = nn.Sequential(first, quant.QuantReLU(bit_width=4, return_quant_tensor=carried), last)
    X = torch.randn(20, 6)
    net(X)
    network, inputs = ready(net, X)
    assert {group.name: group.storage.bits for group in network.sites} == {"0.weight": 4, "2.weight": 2}
    np.testing.assert_array_equal(network.respond(inputs), plain_outputs(net, X))

    found = network.respond(
        inputs, Damage((Edit("2.weight", np.arange(24), "xor", 2), Edit("0", np.arange(2), "remove")))
    )
    codes, hidden = last.quant_weight().int().numpy(), net[:2](X)
    hidden = (hidden.value if carried else hidden).detach().numpy() * (np.arange(8) >= 2)
    flipped = np.where(codes < 0, codes + 2, codes - 2) * last.quant_weight().scale.item()
    np.testing.assert_allclose(found, hidden @ flipped.T, atol=1e-5)
    assert "forward" not in vars(last.weight_quant)


def test_predictions_equal_pytorchfi_on_the_same_faults():
    core = pytest.importorskip("pytorchfi.core")
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Conv2d(4, 5, 3), nn.ReLU(), nn.Flatten(), nn.Linear(80, 4))
    X, model, rng = 5 * torch.randn(50, 1, 8, 8), from_torch(net), np.random.default_rng(0)
    injector, changed = core.fault_injection(net, 50, [1, 8, 8], [nn.Conv2d]), 0
    for layer in rng.integers(0, 2, 20):
        weight = net[2 * layer].weight
        site, value = rng.integers(weight.numel()), rng.normal(0, 3)
        place = dict(
            zip(
                ("k", "dim1", "dim2", "dim3"),
                ([int(n)] for n in np.unravel_index(site, weight.shape)),
                strict=True,
            )
        )
        theirs = injector.declare_weight_fi(layer_num=[layer], value=[value], **place)(X).argmax(1)
        ours = model.predict(X, damage=Damage((Edit(f"{2 * layer}.weight", np.array([site]), "set", value),)))
        np.testing.assert_array_equal(ours, theirs)
        changed += np.count_nonzero(ours != model.predict(X))
    assert changed > 50


def test_a_window_needs_time_steps():
    network, inputs = ready(nn.Linear(6, 3), SPIKES[0])
    with pytest.raises(InputError, match="runs in time steps"):
        draw(network, inputs, "synapse-dead,window=0:2", 0.5)
