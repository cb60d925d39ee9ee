"""Following values through a test call, to see what the outputs were computed from."""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn

from unscathed.engines.torch.weights.references import has_memory

_PRODUCTS = ("linear", "bilinear", "matmul", "rmatmul", "mm", "bmm", "addmm", "baddbmm", "mv", "einsum", "tensordot")
_PRODUCT_FAMILIES = ("conv", "lstm", "gru", "rnn")
# Calls that take only the shape or the type of their second tensor, and calls that overwrite their first.
_LIKE_SECOND = ("to", "type_as", "view_as", "reshape_as", "expand_as")
_OVERWRITING = ("zero", "fill", "copy")
_NESTED = (torch.Tensor, list, tuple, dict)
_NONE: frozenset = frozenset()


@dataclass(frozen=True)
class Within:
    """Labels what a layer computed besides the outputs that a fault changes, such as its membranes."""

    layer: nn.Module


@dataclass(frozen=True)
class Past:
    """Labels what came from `Within` a layer through weights: a signal that got past a fault."""

    layer: nn.Module


@dataclass(frozen=True)
class Sent:
    """Labels the outputs of a layer that a fault changes."""

    layer: nn.Module


@dataclass
class _OpenCall:
    """A call of a layer: the memory of its inputs, and of what it has made of them, with the weights passed so far."""

    layer: nn.Module
    inputs: WeakSet
    made: WeakKeyDictionary = field(default_factory=WeakKeyDictionary)


def _memories(value: Any) -> list[Any]:
    if isinstance(value, torch.Tensor):
        return [value.untyped_storage()] if has_memory(value) else []
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [memory for part in parts if isinstance(part, _NESTED) for memory in _memories(part)]


class LabelFlow:
    """Each result carries the labels of the tensors that it was computed from. Views share theirs.

    Attributes
    ----------
    unread
        The labels that were given to tensors with which nothing has been computed yet.
    cells
        The layers from which nothing but the outputs may reach any weights. Of other layers, only their own count.
    remembering
        The layers that computed an output from what they had computed in an earlier step, or may have done so
        unseen, in TorchScript.
    deep
        The layers within which a signal passes one set of weights after another.
    """

    def __init__(self, cells: Iterable[nn.Module] = ()) -> None:
        self.unread: set[Hashable] = set()
        self.cells = set(cells)
        self.remembering: set[nn.Module] = set()
        self.deep: set[nn.Module] = set()
        self._labels: WeakKeyDictionary[Any, frozenset] = WeakKeyDictionary()
        self._call: _OpenCall | None = None

    def label(self, tensor: torch.Tensor, label: Hashable) -> None:
        self.unread.add(label)
        for memory in _memories(tensor):
            self._labels[memory] = self._labels.get(memory, _NONE) | {label}

    def labels(self, value: Any) -> frozenset:
        return _NONE.union(*(self._labels.get(memory, _NONE) for memory in _memories(value)))

    @contextmanager
    def inside(self, layer: nn.Module, inputs: Any) -> Iterator[None]:
        outer, self._call = self._call, _OpenCall(layer, WeakSet(_memories(inputs)))
        try:
            yield
        finally:
            self._seal()
            self._call = outer

    def _seal(self) -> None:
        if self._call:
            for memory in self._call.made:
                self._labels[memory] = self._labels.get(memory, _NONE) | {Within(self._call.layer)}
            self._call.made.clear()

    def replaced(self, outputs: torch.Tensor, layer: nn.Module) -> torch.Tensor:
        """A copy of a layer's outputs, as a fault would make one. Only the original stays `Within` the layer."""
        unseen = not self._call or not any(memory in self._call.made for memory in _memories(outputs))
        if unseen or Within(layer) in self.labels(outputs):
            self.remembering.add(layer)
        self._seal()
        labels, copy = self.labels(outputs) - {Within(layer)} | {Sent(layer)}, outputs.clone()
        for memory in _memories(copy):
            self._labels[memory] = labels
            if self._call:
                self._call.made.pop(memory, None)
        return copy

    def note(self, name: str, args: tuple, kwargs: dict, result: Any) -> None:
        """A torch function has run."""
        if not (self._labels or self._call) or not (isinstance(result, _NESTED) or name == "setitem"):
            return
        made = _memories(args[:1] if name == "setitem" else result)
        if not made or name.startswith("new_") or name.endswith("_like"):
            return
        read = _memories((*args, *kwargs.values()))
        read = read[:1] if name in _LIKE_SECOND else read[1:] if name in _OVERWRITING else read
        labels = _NONE.union(*(self._labels.get(memory, _NONE) for memory in read))
        self.unread -= labels
        call, product = self._call, name in _PRODUCTS or name.startswith(_PRODUCT_FAMILIES)
        if product:
            labels = frozenset(self._through_weights(label) for label in labels)
        if call and (signals := [each for each in read if each in call.inputs or each in call.made]):
            passed = _NONE.union(*(call.made.get(each, _NONE) for each in signals))
            weights = {each.data_ptr() for each in read if each not in signals} if product else set()
            # A signal that meets the same weights again has gone round a loop inside the layer.
            labels |= {Past(call.layer)} if passed & weights else _NONE
            if passed and weights:
                self.deep.add(call.layer)
            call.made.update((memory, passed | weights) for memory in made if memory not in call.inputs)
        for memory in made:
            if labels or memory in self._labels:
                self._labels[memory] = labels

    def _through_weights(self, label: Hashable) -> Hashable:
        if type(label) is Within and (label.layer in self.cells or (self._call and label.layer is self._call.layer)):
            return Past(label.layer)
        return label
