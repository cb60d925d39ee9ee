"""What each framework's exporter writes, and how the framework itself runs the network that it exported."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from unscathed.engines.layered.nir.nodes import NO_LEAK, NirRules
from unscathed.engines.layered.nir.wiring import Edge
from unscathed.formats.nir.hdf5 import FileNode
from unscathed.support.errors import InputError, check_choice, check_number

Settings = Mapping[str, Any]


def neurons_of(nodes: Sequence[FileNode]) -> list[FileNode]:
    return [node for node in nodes if "r" in node.arrays]


def _close(one: Any, other: Any) -> bool:
    return bool(np.allclose(one, other, rtol=1e-4, atol=0))


def _tau(node: FileNode) -> np.ndarray | None:
    return node.arrays.get("tau", node.arrays.get("tau_mem"))


def _has_whole_gains(node: FileNode, step: float) -> bool:
    """Whether its gains are written so that an input is added whole to the current and to the voltage."""
    arrays, tau = node.arrays, _tau(node)
    return _close(arrays["r"] * step, 1 if tau is None else tau) and (
        "tau_syn" not in arrays or _close(arrays["w_in"] * step, arrays["tau_syn"])
    )


def _is_double(node: FileNode) -> bool:
    return np.asarray(node.arrays["r"]).dtype == np.float64


def _is_zero(node: FileNode, *keys: str) -> bool:
    return not any(np.any(node.arrays.get(key, 0)) for key in keys)


class Framework:
    """A preset. This class itself stands for none: NIR's own equations, with nothing assumed."""

    name: ClassVar[str | None] = None
    title: ClassVar[str] = "NIR"
    rules: ClassVar[NirRules] = NirRules()
    # The kinds of neuron that its exporter writes.
    kinds: ClassVar[tuple[str, ...]] = ()
    # Settings in the framework's own words, for the whole graph and for single nodes.
    settings: ClassVar[tuple[str, ...]] = ()
    node_settings: ClassVar[tuple[str, ...]] = ()
    # Whether its exporter can leave axes of samples or of steps in the Input's shape.
    keeps_axes: ClassVar[bool] = False

    def step(self, neurons: Sequence[FileNode], given: Settings) -> float:
        """The step, where the user gives none."""
        return self.rules.step

    def could_write(self, neuron: FileNode, step: float) -> bool:
        """Whether the exporter can give these numbers, for a neuron of one of its `kinds`."""
        return True

    def is_typical(self, nodes: Sequence[FileNode]) -> bool:
        """Whether the file also has the exporter's habits, which a tool that rewrites it may lose."""
        return not any(map(_is_double, neurons_of(nodes)))

    def as_run(self, node: FileNode, step: float, edges: Sequence[Edge]) -> FileNode:
        """The node with the numbers that the framework computes with."""
        return node

    def node_rules(self, neuron: FileNode, given: Settings) -> dict[str, Any]:
        """A neuron's rules that follow from its kind and from the `node_settings` given."""
        return {}

    def assumed(self, neuron: FileNode, given: Settings) -> list[str]:
        """The defaults that stand in for what neither the file nor the user says of a neuron."""
        return []

    def remarks(self, neurons: Sequence[FileNode], given: Settings, step: float) -> list[str]:
        """Further sentences for the user, on the whole graph."""
        return []

    def fits(self, nodes: Sequence[FileNode], step: float) -> bool:
        return all(each.kind in self.kinds and self.could_write(each, step) for each in neurons_of(nodes))


def _unless_given(given: Settings, **defaults: str) -> list[str]:
    return [f"{name}={words}" for name, words in defaults.items() if name not in given]


