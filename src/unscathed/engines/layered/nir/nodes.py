"""NIR's nodes as plain data, and the rules of simulation that its files leave open."""

from dataclasses import asdict, dataclass, field, fields, replace
from math import prod
from typing import Any

import numpy as np

from unscathed.support import limits
from unscathed.support.errors import InputError, check_choice, check_count, check_number

Shape = tuple[int, ...]

_FIRING = ("v_threshold", "v_reset")
_LEAKY = ("tau", "r", "v_leak")
_CUBA = ("tau_syn", "tau_mem", "r", "v_leak", "w_in")
# The arrays of each kind of node, under NIR's names.
ARRAYS: dict[str, tuple[str, ...]] = {
    "Input": (),
    "Output": (),
    "Flatten": (),
    "Linear": ("weight",),
    "Affine": ("weight", "bias"),
    "Scale": ("scale",),
    "Conv1d": ("weight", "bias"),
    "Conv2d": ("weight", "bias"),
    "SumPool2d": (),
    "AvgPool2d": (),
    "Delay": ("delay",),
    "Threshold": ("threshold",),
    "I": ("r",),
    "IF": ("r", *_FIRING),
    "LI": _LEAKY,
    "LIF": (*_LEAKY, *_FIRING),
    "CubaLI": _CUBA,
    "CubaLIF": (*_CUBA, *_FIRING),
}
_CONVOLUTION = ("stride", "padding", "dilation", "groups")
_POOL = ("kernel_size", "stride", "padding")
OPTIONS: dict[str, tuple[str, ...]] = {
    "Input": ("shape",),
    "Flatten": ("start_dim", "end_dim"),
    "Conv1d": _CONVOLUTION,
    "Conv2d": _CONVOLUTION,
    "SumPool2d": _POOL,
    "AvgPool2d": _POOL,
}
# The `framework` of a graph that this package wrote. Its rules are known to be right.
OURS = "unscathed"
FIRINGS = (">", ">=", "multiple")
RESETS = (
    *("value", "zero", "subtract", "none"),
    *("subtract-next-step", "zero-next-step", "zero-whole-step"),
    *("subtract-snntorch", "zero-next-snntorch", "zero-whole-snntorch"),
)
# In steps: a time constant so long that single precision shows no leak. It stands for none at all.
NO_LEAK = 2.0**60
# The rules that one node can have for itself.
NODE_RULES = ("firing", "reset", "floor", "decay", "start", "norm_input", "v_reset", "tau_syn")
_OPTIONAL = {"optional": True}


