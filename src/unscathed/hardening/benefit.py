"""Whether hardening helps: the hardened model and the plain one, under the very same damages."""

from collections.abc import Sequence

import numpy as np

from unscathed.faults.base import Fault
from unscathed.faults.damage import Damage
from unscathed.models.evaluator import Evaluator
from unscathed.support.identity import stream
from unscathed.support.progress import advance

_FEWEST_TRIALS, _MOST_TRIALS, _WORK = 20, 1000, 1e11
# In standard errors. A loss needs less proof than a gain, since going without is the safe choice.
_SURE_GAIN, _SURE_LOSS, _BEYOND_DOUBT = 3.0, 1.0, 5.0
# A few faults can raise a model's score by luck. Losing this share of the score's range is no loss.
_NO_LOSS = 0.002


def helps(
    plain: Evaluator, hardened: Evaluator, fault: Fault, only: str | Sequence[str] | None, rates: Sequence[float]
) -> bool:
    """Whether the hardened model scores better, at the lowest of the `rates` at which the two differ."""
    try:
        for number, rate in enumerate(rates):
            advance("Checking the protection", number, len(rates))
            gain, error = _gain(plain, hardened, fault, only, rate)
            if not -max(_SURE_LOSS * error, _NO_LOSS) <= gain <= _SURE_GAIN * error:
                return gain > 0
        return False
    finally:
        advance("Checking the protection", len(rates), len(rates))


def _gain(
    plain: Evaluator, hardened: Evaluator, fault: Fault, only: str | Sequence[str] | None, rate: float
) -> tuple[float, float]:
    """The mean gain at one rate as a share of the score's range, and its standard error."""
    sites, known, rng = hardened.sites(fault, only), plain.sites(fault), stream(0, "benefit", rate)
    trials = np.clip(_WORK / (plain.model.network.work * len(plain)), _FEWEST_TRIALS, _MOST_TRIALS)
    gains: list[float] = []
    while True:
        # A few damages at a time, since each can be as large as the network.
        damages = fault.draw(sites, rate, rng, _FEWEST_TRIALS if trials > 100 else 4)
        # The plain model has no copies or check bits, and meets the faults of the sites that it has.
        shared = [Damage(tuple(edit for edit in each.edits if edit.group in known)) for each in damages]
        scores = np.array([hardened.score(damages).score, plain.score(shared).score])
        after, before = plain.scale.share_of_range(plain.scale.sign("protect") * (scores - plain.clean_score))
        gains += (after - before).tolist()
        gain, error = float(np.mean(gains)), float(np.std(gains, ddof=1) / np.sqrt(len(gains)))
        settled = abs(gain) > _BEYOND_DOUBT * error or abs(gain) + _SURE_GAIN * error < _NO_LOSS
        if len(gains) >= trials or (len(gains) >= _FEWEST_TRIALS and settled):
            return gain, error
