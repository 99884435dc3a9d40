"""Facts about a model that matter for packing and that a short batch can't show, and hooks for its RoPE layers."""

import re
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.utils._pytree import tree_map

from accel.models.huggingface import configuration
from accel.parallel.spans.split import TokenSplit

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
_RANDOM_RATE = re.compile("drop|jitter")
# These rates skip a layer for the whole microbatch, or belong to a head that a language model doesn't have.
_HARMLESS_RATE = re.compile("layerdrop|summary|classif|pooler|qa_")


def why_not_joined(model: Any) -> str | None:
    if getattr(model.config, "is_encoder_decoder", False):
        return "it has an encoder and a decoder"
    text = configuration.text_part(model.config)
    if others := sorted(set(getattr(text, "layer_types", None) or ()) - _ATTENTION_LAYERS):
        return f"it has layers of the type '{others[0]}'"
    if reason := limited_experts(model):
        return reason
    if any(isinstance(module, _BatchNorm) for module in _text_modules(model, type(text))):
        return "it normalises over the batch"
    return None


def limited_experts(model: Any) -> str | None:
    for _, part in configuration.parts(configuration.text_part(model.config)):
        if keys := [key for key, value in vars(part).items() if "capacity" in key and value]:
            return f"its experts take only so many of a batch's tokens (`{keys[0]}`)"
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


def width_of_first_frequencies(model: Any) -> int | None:
    """Return the batch width above which RoPE scaling switches the whole batch to other frequencies, if any."""
    config = configuration.text_part(model.config)
    rotary = getattr(config, "rope_parameters", None) or {}
    widths = []
    for part in [rotary, *(part for part in rotary.values() if isinstance(part, dict))]:
        if part.get("rope_type") == "longrope":
            widths.append(part.get("original_max_position_embeddings") or config.max_position_embeddings)
        elif "dynamic" in (part.get("rope_type") or ""):
            widths.append(config.max_position_embeddings)
    return min(widths, default=None)


class DropoutRates:
    """Tracks a model's sources of per-token randomness in training, such as dropout. Rates are read at each use."""

    def __init__(self, model: Any) -> None:
        text = configuration.text_part(model.config)
        self._rates = list(_rates_of(text))
        for module in _text_modules(model, type(text)):
            self._rates += [(module, "p")] if isinstance(module, _DropoutNd) else _rates_of(module)

    @property
    def is_on(self) -> bool:
        return any(getattr(holder, name) > 0 for holder, name in self._rates)


def _text_modules(module: nn.Module, text_config: type) -> Iterator[nn.Module]:
    """Yield the modules, without vision and audio towers, which never run."""
    from transformers import PreTrainedModel

    yield module
    for child in module.children():
        if not isinstance(child, PreTrainedModel) or type(configuration.text_part(child.config)) is text_config:
            yield from _text_modules(child, text_config)


def _rates_of(holder: Any) -> Iterator[tuple[Any, str]]:
    for name, value in vars(holder).items():
        if type(value) in (int, float) and value < 1 and _RANDOM_RATE.search(name) and not _HARMLESS_RATE.search(name):
            yield holder, name


# RoPE scalings whose frequencies depend on the largest position in the batch.


def forget_earlier_passes(model: nn.Module) -> None:
    """Reset dynamic RoPE before each pass. It would keep the longest row's frequencies until a short one comes."""
    for layer in model.modules():
        if "dynamic" in str(getattr(layer, "rope_type", "")) and hasattr(layer, "original_max_seq_len"):
            layer.register_forward_pre_hook(_reset_frequencies)


def _reset_frequencies(layer: Any, args: Any) -> None:
    for name in [name for name in vars(layer) if name.endswith("max_seq_len_cached")]:
        kind = name.removesuffix("max_seq_len_cached")
        if getattr(layer, name) > layer.original_max_seq_len:
            setattr(layer, name, layer.original_max_seq_len)
            setattr(layer, f"{kind}inv_freq", getattr(layer, f"{kind}original_inv_freq"))


def show_all_positions(model: nn.Module, split: TokenSplit) -> None:
    """Give the RoPE layers the positions of all slices, on a rank that has only a slice of the tokens."""
    for layer in model.modules():
        if hasattr(layer, "rope_type") and not list(layer.children()):
            layer.register_forward_pre_hook(partial(_gather_positions, split), with_kwargs=True)
            layer.register_forward_hook(partial(_take_angles, split))


def _gather_positions(split: TokenSplit, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if "position_ids" in kwargs:
        return args, kwargs | {"position_ids": split.gather(kwargs["position_ids"])}
    hidden, positions, *rest = args
    return (hidden, split.gather(positions), *rest), kwargs


def _take_angles(split: TokenSplit, layer: nn.Module, args: tuple[Any, ...], angles: Any) -> Any:
    return tree_map(split.take, angles)
