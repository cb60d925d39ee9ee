"""The effect of one fault at a time: how it is judged, and the plain way to find it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from unscathed.faults.damage import Damage, Edit


class Effects(NamedTuple):
    """How many answers each fault has `changed`, and what the sum of the samples' scores has `gained` by it.

    Both have shape (sites, variants). For a classifier, `gained` is right answers, and negative for those lost.
    """

    changed: np.ndarray
    gained: np.ndarray

    @classmethod
    def none(cls, variants: Sequence[Edit], gain_type: type = np.int32) -> "Effects":
        shape = (len(variants[0].index), len(variants))
        return cls(np.zeros(shape, np.int32), np.zeros(shape, gain_type))


@dataclass(frozen=True, eq=False)
class Scorer:
    """Turns the outputs of one batch under a fault into its effects, whatever the task.

    Attributes
    ----------
    compare
        `compare(outputs, rows)` takes outputs of the samples `rows`, a row each, and gives for each whether its
        answer has changed, and the score that it has gained.
    gain_type
        The type of `Effects.gained`.
    owner
        The class of each output where the answer is simply the class of the highest one (the first on a tie), and
        otherwise None. Shortcuts that never form whole outputs need it.
    clean, truth
        With an `owner`: each sample's undamaged class, and its true one.
    """

    compare: Callable[[np.ndarray, Any], tuple[np.ndarray, np.ndarray]]
    gain_type: type
    owner: np.ndarray | None
    clean: np.ndarray
    truth: np.ndarray

    def count(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Changed and gained for each damage of `outputs[damage, sample, ...]`."""
        damages, samples = outputs.shape[:2]
        changed, gained = self.compare(outputs.reshape(-1, *outputs.shape[2:]), np.tile(np.arange(samples), damages))
        return changed.reshape(damages, -1).sum(axis=1), gained.reshape(damages, -1).sum(axis=1)


def single_damages(variants: Sequence[Edit], sites: np.ndarray, kinds: np.ndarray) -> list[Damage]:
    """A damage for each pair of a place in the variants' index and the number of a variant."""
    pairs = zip(sites.tolist(), kinds.tolist(), strict=True)
    return [Damage((variants[kind].narrowed(slice(site, site + 1)),)) for site, kind in pairs]


def one_by_one(
    evaluate: Callable[[list[Damage]], Iterator[Any]],
    variants: Sequence[Edit],
    scorer: Scorer,
    needed: np.ndarray | None = None,
) -> Effects:
    """Run the network once for each fault, or for those that the mask `needed[site, variant]` marks."""
    effects = Effects.none(variants, scorer.gain_type)
    sites, kinds = np.nonzero(np.ones(effects.changed.shape, np.bool_) if needed is None else needed)
    start = 0
    for chunk in evaluate(single_damages(variants, sites, kinds)):
        at = slice(start, start := start + len(chunk.values))
        effects.changed[sites[at], kinds[at]], effects.gained[sites[at], kinds[at]] = scorer.count(chunk.values)
    return effects
