import pickle
import warnings
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from tests.engines.torch.zoo import ZOO, draw, mlp, outputs_under, plain_outputs, ready, specimen
from unscathed.data.dataset import as_dataset
from unscathed.engines.torch import stacking
from unscathed.faults.base import fitting
from unscathed.faults.damage import Damage, Edit
from unscathed.faults.sampling import as_indices
from unscathed.formats.modules import from_torch
from unscathed.models.evaluator import Evaluator
from unscathed.models.tasks.measure import Measure
from unscathed.support.errors import InputError


def one(group, index, operation, operand=0.0):
    return Damage((Edit(group, np.array(index), operation, operand),))


def portrait(module):
    """Everything about a module that a run could disturb."""
    tensors = [*module.named_parameters(), *module.named_buffers()]
    return (
        [(name, id(t), t._version, t.detach().double().numpy().tobytes()) for name, t in tensors],
        [
            (each.training, list(each._forward_hooks), list(each._forward_pre_hooks), sorted(vars(each)))
            for each in module.modules()
        ],
    )


@pytest.mark.parametrize("name", ZOO)
def test_dead_synapses_equal_zeros_written_by_hand(name):
    module, X = specimen(name)
    network, inputs = ready(module, X)
    (damage,) = draw(network, inputs, "synapse-dead", 0.3)
    twin, _ = specimen(name)
    tensors = dict(twin.named_parameters())
    for edit in damage.edits:
        index = as_indices(edit.index)
        if edit.group not in tensors:
            index = twin.get_buffer(f"{edit.group}_mask").flatten().nonzero()[index, 0].numpy()
        tensor = tensors.get(edit.group, tensors.get(f"{edit.group}_orig"))
        tensor.data[np.unravel_index(index, tensor.shape)] = 0
    damaged, clean = outputs_under(network, inputs, [damage, Damage()])
    np.testing.assert_allclose(damaged, plain_outputs(twin, X), rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(clean, plain_outputs(module, X), rtol=1e-4, atol=1e-4)
    assert not np.allclose(damaged, clean)


@pytest.mark.parametrize("name", ZOO)
def test_every_fault_acts_and_leaves_nothing_behind(name):
    module, X = specimen(name)
    before, given, random_state = portrait(module), X.copy(), torch.get_rng_state()
    network, inputs = ready(module, X)
    clean = network.respond(inputs)
    for fault in fitting(network.sites_on(inputs)):
        damages = draw(network, inputs, fault, 0.5, 2)
        first, _, again, after = outputs_under(network, inputs, [*damages, damages[0], Damage()])
        assert not np.allclose(first, clean), fault
        np.testing.assert_allclose(again, first, rtol=1e-5, err_msg=fault)
        np.testing.assert_allclose(after, clean, rtol=1e-4, atol=1e-4, err_msg=fault)
    assert portrait(module) == before
    assert np.array_equal(X, given) and torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_the_module_comes_back_after_an_exception(error):
    module, X = specimen("convolutional")
    network, inputs = ready(module, X)
    damages = draw(network, inputs, ["bit-flip", "neuron-dead"], 0.2)

    def fail(*_):
        raise error

    module.fc2.register_forward_pre_hook(fail)
    before = portrait(module)
    with pytest.raises(error):
        outputs_under(network, inputs, damages)
    assert portrait(module) == before and torch.is_grad_enabled()


def test_the_module_is_back_while_results_are_read():
    module, X = specimen("relu")
    network, inputs = ready(module, X)
    before = portrait(module)
    results = network.evaluate(inputs, draw(network, inputs, "synapse-dead", 1.0))
    next(results)
    assert portrait(module) == before


def test_a_module_that_writes_to_its_input_and_its_state_changes_neither():
    class Untidy(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.log, self.total = nn.Linear(6, 3), [], torch.zeros(3)
            self.table = nn.Embedding(2, 3, max_norm=0.1)
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.log.append(self.calls.add_(1))
            extra = self.total.add_(1) * self.calls * len(self.log) + self.table(torch.tensor(0))
            return self.layer(x.mul_(2)) + extra

        def tidy(self):
            self.log.clear(), self.total.fill_(2), self.calls.fill_(3)

    module, x = Untidy(), torch.ones(5, 6)
    before = portrait(module)
    outputs = outputs_under(*ready(module, x, batch_size=2, reset="tidy"), [Damage()] * 2)
    np.testing.assert_allclose(outputs, np.broadcast_to(outputs[0, 0], outputs.shape), atol=1e-6)
    assert portrait(module) == before and not module.log and not module.total.any() and (x == 1).all()


def test_renaming_and_nesting_change_no_result():
    module, X = specimen("relu")
    nested = nn.Sequential(OrderedDict(z=nn.Sequential(module[0], module[1]), a=nn.Sequential(module[2:])))
    results = []
    for each in (module, nested):
        network, inputs = ready(each, X)
        results.append(
            outputs_under(network, inputs, draw(network, inputs, ["weight-random", "neuron-random"], 0.3, 3))
        )
    np.testing.assert_array_equal(*results)


def test_only_the_selected_tensors_change():
    module, X = specimen("relu")
    seen = {}
    for number in (0, 2, 4):
        module[number].register_forward_pre_hook(lambda layer, _, n=number: seen.update({n: layer.weight.clone()}))
    network, inputs = ready(module, X)
    outputs_under(network, inputs, draw(network, inputs, "synapse-dead", 1.0, only="2"))
    assert [torch.equal(seen[n], module[n].weight) for n in seen] == [True, False, True]
    with pytest.raises(InputError, match="selects nothing"):
        network.sites.select("conv*")


@pytest.mark.parametrize("rate", [0, 0.1, 0.9, 1])
def test_rates_are_delivered_as_asked(rate):
    network, inputs = ready(nn.Linear(40, 50, bias=False), np.eye(40))
    (chunk,) = network.evaluate(inputs, draw(network, inputs, "synapse-dead", rate))
    assert np.count_nonzero(chunk.values == 0) == chunk.altered[0] == 2000 * rate


@pytest.mark.parametrize(
    ("kind", "word"),
    [(torch.float32, torch.int32), (torch.float16, torch.int16), (torch.bfloat16, torch.int16)],
)
def test_k_flips_change_k_bits(kind, word):
    torch.manual_seed(0)
    layer, seen = nn.Linear(10, 10).to(kind), []
    layer.register_forward_pre_hook(lambda module, _: seen.append(module.weight.clone()))
    network, inputs = ready(layer, np.ones((1, 10)))
    (damage,) = draw(network, inputs, "bit-flip,count=exact", 0.05)
    network.respond(inputs, damage)
    flipped = (seen[-1].view(word) ^ layer.weight.view(word)).numpy().view(np.uint8)
    assert np.bitwise_count(flipped).sum() == damage.faulted == 5 * 8 * kind.itemsize


def test_tied_weights_are_one_site_even_when_transposed():
    module = nn.Sequential(nn.Linear(3, 2, bias=False), nn.Linear(2, 3, bias=False))
    module[1].weight = nn.Parameter(module[0].weight.detach().T)
    network, inputs = ready(module, np.eye(3))
    assert [group.name for group in network.sites] == ["0.weight"]
    weight = module[0].weight.detach().numpy().copy()
    weight[0, 1] = 5
    np.testing.assert_allclose(network.respond(inputs, one("0.weight", [1], "set", 5.0)), weight.T @ weight, rtol=1e-5)


def test_a_view_kept_as_a_plain_attribute_sees_the_damage():
    class Viewing(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(3, 2))
            self.turned = self.weight.T

        def forward(self, x):
            return x @ self.turned

    network, inputs = ready(Viewing(), np.eye(2))
    assert network.respond(inputs, one("weight", [1], "remove")).tolist() == [[1, 1, 1], [0, 1, 1]]


def test_threads_can_share_a_module():
    module, X = specimen("convolutional")

    def trial(rate):
        network, inputs = ready(module, X)
        return outputs_under(network, inputs, draw(network, inputs, ["synapse-dead", "neuron-dead"], rate, 3))

    rates = [0.1, 0.3, 0.5] * 2
    with ThreadPoolExecutor(3) as pool:
        np.testing.assert_allclose(list(pool.map(trial, rates)), [trial(rate) for rate in rates], atol=1e-5)


def test_a_pruned_layer_has_only_its_remaining_synapses():
    module, _ = specimen("pruned")
    group = from_torch(module).network.sites["0.weight"]
    assert group.size == 24
    np.testing.assert_array_equal(group.ends(), np.nonzero(module[0].weight_mask.numpy()))


@pytest.mark.parametrize("name", ["convolutional", "transformer"])
def test_batch_size_changes_nothing(name):
    module, X = specimen(name)
    results = []
    for size in (1, 4, 5, 64):
        network, inputs = ready(module, X, batch_size=size)
        results.append(outputs_under(network, inputs, draw(network, inputs, ["synapse-dead", "neuron-random"], 0.3)))
    np.testing.assert_allclose(results[1:], [results[0]] * 3, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("name", "stacks"), [("sigmoid", True), ("pruned", True), ("branching", False)])
def test_stacked_damages_equal_single_ones(name, stacks):
    network, inputs = ready(*specimen(name))
    damages = draw(network, inputs, "weight-random", 0.2, 6) + draw(network, inputs, "neuron-dead", 0.5)
    (together,) = network.evaluate(inputs, damages)
    alone = [next(network.evaluate(inputs, [damage])) for damage in damages]
    assert (stacking.stack_size(network.runner(inputs)) > 0) == stacks
    np.testing.assert_allclose(together.values, [each.values[0] for each in alone], atol=1e-4)
    assert together.altered.tolist() == [each.altered[0] for each in alone]


def test_neurons_end_at_functional_activations():
    module, X = specimen("residual")
    network, inputs = ready(module, X)
    roles = {group.name: group.role for group in network.sites_on(inputs) if group.kind == "neuron"}
    assert roles == {"first": "hidden", "inner": "hidden", "outer": "hidden", "last": "output"}
    damage = one("inner", [2], "remove") + one("first.weight", [0], "remove")
    found = network.respond(inputs, damage)
    # A sigmoid that outputs 0 is a column of zeros in the next layer; zeroed before, it would give a half.
    module.outer.weight.data[:, 2] = module.first.weight.data[0, 0] = 0
    np.testing.assert_allclose(found, plain_outputs(module, X), atol=1e-5)


def test_a_shared_activation_is_hit_for_one_layer_only():
    module, X = specimen("convolutional")
    network, inputs = ready(module, X)
    sites = network.sites_on(inputs)
    assert [sites[name].shape for name in ("conv1", "conv2", "fc1")] == [(3, 4, 4), (4, 2, 2), (6,)]
    seen = []
    module.fc2.register_forward_pre_hook(lambda _, given: seen.append(given[0].clone()))
    network.respond(inputs)
    network.respond(inputs, one("fc1", [1], "set", sites["fc1"].flat[[1]]))
    seen[0][:, 1] = seen[0].max()
    torch.testing.assert_close(seen[1], seen[0])


def eager_int8(module, X, dynamic):
    quantization = torch.ao.quantization
    with warnings.catch_warnings(action="ignore"):
        if dynamic:
            return quantization.quantize_dynamic(module.eval(), {nn.Linear, nn.LSTM})
        module = nn.Sequential(quantization.QuantStub(), module, quantization.DeQuantStub()).eval()
        module.qconfig = quantization.get_default_qconfig()
        quantization.prepare(module, inplace=True)(torch.tensor(X).float())
        return quantization.convert(module)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("dynamic", [False, True])
def test_eager_int8_layers(dynamic):
    module, X = specimen("relu")
    module = eager_int8(module, X, dynamic)
    name, layer = ("2", module[2]) if dynamic else ("1.2", module[1][2])
    network, inputs = ready(module, X)
    assert not list(module.parameters()) and network.sites[f"{name}.weight"].storage.bits == 8
    clean = module(torch.tensor(X).float())
    found = network.respond(inputs, one(f"{name}.weight", np.arange(8), "xor", 64))
    silent = network.respond(inputs, one(name, np.arange(7), "remove"))
    assert torch.equal(module(torch.tensor(X).float()), clean) and (silent == silent[0]).all()

    weight = layer.weight()
    codes = weight.int_repr()
    steps = (codes[0] ^ 64).float() - codes[0]
    values = weight.dequantize()
    if dynamic:
        values[0] += steps * weight.q_scale()
        weight = torch.quantize_per_tensor(values, weight.q_scale(), 0, torch.qint8)
    else:
        scales = weight.q_per_channel_scales()
        values[0] += steps * scales[0]
        weight = torch.quantize_per_channel(values, scales, weight.q_per_channel_zero_points(), 0, torch.qint8)
    layer.set_weight_bias(weight, layer.bias())
    np.testing.assert_array_equal(found, module(torch.tensor(X).float()))
    assert not np.array_equal(found, clean)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["recurrent", "image"])
def test_every_eager_int8_tensor_is_reached(name):
    if name == "image":
        X = specimen("convolutional")[1]
        module = eager_int8(nn.Sequential(nn.Conv2d(2, 2, 5), nn.ReLU(), nn.Flatten(), nn.Linear(32, 3)), X, False)
    else:
        module, X = specimen(name)
        module = eager_int8(module, X, True)
    network, inputs = ready(module, X)
    clean = network.respond(inputs)
    assert len(network.sites.synapses()) == (2 if name == "image" else 4)
    for group in network.sites.synapses():
        assert not np.array_equal(network.respond(inputs, one(group.name, np.arange(group.size), "remove")), clean)
    np.testing.assert_array_equal(network.respond(inputs), clean)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("name", "dynamic"), [("recurrent", True), ("relu", False)])
