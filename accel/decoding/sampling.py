"""What is asked of generation and what it gives; and choosing a token from logits, by noise that is a pure function.

A token is the argmax of the logits plus Gumbel noise, which is a hash of the seed, the request's key, the sample's
number and the position. Unlike a search of the cumulative probabilities, that choice survives nearly all rounding of
the logits. Noise for a whole vocabulary is slow, so the argmax is taken twice: of blocks of tokens by their
log-sum-exp, and then within the chosen block.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.common import devices
from accel.common.errors import ConfigurationError
from accel.kernels.dropout_masks import code_of, line_seeds

_BLOCK = 256
_USUAL_NUCLEUS = 1024


@dataclass(frozen=True)
class Sampling:
    """How tokens are chosen. The settings apply in this order, as in transformers."""

    temperature: float = 0.0
    """It divides the logits. At 0 the likeliest token is taken."""
    top_p: float | None = 1.0
    """Keep the fewest of the likeliest tokens whose probabilities add up to this."""
    top_k: int | None = 0
    """Keep only this many of the likeliest tokens, before `top_p`; 0 keeps all."""
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise ConfigurationError(f"temperature must be above 0, or 0 for greedy answers, not {self.temperature!r}.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise ConfigurationError(f"top_p must be above 0 and at most 1, not {self.top_p!r}.")
        if self.top_k is not None and (not isinstance(self.top_k, int) or self.top_k < 0):
            raise ConfigurationError(f"top_k must be a whole number, or 0 for all tokens, not {self.top_k!r}.")

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0


GREEDY = Sampling()


@dataclass(frozen=True)
class Request:
    """A prompt to continue."""

    tokens: Sequence[int]
    key: tuple[int, ...] = ()
    """Names the example. Requests with the same key get the same noise."""
    samples: int = 1
    stop_tokens: Sequence[int] = ()
    """They add to the model's own."""


@dataclass(frozen=True)
class Completion:
    tokens: list[int]
    """The new tokens, with the stop token if there was one."""
    log_probs: list[float]
    """Of each token, by the softmax at the temperature (1 if greedy), before `top_k` and `top_p`."""
    finished: bool
    """Whether a stop token ended it, and not `max_new_tokens` or the end of the model's positions."""
    entropy: float = 0.0
    """Of those distributions, summed over the tokens, in nats."""

    @property
    def answer(self) -> list[int]:
        """The tokens without the stop token."""
        return self.tokens[:-1] if self.finished else self.tokens


def noise_code(sampling: Sampling, request: Request, sample: int) -> int:
    """Return the 64-bit number from which all of a sample's noise follows."""
    return code_of("sample", int(sampling.seed), sample, *map(int, request.key))


def choose_tokens(logits: Tensor, sampling: Sampling, codes: Tensor, position: int) -> Tensor:
    """Choose each row's token at this position of its completion. `logits` is (rows, vocabulary), `codes` (rows,).

    Return int32 of (rows, 3), so that one message or copy carries it all: the token, and the bits of its float32
    log-probability and of the entropy. Nothing here waits for a device.
    """
    with torch.autocast(logits.device.type, enabled=False):
        logits = logits.float()
        log_probs = (logits if sampling.temperature in (0, 1) else logits / sampling.temperature).log_softmax(-1)
        probabilities = log_probs.exp()
        if sampling.is_greedy:
            tokens = logits.argmax(-1, keepdim=True)
        else:
            tokens = _draw(_truncated(probabilities, sampling), codes + code_of("position", position))
        entropy = -(probabilities * log_probs).nansum(-1, keepdim=True)  # an impossible token gives 0 * -inf
        measures = torch.cat([log_probs.gather(-1, tokens), entropy], -1)
    return torch.cat([tokens.int(), measures.view(torch.int32)], -1)


def read_choices(steps: Sequence[Tensor]) -> list[list[tuple[int, float, float]]]:
    """Copy some steps' results of `choose_tokens` to the host. Return each row's (token, log-probability, entropy)."""
    chosen = torch.stack(list(steps), 1).to(devices.HOST)  # (rows, steps, 3)
    measures = chosen.view(torch.float32)
    columns = chosen[..., 0].tolist(), measures[..., 1].tolist(), measures[..., 2].tolist()
    return [list(zip(*row, strict=True)) for row in zip(*columns, strict=True)]


def _truncated(probabilities: Tensor, sampling: Sampling) -> Tensor:
    """Set what `top_k` and `top_p` rule out to zero. Tokens that are equally likely stay or go together."""
    vocabulary = probabilities.shape[-1]
    count = min(sampling.top_k or vocabulary, vocabulary)
    top_p = sampling.top_p or 1.0
    if count == vocabulary and top_p == 1:
        return probabilities

    if count < vocabulary:
        best = probabilities.topk(count).values  # (rows, count), the likeliest first
        needed = top_p * best.sum(-1, keepdim=True)
    else:
        needed = top_p * probabilities.sum(-1, keepdim=True)
        # Sorting a vocabulary takes the CPU longer than a small model's pass. A device can't be asked without a wait.
        is_host = devices.is_host(probabilities.device)
        best = probabilities.topk(min(_USUAL_NUCLEUS, vocabulary)).values if is_host else probabilities
        if not is_host or (best.sum(-1, keepdim=True) < needed).any():
            best = probabilities.sort(descending=True).values
    least = best[:, -1:]
    if top_p < 1:
        last = (best.cumsum(-1) < needed).sum(-1, keepdim=True)
        least = best.gather(-1, last.clamp(max=best.shape[-1] - 1))
    return probabilities.masked_fill(probabilities < least, 0)


def _draw(weights: Tensor, codes: Tensor) -> Tensor:
    """Draw a column of each row of (rows, vocabulary) in proportion to its weight. Return (rows, 1)."""
    vocabulary = weights.shape[-1]
    blocks = (F.pad(weights, (0, -vocabulary % _BLOCK)) if vocabulary % _BLOCK else weights).unflatten(-1, (-1, _BLOCK))
    columns = torch.arange(_BLOCK + blocks.shape[1], device=weights.device)
    high_bits = line_seeds(codes[:, None], [columns]) >> 9  # 23 of them, with a sign
    # Dividing a weight by an exponential variate is adding Gumbel noise to its logarithm.
    noise = -((high_bits.float() + (2**22 + 0.5)) / 2**23).log()
    block = (blocks.sum(-1) / noise[:, _BLOCK:]).argmax(-1, keepdim=True)  # (rows, 1)
    within = blocks.gather(1, block[..., None].expand(-1, 1, _BLOCK))[:, 0]  # (rows, block)
    return block * _BLOCK + (within / noise[:, :_BLOCK]).argmax(-1, keepdim=True)
