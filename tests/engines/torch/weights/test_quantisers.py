"""The sites of quantised modules, each held against an injection written by hand in its library."""

import copy
import pickle
from functools import partial

import brevitas.nn
import brevitas.quant
import numpy as np
import pytest
import torch
from brevitas.quant.experimental.float_quant_ocp import Fp8e4m3OCPWeightPerTensorFloat
from torch import nn
from torch.ao import quantization as ao
from torch.nn import functional
from torchao import quantization as torchao
from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
from torchao.quantization import qat
from torchao.quantization.pt2e import disable_observer, move_exported_model_to_eval, quantize_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

import unscathed as us
from unscathed.support.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
X = torch.randn(24, 64, generator=torch.Generator().manual_seed(0))
HIT = np.arange(0, 32 * 64, 7)


def floats():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 16)).eval()
    module[0].weight.data += 0.04
    return module


def own(module, inputs=X):
    with torch.no_grad():
        return module(inputs).float().numpy()


def flipped(codes, bits, bit, signed=True):
    """Codes with one bit of those at `HIT` inverted."""
    words = codes.detach().long().reshape(-1) % 2**bits
    words[HIT] ^= 1 << bit
    return torch.where(signed & (words >= 2 ** (bits - 1)), words - 2**bits, words).view(codes.shape)


def under_flips(model, name, bits, bit, inputs=X):
    model.outputs(inputs)
    assert model.network.sites[name].storage.bits == bits
    return model.outputs(inputs, damage=us.Damage((us.Edit(name, HIT, "xor", 1 << bit),)))


def with_first(module, weight):
    """What two layers give where the first has this weight."""
    with torch.no_grad():
        return module[2](functional.linear(X, weight, module[0].bias).relu()).numpy()


def assert_dead_is_zero(model, name, module):
    dead = us.Damage((us.Edit(name, np.arange(32 * 64), "remove"),))
    np.testing.assert_allclose(model.outputs(X, damage=dead), with_first(module, torch.zeros(32, 64)), atol=1e-5)


def assert_same(found, expected, clean):
    np.testing.assert_allclose(found, expected, atol=1e-5, rtol=1e-5)
    assert not np.allclose(found, clean, atol=1e-2)


TORCHAO = {
    "int8": (torchao.Int8WeightOnlyConfig(), 8),
    "int8 with int8 activations": (torchao.Int8DynamicActivationInt8WeightConfig(), 8),
    "int4": (torchao.IntxWeightOnlyConfig(torch.int4, torchao.PerGroup(32), torchao.MappingType.ASYMMETRIC), 4),
    "float8": (torchao.Float8WeightOnlyConfig(), 8),
}


@pytest.mark.parametrize("name", TORCHAO)
def test_torchao_weights(name):
    (config, bits), module = TORCHAO[name], floats()
    torchao.quantize_(module, config)
    model, clean, twin = us.from_torch(module), own(module), copy.deepcopy(module)
    codes = twin[0].weight.qdata.view(torch.int8)
    codes.copy_(flipped(codes, bits, bits - 1))
    assert_same(under_flips(model, "0.weight", bits, bits - 1), own(twin), clean)
    assert_same(under_flips(pickle.loads(pickle.dumps(model)), "0.weight", bits, bits - 1), own(twin), clean)
    assert_dead_is_zero(model, "0.weight", module)
    assert [group.name for group in model.network.sites.synapses()] == ["0.weight", "2.weight"]
    assert "0.weight.scale" in model.network.left_out()
    np.testing.assert_array_equal(own(module), clean)


def test_exported_torchao_weights_are_the_same_sites():
    torchao.quantize_(module := floats(), torchao.Int8WeightOnlyConfig())
    model = us.from_torch(torch.export.export(module, (X,)))
    assert_same(under_flips(model, "0.weight", 8, 7), under_flips(us.from_torch(module), "0.weight", 8, 7), own(module))
    assert [group.name for group in model.network.sites.synapses()] == ["0.weight", "2.weight"]


