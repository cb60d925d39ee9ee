"""Giving a module other codes than those that its forward pass computes from a stored tensor.

A quantiser would round a fault in its float master away, or choose another scale because of it. So the module gets
the master in a wrapper, which goes along with the operators up to the one that makes the codes. It replaces that
one's result.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch

from unscathed.engines.tensors import substitute
from unscathed.engines.torch.weights import operators
from unscathed.engines.torch.weights.handles import WeightHandle
from unscathed.engines.torch.weights.operators import mapped


class CodePath(NamedTuple):
    """The operators from a master to its codes, each by its name and the shape of its result.

    The last one's result is `offset` + `scale` × codes. `order` takes codes from the group's order to that result's.
    Where it `joins` two roundings, as a sign and a mask, only its whole numbers tell it from a product for the scale.
    """

    steps: tuple[tuple[str, torch.Size], ...]
    scale: Any = 1.0
    offset: Any = 0.0
    order: torch.Tensor | None = None
    joins: bool = False


def changes_nothing(operator: Any, before: torch.Size, after: torch.Size) -> bool:
    """Whether the result is the argument again. Autograd and copies add such calls, so they are no steps of a path."""
    return operators.name_of(operator) in ("detach", "alias", "clone", "view") and before == after


@dataclass(eq=False)
class Replacement:
    """What takes the place of the result at the end of the `steps`.

    It is `begun` once an operator has computed with the master, and `used` once that has led to the end.
    """

    steps: tuple[tuple[str, torch.Size], ...]
    result: torch.Tensor
    joins: bool
    begun: bool = False
    used: bool = False


class Intercepted(torch.Tensor):
    """A master, or what the first `done` steps of its path have made of it."""

    tensor: torch.Tensor
    replacement: Replacement
    done: int

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, tensor: torch.Tensor, replacement: Replacement, done: int = 0) -> "Intercepted":
        self = torch.Tensor._make_wrapper_subclass(
            cls, tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
        )
        self.tensor, self.replacement, self.done = tensor, replacement, done
        return self

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        # Binary networks often put the signs in place of the master.
        passed = isinstance(value, Intercepted)
        self.tensor, self.done = (value.tensor, value.done) if passed else (value, len(self.replacement.steps))  # type: ignore[attr-defined]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        wrapped: list[Intercepted] = []

        def unwrapped(each: Intercepted) -> torch.Tensor:
            wrapped.append(each)
            return each.tensor

        plain_args, plain_kwargs = mapped(args, cls, unwrapped), mapped(kwargs, cls, unwrapped) if kwargs else {}
        output, name = func(*plain_args, **plain_kwargs), operators.name_of(func)

        def carried(result: torch.Tensor) -> torch.Tensor:
            changed = next((each for each in wrapped if each.tensor is result), None)
            for each in sorted(wrapped, key=lambda each: -each.done):
                steps = each.replacement.steps
                if changed is None and changes_nothing(func, each.shape, result.shape):
                    return cls(result, each.replacement, each.done)
                each.replacement.begun = True
                if steps[each.done : each.done + 1] != ((name, result.shape),):
                    continue
                if each.done < len(steps) - 1:
                    return cls(result, each.replacement, each.done + 1) if changed is None else changed
                if result.dtype != each.replacement.result.dtype:
                    # Such as the mask that a fused quantiser returns for its gradient.
                    continue
                if each.replacement.joins and result.remainder(1).any():
                    continue
                each.replacement.used = True
                # A result that is a view lies in the master's own memory.
                result = result if operators.written_names(func) else torch.empty_like(result)
                result.copy_(each.replacement.result)
                break
            return result if changed is None else changed

        return mapped(output, torch.Tensor, carried)


@dataclass(frozen=True, eq=False)
class ComputedHandle(WeightHandle):
    """Codes that exist only within the forward pass. `like` is the stored tensor that they are computed from.

    Attributes
    ----------
    codes
        The undamaged codes, with those of any pruned weights.
    dtype
        Of the result that they replace.
    falling
        Where a larger master gives a smaller code, if anywhere.
    """

    patchable: ClassVar[bool] = False

    path: CodePath = CodePath(())  # noqa: RUF009
    codes: torch.Tensor = None  # type: ignore[assignment]
    dtype: torch.dtype = torch.float32
    falling: torch.Tensor | None = None

    @property
    def trainable(self) -> bool:
        return super().trainable and self.codes.shape == self.like.shape

    @property
    def whole_shape(self) -> torch.Size:
        return self.codes.shape

    def real(self, values: torch.Tensor) -> torch.Tensor:
        steps, scale, offset, order, joins = self.path
        result = values.detach().cpu()
        result = result if self.kept is None else self.codes.reshape(-1).index_copy(0, self.kept, result)
        result = (result if order is None else result[order]).view(steps[-1][1]) * scale + offset
        master = self.like.detach().to(values.device)
        tensor = Intercepted(master, Replacement(steps, result.to(values.device, self.dtype), joins))
        if not values.requires_grad:
            return tensor
        # The quantiser's own estimator takes gradients to the master. They go on to the codes from there.
        return substitute(
            self.spread(values), tensor, None if self.falling is None else 1 - 2.0 * self.falling.to(values.device)
        )
