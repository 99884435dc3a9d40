"""Fused linear and cross-entropy, computed a chunk of tokens at a time.

The logits are a sum of products, `hiddens[i] @ weights[i].T`: the layer's own, and perhaps a bias and a low-rank
update. One buffer holds a chunk's logits, which become its probabilities and then its gradient, in place. That gradient
is then propagated to each factor (hidden states or weight) that needs one.

Where the vocabulary is split over ranks, each has its own columns of the logits. They all-gather a few numbers for each
token, and all-reduce the gradients of the hidden states. A "word" is an entry of the vocabulary.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from accel.common import devices
from accel.common.arithmetic import ceil_div
from accel.common.compilation import fusible, is_fusing
from accel.data.collation import IGNORED_LABEL

# Each chunk reads the weight anew, which only enough tokens make up for.
_FEWEST_TOKENS_ON_HOST = 256
_FEWEST_TOKENS_ON_DEVICE = 1024
_LOGITS_ON_HOST = 3 * 2**23
_LOGITS_ON_DEVICE = 2**28


@dataclass(frozen=True)
class HeadOptions:
    """How products become logits, and which of them this rank has."""

    dtype: torch.dtype
    """The dtype of the matrix products."""
    scale: float
    cap: float | None
    """The logits are `cap * tanh(scale * products / cap)`."""
    words: int
    """The size of the whole vocabulary."""
    first_word: int = 0
    group: dist.ProcessGroup | None = None
    """The ranks that split the vocabulary, in its order."""


def chunk_size(tokens: int, words: int, device: torch.device) -> int:
    """Return the tokens in a chunk. Chunks are about equal, so that no matrix product is a thin one."""
    if devices.has_host_kernels(device):
        most = max(_FEWEST_TOKENS_ON_HOST, _LOGITS_ON_HOST // words)
    else:
        most = max(_FEWEST_TOKENS_ON_DEVICE, _LOGITS_ON_DEVICE // words)
    chunks = ceil_div(tokens, most)
    return max(ceil_div(tokens, max(chunks, 1)), 1)


def score(
    hiddens: Sequence[Tensor],
    weights: Sequence[Tensor],
    labels: Tensor,
    options: HeadOptions,
    with_argmax: bool,
    wanted: Sequence[bool],
    importance: Tensor | None = None,
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Return each token's NLL, its argmax (empty without `with_argmax`), and the gradients of the `wanted` factors.

    `wanted` has a flag for each of `hiddens` and then `weights`. The gradients are those of the sum of the NLLs, each
    weighted by its `importance`.
    """
    tokens = len(labels)
    upcast_dtype = torch.promote_types(options.dtype, torch.float32)
    hiddens = [hidden.to(options.dtype) for hidden in hiddens]
    weights = [weight.to(options.dtype) for weight in weights]
    gradients = Gradients(hiddens, weights, wanted, upcast_dtype)

    is_target = labels != IGNORED_LABEL
    importance = (
        is_target.to(upcast_dtype) if importance is None else torch.where(is_target, importance.to(upcast_dtype), 0.0)
    )
    columns, is_here = label_columns(torch.where(is_target, labels, 0), len(weights[0]), options)
    nll = labels.new_empty(tokens, dtype=upcast_dtype)
    likeliest = labels.new_empty(tokens if with_argmax else 0)

    size = chunk_size(tokens, options.words, labels.device)
    buffer = hiddens[0].new_empty(min(size, tokens), len(weights[0]))
    for start in range(0, tokens, size):
        rows = slice(start, start + size)
        products = buffer[: min(size, tokens - start)]  # (chunk, words here)
        torch.mm(hiddens[0][rows], weights[0].t(), out=products)
        for hidden, weight in zip(hiddens[1:], weights[1:], strict=True):
            products.addmm_(hidden[rows], weight.t())
        logits = (_CompiledLogits if is_fusing() else _EagerLogits)(products, options, columns[rows], is_here[rows])
        nll[rows], best, normalizer = _over_ranks(logits.reduce(with_argmax, any(wanted)), is_here[rows], options)
        if best is not None:
            likeliest[rows] = best
        if any(wanted):
            logits.write_gradient(normalizer, (importance[rows] * options.scale)[:, None])
            gradients.add(rows, products)
        del logits  # before the next chunk's are made

    return torch.where(is_target, nll, 0.0), likeliest, gradients.finish(options.group)


