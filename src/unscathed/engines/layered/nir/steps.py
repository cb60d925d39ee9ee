"""What each kind of NIR node does in one step, on signals of shape (samples, elements)."""

from collections.abc import Callable, Mapping
from functools import cache
from math import prod

import numpy as np
import torch
from torch.nn import functional

from unscathed.engines.layered.nir.inputs import StepInput
from unscathed.engines.layered.nir.nodes import NO_LEAK, OURS, NirNode, NirRules, Shape

Signal = torch.Tensor | StepInput
# What a node carries from step to step; empty before the first.
Memory = dict[str, torch.Tensor]
NodeStep = Callable[[Signal, Memory, int], Signal]
# A neuron's step, from its input to its output.
Update = Callable[[torch.Tensor, Memory], torch.Tensor]


def dense(signal: Signal) -> torch.Tensor:
    return signal.dense() if isinstance(signal, StepInput) else signal


class StepBuilder:
    """Makes a node's step from its `arrays`: one value an element but for weights, and delays in steps."""

    def __init__(
        self, node: NirNode, shape: Shape, arrays: Mapping[str, np.ndarray], rules: NirRules, device: str
    ) -> None:
        self.node, self.shape, self.arrays, self.rules, self.device = node, shape, arrays, rules, device

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        with np.errstate(over="ignore"):
            return torch.from_numpy(np.array(array, np.float32, order="C")).to(self.device)

    def _flat(self, array: np.ndarray) -> torch.Tensor:
        return self._tensor(array).view(-1)

    def build(self, longest_delay: int) -> NodeStep:
        kind = self.node.kind
        if kind in ("Linear", "Affine"):
            return self._matrix()
        if kind.startswith("Conv"):
            return self._convolution()
        if kind.endswith("Pool2d"):
            return self._pool()
        if kind == "Delay":
            return self._delay(longest_delay + 1)
        if kind == "Scale":
            scale = self._flat(self.arrays["scale"])
            return lambda signal, memory, time: dense(signal) * scale
        if kind == "Threshold":
            fire = self._firing(self._flat(self.arrays["threshold"]))
            return lambda signal, memory, time: fire(dense(signal))
        return self._neuron() if self.node.is_neuron else lambda signal, memory, time: signal

    def _matrix(self) -> NodeStep:
        weight = self._tensor(self.arrays["weight"])
        bias = self._flat(self.arrays["bias"]) if "bias" in self.arrays else None
        whole = weight.ndim == 2 and weight.shape[1] == prod(self.shape)

        @cache
        def by_source() -> torch.Tensor | None:
            # Leaving out the zeros would also leave out 0 × infinity, and so change the answer.
            return weight.T.contiguous() if whole and np.isfinite(self.arrays["weight"]).all() else None

        def step(signal: Signal, memory: Memory, time: int) -> torch.Tensor:
            if isinstance(signal, StepInput) and signal.is_sparse and (rows := by_source()) is not None:
                inputs, starts, amounts = signal.bags
                sums = functional.embedding_bag(inputs, rows, starts, mode="sum", per_sample_weights=amounts)
                return sums if bias is None else sums.add_(bias)
            x = dense(signal)
            if weight.ndim == 2:
                return functional.linear(x.reshape(-1, weight.shape[1]), weight, bias).view(len(x), -1)
            sums = (weight @ x.reshape(len(x), *weight.shape[:-2], -1, 1)).flatten(1)
            return sums if bias is None else sums + bias

        return step

    def _convolution(self) -> NodeStep:
        node, axes = self.node, int(self.node.kind[-2])
        weight, bias = self._tensor(self.arrays["weight"]), self._flat(self.arrays["bias"])
        padding = node.options["padding"]
        padding = padding if isinstance(padding, str) else node.along("padding", axes)
        options = (
            node.along("stride", axes),
            padding,
            node.along("dilation", axes),
            node.options["groups"][0],
        )
        convolve: Callable[..., torch.Tensor] = functional.conv1d if axes == 1 else functional.conv2d

        def step(signal: Signal, memory: Memory, time: int) -> torch.Tensor:
            x = dense(signal)
            return convolve(x.reshape(len(x), -1, *self.shape[-axes:]), weight, bias, *options).flatten(1)

        return step

    def _pool(self) -> NodeStep:
        size, stride, (rows, columns) = (self.node.along(key, 2) for key in ("kernel_size", "stride", "padding"))
        divisor = 1 if self.node.kind == "SumPool2d" else None

        def step(signal: Signal, memory: Memory, time: int) -> torch.Tensor:
            x = dense(signal)
            x = x.reshape(len(x), -1, *self.shape[-2:])
            x = functional.pad(x, (columns, columns, rows, rows)) if rows or columns else x
            return functional.avg_pool2d(x, size, stride, divisor_override=divisor).flatten(1)

        return step

    def _delay(self, slots: int) -> NodeStep:
        delays = torch.from_numpy(self.arrays["delay"].ravel().astype(np.int64).clip(0, slots - 1))
        width = len(delays)
        behind = (torch.arange(width) - delays * width).to(self.device)

        def step(signal: Signal, memory: Memory, time: int) -> torch.Tensor:
            x = dense(signal)
            if not memory:
                memory["ring"] = x.new_zeros(slots * width, len(x))
            now = time % slots * width
            memory["ring"][now : now + width] = x.T
            return memory["ring"].index_select(0, (behind + now) % (slots * width)).T

        return step

    def _firing(self, threshold: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
        if self.rules.firing == "multiple" and self.node.kind != "Threshold":
            return lambda voltage: (voltage / threshold).floor_().clamp_(min=0)
        compare = torch.ge if self.rules.firing == ">=" else torch.gt
        return lambda voltage: compare(voltage, threshold, out=torch.empty_like(voltage))

    def _optional(self, key: str) -> torch.Tensor | None:
        return self._flat(self.arrays[key]) if key in self.arrays else None

    def _beginning(self) -> Callable[[torch.Tensor], Memory]:
        """Makes a neuron's memory before its first step."""
        start, keys = self._optional("v_start"), ("voltage", "current")[: 1 + ("tau_syn" in self.arrays)]

        def begin(x: torch.Tensor) -> Memory:
            memory = {key: x.new_zeros(x.shape) for key in keys}
            if start is not None:
                memory["voltage"] += start
            return memory

        return begin

    def _integration(self) -> Update:
        """One step: the current, then the voltage from the new current. Both change in place."""
        arrays, tau = self.arrays, self.node.membrane_tau
        leak = self.rules.share(arrays[tau]) if tau else None
        if leak is not None and "leaks" in arrays:
            leak = np.where(arrays["leaks"], leak, 1 / NO_LEAK)
        gain = self._flat(arrays["r"] * (self.rules.step if leak is None else leak))
        decay = None if leak is None else self._flat(1 - leak)
        rest = self._flat(leak * arrays["v_leak"]) if leak is not None and arrays["v_leak"].any() else None
        synapse = None
        if "tau_syn" in arrays:
            share = self.rules.share(arrays["tau_syn"])
            synapse = self._flat(1 - share), self._flat(share * arrays["w_in"])

        def integrate(x: torch.Tensor, memory: Memory) -> torch.Tensor:
            if synapse:
                x = memory["current"].mul_(synapse[0]).addcmul_(x, synapse[1])
            voltage = memory["voltage"] if decay is None else memory["voltage"].mul_(decay)
            voltage.addcmul_(x, gain)
            return voltage if rest is None else voltage.add_(rest)

        return integrate

    def _neuron(self) -> NodeStep:
        begin, integrate, lowest = self._beginning(), self._integration(), self._optional("v_floor")
        update = self._spiking(integrate) if self.node.spiking else lambda x, memory: integrate(x, memory).clone()

        def step(signal: Signal, memory: Memory, time: int) -> torch.Tensor:
            x = dense(signal)
            if not memory:
                memory.update(begin(x))
            outputs = update(x, memory)
            if lowest is not None:
                memory["voltage"].clamp_(min=lowest)
            return outputs

        return step

    def _spiking(self, integrate: Update) -> Update:
        """Integration, firing and the reset, in the order that the reset has them."""
        reset, threshold = self.rules.reset, self._flat(self.arrays["v_threshold"])
        fire, late = self._firing(threshold), reset.endswith(("-step", "-snntorch"))
        subtracts, at_once = reset.startswith("subtract"), reset != "none" and not reset.endswith("-step")
        clears_before, clears_after = reset.startswith("zero-next"), reset.startswith("zero-whole")
        after = self._flat(self.arrays["v_reset"]) if reset == "value" and self.arrays["v_reset"].any() else None
        # The frameworks reset by a product, so there a voltage that has overflowed turns into NaN for good.
        largest = torch.finfo(torch.float32).max if self.rules.framework in (None, OURS) else None

        def clear(voltage: torch.Tensor, spikes: torch.Tensor) -> torch.Tensor:
            # v − z·v is quicker than a masked fill.
            fired = spikes.clamp(max=1) if self.rules.firing == "multiple" else spikes
            if largest:
                voltage.clamp_(-largest, largest)
            voltage.addcmul_(fired, voltage, value=-1)
            return fired

        def update(x: torch.Tensor, memory: Memory) -> torch.Tensor:
            # A late reset tests the last step's voltage again, as snnTorch does.
            owed = fire(memory["voltage"]) if late else x
            if clears_before:
                clear(memory["voltage"], owed)
            voltage = integrate(x, memory)
            if clears_after:
                clear(voltage, owed)
            elif late and subtracts:
                voltage.addcmul_(owed, threshold, value=-1)
            spikes = fire(voltage)
            if at_once:
                due = spikes - owed if late else spikes
                if subtracts:
                    voltage.addcmul_(due, threshold, value=-1)
                elif after is None:
                    clear(voltage, due)
                else:
                    voltage.addcmul_(clear(voltage, due), after)
            return spikes

        return update
