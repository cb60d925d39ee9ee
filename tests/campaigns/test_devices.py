"""What is decided about GPUs. None is needed: the tests stand in for one, and show nothing of its arithmetic."""

import json
import os
import threading
from contextlib import nullcontext
from functools import cached_property

import numpy as np
import pytest
import torch
from torch import nn

import unscathed as us
from unscathed.campaigns.executors import execution
from unscathed.cli import main
from unscathed.support.devices import computing_on

X = np.random.default_rng(0).normal(size=(40, 4)).astype(np.float32)
Y = (X[:, 0] > 0).astype(int)
SWEEP = {"rates": [0.5], "trials": 4, "jobs": 1}


class Telltale(us.Network):
    """It answers the other way round on a CPU, so a figure shows where it was computed."""

    @cached_property
    def sites(self):
        return [us.Group("w", "synapse", np.array([[-1, 0.1, 0, 0], [1, 0, 0.1, 0]], np.float32))]

    def prepare(self, inputs, *, device="cpu"):
        return np.asarray(inputs) * (1 if device.startswith("cuda") else -1)

    def forward(self, inputs, damage):
        return inputs @ damage.values(self.sites["w"]).T


def with_gpus(monkeypatch, count):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)


def settings_of_precision():
    backends = torch.backends
    each = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul)
    return [operation.fp32_precision for operation in each]


@pytest.fixture
def reduced_precision():
    torch.set_float32_matmul_precision("medium")
    yield
    torch.set_float32_matmul_precision("highest")


def test_tf32_is_off_inside_and_comes_back_after_an_error(reduced_precision):
    with pytest.raises(KeyError), computing_on("cuda:0"):
        with computing_on(torch.device("cuda")):
            pass
        assert not {"tf32", "bf16"} & set(settings_of_precision())
        assert not torch.backends.cuda.matmul.allow_tf32 and not torch.backends.cudnn.allow_tf32
        raise KeyError
    assert settings_of_precision() == ["tf32", "tf32", "tf32", "bf16"]
    assert torch.get_float32_matmul_precision() == "medium" and torch.backends.cudnn.allow_tf32


def test_tf32_stays_off_until_the_last_thread_is_done():
    began, may_end = threading.Event(), threading.Event()

    def compute():
        with computing_on("cuda"):
            began.set()
            may_end.wait(30)

    with computing_on("cuda"):
        (thread := threading.Thread(target=compute)).start()
        began.wait(30)
    during = torch.backends.cudnn.allow_tf32
    may_end.set()
    thread.join()
    assert not during and torch.backends.cudnn.allow_tf32


def test_a_module_runs_in_full_precision(reduced_precision):
    seen = set()

    class Watching(nn.Linear):
        def forward(self, x):
            seen.add(torch.backends.mkldnn.matmul.fp32_precision)
            return super().forward(x)

    us.sweep(us.from_torch(Watching(4, 2)), X, Y, **SWEEP)
    assert seen == {"ieee"} and torch.backends.mkldnn.matmul.fp32_precision == "bf16"


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
    ids=["allocator", "cuBLAS"],
)
@pytest.mark.parametrize("fails", ["at once", "on all rows", "under damage"])
def test_running_out_of_memory_is_named(error, fails):
    class Hungry(nn.Linear):
        def forward(self, x):
            if fails == "at once" or (len(x) == len(X) and (fails == "on all rows" or not self.weight.all())):
                raise error
            return super().forward(x)

    with pytest.raises(MemoryError, match=r"GPU is out of memory.*smaller batch"):
        us.sweep(us.from_torch(Hungry(4, 2)), X, Y, **SWEEP)


def test_the_command_names_a_real_lack_of_memory(tmp_path, capsys):
    (tmp_path / "net.py").write_text(
        "import torch\n"
        "class Hungry(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        return super().forward(x) + torch.empty(2**60, dtype=torch.uint8)[0]\n"
        "def build():\n"
        "    return Hungry(4, 3)\n"
    )
    assert main(["sweep", f"{tmp_path}/net.py:build", "iris", "--out", str(tmp_path / "out")]) == 1
    said = capsys.readouterr().err
    assert "this machine is out of memory" in said and "shape" not in said


