import numpy as np
import pytest
import torch
from torch import nn

from tests.engines.torch.zoo import ready, specimen
from unscathed.engines.torch.under_damage import under_damage
from unscathed.faults.sampling import as_indices
from unscathed.support.errors import InputError


def test_gradients_are_those_of_the_masked_module_and_masters_stay_clean():
    (module, X), (twin, _) = specimen("relu"), specimen("relu")
    x, masters = torch.tensor(X).float(), list(module.parameters())
    with under_damage(module, "synapse-dead", 0.4, 0) as damage:
        loss = module(x).square().sum()
    loss.backward()
    assert all(
        a is b and torch.equal(a, c) for a, b, c in zip(module.parameters(), masters, twin.parameters(), strict=True)
    )

    tensors = dict(twin.named_parameters())
    for edit in damage.edits:
        mask = torch.ones(tensors[edit.group].numel())
        mask[as_indices(edit.index)] = 0
        tensors[edit.group] = tensors[edit.group] * mask.view_as(tensors[edit.group])
    torch.func.functional_call(twin, tensors, x).square().sum().backward()
    for ours, theirs in zip(masters, twin.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


@pytest.mark.parametrize("name", ["convolutional", "recurrent", "transformer", "pruned", "bfloat16"])
def test_the_block_computes_what_a_sweep_does(name):
    module, X = specimen(name)
    x = torch.tensor(X) if X.dtype.kind == "i" else torch.tensor(X).to(next(module.parameters()).dtype)
    faults = ["weight-random", "neuron-dead"] if name != "recurrent" else ["weight-random"]
    with under_damage(module.eval(), faults, 0.3, 1, inputs=x) as damage:
        found = module(x)
    found = found["logits"] if isinstance(found, dict) else found
    found.sum().backward()
    network, inputs = ready(module, X)
    np.testing.assert_allclose(found.detach().float(), network.respond(inputs, damage), rtol=1e-3, atol=1e-3)
    assert all(each.grad is not None for each in module.parameters())
    assert not any(each._forward_hooks for each in module.modules())


def test_training_mode_goes_on_and_an_exception_restores_the_weights():
    module, X = specimen("convolutional")
    weight, mean = module.conv1.weight, module.norm.running_mean.clone()
    with pytest.raises(KeyboardInterrupt), under_damage(module, "bit-flip,bits=0-20", 0.1):
        module(torch.tensor(X).float())
        raise KeyboardInterrupt
    assert module.conv1.weight is weight and module.training
    assert not torch.equal(module.norm.running_mean, mean)


def test_a_brevitas_layer_learns_through_its_damaged_codes():
    quant = pytest.importorskip("brevitas.nn")
    layer = quant.QuantLinear(4, 5, bias=False, weight_bit_width=4)
    with under_damage(layer, "synapse-dead", 0.5, 0) as damage:
        weights = layer(torch.eye(4)).T
    weights.sum().backward()
    dead = torch.tensor(damage.edits[0].index).view(5, 4)
    assert torch.equal(weights, layer.quant_weight().value * ~dead) and torch.equal(layer.weight.grad == 0, dead)


def test_neuron_faults_ask_for_inputs():
    with pytest.raises(InputError, match="inputs="), under_damage(nn.Linear(2, 2), "neuron-dead", 0.1):
        pass
