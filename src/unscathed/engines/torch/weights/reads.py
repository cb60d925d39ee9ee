"""Watching what a running module does with its weights."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch

from unscathed.engines.torch.eager import EagerMode
from unscathed.engines.torch.neurons.hooks import function_name
from unscathed.engines.torch.weights.handles import WeightHandle
from unscathed.engines.torch.weights.references import has_memory, memory_of, overlap, tensors_in

# Calls that turn a tensor's numbers into Python's.
_TO_PYTHON = frozenset(
    {"item", "tolist", "numpy", "array", "dlpack", "float", "int", "bool", "index", "equal", "allclose", "is_nonzero"}
)
# Calls that take only the shape, the type or the device of their second tensor.
_LIKE_SECOND = frozenset({"to", "type_as", "view_as", "reshape_as", "expand_as"})


class _Watcher(EagerMode):
    def note(self, read: list[torch.Tensor], made: list[torch.Tensor]) -> None:
        """A call computed with the numbers of `read`, and wrote those of `made`; of none, if they went to Python."""
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        name, made = function_name(func), [tensor for _, tensor in tensors_in(output)]
        read = [tensor for _, tensor in tensors_in((args, kwargs))]
        if name in ("setitem", "set") and output is None:
            made = read[:1]
        if name.startswith("new_") or name.endswith("_like") or not read:
            return output
        if made or name in _TO_PYTHON:
            self.note(read[:1] if name in _LIKE_SECOND else read, made)
        return output


class WeightReaders(_Watcher):
    """Records who reads the tensors that the lent module holds at this moment.

    Attributes
    ----------
    readers
        By the name of a group, the readers named in `by` that computed with it.
    """

    def __init__(self, handles: Mapping[str, WeightHandle]) -> None:
        super().__init__()
        self.readers: dict[str, set[Any]] = {name: set() for name in handles}
        self._reader: Any = None
        self._held: dict[int, list[tuple[str, torch.Tensor]]] = defaultdict(list)
        for name, handle in handles.items():
            for tensor in (home.get() for home in handle.homes):
                self._held[memory_of(tensor)].append((name, tensor))

    @contextmanager
    def by(self, reader: Any) -> Iterator[None]:
        self._reader = reader
        with self:
            yield

    def note(self, read: list[torch.Tensor], made: list[torch.Tensor]) -> None:
        for tensor in read:
            for name, held in self._held.get(memory_of(tensor), ()):
                if overlap(tensor, held):
                    self.readers[name].add(self._reader)


class LargestResult(_Watcher):
    """Records the `size` of the largest tensor that a call makes, other than a weight in another form."""

    def __init__(self, handles: Mapping[str, WeightHandle]) -> None:
        super().__init__()
        self.size = 0
        self._weights = {tuple(sorted(handle.like.shape)) for handle in handles.values()}

    def note(self, read: list[torch.Tensor], made: list[torch.Tensor]) -> None:
        for tensor in made:
            if tensor.numel() > self.size and has_memory(tensor) and memory_of(tensor) not in map(memory_of, read):
                self.size = self.size if tuple(sorted(tensor.shape)) in self._weights else tensor.numel()


class DataFlow(_Watcher):
    """Follows the tensors that `handles` hold at this moment, and every other that is read, from call to call.

    It cannot see into TorchScript or a compiled extension, whose results look like tensors from elsewhere.
    """

    def __init__(self, handles: Mapping[str, WeightHandle]) -> None:
        super().__init__()
        # A source is the name of a group, or a place in `_others`. Views have one storage, and so the same sources.
        self._sources: WeakKeyDictionary[Any, frozenset[str | int]] = WeakKeyDictionary()
        self._sparse: dict[int, tuple[torch.Tensor, frozenset[str | int]]] = {}
        self._others: list[torch.Tensor] = []
        self._in_python: frozenset[str | int] = frozenset()
        for name, handle in handles.items():
            for home in handle.homes:
                self._add(home.get(), frozenset({name}))

    def _known(self, tensor: torch.Tensor) -> frozenset[str | int]:
        if has_memory(tensor):
            return self._sources.get(tensor.untyped_storage(), frozenset())
        return self._sparse.get(id(tensor), (tensor, frozenset()))[1]

    def _add(self, tensor: torch.Tensor, sources: frozenset[str | int]) -> None:
        sources |= self._known(tensor)
        if has_memory(tensor):
            self._sources[tensor.untyped_storage()] = sources
        else:
            self._sparse[id(tensor)] = tensor, sources

    def _sources_of(self, tensors: list[torch.Tensor]) -> frozenset[str | int]:
        for tensor in tensors:
            if not self._known(tensor):
                self._add(tensor, frozenset({len(self._others)}))
                self._others.append(tensor)
        return frozenset().union(*map(self._known, tensors))

    def note(self, read: list[torch.Tensor], made: list[torch.Tensor]) -> None:
        sources = self._sources_of(read)
        for tensor in made:
            self._add(tensor, sources)
        if not made:
            self._in_python |= sources

    def behind(self, output: Any) -> tuple[set[str], list[torch.Tensor]]:
        """The groups, and the other tensors, that `output` may have been computed from."""
        sources = self._sources_of([tensor for _, tensor in tensors_in(output)]) | self._in_python
        others = [tensor for place, tensor in enumerate(self._others) if place in sources]
        return {source for source in sources if isinstance(source, str)}, others
