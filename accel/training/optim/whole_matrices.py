"""Applying a function to whole matrices, of which each rank may hold only a part.

Every matrix is given to one rank among those that hold some of it, such that all ranks have about the same work. That
rank collects the parts from its own replica, applies the function, and sends each part of the result back. Then the
ranks of that replica pass their parts on to the other replicas. This goes in rounds of at most one matrix a rank, so
that no rank has more than one whole at a time. The plan is made once, and is the same on all ranks.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any

import torch
import torch.distributed as dist

from accel.checkpoint.regions import Box, FlatRange, Region, Shape, is_exact_cover
from accel.common import devices
from accel.common.errors import ConfigurationError
from accel.common.ranks import Ranks
from accel.parallel.rank_mesh import RankMesh
from accel.parallel.state.gathering import select

Read = Callable[[str], torch.Tensor]
"""From a matrix's name, this rank's part of it."""
Change = Callable[[str, torch.Tensor], torch.Tensor]
"""From a name and the whole matrix, another of its shape."""
Write = Callable[[str, torch.Tensor], None]
"""Is given a name, and this rank's part of the result, flattened."""


@dataclass(frozen=True)
class _Task:
    """One matrix. A place is a rank's number within its replica."""

    name: str
    shape: Shape
    regions: dict[int, Region]
    """What each place holds of it."""
    replica: int
    worker: int
    """The place that changes it, in that replica."""

    @property
    def senders(self) -> list[int]:
        """One place for each region. The worker needs nobody to send it its own."""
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
        """Collective over the replica. Send a tensor to each of some places, and get that many elements from others."""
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
        """Collective over the ranks at this place. Only that of the task's replica has the part yet."""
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
    """The rounds. The costliest matrices go first, each to the least busy of the ranks that hold some of it."""
    # Multiplying a matrix by its own transpose, along the longer side.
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