def test_every_eager_int8_code_comes_back_exactly(name, dynamic):
    module, X = specimen(name)
    for handle in from_torch(eager_int8(module, X, dynamic)).network.handles.values():
        if handle.like.is_quantized:
            for code in range(handle.group.storage.low, handle.group.storage.high + 1):
                assert (handle.real(torch.full((handle.group.size,), float(code))).int_repr() == code).all()


def test_int8_weights_in_a_buffer():
    class Frozen(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("weight", torch.tensor([[1, -2], [3, 4]], dtype=torch.int8))

        def forward(self, x):
            return x @ self.weight.float()

    network, inputs = ready(Frozen(), np.eye(2))
    assert network.respond(inputs, one("weight", [0], "xor", 128)).tolist() == [[-127, -2], [3, 4]]


@pytest.mark.parametrize(("storage", "flipped"), [("int8", -96), ("int8-sign-magnitude", -32), ("int4", -6)])
def test_emulated_storage_flips_the_sign_bit_of_a_code(storage, flipped):
    layer = nn.Linear(2, 1, bias=False)
    layer.weight.data[:] = torch.tensor([0.252, -1.0])
    network, inputs = ready(layer, np.eye(2), storage=storage)
    format_ = network.sites["weight"].storage
    found = network.respond(inputs, one("weight", [0], "xor", 1 << (format_.bits - 1)))
    np.testing.assert_allclose(found[:, 0], [flipped / format_.high, -1], rtol=1e-6)


def test_clipping_holds_an_exponent_flip_within_the_range():
    module, X = specimen("relu")
    network, inputs = ready(module, X)
    clipped, clean = network.clipped([inputs]), network.respond(inputs)
    damage = one("0.weight", [0, 7], "set", np.array([np.nan, 1e30]))
    np.testing.assert_array_equal(clipped.respond(inputs), clean)
    assert np.isnan(network.respond(inputs, damage)).any()
    found = clipped.respond(inputs, damage)
    assert clean.min() <= found.min() <= found.max() <= clean.max()


def test_new_values_leave_the_module_alone_and_survive_pickling():
    module, X = specimen("relu")
    network, inputs = ready(module, X)
    before = portrait(module)
    changed = pickle.loads(pickle.dumps(network.with_values({"4.weight": np.zeros((3, 7))})))
    np.testing.assert_array_equal(changed.respond(inputs), module[4].bias.detach().expand(11, 3))
    assert portrait(module) == before and changed.fingerprint() != network.fingerprint()
    with pytest.raises(InputError, match="do not fit"):
        network.with_values({"4.weight": np.zeros(3)})


def test_a_model_follows_a_module_that_is_trained_further():
    module, X = specimen("relu")
    network, inputs = ready(module, X, storage="int8")
    first = network.respond(inputs)
    with torch.no_grad():
        module[4].weight.neg_(), module[4].bias.neg_()
    np.testing.assert_allclose(network.respond(inputs), -first, atol=1e-6)


def test_a_data_loader_and_a_measure_of_ones_own():
    module, X = specimen("relu")
    targets = torch.ones(11, 3)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.tensor(X), targets), batch_size=4)
    evaluator = Evaluator(
        from_torch(module),
        as_dataset(loader),
        task=Measure(lambda out, y: np.abs(out - y).mean(), greater_is_better=False),
    )
    assert evaluator.clean_score == pytest.approx(np.abs(plain_outputs(module, X) - 1).mean())


