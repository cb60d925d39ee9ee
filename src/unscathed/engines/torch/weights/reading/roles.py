"""Sorting a module's stored tensors into synapses, biases and what is left out, by what a run did with them."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from unscathed.engines.torch.libraries.known import adapter_of, is_cell
from unscathed.engines.torch.weights import operators
from unscathed.engines.torch.weights.handles import WeightHandle, handle_of
from unscathed.engines.torch.weights.reading.codes import not_understood
from unscathed.engines.torch.weights.reading.expressions import Derivation, Expression, derivations, is_mask, ordered
from unscathed.engines.torch.weights.reading.layout import Operand, operands_of
from unscathed.engines.torch.weights.reading.synapses import synapses_of
from unscathed.engines.torch.weights.reading.watching import DataFlow, Use
from unscathed.engines.torch.weights.references import Inner, joined
from unscathed.engines.torch.weights.stored import StoredTensor, layers_of
from unscathed.faults.sites import Axes, Kind
from unscathed.faults.storage import Integer

UNREAD = "the forward pass never reads it"
_IN_VAIN = "the outputs do not depend on it"
_RESERVED = "it is a setting of a neuron or of a quantiser, and no weight"
_LEAKS = "it is a diagonal recurrent matrix, so it holds leaks and no synapses"
_SERVING = 'it is a scale, a zero point or another part of the quantiser of "{}"'
_CONSTANT = "it is not learned, and reaches no matrix product, convolution or lookup"


@dataclass(eq=False)
class Roles:
    """What is known of each stored tensor: a handle, or else the reason why it is `left_out`.

    Attributes
    ----------
    unreachable
        The matrices that weigh a signal, and that the module does not hold.
    operands
        For codes that can be computed again from other masters without a run: the operands that they go into.
    """

    handles: dict[StoredTensor, WeightHandle] = field(default_factory=dict)
    left_out: dict[StoredTensor, str] = field(default_factory=dict)
    unreachable: list[torch.Tensor] = field(default_factory=list)
    operands: dict[StoredTensor, list[Operand]] = field(default_factory=dict)

    @property
    def idle(self) -> list[StoredTensor]:
        """The tensors that the outputs did not depend on."""
        return [stored for stored, reason in self.left_out.items() if reason in (UNREAD, _IN_VAIN)]

    def overruled_by(self, other: "Roles", tensors: Iterable[StoredTensor]) -> "Roles":
        """With the other's view of these tensors."""
        theirs = set(tensors)
        handles = {
            k: v for roles in (self, other) for k, v in roles.handles.items() if (k in theirs) == (roles is other)
        }
        reasons = {
            k: v for roles in (self, other) for k, v in roles.left_out.items() if (k in theirs) == (roles is other)
        }
        return Roles(handles, reasons, self.unreachable)


def roles_in(flow: DataFlow, reached: int) -> Roles:
    """`reached` has the bits of the tensors and the uses that the outputs may depend on."""
    roles, uses = Roles(), [use for use in flow.uses.values() if use.bit & reached]
    weighing: dict[StoredTensor, list[Operand]] = {}
    # The tensors that meet a signal in another way than as weights.
    direct = 0
    every: list[Operand] = []
    for use in uses:
        every += (operands := operands_of(use))
        for each in operators.parts_of(use.arguments, Expression):
            direct |= 0 if any(each is operand.expression for operand in operands) else each.sources
        for operand in operands:
            steps = ordered(operand.expression, lambda each: each.carried)
            for stored in (each.stored for each in steps if each.stored and _can_weigh(each.stored, operand)):
                weighing.setdefault(stored, []).append(operand)
            if operand.signals and not flow.handed_out:
                roles.unreachable += _from_outside(operand.expression)
    # For each tensor that only serves a quantiser, the weight that it serves.
    serving: dict[StoredTensor, str] = {}
    codes: dict[StoredTensor, Expression] = {}
    for stored, operands in weighing.items():
        if stored.reserved or stored in serving:
            continue
        if _holds_leaks(stored, operands):
            roles.left_out[stored] = _LEAKS
            continue
        roles.handles[stored], step = synapses_of(stored, [(each, _way(each, stored)) for each in operands])
        _refuse_late_zero_point(roles.handles[stored], operands, flow)
        if step:
            codes[stored] = step
            if step.stored is None and all(_is_repeatable(each.expression, flow) for each in operands):
                roles.operands[stored] = operands
            # Tensors that are summed or joined before they are rounded make one group.
            serving |= {way.source.stored: stored.name for way in derivations(step) if way.source.stored is not stored}  # type: ignore[misc]
    for stored, step in codes.items():
        around = weighing[stored][0].expression.sources & ~direct
        for other in (other for other, bit in flow.bits.items() if bit & around and other not in codes):
            merged = flow.bits[other] & step.sources and not any(each.signals for each in weighing.get(other, ()))
            if merged or other not in weighing:
                serving[other] = stored.name
    _refuse_lost_matrices(flow, every, weighing.keys())
    for stored in flow.bits:
        if stored in serving:
            roles.handles.pop(stored, None)
            roles.left_out[stored] = _SERVING.format(serving[stored])
        elif stored not in roles.handles and stored not in roles.left_out:
            _place_other(roles, stored, flow, reached, uses)
    sources = [each.sources for use in uses for each in operators.parts_of(use.arguments, Expression)]

    def first_use(stored: StoredTensor) -> int:
        return next((place for place, each in enumerate(sources) if each & flow.bits[stored]), len(sources))

    return replace(roles, handles={stored: roles.handles[stored] for stored in sorted(roles.handles, key=first_use)})