class SnnTorchPreset(Framework):
    name, title, kinds, keeps_axes = "snntorch", "snnTorch", ("LIF", "CubaLIF"), True
    rules = NirRules(1e-4, reset="subtract-next-step")
    settings = node_settings = ("reset_mechanism", "reset_delay")

    @staticmethod
    def _is_recurrent(node: FileNode) -> bool:
        """RLeaky and RSynaptic are exported as the nodes NAME.lif and NAME.w_rec, in double precision."""
        return node.name.endswith(".lif") and _is_double(node)

    def could_write(self, neuron: FileNode, step: float) -> bool:
        return _has_whole_gains(neuron, step) and _is_zero(neuron, "v_leak", "v_reset")

    def is_typical(self, nodes: Sequence[FileNode]) -> bool:
        # A decay that is made from a NumPy array is double too. Unlike SpikingJelly's, it need not be uniform.
        neurons = neurons_of(nodes)
        return any(map(self._is_recurrent, neurons)) or not SpikingJellyPreset().is_typical(neurons)

    def as_run(self, node: FileNode, step: float, edges: Sequence[Edge]) -> FileNode:
        if node.name.endswith(".w_rec"):
            return self._feedback(node, edges)
        if node.kind not in self.kinds or not _has_whole_gains(node, step):
            return node
        gains = {"tau": "r", "tau_mem": "r", "tau_syn": "w_in"}
        for key in gains.keys() & node.arrays.keys():
            # Dividing in the writer's own precision gives back its β to the last bit, and so its ties with θ.
            tau = np.asarray(node.arrays[key])
            with np.errstate(divide="ignore"):
                # snnTorch clamps α and β to 0..1 when it runs, but exports them as they are.
                share = np.clip((tau.dtype.type(step) / tau).astype(np.float64), 1 / NO_LEAK, 1)
            node = node.with_arrays(**{key: step / share, gains[key]: 1 / share})
        return node

    @staticmethod
    def _feedback(node: FileNode, edges: Sequence[Edge]) -> FileNode:
        if sum(source == node.name for source, _ in edges) > 1:
            raise InputError(
                f'the recurrent weights "{node.name}" feed more than their own neurons. snnTorch writes such stray '
                "edges where a network begins with RLeaky or RSynaptic. Put a Linear layer first, and export again."
            )
        weight = node.arrays.get("weight", ())
        # With all_to_all=False each neuron has one recurrent synapse, and the rest of the matrix is none.
        if node.kind == "Linear" and np.ndim(weight) == 2 and np.array_equal(weight, np.diag(np.diag(weight))):
            return FileNode(node.name, "Scale", {"scale": np.diag(weight)}, {})
        return node

    @staticmethod
    def _in_own_words(neuron: FileNode, given: Settings) -> Settings:
        """The settings with reset=zero as snnTorch's zero reset. An early file is from a release that we don't know."""
        if given.get("reset") != "zero" or neuron.is_early:
            return given
        return {name: value for name, value in given.items() if name != "reset"} | {"reset_mechanism": "zero"}

    def node_rules(self, neuron: FileNode, given: Settings) -> dict[str, Any]:
        if "reset" in (given := self._in_own_words(neuron, given)):
            return {"reset": "subtract-snntorch"} if given["reset"] == "subtract" else {}
        mechanism, delayed = given.get("reset_mechanism", "subtract"), given.get("reset_delay", True)
        check_choice("reset_mechanism", mechanism, ("subtract", "zero", "none"))
        if not isinstance(delayed, bool):
            raise InputError(f"reset_delay must be true or false, not {delayed!r}.")
        recurrent, synaptic = neuron.name.endswith(".lif"), neuron.kind == "CubaLIF"
        # RSynaptic computes the immediate reset, but keeps the voltage from before it.
        delayed |= recurrent and synaptic
        if mechanism == "zero":
            return {"reset": f"zero-{'whole' if recurrent or synaptic else 'next'}-{'step' if delayed else 'snntorch'}"}
        return {"reset": "none" if mechanism == "none" else "subtract-next-step" if delayed else "subtract-snntorch"}

    def assumed(self, neuron: FileNode, given: Settings) -> list[str]:
        if "reset" in (given := self._in_own_words(neuron, given)) or given.get("reset_mechanism") == "none":
            return []
        return _unless_given(given, reset_mechanism="subtract", reset_delay="true")

    def remarks(self, neurons: Sequence[FileNode], given: Settings, step: float) -> list[str]:
        reset, leaky = given.get("reset"), all(n.kind == "LIF" and not n.name.endswith(".lif") for n in neurons)
        at_once = reset == "value" or (reset == "zero" and any(n.is_early for n in neurons))
        if reset == "subtract" or (at_once and not leaky):
            mechanism = "subtract" if reset == "subtract" else "zero"
            return [
                f"reset={reset} resets at once, as snnTorch does with reset_delay=False. For its default, a reset in "
                f"the next step, set reset_mechanism={mechanism} in place of it."
            ]
        if given.get("reset_delay") is False and any(n.kind == "CubaLIF" and n.name.endswith(".lif") for n in neurons):
            return [
                "RSynaptic is run as in snnTorch 1.0, which resets in the next step even with reset_delay=False. "
                "For a release that resets at once, set reset=value or reset=subtract."
            ]
        return []


