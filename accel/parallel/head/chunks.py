"""The head's arithmetic, a chunk of tokens at a time.

The logits are a sum of products, `hiddens[i] @ weights[i].T`: the layer's own, and perhaps a bias and a low-rank
update. One buffer holds a chunk's logits, which become its probabilities and then its gradient, in place. While the
buffer holds the gradient, it is multiplied out to those of the factors that want one.

Where the vocabulary is split over ranks, each has its own columns of the logits. They exchange a few numbers for each
token, and add up the gradients of the hidden states.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from accel.common import devices
from accel.common.arithmetic import ceil_div
from accel.data.collation import IGNORED_LABEL

# Each chunk reads the weight anew, which only enough tokens make up for.
_FEWEST_TOKENS_ON_HOST = 256
_FEWEST_TOKENS_ON_DEVICE = 1024
_LOGITS_IN_A_CHUNK = 3 * 2**23


@dataclass(frozen=True)
class Recipe:
    """How products become logits, and which of them this rank has."""

    dtype: torch.dtype
    """Of the products."""
    scale: float
    cap: float | None
    """The logits are `cap * tanh(scale * products / cap)`."""
    words: int
    """In the whole vocabulary."""
    first_word: int = 0
    group: dist.ProcessGroup | None = None
    """The ranks that split the vocabulary, in its order."""


def chunk_size(tokens: int, words: int, device: torch.device) -> int:
    """Chunks are of one size, so that no product is a thin one."""
    fewest = _FEWEST_TOKENS_ON_HOST if devices.is_host(device) else _FEWEST_TOKENS_ON_DEVICE
    chunks = ceil_div(tokens, max(fewest, _LOGITS_IN_A_CHUNK // words))
    return max(ceil_div(tokens, max(chunks, 1)), 1)


def score(
    hiddens: Sequence[Tensor],
    weights: Sequence[Tensor],
    labels: Tensor,
    recipe: Recipe,
    with_argmax: bool,
    wanted: Sequence[bool],
    importance: Tensor | None = None,
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Each token's surprisal; its likeliest word, or nothing; and the gradients of the `wanted` factors.

    `wanted` goes through `hiddens` and then `weights`. The gradients are those of the sum of the surprisals, each
    times its `importance`.
    """
    tokens = len(labels)
    wide = torch.promote_types(recipe.dtype, torch.float32)
    hiddens = [hidden.to(recipe.dtype) for hidden in hiddens]
    weights = [weight.to(recipe.dtype) for weight in weights]
    gradients = _Gradients(hiddens, weights, wanted, wide)

    is_target = labels != IGNORED_LABEL
    importance = is_target.to(wide) if importance is None else torch.where(is_target, importance.to(wide), 0.0)
    columns, is_here = _columns(torch.where(is_target, labels, 0), len(weights[0]), recipe)
    surprisal = labels.new_empty(tokens, dtype=wide)
    likeliest = labels.new_empty(tokens if with_argmax else 0)

    size = chunk_size(tokens, recipe.words, labels.device)
    buffer = hiddens[0].new_empty(min(size, tokens), len(weights[0]))
    for start in range(0, tokens, size):
        rows = slice(start, start + size)
        products = buffer[: min(size, tokens - start)]  # (chunk, words here)
        torch.mm(hiddens[0][rows], weights[0].t(), out=products)
        for hidden, weight in zip(hiddens[1:], weights[1:], strict=True):
            products.addmm_(hidden[rows], weight.t())
        logits = products.to(wide)
        slope = _scale_and_cap(logits, recipe, with_slope=any(wanted))

        surprisal[rows], best, normalizer = _exponentiate(logits, columns[rows], is_here[rows], recipe, with_argmax)
        if best is not None:
            likeliest[rows] = best
        if not any(wanted):
            continue

        factor = (importance[rows] * recipe.scale)[:, None]  # (chunk, 1)
        logits.mul_(normalizer * factor).scatter_add_(1, columns[rows], -factor * is_here[rows])
        if slope is not None:
            logits.mul_(slope)
        gradients.add(rows, logits if logits is products else products.copy_(logits))

    return torch.where(is_target, surprisal, 0.0), likeliest, gradients.finish(recipe.group)


