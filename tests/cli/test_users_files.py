"""A command replaces or deletes only what unscathed wrote."""

import json
import os
from pathlib import Path

import h5py
import numpy as np
import pytest

import unscathed as us
from tests.examples import example
from unscathed.cli import main
from unscathed.training import trainer as base
from unscathed.training.checkpoints import Checkpointer

COMPARE = "compare d.npz --methods compact --set synapses=6 --networks 1 --rates 0.1 --jobs 1 --out out --trials"
SWEEP = "sweep m.safetensors d.npz --rates 0.1 --out out --trials"
SCAN = "scan m.safetensors d.npz --worst 1 --out out"
TRAIN = "train d.npz --method compact --set synapses=6 --out"
REPAIR = "repair m.safetensors d.npz --defects chip.csv --out r.safetensors --report out"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, data = example("event")
    us.save(model, "m.safetensors")
    np.savez("d.npz", X=data.X, y=data.y)
    Path("chip.csv").write_text("group,index,operation\nsynapses,0,remove\n")


def run(line):
    return main(line.split())


def put(*names):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    return lambda: all(Path(name).read_bytes() == b"mine" for name in names)


@pytest.mark.parametrize("line", [f"{COMPARE} 2", SCAN])
def test_what_a_user_adds_to_a_result_folder_stays(line, monkeypatch):
    monkeypatch.setattr(base, "Checkpointer", lambda seed, folder: Checkpointer(seed, folder, seconds=0))
    assert run(line) == 0 and not Path("out/checkpoints").exists()
    names = "checkpoints/epoch.pt checkpoints/a.npz checkpoints/b.safetensors .big.iso.part figures/own.pdf models/a.pt"
    kept = put(*(f"out/{name}" for name in names.split()))
    assert run(line.replace("trials 2", "trials 3").replace("networks 1", "networks 2")) == 0 and kept()
    assert len(list(Path("out/checkpoints").rglob("*"))) == 3


@pytest.mark.parametrize(
    ("line", "name"),
    [
        *((SCAN, f"out/{name}") for name in ("critical.csv", "worst_case.csv", "run.json", "report.html")),
        (f"{SWEEP} 2", "out/trials.csv"),
        (REPAIR, "out/report.html"),
        (REPAIR, "r.safetensors"),
        (f"{TRAIN} thesis.csv", "thesis.csv"),
        ("export m.safetensors --to risp --out net.json", "net.json"),
    ],
)
def test_someone_elses_file_is_refused_unless_forced(line, name, capsys):
    kept, bystander = put(name), put("out/notes.txt")
    assert run(line) == 2 and kept() and f"{name} is in the way" in capsys.readouterr().err
    assert run(f"{line} --force") == 0 and not kept() and bystander()
    assert run(line) == 0


@pytest.mark.parametrize("name", ["report.html", "summary.csv", "figures/resilience.svg"])
def test_a_file_of_ours_that_the_user_changed_is_theirs(name):
    assert run(f"{SWEEP} 2") == 0
    kept = put(f"out/{name}")
    assert run(f"{SWEEP} 3") == 2 and kept()
    assert run(f"{SWEEP} 3 --force") == 0 and not kept()


def test_a_folder_without_its_list_still_knows_its_own_files():
    assert run(f"{SWEEP} 2") == 0
    Path("out/unscathed.sums").unlink()
    figure = Path("out/figures/resilience.svg")
    drawn = figure.read_text("utf-8")
    figure.write_text(drawn.replace("accuracy", "my words"), "utf-8")
    assert run("report out") == 2 and "my words" in figure.read_text("utf-8")
    figure.unlink()
    assert run(f"{SWEEP} 3") == 0


def test_settings_that_fail_take_nothing_of_the_users_with_them():
    kept = put("out/figures/own.pdf", "out/checkpoints/epoch.pt")
    assert run(f"{COMPARE} 2 --fault leak-shift --force") == 2 and kept() and not Path("out/run.json").exists()


def test_our_own_exports_are_replaced_until_they_are_edited():
    assert run(f"{TRAIN} c.safetensors") == 0
    for _ in range(2):
        assert (
            run("export c.safetensors --to nir --out c.nir") == run("export c.safetensors --to risp --out c.json") == 0
        )
    content = json.loads(Path("c.json").read_text())
    Path("c.json").write_text(json.dumps(content | {"Edges": content["Edges"][1:]}))
    with h5py.File("c.nir", "r+") as file:
        file["node/nodes/neurons/v_threshold"][0] = 9
    assert run("export c.safetensors --to nir --out c.nir") == run("export c.safetensors --to risp --out c.json") == 2


def test_a_refused_report_leaves_the_model_that_it_describes():
    line = "protect m.safetensors d.npz --rates 0.1 --trials 2 --report out --out out/p.safetensors --budget"
    assert run(f"{line} 1") == 0
    before = Path("out/p.safetensors").read_bytes()
    assert run(f"{line} 2") == 2 and Path("out/p.safetensors").read_bytes() == before


@pytest.mark.parametrize("out", ["d.npz", "new/../d.npz", "soft.npz", "hard.npz"])
def test_an_input_is_never_replaced(out, capsys):
    os.symlink("d.npz", "soft.npz")
    os.link("d.npz", "hard.npz")
    before = Path("d.npz").read_bytes()
    assert run(f"{TRAIN} {out} --force") == 2 and "is an input" in capsys.readouterr().err
    assert Path("d.npz").read_bytes() == before and not Path("new").exists()


def test_an_input_within_the_result_folder_is_never_replaced(capsys):
    Path("out").mkdir()
    Path("d.npz").rename("out/scan.npz")
    assert run("scan m.safetensors out/scan.npz --out out --force") == 2 and "is an input" in capsys.readouterr().err
    assert len(us.load_data("out/scan.npz")) == 60