def label_columns(labels: Tensor, words_here: int, options: HeadOptions) -> tuple[Tensor, Tensor]:
    """Return each label's column in this rank's logits, and whether this rank has it at all. Both are (tokens, 1)."""
    columns = (labels - options.first_word)[:, None]
    is_word = ((labels >= 0) & (labels < options.words))[:, None]
    is_here = (columns >= 0) & (columns < words_here)
    # A label outside the vocabulary stays out of range, so that looking it up fails as torch's cross-entropy would.
    return torch.where(is_word & ~is_here, 0, columns), is_here


class _Reduced(NamedTuple):
    """Softmax statistics over this rank's part of the vocabulary. Each is (chunk, 1)."""

    own: Tensor
    """The label's logit."""
    peak: Tensor
    total: Tensor
    """The sum of `exp(logit - peak)`."""
    best: Tensor | None


@dataclass
class _EagerLogits:
    """A chunk's logits, changed in place: the products themselves, or a float32 copy if they are half precision."""

    products: Tensor
    options: HeadOptions
    columns: Tensor
    is_here: Tensor

    def reduce(self, with_argmax: bool, with_gradient: bool) -> _Reduced:
        logits = self._logits = self.products.to(torch.promote_types(self.products.dtype, torch.float32))
        self._slope = None
        scale = self.options.scale
        if (cap := self.options.cap) is not None:
            logits.mul_(scale / cap).tanh_()
            self._slope = torch.addcmul(logits.new_ones(()), logits, logits, value=-1) if with_gradient else None
            logits.mul_(cap)
        elif scale != 1:
            logits.mul_(scale)
        own = logits.gather(1, self.columns)
        peak, best = logits.max(1, keepdim=True) if with_argmax else (logits.amax(1, keepdim=True), None)
        return _Reduced(own, peak, logits.sub_(peak).exp_().sum(1, keepdim=True), best)

    def write_gradient(self, normalizer: Tensor, factor: Tensor) -> None:
        """Overwrite the products with their gradient: (probability - is the label) * factor * the cap's derivative."""
        gradient = self._logits.mul_(normalizer * factor).scatter_add_(1, self.columns, -factor * self.is_here)
        if self._slope is not None:
            gradient.mul_(self._slope)
        if gradient is not self.products:
            self.products.copy_(gradient)


@dataclass
class _CompiledLogits:
    """`_EagerLogits` in two fused kernels, each of which upcasts the products as it reads them, and stores no logit."""

    products: Tensor
    options: HeadOptions
    columns: Tensor
    is_here: Tensor

    def reduce(self, with_argmax: bool, with_gradient: bool) -> _Reduced:
        shaping = (self.options.scale, self.options.cap)
        self._peak, total, best = _reduce_logits(self.products, *shaping, with_argmax)
        own, _ = logits_and_slope(self.products.gather(1, self.columns), *shaping)
        return _Reduced(own, self._peak, total, best)

    def write_gradient(self, normalizer: Tensor, factor: Tensor) -> None:
        labels = torch.where(self.is_here, self.columns, -1)
        _overwrite_with_gradient(
            self.products, labels, self._peak, normalizer, factor, self.options.scale, self.options.cap
        )


def logits_and_slope(products: Tensor, scale: float, cap: float | None) -> tuple[Tensor, Tensor | float]:
    """Return the logits, in a new tensor of at least float32, and the derivative of their cap."""
    scaled = products.to(torch.promote_types(products.dtype, torch.float32)) * scale
    if cap is None:
        return scaled, 1.0
    squashed = torch.tanh(scaled / cap)
    return cap * squashed, 1 - squashed * squashed


