"""A module's groups of neurons, from what two test calls of unlike size showed."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from math import prod

import numpy as np
import torch
from torch import nn

from unscathed.engines.torch.libraries.exported import is_exported
from unscathed.engines.torch.libraries.known import cell_adapter, is_cell
from unscathed.engines.torch.libraries.recurrent import REVERSE
from unscathed.engines.torch.neurons.constants import CellConstant, constants_of
from unscathed.engines.torch.neurons.flow import Past, Sent, Within
from unscathed.engines.torch.neurons.hooks import ActivationHook, RowOrder
from unscathed.engines.torch.neurons.paths import RECURRENT, OutputPath, PathFinder, is_standard, kind_of
from unscathed.engines.torch.weights.references import joined
from unscathed.faults.sites import Group, Kind
from unscathed.faults.storage import Float, Integer

# A layer, and the part of it if its neurons lie inside.
_Source = tuple[nn.Module, str | None]

# How the module itself is listed among what is left out.
_ROOT = "forward()"
_DECLARE = "Declare its class with us.declare_neuron"
_UNLIKE = "its output has no axis for the samples, so it is taken for a weight and not for neurons"
_BARE = "it applies weights by a function and not by a layer, so the neurons that follow them are not found"
_EXPORTED = (
    "it is an exported graph, which has operators in place of layers, so its neurons are not found. Pass the module as "
    "it was before, or torch.export.unflatten(program)"
)
IDLE = "it is never called on this data, so its neurons are not found"


@dataclass(frozen=True, eq=False)
class Neurons:
    """What is known of a module's neurons.

    Attributes
    ----------
    hooks
        By the name of each group, in the order in which they run.
    constants
        The cells' thresholds and leaks, by the name of their group.
    repeated
        The submodules that run more than once, each with the layer whose calls count its steps.
    left_out
        The neurons, thresholds and leaks that are no sites, each with the reason.
    idle
        The layers that no test call has used, by name.
    missed
        Stand-ins for the groups that faults would otherwise hit, each with the reason why they do not.
    """

    hooks: dict[str, ActivationHook]
    constants: dict[str, CellConstant] = field(default_factory=dict)
    repeated: dict[nn.Module, nn.Module] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    idle: dict[str, nn.Module] = field(default_factory=dict)
    missed: dict[Group, str] = field(default_factory=dict)


def find_neurons(module: nn.Module, seen: PathFinder, other: PathFinder | None) -> Neurons:
    """`other` watched the same samples and one more. It is None if the module runs at one batch size only.

    Each group's values are still zeros: the highest outputs need a run with the hooks.
    """
    names = {each: name or "output" for name, each in module.named_modules()}
    calls, others = _by_source(seen), _by_source(other) if other else {}
    axes = {source: _batch_axis(paths[0], others.get(source, paths)[0]) for source, paths in calls.items()}
    # One layer may serve signals of several sizes, and then has a group of neurons for each.
    sizes: dict[tuple[_Source, torch.Size], list[OutputPath]] = {}
    last = None
    for path in seen.paths:
        source = path.layer, path.part
        if len(path.steps[0].shape) > 1 and not _is_weight(path, calls[source][0], others.get(source)):
            last = source, _neuron_shape(path, axes[source])
            sizes.setdefault(last, []).append(path)
    left_out: dict[str, str] = {}
    missed: dict[Group, str] = {}
    activations = {step.call for path in seen.paths for step in path.own} & seen.spotter.emitters.keys()
    for layer, reason in _without_neurons(module, seen):
        left_out[name := _ROOT if layer is module else names[layer]] = reason
        neurons, *rest = _stand_ins(name, is_cell(layer) or layer in seen.spotter.emitters)
        # Faults of hidden neurons reach undeclared spikes through the layer whose activation they count as.
        missed |= dict.fromkeys([replace(neurons, role="output") if layer in activations else neurons, *rest], reason)
    found = {layer for (layer, _), _ in sizes}
    if any(is_cell(layer) for layer, _ in calls):
        # Among spiking cells, a layer without an activation of its own only carries current.
        sizes = {key: paths for key, paths in sizes.items() if key == last or _is_activated(paths, seen)}
    # Such a module's signals are codes on a chip, and here floats that stand for them, whose bits mean nothing.
    quantises = seen.rounded != other.rounded if other else seen.samples in (shape[0] for shape in seen.rounded)
    hooks: dict[str, ActivationHook] = {}
    constants: dict[str, CellConstant] = {}
    for (source, shape), paths in sizes.items():
        (layer, part), shapes = source, [each for owner, each in sizes if owner == source]
        name = (joined(names[layer], part) if part and not is_cell(layer) else names[layer] + (part or "")) + _suffix(
            layer, shape, shapes
        )
        is_last = last is not None and (layer, (part or "").removesuffix(REVERSE), shape) == (
            last[0][0],
            (last[0][1] or "").removesuffix(REVERSE),
            last[1],
        )
        order = RowOrder.BY_SAMPLE
        if other and len(others.get(source, ())) == len(calls[source]):
            order = _row_order(paths[0], others[source][calls[source].index(paths[0])], axes[source], seen.samples)
        elif other:
            # How often the layer runs depends on the samples, as for an expert or in a loop over them.
            order = RowOrder.UNKNOWN
        rows = [prod(path.own[-1].shape) / prod(shape) / (order is RowOrder.SHARED or seen.samples) for path in paths]
        repeats = round(sum(rows)) if order in (RowOrder.BY_SAMPLE, RowOrder.BY_STEP) and not quantises else 0
        hook = ActivationHook(
            _group(name, shape, paths, is_last, seen, repeats),
            () if part is not None else tuple(path.route if path in paths else None for path in calls[source]),
            axes[source],
            order,
            inside=None if part is None else (layer, part),
            sequence=seen.runs_sequences(layer),
            one_of_several=len(shapes) > 1,
            uses=seen.uses.get(layer, ("",)),
            rows=frozenset(rows),
        )
        lost: dict[Group, str] = {}
        constants |= {each.group.name: each for each in constants_of(hook, paths[0].dtype, lost)}
        if reason := _not_cut(layer, paths, is_last, seen):
            # A readout of membranes loses nothing with its spikes.
            unused = is_last and Sent(layer) not in seen.labels
            lost[replace(hook.group, spiking=hook.group.spiking and not unused, repeats=1)] = reason
        else:
            hooks[name] = hook
        left_out |= {group.name: reason for group, reason in lost.items()}
        missed |= lost
    ran = {layer for layer, _ in calls} | seen.closed.keys() | seen.steps.keys()
    # Within an exported graph, submodules only hold the weights.
    graphs = [each for each in names if is_exported(each)]
    waiting = seen.layers.with_neurons - ran - {layer for graph in graphs for layer in graph.modules()}
    idle = {names[unit]: unit for unit in seen.layers.units if unit in waiting}
    left_out = {names[layer]: _UNLIKE for layer in names if layer in ran - found} | left_out
    again = [layer for (layer, part), paths in calls.items() if part is None and len(paths) > 1]
    again += [layer for layer, steps in seen.steps.items() if len(steps) > 1 and not seen.runs_sequences(layer)]
    bare = [*(each for each in seen.layers.around if each in seen.layers.weighted), *seen.flow.deep - seen.flow.cells]
    for name, layer in module.named_modules():
        if (layer in graphs or layer in bare) and (name := name or _ROOT) not in left_out:
            why = left_out[f"{name} (inside)"] = _EXPORTED if layer in graphs else _BARE
            missed |= {replace(g, name=f"{name}.(inside)", layer=f"{name} (inside)"): why for g in _stand_ins(name)}
    repeated = {each: layer for layer in again for each in layer.modules()}
    return Neurons(_of_experts(module, hooks), constants, repeated, left_out, idle, missed)


def _stand_ins(layer: str, spiking: bool = False) -> Iterator[Group]:
    """The groups that a layer would have, if its neurons were within reach."""
    kinds = {layer: Kind.NEURON} | (
        {f"{layer}.threshold": Kind.THRESHOLD, f"{layer}.tau": Kind.LEAK} if spiking else {}
    )
    return (Group(name, kind, np.ones(1, np.float32), spiking=spiking, layer=layer) for name, kind in kinds.items())


def with_late_layers(module: nn.Module, known: Neurons, late: Neurons, layers: set[nn.Module]) -> Neurons:
    """`known`, with what `late` shows of `layers` that only some samples use."""
    new = {name: hook for name, hook in late.hooks.items() if hook.layer in layers}
    return Neurons(
        _of_experts(module, known.hooks | {name: _unordered(hook) for name, hook in new.items()}),
        known.constants | {name: each for name, each in late.constants.items() if each.hook.layer in layers},
        known.repeated | late.repeated,
        late.left_out | known.left_out,
        {name: layer for name, layer in known.idle.items() if layer not in layers},
        late.missed | known.missed,
    )


def _unordered(hook: ActivationHook) -> ActivationHook:
    return replace(hook, order=RowOrder.UNKNOWN, group=replace(hook.group, repeats=0))


def _of_experts(module: nn.Module, hooks: dict[str, ActivationHook]) -> dict[str, ActivationHook]:
    """Where the samples decide which layers run, these in an order and with roles that do not depend on the samples.

    If one expert of a list holds the outputs, the same layer of the others does too.
    """
    if all(hook.order is not RowOrder.UNKNOWN for hook in hooks.values()):
        return hooks
    places = {layer: place for place, layer in enumerate(module.modules())}
    lists = [name for name, each in module.named_modules() if isinstance(each, nn.ModuleList | nn.ModuleDict)]

    def counterpart(name: str) -> str:
        prefix = max((each for each in lists if name.startswith(f"{each}.")), key=len, default=None)
        return name if prefix is None else f"{prefix}.*." + name[len(prefix) + 1 :].partition(".")[2]

    routed = {name: hook for name, hook in hooks.items() if hook.order in (RowOrder.UNKNOWN, RowOrder.SHARED)}
    outputs = {(counterpart(name), hook.group.shape) for name, hook in routed.items() if hook.group.role == "output"}
    for name, hook in hooks.items():
        if (counterpart(name), hook.group.shape) in outputs:
            routed[name] = replace(hook, group=replace(hook.group, role="output"))
    return dict(sorted((hooks | routed).items(), key=lambda item: places[item[1].layer]))


def _group(
    name: str, shape: torch.Size, paths: list[OutputPath], is_last: bool, seen: PathFinder, repeats: int
) -> Group:
    layer = paths[0].layer
    cell = cell_adapter(layer)
    spiking = bool(cell and cell.spikes(layer) and all(path.whole_numbers for path in paths))
    real = str(paths[0].dtype).removeprefix("torch.") if paths[0].dtype.is_floating_point else "float32"
    storage, role = Integer(0, 1) if spiking else Float(real), "output" if is_last else "hidden"
    timed = len(paths) > 1 or seen.runs_sequences(layer)
    return Group(name, Kind.NEURON, np.zeros(shape, np.float32), storage, role, spiking, timed, repeats=repeats)


def _without_neurons(module: nn.Module, seen: PathFinder) -> Iterator[tuple[nn.Module, str]]:
    """The layers whose neurons are out of reach, each with the reason."""
    yield from seen.closed.items()
    for layer in seen.spotter.emitters:
        yield (
            layer,
            (
                f"{type(layer).__name__} seems to emit spikes, but is no known spiking neuron, so it takes no fault of "
                f"spikes, thresholds or leaks. {_DECLARE}, with the neurons in a module of their own"
            ),
        )
    for unit in seen.layers.units:
        if unit not in seen.layers.with_neurons and kind_of(unit).startswith(RECURRENT):
            yield unit, "its neurons lie inside a kernel, where no fault can reach them"
    for each in (module, *seen.layers.around):
        for script in [each] if isinstance(each, torch.jit.ScriptModule) else each.children():
            if isinstance(script, torch.jit.ScriptModule) and not seen.layers.weighted.isdisjoint(script.modules()):
                yield script, "its neurons lie inside TorchScript, where no fault can reach them"


def _not_cut(layer: nn.Module, paths: list[OutputPath], is_last: bool, seen: PathFinder) -> str:
    """Why a fault in these outputs would not be a fault of neurons. Empty if it would."""
    if is_cell(layer) and Past(layer) in seen.labels:
        return (
            "a signal gets past its outputs: weights read its membranes, or spikes that it keeps for itself. If that "
            "is an attribute of a class that you declared, name it as feedback="
        )
    if is_cell(layer) and Within(layer) in seen.labels:
        return "the module's outputs are computed from its membranes, which a fault of its spikes would not change"
    if Past(layer) in seen.labels:
        return "it feeds a signal back to its own weights, and a fault of its output would not reach that"
    if Within(layer) in seen.labels and Sent(layer) not in seen.labels:
        return "the module does not use its first output, and a fault of that would not change the others"
    if not (is_last or _is_activated(paths, seen)):
        for emitter in seen.spotter.emitters:
            if layer in emitter.modules():
                return f"it carries current to spikes that {type(emitter).__name__} makes. {_DECLARE}"
    return ""


def _is_activated(paths: list[OutputPath], seen: PathFinder) -> bool:
    """Whether a layer's output goes on to an activation, or to undeclared spikes, which count as one."""
    return any(path.activated for path in paths) or any(step.call in seen.spotter.emitters for step in paths[0].own)


