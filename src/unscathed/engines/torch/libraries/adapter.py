"""What the engine asks of a layer that another library has made."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch

from unscathed.engines.torch.libraries.probe import Probe
from unscathed.engines.torch.weights.handles import WeightHandle


class Adapter:
    """A subclass serves one library, which it never imports. This class itself serves all other layers."""

    # Glob patterns for the full name of a layer's class, or of one of its bases.
    classes: ClassVar[tuple[str, ...]] = ()
    # Whether such a layer is a set of neurons with membranes.
    is_cell: ClassVar[bool] = False
    # Whether its neurons are reached through `run`, and not by following its output.
    opens: ClassVar[bool] = False
    # Whether it takes and gives (samples * steps, ...).
    folds_steps: ClassVar[bool] = False

    def run(self, layer: Any, forward: Callable[..., Any], probe: Probe, /, *args: Any, **kwargs: Any) -> Any:
        """What the layer's own `forward` returns, with the outputs of all its neurons passed through `probe`."""
        raise NotImplementedError

    def clear_state(self, layer: Any) -> None:
        """Forget what the last call left behind."""

    def expect_batch(self, layer: Any, samples: int, looped: bool) -> None:
        """Set a borrowed layer to the size of the next call. With `looped`, that call is one time step."""

    def is_site(self, layer: Any, attribute: str) -> bool:
        """Whether a parameter or a buffer can be a weight, a bias or a statistic."""
        return True

    def packed(self, layer: Any) -> dict[str, torch.Tensor]:
        """Copies of the weights that are neither parameters nor buffers. They stand for all that is inside it."""
        return {}

    def handle(self, name: str, layer: Any, attribute: str, tensor: torch.Tensor) -> WeightHandle:
        """The handle of the group `name`, for one of the `packed` tensors."""
        raise NotImplementedError