def _refuse_lost_matrices(flow: DataFlow, operands: list[Operand], weighing: Collection[StoredTensor]) -> None:
    """A tensor of an operand's size that goes into it holds weights, even if they were not followed all the way."""
    for stored, bit in flow.bits.items():
        tensor = stored.tensor
        if stored in weighing or stored.reserved or not (stored.is_parameter or tensor.element_size() == 1):
            continue
        for shape in (each.expression.shape for each in operands if each.signals and each.expression.sources & bit):
            if 2 * tensor.numel() >= shape.numel() and tensor.numel() > max(shape, default=1) and not is_mask(tensor):
                raise not_understood(
                    stored.name, "it picks the weights from a codebook, or is decoded in some such way"
                )


def _is_repeatable(operand: Expression, flow: DataFlow) -> bool:
    """Whether no parameter gets into it by way of a Python number or of a value that is kept."""
    learned = sum(bit for stored, bit in flow.bits.items() if stored.is_parameter)
    kept = (each for each in ordered(operand, lambda each: each.parents) if not each.operator and not each.stored)
    return not flow.escaped & learned and not any(each.sources for each in kept)


def _way(operand: Operand, stored: StoredTensor) -> Derivation:
    return next(way for way in derivations(operand.expression) if way.source.stored is stored)


def _can_weigh(stored: StoredTensor, operand: Operand) -> bool:
    """Where no signal takes part, a float buffer may as well be a state or a fixed input."""
    tensor, axes = stored.tensor, operand.axes
    if tensor.ndim == 1 and not stored.is_parameter and axes and operand.expression.shape[axes.target] == len(tensor):
        # An outer product, such as that of positions with the frequencies of a rotary embedding.
        return False
    codes = tensor.element_size() == 1 and stored.is_matrix
    return bool(operand.signals) or (tensor.ndim > 1 and (stored.is_parameter or codes))


def _from_outside(operand: Expression) -> list[torch.Tensor]:
    """The largest matrix in an operand that holds no stored weights."""
    steps = [] if operand.size else ordered(operand, lambda each: each.parents)
    values = (each.value for each in steps if each.outside and each.value is not None and len(each.shape) > 1)
    return sorted((each for each in values if each.numel() > 1), key=torch.Tensor.numel)[-1:]


def _holds_leaks(stored: StoredTensor, operands: list[Operand]) -> bool:
    tensor = stored.tensor
    if tensor.ndim != 2 or tensor.layout != torch.strided or tensor.element_size() == 1 or len(tensor) < 2:
        return False
    if tensor.shape[0] != tensor.shape[1] or tensor[0, 1:].any() or not any(each.use.recurs for each in operands):
        return False
    return bool(tensor.count_nonzero() == tensor.diagonal().count_nonzero() > 0)


