"""What users have stored must keep opening. Never regenerate the samples of a released version."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

import unscathed as us
from tests.examples import MAKERS, example
from unscathed.faults.synapse_faults import SynapseDead
from unscathed.formats import model_file

SAMPLES = Path(__file__).parent / "version-1"
SAVED = [kind for kind in MAKERS if kind != "module"]


@pytest.mark.parametrize("kind", SAVED)
def test_a_stored_model_answers_as_it_did(kind):
    answers = json.loads((SAMPLES / "answers.json").read_text())[kind]
    assert us.load(SAMPLES / f"{kind}.safetensors").predict(example(kind)[1].X).tolist() == answers


@pytest.mark.parametrize("name", ["compact.safetensors", "compact.json", "compact.nir"])
def test_a_stored_model_of_version_2_knows_its_training_rows(name):
    """It was trained on split 0 of iris. This also holds the hashing of rows to what it was."""
    model, data = us.load(SAMPLES.with_name("version-2") / name), us.load_data("iris")
    held_out = data.take(data.split(0)[1])
    found = us.sweep(model, data.X[::-1].astype(np.float32), data.y[::-1], rates=[0], trials=1).trials
    assert (found["samples"][0], found["correct"][0]) == (50, np.sum(model.predict(held_out.X) == held_out.y))


def test_a_stored_sweep_opens_and_goes_on(tmp_path):
    stored = us.read_results(SAMPLES / "sweep")
    assert len(stored.trials) == 6 and us.write_report(stored, tmp_path).exists()
    folder = shutil.copytree(SAMPLES / "sweep", tmp_path / "sweep")
    model, data = us.load(SAMPLES / "event.safetensors"), example("event")[1]
    more, anew = (us.sweep(model, data, rates=[0, 0.3], trials=5, out=out).trials for out in (folder, None))
    assert more.equals(anew) and set(stored.trials["task"]) < set(more["task"])


def test_a_stored_folder_of_other_work_is_refused(tmp_path):
    """Version 0.1.0 kept no sketch of a model's outputs, so only running its results again can tell."""
    sweep, scan = (shutil.copytree(SAMPLES / name, tmp_path / name) for name in ("sweep", "scan"))
    model, data = us.load(SAMPLES / "event.safetensors"), example("event")[1]
    assert us.scan(model, data, out=scan).missing == 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SynapseDead, "edit", lambda self, group, index, *_: us.Edit(group.name, index, "scale", -1.0))
        with pytest.raises(us.InputError, match=r"trial \d of \"event\" at rate 0.3"):
            us.sweep(model, data, rates=[0, 0.3], trials=5, out=sweep)
        shutil.copy(SAMPLES / "scan/run.json", scan)
        with pytest.raises(us.InputError, match="come out otherwise now"):
            us.scan(model, data, out=scan)


def test_a_stored_scan_opens():
    stored = us.read_results(SAMPLES / "scan")
    np.testing.assert_equal(stored.changed, us.scan(*example("event")).changed)


def rewritten(source, target, change):
    """A copy of a model file with its header changed, and a checksum that fits."""
    header, arrays = model_file.read_header(source), safetensors.numpy.load_file(source)
    change(header, arrays)
    header["checksum"] = model_file._checksum(header["model"], arrays)
    safetensors.numpy.save_file(arrays, target, {"unscathed": json.dumps(header)})
    return target


def test_a_newer_model_file_is_refused(tmp_path):
    newer = rewritten(
        SAMPLES / "event.safetensors", tmp_path / "m.safetensors", lambda header, _: header.update(version=3)
    )
    with pytest.raises(us.InputError, match=r"format version 3.*Upgrade"):
        us.load(newer)


@given(st.sampled_from(SAVED), st.floats(0, 0.999), st.integers(1, 255), st.booleans())
def test_a_damaged_model_file_is_refused_or_unchanged(tmp_path_factory, kind, place, flip, cut):
    content = bytearray((SAMPLES / f"{kind}.safetensors").read_bytes())
    at = int(place * len(content))
    content[at] ^= flip
    path = tmp_path_factory.mktemp("damaged") / "m.safetensors"
    path.write_bytes(content[:at] if cut else content)
    try:
        model = us.load(path)
    except us.InputError:
        return
    assert model_file.fingerprint(model) == model_file.fingerprint(us.load(SAMPLES / f"{kind}.safetensors"))


@pytest.mark.parametrize("kind", SAVED)
def test_a_model_file_with_senseless_arrays_never_crashes(tmp_path, kind):
    source, refused = SAMPLES / f"{kind}.safetensors", 0
    spoilers = [lambda a: a[1:], lambda a: a[..., None], lambda a: np.full_like(a, 100), lambda a: a - 100.5]
    for name in (name for name, array in safetensors.numpy.load_file(source).items() if array.ndim):
        for spoil in spoilers:
            path = rewritten(
                source,
                tmp_path / "m.safetensors",
                lambda _, a, n=name, f=spoil: a.update({n: f(a[n]).copy()}),
            )
            try:
                assert len(us.load(path).predict(example(kind)[1].X)) == 60
            except us.InputError:
                refused += 1
    assert refused > 3


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("synapses,47,remove,", "outside 0 to 46"),
        ("synapses,-1,remove,", "outside 0 to 46"),
        ("synapse,1,remove,", 'Did you mean "synapses"'),
        ("synapses,1,stick,", "line 2: unknown operation"),
        ("synapses,1,set,", "needs an operand"),
        ("synapses,one,remove,", "line 2"),
        ("hidden,1,or,0x1", 'unknown operation on "hidden"'),
        ("hidden,1,xor,0x1", "none can be flipped"),
    ],
)
def test_a_defect_map_that_does_not_fit(tmp_path, rows, message):
    (tmp_path / "chip.csv").write_text(f"group,index,operation,operand\n{rows}\n")
    model, data = example("event")
    with pytest.raises(us.InputError, match=message):
        model.predict(data.X, damage=us.load_defects(tmp_path / "chip.csv"))
