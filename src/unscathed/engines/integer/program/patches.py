"""Edits of signals as the kernels apply them: each becomes a table of what it makes of every byte."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from unscathed.engines.integer.graph.codes import Codes
from unscathed.engines.integer.kernels.records import PATCH
from unscathed.engines.integer.program.images import as_bytes, as_codes
from unscathed.engines.integer.program.program import Program, StepTable
from unscathed.faults.edit import Edit
from unscathed.faults.sampling import as_indices, count_of
from unscathed.faults.signals import FORCING, edited_outputs, flipped_values, forced_outputs
from unscathed.faults.sites import Group, Kind
from unscathed.faults.upsets import flips

GroupedEdits = Mapping[str, Sequence[Edit]]
_BYTES = np.arange(256, dtype=np.uint8)


@cache
def _flip_tables(form: Codes) -> np.ndarray:
    """The new byte by [mask, old byte]."""
    masks, codes = np.meshgrid(
        np.arange(2**form.storage.bits, dtype=np.uint64), as_codes(np.arange(256), form), indexing="ij"
    )
    group = Group("", Kind.NEURON, codes, form.storage)
    return as_bytes(flipped_values(codes, masks, group), form).astype(np.uint8)


def flip_addresses(masks: np.ndarray, form: Codes) -> np.ndarray:
    return _flip_tables(form).ctypes.data + 256 * masks.astype(np.int64)


def new_bytes(edit: Edit, group: Group, form: Codes, samples: np.ndarray, table: StepTable) -> tuple[np.ndarray, int]:
    """For any edit but "flip": the `values` of a patch, by (sample or 1, site hit), and its `keep`."""
    shape = (1, count_of(edit.index))
    if edit.operation == "xor":
        return np.broadcast_to(flip_addresses(np.asarray(edit.operand), form), shape), 255
    if edit.operation in FORCING:
        return _BYTES.ctypes.data + as_bytes(forced_outputs(edit, group, samples), form).astype(np.int64), 0
    operands, which = np.unique(edit.operand, return_inverse=True)
    old = np.repeat(as_codes(np.arange(256.0), form)[:, None], len(operands), axis=1)
    new = edited_outputs(old, replace(edit, operand=operands), group, samples)
    first = table.address(as_bytes(new.T, form).astype(np.int64).astype(np.uint8))
    return np.broadcast_to(first + 256 * which, shape), 255


def entries_a_sample(edit: Edit, group: Group) -> float:
    """About how many entries the edit's patch needs for each further sample."""
    if edit.operation == "flip":
        return min(1, edit.operand.rate * len(edit.operand.bits)) * group.size
    return count_of(edit.index) * (edit.operation == "random")


def add_patches(
    program: Program, table: StepTable, edits: GroupedEdits, samples: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Point the table's steps at patches for these edits of signals, on consecutive `samples` of the batch.

    Returns the patches, and for each sample the first step that any of them hits.
    """
    patches, first_hit = list[tuple](), np.full(len(samples), len(table.steps))
    groups = [program.sites[name] for name in edits]
    for group in sorted(groups, key=lambda each: program.numbers[each.layer]):
        number, on_sums, places = (
            program.numbers[group.layer],
            group.kind is Kind.ACCUMULATOR,
            program.places(group.layer),
        )
        step, form = table.steps[number], program.graph.signals[group.layer].codes
        assert form
        for edit in edits[group.name]:
            rows, keep = None, 255
            if edit.operation == "flip":
                rows, sites, masks = flips(edit, group, samples)
                values = masks.astype(np.int64) if on_sums else flip_addresses(masks, form)
            elif on_sums:
                sites = as_indices(edit.index)
                values = np.broadcast_to(edit.operand, sites.shape).astype(np.int64)
            else:
                sites, (values, keep) = as_indices(edit.index), new_bytes(edit, group, form, samples, table)
                if len(values) > 1:
                    rows, sites = np.repeat(np.arange(len(samples)), len(sites)), np.tile(sites, len(samples))
            if not len(sites):
                continue
            bounds, hit = 0, slice(None) if rows is None else rows
            if rows is not None:
                # The kernel counts samples from the first of the batch.
                bounds = table.address(np.searchsorted(rows, np.arange(len(samples) + 1))) - 8 * int(samples[0])
            first_hit[hit] = np.minimum(first_hit[hit], number)
            if not step["last_patch"]:
                step["first_patch"] = len(patches)
            patches.append((on_sums, bounds, len(sites), table.address(places[sites]), table.address(values), keep))
            step["last_patch"] = len(patches)
    return np.array(patches, PATCH), first_hit
