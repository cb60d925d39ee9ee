"""Intercepting the torch functions that a module calls, even if the user has compiled it."""

import sys
from contextlib import ExitStack
from threading import Lock
from typing import Any, ClassVar

import torch
from torch.overrides import TorchFunctionMode


class EagerMode(TorchFunctionMode):
    """While such a mode is active, `torch.compile` is off: it would compile the mode into the module."""

    # The compiler's switch is one for all threads, so the first mode turns it off and the last turns it back on.
    _lock: ClassVar = Lock()
    _active: ClassVar[set[int]] = set()
    _switch: ClassVar = ExitStack()

    def __enter__(self) -> Any:
        with self._lock:
            # Importing the compiler takes a second, and until that is done nothing has been compiled.
            if not self._active and "torch._dynamo" in sys.modules:
                self._switch.enter_context(torch.compiler.set_stance("force_eager"))
            self._active.add(id(self))
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        with self._lock:
            self._active.discard(id(self))
            if not self._active:
                self._switch.close()