@dataclass(frozen=True)
class NirRules:
    """How a graph is simulated. docs/nir.md gives each choice's equation.

    Attributes
    ----------
    step
        The time step, in the unit of the graph's time constants.
    floor
        The voltage that a spiking neuron is held at or above. True stands for −θ.
    steps
        How long a sample runs; by default as long as its input lasts.
    readout
        How the output's steps become one vector: their "sum", their "max", or the "last".
    framework
        The preset that these rules started from.
    decay
        What a step leaves of a leaky value: 1 − step/τ for "euler", and exp(−step/τ) for "exact".
    start
        The first voltage: "zero", "v_reset", or "v_leak", which is v_reset for a neuron without a leak.
    norm_input
        Whether an input is multiplied by 1 − decay on its way into a leaky voltage, as NIR's equation has it.
    v_reset, tau_syn
        A reset voltage in place of the file's, and a synaptic time constant for neurons that it gives none.
    nodes
        For single nodes by name: the rules that they have in place of these.
    """

    step: float = 1.0
    firing: str = ">"
    reset: str = "value"
    floor: bool | float = False
    steps: int | None = None
    readout: str = "sum"
    framework: str | None = None
    decay: str = field(default="euler", metadata=_OPTIONAL)
    start: str = field(default="zero", metadata=_OPTIONAL)
    norm_input: bool = field(default=True, metadata=_OPTIONAL)
    v_reset: float | None = field(default=None, metadata=_OPTIONAL)
    tau_syn: float | None = field(default=None, metadata=_OPTIONAL)
    nodes: dict[str, dict[str, Any]] = field(default_factory=dict, metadata=_OPTIONAL)

    def __post_init__(self) -> None:
        check_number("step", self.step, 1e-15, 1_000_000)
        check_choice("firing", self.firing, FIRINGS)
        check_choice("reset", self.reset, RESETS)
        check_choice("readout", self.readout, ("sum", "max", "last"))
        check_choice("decay", self.decay, ("euler", "exact"))
        check_choice("start", self.start, ("zero", "v_leak", "v_reset"))
        if not isinstance(self.floor, bool):
            check_number("floor, unless it is true or false,", self.floor, -1e30, 1e30)
        if not isinstance(self.norm_input, bool):
            raise InputError(f"norm_input must be true or false, not {self.norm_input!r}.")
        if self.steps is not None:
            check_count("steps", self.steps, 1, limits.STEPS)
        if self.v_reset is not None:
            check_number("v_reset", self.v_reset, -1e30, 1e30)
        if self.tau_syn is not None:
            check_number("tau_syn", self.tau_syn, 1e-15, 1e30)
        for own in self.nodes.values():
            for name in own:
                check_choice("rule of a node", name, NODE_RULES)
            replace(self, nodes={}, **own)

    def of(self, node: "NirNode") -> "NirRules":
        """The rules of one node. A neuron that does not spike has a floor only if it is given its own."""
        own: dict[str, Any] = ({} if node.spiking else {"floor": False}) | self.nodes.get(node.name, {})
        return replace(self, nodes={}, **own)

    @property
    def in_force(self) -> dict[str, Any]:
        """The rules by name, less the optional ones that are as NIR has them."""
        rules, plain = asdict(self), asdict(NirRules())
        return {f.name: rules[f.name] for f in fields(self) if not f.metadata or rules[f.name] != plain[f.name]}

    def share(self, tau: np.ndarray) -> np.ndarray:
        """1 − decay. Damage may shorten τ below the step: the neuron then forgets within one, and no faster."""
        if self.decay == "euler":
            return self.step / np.maximum(tau, self.step)
        return -np.expm1(-self.step / np.maximum(tau, 1e-3 * self.step))


