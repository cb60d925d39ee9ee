"""The speech study's tables, and the paper's claims held against its results."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from unscathed.analysis.intervals import TAIL, Estimate, t_interval
from unscathed.studies.speech.networks import Entry
from unscathed.studies.speech.settings import CONVENTIONAL, UNIT_DROPOUT, WEIGHT_DROPOUT, SpeechStudy
from unscathed.training.aware import Aware

_RESAMPLES = 2000
# The paper gives no figure for "barely matters" or "modest". These, in points of error, are our reading.
NEGLIGIBLE, MODEST = 1.0, 3.0


def curve_name(width: int, method: str) -> str:
    return f"{width} {method}"


class Claim(NamedTuple):
    """A difference of frame errors in points. The claim holds if its interval lies within `bounds`."""

    claim: str
    measured: str
    points: Estimate
    bounds: tuple[float, float] = (0.0, np.inf)
    over: str = "trials"

    @property
    def verdict(self) -> str:
        low, high = self.bounds
        if low < self.points.low and self.points.high < high:
            return "holds"
        return "fails" if self.points.high < low or self.points.low > high else "unclear"


@dataclass(frozen=True)
class Findings:
    """`errors` gives a network's wrong and scored frames by recording; `trials` are those of all sweeps."""

    study: SpeechStudy
    errors: Callable[[Entry], np.ndarray]
    trials: pd.DataFrame
    baseline: float

    def error(self, entry: Entry, less: Entry | None = None) -> Estimate:
        """Frame error in percent, or a difference of two, with a bootstrap interval over test recordings."""
        wrong, frames = self.errors(entry)
        wrong = wrong - (self.errors(less)[0] if less else 0)
        picks = np.random.default_rng(0).integers(len(frames), size=(_RESAMPLES, len(frames)))
        ends = np.quantile(100 * wrong[picks].sum(axis=1) / frames[picks].sum(axis=1), [TAIL, 1 - TAIL])
        return Estimate(100 * wrong.sum() / frames.sum(), *ends)

    def table_1(self) -> pd.DataFrame:
        """Frame error of the widest conventional network by signal bits and weight levels."""
        study = self.study
        real = float(self.error(Entry("float", study.widest)))
        rows = [{"approach": "float", "signal bits": "–", **{f"M = {m}": real for m in study.levels}}]
        for stage in ("direct", "retrained"):
            for bits in study.signal_bits:
                cells = {m: self.error(Entry(stage, study.widest, CONVENTIONAL, m, bits)) for m in study.levels}
                rows.append({"approach": stage, "signal bits": bits, **{f"M = {m}": float(cells[m]) for m in cells}})
        return pd.DataFrame(rows)

    def table_2(self) -> pd.DataFrame:
        """Frame error by width and method, in float and with ternary weights and 3-bit signals."""
        rows = []
        for width, method in self.study.networks:
            real, fixed = Entry("float", width, method), Entry("retrained", width, method)
            loss = self.error(fixed, less=real)
            errors = {"float": float(self.error(real)), "fixed point": float(self.error(fixed))}
            rows.append(
                {
                    "width": width,
                    "method": method,
                    **errors,
                    "loss": float(loss),
                    "low": loss.low,
                    "high": loss.high,
                }
            )
        return pd.DataFrame(rows)

    def curve(self, fault: str, width: int, method: str = CONVENTIONAL) -> pd.DataFrame:
        """Frame error in percent, with a row a trial and a column a rate."""
        rows = self.trials[(self.trials["fault"] == fault) & (self.trials["method"] == curve_name(width, method))]
        return 100 * (1 - rows.pivot(index="trial", columns="rate", values="score"))

    def claims(self) -> pd.DataFrame:
        """The claims whose rates were swept."""
        rows = [
            (c.claim, c.measured, float(c.points), c.points.low, c.points.high, c.over, c.verdict)
            for c in self._claims()
            if not np.isnan(c.points)
        ]
        return pd.DataFrame(rows, columns=["claim", "measured", "points", "low", "high", "over", "verdict"])

    def _claims(self) -> Iterator[Claim]:
        study, wide = self.study, self.study.widest

        def at(fault: str, rate: float, method: str = CONVENTIONAL, width: int = wide) -> np.ndarray:
            curve = self.curve(fault, width, method)
            return curve[rate].to_numpy() if rate in curve else np.full(len(curve), np.nan)

        def rise(fault: str, rate: float, method: str = CONVENTIONAL, width: int = wide) -> np.ndarray:
            return at(fault, rate, method, width) - at(fault, 0, method, width)

        gain = self.error(Entry("direct", wide), less=Entry("retrained", wide))
        yield Claim("Retraining recovers direct quantisation", "direct − retrained", gain, over="recordings")
        for rate in (0.1, 0.3):
            gap = t_interval(at("weight-random", rate) - at("synapse-dead", rate))
            yield Claim("Dead weights hurt less than random ones", f"random − dead at {rate:.0%}", gap)
        for rate in (0.1, 0.3) if (narrow := min(study.widths)) < wide else ():
            gap = t_interval(rise("weight-random", rate) - rise("weight-random", rate, width=narrow))
            words = f"rise of {wide} − rise of {narrow} at {rate:.0%}"
            yield Claim("Larger networks suffer more from random weights", words, gap)
        for rate in (0.02, 0.05):
            gap = t_interval(at("neuron-random", rate) - at("neuron-dead", rate))
            words = f"random − dead at {rate:.0%}"
            yield Claim("The kind of unit fault barely matters below 5%", words, gap, (-NEGLIGIBLE, NEGLIGIBLE))
        for fault in self.trials["fault"].unique():
            # The paper says this of networks "with appropriate training methods".
            gap = t_interval(rise(fault, 0.1, UNIT_DROPOUT))
            words = f"rise of unit-dropout at 10% {fault}"
            yield Claim("Loss is modest below 10%", words, gap, (-np.inf, MODEST))
        for fault in ("neuron-dead", "neuron-random"):
            for other in (CONVENTIONAL, WEIGHT_DROPOUT):
                gap = t_interval(at(fault, 0.3, other) - at(fault, 0.3, UNIT_DROPOUT))
                words = f"{other} − unit-dropout at 30% {fault}"
                yield Claim("Unit dropout helps most against unit faults", words, gap)
        for fault in ("synapse-dead", "weight-random"):
            for other in (CONVENTIONAL, UNIT_DROPOUT):
                gap = t_interval(at(fault, 0.5, other) - at(fault, 0.5, WEIGHT_DROPOUT))
                words = f"{other} − weight-dropout at 50% {fault}"
                yield Claim("Weight dropout wins above 40% weight faults", words, gap)

    def hardening(self) -> pd.DataFrame:
        """Each method under the fault that the aware network trained against; empty if that was not swept."""
        if not self.study.aware:
            return pd.DataFrame()
        aware, rows = Aware.parse(self.study.aware), []
        for method in self.study.methods:
            curve = self.curve(str(aware.fault), self.study.widest, method)
            if aware.rate in curve:
                rise = t_interval((curve[aware.rate] - curve[0]).to_numpy())
                errors = {"undamaged": curve[0].mean(), "damaged": curve[aware.rate].mean()}
                rows.append({"method": method, **errors, "rise": float(rise), "low": rise.low, "high": rise.high})
        return pd.DataFrame(rows)
