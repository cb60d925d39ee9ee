"""Watching one run at the level of operators, to see where stored tensors meet the samples."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from unscathed.engines.torch.eager import EagerMode
from unscathed.engines.torch.weights import operators
from unscathed.engines.torch.weights.operators import mapped, parts_of
from unscathed.engines.torch.weights.reading.expressions import Expression
from unscathed.engines.torch.weights.references import has_memory, is_wrapper
from unscathed.engines.torch.weights.stored import StoredTensor

# These hand a tensor's numbers to other code without calling an operator.
_EXPORTS = frozenset({"tolist", "numpy", "__array__", "__dlpack__"})
_ARITHMETIC = operators.MOVES | {"to_copy", "add", "sub", "mul", "div", "neg", "abs", "pow"}
_WEIGHING = operators.PRODUCTS.keys() | operators.CONVOLUTIONS | {"embedding"}


@dataclass(frozen=True)
class SignalArgument:
    """An argument that depends on the samples."""

    shape: torch.Size
    sources: int


@dataclass(eq=False)
class Use:
    """A call that brings stored tensors to a signal, or that multiplies two of them.

    Each tensor among the `arguments` is a `SignalArgument` or an `Expression`. The `bit` is in the sources of all that
    follows. It `recurs` if its signal follows from its own earlier result. The result of a pointwise call may be
    `summed`, as in a product that is written out, or
    `multiplied` with another signal, as a weight that samples change is.
    """

    operator: Any
    arguments: dict[str, Any]
    bit: int
    recurs: bool = False
    summed: bool = False
    multiplied: bool = False


@dataclass(eq=False)
class _Memory:
    """What is known of the memory that a tensor shares with its views.

    Attributes
    ----------
    views
        The expression of each view, by its type, shape, strides and offset. A signal has none.
    parts
        The expressions that were written to parts of it.
    kept
        The expressions whose value lies in it, and must be copied before a write.
    pointwise
        For a signal: the pointwise uses whose results it holds, changed only by arithmetic.
    table
        For a signal that holds looked-up rows: the lookup, and the whole table as it would be by now.
    """

    sources: int = 0
    signal: bool = False
    outside: bool = False
    views: dict[tuple, Expression] = field(default_factory=dict)
    parts: list[Expression] = field(default_factory=list)
    kept: list[Expression] = field(default_factory=list)
    pointwise: frozenset[Use] = frozenset()
    table: tuple[Use, Expression] | None = None


class OperatorMode(TorchDispatchMode):
    """Hears the operators on plain tensors. A tensor subclass first turns a call into those on its inner tensors."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # The compiler is off, and importing it only to say so takes seconds.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        arguments = dict(zip(operators.argument_names(func), args, strict=False)) | (kwargs or {})
        tensors = parts_of(arguments, torch.Tensor)
        if any(map(is_wrapper, tensors)):
            return NotImplemented
        return self.heard(func, arguments, tensors, lambda: func(*args, **(kwargs or {})))

    def heard(self, operator: Any, arguments: dict[str, Any], tensors: list[torch.Tensor], call: Any) -> Any:
        raise NotImplementedError

    def exported(self, tensor: torch.Tensor) -> None:
        """The tensor's numbers go to NumPy or to a list."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        # cuDNN would first move all of a recurrent layer's weights into one block of memory.
        before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
        try:
            with _ExportListener(self), self:
                yield
        finally:
            torch.backends.cudnn.enabled = before


class _ExportListener(EagerMode):
    def __init__(self, mode: OperatorMode) -> None:
        super().__init__()
        self._mode = mode

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _EXPORTS:
            self._mode.exported(args[0])
        return func(*args, **(kwargs or {}))


class DataFlow(OperatorMode):
    """Follows stored tensors and samples from operator to operator.

    Attributes
    ----------
    bits
        The bit that stands for each stored tensor in `sources`.
    read, escaped, handed_out
        The sources of what any operator took, of what became a Python value, and of what went out as a whole array.
    used, written
        The sources of what took part in a use, and of what was changed in place.
    branched
        Whether Python saw a value that depends on the samples, so that other samples may take another way.
    outside
        The tensors that were read, and that are neither stored nor samples nor results.
    row_sums
        The sources and the size of each signal that was summed along its last axis.
    opaque
        The operators that took weights in an object that is no tensor.
    """

    def __init__(self) -> None:
        super().__init__()
        self.bits: dict[StoredTensor, int] = {}
        self.uses: dict[Any, Use] = {}
        self.read = self.escaped = self.handed_out = self.used = self.written = 0
        self.branched = False
        self.outside: list[torch.Tensor] = []
        self.row_sums: dict[tuple[int, int], int] = {}
        self.opaque: set[str] = set()
        self._next_bits = (1 << place for place in count())
        self._memories: WeakKeyDictionary[Any, _Memory] = WeakKeyDictionary()
        self._unstrided: dict[int, tuple[torch.Tensor, _Memory]] = {}

    def follow(self, stored: StoredTensor, tensor: torch.Tensor) -> None:
        """The module holds `tensor` in place of the stored one."""
        bit = self.bits.setdefault(stored, next(self._next_bits))
        memory = self._memory(tensor, _Memory(bit))
        memory.views[_view(tensor)] = Expression(tensor.shape, tensor.dtype, bit, value=tensor, stored=stored)
        memory.kept.append(memory.views[_view(tensor)])

    def follow_samples(self, inputs: Any) -> None:
        for tensor in parts_of(inputs, torch.Tensor):
            self._memory(tensor, _Memory()).signal = True

    def sources_of(self, outputs: Any) -> int:
        """The stored tensors and the uses that the outputs may have been computed from."""
        return _union(self._memory(each) for each in parts_of(outputs, torch.Tensor)) | self.escaped

    def exported(self, tensor: torch.Tensor) -> None:
        self._escape(memory := self._memory(tensor))
        self.handed_out |= 0 if memory.signal or tensor.ndim < 2 else memory.sources

    def _escape(self, memory: _Memory) -> None:
        self.escaped |= memory.sources
        self.read |= memory.sources
        self.branched |= memory.signal

    def _memory(self, tensor: torch.Tensor, new: _Memory | None = None) -> _Memory:
        strided = has_memory(tensor)
        known = (
            self._memories.get(tensor.untyped_storage()) if strided else self._unstrided.get(id(tensor), (0, None))[1]
        )
        if known is None:
            known = new or _Memory(outside=True)
            if strided:
                self._memories[tensor.untyped_storage()] = known
            else:
                self._unstrided[id(tensor)] = tensor, known
            if new is None and tensor.numel() > 1:
                self.outside.append(tensor)
        return known

    def _describe(self, tensor: torch.Tensor) -> SignalArgument | Expression:
        memory, view = self._memory(tensor), _view(tensor)
        if memory.signal:
            return SignalArgument(torch.Size() if tensor.is_nested else tensor.shape, memory.sources)
        if view not in memory.views:
            parts = {"parts": list(dict.fromkeys([*memory.parts, *memory.views.values()]))}
            memory.views[view] = Expression(
                tensor.shape, tensor.dtype, memory.sources, None, parts, value=tensor, outside=memory.outside
            )
            memory.kept.append(memory.views[view])
        return memory.views[view]

    def heard(self, operator: Any, arguments: dict[str, Any], tensors: list[torch.Tensor], call: Any) -> Any:
        name = operators.name_of(operator)
        if operators.reads_only_shapes(operator):
            tensors, arguments = [], {}
        memories = [self._memory(each) for each in tensors]
        sources, signal = _union(memories), any(each.signal for each in memories)
        constant = any(not each.signal and (each.sources or each.outside) for each in memories)
        described = mapped(arguments, torch.Tensor, self._describe) if constant or not signal else {}
        use = self._use(operator, described) if constant and (signal or name in _WEIGHING) else None
        if signal:
            sources |= self._row_sum(name, arguments, sources)
            if operator.namespace != "profiler" and parts_of(arguments, torch.ScriptObject):
                self.opaque.add(name)
        if use:
            use.recurs |= bool(sources & use.bit)
            self.used |= _union(parts_of(described, Expression))
            sources |= use.bit
        self.read |= sources if name not in operators.MOVES or signal else 0
        table = self._table(operator, arguments, use) if signal else None
        pointwise = _pointwise_uses(operator, memories, use) if signal else frozenset()
        in_place = parts_of([arguments.get(each) for each in operators.written_names(operator)], torch.Tensor)
        # Such as `unsqueeze_`, which changes no number.
        written = [] if torch.Tag.inplace_view in operator.tags else in_place
        for tensor in written:
            self._before_write(self._memory(tensor))
        output = call()
        results = parts_of(output, torch.Tensor)
        if (tensors and not results and not in_place) or _has_shape_by_value(operator, tensors):
            self._escape(_Memory(sources, signal))
        repeatable = bool(tensors) and not use and torch.Tag.nondeterministic_seeded not in operator.tags
        outside = not signal and any(each.outside for each in memories)
        for place, tensor in enumerate([*results, *in_place]):
            memory = self._memory(tensor, _Memory(sources, signal, outside, pointwise=pointwise, table=table))
            if any(tensor is each for each in written):
                memory.sources, memory.pointwise, memory.table = memory.sources | sources, pointwise, table
                memory.signal |= signal
                memory.parts = [*memory.parts, *(each for key, each in memory.views.items() if key != _view(tensor))]
                memory.views = {}
            if not memory.signal and repeatable:
                memory.views[_view(tensor)] = Expression(
                    tensor.shape, tensor.dtype, sources, operator, described, place
                )
            elif not memory.signal and tensors and not use:
                memory.parts += parts_of(described, Expression)
        return output

    def _use(self, operator: Any, described: dict[str, Any]) -> Use:
        key = operator, *(each.signature for each in parts_of(described, Expression))
        key += (*(name for name, each in described.items() if isinstance(each, SignalArgument)),)
        if key not in self.uses:
            self.uses[key] = Use(operator, described, next(self._next_bits))
        return self.uses[key]

    def _row_sum(self, name: str, arguments: Mapping[str, Any], sources: int) -> int:
        """A bit for a sum along the last axis, which tells it from a sum that comes before a layer. Else 0."""
        if name != "sum" or list(arguments.get("dim") or ()) not in ([-1], [arguments["self"].ndim - 1]):
            return 0
        return self.row_sums.setdefault((sources, arguments["self"].numel()), next(self._next_bits))

    def _table(self, operator: Any, arguments: dict[str, Any], use: Use | None) -> tuple[Use, Expression] | None:
        """Follow looked-up codes up to their scale, since a zero point may be subtracted only from the rows."""
        name, tensors = operators.name_of(operator), parts_of(arguments, torch.Tensor)
        if use and name in operators.LOOKUPS and isinstance(table := next(iter(use.arguments.values())), Expression):
            column = {"self": table, "dim": 1}
            if len(table.shape) == 1:
                table = Expression(
                    torch.Size([*table.shape, 1]), table.dtype, table.sources, torch.ops.aten.unsqueeze.default, column
                )
            return use, table
        tables = [memory.table for memory in map(self._memory, tensors) if memory.signal]
        if not all(tables) or name not in {"to_copy", "add", "sub", "mul", "div"} | operators.UNPACKINGS:
            return None
        lookup, table = max(filter(None, tables), key=lambda each: each[1].size)
        if any(not self._memory(each).signal and each.numel() > table.shape[-1] for each in tensors):
            return None
        whole = mapped(arguments, torch.Tensor, lambda each: (self._memory(each).table or (0, self._describe(each)))[1])
        parents: list[Expression] = parts_of(whole, Expression)
        if table.name in ("mul", "div") or not any(map(_holds_codes, parents)):
            return None
        dtype = arguments.get("dtype") or max((each.dtype for each in parents), key=lambda each: each.is_floating_point)
        table = Expression(table.shape, dtype, _union(parents), operator, whole)
        lookup.arguments = lookup.arguments | {next(iter(lookup.arguments)): table}
        return lookup, table

    def _before_write(self, memory: _Memory) -> None:
        while memory.kept:
            each = memory.kept.pop()
            assert each.value is not None
            each.value = each.value.clone()
            self.written |= each.sources if each.stored else 0


def _pointwise_uses(operator: Any, memories: list[_Memory], use: Use | None) -> frozenset[Use]:
    """Those that the result of a call on signals holds. If the call sums or multiplies them, they are told so."""
    name, earlier = operators.name_of(operator), frozenset().union(*(each.pointwise for each in memories))
    if name in _ARITHMETIC:
        matrices = use and any(len(each.shape) > 1 for each in parts_of(use.arguments, Expression))
        return earlier | {use} if use and matrices else earlier
    of_signals = name in _WEIGHING and sum(each.signal for each in memories) > 1 + name.startswith(("add", "badd"))
    for each in earlier:
        each.summed |= name in operators.SUMS
        each.multiplied |= of_signals
    return frozenset()


def _holds_codes(expression: Expression) -> bool:
    return operators.is_code_type(expression.dtype) or any(map(_holds_codes, expression.carried))


def _has_shape_by_value(operator: Any, tensors: list[torch.Tensor]) -> bool:
    if operators.name_of(operator) == "index":
        return any(each.dtype == torch.bool for each in tensors[1:])
    return torch.Tag.dynamic_output_shape in operator.tags


def _view(tensor: torch.Tensor) -> tuple:
    return (tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()) if has_memory(tensor) else ()


def _union(parts: Any) -> int:
    sources = 0
    for each in parts:
        sources |= each.sources
    return sources
