"""Reading and changing a transformers config, which may hold others: `text_config`, `encoder`, `attn_config`."""

import copy
import itertools
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from accel.backends.accelerator import DdpAccelerator
from accel.common.errors import ConfigurationError, did_you_mean

_DROPOUT_MODULES = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


def text_part(config: Any) -> Any:
    """The config that has the vocabulary and the sizes of the language model."""
    return config.get_text_config() if _children(config) else config


def parts(config: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The config and all inside it, each with the prefix of its keys."""
    yield path, config
    for name, child in _children(config).items():
        yield from parts(child, f"{path}{name}.")


def token_id(config: Any, key: str) -> int | None:
    """Configs also give a list of ids, or -1 for none."""
    for part in (text_part(config), config):
        value = getattr(part, key, None)
        first = value[0] if isinstance(value, list) and value else value
        if isinstance(first, int) and first >= 0:
            return first
    return None


def token_tables(model: Any) -> list[nn.Parameter]:
    """Return the weights that have a row for each token."""
    try:
        layers = (model.get_input_embeddings(), model.get_output_embeddings())
    except NotImplementedError:  # CANINE hashes its characters
        return []
    return [layer.weight for layer in layers if hasattr(layer, "weight")]


def changed(stored: Any, dropout: float | None, changes: Mapping[str, Any]) -> Any:
    """Return a copy of the config with every dropout rate set to `dropout`, and then `changes` applied."""
    config = copy.deepcopy(stored)
    if dropout is not None:
        for _, part in parts(config):
            for key in _rate_keys(part):
                # Skipping whole layers at the rate of dropout is not what anyone means.
                rate = 0.0 if _skips_layers(key) else float(dropout)
                if rate != getattr(part, key):  # MPT's config insists on the integer 0
                    setattr(part, key, rate)
    _apply(config, changes, "config")
    return config


def restore_for_export(config: Any, stored: Any) -> None:
    """Undo what is only for training: other rates of dropout, and the routers' logits, which generating fails on."""
    # For a task of text alone, transformers may have built only the language model.
    originals = dict(parts(stored if type(config) is type(stored) else text_part(stored)))
    for path, part in parts(config):
        for key in _rate_keys(part):
            if hasattr(originals.get(path), key):
                setattr(part, key, getattr(originals[path], key))
        if getattr(part, "output_router_logits", False):
            part.output_router_logits = False


@contextmanager
def without_router_logits(config: Any) -> Iterator[None]:
    """Disable router logits. They make an MoE compute its balancing loss in each pass, which fails with a KV cache."""
    balancing = [part for _, part in parts(config) if getattr(part, "output_router_logits", False)]
    for part in balancing:
        part.output_router_logits = False
    try:
        yield
    finally:
        for part in balancing:
            part.output_router_logits = True


def set_dropout_modules(model: nn.Module, dropout: float, changes: Mapping[str, Any]) -> None:
    """Some heads have a rate that is in no config. A rate that `changes` asked for stays."""
    asked_for = set(_rates_in(changes))
    for module in model.modules():
        if isinstance(module, _DROPOUT_MODULES) and module.p not in asked_for:
            module.p = dropout


def check_layer_drop(config: Any, accelerator: DdpAccelerator) -> None:
    if accelerator.allows_skipped_layers:
        return
    for path, part in parts(config):
        for key in _rate_keys(part):
            if "layerdrop" in key and getattr(part, key) > 0:
                raise ConfigurationError(
                    f"its {path}{key} is {getattr(part, key)}, so each rank would skip other layers, and this backend "
                    f"needs all ranks in each layer. Set {path}{key} to 0 in `config`, or use the backend 'torch'."
                )


def check_attention(config: Any) -> None:
    if getattr(config, "attention_type", None) == "block_sparse":
        raise ConfigurationError(
            "its block-sparse attention follows the batch's length, and turns itself off for good at the first short "
            "batch. Set `config: {attention_type: 'original_full'}`."
        )


def stated_positions(config: Any) -> int | None:
    return _limit(_children(config).get("encoder") or text_part(config), "max_encoder_position_embeddings")


def longest_input(model: Any) -> int | None:
    """How many tokens the model has positions for; `None` if any number will do."""
    limit = stated_positions(model.config)
    for name, module in model.named_modules():
        is_table = name.endswith("embeddings.position_embeddings") and isinstance(module, nn.Embedding)
        # RoBERTa and its kin count positions from the one after the padding's id.
        if limit and is_table and module.padding_idx is not None:
            return min(limit, module.num_embeddings - module.padding_idx - 1)
    return limit


def longest_target(config: Any) -> int | None:
    return _limit(_children(config).get("decoder") or text_part(config), "max_decoder_position_embeddings")


def _limit(config: Any, own_key: str) -> int | None:
    for key in (own_key, "max_position_embeddings", "max_seq_len"):
        if isinstance(limit := getattr(config, key, None), int):
            return limit if limit > 0 else None  # XLNet says -1
    return None


def _children(config: Any) -> dict[str, Any]:
    from transformers import PreTrainedConfig

    return {name: value for name, value in vars(config).items() if isinstance(value, PreTrainedConfig)}


def _is_rate(key: str, value: Any) -> bool:
    is_count = key.startswith(("num_", "n_"))
    return "drop" in key and not is_count and type(value) in (int, float) and 0 <= value < 1


def _rate_keys(config: Any) -> list[str]:
    return [key for key, value in vars(config).items() if _is_rate(key, value)]


def _rates_in(changes: Mapping[str, Any]) -> Iterator[float]:
    for key, value in changes.items():
        if isinstance(value, Mapping):
            yield from _rates_in(value)
        elif _is_rate(key, value) and not _skips_layers(key):
            yield value


def _skips_layers(key: str) -> bool:
    return "layerdrop" in key or "drop_path" in key


def _apply(config: Any, changes: Mapping[str, Any], place: str) -> None:
    # A model with several parts has the keys that people know in that of its language model.
    homes = [config] if text_part(config) is config else [config, text_part(config)]
    depths = [getattr(home, "num_hidden_layers", None) for home in homes]
    for key, value in changes.items():
        if key in _children(config) and isinstance(value, Mapping):
            _apply(getattr(config, key), value, f"{place}.{key}")
            continue
        holders = [home for home in homes if hasattr(home, key)]
        if not holders:
            known = [name for home in homes for name in home.to_dict()]
            raise ConfigurationError(f"{place}: {type(config).__name__} has no '{key}'.{did_you_mean(key, known)}")
        if key == "id2label" and isinstance(value, Mapping):  # JSON's keys are texts
            value = {int(number): name for number, name in value.items()}
        for holder in holders:
            try:
                setattr(holder, key, value)
            except Exception as error:  # the classes of its checks differ between releases
                raise ConfigurationError(f"{place}.{key}: {' '.join(str(error).split())}") from None
    for home, depth in zip(homes, depths, strict=True):
        _fit_layer_lists(home, depth, changes)
    if changes:
        _validate(config, place)


def _fit_layer_lists(config: Any, old_depth: int | None, changes: Mapping[str, Any]) -> None:
    """Lists with an entry for each layer, such as `layer_types`, follow a change in the number of layers."""
    depth = getattr(config, "num_hidden_layers", None)
    if depth == old_depth or not isinstance(depth, int):
        return
    for key, value in list(vars(config).items()):
        if "layer" in key and key not in changes and isinstance(value, list) and len(value) == old_depth:
            setattr(config, key, list(itertools.islice(itertools.cycle(value), depth)))


def _validate(config: Any, place: str) -> None:
    """Round-trip the config, so that an error comes now and not when transformers saves or loads it."""
    try:
        type(config).from_dict(config.to_dict())
    except Exception as error:
        raise ConfigurationError(f"{place}: {' '.join(str(error).split())}") from None


# For the types that transformers has none for. Names are within the model's body.
_SUPPLIED_PLANS = {
    "gpt2": {
        "h.*.attn.c_attn": "qkv_colwise",
        "h.*.attn.split_size": "divided",
        "h.*.attn.c_proj": "rowwise",
        "h.*.mlp.c_fc": "colwise",
        "h.*.mlp.c_proj": "rowwise",
    },
}
_SPLITS_FEATURES = ("colwise", "packed_colwise", "qkv_colwise")


def plan_of(model: Any) -> dict[str, str]:
    """Return the style of each module. The output layer is always sharded by vocabulary, as the loss expects."""
    names = [name for name, _ in (*model.named_modules(), *model.named_parameters())]
    by_pattern: dict[str, list[str]] = {}
    for name in names:
        by_pattern.setdefault(_pattern_of(name), []).append(name)

    # A plan also names what only some of a family's models have, such as experts.
    plan: dict[str, str] = {}
    for pattern, style in _stated_plan(model).items():
        if style == "divided":
            owner, _, key = pattern.rpartition(".")
            plan |= {f"{name}.{key}": style for name in by_pattern.get(owner, [])}
        else:
            plan |= dict.fromkeys(by_pattern.get(pattern, [pattern] if pattern in names else []), style)

    head = model.get_output_embeddings()
    head_names = [name for name, module in model.named_modules() if module is head]
    if not any(name not in head_names and not style.startswith("embedding") for name, style in plan.items()):
        raise ConfigurationError(
            f"model: transformers has no plan for tensor_parallel for the layers of a '{model.config.model_type}'. "
            "Leave tensor_parallel at 1, or give one as `config: {base_model_tp_plan: ...}`."
        )
    if isinstance(getattr(head, "base_layer", head), nn.Linear):
        plan[head_names[0]] = "colwise_gather_output"
    return plan


def counts_of(model: Any) -> dict[str, int]:
    """Return the head counts that tensor parallelism must divide; none if attention is unsharded, as Phi-3's is."""
    plan = _stated_plan(model)
    if not any(style in _SPLITS_FEATURES and re.search("attn|attention", name) for name, style in plan.items()):
        return {}
    text = text_part(model.config)
    counts = {
        "attention heads": getattr(text, "num_attention_heads", None),
        "key and value heads": getattr(text, "num_key_value_heads", None),
    }
    return {noun: count for noun, count in counts.items() if isinstance(count, int)}


def _stated_plan(model: Any) -> dict[str, str]:
    body = f"{model.base_model_prefix}." if model.base_model is not model else ""
    supplied = {} if model.config.base_model_tp_plan else _SUPPLIED_PLANS.get(model.config.model_type, {})
    return {body + pattern: style for pattern, style in supplied.items()} | dict(model._tp_plan or {})


def _pattern_of(name: str) -> str:
    return ".".join("*" if part.isdigit() else part for part in name.split("."))
