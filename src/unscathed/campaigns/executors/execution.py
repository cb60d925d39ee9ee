"""Where tasks run: on this machine's cores, or on a Dask cluster."""

import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from math import inf
from pickle import PicklingError
from queue import SimpleQueue
from typing import Any, Literal, Protocol

import cloudpickle

from unscathed.campaigns.executors.workers import OnGpu, Work, WorkerProcess
from unscathed.support import threads
from unscathed.support.devices import check_device, has_device, kind_of_device
from unscathed.support.errors import InputError
from unscathed.support.progress import log, watching

# "inline" leaves the cores to the engine; "threads" suits kernels that release the GIL; "processes" the rest.
Spread = Literal["inline", "threads", "processes"]


class Executor(Protocol):
    def map(self, work: Work, tasks: Iterable[Any], on_gpu: OnGpu | None = None) -> Iterator[Any]:
        """The tasks' results, in the order that they finish. A machine runs those `on_gpu` in one process."""


@dataclass(frozen=True)
class Execution:
    """How a campaign is run. None of it changes the damages."""

    jobs: int | None = None
    device: str = "cpu"
    scheduler: str | None = None
    shard: str | None = None

    def __post_init__(self) -> None:
        threads.count_jobs(self.jobs)
        # A cluster's GPUs are on its workers, which look for them when they get a task.
        (kind_of_device if self.scheduler else check_device)(self.device)
        _ = self.share

    @property
    def stand_in(self) -> str | None:
        """Where only the cluster has the device: the one that this process looks at the model on, for no result."""
        return "cpu" if self.scheduler and not has_device(self.device) else None

    @contextmanager
    def on_device(self, shared: Any) -> Iterator[Callable[[Work, Any], Any]]:
        """Gives `run(work, task)`, for single tasks. They run in this process if it has the device."""
        if self.stand_in is None:
            yield lambda work, task: work(shared, task)
            return
        with self.executor(shared, "inline") as cluster:
            yield lambda work, task: list(cluster.map(work, [task])).pop()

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
        with (
            threadpool_limits(1, "blas"),
            threads.limited(self.jobs if spread == "inline" else 1, work),
            closing(local),
        ):
            yield local


class _Stopped(Exception):
    pass


class _Local:
    """One thread a job takes tasks in turn. With `processes`, all but the first hand theirs to a worker each.

    So this process works too, and a short campaign ends without waiting for workers to start.
    """

    def __init__(self, shared: Any, jobs: int, processes: bool) -> None:
        self._shared, self._jobs, self._processes = shared, jobs, processes
        self._workers: list[WorkerProcess] = []
        self._closed = threading.Event()

    def map(self, work: Work, tasks: Iterable[Any], on_gpu: OnGpu | None = None) -> Iterator[Any]:
        # Each process that touches a GPU opens a CUDA context, which takes hundreds of megabytes there.
        own: list[Any] = []
        waiting: list[Any] = []
        for task in list(tasks)[::-1]:
            (own if self._processes and on_gpu and on_gpu(task) else waiting).append(task)
        count, useful = len(own) + len(waiting), bool(own) + len(waiting)
        if self._processes:
            self._start_workers(min(self._jobs, useful) - 1)
        if self._jobs == 1 or useful < 2:
            while own or waiting:
                with watching(None):
                    result = work(self._shared, (own or waiting).pop())
                yield result
            return
        finished: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
        for job in range(min(self._jobs, useful)):
            worker = self._workers[job - 1] if self._workers and job else None
            serve = partial(copy_context().run, self._serve, work, [] if job else own, waiting, finished, worker)
            threading.Thread(target=serve, daemon=True).start()
        for _ in range(count):
            result, error = finished.get()
            if error:
                raise error
            yield result

    def _start_workers(self, count: int) -> None:
        if len(self._workers) >= count:
            return
        try:
            # This comes before any thread runs a task, and so may change what is shared.
            shared = cloudpickle.dumps(self._shared)
        except (PicklingError, TypeError) as error:
            log.warning(f"The model or the data cannot be sent to another process ({error}), so one job does it all.")
            self._jobs = 1
        else:
            self._workers.extend(WorkerProcess(shared) for _ in range(count - len(self._workers)))

    def _serve(
        self, work: Work, own: list[Any], waiting: list[Any], finished: SimpleQueue, worker: WorkerProcess | None
    ) -> None:
        try:
            if worker:
                worker.wait_until_ready(work)
            with watching(self._stop_if_closed):
                while not self._closed.is_set():
                    try:
                        task = (own or waiting).pop()
                    except IndexError:
                        return
                    result = worker.run(work, task) if worker else work(self._shared, task)
                    finished.put((result, None))
        except BaseException as error:
            finished.put((None, error))

    def _stop_if_closed(self, *progress: object) -> None:
        if self._closed.is_set():
            raise _Stopped

    def close(self) -> None:
        self._closed.set()
        for worker in self._workers:
            worker.stop()
