"""How much a job that samples generates at a time, and the memory of that. `generate` goes by the same rules."""

import math
from dataclasses import dataclass

from accel.common.arithmetic import ceil_div

PREFILL_SHARE = 8
"""A wave caches this many times the tokens of a pass, in training or over its prompts.

A token's keys and values take an eighth of its saved activations, or less if heads are grouped.
"""
MOST_PREFILLED = 8192
_GATHERED_SHARE = 0.25
_CACHE_ROUNDING = 1.05
"""While the cache grows or drops rows, one layer of it is there twice."""
_SCORE_BYTES = 16
"""For each head and key of a row: two parts, their join and its softmax, in float32."""


def wave_tokens(batch_size: int | None, max_tokens: int | None, longest: int) -> int:
    """Return the most tokens in the KV cache of a wave: the samples that are generated together.

    It follows a microbatch's limits, and not the free memory, so that a resumed run rounds as it did before.
    """
    return PREFILL_SHARE * min(filter(None, [max_tokens, batch_size and batch_size * longest]), default=longest)


def gathers_whole(weight_bytes: float, rank_memory: float) -> bool:
    """Return whether a sharded model is all-gathered once for all tokens, rather than block by block for each."""
    return weight_bytes <= rank_memory * _GATHERED_SHARE


@dataclass(frozen=True)
class Wave:
    """The largest of a rank's waves. Sizes are in bytes."""

    count: float
    """How many the rank has in a step."""
    rows: int
    prefilled: int
    """The tokens of a pass over prompts."""
    cache: float
    sampler: float
    """One token's logits with their copies, and one layer's attention scores."""


@dataclass(frozen=True, kw_only=True)
class Generation:
    """What a step generates before it trains. Every sample is taken to be as long as it can get."""

    prompts: int
    samples: int
    """For each prompt."""
    prompt_tokens: int
    """Of the longest prompt."""
    new_tokens: int
    most_rows: int
    """Of a wave."""
    shares_prompts: bool
    """Whether a prompt is run and cached once for all its samples."""
    token_bytes: int
    """Of one token's keys and values, in all layers."""
    heads: int
    sampler_bytes: int
    """For each row."""
    cast_share: float
    """The size of autocast's copy of a trainable weight, which stays from token to token, over the weight's own."""
    scoring_bytes: int
    """Of the reward models, which every rank holds whole throughout."""
    unused_bytes: int
    """Of a teacher or a reference, which are not gathered to generate."""
    device_memory: float
    """The usable bytes of a device, or of a host."""

    def wave(self, ranks: int, most_tokens: int) -> Wave:
        """Return the wave of a rank if `ranks` divide the prompts, under a limit from `wave_tokens`."""
        all_rows = ceil_div(self.prompts, ranks) * self.samples
        sharing = self.samples if self.shares_prompts else 1
        keys = self.prompt_tokens + self.new_tokens
        # Shorter prompts than the longest leave room for more rows.
        rows = max(min(all_rows, self.most_rows, most_tokens // self.new_tokens), 1)
        prompt_tokens = ceil_div(rows, sharing) * self.prompt_tokens
        cached = prompt_tokens + rows * self.new_tokens
        fullness = max(cached / max(most_tokens, keys), 1)
        if self.shares_prompts:
            prompt_tokens = min(prompt_tokens, most_tokens // PREFILL_SHARE, MOST_PREFILLED)
        return Wave(
            count=math.ceil(all_rows / rows * fullness),
            rows=rows,
            prefilled=max(min(prompt_tokens, most_tokens), self.prompt_tokens),
            cache=cached / fullness * self.token_bytes * _CACHE_ROUNDING,
            sampler=rows * (self.sampler_bytes + keys * self.heads * _SCORE_BYTES),
        )