class NorsePreset(Framework):
    name, title, kinds, keeps_axes = "norse", "Norse", ("IF", "LI", "LIF", "CubaLIF"), True
    rules = NirRules(1e-6, start="v_leak")
    settings = ("dt",)

    def step(self, neurons: Sequence[FileNode], given: Settings) -> float:
        """Norse 1.1 writes τ·dt, and other releases τ. Any τ is at least dt and below a second, so the size tells."""
        check_number("dt", dt := given.get("dt", 1e-3), 1e-7, 1_000)
        taus = [np.max(tau) for tau in map(_tau, neurons) if tau is not None]
        return dt if taus and min(taus) >= dt * (1 - 1e-5) else dt * dt

    def could_write(self, neuron: FileNode, step: float) -> bool:
        arrays, tau = neuron.arrays, _tau(neuron)
        # A membrane of a thousand steps or more is a τ in another unit.
        short = tau is None or np.min(tau) < 1000 * step * (1 - 1e-5)
        return _close(arrays["r"], 1) and _close(arrays.get("w_in", 1), 1) and bool(short)

    def is_typical(self, nodes: Sequence[FileNode]) -> bool:
        return super().is_typical(nodes) and not any(node.kind.endswith(("Pool2d", "1d")) for node in nodes)

    def as_run(self, node: FileNode, step: float, edges: Sequence[Edge]) -> FileNode:
        """Norse adds an input whole to a synaptic current or an IF voltage, yet writes gains of 1 for both."""
        if "w_in" in node.arrays and np.all(node.arrays["w_in"] == 1):
            return node.with_arrays(w_in=np.float64(node.arrays["tau_syn"]) / step)
        if node.kind == "IF" and np.all(node.arrays["r"] == 1):
            return node.with_arrays(r=np.float64(node.arrays["r"]) / step)
        return node

    def assumed(self, neuron: FileNode, given: Settings) -> list[str]:
        found = [] if "step" in given or _tau(neuron) is None else _unless_given(given, dt="0.001")
        if neuron.kind != "LI" and _is_zero(neuron, "v_reset") and given.get("reset", "value") == "value":
            found += _unless_given(given, v_reset="0")
        return found + (_unless_given(given, reset="value (to v_reset)") if neuron.kind == "LIF" else [])


class SpikingJellyPreset(Framework):
    """Its exporter refuses what a file cannot hold, so nothing has to be assumed but, at times, the step."""

    name, title, kinds = "spikingjelly", "SpikingJelly", ("IF", "LIF", "CubaLIF")
    rules = NirRules(1e-4, ">=", start="v_reset")

    @staticmethod
    def _step_shown(neurons: Sequence[FileNode]) -> float | None:
        """The exporter's dt, which is in the gain of every neuron but one that decays its input."""
        for node in filter(_is_double, neurons):
            r, tau = float(np.max(node.arrays["r"])), _tau(node)
            if r > 1 + 1e-4:
                return float(f"{(1 if tau is None else np.max(tau)) / r:.12g}")
        return None

    def step(self, neurons: Sequence[FileNode], given: Settings) -> float:
        return self._step_shown(neurons) or self.rules.step

    def could_write(self, neuron: FileNode, step: float) -> bool:
        arrays = neuron.arrays
        if neuron.kind != "LIF":
            return _has_whole_gains(neuron, step) and _is_zero(neuron, "v_leak")
        gains = _close(arrays["r"], 1) or _has_whole_gains(neuron, step)
        return gains and _close(arrays["v_leak"], arrays["v_reset"]) and bool(np.min(arrays["tau"]) >= step)

    def is_typical(self, nodes: Sequence[FileNode]) -> bool:
        return all(
            _is_double(n) and np.ndim(n.arrays["r"]) and not np.ptp(n.arrays["r"]) and not n.name.endswith(".lif")
            for n in neurons_of(nodes)
        )

    def remarks(self, neurons: Sequence[FileNode], given: Settings, step: float) -> list[str]:
        if "step" in given or not neurons or self._step_shown(neurons):
            return []
        return [f"The file does not show the dt that it was exported with, so step={step:g} is assumed, the default."]


class SinabsPreset(Framework):
    name, title, kinds, keeps_axes = "sinabs", "Sinabs", ("IF", "LI", "LIF"), True
    rules = NirRules(1.0, "multiple", "subtract", decay="exact")

    def could_write(self, neuron: FileNode, step: float) -> bool:
        # With a τ far below the step a neuron keeps nothing, so that τ is in another unit.
        long = neuron.kind == "IF" or np.max(neuron.arrays["tau"]) > 0.2 * step
        return _close(neuron.arrays["r"], 1) and _is_zero(neuron, "v_leak", "v_reset") and bool(long)

    def node_rules(self, neuron: FileNode, given: Settings) -> dict[str, Any]:
        return {"norm_input": False} if neuron.kind == "LI" and "norm_input" not in given else {}

    def assumed(self, neuron: FileNode, given: Settings) -> list[str]:
        if neuron.kind == "LI":
            return _unless_given(given, norm_input="false for ExpLeak")
        floor = "false (networks made by from_model need floor=-1)"
        found = _unless_given(given, firing="multiple", reset="subtract", floor=floor, tau_syn="null")
        return found + (_unless_given(given, norm_input="true for LIF") if neuron.kind == "LIF" else [])


FRAMEWORKS = {str(each.name): each() for each in (SnnTorchPreset, NorsePreset, SpikingJellyPreset, SinabsPreset)}


def likely_writers(nodes: Sequence[FileNode]) -> list[Framework]:
    """The frameworks whose exporters, at their defaults, give files like this one."""
    neurons = neurons_of(nodes)
    steps = {each: each.step(neurons, {}) for each in FRAMEWORKS.values() if neurons}
    return [
        each
        for each, step in steps.items()
        if step <= 1000 * each.rules.step and each.fits(nodes, step) and each.is_typical(nodes)
    ]
