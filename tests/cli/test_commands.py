import csv
import json
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_iris

import unscathed as us
from unscathed.cli import main

NASTY = ["<script>alert(1)</script>", "$x^$[/b]", "=1+1"]


@pytest.fixture
def run(capsys, monkeypatch, home):
    monkeypatch.chdir(home)

    def call(line, *more, status=0):
        assert main([*line.split(), *map(str, more)]) == status, capsys.readouterr().err
        return capsys.readouterr()

    return call


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    X, y = load_iris(return_X_y=True)
    table = pd.DataFrame(X, columns=["a", "b", "c", "d"]).assign(kind=np.array(NASTY)[y])
    table.to_csv(folder / "flowers.csv", index=False)
    table[["d", "b", "a", "c"]].rename(columns=str.upper).to_csv(folder / "shuffled.csv", index=False, sep=";")
    table.drop(columns="kind").to_csv(folder / "bare.csv", index=False, header=False)
    table[:50].to_csv(folder / "one-class.csv", index=False)
    (folder / "broken.json").write_text('{"Nodes": [')
    train = ["train", str(folder / "flowers.csv"), "--method", "eons", "--set", "generations=15"]
    assert main([*train, "--out", str(folder / "net.safetensors")]) == 0
    return folder


def test_help_imports_nothing_heavy():
    code = "import sys; from unscathed.cli import main; main(['sweep', '--help']);"
    code += "print(sorted({'numpy', 'torch'} & set(sys.modules)))"
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "--rates" in said and said.endswith("[]\n")


def test_predict_matches_columns_by_name_and_keeps_text_as_text(run):
    labels = json.loads(run("predict net.safetensors flowers.csv --json").out)["predictions"]
    assert np.mean(np.array(labels) == np.repeat(NASTY, 50)) > 0.8
    for name in ("shuffled.csv", "bare.csv"):
        assert json.loads(run("predict net.safetensors --json", name).out)["predictions"] == labels
    printed = [row[0] for row in csv.reader(run("predict net.safetensors flowers.csv").out.splitlines())]
    assert printed == ["'=1+1" if label == "=1+1" else label for label in labels]
    assert all(name in run("info flowers.csv").out for name in NASTY)


def test_an_export_is_the_same_model(run):
    run("export net.safetensors --to risp --out net.json")
    assert run("predict net.json shuffled.csv").out == run("predict net.safetensors shuffled.csv").out
    assert "50 held-out rows" in run("sweep net.json flowers.csv --trials 2 --out exported").err


def test_a_foreign_network_takes_its_encoder_from_options(run, home):
    run("export net.safetensors --to risp --out foreign.json")
    content = json.loads((home / "foreign.json").read_text())
    del content["Associated_Data"]["unscathed"]
    (home / "foreign.json").write_text(json.dumps(content))
    assert "steps" in run("sweep foreign.json flowers.csv --out foreign", status=2).err
    given = us.EONS().get_params()
    options = [f"{name}={given[name]}" for name in ("steps", "spikes", "gap", "ranges", "complement")]
    said = run("sweep foreign.json flowers.csv --rates 0 --trials 1 --json --out foreign --set", *options)
    ours = json.loads(run("predict net.safetensors flowers.csv --json").out)["predictions"]
    assert json.loads(said.out)["table"][0]["accuracy"] == pytest.approx(
        np.mean(np.array(ours) == np.repeat(NASTY, 50))
    )


def test_a_finished_command_changes_nothing(run, home):
    line = "compare iris --methods reservoir reservoir+aware --networks 2 --trials 3 --jobs 1 --out twice"
    first = run(line)
    files = {path: path.stat().st_mtime_ns for path in (home / "twice").rglob("*.*") if path.suffix}
    assert run(line).out == first.out and "g_0.3" in first.out
    assert files == {path: path.stat().st_mtime_ns for path in files}
    assert {"run.json", "trials.csv", "networks.csv", "summary.csv", "report.html", "resilience.pdf"} <= {
        p.name for p in files
    }
    networks, trials = (pd.read_csv(home / "twice" / name) for name in ("networks.csv", "trials.csv"))
    means = trials[(trials["method"] == "reservoir") & (trials["network"] == 0)].groupby("rate")["score"].mean()
    means = means[[0, 0.1, 0.2, 0.3]]
    assert networks["g_0.3"][0] == pytest.approx(np.trapezoid(means, means.index) / 0.3)
    assert "Before and after" in (home / "twice/report.html").read_text("utf-8")