def _columns(labels: Tensor, words_here: int, recipe: Recipe) -> tuple[Tensor, Tensor]:
    """Where each label stands among this rank's logits, and whether it does at all. Both are (tokens, 1)."""
    columns = (labels - recipe.first_word)[:, None]
    is_word = ((labels >= 0) & (labels < recipe.words))[:, None]
    is_here = (columns >= 0) & (columns < words_here)
    # A label that is no word stays out of range, so that looking it up fails as torch's cross-entropy would.
    return torch.where(is_word & ~is_here, 0, columns), is_here


def _scale_and_cap(logits: Tensor, recipe: Recipe, with_slope: bool) -> Tensor | None:
    """In place. Returns the cap's derivative."""
    if recipe.cap is None:
        if recipe.scale != 1:
            logits.mul_(recipe.scale)
        return None
    logits.mul_(recipe.scale / recipe.cap).tanh_()
    slope = torch.addcmul(logits.new_ones(()), logits, logits, value=-1) if with_slope else None
    logits.mul_(recipe.cap)
    return slope


def _exponentiate(
    logits: Tensor, columns: Tensor, is_here: Tensor, recipe: Recipe, with_argmax: bool
) -> tuple[Tensor, Tensor | None, Tensor]:
    """In place. Returns the surprisals, the likeliest words, and the factors that make probabilities of the rows."""
    own = logits.gather(1, columns)  # (chunk, 1), like all below
    peak, best = logits.max(1, keepdim=True) if with_argmax else (logits.amax(1, keepdim=True), None)
    total = logits.sub_(peak).exp_().sum(1, keepdim=True)
    if recipe.group is None:
        return (peak - own + total.log())[:, 0], None if best is None else best[:, 0], total.reciprocal()

    # float32 holds a word's number exactly up to 16 million.
    word = torch.zeros_like(peak) if best is None else (best + recipe.first_word).to(peak.dtype)
    figures = torch.stack([peak, total, own * is_here, word])
    gathered = figures.new_empty(recipe.group.size(), *figures.shape)
    dist.all_gather(list(gathered), figures, group=recipe.group)
    peaks, totals, owns, words = gathered.unbind(1)  # each (ranks, chunk, 1)
    highest, winner = peaks.max(0)
    total = (totals * (peaks - highest).exp()).sum(0)
    likeliest = None if best is None else words.gather(0, winner[None]).flatten().long()
    return (highest - owns.sum(0) + total.log())[:, 0], likeliest, (peak - highest).exp() / total


class _Gradients:
    """Of the factors, as they add up over the chunks."""

    def __init__(
        self, hiddens: Sequence[Tensor], weights: Sequence[Tensor], wanted: Sequence[bool], dtype: torch.dtype
    ) -> None:
        self._hiddens = hiddens
        self._weights = weights
        made = [
            factor.new_empty(factor.shape, dtype=dtype) if is_wanted else None
            for factor, is_wanted in zip([*hiddens, *weights], wanted, strict=True)
        ]
        self._of_hiddens = made[: len(hiddens)]
        self._of_weights = made[len(hiddens) :]
        self._is_empty = True

    def add(self, rows: slice, of_products: Tensor) -> None:
        for gradient, weight in zip(self._of_hiddens, self._weights, strict=True):
            if gradient is not None:
                gradient[rows] = of_products @ weight
        for gradient, hidden in zip(self._of_weights, self._hiddens, strict=True):
            if gradient is None:
                continue
            if gradient.dtype == hidden.dtype:
                gradient.addmm_(of_products.t(), hidden[rows], beta=0 if self._is_empty else 1)
            elif self._is_empty:
                gradient.copy_(of_products.t() @ hidden[rows])
            else:
                gradient.add_(of_products.t() @ hidden[rows])
        self._is_empty = False

    def finish(self, group: dist.ProcessGroup | None) -> list[Tensor]:
        of_hiddens = [gradient for gradient in self._of_hiddens if gradient is not None]
        of_weights = [gradient for gradient in self._of_weights if gradient is not None]
        if self._is_empty:
            return [*of_hiddens, *(gradient.zero_() for gradient in of_weights)]
        if group is not None:
            for gradient in of_hiddens:
                dist.all_reduce(gradient, group=group)
        return [*of_hiddens, *of_weights]
