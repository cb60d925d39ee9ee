"""Where the time steps are in a spiking module's calls, and whether the user's options agree with that."""

import torch

from unscathed.engines.torch.calling import Calling
from unscathed.engines.torch.libraries.known import cell_adapter, is_cell
from unscathed.engines.torch.neurons.paths import PathFinder
from unscathed.support.errors import InputError
from unscathed.support.progress import log


def _cells(finder: PathFinder) -> dict[torch.nn.Module, tuple[int, torch.Size]]:
    """For each cell that ran: how many steps, and the shape of its outputs in one."""
    shapes = {path.layer: path.steps[0].shape for path in reversed(finder.paths) if is_cell(path.layer)}
    return {layer: (sum(finder.steps[layer]), shape) for layer, shape in shapes.items()}


def check_steps(calling: Calling, seen: PathFinder, other: PathFinder | None) -> None:
    """Refuse options under which cells take the samples for time steps, or the steps for neurons. Both would run."""
    cells, more = _cells(seen), _cells(other) if other else {}
    for layer, (steps, shape) in cells.items():
        then, same = more.get(layer, (0, None))
        by_sample = then * seen.samples == steps * (seen.samples + 1)
        # A loop over the samples gives a cell one row at a time.
        if by_sample and same == shape and (seen.runs_sequences(layer) or (len(shape) > 1 and shape[0] > 1)):
            remedy = "Pass time_first=True, with inputs of shape (samples, steps, ...)"
            if calling.time_first or calling.looped:
                option = "time_first" if calling.time_first else "stepwise" if calling.stepwise else "steps"
                remedy = f"Leave out {option}" + ", and pass time_first=True" * calling.looped
            raise InputError(f"the module's {type(layer).__name__} takes the samples for its time steps. {remedy}.")
        name, adapter = type(layer).__name__, cell_adapter(layer)
        if len(shape) < 2 and seen.runs_sequences(layer):
            raise InputError(
                f"the module's {name} runs whole sequences, and takes its neurons for the time steps. Give inputs of "
                "shape (samples, steps, ...), with a constant input repeated along the steps."
            )
        integrates = adapter and adapter.traced and adapter.leak(layer) and adapter.time_axis(layer) is None
        if calling.looped and steps > 1 and integrates and layer not in seen.flow.remembering:
            raise InputError(
                f"the module's {name} starts anew at every step, so its membranes never charge. Do not clear them in "
                'a forward() that runs one step. If it is handed its state, name that parameter "state", and return '
                "the next state last."
            )
    if (
        seen.listed
        and not (calling.looped or calling.output)
        and all(seen.listed != steps for steps, _ in cells.values())
    ):
        raise InputError(
            f"the module returns a list of {seen.listed} tensors, which is not one for each time step. "
            "Pass output=, a function that makes a row a sample of it."
        )
    once = cells and not calling.looped and all(steps == 1 for steps, _ in cells.values())
    for layer, (_, shape) in cells.items() if once else ():
        if len(shape) in (3, 5):
            raise InputError(
                f"the module's {type(layer).__name__} runs one time step only, on outputs of shape {tuple(shape)}. If "
                "an axis of that holds the steps, pass stepwise=True, or declare the class with time_axis=. If one "
                "step is right, pass steps=1."
            )
    if once:
        log.warning("The module's neurons run one time step only. Pass steps=N to run N, or steps=1 if one is right.")


def record_axis(shape: torch.Size, more: torch.Size | None, seen: PathFinder, looped: bool) -> int | None:
    """The axis of the steps, if a spiking module's outputs of this shape are a record of them.

    `more` is their shape with one more sample, if the module takes that.
    """
    if len(shape) < 3:
        return None
    samples_first = more[0] != shape[0] if more else shape[1] != seen.samples or shape[0] == seen.samples
    axis, last = int(samples_first), seen.paths[-1] if seen.paths else None
    if last and samples_first and not looped:
        neurons = last.own[-1].shape[1 if is_cell(last.layer) else -last.axes :]
        if len(neurons) == len(shape) - 1 and neurons[0] == shape[1]:
            # The module has reduced the steps itself, and these are the channels of its last layer.
            return None
    if looped:
        return axis if shape[axis] == 1 and (len(shape) == 3 or not samples_first) else None
    steps = {steps for steps, _ in _cells(seen).values()}
    return axis if len(shape) == 3 or not samples_first or shape[axis] in steps - {1} else None