def _is_weight(path: OutputPath, first: OutputPath, others: list[OutputPath] | None) -> bool:
    """Whether this is the call of a module that only prepares a weight, and so gives the same for any batch."""
    if path.part is not None or is_standard(path.layer):
        return False
    if others:
        return first.steps[0].shape == others[0].steps[0].shape and torch.equal(first.sums, others[0].sums)
    return any(path.steps[0].shape == each.shape for each in path.layer.parameters())


def _by_source(finder: PathFinder) -> dict[_Source, list[OutputPath]]:
    calls: dict[_Source, list[OutputPath]] = {}
    for path in finder.paths:
        calls.setdefault((path.layer, path.part), []).append(path)
    return calls


def _batch_axis(path: OutputPath, other: OutputPath) -> int:
    """The axis whose length differs between two batch sizes; else the first."""
    sizes = zip(path.own[-1].shape[:-1], other.own[-1].shape, strict=False)
    return next((at for at, (size, then) in enumerate(sizes) if size != then), 0)


def _row_order(path: OutputPath, other: OutputPath, axis: int, samples: int) -> RowOrder:
    """From one call of a layer on `samples`, and the same call with one `other` sample after them."""
    if path.own[-1].shape == other.own[-1].shape:
        return RowOrder.SHARED
    each = path.own[-1].shape[axis] // samples
    if (path.own[-1].shape[axis], other.own[-1].shape[axis]) != (each * samples, each * (samples + 1)):
        return RowOrder.UNKNOWN
    if each == 1 or path.sums.shape[axis : axis + 1] != (each * samples,):
        return RowOrder.BY_SAMPLE
    few, more = path.sums.movedim(axis, 0), other.sums.movedim(axis, 0)
    if few.shape[1:] != more.shape[1:]:
        return RowOrder.UNKNOWN
    by_sample, by_step = more[: len(few)], more.unflatten(0, (each, -1))[:, :samples].flatten(0, 1)
    return RowOrder.BY_STEP if 2 * few.dist(by_step) < few.dist(by_sample) else RowOrder.BY_SAMPLE


def _neuron_shape(path: OutputPath, batch_axis: int) -> torch.Size:
    shape = path.own[-1].shape
    return shape[batch_axis + 1 :] if is_cell(path.layer) else shape[-path.axes :]


def _suffix(layer: nn.Module, shape: torch.Size, shapes: list[torch.Size]) -> str:
    """What tells a layer's groups apart: a cell's width where that does, and else the shape of all but the first."""
    widths = {each[-1] for each in shapes}
    if is_cell(layer) and len(widths) == len(shapes) > 1:
        return f":{shape[-1]}"
    return "" if shape == shapes[0] else ":" + "x".join(map(str, shape))