def test_torchao_int4_packed_for_the_cpu():
    module = floats()
    torchao.quantize_(module, PrototypeInt4WeightOnlyConfig(group_size=32))
    scales, offsets = module[0].weight.scale_and_zero.permute(2, 1, 0).repeat_interleave(32, 2)
    weight = torch.from_numpy(own(module[0], torch.eye(64))).T - module[0].bias.detach()[:, None]
    codes = flipped(((weight - offsets) / scales + 8).round(), 4, 3, signed=False)
    found = under_flips(us.from_torch(module), "0.weight", 4, 3)
    assert_same(found, with_first(module, (codes - 8) * scales + offsets), own(module))
    dead = us.Damage((us.Edit("0.weight", np.arange(0, weight.numel(), 2), "remove"),))
    halved = weight * torch.arange(64).remainder(2)
    assert_same(us.from_torch(module).outputs(X, damage=dead), with_first(module, halved), own(module))


@pytest.mark.parametrize("kind", [nn.Embedding, partial(nn.EmbeddingBag, mode="sum")])
def test_a_dead_synapse_of_an_eager_embedding_is_exactly_zero(kind):
    table = kind(10, 4)
    table.qconfig, tokens = ao.float_qparams_weight_only_qconfig, torch.arange(12).view(6, 2) % 10
    module = ao.convert(ao.prepare(nn.Sequential(table)))
    expected = module(tokens) * torch.tensor([0, 1, 0, 1])
    found = us.from_torch(module).outputs(
        tokens, damage=us.Damage((us.Edit("0.weight", np.arange(0, 40, 2), "remove"),))
    )
    np.testing.assert_allclose(found, expected, atol=1e-6)


def pt2e(prepare):
    graph = torch.export.export(floats(), (X,), dynamic_shapes=({0: torch.export.Dim.AUTO},)).module()
    config = x86.get_default_x86_inductor_quantization_config(is_qat=prepare is quantize_pt2e.prepare_qat_pt2e)
    graph = prepare(graph, x86.X86InductorQuantizer().set_global(config))
    graph(X)
    return graph


def test_pt2e_codes_are_hit_and_the_floats_left_over_are_not():
    module = quantize_pt2e.convert_pt2e(pt2e(quantize_pt2e.prepare_pt2e))
    model, clean = us.from_torch(module), own(module)
    without_data = [group.name for group in model.network.sites.synapses()]
    found = under_flips(model, "_frozen_param0", 8, 7)
    assert (
        [group.name for group in model.network.sites.synapses()] == without_data == ["_frozen_param0", "_frozen_param1"]
    )
    assert "never reads" in model.network.left_out()["0.weight"]
    module._frozen_param0.copy_(flipped(module._frozen_param0, 8, 7))
    assert_same(found, own(module), clean)


def test_pt2e_in_training():
    module = move_exported_model_to_eval(pt2e(quantize_pt2e.prepare_qat_pt2e))
    found = under_flips(us.from_torch(module), "0.weight", 8, 7)
    module.apply(disable_observer)
    clean, first = own(module), next(each for each in module.modules() if len(getattr(each, "scale", ())) == 32)
    scale = first.scale[:, None]
    first.register_forward_hook(lambda _, __, weight: flipped((weight / scale).round(), 8, 7) * scale)
    assert_same(found, own(module), clean)


def trained_with(qconfig, module, inputs):
    module.qconfig = qconfig
    ao.prepare_qat(module.train(), inplace=True)(inputs)
    return module.eval()


@pytest.mark.parametrize("fused", [True, False])
def test_torch_ao_in_training(fused):
    quantiser = ao.FusedMovingAvgObsFakeQuantize if fused else ao.FakeQuantize
    weight = quantiser.with_args(observer=ao.MovingAveragePerChannelMinMaxObserver, quant_min=0, quant_max=15)
    module = trained_with(ao.QConfig(activation=nn.Identity, weight=weight), floats(), X)
    model, layer = us.from_torch(module), module[0]
    found = under_flips(model, "0.weight", 4, 3)
    assert layer.weight_fake_quant.observer_enabled.all()
    scale, zero = layer.weight_fake_quant.scale[:, None], layer.weight_fake_quant.zero_point[:, None]
    codes = flipped(((layer.weight / scale).round() + zero).clamp(0, 15), 4, 3, signed=False)
    assert_same(found, with_first(module, (codes - zero) * scale), own(module))
    assert_dead_is_zero(model, "0.weight", module)


