"""PyTorch's operators, such as `aten.mm`, sorted by what they do to the numbers of a weight."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

# The result holds numbers of the first argument, in other places.
MOVES = frozenset(
    {"view", "unsafe_view", "reshape_alias", "t", "transpose", "permute", "squeeze", "unsqueeze", "expand", "repeat"}
    | {"slice", "select", "split", "unsafe_split", "split_with_sizes", "unbind", "diagonal", "unfold", "cat", "stack"}
    | {"index", "index_select", "gather", "take", "flip", "roll", "constant_pad_nd", "tril", "triu", "diag_embed"}
    | {"clone", "detach", "alias", "lift_fresh"}
)
LOOKUPS = frozenset({"embedding", "embedding_bag", "embedding_bag_forward_only", "index", "index_select", "gather"})
# The places of the left and the right matrix among the arguments.
PRODUCTS = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "int_mm", "scaled_mm", "grouped_mm"), (0, 1)),
    **dict.fromkeys(("addmm", "addmm_activation", "baddbmm", "addbmm", "addmv", "sparse_addmm"), (1, 2)),
}
CONVOLUTIONS = frozenset({"convolution"})
# These place a stored matrix among the signals, and weigh nothing by it.
NO_PRODUCTS = frozenset({"cat", "stack", "index_put", "scatter", "slice_scatter", "select_scatter"})
SUMS = frozenset({"sum", "mean", "amax", "amin", "linalg_vector_norm"})
COMPARISONS = frozenset({"gt", "ge", "lt", "le"})
ROUNDINGS = frozenset({"round", "floor", "ceil", "trunc", "sign", "sgn", "signbit", "heaviside", "bucketize"})
UNPACKINGS = frozenset(
    {"bitwise_and", "and", "bitwise_right_shift", "rshift", "bitwise_left_shift", "lshift", "floor_divide", "remainder"}
)
CLAMPS = frozenset({"clamp", "clamp_min", "clamp_max", "minimum", "maximum", "hardtanh"})
_NUMBERS = frozenset({bool, int, float, type(None)})
PACKED_INT4 = "weight_int4pack_mm_for_cpu"


@cache
def name_of(operator: Any) -> str:
    """One name for an operator's overloads and its in-place form: "mul" for `aten.mul_.Scalar`."""
    return operator.overloadpacket.__name__.strip("_")


@cache
def argument_names(operator: Any) -> tuple[str, ...]:
    return tuple(argument.name for argument in operator._schema.arguments)


@cache
def written_names(operator: Any) -> tuple[str, ...]:
    """The arguments that the operator changes in place."""
    return tuple(each.name for each in operator._schema.arguments if each.alias_info and each.alias_info.is_write)


def is_quantiser(operator: Any) -> bool:
    """Whether one operator rounds floats to codes, perhaps giving them back as floats."""
    name = name_of(operator)
    return name.startswith(("fake_quant", "quantize_")) or name == "fused_moving_avg_obs_fq_helper"


@cache
def is_pointwise(operator: Any) -> bool:
    name = name_of(operator)
    overloads = (getattr(operator.overloadpacket, each) for each in operator.overloadpacket.overloads())
    return (
        any(torch.Tag.pointwise in each.tags for each in overloads)
        or name in {"to_copy", "copy", "where", "masked_fill"} | ROUNDINGS | UNPACKINGS | CLAMPS | COMPARISONS
        or name.startswith("dequantize")
        or is_quantiser(operator)
    )


def reads_only_shapes(operator: Any) -> bool:
    name = name_of(operator)
    return name.startswith("new_") or name.endswith("_like") or name in ("is_same_size", "assert_tensor_metadata")


def is_code_type(dtype: torch.dtype) -> bool:
    """Whether a tensor of this type holds codes that need a scale, rather than real numbers."""
    return not dtype.is_complex and (not dtype.is_floating_point or dtype.itemsize == 1)


def mapped(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """An operator's arguments or results, with `change` applied to each part of the type `kind`."""
    own = type(value)
    if own in _NUMBERS:
        return value
    if own is list or own is tuple:
        return own([mapped(part, kind, change) for part in value])
    if isinstance(value, kind):
        return change(value)
    return {key: mapped(part, kind, change) for key, part in value.items()} if isinstance(value, dict) else value


def parts_of(value: Any, kind: type) -> list[Any]:
    """The parts of an operator's arguments or results that are of the type `kind`."""
    found, waiting = [], [value]
    while waiting:
        if type(part := waiting.pop()) in _NUMBERS:
            continue
        if isinstance(part, dict | list | tuple):
            waiting += part.values() if isinstance(part, dict) else part
        elif isinstance(part, kind):
            found.append(part)
    return found[::-1]