@fusible
def _reduce_logits(
    products: Tensor, scale: float, cap: float | None, with_argmax: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    torch._dynamo.mark_static(products, 1)  # for a known vocabulary, Inductor finds the peak and the sum in one pass
    logits, _ = logits_and_slope(products, scale, cap)
    peak = logits.amax(1, keepdim=True)
    return peak, (logits - peak).exp().sum(1, keepdim=True), logits.argmax(1, keepdim=True) if with_argmax else None


@fusible
def _overwrite_with_gradient(
    products: Tensor, labels: Tensor, peak: Tensor, normalizer: Tensor, factor: Tensor, scale: float, cap: float | None
) -> None:
    torch._dynamo.mark_static(products, 1)
    logits, slope = logits_and_slope(products, scale, cap)
    is_label = torch.arange(products.shape[1], device=products.device) == labels
    products.copy_(((logits - peak).exp() * normalizer - is_label.to(logits.dtype)) * factor * slope)


def _over_ranks(reduced: _Reduced, is_here: Tensor, options: HeadOptions) -> tuple[Tensor, Tensor | None, Tensor]:
    """Combine the ranks' statistics into NLLs, argmaxes, and factors from `exp(logit - peak)` to probabilities."""
    own, peak, total, best = reduced
    if options.group is None:
        return (peak - own + total.log())[:, 0], None if best is None else best[:, 0], total.reciprocal()

    # float32 holds a token id exactly up to 16 million.
    word = torch.zeros_like(peak) if best is None else (best + options.first_word).to(peak.dtype)
    figures = torch.stack([peak, total, own * is_here, word])
    gathered = figures.new_empty(options.group.size(), *figures.shape)
    dist.all_gather(list(gathered), figures, group=options.group)
    peaks, totals, owns, words = gathered.unbind(1)  # each (ranks, chunk, 1)
    highest, winner = peaks.max(0)
    total = (totals * (peaks - highest).exp()).sum(0)
    likeliest = None if best is None else words.gather(0, winner[None]).flatten().long()
    return (highest - owns.sum(0) + total.log())[:, 0], likeliest, (peak - highest).exp() / total


class Gradients:
    """The gradients of the hidden states and the weights, accumulated over the chunks."""

    def __init__(
        self, hiddens: Sequence[Tensor], weights: Sequence[Tensor], wanted: Sequence[bool], dtype: torch.dtype
    ) -> None:
        self._hiddens = hiddens
        self._weights = weights
        made = [
            factor.new_empty(factor.shape, dtype=dtype) if is_wanted else None
            for factor, is_wanted in zip([*hiddens, *weights], wanted, strict=True)
        ]
        self._grad_hiddens = made[: len(hiddens)]
        self._grad_weights = made[len(hiddens) :]
        self._is_empty = True

    def add(self, rows: slice, grad_products: Tensor) -> None:
        for gradient, weight in zip(self._grad_hiddens, self._weights, strict=True):
            if gradient is not None:
                gradient[rows] = grad_products @ weight
        for gradient, hidden in zip(self._grad_weights, self._hiddens, strict=True):
            if gradient is None:
                continue
            if gradient.dtype == hidden.dtype:
                gradient.addmm_(grad_products.t(), hidden[rows], beta=0 if self._is_empty else 1)
            elif self._is_empty:
                gradient.copy_(grad_products.t() @ hidden[rows])
            else:
                gradient.add_(grad_products.t() @ hidden[rows])
        self._is_empty = False

    def finish(self, group: dist.ProcessGroup | None) -> list[Tensor]:
        grad_hiddens = [gradient for gradient in self._grad_hiddens if gradient is not None]
        grad_weights = [gradient for gradient in self._grad_weights if gradient is not None]
        if self._is_empty:
            return [*grad_hiddens, *(gradient.zero_() for gradient in grad_weights)]
        if group is not None:
            for gradient in grad_hiddens:
                dist.all_reduce(gradient, group=group)
        return [*grad_hiddens, *grad_weights]
