"""Many damages of a small module in one call, so that Python's overhead does not rule."""

import warnings
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from unscathed.engines.torch.runner import Runner
from unscathed.faults.damage import Damage
from unscathed.faults.editing import apply_edit

# Above this many products for all samples, a trial outweighs the calls that make it.
_SMALL = 4_000_000
_STACK_VALUES = 2**18
FEWEST = 4


def can_stack(runner: Runner, damage: Damage) -> bool:
    return all(edit.group in runner.handles and not edit.window for edit in damage.edits)


def stack_size(runner: Runner) -> int:
    """How many damages the lent module takes at once: 0 where it is too large, or fails a trial of it."""
    handles, samples, memo = runner.handles.values(), len(runner.inputs), runner.profile.memo
    weights = sum(handle.group.size for handle in handles)
    flat = all(handle.plain and handle.like.ndim <= 2 for handle in handles)
    if not flat or not weights or runner.working.ranges or weights * samples > _SMALL:
        return 0
    if "stacks" not in memo:
        memo["stacks"] = _stacks(runner)
    return max(FEWEST, _STACK_VALUES // max(weights, samples * runner.profile.largest)) if memo["stacks"] else 0


def _stacks(runner: Runner) -> bool:
    # vmap fails on the spiking libraries' neurons, or loops over their kernels with a warning that no filter catches.
    if runner.is_spiking:
        return False
    plain = np.empty((len(runner.inputs), *runner.profile.output_shape), np.float32)
    runner.run(Damage(), plain)
    try:
        with warnings.catch_warnings():
            # Where vmap falls back to a loop, it gains nothing and warns on every call.
            warnings.filterwarnings("error", "There is a performance drop")
            return np.allclose(_run(runner, _clean_stacks(runner, runner.handles, 2)), plain, rtol=1e-4, atol=1e-5)
    except Exception:
        return False


def _run(runner: Runner, values: dict[str, np.ndarray]) -> np.ndarray:
    def one(tensors: dict[str, torch.Tensor]) -> torch.Tensor:
        for name, tensor in tensors.items():
            runner.handles[name].install(tensor)
        return torch.cat([runner.forward(rows) for rows in runner.calls()])

    with runner.lent():
        stacks = {name: runner.working.tensor(runner.handles[name], stack) for name, stack in values.items()}
        return torch.vmap(one)(stacks).cpu().numpy()


def run_stacked(runner: Runner, damages: Sequence[Damage]) -> tuple[np.ndarray, np.ndarray]:
    """The outputs under each damage, and how many sites each changed."""
    names = frozenset(edit.group for damage in damages for edit in damage.edits) or {next(iter(runner.handles))}
    values = _clean_stacks(runner, names, len(damages))
    altered = np.zeros(len(damages), np.int64)
    for place, damage in enumerate(damages):
        altered[place] = sum(
            apply_edit(values[name][place], edit, runner.handles[name].group)
            for name, edits in damage.by_group().items()
            for edit in edits
        )
    if "stack all" not in runner.profile.memo:
        try:
            return _run(runner, values), altered
        except RuntimeError:
            # In `out += skip(x)` with only `skip` damaged, `out` has no room for a result under each damage.
            # With every group stacked it has, as `stack_size` found.
            runner.profile.memo["stack all"] = True
    return _run(runner, _clean_stacks(runner, runner.handles.keys() - names, len(damages)) | values), altered


def _clean_stacks(runner: Runner, names: Iterable[str], count: int) -> dict[str, np.ndarray]:
    return {name: np.tile(runner.handles[name].group.flat, (count, 1)) for name in names}
