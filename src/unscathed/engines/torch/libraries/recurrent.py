"""PyTorch's recurrent layers. Their kernels run all steps at once, so under damage they are run a step at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence
from torch.overrides import TorchFunctionMode

from unscathed.engines.torch.libraries.adapter import Adapter
from unscathed.engines.torch.libraries.probe import Probe, signal, with_signal

# The part of a layer's name that marks its backward direction, as in the names of its weights.
REVERSE = "_reverse"
_CELLS: dict[Any, Any] = {
    torch.lstm: torch.lstm_cell,
    torch.gru: torch.gru_cell,
    torch.rnn_tanh: torch.rnn_tanh_cell,
    torch.rnn_relu: torch.rnn_relu_cell,
}


class Recurrent(Adapter):
    """A neuron is a unit of the hidden state h, in each layer and direction."""

    classes = ("torch.nn.modules.rnn.RNNBase",)
    opens = True

    def expect_batch(self, layer: Any, samples: int, looped: bool) -> None:
        # cuDNN keeps what a backward pass needs only in training mode. Without dropout, that computes the same.
        if torch.is_grad_enabled():
            layer.training, layer.dropout = True, 0.0

    def run(self, layer: Any, forward: Callable[..., Any], probe: Probe, /, *args: Any, **kwargs: Any) -> Any:
        packed = next((each for each in (*args, *kwargs.values()) if isinstance(each, PackedSequence)), None)
        with _Unrolling(probe, None if packed is None else packed.sorted_indices):
            return forward(*args, **kwargs)


class RecurrentCell(Adapter):
    """It returns h first, and its caller passes that back in."""

    classes = ("torch.nn.modules.rnn.RNNCellBase",)
    opens = True

    def run(self, layer: Any, forward: Callable[..., Any], probe: Probe, /, *args: Any, **kwargs: Any) -> Any:
        result = forward(*args, **kwargs)
        hidden: Any = signal(result)
        return with_signal(result, probe.emit(torch.atleast_2d(hidden), probe.advance(1)).reshape(hidden.shape))


class _Unrolling(TorchFunctionMode):
    """Stands in for the kernel, so that a derived layer's own `forward` still runs.

    A packed sequence has its samples sorted by length, and `order` gives each row's place in the batch.
    """

    def __init__(self, probe: Probe, order: torch.Tensor | None) -> None:
        super().__init__()
        self._probe, self._order = probe, order

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func not in _CELLS:
            return func(*args, **(kwargs or {}))
        if isinstance(args[3], bool):
            inputs, state, *options, batch_first = args
            outputs, *last = self._layers(
                func, inputs.transpose(0, 1) if batch_first else inputs, None, state, *options
            )
            return outputs.transpose(0, 1) if batch_first else outputs, *last
        data, sizes, state, *options = args
        inputs = pad_packed_sequence(PackedSequence(data, sizes))[0]
        running = (torch.arange(inputs.shape[1]) < sizes[:, None]).to(data.device)
        self._probe.padded |= not running.all()
        outputs, *last = self._layers(func, inputs, running, state, *options)
        return outputs[running], *last

    def _layers(
        self,
        kernel: Any,
        inputs: torch.Tensor,
        running: torch.Tensor | None,
        state: Any,
        weights: Sequence[torch.Tensor],
        biased: bool,
        layers: int,
        dropout: float,
        training: bool,
        bidirectional: bool,
    ) -> tuple[torch.Tensor, ...]:
        """The kernel's results for (steps, samples, features). `running[step, sample]` is False for padding."""
        directions, first = 1 + bidirectional, self._probe.advance(len(inputs))
        each, states, last = len(weights) // (layers * directions), state if kernel is torch.lstm else [state], []
        for layer in range(layers):
            inputs, outputs = functional.dropout(inputs, dropout, training and layer > 0), []
            for backward in range(directions):
                at = layer * directions + backward
                part = f"l{layer}{REVERSE * backward}" if layers * directions > 1 else ""
                now, steps = [tensor[at] for tensor in states], {}
                for step in range(len(inputs))[:: -1 if backward else 1]:
                    hidden, *memory = _step(kernel, inputs[step], now, weights[at * each : (at + 1) * each], biased)
                    new = [self._emit(hidden, first + step, part), *memory]
                    if running is not None:
                        new = [torch.where(running[step, :, None], *pair) for pair in zip(new, now, strict=True)]
                    now, steps[step] = new, new[0]
                outputs.append(torch.stack([steps[step] for step in range(len(inputs))]))
                last.append(now)
            inputs = torch.cat(outputs, -1)
        return inputs, *(torch.stack(tensors) for tensors in zip(*last, strict=True))

    def _emit(self, hidden: torch.Tensor, step: int, part: str) -> torch.Tensor:
        if self._order is None:
            return self._probe.emit(hidden, step, part)
        return self._probe.emit(hidden[nn.utils.rnn.invert_permutation(self._order)], step, part)[self._order]


def _step(
    kernel: Any, inputs: torch.Tensor, state: list[torch.Tensor], weights: Sequence[torch.Tensor], biased: bool
) -> Sequence[torch.Tensor]:
    """The next h and, for an LSTM, the next c."""
    if kernel is not torch.lstm:
        return [_CELLS[kernel](inputs, state[0], *weights)]
    if len(weights) % 2 == 0:
        return torch.lstm_cell(inputs, state, *weights)
    # PyTorch has no cell for an LSTM that projects h to a smaller size.
    biases = weights[2:4] if biased else (None, None)
    gates = functional.linear(inputs, weights[0], biases[0]) + functional.linear(state[0], weights[1], biases[1])
    enter, forget, candidate, leave = gates.chunk(4, -1)
    memory = forget.sigmoid() * state[1] + enter.sigmoid() * candidate.tanh()
    return functional.linear(leave.sigmoid() * memory.tanh(), weights[-1]), memory
