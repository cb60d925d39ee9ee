"""Intercepting the torch functions that a module calls, even if the user has compiled it."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from threading import Lock
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# The compiler's switch is one for all threads, so the first block turns it off and the last turns it back on.
_lock = Lock()
_blocks: set[object] = set()
_switch = ExitStack()


@contextmanager
def uncompiled() -> Iterator[None]:
    """Within the block, `torch.compile` is off."""
    block = object()
    try:
        with _lock:
            # Importing the compiler takes a second, and until that is done nothing has been compiled.
            if not _blocks and "torch._dynamo" in sys.modules:
                _switch.enter_context(torch.compiler.set_stance("force_eager"))
            _blocks.add(block)
        yield
    finally:
        with _lock:
            _blocks.discard(block)
            if not _blocks:
                _switch.close()


class EagerMode(TorchFunctionMode):
    """While such a mode is active, `torch.compile` is off: it would compile the mode into the module."""

    def __enter__(self) -> Any:
        self._uncompiled = uncompiled()
        self._uncompiled.__enter__()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._uncompiled.__exit__(None, None, None)
