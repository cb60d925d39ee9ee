"""How many cores work may use, and spreading GIL-free kernels over them."""

import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import pairwise

from unscathed.support.errors import check_count

_limit: ContextVar[int | None] = ContextVar("threads", default=None)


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


@contextmanager
def limited(count: int) -> Iterator[None]:
    """Hold our kernels and, if it is loaded, torch to `count` threads."""
    token = _limit.set(count)
    torch = sys.modules.get("torch")
    before = torch.get_num_threads() if torch else count
    if torch and before != count:
        torch.set_num_threads(count)
    try:
        yield
    finally:
        _limit.reset(token)
        if torch and before != count:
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
