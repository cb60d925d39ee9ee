"""From a file's nodes and the user's settings to a network, with a sentence for each thing that was assumed."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from math import prod
from typing import Any

from unscathed.engines.layered.nir.network import NirNetwork
from unscathed.engines.layered.nir.nodes import NODE_RULES, NirNode, NirRules
from unscathed.engines.layered.nir.wiring import Edge, Wiring
from unscathed.formats.nir.frameworks import FRAMEWORKS, Framework, likely_writers, neurons_of
from unscathed.formats.nir.hdf5 import FileNode
from unscathed.support.errors import InputError, check_choice, listing

_RULES = [each.name for each in fields(NirRules) if each.name not in ("framework", "nodes")]
# Two ways to say the same. The one that is set for a node replaces the other that is set for the graph.
_RESET, _SNNTORCH_RESET = {"reset"}, {"reset_mechanism", "reset_delay"}


class NirSettings:
    """The options that say how a graph runs: NAME for all of it, and NODE.NAME for one node."""

    def __init__(self, framework: str | None, options: Mapping[str, Any]) -> None:
        if framework is not None:
            check_choice("framework", framework := str(framework).lower(), FRAMEWORKS)
        self.preset = FRAMEWORKS[framework] if framework else Framework()
        self.graph: dict[str, Any] = {}
        self.nodes: dict[str, dict[str, Any]] = {}
        for key, value in options.items():
            node, _, name = key.rpartition(".")
            self._check(name, bool(node))
            if value is not None or name == "tau_syn":
                (self.nodes.setdefault(node, {}) if node else self.graph)[name] = value
        if any(_RESET & each.keys() and _SNNTORCH_RESET & each.keys() for each in (self.graph, *self.nodes.values())):
            raise InputError("reset says the same as reset_mechanism and reset_delay. Give only one of the two.")

    def _check(self, name: str, of_node: bool) -> None:
        for other in FRAMEWORKS.values():
            if name in other.settings and other is not self.preset:
                raise InputError(f"{name} is a setting of {other.title}. It needs framework={other.name}.")
        if of_node:
            check_choice("option for one node", name, [*NODE_RULES, *self.preset.node_settings])
        else:
            known = ["framework", *_RULES, "input_shape", "storage", "classes", *self.preset.settings]
            check_choice("option for a NIR graph", name, known)

    def of(self, node: str) -> dict[str, Any]:
        own = self.nodes.get(node, {})
        replaced = _RESET if _SNNTORCH_RESET & own.keys() else set()
        return {name: value for name, value in self.graph.items() if name not in replaced} | own

    def rules(self, base: NirRules, neurons: Sequence[FileNode]) -> NirRules:
        """`base` under these settings. What holds for all neurons is said once, and not for each."""
        for name in self.nodes:
            check_choice("node of neurons", name, [each.name for each in neurons])
        rules = replace(base, **{name: value for name, value in self.graph.items() if name in _RULES})
        own = {}
        for each in neurons:
            kept = {name: value for name, value in base.nodes.get(each.name, {}).items() if name not in self.graph}
            given = {name: value for name, value in self.nodes.get(each.name, {}).items() if name in NODE_RULES}
            own[each.name] = kept | given | self.preset.node_rules(each, self.of(each.name))
        if len(resets := {each.get("reset", rules.reset) for each in own.values()}) == 1:
            rules = replace(rules, reset=resets.pop())
        differing = {
            node: {name: value for name, value in each.items() if name == "floor" or value != getattr(rules, name)}
            for node, each in own.items()
        }
        return replace(rules, nodes={node: each for node, each in differing.items() if each})


def foreign_network(
    nodes: Sequence[FileNode], edges: Sequence[Edge], settings: NirSettings
) -> tuple[NirNetwork, list[str]]:
    """A graph that another tool wrote, and what was assumed of it."""
    preset, given, neurons = settings.preset, settings.graph, neurons_of(nodes)
    step = given.get("step", preset.step(neurons, given))
    rules = settings.rules(replace(preset.rules, step=step, framework=preset.name), neurons)
    notes = _doubts(nodes, settings, step)
    as_run = [NirNode(*preset.as_run(node, step, edges)) for node in nodes]
    shaped = _with_input_shape(as_run, edges, given.get("input_shape"), preset.keeps_axes)
    notes += [
        f"The Input's shape is {old.options['shape']}, which is taken to include axes of samples or steps, so that one "
        f"step's input has shape {new.options['shape']}. If not, set input_shape."
        for old, new in zip(as_run, shaped, strict=True)
        if old is not new and "input_shape" not in given
    ]
    if assumed := dict.fromkeys(words for each in neurons for words in preset.assumed(each, settings.of(each.name))):
        notes.append(
            f"A NIR file does not hold all settings of {preset.title}'s neurons, so its defaults are assumed: "
            f"{listing(assumed)}. Set any that differ, for one node as NODE.NAME=VALUE."
        )
    network = NirNetwork(tuple(shaped), tuple(edges), rules, from_module=preset.name is not None)
    return network, notes + preset.remarks(neurons, given, step)


def _doubts(nodes: Sequence[FileNode], settings: NirSettings, step: float) -> list[str]:
    """What the file says against the preset that was named, or against naming none. A plain conflict is refused."""
    preset, has_step, writers = settings.preset, "step" in settings.graph, likely_writers(nodes)
    others = [each for each in writers if each is not preset]
    titles, options = " or ".join(o.title for o in others), " or ".join(f"framework={o.name}" for o in others)
    looks = f"It looks like the work of {titles}: set {options}"
    if preset.name is None:
        if not has_step and any(node.kind == "Delay" or "r" in node.arrays for node in nodes):
            anyone = f"Name the framework that wrote it with --set framework=NAME, one of {listing(FRAMEWORKS)}"
            raise InputError(
                f"a NIR file does not hold its time step. {looks if others else anyone}. For NIR's own equations, "
                "give the step instead, such as --set step=1e-4."
            )
        return [f"The graph runs by NIR's own equations. {looks} to get what that computes."] if others else []
    if not preset.fits(nodes, step):
        conflict = f"{preset.title}'s exporter does not write such neurons at a step of {step:g}"
        if others and not has_step:
            raise InputError(f"{conflict}. {looks}. To run it by {preset.title}'s rules anyway, give the step too.")
        return [
            f"{conflict}, so check framework and step." + (f" {looks} to get what that computes." if others else "")
        ]
    if others and not preset.is_typical(nodes):
        return [f"The graph runs by {preset.title}'s rules. {looks} to get what that computes."]
    return []


def _with_input_shape(nodes: list[NirNode], edges: Sequence[Edge], shape: Any, keeps_axes: bool) -> list[NirNode]:
    """The nodes with the Input's `shape` as given or else, if the writer `keeps_axes`, without those that it adds."""
    inputs = [node for node in nodes if node.kind == "Input"]
    if shape is not None and len(inputs) != 1:
        raise InputError(f"input_shape is for a graph with one Input, and this has {len(inputs)}.")

    def taking(shape: Any) -> list[NirNode]:
        return [replace(node, options={"shape": shape}) if node is inputs[0] else node for node in nodes]

    if shape is not None:
        return taking(shape)
    # An axis that no weight or neuron needs is not the network's. Without weights, nothing shows which are.
    if keeps_axes and len(inputs) == 1 and any("weight" in node.arrays for node in nodes):
        whole = inputs[0].options["shape"]
        for part in (whole[start:] for start in range(len(whole) - 1, 0, -1) if prod(whole[:start]) > 1):
            with suppress(InputError):
                wiring = Wiring(shorter := taking(part), edges)
                for node in shorter:
                    node.spread_arrays(wiring.given[node.name])
                return shorter
    return nodes
