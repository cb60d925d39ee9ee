"""One layer and direction of Brevitas's QuantLSTM or QuantRNN."""

from collections.abc import Callable
from typing import Any

from unscathed.engines.torch.libraries.adapter import Adapter
from unscathed.engines.torch.libraries.probe import Probe, replacing, signal, with_signal


class BrevitasRecurrent(Adapter):
    """A neuron is a unit of the quantised hidden state, which the layer's cell returns first at each step."""

    classes = ("brevitas.*.QuantRecurrentLayerMixin",)
    opens = True

    def run(self, layer: Any, forward: Callable[..., Any], probe: Probe, /, *args: Any, **kwargs: Any) -> Any:
        cell = layer.fast_cell if layer.fast_mode else layer.cell
        inputs: Any = signal(args)
        count, update = inputs.shape[int(cell.batch_first)], cell.forward_iter
        first = probe.advance(count)
        steps = iter(range(first, first + count)[:: -1 if cell.reverse_input else 1])

        def step(*given: Any) -> Any:
            result = update(*given)
            hidden: Any = signal(result)
            return with_signal(result, probe.emit(hidden, next(steps)))

        with replacing(cell, "forward_iter", step):
            return forward(*args, **kwargs)
