"""Tracing a module with `torch.fx` into nodes whose edges show every dependence, in-place writes included."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx, nn

from unscathed.engines.torch.step import BinaryStep
from unscathed.engines.torch.weights.references import memory_of, tensors_in, writes_to


def _recorded(operation: Callable[[Any, Any], Any]) -> Callable[[fx.Proxy, Any], fx.Proxy]:
    return lambda proxy, other: proxy.tracer.create_proxy("call_function", operation, (proxy, other), {})


class _Proxy(fx.Proxy):
    """Records `x += y` as a write. A plain proxy records `x = x + y`, which other names for `x` do not see."""

    __iadd__ = _recorded(operator.iadd)
    __isub__ = _recorded(operator.isub)
    __imul__ = _recorded(operator.imul)
    __itruediv__ = _recorded(operator.itruediv)
    __ifloordiv__ = _recorded(operator.ifloordiv)
    __imod__ = _recorded(operator.imod)
    __ipow__ = _recorded(operator.ipow)
    __iand__ = _recorded(operator.iand)
    __ior__ = _recorded(operator.ior)
    __ixor__ = _recorded(operator.ixor)

    def __getattr__(self, name: str) -> Any:
        if name == "data":
            raise NotImplementedError("a write through .data leaves no sign")
        return _Attribute(self, name)


class _Attribute(fx.proxy.Attribute, _Proxy):
    """Such as `x.T`, which can be written to as well."""


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return isinstance(module, BinaryStep) or super().is_leaf_module(module, name)

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)


def trace(module: nn.Module) -> list[fx.Node]:
    """The module's calls, in order. Raises where they cannot be traced."""
    return list(_Tracer().trace(module).nodes)


class InPlaceWrites:
    """Watches nodes run in order, and makes whatever reads a tensor after a write depend on that write.

    A write that edges cannot show, such as one to a slice of a tensor that is read later, raises an error.

    Attributes
    ----------
    nodes
        Those that overwrite their first argument and return it. Given a copy of it, they change no other value.
    """

    def __init__(self, values: dict[fx.Node, Any]) -> None:
        self.nodes: set[fx.Node] = set()
        self._values = values

    @contextmanager
    def by(self, node: fx.Node) -> Iterator[None]:
        """Within the block, `node` runs and its result is put into the values."""
        given = [tensor for each in node.all_input_nodes for _, tensor in tensors_in(self._values[each])]
        before = list(map(writes_to, given))
        yield
        written = [tensor for tensor, count in zip(given, before, strict=True) if writes_to(tensor) != count]
        if written:
            self._redirect(node, written)

    def _redirect(self, node: fx.Node, written: list[torch.Tensor]) -> None:
        first: Any = node.args[0] if node.args else None
        target = self._values.get(first) if isinstance(first, fx.Node) else None
        if self._values[node] is not target or any(tensor is not target for tensor in written) or "out" in node.kwargs:
            raise NotImplementedError("a call writes to another tensor than its first argument and result")
        self.nodes.add(node)
        memory = memory_of(written[0])
        for earlier, value in self._values.items():
            if earlier is node or all(memory_of(tensor) != memory for _, tensor in tensors_in(value)):
                continue
            later = [user for user in earlier.users if user not in self._values]
            if earlier.op == "get_attr" or (later and value is not target):
                raise NotImplementedError("a call writes to a stored tensor, or to a view of one that is read later")
            for user in later:
                user.replace_input_with(earlier, node)