def _refuse_late_zero_point(handle: WeightHandle, operands: list[Operand], flow: DataFlow) -> None:
    """`x @ codes − zero × x.sum(-1)` shows in the sum over the same inputs."""
    if isinstance(handle.group.storage, Integer) and not handle.group.zero_at(0):
        signals = (signal for each in operands for signal in each.signals)
        if any((signal.sources, signal.shape.numel()) in flow.row_sums for signal in signals):
            raise not_understood(handle.group.name, "forward() seems to subtract a zero point after the product")


def _place_other(roles: Roles, stored: StoredTensor, flow: DataFlow, reached: int, uses: list[Use]) -> None:
    """For a tensor that is in no operand."""
    bit = flow.bits[stored]
    if stored.reserved:
        roles.left_out[stored] = _RESERVED
    elif not bit & reached:
        roles.left_out[stored] = _IN_VAIN if bit & flow.read else UNREAD
    elif bit & flow.handed_out:
        roles.handles |= by_shape([stored]).handles
    elif stored.is_statistic or (stored.is_parameter and stored.tensor.dtype != torch.bool):
        meetings = [
            (use, each) for use in uses for each in operators.parts_of(use.arguments, Expression) if each.sources & bit
        ]
        # A cell that feeds each neuron's spikes back to it has a vector of recurrent weights.
        recurrent = stored.in_cell and any(operators.name_of(use.operator) == "mul" for use, _ in meetings)
        steps = (
            step
            for _, each in meetings
            for way in derivations(each)
            if way.source.stored is stored
            for step in way.steps
        )
        # Rows that are looked up by position, rather than by the samples.
        looked_up = stored.tensor.ndim == 2 and any(step.name in operators.LOOKUPS for step in steps)
        roles.handles[stored] = _as_it_is(stored, weighs=recurrent or looked_up, axes=Axes(int(looked_up)))
    elif any(isinstance(key, Inner) for key in stored.homes[0].keys):
        roles.left_out[stored] = _SERVING.format(stored.name.rpartition(".")[0])
    if stored not in roles.handles:
        roles.left_out.setdefault(stored, _CONSTANT)


def _as_it_is(stored: StoredTensor, *, weighs: bool, **layout: Axes) -> WeightHandle:
    kind = Kind.STATISTIC if stored.is_statistic else Kind.SYNAPSE
    return handle_of(
        stored.name, tuple(stored.homes), stored.tensor, kind=kind, role="hidden" if weighs else "bias", **layout
    )


def by_shape(tensors: Iterable[StoredTensor]) -> Roles:
    """The likeliest roles of tensors that were not seen at work."""
    roles = Roles()
    for stored in tensors:
        tensor = stored.tensor
        codes = tensor.element_size() == 1 and tensor.squeeze().ndim > 1 and not is_mask(tensor)
        if stored.reserved:
            roles.left_out[stored] = _RESERVED
        elif (stored.is_parameter or stored.is_statistic or codes) and tensor.dtype != torch.bool:
            roles.handles[stored] = _as_it_is(stored, weighs=stored.is_matrix and (len(tensor) > 1 or tensor.ndim != 3))
        else:
            roles.left_out[stored] = UNREAD
    return roles


def named_handles(
    module: nn.Module, tensors: list[StoredTensor], handles: Mapping[StoredTensor, WeightHandle]
) -> dict[str, WeightHandle]:
    """The handles in the order of the layers, with those of weights that a layer keeps packed in an object.

    A spiking module's layers go in the order of their first use, which `handles` has. Its NIR graph keeps no other.
    """
    by_layer: dict[nn.Module, list[WeightHandle]] = {}
    for stored in tensors:
        if stored in handles:
            handle = replace(handles[stored], rewritten=True, differs=True) if stored.rewritten else handles[stored]
            by_layer.setdefault(stored.homes[0].module, []).append(handle)
    found, layers = [], list(layers_of(module))
    if any(map(is_cell, module.modules())):
        used = {layer: place for place, layer in enumerate(dict.fromkeys(each.homes[0].module for each in handles))}
        layers.sort(key=lambda each: used.get(each[1], len(used)))
    for prefix, layer, packed in layers:
        found += [adapter_of(layer).handle(joined(prefix, name), layer, name, each) for name, each in packed.items()]
        found += by_layer.get(layer, ())
    return {handle.group.name: handle for handle in found}