def test_whole_numbers_take_the_type_that_the_module_wants():
    module, tokens = specimen("recurrent")
    np.testing.assert_array_equal(from_torch(module).predict(tokens * 1.0), plain_outputs(module, tokens).argmax(1))
    module, pixels = mlp(), np.arange(12, dtype=np.uint8).reshape(2, 6)
    np.testing.assert_array_equal(from_torch(module).predict(pixels), plain_outputs(module, pixels * 1.0).argmax(1))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: from_torch("net.pt"), "torch.nn.Module"),
        (lambda: from_torch(mlp(), storage="int1"), "unknown storage"),
        (lambda: from_torch(mlp(), steps=3, stepwise=True), "exclude each other"),
        (lambda: from_torch(nn.LazyLinear(3)), "Run it once"),
        (lambda: from_torch(mlp()).predict(np.ones((2, 5))), r"samples of shape \(5,\)"),
        (lambda: from_torch(mlp(), output=lambda out: out.T).predict(np.ones((2, 6))), "a row a sample"),
    ],
)
def test_bad_input_is_named(attempt, message):
    with pytest.raises(InputError, match=message):
        attempt()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("name", ["relu", "convolutional", "recurrent", "transformer", "pruned"])
def test_a_gpu_gives_the_outputs_of_the_cpu(name):
    module, X = specimen(name)
    network, inputs = ready(module, X)
    damages = draw(network, inputs, "weight-random", 0.1, 5) + draw(network, inputs, "neuron-dead", 0.3, only="*")
    found = outputs_under(network, network.prepare(X, device="cuda"), damages)
    np.testing.assert_allclose(found, outputs_under(network, inputs, damages), rtol=2e-2, atol=2e-2)
    assert all(each.is_cpu for each in module.parameters())
