"""Real processes, stopped in every way, must end with the trials of an undisturbed run."""

import resource
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import unscathed as us
from unscathed.cli import main

COMPARE = ["compare", "iris", "--methods", "eons", "reservoir", "--networks", "3", "--set", "generations=15"]
COMPARE += ["--trials", "150"]


def start(out, **options):
    command = [sys.executable, "-m", "unscathed", *COMPARE, "--jobs", "2", "--out", str(out)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()
        time.sleep(0.005)


def has_rows(path):
    return lambda: path.exists() and path.read_bytes().count(b"\n") > 1


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    out = tmp_path_factory.mktemp("whole")
    assert main([*COMPARE, "--jobs", "1", "--out", str(out)]) == 0
    return (out / "trials.csv").read_bytes()


def finishes_as(undisturbed, out):
    return main([*COMPARE, "--out", str(out)]) == 0 and (out / "trials.csv").read_bytes() == undisturbed


def test_killed_again_and_again(tmp_path, undisturbed):
    rng = np.random.default_rng(0)
    for moment in (
        (tmp_path / "run.json").exists,
        has_rows(tmp_path / "networks.csv"),
        has_rows(tmp_path / "trials.csv"),
    ):
        process = start(tmp_path)
        wait_for(moment, process)
        time.sleep(rng.uniform(0, 0.05))
        process.kill()
        process.communicate()
    assert finishes_as(undisturbed, tmp_path)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_it_and_says_how_to_go_on(tmp_path, undisturbed, number):
    process = start(tmp_path)
    wait_for(has_rows(tmp_path / "networks.csv"), process)
    process.send_signal(number)
    said = process.communicate()[1]
    assert process.returncode == 130 and "Run the same command again" in said
    assert "Traceback" not in said and "Warning" not in said
    assert list(tmp_path.glob("models/*")) and finishes_as(undisturbed, tmp_path)


def test_a_full_disk(tmp_path, undisturbed):
    process = start(tmp_path, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500_001, 500_001)))
    said = process.communicate()[1]
    assert process.returncode == 1 and "Run the same command again" in said and "Traceback" not in said
    assert (tmp_path / "trials.csv").stat().st_size == 500_001
    assert finishes_as(undisturbed, tmp_path)


def test_dask_gives_the_same_trials_although_a_worker_dies(tmp_path, undisturbed):
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None) as cluster:
        command = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address]
        command += ["--host", "127.0.0.1", "--nthreads", "1", "--no-nanny", "--no-dashboard"]
        workers = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for _ in range(2)]
        try:
            cluster.wait_for_workers(2, timeout=60)
            run = [
                sys.executable,
                "-m",
                "unscathed",
                *COMPARE,
                "--out",
                str(tmp_path),
                "--scheduler",
                cluster.scheduler_address,
            ]
            process = subprocess.Popen(run, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
            wait_for(has_rows(tmp_path / "networks.csv"), process)
            workers[0].kill()
            said = process.communicate(timeout=120)[1]
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
    assert process.returncode == 0, said
    assert (tmp_path / "trials.csv").read_bytes() == undisturbed


def test_more_networks_train_only_the_new_ones(tmp_path):
    options = {"methods": ["reservoir"], "rates": [0.2], "trials": 2, "out": tmp_path, "jobs": 1}
    us.compare(us.load_data("iris"), networks=1, **options)
    (first,) = tmp_path.glob("models/*")
    written = first.stat().st_mtime_ns
    assert us.compare(us.load_data("iris"), networks=2, **options).networks["network"].tolist() == [0, 1]
    assert first.stat().st_mtime_ns == written
