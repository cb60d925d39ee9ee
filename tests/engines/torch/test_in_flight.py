"""Activation flips in modules, against forward hooks that flip the same bits."""

import numpy as np
import pytest
import torch
from torch import nn

import unscathed as us
from unscathed.engines.torch.scan import in_flight
from unscathed.faults.base import as_fault


class Residual(nn.Module):
    """Random kernels, strides, dilations and groups, with a skip and a gate that needs all pixels."""

    def __init__(self, rng):
        super().__init__()

        def pair(*choices):
            return tuple(rng.choice(choices, 2).tolist())

        self.first = nn.Conv2d(2, 4, pair(1, 2, 3), pair(1, 2), pair(0, 1, 2), pair(1, 2))
        self.pool = nn.MaxPool2d(pair(2, 3), pair(1, 2), pair(0, 1), ceil_mode=bool(rng.integers(2)))
        self.second = nn.Conv2d(4, 4, pair(1, 3, 4), padding="same", groups=int(rng.choice([1, 2, 4])))
        self.third = nn.Conv2d(4, 4, pair(1, 3), padding="same", dilation=pair(1, 2))
        self.fourth = nn.Conv2d(4, 6, pair(1, 2, 3), pair(1, 2, 3), pair(0, 1))
        self.norm, self.last = nn.BatchNorm2d(4), nn.Linear(6, 5)
        self.acts = nn.ModuleList([nn.ReLU(inplace=True), nn.LeakyReLU(), nn.ReLU(), nn.SiLU()])
        self.gated = bool(rng.integers(2))
        self.norm.running_mean.normal_(0, 0.3)

    def forward(self, x):
        x = self.pool(self.acts[0](self.norm(self.first(x))))
        y = self.third(self.acts[1](self.second(x)))
        y += x
        y = self.acts[2](y)
        if self.gated:
            y = y * y.mean((2, 3), keepdim=True).sigmoid()
        return self.last(self.acts[3](self.fourth(y)).mean((2, 3)))

    @property
    def ends(self):
        return dict(zip(["first", "second", "third", "fourth", "last"], [*self.acts, self.last], strict=True))


def by_hooks(module, ends, X, flips, ranges=None):
    def hook(name):
        def flip(_, __, outputs):
            words = outputs.contiguous().view(len(outputs), -1).numpy().view(f"u{outputs.element_size()}").copy()
            for sample, group, site, bit in flips:
                if group == name:
                    words[sample, site] ^= 1 << bit
            flipped = torch.from_numpy(words).view(outputs.dtype).view(outputs.shape)
            return flipped.nan_to_num(0.0).clamp(*ranges[name]) if ranges else flipped

        return flip

    handles = [end.register_forward_hook(hook(name)) for name, end in ends.items()]
    with torch.no_grad():
        outputs = module(X).float().numpy()
    for handle in handles:
        handle.remove()
    return outputs


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", range(12))
def test_flips_give_what_hooks_give(seed):
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    module, X = Residual(rng).eval(), torch.randn(24, 2, *rng.integers(22, 32, 2))
    network = (model := us.from_torch(module)).network
    if seed % 3 == 0:
        network = network.clipped([network.prepare(X[:3] / 2)])
    inputs = network.prepare(X)
    sites = network.sites_on(inputs)
    # Each layer gets flips that are large enough to see, and the whole network some of any size.
    damages = [
        *(as_fault("activation-flip,bits=24-26+31").draw_exactly(sites.select(n), 1, rng)[0] for n in module.ends),
        *as_fault("activation-flip,bits=0-29").draw_exactly(sites, 1, rng, 2),
        *as_fault("activation-flip,bits=20-24").draw(sites, 2e-4, rng, 2),
    ]
    runner = network.runner(inputs)
    with runner.lent():
        assert in_flight.takes(runner, damages)
    (found,) = network.evaluate(inputs, damages)
    clean = network.respond(inputs)
    for damage, quick in zip(damages, found.values, strict=True):
        expected = by_hooks(module, module.ends, X, model.flips(X, damage).to_numpy(), network.ranges)
        room = 3e-7 + 1e-4 * np.abs(expected - clean).max(axis=1, keepdims=True)
        assert (np.abs(quick - expected) <= room).all()
        assert (np.abs(network.respond(inputs, damage) - expected) <= room).all()
    assert np.mean(found.values[:5] != clean) > 0.2


