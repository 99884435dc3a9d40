"""Export metadata: a model's base and adapter, and the files that `accel consolidate` needs for `from_pretrained`.

The files are the config, the tokenizer, and a layout: how `save_pretrained` would rename, split and concatenate the
model's tensors. The layout is found by letting transformers rearrange meta tensors, and recording each copy.
"""

import copy
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from accel.checkpoint.adapter import PEFT_PREFIX, Adapter, Update
from accel.checkpoint.base import Base
from accel.checkpoint.pretrained_layout import LAYOUT_NAME, Join, Layout, View
from accel.checkpoint.sources import HUGGINGFACE_PREFIX
from accel.common.devices import META
from accel.common.storage.files import write_json
from accel.data.tokenizers import HuggingfaceTokenizer
from accel.models.huggingface import configuration
from accel.models.huggingface.loading import Origin
from accel.models.huggingface.lora import ADAPTER, Adapters, is_adapter, is_transposed, plain_model_name
from accel.models.huggingface.weights import is_of_reference

logger = logging.getLogger(__name__)

ORIGIN_NAME = "origin.json"


# The base model and the adapter, as a checkpoint records them.


def describe_base(names: Iterable[str], origin: Origin, layout: Layout | None, body: str) -> Base:
    """Describe the base. `names` are the `huggingface` model's, each with the policy's or the reference's prefix."""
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
        "fan_in_fan_out": any(layer.fan_in_fan_out for layer in adapters.layers.values()),
        "modules_to_save": adapters.heads or None,
        "inference_mode": True,
    }
    optional = {key: getattr(settings, key) for key in ("use_rslora", "use_dora", "rank_pattern", "alpha_pattern")}
    optional["target_parameters"] = adapters.target_parameters
    config |= {key: value for key, value in optional.items() if value}

    # peft loads any other tensor of its file, such as a grown embedding, straight into the base.
    peft_names = {HUGGINGFACE_PREFIX + name: PEFT_PREFIX + _in_peft(name) for name in adapters.exported_names}

    merged_names: dict[str, str | None] = {name: plain_model_name(name) for name in names if ".base_layer." in name}
    merged_names |= {name: None for name in names if is_of_reference(name)}

    updates = {}
    for name, layer in adapters.layers.items():
        prefix = HUGGINGFACE_PREFIX + name
        weight = getattr(layer.get_base_layer(), getattr(layer, "parameter_name", "weight"))
        weight_name = next(key for key, each in layer.named_parameters() if each is weight)
        updates[f"{prefix}.{weight_name}"] = Update(
            down=f"{prefix}.lora_A.{ADAPTER}.weight",
            up=f"{prefix}.lora_B.{ADAPTER}.weight",
            scale=layer.scaling[ADAPTER],
            is_transposed=is_transposed(layer),
            experts=getattr(layer, "num_experts", 1),
            magnitudes=f"{prefix}.lora_magnitude_vector.{ADAPTER}.weight" if settings.use_dora else None,
        )
    return Adapter(config=config, peft_names=peft_names, merged_names=merged_names, updates=updates)


def _in_peft(name: str) -> str:
    return name.replace(f"_vector.{ADAPTER}.weight", "_vector").replace(f".{ADAPTER}.weight", ".weight")


# The files for `from_pretrained`.


def save_files(
    model: Any,
    stored_config: Any,
    origin: Origin,
    tokenizer: HuggingfaceTokenizer | None,
    layout: Layout | None,
    folder: Path,
) -> None:
    """Write all that `from_pretrained` needs but the weights. `stored_config` is the base's, before any change."""
    from transformers.dynamic_module_utils import custom_object_save

    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / ORIGIN_NAME).exists():
        write_json(folder / ORIGIN_NAME, {"model_name": origin.name, "commit": origin.commit})

    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    configuration.restore_for_export(config, stored_config)
    # An export chooses its type, and states it at the top.
    for path, part in configuration.parts(config):
        part.dtype = None if path else torch.float32
    if origin.trust_remote_code and model._auto_class is not None:
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)

    if model.can_generate():
        # Its own `save_pretrained` refuses settings that published models have, such as a lone temperature.
        model.generation_config.to_json_file(folder / "generation_config.json")
    if tokenizer is not None:
        tokenizer.save(folder)
    if layout:
        write_json(folder / LAYOUT_NAME, layout.model_dump(mode="json"))
    else:
        logger.warning(
            "An export of this %s will have the weights' names in memory, which transformers reads too, "
            "and not those of `save_pretrained`.",
            type(model).__name__,
        )


def trace_layout(model: Any) -> Layout | None:
    """Watch transformers arrange empty tensors as `save_pretrained` would. Call it before a backend changes the model.

    Return `None` if `save_pretrained` does more than move elements, or would itself fail.
    """
    try:
        from transformers.core_model_loading import revert_weight_conversion
        from transformers.modeling_utils import remove_tied_weights_from_state_dict

        left_out = model._keys_to_ignore_on_save or ()
        state = {name: tensor for name, tensor in model.state_dict().items() if name not in left_out}
        state = remove_tied_weights_from_state_dict(state, model)
        empty = {name: torch.empty(tensor.shape, dtype=tensor.dtype, device=META) for name, tensor in state.items()}
        tracer = _Tracer(empty)
        with tracer:
            stored = revert_weight_conversion(model, dict(empty))
        return Layout(
            shapes={name: tuple(tensor.shape) for name, tensor in empty.items()},
            stored={name: tracer.view_of(tensor) for name, tensor in stored.items()},
        )
    except Exception:  # this leans on transformers' inner parts, and is no reason not to train
        logger.debug("The layout of %s can't be traced.", type(model).__name__, exc_info=True)
        return None


class _Tracer(TorchDispatchMode):
    """Tracks the source of each storage. Views share their storage, so only operations that copy are recorded."""

    def __init__(self, tensors: dict[str, torch.Tensor]) -> None:
        super().__init__()
        self._bases: dict[torch.UntypedStorage, str | Join] = {
            tensor.untyped_storage(): name for name, tensor in tensors.items()
        }

    def view_of(self, tensor: torch.Tensor) -> View:
        base = self._bases.get(tensor.untyped_storage())
        if base is None:
            raise NotImplementedError("The tensor was computed, not rearranged.")
        return View.of(tensor, base)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function._schema.is_mutable:
            raise NotImplementedError("A tensor is changed in place.")
        result = function(*args, **kwargs or {})
        if function is torch.ops.aten.clone.default:
            return self._joined([args[0]], 0, result)
        if function in (torch.ops.aten.cat.default, torch.ops.aten.stack.default):
            dim = args[1] if len(args) > 1 else 0
            is_stack = function is torch.ops.aten.stack.default
            return self._joined([part.unsqueeze(dim) if is_stack else part for part in args[0]], dim, result)
        return result

    def _joined(self, parts: list[torch.Tensor], dim: int, result: torch.Tensor) -> torch.Tensor:
        if len(parts) == 1 and parts[0].is_contiguous():  # as a view, it can be exported a chunk at a time
            return parts[0].view(result.shape)
        result = torch.empty(result.shape, dtype=result.dtype, device=META)
        self._bases[result.untyped_storage()] = Join(parts=tuple(map(self.view_of, parts)), dim=dim)
        return result