def test_report_merges_shards_into_a_folder(run, home):
    line = "sweep net.safetensors flowers.csv --trials 4 --out"
    run(line, "all")
    for shard in "01":
        run(line, f"shard{shard}", "--shard", f"{shard}/2")
    assert "lack shard 1 of 2" in run("report shard0").err
    run("report shard0 shard1 --out merged")
    for name in ("trials.csv", "summary.csv", "networks.csv"):
        assert (home / "merged" / name).read_text() == (home / "all" / name).read_text()


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.words, self.links = set(), "", []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href", "xlink:href")]

    def handle_data(self, data):
        self.words += data


def test_names_stay_text_in_pages_figures_and_tables(tmp_path):
    torch.manual_seed(0)
    module = torch.nn.Sequential()
    for name, layer in zip(NASTY, [torch.nn.Linear(4, 5), torch.nn.Linear(5, 5), torch.nn.Linear(5, 3)], strict=True):
        module.add_module(name, layer)
    model, (X, y) = us.from_torch(module), load_iris(return_X_y=True)
    swept = us.sweep({"=cmd()": model}, X, y, per_layer=True, trials=2, out=tmp_path / "sweep")
    scanned = us.scan(model, X, y, fault="bit-flip", out=tmp_path / "scan")
    for results, folder in ((swept, tmp_path / "sweep"), (scanned, tmp_path / "scan")):
        page = Page(us.write_report(results, folder))
        assert "script" not in page.tags and "svg" in page.tags
        assert NASTY[0] in page.words and "$x^$" in page.words
        assert all(link.startswith(("#", "data:")) for link in page.links)
        for path in folder.glob("*.csv"):
            assert not [
                cell for row in csv.reader(path.read_text("utf-8").splitlines()) for cell in row if cell[:1] == "="
            ]
    assert set(us.read_results(tmp_path / "sweep").trials["method"]) == {"=cmd()"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compare absent.csv --out new", "absent.csv is not there"),
        ("compare irsi --out new", 'Did you mean "iris"'),
        ("compare one-class.csv --target kind --methods eons --out new", "one class"),
        ("compare iris --methods eon --out new", 'Did you mean "eons"'),
        ("compare iris --methods eons --set generation=3 --out new", 'Did you mean "generations"'),
        ("compare iris --methods eons --networks 0 --out new", "networks must be"),
        ("compare iris --methods reservoir --fault leak-shift --out new", "Faults that fit it"),
        ("compare iris --methods eons --trials 99999999 --out new", "past the limit"),
        ("sweep net.safetensors flowers.csv --rates 1.5 --out new", "from 0 to 1, not 1.5"),
        ("sweep net.safetensors flowers.csv --trials many --out new", "--trials"),
        ("sweep net.safetensors flowers.csv --shard 4/3 --out new", "I/N"),
        ("sweep net.safetensors flowers.csv --jobs 0 --out new", "jobs must be"),
        ("sweep net.safetensors flowers.csv --device cuda:99 --out new", "not available"),
        ("sweep net.safetensors flowers.csv --out flowers.csv", "is a file"),
        ("sweep net.safetensors wine --out new", "takes 4 features"),
        ("sweep broken.json iris --out new", "not a readable TENNLab network"),
        ("sweep flowers.csv net.safetensors --out new", "not a readable"),
        ("train iris --method eons --aware synapse-dead --out net.safetensors", "FAULT:RATE"),
        ("train iris --method eons --set population=x --out net.safetensors", "population must be"),
        ("train flowers.csv --method eons --out flowers.csv", "would be overwritten"),
        ("export net.safetensors --to onnx --out flowers.csv", 'unknown format "onnx"'),
        ("predict net.safetensors flowers.csv --defects bare.csv", "needs a header"),
        ("protect net.safetensors flowers.csv --budget 9 --out other.safetensors", "budget must be"),
        ("report .", "no run.json"),
        ("study spikng --out new", 'Did you mean "spiking"'),
        ("frobnicate", "frobnicate"),
    ],
)
def test_bad_input_gets_one_message_and_harms_nothing(run, home, line, message):
    before = {path: path.read_bytes() for path in home.iterdir() if path.is_file()}
    said = run(line, status=2)
    assert message in said.err and said.err.count("Error:") == 1 and not said.out
    assert before == {path: path.read_bytes() for path in home.iterdir() if path.is_file()}
    assert not (home / "new/run.json").exists()


def test_running_out_of_memory_is_named(run, monkeypatch):
    def exhausted(*arguments, **options):
        raise MemoryError

    monkeypatch.setattr("unscathed.data.loading.load_data", exhausted)
    assert run("info iris", status=1).err.startswith("Error: out of memory. ")
