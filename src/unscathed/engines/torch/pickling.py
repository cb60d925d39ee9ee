"""Sending a user's module to another process."""

import io
from pickle import PicklingError
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn


def pickled(value: Any) -> bytes:
    """For `torch.load`. Pickle alone would turn a view of a weight into a copy."""
    import cloudpickle

    class ModulePickler(cloudpickle.Pickler):
        def reducer_override(self, each: Any) -> Any:
            # An eager int8 convolution pickles only its weights, and comes back without the rest of a module.
            if isinstance(each, nn.Module) and "_packed_params" in vars(each):
                return object.__new__, (type(each),), vars(each), None, None, nn.Module.__setstate__
            return super().reducer_override(each)

    try:
        torch.save(value, content := io.BytesIO(), SimpleNamespace(__name__="cloudpickle", Pickler=ModulePickler))
    except Exception as error:
        raise PicklingError(f"{error}; a module that is named as file.py:function can be") from error
    return content.getvalue()
