"""Which stages hold each parameter and buffer, and which updates by the forward pass that leaves exact."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
from torch import fx

from accel.common.errors import ConfigurationError, some_of
from accel.pipeline.graph import CutGraph
from accel.pipeline.nodes import is_known_size
from accel.pipeline.program import Variant

aten = torch.ops.aten


class Placement:
    """Follows the example batch's graph: a stage holds what its chunks use there."""

    def __init__(self, example: Variant, parameters: Iterable[str], num_stages: int) -> None:
        self._num_stages = num_stages

        users: dict[str, set[int]] = defaultdict(set)
        for stage, name in self._uses(example):
            users[name].add(stage)

        last_stage = num_stages - 1  # keeps what no stage uses
        self.holders = {name: tuple(sorted(users.pop(name, {last_stage}))) for name in parameters}
        """The stages of each parameter. A tied one has several, and the first of them saves it."""
        self.buffer_stages = {name: min(stages) for name, stages in users.items()}
        """Every rank keeps every buffer, but only this stage's copy is up to date."""

    @property
    def ties(self) -> list[tuple[int, ...]]:
        """Each set of stages that have a parameter in common."""
        return sorted({stages for stages in self.holders.values() if len(stages) > 1})

    def strays(self, variant: Variant) -> list[str]:
        """The parameters that another batch's graph uses in a stage that doesn't hold them."""
        uses = self._uses(variant)
        return [name for stage, name in uses if name in self.holders and stage not in self.holders[name]]

    def check_updates(self, variant: Variant) -> None:
        """Refuse a graph that updates a parameter or a buffer in a stage whose copy is not the one that is kept."""
        lost = []
        for stage, name in self._uses(variant):
            keepers = self.holders.get(name) or (self.buffer_stages.get(name),)
            if name in variant.graph.written_state and keepers != (stage,):
                lost.append(name)
        if lost:
            raise ConfigurationError(
                f"This batch updates {some_of(lost)} in a stage where the example batch did not, so the update would "
                "be lost. Let every batch take the same way through those layers, or choose another backend."
            )

    def _uses(self, variant: Variant) -> Iterator[tuple[int, str]]:
        for chunk, names in enumerate(variant.state_names):
            for name in names:
                yield chunk % self._num_stages, name


def written_weights(graph: CutGraph) -> list[str]:
    return [name for name in graph.written_state if name in graph.parameters]


def check_written_weights(graph: CutGraph, world_size: int, num_stages: int) -> None:
    """Refuse a forward pass that changes weights, unless the result is that of one process.

    It is so for an embedding's `max_norm` where one rank sees every row: a row is rescaled just before it is read,
    and no backward pass needs its old value.
    """
    if world_size == 1:
        return
    for name in written_weights(graph):
        if not _is_only_looked_up(graph.written_state[name]):
            raise ConfigurationError(
                f"model: forward changes the weight '{name}' (as an embedding's max_norm does, if another layer is "
                "tied to it), while earlier microbatches of a pipeline still need its old value. "
                "Change it between steps, in a callback's on_batch, or train on one process."
            )
        if num_stages != world_size:
            raise ConfigurationError(
                f"model: max_norm rescales the rows of '{name}' that a batch uses, so replicas of the pipeline would "
                f"drift apart. Set num_stages to the number of processes, {world_size}, or remove max_norm."
            )


def _is_only_looked_up(weight: fx.Node) -> bool:
    for user in weight.users:
        if user.target is aten.detach.default:
            if not _is_only_looked_up(user):
                return False
        elif user.target not in (aten.embedding.default, aten.embedding_renorm_.default) and not is_known_size(user):
            return False
    return True
