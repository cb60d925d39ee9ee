"""The settings of one training, with every default filled in."""

from dataclasses import dataclass
from math import ceil
from typing import Any

import torch

# Below this width a step's time goes to overheads, and bfloat16 gains nothing.
_WORTH_BFLOAT16 = 256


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
        width, depth, batch = (
            (128, 2, 32) if rows < 10_000 else (256, 3, 128) if rows < 100_000 else (1024, 4, 512)
        )
        steps = ceil(rows / given.get("batch_size", batch))
        epochs = given.get("epochs", min(200, max(6, ceil(1000 / steps))))
        defaults = {
            "width": width,
            "depth": depth,
            "batch_size": batch,
            "epochs": epochs,
            "pretraining_epochs": min(10, ceil(200 / steps)),
            "retraining_epochs": ceil(epochs / 2),
            "learning_rate": 0.05 if given["optimiser"] == "sgd" else 0.003 if rows < 100_000 else 0.002,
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
