"""What `torch.compile`, `torch.export` and `torch.jit.freeze` make of a module."""

from typing import Any

import torch
from torch import fx, nn

from unscathed.engines.torch.calling import Calling
from unscathed.engines.torch.weights.operators import argument_names
from unscathed.support.errors import InputError


def as_module(given: Any) -> Any:
    """The module in a compiled or an exported one. Anything else is returned as it is."""
    if isinstance(given, torch.export.ExportedProgram):
        given = given.module()
    while isinstance(given, nn.Module) and "_orig_mod" in given._modules:
        given = given._modules["_orig_mod"]
    for layer in given.modules() if isinstance(given, nn.Module) else ():
        if not hasattr(layer, "training"):
            raise InputError(
                "torch.jit.freeze has turned the module's weights into constants, which no fault can reach. "
                "Pass the module as it was before."
            )
        for node in layer.graph.nodes if isinstance(layer, fx.GraphModule) else ():
            _refuse_training(node)
    return given


def _refuse_training(node: fx.Node) -> None:
    if hasattr(node.target, "overloadpacket"):
        arguments = dict(zip(argument_names(node.target), node.args, strict=False)) | dict(node.kwargs)
        drops = arguments.get("train") and (arguments.get("p") or arguments.get("dropout"))
        if drops or (arguments.get("training") and arguments.get("running_mean")):
            raise InputError(
                f"the module was exported in training mode, and its {node.name} stays in that. Call eval() before "
                "torch.export.export, or move_exported_model_to_eval after it."
            )


def is_exported(module: Any) -> bool:
    """Whether this is the graph that `torch.export` or pt2e has made of a whole module."""
    return isinstance(module, fx.GraphModule) and hasattr(module, "_in_spec")


def fixed_batch(module: Any, time_first: bool) -> int | None:
    """The number of samples in each call, for a graph that was exported without a free batch size."""
    if not is_exported(module):
        return None
    examples = (node.meta.get("val") for node in module.graph.nodes if node.op == "placeholder")
    first = next((each for each in examples if isinstance(each, torch.Tensor) and each.ndim > time_first), None)
    return size if first is not None and isinstance(size := first.shape[int(time_first)], int) else None


def check_batches(module: nn.Module, calling: Calling, samples: int) -> None:
    size = fixed_batch(module, calling.time_first)
    if size and (samples % size or calling.batch_size != size):
        raise InputError(
            f"the module was exported for batches of exactly {size} samples, and cannot take {samples:,} in calls of "
            f"{calling.batch_size}. Export it with dynamic_shapes=({{0: torch.export.Dim.AUTO}},)."
        )
