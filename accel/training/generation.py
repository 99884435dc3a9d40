"""From prompts to a model's greedy answers as text, for a trained model and for one in the middle of training."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from accel.checkpoint.tensors import even_share
from accel.common.errors import ConfigurationError
from accel.common.randomness import seeded
from accel.common.ranks import Ranks
from accel.data.reader import DatasetReader, Prompt
from accel.parallel.wrapped_model import DdpWrappedModel

logger = logging.getLogger(__name__)

DEFAULT_NEW_TOKENS = 1_000_000_000
"""No limit of the caller's: an answer is generated whole. See `new_token_limit`."""

_MIN_DEFAULT_LIMIT = 1024
_PROMPTS_AT_ONCE = 16


@dataclass(frozen=True)
class Generated:
    text: str
    reasoning: str
    is_cut: bool
    """Whether it was cut off by the limit on new tokens or by the model's maximum length."""


def check_new_tokens(max_new_tokens: int) -> None:
    if not isinstance(max_new_tokens, int) or max_new_tokens < 1:
        raise ConfigurationError(f"max_new_tokens must be a whole number above 0, not {max_new_tokens!r}.")


def new_token_limit(max_new_tokens: int, reader: Any, longest_reference: int = 0) -> int:
    """Return the caller's limit; without one, a limit that fits the longest answer that the reader would train on."""
    if max_new_tokens != DEFAULT_NEW_TOKENS:
        return max_new_tokens
    return max(_MIN_DEFAULT_LIMIT, getattr(reader, "longest_answer", 0), longest_reference + 1)


def fit_prompt(prompt: Prompt, model: Any, max_new_tokens: int) -> Prompt:
    """Truncate a prompt from the left if it leaves the model no position to answer in."""
    limit = model.longest_input
    has_own_positions = getattr(model, "task", None) == "seq2seq"  # and the reader has cut its source
    if not limit or has_own_positions or len(prompt.tokens) < limit:
        return prompt
    kept = limit - min(max_new_tokens, limit // 2)
    return replace(prompt, tokens=prompt.tokens[-kept:])


def answer_prompts(model: Any, reader: Any, prompts: Sequence[Prompt], max_new_tokens: int) -> list[Generated]:
    """Generate for one batch of prompts that fit. The caller has set evaluation mode and the precision."""
    rows = [[int(token) for token in prompt.tokens] for prompt in prompts]
    stop_tokens = sorted({int(token) for prompt in prompts for token in prompt.stop_tokens})

    # With a limit near the model's maximum length, rows have different token budgets and are generated one by one. So
    # a short limit is tried first, and the few rows that reach it start again.
    answers: dict[int, list[int]] = {}
    going = list(range(len(rows)))
    limit = 0
    while going and limit < max_new_tokens:
        limit = min(max(8 * limit, _MIN_DEFAULT_LIMIT), max_new_tokens)
        answers |= zip(going, model.generate([rows[row] for row in going], limit, stop_tokens), strict=True)
        going = [row for row in going if len(answers[row]) >= limit]

    generated = []
    for row, ids in answers.items():
        if hasattr(reader, "answer_parts"):
            reasoning, text = reader.answer_parts(ids, rows[row])
        else:
            reasoning = ""
            text = (getattr(reader, "answer_text", None) or reader.tokenizer.decode)(ids)
        generated.append(Generated(text, reasoning, is_cut=row in going or _fills_model(model, rows[row], ids)))
    return generated


def _fills_model(model: Any, prompt: Sequence[int], answer: Sequence[int]) -> bool:
    limit = model.longest_input
    return bool(limit) and getattr(model, "task", None) != "seq2seq" and len(prompt) + len(answer) > limit


def generate_during_training(
    wrapped: DdpWrappedModel, reader: DatasetReader, prompts: Sequence[Any], max_new_tokens: int, keep_sharded: bool
) -> list[str]:
    """Collective. Return the answers to rank 0's prompts on every rank, without affecting training."""
    ranks = Ranks()
    prompts, max_new_tokens, keep_sharded = ranks.broadcast([prompts, max_new_tokens, keep_sharded])
    if not isinstance(prompts, list):
        raise ConfigurationError("generate takes a list of prompts. Put a single one in a list.")
    check_new_tokens(max_new_tokens)
    max_new_tokens = new_token_limit(max_new_tokens, reader)

    tokenized = [reader.prompt(prompt) for prompt in prompts]
    batches = [tokenized[start : start + _PROMPTS_AT_ONCE] for start in range(0, len(tokenized), _PROMPTS_AT_ONCE)]
    with _leaving_training_unchanged(wrapped):
        if keep_sharded:  # all ranks must make the very same passes
            answers = ranks.broadcast(wrapped.call_module(partial(_answer_batches, reader, batches, max_new_tokens)))
        else:
            share = even_share(len(batches), ranks.rank, ranks.size)
            with wrapped.whole_model() as model:
                own = _answer_batches(reader, batches[share.start : share.stop], max_new_tokens, model)
            answers = [answer for theirs in ranks.gather(own) for answer in theirs]
    return answers


def _answer_batches(reader: DatasetReader, batches: list[list[Prompt]], max_new_tokens: int, model: Any) -> list[str]:
    answers = []
    for prompts in batches:
        fitted = [fit_prompt(prompt, model, max_new_tokens) for prompt in prompts]
        if any(cut is not whole for cut, whole in zip(fitted, prompts, strict=True)):
            logger.warning("A prompt fills the model's %d positions, so only its end is used.", model.longest_input)
        answers += [answer.text for answer in answer_prompts(model, reader, fitted, max_new_tokens)]
    return answers


@contextmanager
def _leaving_training_unchanged(wrapped: DdpWrappedModel) -> Iterator[None]:
    modes = {module: module.training for module in (*wrapped.model.modules(), *wrapped.module.modules())}
    wrapped.model.eval()
    wrapped.sync_buffers()
    try:
        with (
            # Each new length would compile the blocks again, until torch gave up on them for training too.
            torch.compiler.set_stance("force_eager"),
            wrapped.leaving_no_trace(),
            seeded(0),  # if the model draws random numbers in evaluation too, all ranks must draw the same
            torch.no_grad(),
            wrapped.autocast(),
        ):
            yield
    finally:
        for module, is_training in modes.items():
            module.training = is_training
