"""What a module's stored tensors are, from a run on a few samples or else without data."""

from dataclasses import dataclass, field

from torch import nn

from unscathed.engines.torch.weights.handles import WeightHandle
from unscathed.engines.torch.weights.reading.rehearsal import rehearsed, whole_rehearsal
from unscathed.engines.torch.weights.reading.roles import UNREAD, Roles, named_handles, roles_in
from unscathed.engines.torch.weights.reading.runs import Lending, SmallRun, followed, is_proven, refuse_references
from unscathed.engines.torch.weights.reading.watching import DataFlow
from unscathed.engines.torch.weights.stored import StoredTensor, layers_of
from unscathed.support.devices import raise_if_out_of_memory
from unscathed.support.errors import InputError, listing


class RunError(Exception):
    """The module raised an error, which is the cause of this one, while it was watched."""


@dataclass(eq=False)
class Reading:
    """The handle of each group, and the reason for each tensor that is `left_out`.

    One that is not `observed` was made without data, and is a good guess.
    """

    tensors: list[StoredTensor]
    roles: Roles
    observed: bool
    handles: dict[str, WeightHandle] = field(default_factory=dict)

    @property
    def left_out(self) -> dict[str, str]:
        reasons = {
            each.name: self.roles.left_out.get(each) for each in self.tensors if _is_worth_naming(each, self.roles)
        }
        unreachable = "the module does not hold it as a parameter, a buffer or an attribute"
        return {name: reason for name, reason in reasons.items() if reason} | {
            f"a matrix of shape {tuple(shape)}": unreachable for shape in self.roles.unreachable
        }

    @property
    def has_idle_matrices(self) -> bool:
        """Whether samples of another shape could show further weights."""
        return any(each.is_parameter and each.is_matrix for each in self.roles.idle)

    def joined_with(self, module: nn.Module, other: "Reading") -> "Reading":
        """With the weights that only the other's samples reach."""
        new = [each for each in self.roles.idle if each in other.roles.handles]
        return _reading(module, self.tensors, self.roles.overruled_by(other.roles, new), True) if new else self


def _is_worth_naming(stored: StoredTensor, roles: Roles) -> bool:
    """Counters, flags and what a module merely remembers would drown the rest."""
    if stored.is_parameter:
        return True
    home = stored.homes[0]
    kept = home.name in home.module._parameters or home.name in home.module._buffers
    return not stored.reserved and (
        stored.tensor.numel() > 1 if kept else roles.left_out.get(stored) != UNREAD and stored.is_matrix
    )


def _reading(module: nn.Module, tensors: list[StoredTensor], roles: Roles, observed: bool) -> Reading:
    return Reading(tensors, roles, observed, named_handles(module, tensors, roles.handles))


def read_without_data(module: nn.Module, lent: Lending, tensors: list[StoredTensor]) -> Reading:
    if not (whole := whole_rehearsal(module, lent, tensors)):
        return _reading(module, tensors, rehearsed(module, lent, tensors, tensors), False)
    roles = roles_in(*whole)
    return _reading(module, tensors, _with_idle(module, lent, tensors, roles) if whole[0].branched else roles, False)


def read_from_run(run: SmallRun, tensors: list[StoredTensor]) -> Reading:
    """It takes two runs. A module that hides what it reads, as in a compiled extension, takes a third."""
    module = run.module
    with followed(tensors, run.lent) as flow:
        try:
            outputs = run.outputs(flow, flow.follow_samples)
        except InputError:
            raise
        except Exception as error:
            raise_if_out_of_memory(error)
            raise RunError from error
    refuse_references(flow, tensors)
    seen = roles_in(flow, flow.sources_of(outputs))
    # Other samples may reach other weights, such as those of other experts, and a chip holds them all.
    roles = _with_idle(module, run.lent, tensors, seen) if flow.branched else seen
    if not is_proven(run, roles.handles, set(seen.handles), roles.idle, outputs):
        roles = _with_idle(module, run.lent, tensors, seen)
        if not is_proven(run, roles.handles, set(seen.handles), [], outputs):
            raise _unproven(roles)
    else:
        _refuse_unreachable(module, flow, seen)
    return _reading(module, tensors, roles, True)


def _with_idle(module: nn.Module, lent: Lending, tensors: list[StoredTensor], roles: Roles) -> Roles:
    if not any(each.is_parameter or each.is_matrix for each in roles.idle):
        return roles
    return roles.overruled_by(rehearsed(module, lent, tensors, roles.idle), roles.idle)


def _unproven(roles: Roles) -> InputError:
    computed = [handle.group.name for handle in roles.handles.values() if not handle.plain]
    if computed:
        return InputError(
            f"the module's outputs change when it is given the codes that were read from {listing(computed, 5)}, so "
            "its quantiser is not understood. Store the codes in an integer buffer, and scale them in forward()."
        )
    return InputError(
        "the module gives other outputs when it is called again on the same samples with the same weights, which would "
        "look like a fault. If it keeps state, pass reset=, a function that clears it. Seed any NumPy generator in it."
    )


def _refuse_unreachable(module: nn.Module, flow: DataFlow, roles: Roles) -> None:
    """Refuse a module whose real weights no fault can reach, and which would look immune."""
    packed = any(packed for _, _, packed in layers_of(module))
    if flow.opaque and not packed:
        raise InputError(
            f"the module keeps weights packed for {listing(sorted(flow.opaque))}, where no fault can reach them. "
            "Pass the quantised module as it was before torch.jit.script or torch.jit.trace."
        )
    if not roles.unreachable or flow.handed_out:
        return
    matrix = f"a matrix of shape {tuple(roles.unreachable[0])} that it does not hold"
    if unread := [each.name for each in roles.idle if each.is_parameter and each.is_matrix]:
        raise InputError(
            f'the module never reads "{unread[0]}", and computes with {matrix}, which may be an earlier copy. No fault '
            "would reach that. Make the copy in forward() each time, or register it as a buffer."
        )
    if not packed and not any(each.group.role != "bias" for each in roles.handles.values()):
        raise InputError(
            f"the module has no weights that a fault can reach: it computes with {matrix}, such as a constant that "
            "torch.jit.freeze has made. Pass the module as it was before, or register the matrix as a buffer."
        )
