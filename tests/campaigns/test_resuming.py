"""A folder goes on only with the work that it holds, and says so while it is unfinished."""

import json
import shlex
import shutil
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import unscathed as us
from tests.examples import X, example
from unscathed.cli import main
from unscathed.support import progress

MODEL, DATA = example("event")


def module(slope):
    torch.manual_seed(0)
    return us.from_torch(torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.LeakyReLU(slope), torch.nn.Linear(8, 3)))


def fading(keeps):
    @dataclass(frozen=True, kw_only=True)
    class Fade(us.Fault):
        def edit(self, group, index, rate, key):
            return us.Edit(group.name, index, "scale", keeps)

    # Named afterwards, so that it stays out of the catalogue.
    Fade.name = "fade"
    return Fade()


def measure(power):
    return lambda outputs, y: float(np.mean(np.abs(outputs) ** power))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("campaign", [us.sweep, us.scan])
@pytest.mark.parametrize(
    ("options", "message"),
    [(lambda v: {"model": module(v / 50)}, "undamaged model"), (lambda v: {"fault": fading(v)}, "the fault does")],
)
def test_other_work_under_the_same_names_is_refused(tmp_path, campaign, options, message):
    def run(value, out, **more):
        return campaign(**{"model": module(0.01), "X": X, "y": DATA.y, **options(value)}, out=tmp_path / out, **more)

    run(0.5, "one", shard="0/2"), run(0.5, "one", shard="0/2"), run(0.6, "two", shard="1/2")
    before = contents(tmp_path)
    with pytest.raises(us.InputError, match=message):
        run(0.6, "one", shard="0/2")
    with pytest.raises(us.InputError, match=f"do not belong together.*{message}"):
        us.read_results(tmp_path / "one", tmp_path / "two")
    assert contents(tmp_path) == before


def test_another_measure_of_the_same_name_is_refused(tmp_path):
    for _ in range(2):
        us.sweep(module(0), X, DATA.y, measure=measure(1), rates=[0.3], trials=3, out=tmp_path)
    with pytest.raises(us.InputError, match="the measure gives"):
        us.sweep(module(0), X, DATA.y, measure=measure(2), rates=[0.3], trials=3, out=tmp_path)


def test_a_comparison_under_a_changed_fault_is_refused(tmp_path):
    options = {"methods": ["reservoir"], "networks": 1, "rates": [0.3], "trials": 5, "jobs": 1, "out": tmp_path}
    for _ in range(2):
        us.compare(us.load_data("iris"), fault=fading(0.9), **options)
    for _ in range(2):
        with pytest.raises(us.InputError, match='trial 0 of "reservoir"'):
            us.compare(us.load_data("iris"), fault=fading(-1.0), **options)
        shutil.rmtree(tmp_path / "models", ignore_errors=True)


def test_the_worst_case_of_another_split_is_refused(tmp_path, capsys):
    us.save(MODEL, tmp_path / "m.safetensors")
    np.savez(tmp_path / "d.npz", X=DATA.X, y=DATA.y)
    line = f"scan {tmp_path}/m.safetensors {tmp_path}/d.npz --json --out {tmp_path}/out --worst".split()
    for faults in (1, 2, 2):
        assert main([*line, str(faults)]) == 0
        stored = [row["accuracy"] for row in json.loads(capsys.readouterr().out)["worst_case"]]
        assert stored == pytest.approx(us.worst_case(MODEL, DATA, faults=faults)["accuracy"].tolist())
    assert main([*line, "2", "--split-seed", "1"]) == 2 and "--split-seed" in capsys.readouterr().err


def stopping_after(calls):
    left = iter(range(calls))

    def watch(*_):
        if next(left, None) is None:
            raise KeyboardInterrupt

    return progress.watching(watch)


def top_of_page(folder):
    return (folder / "report.html").read_text("utf-8").partition("<section>")[0]


