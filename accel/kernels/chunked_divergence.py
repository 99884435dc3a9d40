"""The KL divergence between a student's and a teacher's next-token distributions, a chunk of tokens at a time.

Each model's logits are given as factors, as in `chunked_head.py`. The student's buffer of logits becomes their
gradient, which is propagated to its factors at once.

Where ranks split the vocabulary, each takes the softmax and the divergence within its own words. With P and Q the two
distributions' masses on a rank's words, the chain rule gives KL = sum over ranks of P * (that rank's KL + log P/Q).
So the ranks all-gather only a few numbers for each token.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from accel.common.compilation import fusible
from accel.data.collation import IGNORED_LABEL
from accel.kernels.chunked_head import Gradients, HeadOptions, chunk_size, label_columns, logits_and_slope

# The logit of a word that takes no part. It is finite, since a rank may have only such words.
_NO_WORD = -1e9
# About this many tensors of a chunk's logits live at once, where cross-entropy has one.
_BUFFERS = 8

Shaping = tuple[float, float | None]
"""A model's scale and cap of its logits."""


@dataclass(frozen=True)
class Divergence:
    temperature: float
    is_reverse: bool
    """KL(student || teacher), and otherwise KL(teacher || student)."""
    words: int
    """The distributions are over this many of the first words. The matrices' further rows are padding."""


def diverge(
    student: tuple[Sequence[Tensor], Sequence[Tensor]],
    teacher: tuple[Sequence[Tensor], Sequence[Tensor]],
    labels: Tensor,
    options: HeadOptions,
    teacher_shaping: Shaping,
    divergence: Divergence,
    wanted: Sequence[bool],
) -> tuple[Tensor, list[Tensor]]:
    """Return three sums over the targets, and the first one's gradients for the student's `wanted` factors.

    The sums are of the divergence, of the student's NLL of the label, and of whether both have the same argmax. Each
    model is given as its hidden states and its weights. `options` has the student's scale and cap.
    """
    upcast_dtype = torch.promote_types(options.dtype, torch.float32)
    hiddens, weights, teacher_hiddens, teacher_weights = (
        [factor.to(options.dtype) for factor in factors] for factors in (*student, *teacher)
    )
    gradients = Gradients(hiddens, weights, wanted, upcast_dtype)
    is_target = (labels != IGNORED_LABEL)[:, None]  # (tokens, 1)
    columns, is_here = label_columns(torch.where(is_target[:, 0], labels, 0), len(weights[0]), options)
    is_padding = None
    if divergence.words < options.words:
        is_padding = torch.arange(len(weights[0]), device=labels.device) >= divergence.words - options.first_word
    shaping = (options.scale, options.cap)
    shapings = _softened(shaping, divergence.temperature), _softened(teacher_shaping, divergence.temperature)

    sums = labels.new_zeros(3, dtype=upcast_dtype)
    size = chunk_size(len(labels), _BUFFERS * options.words, labels.device)
    for start in range(0, len(labels), size):
        rows = slice(start, start + size)
        ours = _products(hiddens, weights, rows)  # (chunk, words here)
        theirs = _products(teacher_hiddens, teacher_weights, rows)
        reduced = torch.stack([_reduce(ours, shapings[0], is_padding), _reduce(theirs, shapings[1], is_padding)])
        own_divergence = _own_divergence(ours, theirs, shapings, is_padding, reduced[:, 0], divergence.is_reverse)
        # The NLL is of the student's logits as they are.
        is_same = divergence.temperature == 1 and is_padding is None
        plain_total = (reduced[0] if is_same else _reduce(ours, shaping, None))[0]
        label_logit = logits_and_slope(ours.gather(1, columns[rows]), *shaping)[0]
        own = torch.stack([own_divergence, label_logit, plain_total, *reduced.flatten(0, 1)])  # (9, chunk, 1)
        figures, log_totals = _over_ranks(own, is_here[rows], options, divergence.is_reverse)
        sums += torch.where(is_target[rows], figures, 0.0).sum((1, 2))
        if any(wanted):
            factor = is_target[rows].to(upcast_dtype) * shapings[0][0]
            _overwrite_with_gradient(
                ours, theirs, shapings, is_padding, log_totals, divergence.is_reverse, figures[0], factor
            )
            gradients.add(rows, ours)
        del ours, theirs  # before the next chunk's are made
    return sums, gradients.finish(options.group)


