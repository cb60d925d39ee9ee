from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn

import unscathed as us
from unscathed.engines.torch.dense import DenseNetwork
from unscathed.faults.damage import Damage, Edit


@pytest.mark.parametrize("dense", [False, True])
def test_outputs_and_gradients_are_those_of_the_module_with_a_dead_neuron(dense):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(4, 6), nn.Sigmoid(), nn.Linear(6, 3))
    X, rows, twin = torch.randn(9, 4), np.array([7, 2, 4]), deepcopy(module)
    arrays = [each.detach().numpy() for each in module.parameters()]
    network = DenseNetwork(arrays[::2], arrays[1::2]) if dense else us.from_torch(module).network
    groups, forward = network.differentiable(network.prepare(X))
    values = {group.name: torch.tensor(2 * group.flat, requires_grad=True) for group in groups}
    outputs = forward(rows, values, Damage((Edit("fc1" if dense else "0", np.array([1]), "remove"),)))
    outputs.square().sum().backward()

    for parameter in twin.parameters():
        parameter.data *= 2
    expected = twin[2](twin[:2](X[rows]) * (torch.arange(6) != 1))
    expected.square().sum().backward()
    torch.testing.assert_close(outputs, expected)
    for value, parameter in zip(values.values(), twin.parameters(), strict=True):
        torch.testing.assert_close(value.grad, parameter.grad.flatten())
    assert all(parameter.grad is None for parameter in module.parameters())
