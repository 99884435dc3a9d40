"""How much a job that samples generates at a time. `generate` and the cost model both go by these rules."""

_CACHED_TOKENS_A_TRAINED_ONE = 8
"""A token's keys and values take an eighth of its saved activations, or less if heads are grouped."""
_GATHERED_SHARE = 0.25


def wave_tokens(max_tokens: int | None) -> int | None:
    """Return the most tokens in the KV cache of a wave: the prompts whose samples are generated together.

    It follows a microbatch's limit, and not the free memory, so that a resumed run rounds as it did before.
    """
    return max_tokens and max_tokens * _CACHED_TOKENS_A_TRAINED_ONE


def gathers_whole(weight_bytes: float, total_memory: float) -> bool:
    """Return whether a sharded model is all-gathered once for all tokens, rather than block by block for each."""
    return weight_bytes <= total_memory * _GATHERED_SHARE
