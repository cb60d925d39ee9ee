"""Neurons inside recurrent and attention layers, against the same layers written out by hand."""

import copy

import brevitas.nn as quant
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

import unscathed as us
from tests.engines.torch.zoo import draw, outputs_under, ready

X = torch.randn(9, 6, 4, generator=torch.Generator().manual_seed(0))
HIT = np.array([0, 2])


def neurons(module, inputs=X, **options):
    network, prepared = ready(module, inputs, **options)
    return {g.name: (g.shape, g.role) for g in network.sites_on(prepared) if g.kind == "neuron"}


def under(module, *edit, inputs=X, **options):
    return us.from_torch(module, **options).outputs(inputs, damage=us.Damage((us.Edit(*edit),)))


class Reader(nn.Module):
    """Reads both the sequence and the last states."""

    def __init__(self, kind, **options):
        super().__init__()
        torch.manual_seed(0)
        self.rnn = kind(4, 5, **options)
        self.head = nn.Linear((options.get("proj_size") or 5) * (1 + options.get("bidirectional", False)), 3)

    def forward(self, x, lengths=None):
        first = self.rnn.batch_first
        x = x if first else x.transpose(0, 1)
        if lengths is not None:
            x = rnn.pack_padded_sequence(x, lengths, first, enforce_sorted=False)
        outputs, last = self.rnn(x)
        outputs = outputs if lengths is None else rnn.pad_packed_sequence(outputs, first)[0]
        return self.head(outputs.sum(int(first))) + (last[0] if isinstance(last, tuple) else last).sum((0, 2))[:, None]


def one_step_at_a_time(module, x, change):
    """`Reader` with a PyTorch layer for each layer and direction, and `change(part, h, step)` between steps."""
    whole, lasts = module.rnn, 0
    options = {"proj_size": whole.proj_size} if whole.proj_size else {}
    options |= {"nonlinearity": whole.nonlinearity} if hasattr(whole, "nonlinearity") else {}
    for layer in range(whole.num_layers):
        directions = []
        for suffix in ("", "_reverse")[: 1 + whole.bidirectional]:
            single, part = type(whole)(x.shape[-1], 5, bias=whole.bias, **options), f"l{layer}{suffix}"
            single.load_state_dict({name: getattr(whole, name.replace("l0", part)) for name in single.state_dict()})
            state, outputs = None, {}
            for step in range(x.shape[1])[:: -1 if suffix else 1]:
                hidden, state = single(x[None, :, step], state)
                outputs[step] = change(part, hidden[0], step)
                state = (outputs[step][None], state[1]) if isinstance(state, tuple) else outputs[step][None]
            lasts = lasts + outputs[step].sum(1, keepdim=True)
            directions.append(torch.stack([outputs[step] for step in sorted(outputs)], 1))
        x = torch.cat(directions, -1)
    return (module.head(x.sum(1)) + lasts).detach()


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("kind", "options", "part"),
    [
        (nn.LSTM, {"batch_first": True}, ""),
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "dropout": 0.5}, "l0_reverse"),
        (nn.LSTM, {"num_layers": 2, "proj_size": 3}, "l1"),
        (nn.LSTM, {"bias": False, "proj_size": 3}, ""),
        (nn.GRU, {"num_layers": 2, "batch_first": True}, "l0"),
        (nn.RNN, {"bidirectional": True, "bias": False}, "l0"),
        (nn.RNN, {"nonlinearity": "relu"}, ""),
    ],
)
def test_a_recurrent_neuron_is_cut_in_its_recurrence(kind, options, part):
    module, name = Reader(kind, **options), f"rnn.{part}".rstrip(".")
    assert len(neurons(module)) == 1 + options.get("num_layers", 1) * (1 + options.get("bidirectional", False))

    def stuck(where, hidden, step):
        return hidden.index_fill(1, torch.tensor(HIT), 0.7) if where == (part or "l0") and 1 <= step < 4 else hidden

    edit = name, HIT, "set", 0.7, (1, 4)
    np.testing.assert_allclose(under(module, *edit), one_step_at_a_time(module, X, stuck), atol=1e-5)
    lengths = torch.tensor([3, 6, 1, 6, 2, 5, 4, 6, 2])
    each = [one_step_at_a_time(module, X[row, None, :length], stuck) for row, length in enumerate(lengths)]
    np.testing.assert_allclose(under(module, *edit, inputs=(X, lengths)), torch.cat(each), atol=1e-5)


def test_a_draw_for_each_sample_follows_it_through_packing_and_batches():
    module, lengths = Reader(nn.GRU), torch.tensor([3, 6, 1, 6, 2, 5, 4, 6, 2])
    whole, parts = (ready(module, (X, lengths), batch_size=size) for size in (9, 2))
    damages = draw(*whole, "neuron-random", 0.6)
    np.testing.assert_allclose(outputs_under(*whole, damages), outputs_under(*parts, damages), atol=1e-5)


