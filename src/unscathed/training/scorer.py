"""Schuman's Equation 2 as a scikit-learn scorer, for searching over any method's settings."""

from functools import partial
from typing import Any

from unscathed.data.dataset import as_dataset
from unscathed.faults.base import FaultLike, as_fault
from unscathed.models.evaluator import Evaluator
from unscathed.support.errors import check_count, check_number
from unscathed.support.identity import stream
from unscathed.training.aware import DEFAULT_RATE, Aware


def resilience_scorer(
    fault: FaultLike = "synapse-dead",
    rate: float = DEFAULT_RATE,
    *,
    omega: float = 0.1,
    copies: int = 10,
    seed: int = 0,
) -> Any:
    """A `scoring` argument that gives ω·accuracy + (1 − ω)·mean accuracy of `copies` damaged copies.

    It scores a `Trainer`, or a Pipeline that ends in one.
    """
    check_number("rate", rate, 0, 1)
    check_number("omega", omega, 0, 1)
    check_count("copies", copies)
    return partial(_score, Aware(as_fault(fault), rate), omega, copies, seed)


def _score(aware: Aware, omega: float, copies: int, seed: int, estimator: Any, X: Any, y: Any) -> float:
    while hasattr(estimator, "named_steps"):
        X, estimator = estimator[:-1].transform(X) if len(estimator) > 1 else X, estimator[-1]
    evaluator = Evaluator(estimator.model_, as_dataset(X, y))
    damages = aware.draw(evaluator.sites(aware.fault), stream(seed, "scorer"), copies)
    return omega * evaluator.clean_score + (1 - omega) * float(evaluator.score(damages).score.mean())
