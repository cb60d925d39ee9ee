"""Gradient descent under damage, for every method that uses gradients."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch.optim.adam import adam


class Adam:
    """torch's fused Adam with its state in the open, for checkpoints. Its optimiser class imports for seconds."""

    def __init__(self, parameters: Mapping[str, torch.Tensor], *, amsgrad: bool = False) -> None:
        self.parameters, self.amsgrad = list(parameters.values()), amsgrad
        self._moments = [[torch.zeros_like(p) for p in self.parameters] for _ in range(2 + amsgrad)]
        self._steps = [torch.zeros((), device=p.device) for p in self.parameters]
        self.state = dict(parameters)
        for number, tensors in enumerate([*self._moments, self._steps]):
            self.state |= {f"{name}/{number}": tensor for name, tensor in zip(parameters, tensors, strict=True)}

    def descend(self, loss: torch.Tensor, rate: float, weight_decay: float = 0.0) -> None:
        """One step down the gradient of `loss`."""
        found = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        gradients = [gradient.contiguous() for gradient in found]
        first, second, *largest = self._moments
        with torch.no_grad():
            adam(
                self.parameters, gradients, first, second, largest[0] if largest else [], self._steps,
                fused=True, decoupled_weight_decay=True, amsgrad=self.amsgrad, beta1=0.9, beta2=0.999,
                lr=rate, weight_decay=weight_decay, eps=1e-8, maximize=False,
            )  # fmt: skip


def batches(rows: int, size: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """One epoch: every row once, shuffled, in batches of nearly equal size."""
    return iter(np.array_split(rng.permutation(rows), -(-rows // size)))