def test_a_norm_that_is_folded_in_training_gives_the_codes_of_the_converted_layer():
    torch.manual_seed(0)
    module = nn.Sequential(ao.QuantStub(), nn.Conv2d(2, 5, 3), nn.BatchNorm2d(5), nn.Flatten(), ao.DeQuantStub())
    module[2].weight.data = torch.tensor([1.0, -2, 0.5, -0.1, 3])
    images = torch.randn(9, 2, 4, 4)
    module = trained_with(ao.get_default_qat_qconfig(), ao.fuse_modules_qat(module, ["1", "2"]), images)
    model = us.from_torch(module)
    model.outputs(images)
    np.testing.assert_allclose(
        model.network.sites["1.weight"].values, ao.convert(module)[1].weight().int_repr(), atol=1
    )


def test_quantisers_that_have_seen_no_data_are_refused():
    module = floats().train()
    module.qconfig = ao.get_default_qat_qconfig()
    with pytest.raises(InputError, match="seen no data"):
        us.from_torch(ao.prepare_qat(module)).predict(X)


def test_torchao_in_training():
    module = floats()
    config = qat.IntxFakeQuantizeConfig(torch.int4, group_size=32, is_symmetric=False)
    torchao.quantize_(module, qat.QATConfig(weight_config=config, step="prepare"))
    clean, quantiser = own(module), module[0].weight_fake_quantizer
    scale, zero = (each.repeat_interleave(32, 1) for each in (quantiser.scale, quantiser.zero_point))
    codes = flipped((quantiser(module[0].weight) / scale).round() + zero, 4, 3)
    model = us.from_torch(module)
    assert_same(under_flips(model, "0.weight", 4, 3), with_first(module, (codes - zero) * scale), clean)
    assert_dead_is_zero(model, "0.weight", module)


def test_torchao_in_training_for_float8():
    module = floats()
    torchao.quantize_(module, qat.QATConfig(weight_config=qat.Float8FakeQuantizeConfig(), step="prepare"))
    weight = module[0].weight_fake_quantizer(module[0].weight).detach()
    weight.view(-1)[HIT] *= -1
    assert_same(under_flips(us.from_torch(module), "0.weight", 8, 7), with_first(module, weight), own(module))


BREVITAS = {
    "Int8WeightPerTensorFloat": (5, True),
    "Int8WeightPerTensorFixedPoint": (3, True),
    "ShiftedUint8WeightPerChannelFloat": (6, False),
    "SignedTernaryWeightPerTensorConst": (2, True),
    "SignedBinaryWeightPerTensorConst": (1, False),
}


@pytest.mark.parametrize("name", BREVITAS)
def test_brevitas(name):
    (bits, signed), module = BREVITAS[name], floats()
    options = {"weight_bit_width": bits} if bits > 2 else {}
    layer = brevitas.nn.QuantLinear(64, 32, weight_quant=getattr(brevitas.quant, name), **options)
    layer.weight.data, module[0] = module[0].weight.data, layer.eval()
    model, weight = us.from_torch(module), layer.quant_weight()
    assert model.network.sites["0.weight"].storage.bits == bits
    if bits == 1:
        by_hand = (2 * flipped(weight.value > 0, 1, 0, False) - 1) * weight.scale
    else:
        codes = (weight.value / weight.scale + weight.zero_point).round()
        by_hand = (flipped(codes, bits, bits - 1, signed) - weight.zero_point) * weight.scale
    assert_same(under_flips(model, "0.weight", bits, bits - 1), with_first(module, by_hand), own(module))
    assert_dead_is_zero(model, "0.weight", module)


def test_the_gates_of_a_brevitas_lstm():
    torch.manual_seed(0)
    module, steps = brevitas.nn.QuantLSTM(3, 6, batch_first=True, weight_bit_width=4).eval(), torch.randn(5, 4, 3)
    model, name = us.from_torch(module), "layers.0.0.cell_gate_params.hidden_weight.weight"
    found = model.outputs(steps, damage=us.Damage((us.Edit(name, np.arange(36), "scale", -1.0),)))
    assert model.bits == 4 * 4 * (18 + 36)
    module.get_parameter(name).data.neg_()
    np.testing.assert_allclose(found, module(steps)[0].detach(), atol=1e-6)


