"""What a model's config and layers say about packing, and a short batch can't show."""

import re
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from accel.models.huggingface import configuration

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
_RANDOM_RATE = re.compile("drop|jitter")
# These rates skip a layer for the whole microbatch, or belong to a head that a language model doesn't have.
_HARMLESS_RATE = re.compile("layerdrop|summary|classif|pooler|qa_")


def obstacle_to_joining(model: Any) -> str | None:
    if getattr(model.config, "is_encoder_decoder", False):
        return "it has an encoder and a decoder"
    text = configuration.text_part(model.config)
    if others := sorted(set(getattr(text, "layer_types", None) or ()) - _ATTENTION_LAYERS):
        return f"it has layers of the type '{others[0]}'"
    for _, part in configuration.parts(text):
        if keys := [key for key, value in vars(part).items() if "capacity" in key and value]:
            return f"its experts take only so many of a batch's tokens (`{keys[0]}`)"
    if any(isinstance(module, _BatchNorm) for module in _text_modules(model, type(text))):
        return "it normalises over the batch"
    return None


def knows_interface(model: Any) -> bool:
    """Whether any of the model's code refers to transformers' attention interface."""
    files = {sys.modules.get(type(module).__module__) for module in model.modules()}
    return any(hasattr(file, "ALL_ATTENTION_FUNCTIONS") for file in files)


def position_padding(model: Any) -> int | None:
    """RoBERTa and its kin don't count this token, and count the others from its id on."""
    for name, module in model.named_modules():
        if name.endswith("embeddings.position_embeddings") and isinstance(module, nn.Embedding):
            return module.padding_idx
    return None


def depends_on_width(model: Any) -> bool:
    """Some rotary scalings choose their frequencies by the last position in the batch."""
    rotary = getattr(configuration.text_part(model.config), "rope_parameters", None) or {}
    kinds = [rotary.get("rope_type"), *(part.get("rope_type") for part in rotary.values() if isinstance(part, dict))]
    return any(kind and ("dynamic" in kind or kind == "longrope") for kind in kinds)


class Noise:
    """Where a model draws at random for each token when it trains. The rates are read at each use."""

    def __init__(self, model: Any) -> None:
        text = configuration.text_part(model.config)
        self._rates = list(_rates_of(text))
        for module in _text_modules(model, type(text)):
            self._rates += [(module, "p")] if isinstance(module, _DropoutNd) else _rates_of(module)

    @property
    def is_on(self) -> bool:
        return any(getattr(holder, name) > 0 for holder, name in self._rates)


def _text_modules(module: nn.Module, text_config: type) -> Iterator[nn.Module]:
    """Without the parts that see or hear, which never run."""
    from transformers import PreTrainedModel

    yield module
    for child in module.children():
        if not isinstance(child, PreTrainedModel) or type(configuration.text_part(child.config)) is text_config:
            yield from _text_modules(child, text_config)


def _rates_of(holder: Any) -> Iterator[tuple[Any, str]]:
    for name, value in vars(holder).items():
        if type(value) in (int, float) and value < 1 and _RANDOM_RATE.search(name) and not _HARMLESS_RATE.search(name):
            yield holder, name