@dataclass(frozen=True, eq=False)
class NirNode:
    """One node: its `kind` as NIR names it, its `arrays`, and its whole-number `options` as tuples."""

    name: str
    kind: str
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.kind not in ARRAYS:
            raise self.error(f"is of a type that is not supported. These are: {', '.join(ARRAYS)}")
        for given, needed in ((self.arrays, ARRAYS[self.kind]), (self.options, OPTIONS.get(self.kind, ()))):
            if set(given) != set(needed):
                raise self.error(f"needs {', '.join(needed) or 'nothing'}, but has {', '.join(given) or 'none'}")
        object.__setattr__(self, "arrays", {key: self._array(key) for key in ARRAYS[self.kind]})
        object.__setattr__(self, "options", {key: self._option(key) for key in self.options})

    def _array(self, key: str) -> np.ndarray:
        with np.errstate(over="ignore"):
            kind = np.float32 if key in ("weight", "bias", "scale") else np.float64
            array = np.array(self.arrays[key], kind, order="C")
        if not array.size or not np.isfinite(array).all():
            raise self.error(f"has a {key} that is empty or not finite")
        return array

    def _option(self, key: str) -> tuple[int, ...] | str:
        value = self.options[key]
        if key == "padding" and self.kind.startswith("Conv") and isinstance(value, str):
            check_choice(f'padding of node "{self.name}"', value, ("same", "valid"))
            return value
        numbers = np.ravel(value)
        low = -32 if key.endswith("_dim") else 0 if key == "padding" else 1
        if numbers.dtype.kind not in "iuf" or not 0 < len(numbers) <= 16 or np.any(numbers % 1 != 0):
            raise self.error(f"needs whole numbers as its {key}, not {value!r}")
        if not low <= numbers.min() <= numbers.max() <= limits.LAYER_WIDTH:
            raise self.error(f"has a {key} outside {low} to {limits.LAYER_WIDTH:,}")
        return tuple(map(int, numbers))

    def error(self, problem: str) -> InputError:
        return InputError(f'node "{self.name}" ({self.kind}) {problem}.')

    @property
    def spiking(self) -> bool:
        return self.kind == "Threshold" or "v_threshold" in self.arrays

    @property
    def is_neuron(self) -> bool:
        return self.kind == "Threshold" or "r" in self.arrays

    @property
    def timed(self) -> bool:
        """Whether what it gives depends on earlier steps."""
        return self.kind == "Delay" or "r" in self.arrays

    @property
    def membrane_tau(self) -> str | None:
        """The name of the array that holds the membrane's time constant, if it leaks."""
        return next((key for key in ("tau", "tau_mem") if key in self.arrays), None)

    def along(self, key: str, axes: int) -> tuple[int, ...]:
        """An option with one number for each of the node's axes."""
        value = self.options[key]
        if len(value) not in (1, axes):
            raise self.error(f"has a {key} of {len(value)} numbers for {axes} axes")
        return value * (axes // len(value))

    def spread_arrays(self, shape: Shape) -> dict[str, np.ndarray]:
        """Its weights, and its other arrays with one value for each output. Files often hold one for a whole layer."""
        if (weight := self.arrays.get("weight")) is not None:
            shape = weight.shape[:1] if self.kind.startswith("Conv") else weight.shape[:-1]
        return {key: array if key == "weight" else self._spread(key, shape) for key, array in self.arrays.items()}

    def _spread(self, key: str, shape: Shape) -> np.ndarray:
        array = self.arrays[key]
        if array.size == prod(shape):
            return array.reshape(shape)
        try:
            return np.broadcast_to(array.ravel() if array.size == 1 else array, shape)
        except ValueError:
            raise self.error(f"has a {key} of shape {array.shape}, which does not fit {shape}") from None

    def shape_after(self, shape: Shape) -> Shape:
        """The shape of one sample's output, for an input of `shape`. Only sizes have to agree."""
        if self.kind in ("Linear", "Affine"):
            return self._after_matrix(shape)
        if self.kind.endswith(("1d", "2d")):
            return self._after_window(shape)
        if self.kind == "Flatten":
            # Some writers count the batch axis and some do not, so an axis past the end is the last.
            start, end = (self.options[key][0] for key in OPTIONS["Flatten"])
            start, end = (int(np.clip(d + len(shape) * (d < 0), 0, len(shape) - 1)) for d in (start, end))
            return (*shape[:start], prod(shape[start : end + 1]), *shape[end + 1 :]) if start < end else shape
        return shape

    def _after_matrix(self, shape: Shape) -> Shape:
        weight = self.arrays["weight"]
        if weight.ndim >= 2 and prod(shape) == weight.size // weight.shape[-2]:
            return weight.shape[:-1]
        if weight.ndim == 2 and shape[-1] == weight.shape[1]:
            return (*shape[:-1], len(weight))
        raise self.error(f"has weights of shape {weight.shape}, which do not fit its input of {shape}")

    def _after_window(self, shape: Shape) -> Shape:
        axes, weight = int(self.kind[-2]), self.arrays.get("weight")
        channels, stride = prod(shape[:-axes]), self.along("stride", axes)
        if weight is None:
            spans = self.along("kernel_size", axes)
        else:
            groups = self.options["groups"][0]
            if weight.ndim != axes + 2 or weight.shape[1] * groups != channels or len(weight) % groups:
                raise self.error(f"has weights of shape {weight.shape}, which do not fit its input of {shape}")
            channels = len(weight)
            spans = tuple(d * (k - 1) + 1 for d, k in zip(self.along("dilation", axes), weight.shape[2:], strict=True))
        if self.options["padding"] == "same":
            if max(stride) > 1:
                raise self.error('has padding "same", which needs a stride of 1')
            added = [span - 1 for span in spans]
        else:
            added = [0] * axes if self.options["padding"] == "valid" else [2 * p for p in self.along("padding", axes)]
        padded = [size + more for size, more in zip(shape[-axes:], added, strict=False)]
        if len(padded) < axes or any(size < span for size, span in zip(padded, spans, strict=True)):
            raise self.error(f"has a window of {spans}, which does not fit its input of {shape}")
        limits.check_limit(f'the padded input of node "{self.name}"', prod(padded), limits.LAYER_WIDTH)
        return (channels, *((p - span) // s + 1 for p, span, s in zip(padded, spans, stride, strict=True)))
