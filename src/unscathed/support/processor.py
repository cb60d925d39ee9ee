"""The processor that Numba compiles for."""

from numba.core import codegen, config

_FEATURES = (codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")


def has_feature(name: str) -> bool:
    """Whether kernels may use the instructions that LLVM knows by this name, such as "avx2"."""
    return f"+{name}" in _FEATURES
