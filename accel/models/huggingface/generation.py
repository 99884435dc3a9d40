"""Greedy generation with transformers' KV cache."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import torch

from accel.common.errors import ConfigurationError
from accel.model import generation_budget
from accel.models.huggingface import configuration
from accel.models.huggingface.loading import quietly


def stop_tokens_of(model: Any, reader: Any) -> list[int]:
    """Return the stop tokens: a chat's end of turn first, and then the model's own EOS tokens."""
    settings = model.generation_config if model.can_generate() else model.config
    own = getattr(settings, "eos_token_id", None)
    ends = [*getattr(reader, "stop_tokens", ()), *(own if isinstance(own, list) else [own])]
    return list(dict.fromkeys(token for token in ends if token is not None))


def decoder_start(model: Any) -> int:
    for settings in (model.generation_config, model.config):
        for key in ("decoder_start_token_id", "bos_token_id"):
            if isinstance(token := getattr(settings, key, None), int):
                return token
    raise ConfigurationError("model: names no token to start an answer with. Set `config: {decoder_start_token_id}`.")


def generate(
    model: Any,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    stop_tokens: Sequence[int],
    alone_above: int | None,
) -> list[list[int]]:
    """Generate greedily. A prompt that may grow to more than `alone_above` tokens gets a batch of its own."""
    is_seq2seq = model.config.is_encoder_decoder
    longest = configuration.longest_target(model.config) if is_seq2seq else configuration.longest_input(model)
    # Padding on the left would shift a decoder's positions, unless they are relative.
    can_pad = is_seq2seq or bool(getattr(configuration.text_part(model.config), "rope_parameters", None))

    groups: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for row, prompt in enumerate(prompts):
        budget = generation_budget([decoder_start(model)] if is_seq2seq else prompt, max_new_tokens, longest)
        is_alone = alone_above is not None and len(prompt) + budget > alone_above
        if budget:
            groups[budget, 0 if can_pad else len(prompt), row if is_alone else -1].append(row)

    answers: list[list[int]] = [[] for _ in prompts]
    for (budget, *_), rows in groups.items():
        generated = _generate_together(model, [prompts[row] for row in rows], budget, stop_tokens)
        for row, tokens in zip(rows, generated, strict=True):
            answers[row] = list(takewhile(lambda token: token not in stop_tokens, tokens))
    return answers


def _generate_together(
    model: Any, prompts: list[Sequence[int]], budget: int, stop_tokens: Sequence[int]
) -> list[list[int]]:
    from transformers import GenerationConfig

    is_seq2seq = model.config.is_encoder_decoder
    pad_id = configuration.token_id(model.config, "pad_token_id") or 0
    rows = [torch.tensor(prompt, device=model.device) for prompt in prompts]
    side = "right" if is_seq2seq else "left"
    tokens = torch.nn.utils.rnn.pad_sequence(rows, True, pad_id, side)  # (rows, length)
    mask = torch.nn.utils.rnn.pad_sequence([torch.ones_like(row) for row in rows], True, 0, side)

    greedy = GenerationConfig(
        do_sample=False,
        use_cache=True,
        max_new_tokens=budget,
        eos_token_id=list(stop_tokens) or None,
        pad_token_id=pad_id,
        decoder_start_token_id=decoder_start(model) if is_seq2seq else None,
        # A translator may be told its language so.
        forced_bos_token_id=model.generation_config.forced_bos_token_id if is_seq2seq else None,
    )
    # transformers fills what is unset from the model's own settings, such as beams and penalties.
    own = model.generation_config
    model.generation_config = greedy
    try:
        with quietly(), configuration.without_router_logits(model.config):
            texts = model.generate(input_ids=tokens, attention_mask=mask, generation_config=greedy, synced_gpus=False)
    finally:
        model.generation_config = own
    given = 1 if is_seq2seq else tokens.shape[1]
    return list(texts[:, given:].tolist())
