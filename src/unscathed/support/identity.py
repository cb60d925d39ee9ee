"""Hashes of content, and random streams that follow from them."""

import hashlib
import json

import numpy as np


def digest(*parts: object) -> str:
    """Sixteen hex digits that depend on arrays and JSON-like values alone."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            hasher.update(f"{part.dtype.str}{part.shape}".encode())
            hasher.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        else:
            hasher.update(json.dumps(part, sort_keys=True, default=str).encode())
    return hasher.hexdigest()[:16]


def stream(seed: int, *identity: object) -> np.random.Generator:
    """The random stream of whatever `identity` names. Other identities get independent streams."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(int(digest(identity), 16),)))
