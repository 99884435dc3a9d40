"""Attention over packed sequences, as an attention implementation of transformers.

A model asks its implementation for a mask once for each kind of layer, and hands that to each layer's attention. For
packed rows the mask is not a tensor, but a record of the segments and of the layer's attention window. So it is
available again when a block is recomputed, and a model that would do arithmetic on it fails at once. A step of
generation gets such a record too, for its KV cache. Any other pass gets the mask and the attention of the model's own
implementation.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from accel.common import devices
from accel.decoding.cache import KeyValueCache
from accel.kernels.spans import AttentionWindow, Spans
from accel.models.huggingface import configuration
from accel.parallel.spans.split import TokenSplit

PREFIX = "accel_spans_"
_OWN_IMPLEMENTATIONS = ("sdpa", "eager")
_OPTIONS = {"scaling": "scale", "softcap": "cap", "s_aux": "sinks", "dropout": "dropout"}
# The model's own implementations take the window from the mask, and leave the first two to the flash kernels.
_HARMLESS_OPTIONS = {
    "sliding_window", "is_causal", "position_ids", "cache_position", "use_cache", "deterministic", "return_dict",
    "output_attentions", "output_hidden_states", "output_router_logits", "token_type_ids", "logits_to_keep", "labels",
}  # fmt: skip
_LONGEST_AUDITED_ROW = 2**17


class NotJoinable(Exception):
    """The message says why this model's rows can't be packed."""


@dataclass(frozen=True)
class SpanMask:
    spans: Spans
    window: AttentionWindow
    split: TokenSplit


@dataclass(frozen=True)
class CacheMask:
    cache: KeyValueCache
    window: AttentionWindow


@dataclass
class Audit:
    """Records whether a packed pass went through the attention interface."""

    has_attended: bool = False


class _Running:
    """A plain object, which `torch.compile` can read."""

    def __init__(self) -> None:
        self.spans: Spans | None = None
        self.split = TokenSplit()
        self.audit: Audit | None = None
        self.cache: KeyValueCache | None = None


_running = _Running()


@contextmanager
def joined(spans: Spans, split: TokenSplit) -> Iterator[None]:
    """Put this around the call of a model that has been through `install`."""
    _running.spans = spans
    _running.split = split
    try:
        yield
    finally:
        _running.spans = None


@contextmanager
def caching(cache: KeyValueCache) -> Iterator[None]:
    """Put this around a pass of generation, of a model that has been through `install`."""
    _running.cache = cache
    try:
        yield
    finally:
        _running.cache = None


@contextmanager
def audited() -> Iterator[Audit]:
    """Raise `NotJoinable` for any mask or option that packed attention would ignore, even if these rows hide it."""
    _running.audit = Audit()
    try:
        yield _running.audit
    finally:
        _running.audit = None


def install(model: Any) -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    for config in _text_configs(model):
        own = (config._attn_implementation or "eager").removeprefix(PREFIX)
        if own not in _OWN_IMPLEMENTATIONS:
            raise NotJoinable(f"its config asks for the attention '{own}'")
        AttentionInterface.register(PREFIX + own, partial(_attention, own))
        AttentionMaskInterface.register(PREFIX + own, partial(_mask, own))
        config._attn_implementation = {"": PREFIX + own}


def uninstall(model: Any) -> None:
    for config in _text_configs(model):
        if config._attn_implementation:
            config._attn_implementation = {"": config._attn_implementation.removeprefix(PREFIX)}


@contextmanager
def installed(model: Any) -> Iterator[None]:
    """Install the attention for the block, unless packing has."""
    was_installed = str(configuration.text_part(model.config)._attn_implementation).startswith(PREFIX)
    install(model)
    try:
        yield
    finally:
        if not was_installed:
            uninstall(model)


def _text_configs(model: Any) -> list[Any]:
    """A model's parts may each have a copy."""
    text = configuration.text_part(model.config)
    configs = [text, *(vars(module).get("config") for module in model.modules())]
    return list({id(config): config for config in configs if type(config) is type(text)}.values())