@pytest.mark.parametrize("command", [us.sweep, us.scan])
def test_a_folder_keeps_its_kind_of_device(tmp_path, monkeypatch, command):
    with_gpus(monkeypatch, 2)
    # An event network computes the same on any device, so nothing but the device tells these folders apart.
    data = us.load_data("iris")
    model = us.Compact(synapses=6, random_state=0).fit(data.X[::2], data.y[::2]).model_

    def run(folder, device, shard):
        options = SWEEP if command is us.sweep else {}
        return command(model, data.X[1::2], data.y[1::2], out=tmp_path / folder, device=device, shard=shard, **options)

    run("a", "cuda", "1/2")
    run("a", "cuda:1", "1/2")
    with pytest.raises(us.InputError, match=r'device \("cuda" against "cpu"\)'):
        run("a", "cpu", "1/2")
    run("b", "cpu", "2/2")
    with pytest.raises(us.InputError, match=r"do not belong together.*device"):
        us.read_results(tmp_path / "a", tmp_path / "b")


@pytest.fixture(scope="module")
def cluster():
    from distributed import LocalCluster

    with LocalCluster(
        n_workers=1, threads_per_worker=1, processes=False, protocol="tcp://", host="127.0.0.1", dashboard_address=None
    ) as c:
        yield c


def test_a_node_without_a_gpu_has_the_cluster_compute_every_figure(cluster, tmp_path, monkeypatch):
    model = us.Model(Telltale())
    with_gpus(monkeypatch, 1)
    sweep, scan = us.sweep(model, X, Y, device="cuda", **SWEEP), us.scan(model, X, Y, device="cuda")
    assert sweep.networks["accuracy"][0] > 0.9
    with_gpus(monkeypatch, 0)
    with pytest.raises(us.InputError, match="not available"):
        us.sweep(model, X, Y, device="cuda")
    # The second round checks the stored results, which the CPU would contradict.
    for _ in range(2):
        found = us.sweep(model, X, Y, device="cuda", scheduler=cluster, out=tmp_path / "sweep", **SWEEP)
        assert found.trials["score"].tolist() == sweep.trials["score"].tolist()
        assert found.networks["accuracy"][0] == sweep.networks["accuracy"][0]
        found = us.scan(model, X, Y, device="cuda", scheduler=cluster, out=tmp_path / "scan")
        assert found.table().equals(scan.table()) and found.run["notes"] == scan.run["notes"]
    assert json.loads((tmp_path / "sweep/run.json").read_text())["notes"]["device"] == "cuda"


def test_tasks_on_a_gpu_stay_in_one_process(tmp_path):
    def meet(folder, task):
        # No task ends before both processes have begun one, so a worker is there to take whatever it may.
        (folder / str(os.getpid())).touch()
        while len(list(folder.iterdir())) < 2:
            threading.Event().wait(0.01)
        return task, os.getpid()

    with execution.Execution(2).executor(tmp_path, "processes") as executor:
        ran = dict(executor.map(meet, range(12), lambda task: task != 5))
    assert [task for task, process in ran.items() if process != os.getpid()] == [5] and len(ran) == 12


def test_compare_marks_only_the_methods_that_can_use_the_gpu(monkeypatch):
    with_gpus(monkeypatch, 1)
    marked = {}

    class Asking:
        def map(self, work, tasks, on_gpu):
            marked.update({task[0].method: on_gpu(task) for task in tasks})
            raise KeyboardInterrupt

    monkeypatch.setattr(execution.Execution, "executor", lambda *_: nullcontext(Asking()))
    with pytest.raises(KeyboardInterrupt):
        us.compare(X, Y, methods=["reservoir", "whetstone"], device="cuda")
    assert marked == {"reservoir": False, "whetstone": True}


def test_the_last_shard_is_named_as_it_was_given(tmp_path):
    found = us.sweep(us.Model(Telltale()), X, Y, rates=[0.2, 0.5], trials=3000, shard="2/2", out=tmp_path)
    assert "shard 2 of 2 alone" in found.warnings[0]
    assert main(["report", str(tmp_path)]) == 0
    assert "shard 0" not in (tmp_path / "report.html").read_text()
