"""Greedy generation with transformers' cache of keys and values."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from accel.common.errors import ConfigurationError
from accel.models.generation import room_for, until_stop
from accel.models.huggingface import configuration
from accel.models.huggingface.loading import quietly


def stop_tokens_of(model: Any, reader: Any) -> list[int]:
    """A chat's end of turn first, and then the model's own ends."""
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
    model: Any, prompts: Sequence[Sequence[int]], max_new_tokens: int, stop_tokens: Sequence[int]
) -> list[list[int]]:
    is_seq2seq = model.config.is_encoder_decoder
    longest = configuration.longest_target(model.config) if is_seq2seq else configuration.longest_input(model)
    # Padding on the left would shift a decoder's positions, unless they are relative.
    can_pad = is_seq2seq or bool(getattr(configuration.text_part(model.config), "rope_parameters", None))

    groups: dict[tuple[int, int], list[int]] = defaultdict(list)
    for row, prompt in enumerate(prompts):
        room = room_for([decoder_start(model)] if is_seq2seq else prompt, max_new_tokens, longest)
        if room:
            groups[room, 0 if can_pad else len(prompt)].append(row)

    answers: list[list[int]] = [[] for _ in prompts]
    for (room, _), rows in groups.items():
        generated = _generate_together(model, [prompts[row] for row in rows], room, stop_tokens)
        for row, tokens in zip(rows, generated, strict=True):
            answers[row] = until_stop(tokens, stop_tokens)
    return answers


def _generate_together(
    model: Any, prompts: list[Sequence[int]], room: int, stop_tokens: Sequence[int]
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
        max_new_tokens=room,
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
        with quietly():
            texts = model.generate(input_ids=tokens, attention_mask=mask, generation_config=greedy, synced_gpus=False)
    finally:
        model.generation_config = own
    given = 1 if is_seq2seq else tokens.shape[1]
    return list(texts[:, given:].tolist())