def small():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3)).eval()
    return module, {"0": module[1], "2": module[2]}, torch.randn(50, 4)


def test_a_sweep_counts_what_hooks_change_and_replays_in_any_batches():
    module, ends, X = small()
    model, labels = us.from_torch(module), module(X).argmax(1).numpy()
    results = us.sweep(model, X, labels, fault="activation-flip", counts=[1], trials=8)
    for row in results.trials.itertuples():
        outputs = by_hooks(module, ends, X, model.flips(X, us.replay(results, row.task, model, X, labels)).to_numpy())
        assert row.changed == np.sum((outputs.argmax(1) != labels) | ~np.isfinite(outputs).all(1))
    assert (results.trials["sites"] == 9 * 32).all() and results.trials["changed"].sum() > 0
    loader = torch.utils.data.DataLoader(list(zip(X, labels, strict=True)), batch_size=7)
    again = us.sweep(model, loader, fault="activation-flip", counts=[1], trials=8)
    assert again.trials["changed"].tolist() == results.trials["changed"].tolist()


def test_a_scan_flips_each_bit_in_each_sample():
    module, ends, X = small()
    labels = module(X).argmax(1).numpy()
    found = us.scan(us.from_torch(module), X, labels, fault="activation-flip")
    for name, changed in found.changed.items():
        for site, bit in np.ndindex(changed.shape):
            outputs = by_hooks(module, ends, X, [(sample, name, site, bit) for sample in range(len(X))])
            assert changed[site, bit] == np.sum((outputs.argmax(1) != labels) | ~np.isfinite(outputs).all(1))
    assert found.changed["0"].sum() > 0 and set(found.changed) == {"0", "2"}


class Repeating(nn.Module):
    """One layer on 3 tokens, twice. The tokens lie in an axis of their own, or are flattened into the rows."""

    def __init__(self, layout):
        super().__init__()
        self.layer, self.act, self.last, self.layout = nn.Linear(4, 4), nn.Tanh(), nn.Linear(12, 3), layout

    def forward(self, x):
        y = x.transpose(0, 1) if "step" in self.layout else x
        shape = y.shape
        y = y.flatten(0, 1) if "flat" in self.layout else y
        y = self.act(self.layer(self.act(self.layer(y)))).view(shape)
        return self.last((y.transpose(0, 1) if "step" in self.layout else y).flatten(1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", ["tokens", "step", "flat", "flat step"])
def test_a_flip_hits_one_token_in_one_call(layout, dtype):
    torch.manual_seed(0)
    module, X, width = Repeating(layout).to(dtype), torch.randn(40, 3, 4).to(dtype), torch.finfo(dtype).bits
    model, fault = us.from_torch(module), {"fault": f"activation-flip,bits={width - 1}", "counts": [1]}
    results = us.sweep(model, X.float(), **fault, only="layer", trials=1)
    assert results.trials["sites"][0] == 2 * 3 * 4
    damage = us.replay(results, results.trials["task"][0], model, X.float())
    signs = torch.ones(40, 24, dtype=dtype)
    signs[*model.flips(X.float(), damage)[["sample", "site"]].to_numpy().T] = -1
    first, second = signs.view(40, 2, 3, 4).unbind(1)
    expected = module.last((module.layer(module.layer(X).tanh() * first).tanh() * second).flatten(1)).detach().float()
    np.testing.assert_allclose(model.outputs(X.float(), damage=damage), expected, atol=1e-5 if width > 16 else 0.02)


def test_a_module_that_quantises_its_signals_is_refused():
    from brevitas.nn import QuantLinear, QuantReLU
    from torch.ao.quantization import FakeQuantize

    X = torch.randn(20, 4)
    (fake := FakeQuantize())(X)
    fake.disable_observer()
    for layer in (QuantReLU(), nn.Sequential(nn.ReLU(), fake)):
        with pytest.raises(us.InputError, match="Export a module that quantises its signals"):
            us.sweep(us.from_torch(nn.Sequential(nn.Linear(4, 6), layer, nn.Linear(6, 3))), X, fault="activation-flip")
    weights_alone = us.from_torch(nn.Sequential(QuantLinear(4, 6), nn.ReLU(), nn.Linear(6, 3)))
    assert us.sweep(weights_alone, X, fault="activation-flip", counts=[1], trials=1).trials["sites"][0] == 9 * 32
