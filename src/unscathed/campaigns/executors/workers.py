"""A worker process on this machine, which runs one task at a time."""

import os
import pickle
import signal
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import cloudpickle

# A task function takes what all tasks share, and one task.
Work = Callable[[Any, Any], Any]
# Tells whether a task may compute on a GPU.
OnGpu = Callable[[Any], bool]
_ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"], "1")


class WorkerProcess:
    """A fresh interpreter at the other end of a pipe. `shared` is what all tasks share, pickled."""

    def __init__(self, shared: bytes) -> None:
        from joblib.externals.loky.backend import get_context

        # Unlike multiprocessing's "spawn", this does not run the user's script again, so that needs no guard.
        context = get_context("loky")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, os.getpid()), env=_ONE_THREAD)
        with far_end:
            self._process.start()
        self._unsent: bytes | None = shared
        self._turn = threading.Lock()

    def wait_until_ready(self, work: Work) -> None:
        """Return once the process has started and has imported the module of `work`."""
        self.run(lambda shared, task: None, work)

    def run(self, work: Work, task: Any) -> Any:
        """`work(shared, task)`, or its error."""
        request = cloudpickle.dumps((work, task))
        with self._turn:
            try:
                if self._unsent:
                    self._pipe.send_bytes(self._unsent)
                    self._unsent = None
                self._pipe.send_bytes(request)
                reply = self._pipe.recv_bytes()
            except (EOFError, OSError):
                self._process.join(1)
                raise ChildProcessError(
                    f"a worker process died with exit code {self._process.exitcode}. "
                    "If it ran out of memory, use fewer jobs"
                ) from None
        result, error = pickle.loads(reply)
        if error is not None:
            raise error
        return result

    def stop(self) -> None:
        self._process.terminate()
        self._process.join(1)


def _serve(pipe: Any, parent: int) -> None:
    # Ctrl-C is the parent's to handle; if the parent is killed outright, the worker must not linger.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    with suppress(EOFError, OSError):
        pickled, shared = pipe.recv_bytes(), None
        while request := pipe.recv_bytes():
            try:
                if pickled:
                    shared, pickled = pickle.loads(pickled), b""
                work, task = pickle.loads(request)
                reply = cloudpickle.dumps((work(shared, task), None))
            except BaseException as error:
                reply = _failure(error)
            pipe.send_bytes(reply)


def _failure(error: BaseException) -> bytes:
    """The reply that reports an error, even one that does not survive pickling."""
    report = "In a worker process:\n" + "".join(traceback.format_exception(error))
    error.add_note(report)
    try:
        pickle.loads(reply := cloudpickle.dumps((None, error)))
    except Exception:
        return pickle.dumps((None, RuntimeError(report)))
    return reply


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)