@pytest.mark.parametrize("per_channel", [False, True])
def test_eager_int8_with_a_zero_point(per_channel):
    observer = ao.PerChannelMinMaxObserver if per_channel else ao.MinMaxObserver
    scheme = torch.per_channel_affine if per_channel else torch.per_tensor_affine
    qconfig = ao.QConfig(ao.default_dynamic_quant_observer, observer.with_args(dtype=torch.qint8, qscheme=scheme))
    module = ao.quantize_dynamic(floats(), {"0": qconfig})
    model = us.from_torch(module)
    np.testing.assert_array_equal(model.network.sites["0.weight"].values, module[0].weight().int_repr())
    dead = model.outputs(X, damage=us.Damage((us.Edit("0.weight", np.arange(32 * 64), "remove"),)))
    np.testing.assert_allclose(dead[0], own(module[2], module[0].bias().relu()), atol=1e-5)


class Layer(nn.Module):
    """A linear layer whose weight is `make(self)`. The tensor `weight` is a parameter, and others are buffers."""

    def __init__(self, make, **tensors):
        super().__init__()
        self.make, self.bias = make, floats()[0].bias
        for name, tensor in tensors.items():
            if name == "weight":
                self.weight = nn.Parameter(tensor.clone())
            else:
                self.register_buffer(name, tensor)

    def forward(self, x):
        return functional.linear(x, self.make(self), self.bias)


def around(layer):
    module = floats()
    module[0] = layer
    return module


W = floats()[0].weight.detach()
STEP = W.abs().max() / 7
NIBBLES = (W / STEP).round().to(torch.uint8) + 8 & 15


def straight_through(layer):
    step = layer.weight.abs().max() / 7
    return layer.weight + ((layer.weight / step).round() * step - layer.weight).detach()


def binary_in_place(layer):
    if not hasattr(layer.weight, "latent"):
        layer.weight.latent = layer.weight.data.clone()
    layer.weight.data = layer.weight.latent.sign()
    return layer.weight


def ternary(layer):
    return 0.1 * ((layer.weight > 0.05).float() - (layer.weight < -0.05).float())


def unpacked(layer):
    return (torch.stack([layer.table & 15, layer.table >> 4], -1).view(32, 64).float() - 8) * STEP


def dorefa(layer):
    return 2 * torch.round((layer.weight.tanh() / (2 * layer.weight.tanh().abs().max()) + 0.5) * 7) / 7 - 1


# The layer, its group, its bits, whether they are signed, its codes, and the weight that codes stand for.
BY_HAND = {
    "straight through": (Layer(straight_through, weight=W), "weight", 4, True, (W / STEP).round(), lambda q: q * STEP),
    "clamped first": (
        Layer(lambda m: (m.weight * 64).clamp(-32, 31).round() / 64, weight=W),
        *("weight", 6, True, (W * 64).round(), lambda q: q / 64),
    ),
    "in place": (
        Layer(lambda m: m.weight.clone().mul_(64).round_().clamp_(-32, 31).div_(64), weight=W),
        *("weight", 6, True, (W * 64).round(), lambda q: q / 64),
    ),
    "sign": (
        Layer(lambda m: m.weight.sign() * m.weight.abs().mean(1, keepdim=True), weight=W),
        *("weight", 1, False, W > 0, lambda q: (2 * q - 1) * W.abs().mean(1, keepdim=True)),
    ),
    "where": (
        Layer(lambda m: torch.where(m.weight > 0, 0.1, -0.1), weight=W),
        *("weight", 1, False, W > 0, lambda q: 0.2 * q - 0.1),
    ),
    "signs in place of the master": (
        Layer(binary_in_place, weight=W),
        "weight",
        1,
        False,
        W > 0,
        lambda q: 2.0 * q - 1,
    ),
    "ternary": (Layer(ternary, weight=W), "weight", 2, True, W.sign() * (W.abs() > 0.05), lambda q: 0.1 * q),
    "dorefa": (
        Layer(dorefa, weight=W),
        *("weight", 3, False, ((W.tanh() / W.tanh().abs().max() + 1) * 3.5).round(), lambda q: 2 * q / 7 - 1),
    ),
    "buffer": (
        Layer(lambda m: (m.table.float() - m.middle) * m.step, table=NIBBLES, middle=torch.full((32, 1), 8), step=STEP),
        *("table", 8, False, NIBBLES, lambda q: (q - 8) * STEP),
    ),
    "buffer with a float offset": (
        Layer(lambda m: m.table * STEP - 0.123, table=NIBBLES),
        *("table", 8, False, NIBBLES, lambda q: q * STEP - 0.123),
    ),
    "two to a byte": (
        Layer(unpacked, table=NIBBLES[:, ::2] | NIBBLES[:, 1::2] << 4),
        *("table", 4, False, NIBBLES, lambda q: (q - 8) * STEP),
    ),
}


