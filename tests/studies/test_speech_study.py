"""The speech study on a small corpus of tones."""

import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from unscathed.analysis.intervals import Estimate
from unscathed.campaigns.executors.execution import Execution
from unscathed.cli import main
from unscathed.data.speech.corpus import read_corpus
from unscathed.formats.model_file import read_model
from unscathed.studies.loading import run_study
from unscathed.studies.speech import networks as speech_networks
from unscathed.studies.speech import study as speech
from unscathed.studies.speech.findings import Claim
from unscathed.studies.speech.study import SpeechStudy
from unscathed.support.errors import InputError

soundfile = pytest.importorskip("soundfile")
pytest.importorskip("kaldi_native_fbank")


def preset(name, **changes):
    return SpeechStudy(**tomllib.loads(Path(speech.__file__).parent.with_name(f"{name}.toml").read_text()) | changes)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Three phones that are tones in noise, and TIMIT's labels for silence and for what is not scored."""
    root, rng = tmp_path_factory.mktemp("tones"), np.random.default_rng(0)
    pitches = {"h#": 0, "pau": 0, "aa": 300, "iy": 900, "s": 2700, "q": 5000}
    for number in range(8):
        phones = rng.permutation(list(pitches))
        tones = np.concatenate([np.sin(np.arange(2400) * pitches[phone] * np.pi / 8000) for phone in phones])
        path = root / ("train" if number < 5 else "test") / f"{number}.wav"
        path.parent.mkdir(exist_ok=True)
        soundfile.write(path, 0.2 * tones + 0.05 * rng.normal(size=len(tones)), 16000)
        lines = (f"{2400 * place} {2400 * (place + 1)} {phone}\n" for place, phone in enumerate(phones))
        path.with_suffix(".phn").write_text("".join(lines))
    return root


def test_the_study_reports_its_models_and_resumes(corpus, tmp_path, monkeypatch):
    study = preset("speech-quick", data=str(corpus), training={"epochs": 3, "pretraining_epochs": 1}, stride=2)
    page = speech.run(study, tmp_path, Execution(jobs=1)).read_text()
    assert all(f"{part}:" in page for part in ("Table 1", "Table 2", *(f"Figure {n}" for n in range(1, 5))))

    data, path = read_corpus(corpus), tmp_path / "models" / "32-unit-dropout-retrained-m3-b3.safetensors"
    test = data.take(data.test_rows[data.y[data.test_rows] != "q"])
    error = 100 * np.mean(read_model(path).predict(test.X) != [data.fold.get(each, each) for each in test.y])
    table = pd.read_csv(tmp_path / "table-2.csv").set_index(["width", "method"])
    assert table.loc[(32, "unit-dropout"), "fixed point"] == pytest.approx(error)
    assert error < 30

    saved, trained, train = path.read_bytes(), [], speech_networks._train
    path.unlink()
    monkeypatch.setattr(speech_networks, "_train", lambda shared, task: trained.append(task[0]) or train(shared, task))
    assert speech.run(study, tmp_path, Execution(jobs=1)).read_text() == page
    assert list(map(str, trained)) == [path.stem]
    assert path.read_bytes() == saved
    with pytest.raises(InputError, match="other settings: seed"):
        speech.run(study.model_copy(update={"seed": 1}), tmp_path, Execution(jobs=1))


def test_shards_merge_into_the_whole_study(corpus, tmp_path, capsys):
    small = {"widths": [8, 12], "levels": [3], "signal_bits": [2, 3], "aware": None, "rates": [0.1], "trials": 2}
    study = preset("speech-quick", data=str(corpus), training={"epochs": 1, "pretraining_epochs": 0}, **small)
    speech.run(study, tmp_path / "whole", Execution(jobs=1))
    shards = [str(tmp_path / str(number)) for number in range(3)]
    for number, folder in enumerate(shards):
        assert "unfinished" in speech.run(study, Path(folder), Execution(jobs=1, shard=f"{number}/3")).read_text()
    assert len(list(tmp_path.glob("[012]/models/*-retrained*.safetensors"))) == 5

    assert main(["report", *shards[:2], "--out", str(tmp_path / "all")]) == 0
    assert "1 of 5 networks are missing. They lack shard 2 of 3" in capsys.readouterr().err
    assert main(["report", shards[2], "--out", str(tmp_path / "all")]) == 0
    for name in ("claims.csv", "table-1.csv", "table-2.csv", "neuron-dead/trials.csv", "figures/speech-1.svg"):
        assert (tmp_path / "all" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes(), name
    assert "unfinished" not in speech.run(study, tmp_path / "all", Execution(jobs=1)).read_text()

    page = (tmp_path / "whole/report.html").read_text()
    (tmp_path / "whole/report.html").unlink()
    assert main(["report", str(tmp_path / "whole")]) == 0 and (tmp_path / "whole/report.html").read_text() == page


@pytest.mark.parametrize("name", ["speech", "speech-paper"])
def test_presets_train_each_shared_stage_once(name):
    study = preset(name, aware=None)
    study.check()
    stages = pd.Series([entry.stage for entry in speech_networks.entries(study)]).value_counts()
    assert stages.to_dict() == {"pretrained": 3, "float": 5, "direct": 16, "retrained": 16}


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [(0.1, 0.9, "holds"), (-0.1, 0.5, "unclear"), (1.1, 2, "fails"), (-2, -1, "fails")],
)
def test_a_verdict_takes_the_whole_interval(low, high, verdict):
    assert Claim("", "", Estimate((low + high) / 2, low, high), (0, 1)).verdict == verdict


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "Name one with --data"),
        ({"levels": [4]}, "must be odd"),
        ({"training": {"width": 8}}, 'sets "width" itself'),
        ({"training": {"epoch": 8}}, 'Did you mean "epochs"'),
        ({"width": 8}, "width: extra inputs"),
    ],
)
def test_bad_studies_are_refused_before_any_work(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        run_study("speech", tmp_path / "out", Execution(), **changes)
    assert not (tmp_path / "out").exists()
