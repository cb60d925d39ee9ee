"""What a tensor is follows from what the forward pass does with it, and not from its name."""

import copy

import numpy as np
import pytest
import snntorch
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations
from torch.utils import mkldnn

import unscathed as us
from unscathed.faults.base import as_fault
from unscathed.support.errors import InputError

X = torch.randn(12, 6, generator=torch.Generator().manual_seed(0))


class Custom(nn.Module):
    """Computes `compute(self, x)`. Tensors whose names start with "p" are parameters, with "b" buffers."""

    def __init__(self, compute, **parts):
        super().__init__()
        self.compute = compute
        for name, part in parts.items():
            if isinstance(part, torch.Tensor) and name.startswith("b"):
                self.register_buffer(name, part)
            else:
                setattr(self, name, nn.Parameter(part) if isinstance(part, torch.Tensor) and name[0] == "p" else part)

    def forward(self, x):
        return self.compute(self, x)


def drawn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def read(module, inputs=X, **options):
    model = us.from_torch(module, **options)
    model.outputs(inputs)
    return model


def synapses(model):
    return {group.name: group.size for group in model.network.sites.synapses()}


def without(*names_and_sizes):
    return us.Damage(tuple(us.Edit(name, np.arange(size), "remove") for name, size in names_and_sizes))


def test_matrices_are_synapses_wherever_they_are_kept_and_the_rest_is_not():
    module = Custom(
        lambda m, x: (
            (m.norm((x - m.b_mean) @ m.b_fixed + m.p_offsets) @ m.attribute @ m.listed[0]).flatten(1) @ m.p_bias
        ),
        b_mean=drawn(6),
        b_fixed=drawn(6, 5),
        p_offsets=drawn(1, 1, 5),
        attribute=drawn(5, 4),
        listed=[drawn(4, 3)],
        p_bias=drawn(6, 2),
        p_spare=drawn(3, 3),
        norm=nn.LayerNorm((2, 5)),
    )
    model = read(module, inputs := drawn(7, 2, 6))
    assert synapses(model) == {"p_bias": 12, "b_fixed": 30, "attribute": 20, "listed[0]": 12}
    assert {g.name for g in model.network.sites if g.role == "bias"} == {"p_offsets", "norm.weight", "norm.bias"}
    assert model.network.left_out().keys() == {"b_mean", "p_spare"}
    for name in ("attribute", "listed[0]", "p_bias"):
        assert not model.outputs(inputs, damage=without((name, synapses(model)[name]))).any()


def test_a_network_with_batch_norm_has_the_trials_of_the_same_network_folded():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3)).eval()
    module[1].weight.data.uniform_(0.5, 3)
    folded = nn.Sequential(nn.utils.fuse_linear_bn_eval(module[0], module[1]), nn.Identity(), *module[2:])
    for storage in (None, "int4"):
        first, second = (
            us.sweep(us.from_torch(each, storage=storage), 5 * X, rates=[0.3], trials=8, jobs=1).trials
            for each in (module, folded)
        )
        assert first["changed"].tolist() == second["changed"].tolist() and first["changed"].any()
    assert str(read(module, storage="int4").network.sites["1.weight"].storage) == "float32"


def test_a_head_whose_result_is_dropped_is_left_out():
    module = Custom(lambda m, x: (m.main(x), m.extra(x)), main=nn.Linear(6, 3), extra=nn.Linear(6, 2))
    assert synapses(model := read(module)) == {"main.weight": 18}
    assert "do not depend" in model.network.left_out()["extra.weight"]
    assert synapses(read(module, output=lambda both: both[1])) == {"extra.weight": 12}


MASK = drawn(4, 6) > 0
MASKED = {
    "product": lambda m, x: functional.linear(x, m.p * m.b.float()),
    "where": lambda m, x: functional.linear(x, torch.where(m.b, m.p, 0)),
    "fill": lambda m, x: x @ m.p.T.masked_fill(~m.b.T, 0),
    "triangle": lambda m, x: functional.linear(x, m.p.tril()),
}


