"""Keeping the reading of a module for as long as the user leaves the module as it is."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from unscathed.engines.torch.calling import Calling
from unscathed.engines.torch.samples import InputForm, Samples
from unscathed.engines.torch.snapshot import lock_of
from unscathed.engines.torch.weights.changes import content_of, versions_of
from unscathed.engines.torch.weights.reading.reading import Reading, RunError, read_from_run, read_without_data
from unscathed.engines.torch.weights.reading.runs import Lending, SmallRun
from unscathed.engines.torch.weights.references import joined
from unscathed.engines.torch.weights.stored import StoredTensor, layers_of, stored_tensors
from unscathed.engines.torch.working import PassedChecks, WorkingModule


def lending(module: nn.Module, calling: Calling, device: torch.device | None = None) -> Lending:
    """What borrows the module as it is, by default on the device of its first parameter."""
    device = device or next((each.device for each in module.parameters()), torch.device("cpu"))
    return WorkingModule(module, {}, calling, {}, device).lent


class WeightSurvey:
    """All networks that are made from one module by giving it other values or ranges share one survey."""

    def __init__(self, module: nn.Module, calling: Calling) -> None:
        self.module, self.calling = module, calling
        self.tensors: list[StoredTensor] = []
        self._state: tuple[list, list] | None = None
        self._reading: Reading | None = None
        # The form that the module took, for each kind of samples that it has been watched on.
        self._forms: dict[Hashable, InputForm] = {}
        self.checked: PassedChecks = {}

    def refresh(self, *, thorough: bool) -> None:
        """Forget the reading if the module has changed. A quick look misses edits through `.data` or NumPy."""
        with lock_of(self.module):
            versions = versions_of(self.module)
            if self._state and versions == self._state[0] and not thorough:
                return
            if (state := (versions, content_of(self.module))) != self._state:
                self.tensors = stored_tensors(self.module)
                self._state, self._reading, self._forms, self.checked = state, None, {}, {}

    @property
    def reading(self) -> Reading:
        with lock_of(self.module):
            if self._reading is None:
                self._reading = read_without_data(self.module, lending(self.module, self.calling), self.tensors)
            return self._reading

    @property
    def learned(self) -> dict[str, torch.Tensor]:
        """The parameters, the statistics, the codes and the packed weights, by name. Telling these takes no run."""
        found: dict[nn.Module, dict[str, torch.Tensor]] = {}
        for each in self.tensors:
            home, tensor = each.homes[0], each.tensor
            codes = each.is_registered and each.is_matrix and tensor.dtype in (torch.int8, torch.uint8)
            if (home.name in home.module._parameters or each.is_statistic or codes) and not each.reserved:
                mask = home.name.removesuffix("_orig") + "_mask"
                pruned = home.name.endswith("_orig") and mask in home.module._buffers
                found.setdefault(home.module, {})[each.name] = (
                    tensor.detach()[home.module.get_buffer(mask) != 0] if pruned else tensor
                )
        return {
            name: tensor.int_repr() if tensor.is_quantized else tensor
            for prefix, layer, packed in layers_of(self.module)
            for name, tensor in ({joined(prefix, k): v for k, v in packed.items()} or found.get(layer, {})).items()
        }

    def observe(self, samples: Samples) -> InputForm | None:
        """Read the module on a few of the samples, unless they can show nothing new. Raises `RunError` if it fails.

        Returns the form in which it takes such samples, if that has shown.
        """
        with lock_of(self.module):
            known = self._reading if self._reading and self._reading.observed else None
            device = samples.first.device
            kind = device, *((key, each.dtype, each.shape[1:]) for key, each in samples.tensors.items())
            same_device = any(each[0] == device for each in self._forms)  # type: ignore[index]
            if kind in self._forms or (known and same_device and not known.has_idle_matrices):
                return self._forms.get(kind)
            few = samples.take(np.arange(min(len(samples), self.calling.batch_size or 2)))
            reading, self._forms[kind] = self._read(few)
            self._reading = known.joined_with(self.module, reading) if known and same_device else reading
            return self._forms[kind]

    def _read(self, samples: Samples) -> tuple[Reading, InputForm]:
        lent, failures = lending(self.module, self.calling, samples.first.device), []
        for form in samples.forms(self.module):
            given = samples.in_form(form)

            def call(tensors: dict, given: Samples = given) -> torch.Tensor:
                return self.calling(self.module, replace(given, tensors=tensors), lambda _: None)

            try:
                return read_from_run(SmallRun(self.module, lent, given.tensors, call), self.tensors), form
            except RunError as error:
                failures.append(f"{type(error.__cause__).__name__}: {error.__cause__}")
        raise RunError(failures[0])
