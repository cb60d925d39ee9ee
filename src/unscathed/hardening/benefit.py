"""Whether hardening helps: the hardened model and the plain one, under the very same damages."""

from collections.abc import Sequence

import numpy as np

from unscathed.faults.base import Fault
from unscathed.faults.damage import Damage
from unscathed.networks.bench import Bench
from unscathed.support.identity import stream
from unscathed.support.progress import advance

_FEWEST_TRIALS, _MOST_TRIALS, _WORK = 20, 400, 3e11
# In standard errors. A loss needs less proof than a gain, since going without is the safe choice.
_SURE_GAIN, _SURE_LOSS = 3.0, 2.0


def helps(
    plain: Bench, hardened: Bench, fault: Fault, only: str | Sequence[str] | None, rates: Sequence[float]
) -> bool:
    """Whether the hardened model gets more answers right, at the lowest of the `rates` at which the two differ."""
    sites, known = hardened.sites(fault, only), plain.sites(fault)
    trials = int(np.clip(_WORK / (plain.model.network.work * len(plain)), _FEWEST_TRIALS, _MOST_TRIALS))
    for number, rate in enumerate(rates):
        advance("Checking the protection", number, len(rates))
        rng, gains = stream(0, "benefit", rate), []
        # A few damages at a time, since each can be as large as the network.
        for _ in range(trials // 10):
            damages = fault.draw(sites, rate, rng, 10)
            # The plain model has no copies or check bits, and meets the faults of the sites that it has.
            shared = [Damage(tuple(edit for edit in each.edits if edit.group in known)) for each in damages]
            gains += (hardened.score(damages).correct - plain.score(shared).correct).tolist()
        gain, error = np.mean(gains), np.std(gains, ddof=1) / np.sqrt(len(gains))
        if not -_SURE_LOSS * error <= gain <= _SURE_GAIN * error:
            advance("Checking the protection", len(rates), len(rates))
            return bool(gain > 0)
    advance("Checking the protection", len(rates), len(rates))
    return False
