"""The torch optimizer behind `muon`.

A hidden matrix is updated with its orthogonalised momentum; every other parameter takes AdamW's step. All of that is
elementwise except the orthogonalisation, for which `WholeMatrices` gathers the ranks' shards. The state is therefore
sharded like the parameters, and resumes on any layout. It is stored per holder (the local parameter), but updated per
shard, since one flat holder may contain both kinds of parameter.
"""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from accel.checkpoint.tensors import Box, FlatRange, Region, Shape, is_exact_cover, plain_name
from accel.common import devices
from accel.common.errors import ConfigurationError
from accel.common.ranks import Ranks
from accel.parallel.rank_mesh import RankMesh
from accel.parallel.state.shards import Shard, select
from accel.transforms.patching import find_blocks

logger = logging.getLogger(__name__)

Read = Callable[[str], torch.Tensor]
"""Returns this rank's shard of the named matrix."""
Change = Callable[[str, torch.Tensor], torch.Tensor]
"""Maps a name and the whole matrix to a matrix of the same shape."""
Write = Callable[[str, torch.Tensor], None]
"""Receives a name and this rank's shard of the result, flattened."""

# These are torch.optim.Muon's: the coefficients of x, x**3 and x**5, and the smallest norm to divide by.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_MIN_NORM = 1e-7


# Finding the hidden matrices: those that map features to features, unlike embeddings and heads.


def hidden_matrices(model: nn.Module) -> set[str]:
    """Return the names of the matrices in the repeated blocks; without blocks, of all layers but the last.

    The weight of an embedding is never one, nor is a weight that is tied to it.
    """
    # A bare layer in a list may be the head of a perceptron, or one of several heads.
    blocks = [block for block in find_blocks(model) if next(block.children(), None) is not None]
    matrices = {parameter for block in blocks for parameter in block.parameters() if parameter.dim() == 2}
    if not any(matrix.requires_grad for matrix in matrices):
        matrices = _weights_before_the_head(model)

    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            matrices.difference_update(module.parameters())
    return {plain_name(name) for name, parameter in model.named_parameters() if parameter in matrices}


def _weights_before_the_head(model: nn.Module) -> set[nn.Parameter]:
    # The last layer of a frozen teacher is not this model's head.
    parts = [part for part in model.children() if any(parameter.requires_grad for parameter in part.parameters())]
    layers = [weights for part in parts for module in part.modules() if (weights := _own_weights(module))]
    if not layers:
        return set()
    *body, head = layers
    return set().union(*body) - head


def _own_weights(module: nn.Module) -> set[nn.Parameter]:
    """Return the module's own 2-D weights. A matrix with another name is probably a table, such as of positions."""
    own = module.named_parameters(recurse=False)
    return {parameter for name, parameter in own if parameter.dim() == 2 and "weight" in name}


# Applying a function to whole matrices, of which each rank may hold only a part.
#
# Each matrix is assigned to one of the ranks that hold a shard of it, balancing the work over ranks. That rank gathers
# the shards from its own replica, applies the function, and scatters the result back. The ranks of that replica then
# broadcast their shards to the other replicas. This runs in rounds of at most one matrix per rank, so that no rank
# holds more than one whole matrix at a time. The plan is made once, and is the same on all ranks.


@dataclass(frozen=True)
class _Task:
    """The work on one matrix. A *place* is a rank's index within its replica."""

    name: str
    shape: Shape
    regions: dict[int, Region]
    """The region of the matrix that each place holds."""
    replica: int
    worker: int
    """The place that applies the function, in that replica."""

    @property
    def senders(self) -> list[int]:
        """One sending place for each distinct region. The worker supplies its own."""
        by_region = {region: place for place, region in self.regions.items()}
        by_region[self.regions[self.worker]] = self.worker
        return sorted(by_region.values())


