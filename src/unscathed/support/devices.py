"""Where torch computes."""

import re

from unscathed.support.errors import InputError


def check_device(name: str) -> None:
    """Refuse a device that is not there. Only asking for a GPU imports torch."""
    if not re.fullmatch(r"cpu|cuda(:\d+)?", str(name)):
        raise InputError(f'unknown device "{name}". Choose from: cpu, cuda, cuda:N.')
    if name != "cpu":
        import torch

        if int(name.partition(":")[2] or 0) >= torch.cuda.device_count():
            raise InputError(
                f'device "{name}" is not available: PyTorch {torch.__version__} sees '
                f"{torch.cuda.device_count()} CUDA GPUs. "
                "Use --device cpu, or a CUDA build of PyTorch on a machine with one."
            )
