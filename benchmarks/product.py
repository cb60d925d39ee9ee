"""The whole product, through the command line and through Python, on small and large inputs.

python -m benchmarks.product [commands] [faults] [large] [million] [cold] [cluster]
"""

import logging
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import make_blobs

import unscathed as us
from benchmarks.common import duration, peer, random_network, seconds, show
from unscathed.faults.base import fitting
from unscathed.models.encoders import SpikeEncoder
from unscathed.training.methods import METHODS, train, trainer_for


def command(line: str, what: str = "", **environment: str) -> None:
    """Time one command, with the peak memory of its largest process. Linux only."""
    began = time.perf_counter()
    # A child starts with its parent's peak, so a small process in between does the measuring.
    measure = (
        "import os, sys; _, status, usage = os.wait4(os.spawnv(os.P_NOWAIT, sys.executable, sys.argv[1:]), 0);"
        "print(usage.ru_maxrss); sys.exit(status != 0)"
    )
    arguments = [sys.executable, "-c", measure, sys.executable, "-m", "unscathed", *line.split()]
    done = subprocess.run(arguments, capture_output=True, text=True, env=os.environ | environment)
    if done.returncode:
        raise RuntimeError(done.stderr)
    peak = int(done.stdout.split()[-1]) // 1024
    print(
        f"{what or line.partition(' --out')[0]:<66}{duration(time.perf_counter() - began):>10}{peak:>7} MB",
        flush=True,
    )


def once(what: str, work: partial) -> object:
    began = time.perf_counter()
    result = work()
    show(what, time.perf_counter() - began)
    return result


def commands() -> None:
    command("--help")
    command("compare iris --out iris")
    command("compare iris --out iris", "the same again")
    command("report iris")
    for method in METHODS:
        command(f"train wine --method {method} --out {method}.safetensors")
    for method in ("reservoir", "whetstone", "fixed-point"):
        command(f"predict {method}.safetensors wine")
        command(f"sweep {method}.safetensors wine --out sweep-{method}")
        command(f"scan {method}.safetensors wine --out scan-{method}")
    command("protect reservoir.safetensors wine --budget 0.5 --out protected.safetensors")
    command("study spiking --quick --out study")


def faults() -> None:
    data, table = us.load_data("cancer"), {}
    for method in METHODS:
        model = once(f"fit {method} on cancer", partial(train, trainer_for(method, {"random_state": 0}), data))
        show("  predict one sample", seconds(partial(model.predict, data.X[:1]), 0.05))
        table[method] = {
            fault: seconds(partial(us.sweep, model, data, fault=fault, rates=[0.1], trials=50), 0) / 50 * 1000
            for fault in fitting(model.network.sites)
        }
    print("milliseconds a trial, within us.sweep of 50 trials at rate 0.1 on 188 rows")
    print(pd.DataFrame(table).to_string(float_format="{:.2f}".format, na_rep=""))


def large() -> None:
    shapes = {
        "100,000 rows": (100_000, 20, 4),
        "1,000 features": (2000, 1000, 4),
        "100 classes": (5000, 20, 100),
    }
    for name, (rows, features, classes) in shapes.items():
        X, y = make_blobs(rows, features, centers=classes, cluster_std=np.sqrt(features), random_state=0)
        pd.DataFrame(X.round(4)).add_prefix("x").assign(label=y).to_csv("large.csv", index=False)
        command("info large.csv", f"{name}: info on the CSV")
        data = us.load_data("large.csv")
        for method in METHODS:
            trainer = trainer_for(method, {"random_state": 0})
            model = once(f"  fit {method}", partial(train, trainer, data))
            result = once("    sweep 10 trials", partial(us.sweep, model, data, rates=[0.1], trials=10))
            print(f"    clean accuracy {result.networks['accuracy'][0]:.3f}")
    X, y = make_blobs(256, 4, centers=10, random_state=0)
    for neurons in (1000, 10_000):
        network = random_network(np.random.default_rng(0), neurons, 10 * neurons, 10, 100)
        us.export(us.Model(network, encoder=SpikeEncoder.fit(X)), "large.json", to="risp")
        np.savez("large.npz", X=X, y=y)
        command(
            f"sweep large.json large.npz --trials 10 --out neurons-{neurons}",
            f"{neurons:,} neurons: sweep 100 trials",
        )


def million() -> None:
    command("train iris --method compact --out small.safetensors")
    for trials in (10_000, 100_000):
        line = f"sweep small.safetensors iris --trials {trials} --out million-{trials}"
        command(line, f"sweep of {10 * trials:,} trials")
        command(line, "  the same again")
        command(f"report million-{trials}", "  report")


def cold() -> None:
    command("compare iris --out cold", "compare iris with no compiled kernels", NUMBA_CACHE_DIR="no-kernels")
    # A file where each __pycache__ should be makes the copy read-only for Numba, even for root.
    copy = Path(
        shutil.copytree(Path(us.__file__).parent, "site/unscathed", ignore=shutil.ignore_patterns("__pycache__"))
    )
    for package in copy.rglob("__init__.py"):
        package.with_name("__pycache__").touch()
    places = {"PYTHONPATH": str(copy.parent.resolve()), "XDG_CACHE_HOME": str(Path("cache").resolve())}
    for run in ("first", "second"):
        line = f"compare iris --methods reservoir --networks 1 --out read-only-{run}"
        command(line, f"one reservoir from a read-only install, {run} run", **places)


def cluster() -> None:
    if not (distributed := peer("distributed")):
        return
    line = "compare cancer --networks 40"
    command(f"{line} --jobs 2 --out local", f"{line}, two cores")
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as workers:
        command(f"{line} --scheduler {workers.scheduler_address} --out dask", "  on two Dask workers")
    print(f"  the same trials: {Path('local/trials.csv').read_bytes() == Path('dask/trials.csv').read_bytes()}")


def main(parts: list[str] | None = None) -> None:
    logging.getLogger("unscathed").setLevel(logging.ERROR)
    home = Path.cwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for part in (commands, faults, large, million, cold, cluster):
            if not parts or part.__name__ in parts:
                part()
        os.chdir(home)


if __name__ == "__main__":
    main(sys.argv[1:])
