"""A transformers model's own plan for tensor parallelism, by the full names of its modules."""

import re
from typing import Any

from torch import nn

from accel.common.errors import ConfigurationError
from accel.models.huggingface import configuration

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
    """The output layer is always split by words, which is how the loss takes it."""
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
    """The heads, unless attention gets whole tensors, as Phi-3's does."""
    plan = _stated_plan(model)
    if not any(style in _SPLITS_FEATURES and re.search("attn|attention", name) for name, style in plan.items()):
        return {}
    text = configuration.text_part(model.config)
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