def test_padding_of_a_packed_sequence_is_not_counted_as_exposed_bits():
    model, options = us.from_torch(Reader(nn.GRU)), {"fault": "activation-flip", "trials": 1, "jobs": 1}
    assert us.sweep(model, (X, torch.full((9,), 6)), **options).trials["sites"].max() == (6 * 5 + 3) * 32
    with pytest.raises(us.InputError, match="more often for some samples"):
        us.sweep(model, (X, torch.tensor([6, 6, 1, 6, 2, 5, 4, 6, 2])), **options)


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_a_cell_in_a_loop(kind):
    class Looping(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.head = kind(4, 5), nn.Linear(5, 3)

        def forward(self, x, alive=1):
            state = None
            for step in x.unbind(1):
                state = self.cell(step, state)
                state = (state[0] * alive, state[1]) if kind is nn.LSTMCell else state * alive
            return self.head(state[0] if kind is nn.LSTMCell else state)

    module = Looping()
    expected = module(X, torch.tensor([0, 1, 0, 1, 1])).detach()
    np.testing.assert_allclose(under(module, "cell", HIT, "remove"), expected, atol=1e-6)


@pytest.mark.parametrize("kind", [quant.QuantLSTM, quant.QuantRNN])
def test_a_dead_brevitas_neuron_equals_zeros_in_all_that_reads_it(kind):
    class Quantised(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = kind(4, 5, batch_first=True, weight_quant=None, bias_quant=None)
            self.head = nn.Linear(5, 3)

        def forward(self, x):
            return self.head(self.rnn(x)[0].sum(1))

    torch.manual_seed(0)
    module = Quantised()
    module(X)
    assert neurons(module.eval()) == {"rnn.layers.0.0": ((5,), "hidden"), "head": ((3,), "output")}
    found = under(module, "rnn.layers.0.0", HIT, "remove")
    with torch.no_grad():
        for name, weight in module.named_parameters():
            if name == "head.weight" or "hidden_weight" in name:
                weight[:, HIT] = 0
        np.testing.assert_allclose(found, module(X), atol=1e-5)


def test_gradients_pass_a_recurrent_layer_in_training_mode_without_dropout():
    module, modes = Reader(nn.LSTM, num_layers=2, dropout=0.5).eval(), []
    module.rnn.register_forward_pre_hook(lambda layer, _: modes.append(layer.training))
    network, inputs = ready(module, X)
    handle = network.differentiable(inputs)
    values = {group.name: torch.tensor(group.flat, requires_grad=True) for group in handle.groups}
    handle.forward(np.arange(9), values, us.Damage((us.Edit("rnn.l0", HIT, "remove"),))).sum().backward()
    assert values["rnn.weight_hh_l1"].grad.any()
    outputs = handle.forward(np.arange(9), values, us.Damage())
    # cuDNN refuses a backward pass otherwise.
    assert modes[-1] and not module.rnn.training and module.rnn.dropout == 0.5
    np.testing.assert_allclose(outputs.detach(), module(X).detach(), atol=1e-5)


class Encoder(nn.Module):
    def __init__(self, **options):
        super().__init__()
        torch.manual_seed(0)
        self.block, self.head = nn.TransformerEncoderLayer(4, 2, 6, **options), nn.Linear(4, 3)
        nn.init.normal_(self.block.self_attn.in_proj_bias)

    def forward(self, x):
        first, padding = self.block.self_attn.batch_first, x[..., 0] > 1.2
        return self.head(self.block(x if first else x.transpose(0, 1), src_key_padding_mask=padding).mean(int(first)))


@pytest.mark.parametrize("options", [{"batch_first": True}, {"norm_first": True}])
@pytest.mark.parametrize("part", ["q_proj", "k_proj", "v_proj", "out_proj"])
def test_a_stuck_attention_neuron_equals_a_bias_without_weights(part, options):
    module = Encoder(**options).eval()
    twin = copy.deepcopy(module)
    attention, rows = twin.block.self_attn, HIT + 4 * "qkvo".index(part[0]) % 12
    with torch.no_grad():
        if part == "out_proj":
            attention.out_proj.weight[rows], attention.out_proj.bias[rows] = 0, 0.5
        else:
            attention.in_proj_weight[rows], attention.in_proj_bias[rows] = 0, 0.5
        assert not torch.allclose(twin(X), module(X), atol=1e-3)
        np.testing.assert_allclose(under(module, f"block.self_attn.{part}", HIT, "set", 0.5), twin(X), atol=1e-5)
    assert len(neurons(module)) == 7


def test_attention_to_keys_of_another_size():
    class Cross(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(4, 2, kdim=3, vdim=2, add_bias_kv=True, batch_first=True)

        def forward(self, x):
            return self.attention(x[:, :2], key=x[..., :3], value=x[..., 2:])[0].sum(1)

    module = Cross()
    found = under(module, "attention.v_proj", HIT, "remove")
    with torch.no_grad():
        module.attention.v_proj_weight[HIT] = 0
        np.testing.assert_allclose(found, module(X), atol=1e-5)


def test_how_often_an_inference_computes_each_neuron():
    class Both(Encoder):
        def __init__(self):
            super().__init__(batch_first=True)
            self.rnn = nn.GRU(4, 4, batch_first=True)

        def forward(self, x):
            return self.head(self.block(self.block(self.rnn(x)[0])).mean(1))

    network, inputs = ready(Both(), X)
    repeats = {name: hook.group.repeats for name, hook in network.runner(inputs).neurons.hooks.items()}
    assert (repeats["rnn"], repeats["block.self_attn.k_proj"], repeats["block.linear1"], repeats["head"]) == (
        6,
        12,
        12,
        1,
    )
