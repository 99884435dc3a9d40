"""Greedy generation from any model that gives logits."""

from collections.abc import Collection, Sequence

import torch
from torch import nn


def room_for(prompt: Sequence[int], max_new_tokens: int, longest_input: int | None) -> int:
    """How many tokens can follow. The last is never fed to the model, so it needs no position."""
    if longest_input is None:
        return max_new_tokens
    return max(0, min(max_new_tokens, longest_input - len(prompt) + 1))


def until_stop(tokens: list[int], stop_tokens: Collection[int]) -> list[int]:
    end = next((place for place, token in enumerate(tokens) if token in stop_tokens), len(tokens))
    return tokens[:end]


@torch.no_grad()
def continue_greedily(
    model: nn.Module,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    stop_tokens: Collection[int],
    longest_input: int | None,
) -> list[list[int]]:
    """Runs the whole text again for each token, padded on the right, where a causal model doesn't look."""
    device = next(model.parameters()).device
    answers: list[list[int]] = [[] for _ in prompts]
    rooms = [room_for(prompt, max_new_tokens, longest_input) for prompt in prompts]
    going = [row for row, room in enumerate(rooms) if room]

    while going:
        texts = [torch.tensor([*prompts[row], *answers[row]], device=device) for row in going]
        tokens = nn.utils.rnn.pad_sequence(texts, batch_first=True)  # (rows, length)
        # Not through its hooks: the caller of a sharded model is inside them already.
        logits = model.forward(tokens=tokens)["logits"]  # (rows, length, vocabulary)
        ends = [len(text) - 1 for text in texts]
        choices = logits[list(range(len(texts))), ends].argmax(-1).tolist()

        continued = [(row, token) for row, token in zip(going, choices, strict=True) if token not in stop_tokens]
        for row, token in continued:
            answers[row].append(token)
        going = [row for row, _ in continued if len(answers[row]) < rooms[row]]
    return answers
