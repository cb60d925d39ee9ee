"""How a tensor that no sample affects follows from the stored ones, in a form that can be computed again."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from unscathed.engines.torch.weights import operators
from unscathed.engines.torch.weights.operators import mapped, parts_of
from unscathed.engines.torch.weights.stored import StoredTensor


@dataclass(eq=False, repr=False)
class Expression:
    """One result of an `operator`, or else a tensor whose `value` is kept.

    Attributes
    ----------
    sources
        One bit for each stored tensor that it was computed from.
    arguments
        By name, with an expression for each tensor. A kept value has the "parts" that were written into it.
    result
        Its place among the tensors that the operator returns, and then those that it changes in place.
    stored, outside
        Whether a kept value is one of the module's tensors, or came from where no operator was seen to make it.
    """

    shape: torch.Size
    dtype: torch.dtype
    sources: int
    operator: Any = None
    arguments: dict[str, Any] = field(default_factory=dict)
    result: int = 0
    value: torch.Tensor | None = None
    stored: StoredTensor | None = None
    outside: bool = False

    def __post_init__(self) -> None:
        self.name = operators.name_of(self.operator) if self.operator else ""
        self.parents: list[Expression] = parts_of(self.arguments, Expression)
        self._data = self._data_parents()
        sizes = [each.size for each in self._data]
        total = sum(sizes) if self.name in operators.MOVES or not self.name else max(sizes, default=0)
        # How many stored numbers it can hold at most. A scale that is broadcast holds few.
        self.size: int = self.shape.numel() if self.stored else min(self.shape.numel(), total)
        # The same for the same steps from the same tensors, as in each pass of a loop over time.
        settings = [each for each in self.arguments.values() if isinstance(each, int | float)]
        self.signature: int = hash(
            (self.name, self.shape, self.result, id(self.stored), *settings, *(each.signature for each in self._data))
        )

    def _data_parents(self) -> list["Expression"]:
        if self.name in operators.MOVES or operators.is_quantiser(self.operator) if self.name else False:
            return parts_of(next(iter(self.arguments.values())), Expression)
        unread = ("out", "self") if self.name == "copy" else ("out",)
        # Positions hold no weights, while a mask that is made from them does, as in `codes[w > 0] = 1`.
        return [
            each
            for name, value in self.arguments.items()
            for each in parts_of(value, Expression)
            if name not in unread and (name not in ("index", "indices") or each.dtype == torch.bool)
        ]

    @cached_property
    def carried(self) -> list["Expression"]:
        """The arguments whose weights it holds. The others are scales, zero points, masks or positions."""
        holding = list(dict.fromkeys(each for each in self._data if each.size))
        if len(holding) < 2 or self.name in operators.MOVES or not self.name:
            return holding
        largest = [each for each in holding if each.size == max(each.size for each in holding)]
        return [each for each in largest if len(largest) < 2 or each.rank == max(each.rank for each in largest)]

    @cached_property
    def rank(self) -> tuple[bool, bool]:
        """Of two tensors of one size that meet, the weight is the one that is no mask, or else the one that learns."""
        if self.stored:
            return not is_mask(self.stored.tensor), self.stored.is_parameter or operators.is_code_type(self.dtype)
        return max(each.rank for each in self.carried)

    def computed(self, value_of: Callable[["Expression"], torch.Tensor]) -> torch.Tensor:
        """Run the operator again, on other values and without changing them."""
        arguments, written = mapped(self.arguments, Expression, value_of), operators.written_names(self.operator)
        arguments |= {name: mapped(arguments[name], torch.Tensor, torch.clone) for name in written if name in arguments}
        if self.name in ("view", "unsafe_view", "reshape_alias") and "size" in arguments:
            # Other values may lie in memory in another order.
            return arguments["self"].reshape(self.shape)
        results = self.operator(**arguments), [arguments.get(name) for name in written]
        return parts_of(results, torch.Tensor)[self.result]


def is_mask(tensor: torch.Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.is_quantized:
        return False
    # The first few numbers settle it for most tensors.
    return all(bool(((each == 0) | (each == 1)).all()) for each in (tensor.reshape(-1)[:64].float(), tensor.float()))


def ordered(last: Expression, parents_of: Callable[[Expression], list[Expression]]) -> list[Expression]:
    """`last` and all that it follows from, each after its parents."""
    done: dict[Expression, None] = {}
    waiting = [last]
    while waiting:
        if missing := [each for each in parents_of(waiting[-1]) if each not in done]:
            waiting += reversed(missing)
        else:
            done[waiting.pop()] = None
    return list(done)


class Derivation:
    """The steps by which one stored tensor becomes an `operand`, from `steps[0]`, which is that tensor.

    Some expressions may be `given` other values than they had in the run.
    """

    def __init__(
        self, operand: Expression, source: Expression, given: Mapping[Expression, torch.Tensor] | None = None
    ) -> None:
        self.operand, self.source, self.given = operand, source, given
        steps = {source: None}
        for each in ordered(operand, lambda each: each.carried):
            if any(parent in steps for parent in each.carried):
                steps[each] = None
        self.steps = list(steps)
        self._values: dict[Expression, torch.Tensor] = dict(given or {})

    def value(self, expression: Expression) -> torch.Tensor:
        """What it was in the run."""
        known = self._values
        if expression in known:
            return known[expression]
        for each in ordered(expression, lambda each: each.parents if each.operator and each not in known else []):
            if each not in known:
                known[each] = each.computed(known.__getitem__) if each.value is None else each.value
        return known[expression]

    def value_with(self, expression: Expression, given: Mapping[Expression, torch.Tensor]) -> torch.Tensor:
        """What it would be if some steps had other values. Scales stay as they were, also those made from weights."""
        values = {step: each.to(step.dtype) for step, each in given.items()}
        for step in self.steps[: self.steps.index(expression) + 1]:
            if step not in values and step.operator and any(parent in values for parent in step.carried):
                values[step] = step.computed(lambda each: values[each] if each in values else self.value(each))
        return values[expression] if expression in values else self.value(expression)

    def before(self, step: Expression) -> list[Expression]:
        """The arguments of a step that are steps too."""
        return [each for each in step.carried if each in self.steps]


def derivations(operand: Expression) -> list[Derivation]:
    """One for each stored tensor whose numbers the operand holds."""
    return [Derivation(operand, each) for each in ordered(operand, lambda each: each.carried) if each.stored]
