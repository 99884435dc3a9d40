"""What a captured graph may do that microbatches or replicas would not do as one process does."""

import torch
from torch import fx

from accel.common.errors import ConfigurationError
from accel.parallel.pipeline.graph.capture import module_path
from accel.parallel.pipeline.graph.cuts import CutGraph
from accel.parallel.pipeline.graph.nodes import arguments_of, is_known_size

aten = torch.ops.aten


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
