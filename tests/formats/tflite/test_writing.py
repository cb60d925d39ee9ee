"""Files with faults in them, as TFLite Micro runs them."""

import numpy as np
import pytest

import unscathed as us
from tests.formats.tflite.files import File, run
from unscathed.cli import main

DEFECTS = """group,index,operation,operand
conv1.weight,17,xor,0x80
conv1.bias,2,xor,0x80000000
depthwise1.weight,5,remove,
constant1.bias,1,set,-100
dense1.weight,40,or,0x40
"""


def edit(group, index, operation="xor", operand=64):
    return us.Damage((us.Edit(group, np.array([index]), operation, np.uint64(operand)),))


@pytest.fixture
def file():
    file = File((5, 5, 3))
    x = file.binary("ADD", file.conv(file.conv(0, 4), 4, depthwise=True), file.constant((4,)))
    file.dense(x, 6)
    return file


@pytest.fixture
def path(file, tmp_path):
    (path := tmp_path / "net.tflite").write_bytes(file.content())
    return path


def test_the_device_gives_what_was_found(file, path, tmp_path):
    (defects := tmp_path / "chip.csv").write_text(DEFECTS)
    out, X = tmp_path / "faulty.tflite", file.codes(30)
    assert main(["export", str(path), "--to", "tflite", "--defects", str(defects), "--out", str(out)]) == 0
    found = us.load(path).outputs(X, damage=us.load_defects(defects))
    np.testing.assert_array_equal(run(out.read_bytes(), X), found)
    assert np.any(found != run(path.read_bytes(), X))
    assert 4 <= np.count_nonzero(np.fromfile(out, np.uint8) != np.fromfile(path, np.uint8)) <= 5


def test_a_saved_model_is_still_written_as_its_file(path, tmp_path):
    us.save(us.load(path), tmp_path / "net.safetensors")
    us.export(us.load(tmp_path / "net.safetensors"), tmp_path / "again.tflite", to="tflite")
    assert (tmp_path / "again.tflite").read_bytes() == path.read_bytes()


def twins(tmp_path, one_tensor):
    file = File((8,))
    file.dense(file.dense(0, 8), 8)
    first, second = file.graph.operators
    if one_tensor:
        second.inputs[1] = first.inputs[1]
    else:
        file.graph.tensors[second.inputs[1]].buffer = file.graph.tensors[first.inputs[1]].buffer
    (tmp_path / "net.tflite").write_bytes(file.content())
    return us.load(tmp_path / "net.tflite"), file.codes(30)


def test_a_fault_in_a_shared_buffer_hits_one_layer(tmp_path):
    model, X = twins(tmp_path, one_tensor=False)
    assert "stores dense1.weight and dense2.weight once" in model.assumptions[0]
    damage = edit("dense2.weight", 3) + edit("dense1.bias", 0, operand=4096)
    us.export(model, out := tmp_path / "faulty.tflite", to="tflite", damage=damage)
    for runtime in ("tflite-micro", "xnnpack"):
        expected = us.load(tmp_path / "net.tflite", rounding=runtime).outputs(X, damage=damage)
        np.testing.assert_array_equal(run(out.read_bytes(), X, runtime), expected)


def test_one_tensor_cannot_have_two_faults(tmp_path):
    model, _ = twins(tmp_path, one_tensor=True)
    with pytest.raises(us.InputError, match="are one tensor in the file"):
        us.export(model, tmp_path / "faulty.tflite", to="tflite", damage=edit("dense2.weight", 3))


@pytest.mark.parametrize(
    ("damage", "to", "words"),
    [
        (edit("conv1", 3, "remove", 0), "tflite", 'cannot hold the fault in "conv1"'),
        (edit("conv1.accumulator", 3), "tflite", "cannot hold the fault"),
        (edit("conv2.weight", 3), "tflite", "unknown group"),
        (edit("conv1.weight", 108), "tflite", "outside 0 to 107"),
        (edit("conv1.weight", 3), "nir", "only a TFLite file"),
    ],
)
def test_what_a_file_cannot_hold_is_refused(damage, to, words, path, tmp_path):
    with pytest.raises(us.InputError, match=words):
        us.export(us.load(path), tmp_path / "faulty", to=to, damage=damage)
    assert not (tmp_path / "faulty").exists()


def test_a_clipped_model_is_refused(file, path, tmp_path):
    model = us.load(path)
    clipped = us.Model(model.network.clipped([model.prepare(file.codes(2) // 8)]))
    with pytest.raises(us.InputError, match="differs from its file"):
        us.export(clipped, tmp_path / "faulty.tflite", to="tflite")
