"""Optimisers whose `state` is a dict of tensors that change in place, which is what a checkpoint holds."""

from collections.abc import Mapping

import torch
from torch.optim.adam import adam


class Adam:
    """torch's fused Adam, called as a function because `torch.optim.Adam` takes seconds to import what it needs."""

    def __init__(self, parameters: Mapping[str, torch.Tensor]) -> None:
        self.parameters = list(parameters.values())
        self._moments = [[torch.zeros_like(p) for p in self.parameters] for _ in range(2)]
        self._steps = [torch.zeros((), device=p.device) for p in self.parameters]
        self.state = dict(parameters)
        for number, tensors in enumerate([*self._moments, self._steps]):
            self.state |= {f"{name}/{number}": tensor for name, tensor in zip(parameters, tensors, strict=True)}

    def step(self, loss: torch.Tensor, rate: float) -> None:
        """One step down the gradient of `loss`."""
        found = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        gradients = [gradient.contiguous() for gradient in found]
        first, second = self._moments
        with torch.no_grad():
            adam(
                self.parameters, gradients, first, second, [], self._steps,
                fused=True, amsgrad=False, beta1=0.9, beta2=0.999,
                lr=rate, weight_decay=0.0, eps=1e-8, maximize=False,
            )  # fmt: skip


class Momentum:
    """Stochastic gradient descent with momentum, with the interface of `Adam`."""

    def __init__(self, parameters: Mapping[str, torch.Tensor]) -> None:
        self.parameters = list(parameters.values())
        self._speeds = [torch.zeros_like(each) for each in self.parameters]
        self.state = {**parameters, **{f"{name}/0": s for name, s in zip(parameters, self._speeds, strict=True)}}

    def step(self, loss: torch.Tensor, rate: float) -> None:
        gradients = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        for parameter, speed, gradient in zip(self.parameters, self._speeds, gradients, strict=True):
            parameter.detach().sub_(speed.mul_(0.9).add_(gradient), alpha=rate)
