"""How many times as fast as a peer a step could be, if its time went by the weights that each token passes."""

import itertools

import torch
import transformers

from accel.data.collation import IGNORED_LABEL


def limit(model_name, step, peer_tokens, ranks=2):
    """`peer_tokens` are those of the peer's slower rank. Both sides run the head at the targets alone."""
    texts = sorted(_columns(step, "tokens"))
    targets = sum(label != IGNORED_LABEL for labels in _columns(step, "labels") for label in labels)

    # In sorted order, a text adds what it doesn't share with the one before. Each rank needs what all texts share.
    repeated = sum(_shared_length(neighbours) for neighbours in itertools.pairwise(texts))
    distinct = sum(map(len, texts)) - repeated
    fewest_tokens = (distinct + (ranks - 1) * _shared_length(texts)) / ranks

    body, head = _weights(model_name)
    head_work = head * targets / ranks
    return (body * peer_tokens + head_work) / (body * fewest_tokens + head_work)


def _shared_length(texts):
    places = zip(*texts, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda tokens: len(set(tokens)) == 1, places))


def _columns(step, kind):
    return [[int(value) for value in row[field]] for row in step for field in row if field.endswith(kind)]


def _weights(model_name):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(model_name))
    body = sum(parameter.numel() for parameter in model.model.layers.parameters())
    return body, model.lm_head.weight.numel()