def _mask(own: str, /, *args: Any, **options: Any) -> Any:
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

    if _running.cache is not None and not _running.cache.is_prefilling:
        return CacheMask(_running.cache, _infer_window(options))
    if _running.spans is None:
        return ALL_MASK_ATTENTION_FUNCTIONS[own](*args, **options)
    window = _infer_window(options)
    if _running.audit is not None:
        _audit_mask(options["mask_function"], window)
    return SpanMask(_running.spans, window, _running.split)


def _infer_window(options: dict[str, Any]) -> AttentionWindow:
    """Infer the attention window from the arguments of the mask request. `_audit_mask` confirms it."""
    size = options.get("local_size")
    if "allow_is_bidirectional_skip" in options:
        return AttentionWindow(is_causal=False, window=size)
    if size is None:
        return AttentionWindow(is_causal=True)
    if size == getattr(options["config"], "attention_chunk_size", None):
        return AttentionWindow(is_causal=True, chunk=size)
    return AttentionWindow(is_causal=True, window=size - 1)


def _audit_mask(function: Callable[..., Tensor], window: AttentionWindow) -> None:
    """Compare the mask function with the window, for a few queries of a very long row against all its keys."""
    size = window.window or window.chunk or 1
    length = max(_LONGEST_AUDITED_ROW, 3 * size)
    queries = torch.tensor([0, size - 1, size, size + 1, length // 3, length - 1])
    keys = torch.arange(length)
    first = torch.zeros((), dtype=torch.long)
    try:
        allowed = function(first, first, queries[:, None], keys[None])
    except IndexError:
        raise NotJoinable("its attention mask depends on the tokens") from None
    if not (allowed == window.allows(queries, keys)).all():
        raise NotJoinable("its attention mask is of an unknown kind")


def _attention(
    own: str, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, /, *args: Any, **options: Any
) -> Any:
    mask = args[0] if args else options.get("attention_mask")
    if not isinstance(mask, SpanMask | CacheMask):
        if _running.spans is not None or (_running.cache is not None and not _running.cache.is_prefilling):
            raise NotJoinable("it makes an attention mask of its own")
        if _running.cache is not None:
            _running.cache.store(module, key, value)
        return _own_attention(own, module)(module, query, key, value, *args, **options)

    options.pop("attention_mask", None)
    settings = {ours: options.pop(theirs) for theirs, ours in _OPTIONS.items() if theirs in options}
    if isinstance(mask, CacheMask):
        settings.pop("dropout", None)
        return mask.cache.attend(module, query, key, value, mask.window, **settings), None
    if _running.audit is not None:
        _audit_options(args[1:], options)
        _running.audit.has_attended = True
    return mask.split.attend(query, key, value, mask.spans, mask.window, **settings), None


def _audit_options(unnamed: tuple[Any, ...], options: dict[str, Any]) -> None:
    unknown = [name for name, value in options.items() if value is not None and name not in _HARMLESS_OPTIONS]
    if unknown or unnamed:
        raise NotJoinable(f"its attention takes {f'`{unknown[0]}`' if unknown else 'arguments without names'}")


def _own_attention(own: str, module: nn.Module) -> Any:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    if own != "eager":
        return ALL_ATTENTION_FUNCTIONS[own]
    # Each model's file has its own. A backend may have given the module a class of its making.
    for cls in type(module).__mro__:
        if function := getattr(sys.modules.get(cls.__module__), "eager_attention_forward", None):
            return function
    raise NotJoinable("its eager attention has another name than transformers' models give it")


# Avoiding host-device synchronizations in transformers, where accel already knows the answer.


@contextmanager
def one_text_a_row(device: torch.device) -> Iterator[None]:
    """Skip transformers' search for packed sequences, in a decoder that is given neither a mask nor positions.

    The decoder numbers the tokens itself, and then reads those numbers back to see whether a row packs several
    sequences. The host would wait for the device in every microbatch, and no argument turns that off.
    """
    from transformers import masking_utils

    search = getattr(masking_utils, "find_packed_sequence_indices", None)
    if search is None or devices.is_host(device) or torch.compiler.is_compiling():
        yield
        return
    masking_utils.find_packed_sequence_indices = lambda position_ids: None
    try:
        yield
    finally:
        masking_utils.find_packed_sequence_indices = search
