"""A place for compiled kernels where Numba has none.

Numba keeps them beside the package or in the user's cache, and refuses to compile where it can write to
neither, as in a container with a read-only install and no home. Import this before defining any kernel.
"""

import atexit
import shutil
import tempfile

import numba


def _probe() -> None:
    """Never compiled: asking to cache it shows whether there is a place."""


try:
    numba.njit(cache=True)(_probe)
except RuntimeError:
    numba.config.CACHE_DIR = tempfile.mkdtemp(prefix="unscathed-kernels-")
    atexit.register(shutil.rmtree, numba.config.CACHE_DIR, ignore_errors=True)
