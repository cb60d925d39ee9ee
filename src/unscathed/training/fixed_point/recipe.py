"""The settings of one training, with every default filled in."""

from dataclasses import dataclass
from math import ceil, inf
from typing import Any

import torch

# Below this width a step's time goes to overheads, and bfloat16 gains nothing.
_WORTH_BFLOAT16 = 256
# For fewer rows than the first number: the width, the depth, the batch size and Adam's rate at that width.
_SIZES = [(10_000, 128, 2, 32, 0.02), (100_000, 256, 3, 128, 0.006), (inf, 1024, 4, 512, 0.005)]


@dataclass(frozen=True)
class Recipe:
    """`FixedPoint` documents these."""

    width: int
    depth: int
    levels: int
    signal_bits: int
    unit_dropout: float
    weight_dropout: float
    pretraining_epochs: int
    pretraining_rate: float
    epochs: int
    retraining_epochs: int
    batch_size: int
    optimiser: str
    learning_rate: float
    encoding: str
    precision: str
    device: str

    @classmethod
    def suiting(cls, rows: int, settings: dict[str, Any]) -> "Recipe":
        """The settings, with what is None chosen for this many training rows."""
        given = {name: settings[name] for name in cls.__dataclass_fields__ if settings[name] is not None}
        _, width, depth, batch, rate = next(size for size in _SIZES if rows < size[0])
        steps = ceil(rows / given.get("batch_size", batch))
        # Damage makes the gradients noisy, so learning under it takes longer.
        epochs = given.get("epochs", min(200, max(6, ceil(1000 / steps))) * (2 if settings["aware"] else 1))
        defaults = {
            "width": width,
            "depth": depth,
            "batch_size": batch,
            "epochs": epochs,
            "pretraining_epochs": min(10, ceil(200 / steps)),
            # At the paper's rate a wide machine overshoots at first, and most of its units fall silent.
            "pretraining_rate": min(0.05, 0.01 * 1024 / given.get("width", width)),
            "retraining_epochs": ceil(epochs / 2),
            "learning_rate": 0.05
            if given["optimiser"] == "sgd"
            else rate * min(1, width / given.get("width", width)) ** 0.5,
        }
        return cls(**defaults | given)

    @property
    def dtype(self) -> torch.dtype:
        """The type of the products in training. The weights that learn are always float32."""
        if self.precision != "auto":
            return getattr(torch, self.precision)
        has = torch.cpu.get_capabilities()
        quick = self.device == "cpu" and (has.get("avx512_bf16") or has.get("amx_bf16"))
        return torch.bfloat16 if quick and self.width >= _WORTH_BFLOAT16 else torch.float32
