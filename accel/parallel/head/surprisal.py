"""From hidden states and a head's weights to the surprisal of each target."""

from typing import NamedTuple, TypeGuard

from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from accel.common.arithmetic import ceil_div
from accel.parallel.head.operators import head


class Scores(NamedTuple):
    surprisal: Tensor
    """(targets,), or their sum. At least float32, and 0 where the label is -100."""
    likeliest: Tensor
    """(targets,), the word with the highest logit; empty unless it was asked for."""


def score_targets(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    *,
    scale: float = 1.0,
    cap: float | None = None,
    summed: bool = False,
    with_argmax: bool = False,
    update: tuple[Tensor, Tensor] | None = None,
) -> Scores:
    """The cross-entropy of `cap * tanh(scale * F.linear(hidden, weight, bias) / cap)`, in chunks of tokens.

    `hidden` is (targets, width), `weight` (words, width) and `labels` (targets,). `summed` saves a quarter of the
    arithmetic, and holds the weight's gradient from now until the backward pass. `update` is a second pair of hidden
    states and weight, whose product adds to the first. A weight that is a DTensor, split by words, makes this
    collective: the ranks give the same hidden states and labels, and get the same scores.
    """
    terms = [(hidden, weight)]
    if update is not None:
        terms.append(update)
    if bias is not None:
        terms.append((hidden.new_ones(hidden.shape[0], 1), bias[:, None]))

    words = weight.shape[0]
    first_word = 0
    group = None
    if is_split_by_words(weight):
        ranks = weight.device_mesh
        first_word = ranks.get_local_rank() * ceil_div(words, ranks.size())
        group = ranks.get_group().group_name

    hiddens = [states for states, _ in terms]
    weights = [matrix.to_local() if isinstance(matrix, DTensor) else matrix for _, matrix in terms]
    return Scores(*head(hiddens, weights, labels, scale, cap, words, first_word, group, summed, with_argmax))


def is_split_by_words(weight: Tensor) -> TypeGuard[DTensor]:
    return isinstance(weight, DTensor) and weight.placements == (Shard(0),)
