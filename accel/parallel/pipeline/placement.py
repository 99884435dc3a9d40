"""Which stages hold each parameter and buffer, and which updates by the forward pass that leaves exact."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import fx

from accel.common.errors import ConfigurationError
from accel.parallel.pipeline.graph.capture import module_path
from accel.parallel.pipeline.graph.cuts import CutGraph
from accel.parallel.pipeline.graph.nodes import arguments_of, is_known_size
from accel.parallel.pipeline.program import Variant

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
        """Every rank keeps every buffer, but only this stage's copy is up to date. For one not listed, the first's."""

    @property
    def ties(self) -> list[tuple[int, ...]]:
        """Each set of stages that have a parameter in common."""
        return sorted({stages for stages in self.holders.values() if len(stages) > 1})

    def strays(self, variant: Variant) -> list[str]:
        """The parameters that another batch's graph uses in a stage that doesn't hold them."""
        uses = self._uses(variant)
        return [name for stage, name in uses if name in self.holders and stage not in self.holders[name]]

    def stray_updates(self, variants: Sequence[Variant]) -> dict[str, int]:
        """The buffers that a step's graphs update in another stage than the one that keeps them, with that stage."""
        written = {name for variant in variants for name in variant.graph.written_state}
        if not written:
            return {}
        users: dict[str, set[int]] = defaultdict(set)
        for variant in variants:
            for stage, name in self._uses(variant):
                if name in written:
                    users[name].add(stage)

        strays = {}
        for name, stages in users.items():
            if len(stages.union(self.holders.get(name, ()))) > 1:
                raise ConfigurationError(
                    f"This step's batches update '{name}' in one stage and need it in another. "
                    "Set split_points so that all its uses are in one stage, or choose another backend."
                )
            [stage] = stages
            if name not in self.holders and stage != self.buffer_stages.get(name, 0):
                strays[name] = stage
        return strays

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


def check_frequency_scaling(graph: CutGraph) -> None:
    for node in graph.nodes:
        if node in graph.differentiated and arguments_of(node).get("scale_grad_by_freq"):
            raise ConfigurationError(
                f"model: scale_grad_by_freq would count the tokens of '{module_path(node)}' in each of the pipeline's "
                "microbatches alone. Turn it off, or train on one process."
            )


def _is_only_looked_up(weight: fx.Node) -> bool:
    for user in weight.users:
        if user.target is aten.detach.default:
            if not _is_only_looked_up(user):
                return False
        elif user.target not in (aten.embedding.default, aten.embedding_renorm_.default) and not is_known_size(user):
            return False
    return True