@pytest.mark.parametrize("name", MASKED)
def test_structural_zeros_are_no_synapses(name):
    group = read(Custom(MASKED[name], p=drawn(4, 6), b=MASK)).network.sites["p"]
    np.testing.assert_array_equal(
        group.ends(), np.nonzero((torch.ones(4, 6).tril() if name == "triangle" else MASK).numpy())
    )


def test_the_leaks_of_a_parallel_cell_are_no_synapses():
    module = nn.Sequential(snntorch.LeakyParallel(6, 5, beta=0.8), nn.Linear(5, 3))
    assert synapses(read(module, drawn(4, 7, 6), time_first=True)) == {"0.rnn.weight_ih_l0": 30, "1.weight": 15}
    by_hand = nn.RNN(6, 5, batch_first=True)
    by_hand.weight_hh_l0.data = 0.8 * torch.eye(5)
    assert "leaks" in read(by_hand, drawn(4, 7, 6)).network.left_out()["weight_hh_l0"]


IMAGES = drawn(3, 4, 3, 3)
LAYOUTS = {
    "convolution": (nn.Conv2d(4, 6, 2, bias=False), IMAGES),
    "grouped": (nn.Conv2d(4, 6, 2, groups=2, bias=False), IMAGES),
    "depthwise": (nn.Conv2d(4, 8, 2, groups=4, bias=False), IMAGES),
    "transposed": (nn.ConvTranspose2d(4, 6, 2, bias=False), IMAGES),
    "transposed and grouped": (nn.ConvTranspose2d(4, 6, 2, groups=2, bias=False), IMAGES),
    "kernel kept channels last": (
        Custom(lambda m, x: functional.conv2d(x, m.p.permute(3, 2, 0, 1)), p=drawn(2, 2, 4, 6)),
        IMAGES,
    ),
    "on the right": (Custom(lambda m, x: x @ m.p, p=drawn(6, 4)), X),
    "on the left": (Custom(lambda m, x: (m.p @ x.T).T, p=drawn(4, 6)), X),
    "einsum": (Custom(lambda m, x: torch.einsum("bi,hio->bho", x, m.p).flatten(1), p=drawn(2, 6, 4)), X),
    "flat": (Custom(lambda m, x: x @ m.p.view(6, 4), p=drawn(24)), X),
    "summed by hand": (Custom(lambda m, x: (x[..., None] * m.p).sum(1), p=drawn(6, 4)), X),
    "a batch of matrices": (
        Custom(lambda m, x: (x.view(-1, 2, 3).transpose(0, 1) @ m.p).transpose(0, 1).flatten(1), p=drawn(2, 3, 4)),
        X,
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_column_feeds_one_output_and_a_row_carries_one_input(name):
    module, inputs = LAYOUTS[name]
    (group,) = read(module, inputs).network.sites.synapses()
    probe, joined = copy.deepcopy(module), []
    for site in range(group.size):
        next(probe.parameters()).data.zero_().view(-1)[site] = 1
        outputs = probe(x := torch.ones_like(inputs[:1], requires_grad=True))
        channels = (
            each.transpose(0, 1).flatten(1).sum(1) for each in (outputs, torch.autograd.grad(outputs.sum(), x)[0])
        )
        joined.append([int(each.argmax()) for each in channels])
    for ours, theirs in zip(group.ends(), np.transpose(joined), strict=True):
        assert len(set(zip(ours, theirs, strict=True))) == len(set(ours))
    assert len(set(group.ends()[0])) == len({target for target, _ in joined})


def test_the_column_of_an_embedding_is_one_feature():
    group = read(nn.Embedding(9, 4), np.arange(6).reshape(3, 2)).network.sites["weight"]
    np.testing.assert_array_equal(group.ends()[0], np.tile(np.arange(4), 9))


def routed(module, x):
    outputs, chosen = x.new_zeros(len(x), 3), x[:, :4].argmax(1)
    for expert in chosen.unique().tolist():
        outputs[chosen == expert] = module.experts[expert](x[chosen == expert])
    return outputs


def test_experts_that_the_first_samples_do_not_choose_have_their_codes_too():
    def expert():
        return Custom(lambda m, x: x @ (m.p * 2).round().clamp(-8, 7), p=drawn(6, 3))

    inputs = torch.cat([X[:1].expand(5, 6), X])
    model = read(Custom(routed, experts=nn.ModuleList(expert() for _ in range(4))), inputs)
    assert model.bits == 4 * 18 * 4
    assert not model.outputs(inputs, damage=without(*synapses(model).items())).any()


def test_a_layer_that_only_longer_inputs_use_is_found_with_them():
    module = Custom(
        lambda m, x: (m.long if x.shape[1] > 2 else m.short)(x).mean(1), long=nn.Linear(6, 3), short=nn.Linear(6, 3)
    )
    batches = [(drawn(4, length, 6), torch.zeros(4).long()) for length in (2, 3)]
    trials = us.sweep(
        us.from_torch(module), torch.utils.data.DataLoader(batches, None), rates=[1.0], trials=1, jobs=1
    ).trials
    assert trials["sites"][0] == 36


def test_factors_and_parametrisations_keep_their_stored_parts():
    module = Custom(
        lambda m, x: m.normed(x @ (m.p + m.p_in @ m.p_out)),
        p=drawn(6, 4),
        p_in=drawn(6, 2),
        p_out=drawn(2, 4),
        normed=parametrizations.weight_norm(nn.Linear(4, 3)),
    )
    assert synapses(read(module)) == {"p": 24, "p_in": 12, "p_out": 8, "normed.parametrizations.weight.original1": 12}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", ["lstm", "attention", "mkldnn", "int8 kernel", "numpy"])
def test_weights_that_go_into_a_fused_operator(kind):
    torch.manual_seed(0)
    module, inputs, expected = {
        "lstm": lambda: (nn.LSTM(6, 2, batch_first=True, bias=False), X[:, None], 64),
        "attention": lambda: (
            torch.jit.script(nn.TransformerEncoderLayer(6, 2, 4, batch_first=True).eval()),
            X[:, None],
            192,
        ),
        "mkldnn": lambda: (mkldnn.to_mkldnn(nn.Sequential(nn.Linear(6, 3)).eval()), X, 18),
        "int8 kernel": lambda: (
            Custom(
                lambda m, x: torch._weight_int8pack_mm(x, m.b, m.b_scales),
                b=(20 * drawn(4, 32)).char(),
                b_scales=drawn(4),
            ),
            drawn(5, 32),
            128,
        ),
        "numpy": lambda: (
            Custom(
                lambda m, x: m.last(torch.from_numpy(m.first(x).numpy() @ m.p.numpy(force=True))),
                first=nn.Linear(6, 2),
                p=drawn(2, 2),
                last=nn.Linear(2, 3),
            ),
            X,
            22,
        ),
    }[kind]()
    model = read(module, inputs)
    assert sum(synapses(model).values()) == expected
    for each in synapses(model).items():
        assert each[0] == "weight_hh_l0" or not np.allclose(
            model.outputs(inputs, damage=without(each)), model.outputs(inputs)
        )


def test_a_forward_pass_that_writes_to_its_weight_leaves_the_users_alone():
    def limited(module, x):
        module.p.data.clamp_(-0.5, 0.5)
        return x @ module.p

    model = read(module := Custom(limited, p=drawn(6, 3)))
    us.sweep(model, X, fault="weight-random", trials=5, jobs=1)
    np.testing.assert_allclose(model.outputs(X), X @ drawn(6, 3).clamp(-0.5, 0.5), atol=1e-6)
    assert torch.equal(module.p, drawn(6, 3))


def test_a_matrix_that_the_module_does_not_hold_is_named():
    fixed = drawn(6, 5)
    model = read(Custom(lambda m, x: m.last(x @ fixed), last=nn.Linear(5, 3)))
    assert "does not hold" in model.network.left_out()["a matrix of shape (6, 5)"]


def test_the_check_takes_at_most_five_small_passes():
    calls = []
    module = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))
    module[0].register_forward_hook(lambda _, given, __: calls.append(len(given[0])))
    us.sweep(us.from_torch(module, storage="int8"), X, fault=["bit-flip", "neuron-dead"], rates=[0.1], trials=1, jobs=1)
    assert 0 < sum(rows < len(X) for rows in calls) <= 5


