"""Telling a checkpoint what a model has from its base, and how its adapters are exported."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from accel.checkpoint.adapter import Adapter, Update
from accel.checkpoint.base import Base
from accel.checkpoint.pretrained_layout import Layout
from accel.checkpoint.sources import HUGGINGFACE_PREFIX
from accel.models.huggingface.loading import Origin
from accel.models.huggingface.lora import ADAPTER, PEFT_PREFIX, Adapters, is_adapter, plain_model_name
from accel.models.huggingface.reference import is_of_reference


def describe_base(names: Iterable[str], origin: Origin, layout: Layout | None, body: str) -> Base:
    """`names` are the `huggingface` model's, each of which starts with that of the policy or of its copy."""
    return Base(
        name=origin.location,
        revision=origin.commit,
        weights_files=[Path(file) for file in origin.weights_files()],
        names={name: plain_model_name(name.partition(".")[2]) for name in names if not is_adapter(name)},
        layout=layout,
        prefix=body,
    )


def describe_adapter(names: list[str], adapters: Adapters, origin: Origin, peft_task: str | None) -> Adapter:
    settings = adapters.settings
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": peft_task,
        "base_model_name_or_path": origin.location,
        "revision": origin.commit,
        "r": settings.r,
        "lora_alpha": int(settings.alpha) if settings.alpha == int(settings.alpha) else settings.alpha,
        "lora_dropout": settings.dropout,
        "target_modules": adapters.targets,
        "fan_in_fan_out": bool(adapters.transposed_targets),
        "modules_to_save": adapters.heads or None,
        "inference_mode": True,
    }

    # peft loads any other tensor of its file, such as a grown embedding, straight into the base.
    peft_names = {
        HUGGINGFACE_PREFIX + name: PEFT_PREFIX + name.replace(f".{ADAPTER}.weight", ".weight")
        for name in adapters.exported_names
    }

    merged_names: dict[str, str | None] = {name: plain_model_name(name) for name in names if ".base_layer." in name}
    merged_names |= {name: None for name in names if is_of_reference(name)}

    updates = {}
    for target in adapters.targets:
        layer = HUGGINGFACE_PREFIX + target
        updates[f"{layer}.base_layer.weight"] = Update(
            down=f"{layer}.lora_A.{ADAPTER}.weight",
            up=f"{layer}.lora_B.{ADAPTER}.weight",
            scale=settings.alpha / settings.r,
            is_transposed=target in adapters.transposed_targets,
        )
    return Adapter(config=config, peft_names=peft_names, merged_names=merged_names, updates=updates)
