"""The spiking neurons of other libraries, known by their base classes so that none is imported."""

from functools import cache

from torch import nn

# The base class, and the method that clears its state. Norse hands its state back instead of keeping it.
_CELLS = {
    ("snntorch", "SpikingNeuron"): "reset_mem",
    ("norse", "SNNCell"): "",
    ("norse", "SNNRecurrentCell"): "",
    ("norse", "SNN"): "",
    ("norse", "SNNRecurrent"): "",
}
# The attributes of an snnTorch neuron that are sites of these kinds.
CONSTANTS = {"threshold": "threshold", "beta": "leak"}
NOT_SYNAPSES = frozenset({*CONSTANTS, "alpha", "graded_spikes_factor"})


@cache
def _resetter(kind: type) -> str | None:
    bases = ((base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__)
    return next((_CELLS[base] for base in bases if base in _CELLS), None)


def is_cell(module: nn.Module) -> bool:
    return _resetter(type(module)) is not None  # type: ignore[arg-type]


def clear_state(modules: list[nn.Module]) -> None:
    """Forget the potentials that the last batch of training left behind."""
    for module in modules:
        if (name := _resetter(type(module))) and hasattr(module, name):  # type: ignore[arg-type]
            getattr(module, name)()
