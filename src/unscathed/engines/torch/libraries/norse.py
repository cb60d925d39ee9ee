"""Norse's neurons, which hand their state back instead of keeping it."""

from typing import Any

from unscathed.engines.torch.libraries.adapter import Adapter


class Norse(Adapter):
    classes = ("norse.*.SNN", "norse.*.SNNCell", "norse.*.SNNRecurrent", "norse.*.SNNRecurrentCell")
    is_cell = True

    def spikes(self, layer: Any) -> bool:
        """All of Norse's cells spike, except its leaky integrators."""
        return type(layer).__name__ not in ("LI", "LICell", "LIBoxCell")

    def is_site(self, layer: Any, attribute: str) -> bool:
        return attribute not in ("threshold", "alpha", "beta")