class WholeMatrices:
    def __init__(
        self, held: Mapping[str, Region], shapes: Mapping[str, Shape], mesh: RankMesh, device: torch.device
    ) -> None:
        """Collective over the mesh. `held` has this rank's parts; `shapes` has other ranks' matrices too."""
        self._device = device
        own = {name: astuple(region) for name, region in held.items() if region.numel}
        tables = Ranks().gather(own) if mesh.size > 1 else [own]
        self._places = mesh.size // mesh.replicas
        if tables != tables[: self._places] * mesh.replicas:
            raise ConfigurationError("The backend's mesh has replicas, but they don't hold the same shards.")

        regions: dict[str, dict[int, Region]] = defaultdict(dict)
        for place, table in enumerate(tables[: self._places]):
            for name, numbers in table.items():
                regions[name][place] = _region_from(numbers)
        for name, by_place in regions.items():
            if not is_exact_cover(list(set(by_place.values())), shapes[name]):
                raise ConfigurationError(f"The backend's shards of '{name}' don't make up the whole matrix.")

        self._replica, self._place = divmod(mesh.rank, self._places)
        self._rounds = _plan(regions, shapes, mesh.replicas)
        is_spread = any(len(by_place) > 1 for by_place in regions.values())
        self._within = mesh.process_group("shards", "stages", "context", "tensor") if is_spread else None
        self._across = mesh.process_group("replicas") if mesh.replicas > 1 else None

    def apply(self, read: Read, change: Change, write: Write) -> None:
        """Collective over the mesh. The matrices are changed in float32."""
        for tasks in self._rounds:
            parts = self._work([task for task in tasks if task.replica == self._replica], read, change)
            for task in tasks:
                if self._place in task.regions:
                    write(task.name, self._share(task, parts.get(task.name)))

    def _work(self, tasks: Sequence[_Task], read: Read, change: Change) -> dict[str, torch.Tensor]:
        """Collective over the replica, whose tasks these are. Returns this rank's parts of the results."""
        is_spread = any(len(task.regions) > 1 for task in tasks)
        own = next((task for task in tasks if task.worker == self._place), None)

        outgoing = {task.worker: read(task.name) for task in tasks if self._place in task.senders}
        expected = {place: own.regions[place].numel for place in own.senders} if own else {}
        received = self._exchange(outgoing, expected) if is_spread else outgoing

        outgoing = {}
        if own:
            matrix = torch.empty(own.shape, dtype=torch.float32, device=self._device)
            for place, part in received.items():
                target = select(matrix, own.regions[place])
                target.copy_(part.reshape(target.shape))
            result = change(own.name, matrix).contiguous()
            outgoing = {place: select(result, region).flatten() for place, region in own.regions.items()}

        held = [task for task in tasks if self._place in task.regions]
        expected = {task.worker: task.regions[self._place].numel for task in held}
        received = self._exchange(outgoing, expected) if is_spread else outgoing
        return {task.name: received[task.worker] for task in held}

    def _exchange(self, outgoing: Mapping[int, torch.Tensor], expected: Mapping[int, int]) -> dict[int, torch.Tensor]:
        """Collective over the replica. All-to-all: `outgoing` has tensors and `expected` element counts, by place."""
        device = devices.collective_device(self._within)
        nothing = torch.empty(0, dtype=torch.float32, device=device)
        messages = [outgoing.get(place, nothing).flatten().to(nothing) for place in range(self._places)]
        sizes_in = [expected.get(place, 0) for place in range(self._places)]
        sizes_out = [message.numel() for message in messages]

        received = nothing.new_empty(sum(sizes_in))
        dist.all_to_all_single(received, torch.cat(messages), sizes_in, sizes_out, group=self._within)
        parts = received.split(sizes_in)
        return {place: parts[place] for place in expected}

    def _share(self, task: _Task, part: torch.Tensor | None) -> torch.Tensor:
        """Collective across replicas. Broadcast this place's shard of the result from the task's replica."""
        if self._across is None:
            assert part is not None
            return part.to(self._device)
        device = devices.collective_device(self._across)
        if part is None:
            part = torch.empty(task.regions[self._place].numel, dtype=torch.float32, device=device)
        part = part.to(device)
        dist.broadcast(part, group=self._across, group_src=task.replica)
        return part.to(self._device)


def _plan(regions: Mapping[str, dict[int, Region]], shapes: Mapping[str, Shape], replicas: int) -> list[list[_Task]]:
    """Return the rounds. The costliest matrices go first, each to the least loaded rank that holds a shard of it."""
    # The cost of multiplying a matrix by its own transpose, along the longer side.
    costs = {name: math.prod(shapes[name]) * min(shapes[name]) for name in regions}
    loads = Counter[tuple[int, int]]()
    task_counts = Counter[tuple[int, int]]()
    rounds: dict[int, list[_Task]] = defaultdict(list)
    for name in sorted(costs, key=lambda name: (-costs[name], name)):
        holders = [(replica, place) for replica in range(replicas) for place in regions[name]]
        worker = min(holders, key=loads.__getitem__)
        rounds[task_counts[worker]].append(_Task(name, shapes[name], regions[name], *worker))
        loads[worker] += costs[name]
        task_counts[worker] += 1
    return list(rounds.values())


def _region_from(numbers: Sequence[Any]) -> Region:
    first, second = numbers
    return FlatRange(first, second) if isinstance(first, int) else Box(tuple(first), tuple(second))


# The optimizer.


def orthogonalize(matrix: torch.Tensor, steps: int) -> torch.Tensor:
    """Bring the singular values near 1, by Newton-Schulz iteration.

    It stays in float32: in bfloat16, the last bit of a gradient, which depends on the layout, would move the result
    by a few percent.
    """
    linear, cubic, quintic = _COEFFICIENTS
    is_tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.T if is_tall else matrix  # (short, long)
    # No singular value is then above 1. Row by row, since a float32 sum of millions of squares drifts on the CPU.
    wide = wide / matrix.norm(dim=1).norm().clamp(min=_MIN_NORM)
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