@pytest.mark.parametrize("name", BY_HAND)
def test_quantisers_written_by_hand(name):
    layer, group, bits, signed, codes, weight_of = BY_HAND[name]
    model, before = us.from_torch(module := around(layer)), copy.deepcopy(layer.state_dict())
    expected = with_first(module, weight_of(flipped(codes, bits, bits - 1, signed)))
    found = under_flips(model, f"0.{group}", bits, bits - 1)
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=1e-4)
    assert model.network.sites[f"0.{group}"].shape == (32, 64)
    assert_dead_is_zero(model, f"0.{group}", module)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_a_scripted_quantiser():
    class Rounding(nn.Linear):
        def forward(self, x):
            return functional.linear(x, (self.weight * 64).round().clamp(-32, 31) / 64, self.bias)

    layer = Rounding(64, 32)
    expected = with_first(around(layer), flipped((layer.weight * 64).round(), 6, 5) / 64)
    model = us.from_torch(torch.jit.trace(around(layer), X))
    assert_same(under_flips(model, "0.weight", 6, 5), expected, model.outputs(X))


def test_looked_up_codes_whose_zero_point_is_subtracted_from_the_rows():
    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", NIBBLES)
            self.register_buffer("zeros", torch.arange(32, dtype=torch.uint8) % 16)

        def forward(self, tokens):
            return (self.rows[tokens].float() - self.zeros[tokens].unsqueeze(-1)) * STEP + 1

    dead = us.Damage((us.Edit("rows", np.arange(32 * 64), "remove"),))
    assert (us.from_torch(Table()).outputs(np.arange(32).reshape(16, 2), damage=dead) == 1).all()


class LateZeroPoint(Layer):
    def forward(self, x):
        return (x @ self.table.T.float() - 8 * x.sum(-1, keepdim=True)) * STEP


