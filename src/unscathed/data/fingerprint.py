"""The hash of a data source, worked out a batch at a time.

Model files and result folders hold such hashes. So for one array of inputs it must stay `digest(X, y)`, with a
table's numbers as float64 and labels as their names.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from unscathed.data.arrays import cut, parts
from unscathed.data.labels import label_names


class _ArrayHash:
    """The hash of an array with `length` rows, which come in pieces and may change their shape on the way."""

    def __init__(self, length: int, hasher: Any = None):
        self.hasher, self.left = hasher or hashlib.sha256(), length
        self.form: Any = None

    def add(self, piece: np.ndarray) -> None:
        if (piece.dtype, piece.shape[1:]) != self.form:
            self.form = piece.dtype, piece.shape[1:]
            self.hasher.update(f"{piece.dtype.str}{(self.left, *piece.shape[1:])}".encode())
        self.hasher.update(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)
        self.left -= len(piece)


def fingerprint(length: int, inputs: Iterable[Any], targets: Iterable[np.ndarray]) -> str:
    """The hash of `length` samples. Their `inputs` and then their `targets`, if any, are read batch by batch."""
    hashes: dict[Any, _ArrayHash] = defaultdict(lambda: _ArrayHash(length))
    texts: dict[Any, list[Any]] = defaultdict(list)
    for piece in (piece for batch in inputs for piece in cut(batch)):
        for name, part in piece.items() if isinstance(piece, dict) else enumerate(parts(piece)):
            if isinstance(part, pd.DataFrame):
                numbers = part.select_dtypes(["number", "bool"])
                for column in (column for column in part if column not in numbers):
                    texts[name, column] += part[column].astype(object).fillna("").tolist()
                part = numbers.to_numpy(np.float64, na_value=np.nan)
            hashes[name].add(np.asarray(part, np.float64 if len(part.shape) == 2 else None))
    if list(hashes) == [0]:
        hasher = hashes[0].hasher
    else:
        hasher = hashlib.sha256(_json({str(name): each.hasher.hexdigest() for name, each in hashes.items()}))
    for values in texts.values():
        hasher.update(_json(values))
    maps, names = _ArrayHash(length, hasher), []
    for piece in targets:
        if piece.ndim > 1:
            maps.add(piece)
        else:
            names += label_names(piece).tolist()
    if maps.form is None:
        hasher.update(_json(names or None))
    return str(hasher.hexdigest()[:16])


def _json(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True, default=str).encode()
