"""Where tasks run: on this machine's cores, or on a Dask cluster."""

import os
import re
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from math import inf
from queue import SimpleQueue
from typing import Any, Literal, Protocol

from unscathed.support import threads
from unscathed.support.devices import check_device
from unscathed.support.errors import InputError
from unscathed.support.progress import watching

# A task function takes what all tasks share, and one task.
Work = Callable[[Any, Any], Any]
# "inline" leaves the cores to the engine; "threads" suits kernels that release the GIL; "processes" the rest.
Spread = Literal["inline", "threads", "processes"]
_ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"], "1")


class Executor(Protocol):
    def map(self, work: Work, tasks: Iterable[Any]) -> Iterator[Any]:
        """The tasks' results, in the order that they finish."""


@dataclass(frozen=True)
class Execution:
    """How a campaign is run. None of it changes the damages."""

    jobs: int | None = None
    device: str = "cpu"
    scheduler: str | None = None
    shard: str | None = None

    def __post_init__(self) -> None:
        threads.count_jobs(self.jobs)
        check_device(self.device)
        _ = self.share

    @property
    def share(self) -> tuple[int, int]:
        """This shard's number from 0, and the number of shards. Shard N is shard 0, so arrays may count from either."""
        match = re.fullmatch(r"(\d{1,9})/([1-9]\d{0,8})", self.shard or "0/1")
        if not match or int(match[1]) > int(match[2]):
            raise InputError(f'write a shard as I/N with I from 0 to N−1, or from 1 to N, not "{self.shard}".')
        return int(match[1]) % int(match[2]), int(match[2])

    def owns(self, number: int) -> bool:
        return number % self.share[1] == self.share[0]

    @contextmanager
    def executor(self, shared: Any, spread: Spread, work: float = inf) -> Iterator[Executor]:
        """`work` is the size of one run of the network, where that is known."""
        if self.scheduler:
            from unscathed.campaigns.executors.cluster import connect

            with connect(self.scheduler, shared) as cluster:
                yield cluster
            return
        from threadpoolctl import threadpool_limits

        jobs = threads.count_jobs(self.jobs)
        local = _Local(shared, 1 if spread == "inline" else jobs, spread == "processes")
        with threadpool_limits(1, "blas"), threads.limited(self.jobs if spread == "inline" else 1, work):
            try:
                yield local
            finally:
                local.close()


class _Stopped(Exception):
    pass


class _Local:
    """One thread a job takes tasks in turn. With `processes`, all but the first hand theirs to a worker.

    So this process works too, and a short campaign ends without waiting for workers to start.
    """

    def __init__(self, shared: Any, jobs: int, processes: bool) -> None:
        self._shared, self._jobs, self._processes = shared, jobs, processes
        self._pool: Any = None
        self._closed, self._handing = threading.Event(), threading.Lock()

    def map(self, work: Work, tasks: Iterable[Any]) -> Iterator[Any]:
        waiting = list(tasks)[::-1]
        count = len(waiting)
        if self._jobs == 1 or count < 2:
            while waiting:
                with watching(None):
                    result = work(self._shared, waiting.pop())
                yield result
            return
        if self._processes and self._pool is None:
            from joblib.externals.loky import ProcessPoolExecutor

            start = (self._shared, os.getpid())
            self._pool = ProcessPoolExecutor(self._jobs - 1, initializer=_start_worker, initargs=start, env=_ONE_THREAD)
        finished: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
        for job in range(min(self._jobs, count)):
            serve = partial(self._serve, work, waiting, finished, self._processes and job > 0)
            threading.Thread(target=copy_context().run, args=(serve,), daemon=True).start()
        for _ in range(count):
            result, error = finished.get()
            if error:
                raise error
            yield result

    def _serve(self, work: Work, waiting: list[Any], finished: SimpleQueue, remote: bool) -> None:
        try:
            if remote:
                self._hand_over(_warm_up, work)
            with watching(self._stop_if_closed):
                while not self._closed.is_set():
                    try:
                        task = waiting.pop()
                    except IndexError:
                        return
                    result = self._hand_over(_in_worker, work, task) if remote else work(self._shared, task)
                    finished.put((result, None))
        except BaseException as error:
            finished.put((None, error))

    def _hand_over(self, *call: Any) -> Any:
        # The pool must not be shut down between accepting a call and passing it to a worker.
        with self._handing:
            self._stop_if_closed()
            future = self._pool.submit(*call)
            while not (future.running() or future.done()):
                time.sleep(0.0005)
        return future.result()

    def _stop_if_closed(self, *progress: object) -> None:
        if self._closed.is_set():
            raise _Stopped

    def close(self) -> None:
        self._closed.set()
        with self._handing:
            if self._pool:
                self._pool.shutdown(kill_workers=True)
                self._pool = None


_shared_in_worker: list[Any] = []


def _start_worker(shared: Any, parent: int) -> None:
    from joblib.externals.loky import process_executor

    _shared_in_worker.append(shared)
    # loky restarts a worker that grows by 300 MB, as leaking. Importing torch alone does that.
    process_executor._MAX_MEMORY_LEAK_SIZE = inf
    # Ctrl-C is the parent's to handle; if the parent is killed outright, the worker must not linger.
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def follow_parent() -> None:
        with suppress(OSError):
            while os.getppid() == parent:
                time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()


def _warm_up(work: Work) -> None:
    """Receiving `work` has imported its module."""


def _in_worker(work: Work, task: Any) -> Any:
    return work(_shared_in_worker[0], task)
