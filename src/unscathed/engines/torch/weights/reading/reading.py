"""What a module's stored tensors are, from a run on a few samples or else without data."""

from dataclasses import dataclass, field, replace

from torch import nn

from unscathed.engines.torch.weights.handles import WeightHandle
from unscathed.engines.torch.weights.reading.reach import refuse_copies, refuse_hidden_weights, refuse_references
from unscathed.engines.torch.weights.reading.rehearsal import rehearsed, whole_rehearsal
from unscathed.engines.torch.weights.reading.roles import UNREAD, Roles, named_handles, roles_in
from unscathed.engines.torch.weights.reading.runs import Lending, SmallRun, followed, is_proven
from unscathed.engines.torch.weights.stored import StoredTensor
from unscathed.support.devices import raise_if_out_of_memory
from unscathed.support.errors import InputError, listing


class RunError(Exception):
    """The module raised an error, which is the cause of this one, while it was watched."""


@dataclass(eq=False)
class Reading:
    """The handle of each group, and the reason for each tensor that is `left_out`.

    One that is not `observed` was made without data. It is a `guess` unless the whole module ran on made-up inputs.
    """

    tensors: list[StoredTensor]
    roles: Roles
    observed: bool
    handles: dict[str, WeightHandle] = field(default_factory=dict)
    guess: bool = False

    @property
    def left_out(self) -> dict[str, str]:
        reasons = {
            each.name: self.roles.left_out.get(each) for each in self.tensors if _is_worth_naming(each, self.roles)
        }
        return {name: reason for name, reason in reasons.items() if reason} | self.unreachable

    @property
    def unreachable(self) -> dict[str, str]:
        """Those that are left out although they hold synapses."""
        reason = "the module does not hold it as a parameter, a buffer or an attribute"
        return {f"a matrix of shape {tuple(each.shape)}": reason for each in self.roles.unreachable}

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
    if stored.is_parameter or stored.reserved:
        return stored.is_parameter
    return (
        stored.tensor.numel() > 1 if stored.is_registered else stored.is_matrix and roles.left_out.get(stored) != UNREAD
    )


def _reading(module: nn.Module, tensors: list[StoredTensor], roles: Roles, observed: bool) -> Reading:
    return Reading(tensors, roles, observed, named_handles(module, tensors, roles.handles))


def read_without_data(module: nn.Module, lent: Lending, tensors: list[StoredTensor]) -> Reading:
    if not (whole := whole_rehearsal(module, lent, tensors)):
        return replace(_reading(module, tensors, rehearsed(module, lent, tensors, tensors), False), guess=True)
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
        refuse_copies(seen)
        refuse_hidden_weights(module, flow, seen)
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
