"""snnTorch's neurons, which keep their own state."""

from typing import Any, ClassVar

import torch

from unscathed.engines.torch.libraries.adapter import Adapter
from unscathed.faults.sites import Kind


class SnnTorch(Adapter):
    classes = ("snntorch.*.SpikingNeuron",)
    is_cell = True
    constants: ClassVar = {"threshold": Kind.THRESHOLD, "beta": Kind.LEAK}

    def clear_state(self, layer: Any) -> None:
        if hasattr(layer, "reset_mem"):
            layer.reset_mem()

    def feed_back(self, layer: Any, outputs: torch.Tensor) -> None:
        if "spk" in layer._buffers:
            layer.spk = outputs

    def is_site(self, layer: Any, attribute: str) -> bool:
        return attribute not in (*self.constants, "alpha", "graded_spikes_factor")
