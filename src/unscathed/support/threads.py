"""How many cores work may use, and spreading GIL-free kernels over them."""

import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import pairwise
from math import inf

from unscathed.support.errors import check_count

_limit: ContextVar[int | None] = ContextVar("threads", default=None)

# Below this, torch's threads gain nothing, and on a busy machine wait for each other a hundredfold.
_WORTH_TORCH_THREADS = 3e7


@cache
def cores() -> int:
    """The cores that CPU affinity, container quotas and NUMBA_NUM_THREADS leave to this process."""
    from joblib import cpu_count

    return min(cpu_count(), int(os.environ.get("NUMBA_NUM_THREADS", sys.maxsize)))


def count_jobs(jobs: int | None) -> int:
    if jobs is None:
        return available()
    check_count("jobs", jobs, 1, 4096)
    return jobs


def available() -> int:
    return _limit.get() or cores()


def for_torch(jobs: int | None, work: float = inf) -> int:
    """How many threads suit a torch call of `work` operations. Without `jobs`, at most torch's own setting."""
    torch = sys.modules.get("torch")
    if work < _WORTH_TORCH_THREADS or not torch:
        return 1
    return count_jobs(jobs) if jobs else min(available(), torch.get_num_threads())


@contextmanager
def limited(jobs: int | None, work: float = inf) -> Iterator[None]:
    """Hold our kernels and, if it is loaded, torch to `jobs` threads."""
    torch, wanted = sys.modules.get("torch"), for_torch(jobs, work)
    before = torch.get_num_threads() if torch else wanted
    token = _limit.set(count_jobs(jobs))
    if torch and before != wanted:
        torch.set_num_threads(wanted)
    try:
        yield
    finally:
        _limit.reset(token)
        if torch and before != wanted:
            torch.set_num_threads(before)


def spread(work: Callable[[int, int], object], size: int) -> None:
    """Call `work(start, stop)` on consecutive parts of range(size), one part a thread."""
    parts = min(available(), size)
    if parts <= 1:
        work(0, size)
        return
    first, *others = pairwise(size * part // parts for part in range(parts + 1))
    with ThreadPoolExecutor(parts - 1) as pool:
        futures = [pool.submit(work, *bounds) for bounds in others]
        work(*first)
        for future in futures:
            future.result()
