"""Measure, explain and improve how neural networks survive hardware faults."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Names load on first use: importing torch takes seconds, and most commands never need it.
_HOMES = {
    "Agreement": "models.tasks.classification",
    "Batch": "data.source",
    "Classification": "models.tasks.classification",
    "Compact": "training.compact.trainer",
    "Damage": "faults.damage",
    "EONS": "training.eons.trainer",
    "Edit": "faults.edit",
    "Fault": "faults.base",
    "FixedPoint": "training.fixed_point.trainer",
    "Group": "faults.sites",
    "Hardware": "hardware.hardware",
    "InputError": "support.errors",
    "Kind": "faults.sites",
    "Learned": "training.trainer",
    "Measure": "models.tasks.measure",
    "Model": "models.model",
    "Network": "engines.network",
    "Regression": "models.tasks.regression",
    "Reservoir": "training.reservoir.trainer",
    "Results": "campaigns.results",
    "Scan": "campaigns.scan.result",
    "Sites": "faults.sites",
    "Slayer": "training.slayer.trainer",
    "Source": "data.source",
    "Task": "models.tasks.task",
    "Trainer": "training.trainer",
    "TrainingSet": "training.trainer",
    "Whetstone": "training.whetstone.trainer",
    "compare": "campaigns.compare",
    "declare_neuron": "engines.torch.libraries.spiking.declared",
    "export": "formats.loading",
    "from_torch": "formats.modules",
    "load": "formats.loading",
    "load_data": "data.loading",
    "load_defects": "formats.defects",
    "paired": "campaigns.results",
    "protect": "hardening.protect",
    "read_results": "campaigns.merge",
    "repair": "hardening.repair",
    "replay": "campaigns.replay",
    "resilience_scorer": "training.scorer",
    "save": "formats.model_file",
    "save_defects": "formats.defects",
    "scan": "campaigns.scan.run",
    "sweep": "campaigns.sweep",
    "under_damage": "engines.torch.under_damage",
    "worst_case": "hardening.worst_case",
    "write_report": "report.page",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'unscathed' has no attribute {name!r}")
    return getattr(import_module(f"unscathed.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
