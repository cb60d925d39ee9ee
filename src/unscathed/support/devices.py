"""Where torch computes: that the device is there, that single precision is single, and that memory suffices."""

import re
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from unscathed.support.errors import InputError

# PyTorch, cuBLAS, cuDNN and the CPU's allocator each say it their own way, most with a plain RuntimeError.
_OUT_OF_MEMORY = re.compile(r"out of memory|_STATUS_\w*ALLOC\w*_FAILED|can't allocate memory|not enough memory")
_REDUCED = ("tf32", "bf16")


def kind_of_device(name: str) -> str:
    """The name without the number of a GPU: "cpu" or "cuda"."""
    if not re.fullmatch(r"cpu|cuda(:\d+)?", str(name)):
        raise InputError(f'unknown device "{name}". Choose from: cpu, cuda, cuda:N.')
    return name.partition(":")[0]


def has_device(name: str) -> bool:
    """Whether this machine has the device. Only asking for a GPU imports torch, and that opens no CUDA context."""
    if kind_of_device(name) == "cpu":
        return True
    import torch

    return int(name.partition(":")[2] or 0) < torch.cuda.device_count()


def check_device(name: str) -> None:
    """Refuse a device that is not there."""
    if not has_device(name):
        import torch

        raise InputError(
            f'device "{name}" is not available: PyTorch {torch.__version__} sees '
            f"{torch.cuda.device_count()} CUDA GPUs. "
            "Use --device cpu, or a CUDA build of PyTorch on a machine with one."
        )


def raise_if_out_of_memory(error: BaseException) -> None:
    """For code that takes an error as an answer, such as "this shape does not fit". Lack of memory is none."""
    if isinstance(error, MemoryError):
        raise error
    if not isinstance(error, RuntimeError):
        return
    if _OUT_OF_MEMORY.search(str(error)) or type(error).__name__ == "OutOfMemoryError":
        on_cpu = "CPUAllocator" in str(error)
        raise MemoryError(
            f"{'this machine' if on_cpu else 'the GPU'} is out of memory ({str(error).partition('.')[0].strip()}). "
            "Give the data in smaller batches, or a module a smaller batch_size. Otherwise, "
            + ("use fewer --jobs" if on_cpu else "stop other programs on the GPU, or use --device cpu and a new --out")
        ) from error


@contextmanager
def naming_out_of_memory() -> Iterator[None]:
    """Turn each way in which torch runs out of memory into a MemoryError that names the remedy."""
    try:
        yield
    except RuntimeError as error:
        raise_if_out_of_memory(error)
        raise


class _FullPrecision:
    """Torch's settings of precision belong to the process. The first block to begin changes them, the last restores."""

    def __init__(self) -> None:
        self._lock, self._restore = threading.Lock(), ExitStack()
        self._blocks: Counter[str] = Counter()

    def begin(self, kind: str) -> None:
        with self._lock:
            if not self._blocks[kind]:
                _switch_off_reduced_precision(kind, self._restore)
            self._blocks[kind] += 1

    def end(self, kind: str) -> None:
        with self._lock:
            self._blocks[kind] -= 1
            if not self._blocks.total():
                self._restore.close()


def _switch_off_reduced_precision(kind: str, restore: ExitStack) -> None:
    import torch

    backends: Any = torch.backends
    operations = [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    if kind == "cuda":
        operations += [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    before = [(each, each.fp32_precision) for each in operations]
    if not any(precision in _REDUCED for _, precision in before):
        return
    for each, precision in before:
        restore.callback(_set_precision, each, precision)
    if kind == "cuda":
        # Torch has older switches for the same, and reading one raises where it disagrees with the newer.
        with suppress(RuntimeError):
            if (matmul := torch.get_float32_matmul_precision()) != "highest":
                restore.callback(torch.set_float32_matmul_precision, matmul)
                torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            restore.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = False
    for each in operations:
        if each.fp32_precision in _REDUCED:
            each.fp32_precision = "ieee"


def _set_precision(operation: Any, precision: str) -> None:
    # "none" follows the backend's setting, as the operation may have done before.
    for value in ("none", precision):
        if operation.fp32_precision != precision:
            operation.fp32_precision = value


_full_precision = _FullPrecision()


@contextmanager
def computing_on(device: object) -> Iterator[None]:
    """Compute float32 as float32, and not as TF32 or bfloat16. The user's settings come back afterwards.

    Running out of memory in the block raises a MemoryError.
    """
    kind = str(device).partition(":")[0]
    _full_precision.begin(kind)
    try:
        with naming_out_of_memory():
            yield
    finally:
        _full_precision.end(kind)
