"""Which of a model's matrices are hidden: those that map features to features, unlike embeddings and heads."""

from torch import nn

from accel.checkpoint.tensors import plain_name
from accel.parallel.blocks import find_blocks


def hidden_matrices(model: nn.Module) -> set[str]:
    """The names of the matrices in the repeated blocks; in a model without any, of all but its last layer's.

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
    """A matrix of another name is likely a table, as of positions."""
    own = module.named_parameters(recurse=False)
    return {parameter for name, parameter in own if parameter.dim() == 2 and "weight" in name}
