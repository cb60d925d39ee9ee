"""Running tasks on a Dask cluster."""

import ctypes
import os
import pickle
import platform
import threading
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from typing import Any

from unscathed.campaigns.executors.workers import OnGpu, Work
from unscathed.support import threads
from unscathed.support.errors import InputError, import_extra

distributed = import_extra("distributed", "cluster")
_IN_FLIGHT = 1024
_TRIM_SETTING, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = "MALLOC_TRIM_THRESHOLD_", -1, -3
_KEPT_BYTES = 2**25


class _Shared(distributed.WorkerPlugin):  # type: ignore[name-defined]
    """What all tasks share. Dask sends a plugin once to each worker, also to those that join later."""

    def __init__(self, shared: Any) -> None:
        try:
            self.pickled = distributed.protocol.pickle.dumps(shared)
        except (pickle.PicklingError, TypeError) as error:
            raise InputError(f"the model or the data cannot be sent to the cluster ({error}).") from error

    def setup(self, worker: Any) -> None:
        self.copies = threading.local()
        # Dask has malloc return freed memory at once, and the page faults halve the speed of training.
        _keep_freed_memory(_KEPT_BYTES)

    def teardown(self, worker: Any) -> None:
        _keep_freed_memory(int(os.environ.get(_TRIM_SETTING) or 0))


def _keep_freed_memory(size: int) -> None:
    if os.environ.get(_TRIM_SETTING) and platform.libc_ver()[0] == "glibc":
        for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, size)


def _in_worker(task: Any, work: Work, name: str) -> Any:
    plugin = distributed.get_worker().plugins[name]
    # A copy for each thread, since a module runs one trial at a time.
    if not hasattr(plugin.copies, "shared"):
        plugin.copies.shared = pickle.loads(plugin.pickled)
    with threads.limited(1):
        return work(plugin.copies.shared, task)


class _Cluster:
    def __init__(self, client: Any, name: str) -> None:
        self._client, self._name = client, name

    def map(self, work: Work, tasks: Iterable[Any], on_gpu: OnGpu | None = None) -> Iterator[Any]:
        # Dask searches a call's arguments for keys and futures, but not those that are bound in a partial.
        futures = (self._client.submit(partial(_in_worker, task, work, self._name), pure=False) for task in tasks)
        running = distributed.as_completed(list(islice(futures, _IN_FLIGHT)), loop=self._client.loop, with_results=True)
        for future, result in running:
            if future.cancelled():
                raise ConnectionError("the Dask scheduler dropped a task")
            running.update(list(islice(futures, 1)))
            future.release()
            yield result


@contextmanager
def connect(address: Any, shared: Any) -> Iterator[_Cluster]:
    try:
        client = distributed.Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"no Dask scheduler answers at {address}: {error}. Start one with `dask scheduler`."
        ) from error
    name = f"unscathed-{uuid.uuid4().hex}"
    with client:
        client.register_plugin(_Shared(shared), name=name)
        try:
            yield _Cluster(client, name)
        finally:
            # Tidying up must not hide why the campaign stopped, nor wait for a worker that has died.
            with suppress(Exception):
                client.sync(client.scheduler.unregister_worker_plugin, name=name, callback_timeout=0.5)
