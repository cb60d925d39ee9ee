"""What all hardware promises."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

import unscathed as us
from tests.examples import example
from tests.outside import SharedCells
from unscathed.faults.base import as_fault
from unscathed.faults.damage import Damage, Edit
from unscathed.faults.sites import Group, Sites
from unscathed.faults.storage import Float, Integer
from unscathed.formats.model_file import fingerprint
from unscathed.hardware.error_correction import ErrorCorrection
from unscathed.hardware.hardware import Hardware
from unscathed.hardware.redundancy import TripleRedundancy

MAKERS = {
    "direct": lambda name, size: Hardware(),
    "triple": lambda name, size: TripleRedundancy({name: np.arange(0, size, 2)}),
    "ecc": lambda name, size: ErrorCorrection({name: np.arange(0, size, 2)}),
    "own": lambda name, size: SharedCells(name),
}
VALUES = np.array([[-1, -2, 0, 37], [-64, 127, 1, -4]])
GROUPS = {
    "twos-complement": Group("w", "synapse", VALUES.astype(np.int8), Integer(-127, 127)),
    "sign-magnitude": Group("w", "synapse", VALUES.astype(np.int8), Integer(-127, 127, "sign-magnitude")),
    "float16": Group("w", "synapse", 1.25 * VALUES.astype(np.float32), Float("float16")),
    "float32": Group("w", "synapse", 1.25 * VALUES.astype(np.float32), Float()),
}
each_hardware = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
each_storage = pytest.mark.parametrize("group", GROUPS.values(), ids=GROUPS)


@each_hardware
@each_storage
def test_physical_sites_hold_the_logical_ones(make, group):
    hardware, sites = make("w", 8), Sites([group, replace(group, name="other")])
    hardware.check(sites)
    physical = hardware.expand(sites)
    spares = [each for each in physical if each.name not in sites]
    assert physical["w"] is group and {each.spare_of for each in spares} <= {"w"}
    assert [each.name for each in physical.select("w")] == ["w", *(each.name for each in spares)]
    assert hardware.extra_bits(sites) in (0, sum(each.size * each.storage.bits for each in spares))
    assert hardware.pins_sites == bool(spares) and not hardware.reduce(Damage(), sites).edits


@each_hardware
@each_storage
@pytest.mark.parametrize("fault", ["synapse-dead", "weight-random", "weight-stuck", "bit-flip", "bit-stuck-0"])
def test_reduced_damage_is_logical_and_leaves_other_groups_as_hit(make, group, fault):
    hardware, sites = make("w", 8), Sites([group, replace(group, name="other")])
    for damage in as_fault(fault).draw(hardware.expand(sites), 0.3, np.random.default_rng(0), 10):
        reduced = hardware.reduce(damage, sites)
        reduced.check(sites)
        assert (reduced.sites, reduced.faulted) == (damage.sites, damage.faulted)
        np.testing.assert_array_equal(reduced.values(sites["other"]), damage.values(sites["other"]))


@each_hardware
@each_storage
def test_what_passes_is_what_reduce_leaves(make, group):
    hardware, sites, every = make("w", 8), Sites([group]), np.arange(8)
    masks = [*(1 << bit for bit in range(group.storage.bits)), 0b11, 0b1000_0001, 0b111, 0b1011_0001]
    edits = [Edit("w", every, operation, mask) for operation in ("xor", "or", "and") for mask in masks]
    for edit in [*edits, Edit("w", every, "remove"), Edit("w", every, "set", 5.0), Edit("w", every, "scale", 2.0)]:
        passing = hardware.passes(group, edit)
        for site in every if passing is not None else ():
            alone = Damage((edit.narrowed([site]),))
            expected = alone.values(group) if passing[site] else group.values
            np.testing.assert_array_equal(hardware.reduce(alone, sites).values(group), expected)


@pytest.mark.parametrize("scheme", [TripleRedundancy, ErrorCorrection])
@each_storage
def test_protection_mends_any_one_wrong_bit(scheme, group):
    hardware, sites = scheme({"w": np.arange(8)}), Sites([group])
    for store in hardware.expand(sites):
        for edit in as_fault("bit-flip").single(store, np.arange(8)):
            assert not hardware.reduce(Damage((edit,)), sites).edits
            assert store is not group or not hardware.passes(group, edit).any()


def test_two_wrong_bits_pass_the_code_and_not_the_vote():
    group, edit = GROUPS["float32"], Edit("w", np.arange(8), "xor", 0b101)
    assert ErrorCorrection({"w": np.arange(8)}).passes(group, edit).all()
    assert not TripleRedundancy({"w": np.arange(8)}).passes(group, edit).any()


def on(make, kind="dense"):
    model, data = example(kind)
    group = model.network.sites.synapses()[0]
    return replace(model, hardware=make(group.name, group.size)), data


@each_hardware
@pytest.mark.parametrize("kind", ["dense", "own"])
def test_a_sweep_into_a_folder_can_be_resumed_and_replayed(make, kind, tmp_path):
    model, data = on(make, kind)
    options = {"rates": [0.3], "trials": 4, "out": tmp_path}
    results = us.sweep(model, data, **options)
    assert results.trials.equals(us.sweep(on(make, kind)[0], data, **options).trials)
    trial = results.trials.nlargest(1, "changed").iloc[0]
    damage = us.replay(results, trial["task"], model, data)
    assert np.sum(model.predict(data.X, damage=damage) != data.y) == trial["changed"] > 0


def test_fingerprints_tell_hardware_apart():
    @dataclass(frozen=True)
    class Rows(Hardware):
        spare: np.ndarray

    model, rows = example("dense")[0], np.zeros(5000)
    changed = np.where(np.arange(5000) == 2500, 1.0, rows)
    others = [replace(model, hardware=each) for each in (Rows(rows), Rows(changed), SharedCells("fc2.weight"))]
    assert len({fingerprint(each) for each in [*others, *(on(make)[0] for make in MAKERS.values())]}) == 7
    assert fingerprint(others[0]) == fingerprint(replace(model, hardware=Rows(rows.copy())))
    with pytest.raises(us.InputError, match="fingerprint"):
        Rows(lambda: 0).fingerprint()


@pytest.mark.parametrize("kind", ["event", "module", "nir"])
def test_own_hardware_is_neither_saved_nor_exported(kind, tmp_path):
    model, _ = on(MAKERS["own"], kind)
    with pytest.raises(us.InputError, match="SharedCells, which is a class of your own"):
        us.save(model, tmp_path / "model.safetensors")
    with pytest.raises(us.InputError, match="of your own"):
        us.export(model, tmp_path / "out", to="risp" if kind == "event" else "nir")
    assert not list(tmp_path.iterdir())


def test_what_own_hardware_makes_of_a_damage_is_checked():
    class OffByOne(Hardware):
        def reduce(self, damage, sites):
            return Damage(tuple(Edit(e.group, np.array([sites[e.group].size]), "remove") for e in damage.edits))

    model, data = example("event")
    with pytest.raises(us.InputError, match="OffByOne: the damage names a site outside"):
        us.sweep(replace(model, hardware=OffByOne()), data, rates=[0.5], trials=1)
