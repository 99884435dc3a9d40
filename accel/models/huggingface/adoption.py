"""Handing a loaded model's weights to a backend, and the type in which its frozen ones are then held."""

import re
from typing import Any

import torch
from torch import nn

from accel.models.frozen import hold_narrow, narrow
from accel.models.huggingface.lora import is_adapter
from accel.parallel.accelerator import DdpAccelerator


def adopt(model: Any, accelerator: DdpAccelerator, frozen_dtype: torch.dtype | None) -> Any:
    """For a model whose weights are still its file's."""
    _drop_input_hooks(model)
    if frozen_dtype is None:
        return accelerator.adopt_pretrained(model)
    # Adopting makes a tensor float32. One at a time, the frozen ones are never all that wide.
    frozen = set(_frozen_parameters(model))
    for parameter in model.parameters():
        accelerator.adopt_pretrained(nn.ParameterList([parameter]))
        if parameter in frozen:
            narrow(parameter, frozen_dtype)
    return model


def hold_frozen(model: Any, dtype: torch.dtype) -> None:
    """May be called again when more has been frozen."""
    hold_narrow(model, _frozen_parameters(model), dtype)


def can_be_narrow(model: Any, name: str) -> bool:
    """Not an adapter, nor what transformers itself keeps in float32, or computes anew at each load."""
    kept = [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]
    is_kept = any(re.search(rf"(^|\.){part}(\.|$)", name) for part in kept)
    return not (is_kept or is_adapter(name) or name in (model._keys_to_ignore_on_save or ()))


def _drop_input_hooks(model: Any) -> None:
    """A config with `gradient_checkpointing` has transformers ask for the gradient of the embeddings' output.

    The backward pass would then go through every frozen layer. Only reentrant recomputation needs that.
    """
    recomputers = [getattr(module, "_gradient_checkpointing_func", None) for module in model.modules()]
    if any(getattr(recomputer, "keywords", {}).get("use_reentrant") is False for recomputer in recomputers):
        for module in model.modules():
            if hasattr(module, "disable_input_require_grads"):
                module.disable_input_require_grads()


def _frozen_parameters(model: Any) -> list[nn.Parameter]:
    return [
        parameter
        for name, parameter in model.named_parameters()
        if parameter.is_floating_point() and not parameter.requires_grad and can_be_narrow(model, name)
    ]