REFUSED = {
    "a codebook": Layer(lambda m: m.levels[m.table.long()], table=NIBBLES, levels=torch.randn(16)),
    "fixed scale": Layer(lambda m: m.weight.sign() * 2 ** m.weight.abs().log2().round(), weight=W),
    "for another": Layer(lambda m: torch.cat([each.mul(64).round() / 64 for each in m.weight.split(20)]), weight=W),
    "after the product": LateZeroPoint(None, table=NIBBLES),
    "not its codes times": Layer(lambda m: m.table.float().square(), table=NIBBLES),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_is_not_understood_is_refused(cause):
    with pytest.raises(InputError, match="cannot be read"):
        us.from_torch(around(REFUSED[cause])).predict(X)


def test_dropping_small_weights_is_no_quantiser():
    model = us.from_torch(around(Layer(lambda m: m.weight * (m.weight.abs() > 0.05), weight=W)))
    model.predict(X)
    assert str(model.network.sites["0.weight"].storage) == "float32"


def test_brevitas_float8():
    module = floats()
    module[0] = layer = brevitas.nn.QuantLinear(64, 32, weight_quant=Fp8e4m3OCPWeightPerTensorFloat).eval()
    weight = layer.quant_weight()
    codes = flipped((weight.value / weight.scale).to(torch.float8_e4m3fn).view(torch.int8), 8, 7).char()
    expected = with_first(module, codes.view(torch.float8_e4m3fn).float() * weight.scale)
    assert_same(under_flips(us.from_torch(module), "0.weight", 8, 7), expected, own(module))


def test_a_dead_cell_of_a_differential_pair_conducts_nothing():
    module = around(Layer(lambda m: (m.plus.float() - m.minus.float()) * STEP, plus=NIBBLES, minus=NIBBLES.flip(0)))
    found = us.from_torch(module).outputs(X, damage=us.Damage((us.Edit("0.plus", np.arange(32 * 64), "remove"),)))
    assert_same(found, with_first(module, NIBBLES.flip(0) * -STEP), own(module))


def test_training_follows_the_codes_from_step_to_step():
    module, rng = around(Layer(straight_through, weight=W)), np.random.default_rng(0)
    optimiser = torch.optim.SGD(module.parameters(), 0.01)
    for _ in range(4):
        with us.under_damage(module, "bit-flip", 0.05, rng, only="0") as damage:
            outputs = module(X)
        np.testing.assert_allclose(outputs.detach(), us.from_torch(module).outputs(X, damage=damage), atol=1e-4)
        optimiser.zero_grad()
        outputs.square().sum().backward()
        optimiser.step()
    assert (module[0].weight - W).abs().max() > STEP


@pytest.mark.parametrize("version", [0, 1])
def test_torch_ao_trains_under_damage_to_its_codes(version):
    module = trained_with(ao.get_default_qat_qconfig(version=version), floats(), X).train()
    for _ in range(3):
        with us.under_damage(module, "synapse-dead", 1.0, only="0"):
            outputs = module(X)
        assert (outputs == outputs[0]).all()


def test_a_block_in_which_the_quantiser_does_not_run_is_refused():
    module = around(Layer(lambda m: m.weight if m.training else straight_through(m), weight=W)).train()
    with pytest.raises(InputError, match="had no effect"), us.under_damage(module, "synapse-dead", 0.5):
        module(X)


def test_gradients_reach_the_codes_under_a_negative_scale():
    def folded(layer):
        scaled = layer.weight * layer.norm
        return scaled + ((scaled / STEP).round().clamp(-8, 7) * STEP - scaled).detach()

    module = around(Layer(folded, weight=W, norm=torch.tensor([[1.0], [-1.0]]).repeat(16, 1)))
    network = us.from_torch(module).network
    groups, forward = network.differentiable(network.prepare(X))
    values = {group.name: torch.tensor(group.flat, requires_grad=True) for group in groups}
    forward(np.arange(len(X)), values, us.Damage()).sum().backward()
    weight = folded(module[0]).detach().requires_grad_()
    module[2](functional.linear(X, weight, module[0].bias).relu()).sum().backward()
    torch.testing.assert_close(values["0.weight"].grad.view(32, 64), weight.grad)


def test_an_eager_convolution_reaches_another_process():
    module, images = ao.QuantWrapper(nn.Conv1d(4, 3, 5)).eval(), X.view(24, 4, 16)
    module.qconfig = ao.default_qconfig
    (module := ao.prepare(module))(images)
    sent = pickle.loads(pickle.dumps(us.from_torch(module := ao.convert(module))))
    np.testing.assert_array_equal(sent.outputs(images), own(module, images))


def test_binary_weights_can_be_held_dead():
    class Binary(nn.Linear):
        def forward(self, x):
            return x @ self.weight.sign().T

    network = us.from_torch(Binary(64, 3)).network
    dead = network.with_values({"weight": np.full((3, 64), network.sites["weight"].zero)})
    assert not us.Model(dead, "dead").outputs(X).any()


def test_ternary_weights_whose_scale_comes_from_their_own_mask():
    def parts(weight):
        kept = (weight.abs() > 0.7 * weight.abs().mean()).float()
        return weight.sign() * kept, (weight.abs() * kept).sum() / kept.sum()

    class Ternary(nn.Linear):
        def forward(self, x):
            return functional.linear(x, torch.mul(*parts(self.weight)), self.bias)

    module = floats()
    module[0] = Ternary(64, 32)
    codes, scale = parts(module[0].weight)
    found = under_flips(us.from_torch(module), "0.weight", 2, 0)
    assert_same(found, with_first(module, flipped(codes, 2, 0) * scale), own(module))


def test_observers_may_move_their_scales_between_blocks():
    module = trained_with(ao.get_default_qat_qconfig(), floats(), X).train()
    for _ in range(3):
        with us.under_damage(module, "synapse-dead", 1.0, only="0", inputs=X):
            outputs = module(X)
        assert (outputs == outputs[0]).all()
        next(each for each in module.parameters() if each.ndim == 2).data *= 1.003
