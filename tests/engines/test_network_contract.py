"""What every network promises, whatever its engine."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

import unscathed as us
from tests.examples import ALL_KINDS, X, example
from tests.outside import Perceptron
from unscathed.engines.single_faults import one_by_one
from unscathed.faults.base import as_fault, fitting
from unscathed.faults.damage import Damage, Edit
from unscathed.faults.storage import Float, Integer
from unscathed.formats.model_file import fingerprint
from unscathed.hardening.placement import placed
from unscathed.models.evaluator import Evaluator


class Subject:
    def __init__(self, kind):
        self.model, self.data = example(kind)
        self.evaluator, self.network = Evaluator(self.model, self.data), self.model.network
        self.inputs, self.sites = self.evaluator.inputs, self.evaluator.logical_sites()
        self.clean = self.network.respond(self.inputs)
        self.neurons = [group for group in self.sites if group.kind == "neuron"]
        self.scalable = [group for group in self.sites if "scale" in group.kind.operations]

    def under(self, *edits):
        return self.network.respond(self.inputs, Damage(edits))

    def drawn(self, rate=0.3):
        """A damage of each fault that fits, but for bit faults, whose huge values make rounding errors huge."""
        faults = [fault for fault in map(as_fault, fitting(self.sites)) if fault.is_built_in() and not fault.hits_bits]
        return [fault.draw(self.sites, rate, np.random.default_rng(0))[0] for fault in faults]


@pytest.fixture(params=ALL_KINDS, scope="module")
def subject(request):
    return Subject(request.param)


def assert_same(first, second):
    np.testing.assert_allclose(first, second, rtol=1e-4, atol=1e-5)


def test_no_damage_changes_nothing(subject):
    (chunk,) = subject.network.evaluate(subject.inputs, [Damage()])
    assert_same(chunk.values[0], subject.clean)
    assert chunk.altered.tolist() == [0] and len(subject.clean) == len(subject.data)
    before = subject.network.fingerprint()
    list(subject.network.evaluate(subject.inputs, subject.drawn()))
    np.testing.assert_array_equal(subject.network.respond(subject.inputs), subject.clean)
    assert subject.network.fingerprint() == before


def test_many_damages_equal_one_by_one(subject):
    damages = [*subject.drawn(), Damage()]
    chunks = list(subject.network.evaluate(subject.inputs, damages))
    assert_same(np.concatenate([chunk.values for chunk in chunks]), [subject.under(*d.edits) for d in damages])
    altered = np.concatenate([chunk.altered for chunk in chunks])
    assert altered.tolist() == [damage.altered(subject.sites) for damage in damages]


def test_sites_may_come_in_any_order_or_as_a_mask(subject):
    for group in subject.scalable:
        index = np.arange(group.size)[::2]
        operand, mask = np.where(index % 4, 0.0, 2.0), np.arange(group.size) % 2 == 0
        expected = subject.under(Edit(group.name, index, "scale", operand))
        assert_same(subject.under(Edit(group.name, mask, "scale", operand)), expected)
        assert_same(subject.under(Edit(group.name, index.astype(np.uint8)[::-1], "scale", operand[::-1])), expected)


@pytest.mark.parametrize("name", ["synapse-dead", "weight-stuck", "neuron-dead", "neuron-saturated"])
def test_a_scan_equals_whole_runs(subject, name):
    fault, scorer, felt = as_fault(name), subject.evaluator.scorer, 0
    for group in fault.groups(subject.sites):
        variants = fault.single(group, np.arange(group.size)[:40])
        whole = one_by_one(lambda damages: subject.network.evaluate(subject.inputs, damages), variants, scorer)
        np.testing.assert_array_equal(subject.network.scan(subject.inputs, group, variants, scorer), whole)
        felt += whole.changed.sum()
    assert felt


@pytest.mark.parametrize(("operation", "operand"), [("scale", 0.5), ("scale", 3.0), ("add", 1.0), ("add", -1.0)])
def test_a_scan_of_added_and_scaled_sites_equals_whole_runs(subject, operation, operand):
    scorer = subject.evaluator.scorer
    for group in subject.scalable:
        variants = [Edit(group.name, np.arange(group.size)[:12], operation, operand)]
        whole = one_by_one(lambda damages: subject.network.evaluate(subject.inputs, damages), variants, scorer)
        np.testing.assert_array_equal(subject.network.scan(subject.inputs, group, variants, scorer), whole)


@pytest.mark.parametrize(("operation", "operand"), [("scale", 1.0), ("add", 0.0)])
def test_scaling_by_one_and_adding_zero_change_nothing(subject, operation, operand):
    for group in subject.scalable:
        assert_same(subject.under(Edit(group.name, np.arange(group.size), operation, operand)), subject.clean)


def test_adding_to_and_scaling_weights_equals_setting_them(subject):
    for group in subject.sites.synapses():
        index, old = np.arange(group.size), group.flat.astype(float)
        for operation, operand, new in [("add", 1.0, old + 1), ("scale", -0.75, -0.75 * old)]:
            if isinstance(group.storage, Integer):
                new = np.rint(new).clip(group.storage.low, group.storage.high)
            damaged = subject.under(Edit(group.name, index, operation, operand))
            assert_same(damaged, subject.under(Edit(group.name, index, "set", new)))
            assert not np.array_equal(damaged, subject.clean)


def test_adding_to_and_scaling_neurons(subject):
    for group in subject.neurons:
        index = np.arange(group.size)[::2]

        def under(*pairs, group=group, index=index):
            return subject.under(*(Edit(group.name, index, *pair) for pair in pairs))

        assert_same(under(("scale", 0.0)), under(("remove",)))
        assert_same(under(("scale", 0.0), ("add", 1.0)), under(("set", 1.0)))
        assert_same(under(("add", 1.0), ("scale", 0.0)), under(("remove",)))
        assert_same(under(("remove",), ("add", 1.0)), under(("remove",)))
        assert not np.array_equal(under(("set", 1.0)), under(("remove",)))
        if isinstance(group.storage, Integer):
            assert_same(under(("add", 0.4)), subject.clean)
            assert_same(under(("add", 1000.0)), under(("set", float(group.storage.high))))
            assert_same(under(("add", -1000.0)), under(("remove",)))
        if group.spiking:
            assert_same(under(("drop", 1.0), ("set", 1.0)), under(("set", 1.0)))
            assert_same(under(("set", 1.0), ("drop", 1.0)), under(("remove",)))


@pytest.mark.parametrize("kind", ["dense", "module", "own"])
def test_float_neurons_act_through_their_outgoing_weights(kind):
    subject = Subject(kind)
    (hidden,) = (group for group in subject.neurons if group.role == "hidden")
    last, amounts = subject.sites.synapses()[-1], np.linspace(-1, 2, hidden.size)
    every = np.arange(hidden.size)
    assert_same(subject.under(Edit(hidden.name, every, "add", amounts)), subject.clean + last.values @ amounts)
    scaled = Edit(last.name, np.arange(last.size), "set", (last.values * amounts).ravel())
    assert_same(subject.under(Edit(hidden.name, every, "scale", amounts)), subject.under(scaled))


def test_cutting_the_samples_into_batches_changes_nothing(subject):
    network, rows = subject.network, np.concatenate([subject.data.X] * 3)
    whole = subject.model.prepare(rows)
    starts = [0, 7, 8, 75, len(rows)]
    parts = [network.prepare_like(whole, subject.model.encode(part)) for part in np.split(rows, starts[1:-1])]
    for damage in subject.drawn():
        cut = [network.respond(p, damage.for_batch(at, subject.sites)) for at, p in zip(starts, parts, strict=False)]
        assert_same(np.concatenate(cut), network.respond(whole, damage))


def test_a_copy_has_the_same_fingerprint_and_outputs(subject):
    copy = pickle.loads(pickle.dumps(subject.model))
    assert fingerprint(copy) == fingerprint(subject.model)
    assert_same(copy.network.respond(copy.prepare(subject.data.X)), subject.clean)


def test_placing_keeps_the_undamaged_function(subject):
    (damage,) = as_fault("synapse-dead & neuron-dead").draw(subject.sites, 0.3, np.random.default_rng(0))
    moved = replace(subject.model, network=placed(subject.evaluator, damage))
    assert_same(moved.network.respond(moved.prepare(subject.data.X)), subject.clean)


def test_an_own_network_is_swept_into_a_folder_and_told_from_another(tmp_path):
    model, data = example("own")
    options = {"fault": "neuron-dead", "rates": [0.5], "trials": 4, "out": tmp_path / "run"}
    first = us.sweep(model, data, **options).trials
    assert first["changed"].any() and first.equals(us.sweep(model, data, **options).trials)
    other = Perceptron(model.network.first.values + np.float32(1e-6), model.network.second.values)
    assert fingerprint(replace(model, network=other)) != fingerprint(model)
    with pytest.raises(us.InputError):
        us.sweep(replace(model, network=other), data, **options)


def test_an_own_network_is_neither_saved_nor_exported(tmp_path):
    model, _ = example("own")
    with pytest.raises(us.InputError, match="Perceptron, which is a class of your own"):
        us.save(model, tmp_path / "model.safetensors")
    for to, cause in [("nir", "network of your own"), ("risp", "RISP runs event networks")]:
        with pytest.raises(us.InputError, match=cause):
            us.export(model, tmp_path / "out", to=to)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("kind", "values", "spiking", "storage"),
    [
        ("synapse", np.ones(2, np.int8), False, Integer(-128, 127)),
        ("synapse", np.ones(2, np.float16), False, Float("float16")),
        ("synapse", np.ones(2, bool), False, Integer(0, 1)),
        ("neuron", np.ones(2), True, Integer(0, 1)),
        ("neuron", np.full(2, 15), False, Integer(0, 15)),
    ],
)
def test_storage_follows_from_the_values(kind, values, spiking, storage):
    group = us.Group("g", kind, values, spiking=spiking)
    damage = Damage((Edit("g", np.arange(1), "scale", 0.25), Edit("g", np.arange(1), "scale", 0.0)))
    read = damage.outputs(group, values[None])[0] if group.kind.is_signal else damage.values(group)
    assert group.storage == storage and read.tolist() == [0, values[1]]


def test_whole_number_signals_take_a_fractional_operand():
    group, signals = us.Group("g", "neuron", np.full(2, 15)), np.array([[8, 8]], np.uint8)
    halved = Damage((Edit("g", np.arange(1), "scale", 0.5),)).outputs(group, signals)
    assert halved.tolist() == [[4, 8]] and halved.dtype == np.uint8


def test_a_group_that_an_own_network_forgets_to_damage_is_refused():
    class Forgetful(Perceptron):
        def forward(self, inputs, damage):
            return np.tanh(inputs @ damage.values(self.first).T) @ self.second.values.T

    model, data = example("own")
    forgetful = us.Model(Forgetful(model.network.first.values, model.network.second.values))
    for fault, group in [("synapse-dead", "second"), ("neuron-dead", "hidden")]:
        with pytest.raises(us.InputError, match=f'never applies the damage to "{group}"'):
            us.sweep(forgetful, data, fault=fault, rates=[0.5], trials=1)


def test_an_own_network_that_does_not_repeat_itself_is_refused():
    class Greedy(Perceptron):
        def forward(self, inputs, damage):
            inputs *= 2
            return super().forward(inputs, damage)

    with pytest.raises(us.InputError, match="when it is called again"):
        us.sweep(us.Model(Greedy(np.ones((3, 4)) / 100, np.ones((2, 3)))), X.copy(), rates=[0.5], trials=1)


def test_damage_that_differs_by_step_needs_the_step():
    group = us.Group("g", "neuron", np.ones(2), timed=True)
    damage = Damage((Edit("g", np.arange(1), "remove", window=(1, 2)),))
    assert [damage.outputs(group, np.ones((1, 2)), step).tolist() for step in (0, 1)] == [[[1, 1]], [[0, 1]]]
    with pytest.raises(us.InputError, match="needs step="):
        damage.outputs(group, np.ones((1, 2)))


def test_mistakes_in_an_own_network_are_named():
    with pytest.raises(us.InputError, match="such as int8"):
        us.Group("w", "synapse", np.arange(3))
    with pytest.raises(us.InputError, match="must be a property"):
        type("Mine", (Perceptron,), {"sites": lambda self: []})
    network = example("own")[0].network
    twice = type("Mine", (Perceptron,), {"sites": property(lambda self: [self.first, self.first])})
    with pytest.raises(us.InputError, match="name of its own"):
        us.sweep(us.Model(twice(network.first.values, network.second.values)), X)
    with pytest.raises(us.InputError, match=r"must have shape \('samples', 8\)"):
        Damage().outputs(network.hidden, X)
    with pytest.raises(us.InputError, match="store nothing"):
        Damage().values(network.hidden)


def test_input_neurons_are_counted_once():
    class Fed(Perceptron):
        input_width = 4

        @property
        def sites(self):
            return [us.Group("input", "neuron", np.ones(4), role="input"), *super().sites]

    assert Fed(np.ones((3, 4)), np.ones((2, 3))).size() == (4 + 3, 12 + 6, 4)


@pytest.mark.parametrize("kind", ["event", "fixed-point"])
def test_values_for_an_unknown_group_are_refused(kind):
    with pytest.raises(us.InputError, match='unknown group "synapse"'):
        example(kind)[0].network.with_values({"synapse": np.zeros(1)})
