"""Span attention as an attention implementation of transformers.

A model asks its implementation for a mask once for each kind of layer, and hands that to each layer's attention. For
joined rows the mask is no tensor, but a record of the spans and of how far the layer reaches. It thus comes back when a
block is computed again, and a model that would do arithmetic on it fails at once. Any other pass, such as one that
generates, gets the mask and the attention of the model's own implementation.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from accel.models.huggingface import configuration
from accel.parallel.spans.reach import Reach
from accel.parallel.spans.split import TokenSplit
from accel.parallel.spans.tree import Spans

_PREFIX = "accel_spans_"
_OWN_IMPLEMENTATIONS = ("sdpa", "eager")
_OPTIONS = {"scaling": "scale", "softcap": "cap", "s_aux": "sinks", "dropout": "dropout"}
# The model's own implementations take the reach from the mask, and leave the first two to the flash kernels.
_HARMLESS_OPTIONS = {
    "sliding_window", "is_causal", "position_ids", "cache_position", "use_cache", "deterministic", "return_dict",
    "output_attentions", "output_hidden_states", "output_router_logits", "token_type_ids", "logits_to_keep", "labels",
}  # fmt: skip
_LONGEST_AUDITED_ROW = 2**17


class NotJoinable(Exception):
    """The message says why this model's rows can't be joined."""


@dataclass(frozen=True)
class SpanMask:
    spans: Spans
    reach: Reach
    split: TokenSplit


@dataclass
class Audit:
    """What a pass over joined rows asked of attention."""

    head_sizes: set[int] = field(default_factory=set)


class _Running:
    """A plain object, which `torch.compile` can read."""

    def __init__(self) -> None:
        self.spans: Spans | None = None
        self.split = TokenSplit()
        self.audit: Audit | None = None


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
def audited() -> Iterator[Audit]:
    """In this context, what span attention would leave out raises `NotJoinable`, though the rows don't show it."""
    _running.audit = Audit()
    try:
        yield _running.audit
    finally:
        _running.audit = None


def install(model: Any) -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    for config in _text_configs(model):
        own = (config._attn_implementation or "eager").removeprefix(_PREFIX)
        if own not in _OWN_IMPLEMENTATIONS:
            raise NotJoinable(f"its config asks for the attention '{own}'")
        AttentionInterface.register(_PREFIX + own, partial(_attention, own))
        AttentionMaskInterface.register(_PREFIX + own, partial(_mask, own))
        config._attn_implementation = {"": _PREFIX + own}


def uninstall(model: Any) -> None:
    for config in _text_configs(model):
        if config._attn_implementation:
            config._attn_implementation = {"": config._attn_implementation.removeprefix(_PREFIX)}


def _text_configs(model: Any) -> list[Any]:
    """A model's parts may each have a copy."""
    text = configuration.text_part(model.config)
    configs = [text, *(vars(module).get("config") for module in model.modules())]
    return list({id(config): config for config in configs if type(config) is type(text)}.values())


def _mask(own: str, /, *args: Any, **options: Any) -> Any:
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

    if _running.spans is None:
        return ALL_MASK_ATTENTION_FUNCTIONS[own](*args, **options)
    reach = _reach(options)
    if _running.audit is not None:
        _audit_mask(options["mask_function"], reach)
    return SpanMask(_running.spans, reach, _running.split)


def _reach(options: dict[str, Any]) -> Reach:
    """A guess from how the mask was asked for, which `_audit_mask` confirms."""
    size = options.get("local_size")
    if "allow_is_bidirectional_skip" in options:
        return Reach(is_causal=False, window=size)
    if size is None:
        return Reach(is_causal=True)
    if size == getattr(options["config"], "attention_chunk_size", None):
        return Reach(is_causal=True, chunk=size)
    return Reach(is_causal=True, window=size - 1)


def _audit_mask(function: Callable[..., Tensor], reach: Reach) -> None:
    """Some queries of a very long row, against all of its keys."""
    size = reach.window or reach.chunk or 1
    length = max(_LONGEST_AUDITED_ROW, 3 * size)
    queries = torch.tensor([0, size - 1, size, size + 1, length // 3, length - 1])
    keys = torch.arange(length)
    first = torch.zeros((), dtype=torch.long)
    try:
        allowed = function(first, first, queries[:, None], keys[None])
    except IndexError:
        raise NotJoinable("its attention mask depends on the tokens") from None
    if not (allowed == reach.allows(queries, keys)).all():
        raise NotJoinable("its attention mask is of an unknown kind")


def _attention(
    own: str, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, /, *args: Any, **options: Any
) -> Any:
    mask = args[0] if args else options.get("attention_mask")
    if not isinstance(mask, SpanMask):
        if _running.spans is not None:
            raise NotJoinable("it makes an attention mask of its own")
        return _own_attention(own, module)(module, query, key, value, *args, **options)

    options.pop("attention_mask", None)
    settings = {ours: options.pop(theirs) for theirs, ours in _OPTIONS.items() if theirs in options}
    if _running.audit is not None:
        _audit_options(args[1:], options)
        _running.audit.head_sizes.add(query.shape[-1])
    return mask.split.attend(query, key, value, mask.spans, mask.reach, **settings), None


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
