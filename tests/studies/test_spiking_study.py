import numpy as np
import pytest

import unscathed as us
from unscathed.cli import main
from unscathed.studies.spiking.report import best_networks

STUDY = """
kind = "spiking"
data = ["iris"]
networks = 2
trials = 3
rates = [0, 0.1, 0.2, 0.3]
omegas = [1, 0.1]
[methods.whetstone]
[methods.eons]
generations = 3
"""


def test_a_study_of_ones_own(tmp_path):
    (tmp_path / "mine.toml").write_text(STUDY)
    assert main(["study", str(tmp_path / "mine.toml"), "--out", str(tmp_path / "out"), "--jobs", "1"]) == 0
    results = us.read_results(tmp_path / "out")
    best = best_networks(results).set_index("method")["g"]
    assert set(best.index) == {"whetstone", "eons", "eons ω=0.1"}
    for method, trials in (("whetstone", 1), ("eons", 3)):
        rows = results.trials[(results.trials["method"] == method) & (results.trials["trial"] < trials)]
        curves = rows.groupby(["network", "rate"])["score"].mean().unstack()
        assert best[method] == pytest.approx(np.trapezoid(curves, dx=0.1).max() / 0.3)
    (tmp_path / "out/report.html").unlink()
    assert main(["report", str(tmp_path / "out")]) == 0
    assert "Table III" in (tmp_path / "out/report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("networks", "network", "network: extra inputs"),
        ("0.3]", "3]", "rates.3"),
        ("generations", "gens", "gens"),
        ("]\n", "\n", "study file"),
    ],
)
def test_a_miswritten_study(tmp_path, capsys, old, new, message):
    (tmp_path / "mine.toml").write_text(STUDY.replace(old, new))
    assert main(["study", str(tmp_path / "mine.toml"), "--out", str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err