def _products(hiddens: Sequence[Tensor], weights: Sequence[Tensor], rows: slice) -> Tensor:
    products = hiddens[0][rows] @ weights[0].t()
    for hidden, weight in zip(hiddens[1:], weights[1:], strict=True):
        products.addmm_(hidden[rows], weight.t())
    return products


def _softened(shaping: Shaping, temperature: float) -> Shaping:
    scale, cap = shaping
    return scale / temperature, cap and cap / temperature


def _logits(products: Tensor, shaping: Shaping, is_padding: Tensor | None) -> tuple[Tensor, Tensor | float]:
    logits, slope = logits_and_slope(products, *shaping)
    return logits if is_padding is None else logits.masked_fill_(is_padding, _NO_WORD), slope


# Each of these kernels is kept small, so that the compiler stores no logit.


@fusible
def _reduce(products: Tensor, shaping: Shaping, is_padding: Tensor | None) -> Tensor:
    """Return the log of the sum of exponentials, the highest logit and its column: (3, chunk, 1)."""
    logits, _ = _logits(products, shaping, is_padding)
    peak, best = logits.max(1, keepdim=True)
    # float32 holds a token id exactly up to 16 million.
    return torch.stack([peak + logits.sub_(peak).exp_().sum(1, keepdim=True).log(), peak, best.to(peak.dtype)])


@fusible
def _own_divergence(
    ours: Tensor,
    theirs: Tensor,
    shapings: tuple[Shaping, Shaping],
    is_padding: Tensor | None,
    log_totals: Tensor,
    is_reverse: bool,
) -> Tensor:
    """Return the divergence within this rank's words, whose `log_totals` are given: (chunk, 1)."""
    student = _logits(ours, shapings[0], is_padding)[0].sub_(log_totals[0])
    teacher = _logits(theirs, shapings[1], is_padding)[0].sub_(log_totals[1])
    first, second = (student, teacher) if is_reverse else (teacher, student)
    return second.neg_().add_(first).mul_(first.exp_()).sum(1, keepdim=True)


def _over_ranks(own: Tensor, is_here: Tensor, options: HeadOptions, is_reverse: bool) -> tuple[Tensor, Tensor]:
    """Return each token's three figures, (3, chunk, 1), and the two models' log-sums over all words, (2, chunk, 1)."""
    own[1] *= is_here
    own[5::3] += options.first_word
    gathered = own[None]
    if options.group is not None:
        gathered = own.new_empty(options.group.size(), *own.shape)
        dist.all_gather(list(gathered), own, group=options.group)
    divergences, label_logits, plain_totals = gathered[:, :3].unbind(1)  # each (ranks, chunk, 1)
    totals, peaks, bests = gathered[:, 3:].unflatten(1, (2, 3)).unbind(2)  # each (ranks, 2, chunk, 1)

    student, teacher = totals.log_softmax(0).unbind(1)  # the log of each rank's mass
    first, second = (student, teacher) if is_reverse else (teacher, student)
    divergence = (first.exp() * (divergences + (first - second))).sum(0)
    nll = plain_totals.logsumexp(0) - label_logits.sum(0)
    our_best, their_best = bests.gather(0, peaks.argmax(0, keepdim=True))[0]
    return torch.stack([divergence, nll, (our_best == their_best).to(nll.dtype)]), totals.logsumexp(0)


@fusible
def _overwrite_with_gradient(
    ours: Tensor,
    theirs: Tensor,
    shapings: tuple[Shaping, Shaping],
    is_padding: Tensor | None,
    log_totals: Tensor,
    is_reverse: bool,
    divergence: Tensor,
    factor: Tensor,
) -> None:
    """With q the student's probability and p the teacher's, it is q - p; or in reverse, q * (log q/p - divergence)."""
    student, slope = _logits(ours, shapings[0], is_padding)
    student.sub_(log_totals[0])
    teacher = _logits(theirs, shapings[1], is_padding)[0].sub_(log_totals[1])
    if is_reverse:
        gradient = teacher.neg_().add_(student).sub_(divergence).mul_(student.exp_())
    else:
        gradient = student.exp_().sub_(teacher.exp_())
    ours.copy_(gradient.mul_(factor).mul_(slope))
