import pickle
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch

from unscathed.formats.model_file import fingerprint, save
from unscathed.formats.modules import read_module
from unscathed.hardware.error_correction import ErrorCorrection
from unscathed.models.model import Origin
from unscathed.support.errors import InputError

SOURCE = """
import threading
import torch
from torch import nn

def net():
    module = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.ReLU(), nn.Linear(5, 3))
    module.lock = threading.Lock()
    return module

def wider():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 3))

def packed():
    return torch.ao.quantization.quantize_dynamic(net().eval(), inplace=True)

def broken():
    raise OSError("no checkpoint")

def number():
    return 3
"""
X = np.random.default_rng(0).normal(size=(20, 4))


@pytest.fixture
def source(tmp_path):
    (tmp_path / "mine.py").write_text(SOURCE)
    return tmp_path / "mine.py"


def outputs(model):
    return model.network.respond(model.prepare(3 * X))


def hardened(model):
    network = model.network
    network = network.with_values({"3.weight": network.sites["3.weight"].values // 2})
    return replace(
        model,
        network=network.clipped([network.prepare(X)]),
        hardware=ErrorCorrection({"0.weight": np.array([1, 4])}),
        origin=Origin("rows", "abc", np.array([2, 3])),
    )


def test_another_process_rebuilds_a_module_that_cannot_be_pickled(source):
    model = hardened(read_module(f"{source}:net"))
    model.network.module[0].bias.data += 1
    copy = pickle.loads(pickle.dumps(model))
    assert copy.method == "net" and copy.network.module is not model.network.module
    np.testing.assert_array_equal(outputs(copy), outputs(model))
    assert fingerprint(copy) == fingerprint(model)


def test_reading_twice_gives_the_same_model(source):
    assert fingerprint(read_module(f"{source}:net")) == fingerprint(read_module(f"{source}:net"))


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(("function", "storage"), [("net", None), ("net", "int4"), ("packed", None)])
def test_saved_weights_bring_back_the_whole_model(source, tmp_path, function, storage):
    spec, path = f"{source}:{function}", tmp_path / "w.safetensors"
    model = hardened(read_module(spec, storage=storage, classes=["a", "b", "c"]))
    save(model, path)
    copy = read_module(spec, path)
    np.testing.assert_array_equal(outputs(copy), outputs(model))
    np.testing.assert_array_equal(copy.network.sites["3.weight"].values, model.network.sites["3.weight"].values)
    assert fingerprint(copy) == fingerprint(model) != fingerprint(read_module(spec))
    assert copy.protection.sites["0.weight"].tolist() == [1, 4] and copy.classes == ("a", "b", "c")


def test_plain_pytorch_reads_our_weights_and_we_read_its(source, tmp_path):
    model, path = hardened(read_module(f"{source}:net")), tmp_path / "w.safetensors"
    save(model, path)
    module = read_module(f"{source}:net").network.module
    module.load_state_dict(safetensors.torch.load_file(path))
    np.testing.assert_array_equal(module[3].weight.detach(), model.network.sites["3.weight"].values)
    safetensors.torch.save_file(module.state_dict(), path)
    with torch.no_grad():
        expected = module.eval()(torch.tensor(3 * X).float())
    np.testing.assert_array_equal(outputs(read_module(f"{source}:net", path)), expected)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("nett", 'Did you mean "net"'),
        ("broken", "OSError: no checkpoint"),
        ("number", "not a int"),
        ("", "file.py:function"),
    ],
)
def test_a_bad_function_is_named(source, function, message):
    with pytest.raises(InputError, match=message):
        read_module(f"{source}:{function}")


def test_weights_that_do_not_fit_are_refused(source, tmp_path):
    path = tmp_path / "w.safetensors"
    save(read_module(f"{source}:wider"), path)
    with pytest.raises(InputError, match="size mismatch"):
        read_module(f"{source}:net", path)
    safetensors.torch.save_file({"other": torch.ones(1)}, path)
    with pytest.raises(InputError, match="lacks the module's tensors"):
        read_module(f"{source}:net", path)
    torch.save({}, path)
    with pytest.raises(InputError, match="it is a pickle, which can run code"):
        read_module(f"{source}:net", path)
    path.write_text("no tensors")
    with pytest.raises(InputError, match="not a readable safetensors"):
        read_module(f"{source}:net", path)