@pytest.mark.parametrize("calls", [3, 11])
def test_an_unfinished_sweep_says_so_until_it_is_done(tmp_path, capsys, calls):
    """After 11 pieces it is adding rates, and must go on to add the same ones."""
    whole, out = us.sweep(MODEL, DATA, trials=50, jobs=1, out=tmp_path / "whole"), tmp_path / "out"
    with stopping_after(calls), pytest.raises(KeyboardInterrupt):
        us.sweep(MODEL, DATA, trials=50, jobs=1, out=out)
    words = "300 of 500 trials are missing" if calls == 3 else "not located yet"
    assert main(["report", str(out)]) == 0 and words in capsys.readouterr().err and words in top_of_page(out)
    assert us.sweep(MODEL, DATA, trials=50, out=out).warnings == whole.warnings == []
    assert (out / "trials.csv").read_bytes() == (tmp_path / "whole/trials.csv").read_bytes()
    assert main(["report", str(out)]) == 0 and "alert" not in top_of_page(out)


def test_a_killed_shard_is_noticed_and_a_merged_folder_goes_on(tmp_path, capsys):
    options = {"rates": [0.1, 0.2, 0.3, 0.4], "trials": 10, "jobs": 1}
    us.sweep(MODEL, DATA, shard="0/2", out=tmp_path / "0", **options)
    with stopping_after(0), pytest.raises(KeyboardInterrupt):
        us.sweep(MODEL, DATA, shard="1/2", out=tmp_path / "1", **options)
    assert main(["report", str(tmp_path / "0"), str(tmp_path / "1"), "--out", str(tmp_path / "all")]) == 0
    assert "10 of 40 trials are missing" in capsys.readouterr().err and "10 of 40" in top_of_page(tmp_path / "all")
    assert us.sweep(MODEL, DATA, out=tmp_path / "all", **options).missing == 0
    assert us.read_results(tmp_path / "all").warnings == []


def test_a_scan_that_lacks_a_shard_says_so_and_goes_on(tmp_path, capsys):
    us.scan(MODEL, DATA, shard="0/2", out=tmp_path / "0")
    assert main(["report", str(tmp_path / "0"), "--out", str(tmp_path / "all")]) == 0
    assert "23 of 47 faults are missing" in capsys.readouterr().err and "23 of 47" in top_of_page(tmp_path / "all")
    np.testing.assert_equal(us.scan(MODEL, DATA, out=tmp_path / "all").changed, us.scan(MODEL, DATA).changed)
    assert us.read_results(tmp_path / "all").warnings == []


def test_shards_of_a_comparison_locate_the_tolerated_rate_once_merged(tmp_path):
    line = shlex.split("compare iris --methods reservoir --networks 2 --set steps=60 --trials 5 --jobs 1 --out")
    for out, more in (("whole", []), ("0", ["--shard", "0/2"]), ("1", ["--shard", "1/2"])):
        assert main([*line, str(tmp_path / out), *more]) == 0
    assert main(["report", str(tmp_path / "0"), str(tmp_path / "1"), "--out", str(tmp_path / "all")]) == 0
    assert "not located yet" in top_of_page(tmp_path / "all")
    assert main([*line, str(tmp_path / "all")]) == 0 and "alert" not in top_of_page(tmp_path / "all")
    assert (tmp_path / "all/trials.csv").read_bytes() == (tmp_path / "whole/trials.csv").read_bytes()


def test_a_doubled_row_counts_once_and_an_edited_table_is_refused(tmp_path):
    def run():
        return us.sweep({"007": MODEL}, DATA, rates=[0.3], trials=6, out=tmp_path)

    run()
    path, whole = tmp_path / "trials.csv", (tmp_path / "trials.csv").read_text()
    header, *rows = whole.splitlines(keepends=True)
    path.write_text(whole + rows[2])
    assert len(us.read_results(tmp_path).trials) == len(run().trials) == 6 and path.read_text() == whole
    for edited, message in (
        (whole + rows[2].rpartition(",")[0] + ",0.123\n", "line 8 has other results"),
        (whole.replace(",007,", ",7,"), 'method "7" is not one of this run'),
        (header.replace("\n", ",note\n") + "".join(rows), "columns are not as they were written"),
    ):
        path.write_text(edited)
        with pytest.raises(us.InputError, match=message):
            run()
        assert path.read_text() == edited
