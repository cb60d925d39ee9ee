"""The activation of a binary neuron."""

import torch
from torch import nn


class BinaryStep(nn.Module):
    """1 where the input reaches the neuron's threshold, and else 0. Gradients take a sigmoid's way."""

    threshold: torch.Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("threshold", torch.full((width,), 0.5))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        spikes = (inputs >= self.threshold).to(inputs.dtype)
        if not inputs.requires_grad:
            return spikes
        soft = torch.sigmoid(4 * (inputs - self.threshold))
        return spikes + (soft - soft.detach())
