"""Choosing which ramps vote for which class, when each synapse may die.

A *vote* adds a ramp's spikes to a class's count. It is carried by one or more *twin* synapses, and is lost
only if all of them die. Votes fail independently, so the expected cross-entropy has a bound in closed form:

    log(1 + Σ_{c ≠ y} E[exp(β·count_c)] · E[exp(−β·count_y)]),

in which each expectation is a product over votes. The search descends this bound one synapse at a time.
"""

import numpy as np

from unscathed.training.checkpoints import Checkpointer

RAMP, CLASS, TWINS = range(3)
# So many of the steepest new votes are tried exactly.
_SHORTLIST = 64
# A vote that is lost less often than this gets another twin only if nothing else can be added.
_SAFE_ENOUGH = 1e-3


class _Search:
    """`scores[class, sample]` holds the logarithms of the expectations, signed like counts."""

    def __init__(self, counts: np.ndarray, y: np.ndarray, classes: int, levels: np.ndarray, death: float) -> None:
        self.counts, self.levels, self.death = counts, levels, death
        self.own = np.arange(classes)[:, None] == y
        self.scores = np.zeros(self.own.shape)

    def effect(self, votes: np.ndarray) -> np.ndarray:
        """What each vote adds to its class's scores, shape (votes, samples)."""
        lost = self.death ** votes[:, TWINS, None]
        against, towards = (np.log(lost + (1 - lost) * np.exp(sign * self.levels)) for sign in (1, -1))
        place = self.counts[votes[:, RAMP]].astype(np.intp) + len(self.levels) * self.own[votes[:, CLASS]]
        return np.take_along_axis(np.hstack([against, -towards]), place, axis=1)

    def add_synapse(self, votes: np.ndarray, most_per_class: int) -> None:
        """Spend a synapse on a new vote or on one more twin, whichever lowers the loss most."""
        odds = np.exp(self.scores - self.scores.max(axis=0))
        odds /= odds.sum(axis=0)
        # Whole numbers that float32 adds exactly make the result the same for any number of threads.
        residuals = np.rint((odds - self.own) * (2**24 // (odds.shape[1] * len(self.levels))))
        gradient = self.counts @ residuals.T.astype(np.float32)
        held = np.flatnonzero(votes[:, TWINS])
        gradient[:, np.bincount(votes[held, CLASS], minlength=len(odds)) >= most_per_class] = np.inf
        steepest = np.flatnonzero(gradient <= np.sort(gradient, axis=None)[:_SHORTLIST].max())
        steepest = steepest[np.isfinite(gradient.flat[steepest])][: 2 * _SHORTLIST]
        new = np.column_stack([*np.divmod(steepest, len(odds)), np.ones_like(steepest)])
        options = np.vstack([votes[held] + (0, 0, 1), new])
        change = self.effect(options)
        change[: len(held)] -= self.effect(votes[held])
        classes = options[:, CLASS]
        loss = (np.log1p(odds[classes] * np.expm1(change)) - change * self.own[classes]).sum(axis=1)
        # Where features are weak, any one new vote tilts the classes and looks worse than a twin that does nothing.
        idle = (options[:, TWINS] > 1) & (self.death ** (options[:, TWINS] - 1) < _SAFE_ENOUGH)
        best = np.lexsort((loss, idle))[0]
        self.scores[classes[best]] += change[best]
        votes[held[best] if best < len(held) else votes[:, TWINS].argmin()] = options[best]


def choose_votes(
    counts: np.ndarray,
    y: np.ndarray,
    classes: int,
    levels: np.ndarray,
    *,
    synapses: int,
    most_per_class: int,
    death: float,
    swaps: int,
    checkpointer: Checkpointer,
) -> np.ndarray:
    """Rows of ramp, class and twins, with so many `synapses` in all.

    Parameters
    ----------
    counts
        Spikes as float32, shape (ramps, samples).
    levels
        β times each number of spikes.
    death
        The odds that a synapse dies.
    swaps
        How often, once the budget is spent, a vote is taken back and its synapses are spent again.
    """
    search, votes = _Search(counts, y, classes, levels, death), np.zeros((synapses, 3), np.int64)
    state = {"votes": votes, "scores": search.scores}
    for number, rng in checkpointer.rounds(f"votes at {death:g}", synapses + swaps, state):
        spare = 1
        if number >= synapses:
            place = rng.choice(np.flatnonzero(votes[:, TWINS]))
            search.scores[votes[place, CLASS]] -= search.effect(votes[[place]])[0]
            spare, votes[place, TWINS] = votes[place, TWINS], 0
        for _ in range(spare):
            search.add_synapse(votes, most_per_class)
    return votes[votes[:, TWINS] > 0]
