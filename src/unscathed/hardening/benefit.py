"""Whether hardening helps: the hardened model and the plain one, under the very same damages."""

from typing import Any

import numpy as np

from unscathed.campaigns.trials import InjectionPlan, patterns
from unscathed.faults.damage import Damage
from unscathed.models.evaluator import Evaluator
from unscathed.support.identity import stream
from unscathed.support.progress import advance

_FEWEST_TRIALS, _MOST_TRIALS, _WORK = 20, 1000, 1e11
# In standard errors. A loss needs less proof than a gain, since going without is the safe choice.
_SURE_GAIN, _SURE_LOSS, _BEYOND_DOUBT = 3.0, 1.0, 5.0
# A few faults can raise a model's score by luck. Losing this share of the score's range is no loss.
_NO_LOSS = 0.002


def helps(plain: Evaluator, hardened: Evaluator, injection: InjectionPlan) -> bool:
    """Whether the hardened model scores better, at the lowest of the plan's rates or counts at which the two differ."""
    levels = [level for level in injection.levels if level > 0]
    try:
        for number, level in enumerate(levels):
            advance("Checking the protection", number, len(levels))
            gain, error = _gain(plain, hardened, injection, level)
            if not -max(_SURE_LOSS * error, _NO_LOSS) <= gain <= _SURE_GAIN * error:
                return gain > 0
        return False
    finally:
        advance("Checking the protection", len(levels), len(levels))


def _gain(plain: Evaluator, hardened: Evaluator, injection: InjectionPlan, level: float) -> tuple[float, float]:
    """The mean gain at one rate or count as a share of the score's range, and its standard error."""
    fault, only = injection.fault, patterns(injection.selections[0])
    sites, known, rng = hardened.sites(fault, only), plain.logical_sites(fault, only), stream(0, "benefit", level)
    draw: Any = fault.draw if injection.axis == "rate" else fault.draw_exactly
    trials = np.clip(_WORK / (plain.model.network.work * len(plain)), _FEWEST_TRIALS, _MOST_TRIALS)
    gains: list[float] = []
    while True:
        # A few damages at a time, since each can be as large as the network.
        damages = draw(sites, level, rng, _FEWEST_TRIALS if trials > 100 or fault.transient else 4)
        # The plain model has no copies or check bits, and meets the faults of the sites that it has.
        shared = [Damage(tuple(edit for edit in each.edits if edit.group in known)) for each in damages]
        scores = np.array([hardened.score(damages).score, plain.score(shared).score])
        after, before = plain.scale.share_of_range(plain.scale.sign("protect") * (scores - plain.clean_score))
        gains += (after - before).tolist()
        gain, error = float(np.mean(gains)), float(np.std(gains, ddof=1) / np.sqrt(len(gains)))
        settled = abs(gain) > _BEYOND_DOUBT * error or abs(gain) + _SURE_GAIN * error < _NO_LOSS
        if len(gains) >= trials or (len(gains) >= _FEWEST_TRIALS and settled):
            return gain, error
