"""The protocol of Schuman et al. 2020."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from unscathed.campaigns.compare import Comparison, run_comparison
from unscathed.campaigns.executors.execution import Execution
from unscathed.campaigns.store.folder import page_is_current
from unscathed.campaigns.trials import InjectionPlan
from unscathed.data.dataset import Dataset
from unscathed.data.loading import load_data
from unscathed.studies.spiking import report as spiking_report
from unscathed.support.errors import InputError
from unscathed.support.progress import log

Share = Annotated[float, Field(ge=0, le=1)]


class SpikingStudy(BaseModel):
    """`methods` gives each method its settings. EONS is trained once for each of `omegas`."""

    model_config = ConfigDict(extra="forbid")

    kind: Literal["spiking"]
    data: list[str] = Field(min_length=1)
    target: str | None = None
    split_seed: int = 0
    seed: int = 0
    networks: int
    trials: int
    fault: str = "synapse-dead"
    rates: list[Share]
    omegas: list[Share] = [1]
    training_rate: Share = 0.3
    methods: dict[str, dict[str, Any]]

    @field_validator("data", mode="before")
    @classmethod
    def _as_list(cls, data: Any) -> Any:
        return [data] if isinstance(data, str) else data

    def entries(self) -> dict[str, tuple[str, dict[str, Any]]]:
        entries = {method: (method, settings) for method, settings in self.methods.items()}
        if "eons" in entries:
            for omega in sorted(set(self.omegas) - {1}, reverse=True):
                resilient = {"aware": f"{self.fault}:{self.training_rate:g}", "omega": omega}
                entries[spiking_report.resilient_name(omega)] = "eons", self.methods["eons"] | resilient
        return entries


def run(study: SpikingStudy, out: Path, execution: Execution) -> Path:
    injection = InjectionPlan.of(study.fault, study.rates, study.seed, None)
    if 0.1 not in injection.levels:
        raise InputError("the study ranks networks by their area g, which needs the rate 0.1. Add 0.1, 0.2 and 0.3.")
    data: dict[str, Dataset] = {}
    for source in study.data:
        rows = load_data(source, target=study.target)
        log.info(rows.describe())
        if data.setdefault(rows.name, rows) is not rows:
            raise InputError(f'two data sets of the study are called "{rows.name}". Rename one.')
    comparison = Comparison(
        injection=injection, out=out.resolve(), device=execution.device,
        data=data, entries=study.entries(), splits=(study.split_seed,),
    )  # fmt: skip
    results = run_comparison(comparison, study.networks, study.trials, execution, spiking_report.COMMAND)
    return out / "report.html" if page_is_current(out) else spiking_report.write(results, out)
