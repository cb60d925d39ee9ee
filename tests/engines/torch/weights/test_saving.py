import json

import numpy as np
import pytest
import safetensors.torch
import torch

import unscathed as us
from unscathed.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
X = torch.randn(9, 6, generator=torch.Generator().manual_seed(0))
SOURCE = """
import torch
from torch import nn
from torch.ao import quantization as ao

def plain():
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3)).eval()

def parallel():
    return nn.DataParallel(plain())

def subclass():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_
    quantize_(module := plain(), Int8WeightOnlyConfig())
    return module

class Rounding(nn.Linear):
    def forward(self, x):
        return x @ (16 * self.weight).round().clamp(-8, 7).T

def rounding():
    return nn.Sequential(Rounding(6, 3))

class Guessed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.weight = nn.Parameter(torch.randn(2, 3)), nn.Parameter(torch.randn(3, 5))

    def forward(self, x):
        return (x.unflatten(1, (2, 3)) + self.table).sum(1) @ self.weight

def eager():
    module = plain()
    module[0].weight.data += 0.3
    weight = ao.MinMaxObserver.with_args(dtype=torch.qint8, qscheme=torch.per_tensor_affine)
    return ao.quantize_dynamic(module, {nn.Linear: ao.QConfig(ao.default_dynamic_quant_observer, weight)})
"""


@pytest.fixture
def source(tmp_path):
    (tmp_path / "net.py").write_text(SOURCE)
    return tmp_path / "net.py"


@pytest.mark.parametrize(
    ("function", "storage"), [("subclass", None), ("rounding", None), ("eager", None), ("plain", "int4")]
)
def test_other_codes_come_back_from_a_file(source, tmp_path, function, storage):
    built = us.load(f"{source}:{function}", storage=storage)
    codes = built.network.sites["0.weight"].values // 2
    model = us.Model(built.network.with_values({"0.weight": codes}), "changed")
    us.save(model, path := tmp_path / "w.safetensors")
    loaded = us.load(f"{source}:{function}", weights=path)
    np.testing.assert_array_equal(loaded.network.sites["0.weight"].values, codes)
    np.testing.assert_array_equal(loaded.outputs(X), model.outputs(X))
    assert not np.allclose(loaded.outputs(X), built.outputs(X))


@pytest.mark.parametrize("function", ["plain", "parallel"])
@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod."])
def test_the_prefixes_of_wrappers_do_not_matter(source, tmp_path, function, prefix):
    module = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3))
    tensors = {prefix + name: each for name, each in module.state_dict().items()}
    safetensors.torch.save_file(tensors, path := tmp_path / "w.safetensors")
    np.testing.assert_allclose(us.load(f"{source}:{function}", weights=path).outputs(X), module(X).detach(), atol=1e-6)


def as_in_the_first_version(path, change):
    """Rewrite a file with `change(tensors, content)`, and with "scales" in its header."""
    with safetensors.safe_open(path, "pt") as file:
        ((key, text),) = file.metadata().items()
    tensors, content = safetensors.torch.load(path.read_bytes()), json.loads(text)
    content["scales"] = content.pop("channel scales")
    change(tensors, content)
    safetensors.torch.save_file(tensors, path, {key: json.dumps(content)})


def test_an_integer_storage_of_the_first_version_has_one_scale_a_tensor(source, tmp_path):
    us.save(model := us.load(f"{source}:plain", storage="int4-per-tensor"), path := tmp_path / "w.safetensors")
    as_in_the_first_version(path, lambda _, content: content["options"].update(storage="int4"))
    loaded = us.load(f"{source}:plain", weights=path)
    assert loaded.network.settings == model.network.settings
    np.testing.assert_array_equal(loaded.outputs(X), model.outputs(X))


def test_eager_codes_of_the_first_version_were_counted_from_their_zero_point(source, tmp_path):
    us.save(model := us.load(f"{source}:eager"), path := tmp_path / "w.safetensors")

    def shift(tensors, _):
        for layer in (0, 2):
            tensors[f"{layer}.weight#codes"] -= model.network.module[layer].weight().q_zero_point()

    as_in_the_first_version(path, shift)
    np.testing.assert_array_equal(us.load(f"{source}:eager", weights=path).outputs(X), model.outputs(X))


def test_sites_that_are_guessed_without_data_spoil_no_file_and_are_not_silent(source, tmp_path, caplog, capsys):
    model = us.load(f"{source}:Guessed", storage="int3")
    us.save(model, before := tmp_path / "before.safetensors")
    expected = model.outputs(X)
    assert "other synapses in table, weight" in caplog.text
    us.save(model, after := tmp_path / "after.safetensors")
    for path in (before, after):
        np.testing.assert_allclose(us.load(f"{source}:Guessed", weights=path).outputs(X), expected, atol=1e-6)
    for function in ("Guessed", "plain"):
        main(["info", f"{source}:{function}"])
        assert ("guessed from" in capsys.readouterr().out) == (function == "Guessed")
