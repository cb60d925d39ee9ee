"""What the engine asks of a layer that another library has made."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from unscathed.engines.torch.weights.handles import WeightHandle
from unscathed.faults.sites import Kind


class Adapter:
    """A subclass serves one library, which it never imports. This class itself serves all other layers."""

    # Glob patterns for the full name of a layer's class, or of one of its bases.
    classes: ClassVar[tuple[str, ...]] = ()
    # Whether such a layer is a set of neurons with a state, and which of its attributes are sites of which kind.
    is_cell: ClassVar[bool] = False
    constants: ClassVar[Mapping[str, Kind]] = {}

    def spikes(self, layer: Any) -> bool:
        return self.is_cell

    def clear_state(self, layer: Any) -> None:
        """Forget what the last batch of training left behind."""

    def feed_back(self, layer: Any, outputs: torch.Tensor) -> None:
        """Tell a layer that reads its own last outputs what damage has made of them."""

    def is_site(self, layer: Any, attribute: str) -> bool:
        """Whether a parameter or a buffer can be a weight, a bias or a statistic."""
        return True

    def packed(self, layer: Any) -> dict[str, torch.Tensor]:
        """Copies of the weights that are neither parameters nor buffers. They stand for all that is inside it."""
        return {}

    def handle(self, name: str, layer: Any, attribute: str, tensor: torch.Tensor) -> WeightHandle | None:
        """The handle of the group `name`, where replacing the tensor is not the way to damage it."""
        return None
