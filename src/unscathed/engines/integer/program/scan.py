"""The exact scan of any graph on the CPU's kernels: describing the faults, and scoring the outputs that they change."""

from collections.abc import Sequence

import numpy as np

from unscathed.engines.integer.kernels.records import SINGLE_FAULT
from unscathed.engines.integer.kernels.scanning import scan_samples
from unscathed.engines.integer.program.images import as_codes
from unscathed.engines.integer.program.patches import new_bytes
from unscathed.engines.integer.program.program import Program, StepTable, Workspace
from unscathed.engines.integer.program.runner import NO_PATCHES, KernelRunner
from unscathed.engines.single_faults import Effects, Scorer
from unscathed.faults.edit import Edit
from unscathed.faults.editing import damaged
from unscathed.faults.sampling import as_indices
from unscathed.faults.sites import Group, Kind

# How many outputs, and how many pairs of a fault and a sample, one call of the kernel gives at most.
_OUTPUTS, _PAIRS = 2**20, 2**17


def can_scan(program: Program, group: Group, variants: Sequence[Edit]) -> bool:
    """The rest is left to whole runs, which start at the fault's layer: faults that differ from sample to sample, those
    of stored codes and of bare accumulators, and graphs whose biases are near the end of their range."""
    varies = group.kind.is_signal and any(edit.operation in ("random", "flip") for edit in variants)
    stored_codes = not group.kind.is_signal and group.layer not in program.packers
    bare = program.graph.signals[group.layer].codes is None
    last = program.plan.images[-1]
    overflows = not last.form and program.packers[last.layer.name].may_overflow(last.layer.bias)
    return not (varies or stored_codes or bare or overflows or program.table.steps["saturating"].any())


def scanned(runner: KernelRunner, group: Group, variants: Sequence[Edit], scorer: Scorer) -> Effects:
    program, effects = runner.program, Effects.none(variants, scorer.gain_type)
    graph, places, number = program.graph, program.plan.output_places, program.numbers[group.layer]
    signal, keeper = graph.signals[graph.output.source], program.table.copy()
    faults = _described(program, group, variants, keeper).ravel()
    # A fault that leaves its site as it is needs no run.
    active = np.flatnonzero(faults["table"] | faults["plain"] | faults["by_input"] | faults["mask"])
    room = max(64, _OUTPUTS // len(places))
    samples = np.arange(len(runner.inputs))

    def work(workspace: Workspace, start: int, stop: int) -> None:
        clean, known = program.arenas(1), np.empty(256, np.int32)
        table = runner.table(keeper, clean.ctypes.data)
        outputs, owners = np.empty((room, len(places)), np.int32), np.empty(room, np.int64)
        for chosen in np.array_split(active[start:stop], -(-(stop - start) // min(room, _PAIRS))):
            own, found, done = faults[chosen], np.empty((_PAIRS // len(chosen), len(chosen)), np.int32), 0
            while done < len(samples):
                some, run = samples[done : done + len(found)], workspace.run()
                count, rows = scan_samples(
                    table.steps,
                    NO_PATCHES,
                    run,
                    clean.ctypes.data,
                    number,
                    own,
                    some,
                    places,
                    known,
                    found,
                    outputs,
                    owners,
                )
                done += count
                if rows:
                    values = as_codes(outputs[:rows], signal.codes) if signal.codes else outputs[:rows]
                    verdicts = scorer.compare(graph.output.decoded(values, signal), owners[:rows])
                    hit = np.flatnonzero(found[:count] >= 0)
                    for total, of_row in zip(effects, verdicts, strict=True):
                        # One by one, so that a sum of floats does not depend on how the work was cut up.
                        np.add.at(total.ravel(), chosen[hit % len(own)], of_row.astype(total.dtype)[found.ravel()[hit]])

    if len(active):
        runner.room.spread(work, len(active), len(active) * len(samples) * program.work[number:].sum() / 4)
    return effects


def _described(program: Program, group: Group, variants: Sequence[Edit], keeper: StepTable) -> np.ndarray:
    """A `SINGLE_FAULT` for each site and variant."""
    index, image = as_indices(variants[0].index).astype(np.int64), program.plan.of_layer[group.layer]
    if len(index) and not 0 <= index.min() <= index.max() < group.size:
        raise IndexError(f'a scan needs sites of "{group.name}".')
    faults = np.zeros((len(variants), len(index)), SINGLE_FAULT)
    if group.kind.is_signal:
        cells = program.plan.cells[group.layer].ravel()[index] - image.first
        faults["y"], faults["x"], faults["channel"] = np.unravel_index(cells, image.shape)
        for own, edit in zip(faults, variants, strict=True):
            if group.kind is Kind.ACCUMULATOR:
                own["mask"] = edit.operand
            else:
                assert image.form
                (own["table"],), own["keep"] = new_bytes(edit, group, image.form, index[:0], keeper)
        return faults.T
    faults["y"] = 0 if image.shape[:2] == (1, 1) else -1
    position = np.unravel_index(index, group.shape)
    faults["channel"] = channels = position[group.axes.target]
    changes = np.array([damaged(group, [edit])[index].astype(np.float64) - group.flat[index] for edit in variants])
    if group.role == "bias":
        faults["plain"] = changes
    else:
        faults["by_input"] = changes * (1 + image.layer.weights.bipolar)
        within = np.delete(position, group.axes.target, axis=0), np.delete(group.shape, group.axes.target)
        packer = program.packers[group.layer]
        faults["distance"] = packer.reads[np.ravel_multi_index(*within)] + packer.first_inputs[channels]
    return faults.T
