"""The effect of one fault at a time: how it is judged, and the plain way to find it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from unscathed.faults.damage import Damage, Edit


class Effects(NamedTuple):
    """Predictions `changed`, and right answers `gained` (negative for lost), each int32 (sites, variants)."""

    changed: np.ndarray
    gained: np.ndarray

    @classmethod
    def none(cls, variants: Sequence[Edit]) -> "Effects":
        shape = (len(variants[0].index), len(variants))
        return cls(np.zeros(shape, np.int32), np.zeros(shape, np.int32))


@dataclass(frozen=True, eq=False)
class Scorer:
    """How a model turns outputs into classes, with the undamaged and the true class of each sample.

    `owner` is the class of each output where the class is simply that of the highest output (the first
    on a tie), and None for any other decoder. Shortcuts that never form whole outputs need it.
    """

    decode: Callable[[np.ndarray], np.ndarray]
    clean: np.ndarray
    truth: np.ndarray
    owner: np.ndarray | None

    def count(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Changed and gained for each damage of `outputs[damage, sample, output]`."""
        codes = self.decode(outputs)
        gained = (codes == self.truth).sum(axis=1) - np.count_nonzero(self.clean == self.truth)
        return (codes != self.clean).sum(axis=1), gained


def one_by_one(
    evaluate: Callable[[list[Damage]], Iterator[Any]],
    variants: Sequence[Edit],
    scorer: Scorer,
    needed: np.ndarray | None = None,
) -> Effects:
    """Run the network once for each fault, or for those that the mask `needed[site, variant]` marks."""
    effects = Effects.none(variants)
    sites, kinds = np.nonzero(np.ones(effects.changed.shape, np.bool_) if needed is None else needed)
    damages = [
        Damage((variants[kind].narrowed(slice(site, site + 1)),))
        for site, kind in zip(sites.tolist(), kinds.tolist(), strict=True)
    ]
    start = 0
    for chunk in evaluate(damages):
        at = slice(start, start := start + len(chunk.values))
        effects.changed[sites[at], kinds[at]], effects.gained[sites[at], kinds[at]] = scorer.count(chunk.values)
    return effects