@pytest.mark.parametrize("kind", ["int8", "float8_e4m3fn", "float16", "codes", "pruned"])
def test_patched_tensors_equal_those_made_whole(kind):
    mask = drawn(40, 50) > -1
    modules = {
        "codes": Custom(lambda m, x: x @ m.b.float(), b=(20 * drawn(40, 50)).char()),
        "pruned": Custom(lambda m, x: x @ (m.p * m.b), p=drawn(40, 50), b=mask),
    }
    module, storage = (
        modules.get(kind, Custom(lambda m, x: x @ m.p, p=drawn(40, 50))),
        "int8" if kind in modules else kind,
    )
    model = read(module, inputs := torch.eye(40), storage=storage)
    prepared, rng = model.prepare(inputs), np.random.default_rng(0)
    for rate in (1e-3, 1e-3, 0.3, 1e-3, 0, 1e-3):
        (damage,) = as_fault("bit-flip").draw(model.network.sites, rate, rng)
        np.testing.assert_array_equal(model.network.respond(prepared, damage), model.outputs(inputs, damage=damage))


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 3)).eval()


def exported(module, rows=4, free=True):
    return torch.export.export(module, (X[:rows],), dynamic_shapes=({0: torch.export.Dim.AUTO},) if free else None)


WRAPPED = {
    "compiled": lambda: torch.compile(mlp(), backend="eager"),
    "exported": lambda: exported(mlp()),
    "exported module": lambda: exported(mlp()).module(),
    "exported for one size": lambda: exported(mlp(), free=False),
    "traced": lambda: torch.jit.trace(mlp(), X),
    "parallel": lambda: nn.DataParallel(mlp()),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", WRAPPED)
def test_a_wrapped_module_has_the_trials_of_the_bare_one(name):
    found = [
        us.sweep(us.from_torch(each), 5 * X, fault="weight-random", rates=[0.3], trials=6, jobs=1).trials["changed"]
        for each in (mlp(), WRAPPED[name]())
    ]
    assert found[0].tolist() == found[1].tolist() and found[0].any()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning")
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: exported(mlp().train()), "exported in training mode"),
        (lambda: exported(mlp(), 5, free=False), "exactly 5 samples"),
        (lambda: torch.jit.freeze(torch.jit.script(mlp())), "torch.jit.freeze"),
        (lambda: torch.jit.script(torch.ao.quantization.quantize_dynamic(mlp())), "before torch.jit.script"),
    ],
)
def test_a_wrapped_module_that_cannot_work_is_refused_with_the_cause(make, cause):
    with pytest.raises(InputError, match=cause):
        read(make())


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
@pytest.mark.parametrize("fault", ["neuron-dead", "activation-flip"])
def test_an_exported_graph_has_neurons_only_when_unflattened(fault):
    program = exported(module := mlp())
    with pytest.raises(InputError, match=r"reaches none.*exported graph.*unflatten"):
        us.sweep(us.from_torch(program), X, fault=fault)
    found, expected = (
        us.sweep(us.from_torch(each), X, fault=fault, rates=[0.05], trials=4).trials["score"].tolist()
        for each in (torch.export.unflatten(program), module)
    )
    assert found == expected
