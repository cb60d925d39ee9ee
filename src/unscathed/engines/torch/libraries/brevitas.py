"""Brevitas's quantisers, whose own tensors are no weights."""

from typing import Any

from unscathed.engines.torch.libraries.adapter import Adapter


class Brevitas(Adapter):
    classes = ("brevitas.*",)

    def is_site(self, layer: Any, attribute: str) -> bool:
        """A quantiser's own tensors, such as its scale, are not sites."""
        return not type(layer).__module__.startswith(("brevitas.core", "brevitas.proxy"))
