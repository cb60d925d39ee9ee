import os
import signal
import subprocess
import sys

import cloudpickle
import pytest

from unscathed.campaigns.executors.workers import WorkerProcess
from unscathed.support.errors import InputError


@pytest.fixture
def worker():
    worker = WorkerProcess(cloudpickle.dumps([]))
    yield worker
    worker.stop()


def test_a_worker_keeps_what_is_shared_and_outlives_errors(worker):
    class AwkwardError(Exception):
        def __init__(self, first, second):
            super().__init__(first + second)

    def fail(shared, awkward):
        raise AwkwardError("hard ", "to pickle") if awkward else InputError("no such thing")

    worker.run(lambda shared, task: shared.append(task), 7)
    with pytest.raises(InputError, match="no such thing"):
        worker.run(fail, False)
    with pytest.raises(RuntimeError, match="hard to pickle"):
        worker.run(fail, True)
    assert worker.run(lambda shared, task: (shared, os.environ[task]), "NUMBA_NUM_THREADS") == ([7], "1")


def test_a_dead_worker_is_reported(worker):
    with pytest.raises(ChildProcessError, match="died with exit code -9"):
        worker.run(lambda shared, task: os.kill(os.getpid(), signal.SIGKILL), None)


def test_a_script_needs_no_main_guard_and_leaves_no_worker(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import os, pathlib, sys, time\n"
        "from unscathed.campaigns.executors.execution import Execution\n"
        "def meet(folder, task):\n"
        "    (folder / str(os.getpid())).touch()\n"
        "    while len(list(folder.glob('[0-9]*'))) < 2:\n"
        "        time.sleep(0.01)\n"
        "    return os.getpid()\n"
        "with Execution(2).executor(pathlib.Path(sys.argv[1]), 'processes') as executor:\n"
        "    print(*set(executor.map(meet, range(2))) - {os.getpid()})\n"
    )
    done = subprocess.run([sys.executable, script, tmp_path], capture_output=True, text=True, timeout=120, check=True)
    assert not done.stderr
    with pytest.raises(ProcessLookupError):
        os.kill(int(done.stdout), 0)
