"""Watching what a running module does with its weights."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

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
