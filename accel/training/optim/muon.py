"""The torch optimizer behind `muon`.

A hidden matrix moves along its momentum, made nearly orthogonal; every other parameter takes AdamW's step. All of that
goes element by element but the orthogonalisation, for which `WholeMatrices` joins the ranks' parts. The state is
therefore laid out like the parameters, and resumes anywhere. It is kept by holder, and the work is done by shard, since
one flat holder may have parts of both kinds of parameter.
"""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from accel.checkpoint.regions import Shape
from accel.checkpoint.tensors import plain_name
from accel.common import devices
from accel.common.errors import ConfigurationError
from accel.parallel.rank_mesh import RankMesh
from accel.parallel.state.shards import Shard
from accel.training.optim.hidden_matrices import hidden_matrices
from accel.training.optim.whole_matrices import WholeMatrices

logger = logging.getLogger(__name__)

# These are torch.optim.Muon's: the coefficients of x, x**3 and x**5, and the least norm to divide by.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_LEAST_NORM = 1e-7


def orthogonalize(matrix: torch.Tensor, steps: int) -> torch.Tensor:
    """Bring the singular values near 1, by Newton-Schulz iteration.

    It stays in float32: in bfloat16, the last bit of a gradient, which depends on the layout, would move the result
    by some hundredths.
    """
    linear, cubic, quintic = _COEFFICIENTS
    is_tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.T if is_tall else matrix  # (short, long)
    # No singular value is then above 1. Row by row, since a float32 sum of millions of squares drifts on the CPU.
    wide = wide / matrix.norm(dim=1).norm().clamp(min=_LEAST_NORM)
    for _ in range(steps):
        gram = wide @ wide.T  # (short, short)
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        wide = torch.addmm(wide, polynomial, wide, beta=linear)
    return wide.T if is_tall else wide


@dataclass(frozen=True)
class _Member:
    """This rank's part of one of the model's parameters."""

    shard: Shard
    shape: Shape
    group_number: int
    is_hidden: bool


class MuonWithAdamW(torch.optim.Optimizer):
    """Its `step` is collective. `exp_avg` is a hidden matrix's momentum, and any other parameter's first moment."""

    def __init__(self, params: Any, **defaults: Any) -> None:
        super().__init__(params, defaults)
        self._members: dict[str, _Member] = {}
        self._matrices: WholeMatrices | None = None

    def take_layout(self, model: nn.Module, shards: Sequence[Shard], mesh: RankMesh) -> None:
        """Collective over the mesh. The backend calls this, with a model whose parameters have their whole shapes."""
        shapes = {plain_name(name): tuple(parameter.shape) for name, parameter in model.named_parameters()}
        found = hidden_matrices(model)
        group_numbers = {
            parameter: number for number, group in enumerate(self.param_groups) for parameter in group["params"]
        }

        self._members = {}
        for shard in shards:
            if (number := group_numbers.get(shard.holder)) is None:
                continue
            shape = shapes[shard.name]
            choice = self.param_groups[number]["hidden"]
            is_hidden = shard.name in found if choice is None else choice and len(shape) == 2
            self._members[shard.name] = _Member(shard, shape, number, is_hidden)

        held = {name: member.shard.region for name, member in self._members.items() if member.is_hidden}
        device = next((holder.device for holder in group_numbers), devices.HOST)
        self._matrices = WholeMatrices(held, shapes, mesh, device)
        logger.debug("Muon takes %s; AdamW takes the other parameters.", ", ".join(held) or "nothing")

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if self._matrices is None:
            raise ConfigurationError(
                "muon needs to know the model and its layout: make it with wrapped.build_optimizer(settings.build)."
            )
        with torch.enable_grad():
            loss = closure() if closure else None

        members = [member for member in self._members.values() if member.shard.holder.grad is not None]
        self._advance_state(members)
        for member in members:
            options = self.param_groups[member.group_number]
            member.shard.view().mul_(1 - options["lr"] * options["weight_decay"])
            if member.is_hidden:
                self._moment(member, "exp_avg").lerp_(_gradient(member), 1 - options["momentum"])
            else:
                self._take_adam_step(member, options)
        self._matrices.apply(self._direction, self._orthogonalize, self._move)
        return loss

    def _advance_state(self, members: Sequence[_Member]) -> None:
        needs_squares = {member.shard.holder for member in members if not member.is_hidden}
        for holder in dict.fromkeys(member.shard.holder for member in members):
            state = self.state[holder]
            state["step"] = state.get("step", torch.tensor(0.0, device=devices.HOST)) + 1
            if "exp_avg" not in state:
                state["exp_avg"] = torch.zeros_like(holder)
            if holder not in needs_squares:
                state.pop("exp_avg_sq", None)  # zeros, from a checkpoint in which the matrix shared a flat holder
            elif "exp_avg_sq" not in state:
                state["exp_avg_sq"] = torch.zeros_like(holder)

    def _moment(self, member: _Member, key: str) -> torch.Tensor:
        return member.shard.view(self.state[member.shard.holder][key])

    def _take_adam_step(self, member: _Member, options: dict[str, Any]) -> None:
        gradient = _gradient(member)
        beta1, beta2 = options["betas"]
        mean = self._moment(member, "exp_avg").lerp_(gradient, 1 - beta1)
        mean_square = self._moment(member, "exp_avg_sq").mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)

        count = float(self.state[member.shard.holder]["step"])
        scale = mean_square.sqrt().div_(math.sqrt(1 - beta2**count)).add_(options["eps"])
        member.shard.view().addcdiv_(mean, scale, value=-options["lr"] / (1 - beta1**count))

    # The three parts of a hidden matrix's step.

    def _direction(self, name: str) -> torch.Tensor:
        member = self._members[name]
        if member.shard.holder.grad is None:  # the exchange is planned once, so a matrix takes part even if unused
            return torch.zeros_like(member.shard.view())
        options = self.param_groups[member.group_number]
        momentum = self._moment(member, "exp_avg")
        return _gradient(member).lerp(momentum, options["momentum"]) if options["nesterov"] else momentum

    def _orthogonalize(self, name: str, matrix: torch.Tensor) -> torch.Tensor:
        return orthogonalize(matrix, self.param_groups[self._members[name].group_number]["ns_steps"])

    def _move(self, name: str, update: torch.Tensor) -> None:
        member = self._members[name]
        if member.shard.holder.grad is None:
            return
        options = self.param_groups[member.group_number]
        rows, columns = member.shape
        if options["adjust_lr_fn"] == "match_rms_adamw":
            factor = 0.2 * math.sqrt(max(rows, columns))
        else:
            factor = math.sqrt(max(1, rows / columns))
        weights = member.shard.view()
        weights.add_(update.view(weights.shape), alpha=-options["lr"] * factor)


def _gradient(member: _Member) -> torch.Tensor:
    gradient = member.shard.holder.grad
    assert gradient is not None
    return member.shard.view(gradient.to_dense() if gradient.is_sparse else gradient)
