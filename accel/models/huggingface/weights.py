"""A loaded model's weights: handing them to a backend, the dtypes of frozen ones, and the reference model's copy."""

import copy
import logging
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from accel.backends.accelerator import DdpAccelerator
from accel.checkpoint.pretrained_layout import REFERENCE_PREFIX
from accel.checkpoint.sources import HUGGINGFACE_PREFIX
from accel.checkpoint.tensors import TensorInfo, TensorSource, dtype_named, read_whole
from accel.common import devices, nf4
from accel.common.errors import some_of
from accel.models.huggingface.deferred import Unread
from accel.models.huggingface.loading import Origin, stored_types
from accel.models.huggingface.lora import (
    ADAPTER,
    REFERENCE_ADAPTER,
    Adapters,
    is_adapter,
    is_called_as_linear,
    plain_model_name,
)
from accel.transforms.frozen import call_with_weights, hold_downcast, set_dtype, upcast
from accel.transforms.patching import replace_forward

logger = logging.getLogger(__name__)


# Autocast for MoE experts.
#
# transformers multiplies all experts at once by `grouped_mm`, which ignores autocast and takes the weights' dtype. In
# float32 that is many times slower, and on a GPU it synchronizes with the host and loops over the experts.


def follow_autocast(model: nn.Module) -> None:
    """Make experts use autocast's dtype. This replaces `forward`: hooks would not rerun when a block is recomputed."""
    for module in model.modules():
        if _expert_matrices(module):
            module.cast_names = tuple(dict(module.named_parameters(recurse=False)))  # type: ignore[assignment]
            replace_forward(module, _forward)


def _expert_matrices(module: nn.Module) -> list[nn.Parameter]:
    """Return the module's weights of (experts, rows, columns), if it holds a mixture's experts."""
    weights = module.parameters(recurse=False) if hasattr(module, "num_experts") else ()
    return [weight for weight in weights if weight.dim() == 3]


def _forward(experts: Any, /, *args: Any, **kwargs: Any) -> Any:
    device = getattr(experts, experts.cast_names[0]).device
    return call_with_weights(experts, devices.autocast_dtype(device), *args, **kwargs)


# Frozen weights.


@dataclass(frozen=True)
class FrozenStorage:
    dtype: torch.dtype
    float32_names: frozenset[str] = frozenset()
    """The tensors that stay float32, as the base's files name them."""
    is_nf4: bool = False
    """Whether the layers' matrices are quantized. `dtype` is then for the rest."""

    @staticmethod
    def of(frozen_dtype: str, origin: Origin, config: Any, has_files: bool) -> "FrozenStorage | None":
        """Choose the storage; `None` for float32. `'auto'` keeps the files' dtypes, or without files their config's."""
        in_float32: frozenset[str] = frozenset()
        if frozen_dtype not in ("auto", "nf4"):
            dtype = dtype_named(frozen_dtype)
        elif has_files:
            dtype, in_float32 = stored_types(origin)
        else:
            dtype = getattr(config, "dtype", None) or torch.float32
        is_half = dtype in (torch.bfloat16, torch.float16)
        if frozen_dtype == "nf4":
            nf4.library()
            return FrozenStorage(dtype if is_half else torch.float32, in_float32, is_nf4=True)
        return FrozenStorage(dtype, in_float32) if is_half else None

    def dtypes(self, model: Any) -> dict[nn.Parameter, torch.dtype]:
        """Return the dtype of each frozen parameter that is not held in float32."""
        prefix = f"{model.base_model_prefix}."
        in_float32 = {name.removeprefix(prefix) for name in self.float32_names}
        matrices = _layer_matrices(model) if self.is_nf4 else {}
        dtypes = {}
        for name, parameter in model.named_parameters():
            if parameter.requires_grad or not _can_downcast(model, name):
                continue
            if plain_model_name(name).removeprefix(prefix) in in_float32:
                continue
            if parameter in matrices and nf4.can_pack(nf4.weight_shape(parameter)):
                dtypes[parameter] = nf4.PACKED
            elif parameter.is_floating_point() and self.dtype != torch.float32:
                dtypes[parameter] = self.dtype
        return dtypes


def _layer_matrices(model: Any) -> dict[nn.Parameter, str]:
    """Return the weights that NF4 is for, with their layers' names: those of the body's experts and linear layers."""
    from transformers.pytorch_utils import Conv1D

    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    head = model.get_output_embeddings()
    body = set(model.base_model.modules()) - set(head.modules() if head is not None else ())
    matrices: dict[nn.Parameter, str] = {}
    for name, layer in model.named_modules():
        # torch's attention takes the weight of its output layer itself.
        is_linear = isinstance(layer, nn.Linear | Conv1D) and not isinstance(layer, NonDynamicallyQuantizableLinear)
        own = [layer.weight] if is_linear and is_called_as_linear(model, name) else _expert_matrices(layer)
        matrices |= {weight: name for weight in own if layer in body and uses[weight] == 1 and not is_adapter(name)}
    return matrices


def warn_of_unquantized(model: Any) -> None:
    frozen = [(weight, name) for weight, name in _layer_matrices(model).items() if not weight.requires_grad]
    if names := [name for weight, name in frozen if not nf4.can_pack(nf4.weight_shape(weight))]:
        logger.warning(
            "NF4 needs rows of a multiple of %d weights, so these layers keep their type: %s.",
            nf4.BLOCK,
            some_of(dict.fromkeys(names), 4),
        )


def adopt(
    model: Any, accelerator: DdpAccelerator, storage: FrozenStorage | None, unread: Unread, is_mapped: bool
) -> Any:
    """Hand the backend a model's `unread` weights, and the others if they are memory-mapped. Downcast frozen ones."""
    if is_mapped:
        _drop_input_hooks(model)
    # The backend upcasts to float32. Going one at a time, the frozen weights are never all upcast at once.
    dtypes = storage.dtypes(model) if storage else {}
    for parameter in model.parameters():
        if parameter in unread:
            accelerator.adopt_unread(parameter, unread.pop(parameter))
        elif is_mapped:
            accelerator.adopt_pretrained(nn.ParameterList([parameter]))
        if parameter in dtypes:
            set_dtype(parameter, dtypes[parameter])
    return model


def start_magnitudes(adapters: Adapters, unread: Unread, dtypes: dict[nn.Parameter, torch.dtype]) -> None:
    """Start DoRA's magnitudes at the norms of each output's weights, where those were unread or will be quantized."""
    for layer in (layer for layer in adapters.layers.values() if layer.lora_magnitude_vector):
        weight = layer.base_layer.weight
        is_packed = dtypes.get(weight) == nf4.PACKED and not weight.is_meta
        if is_packed or weight in unread:
            values = read_whole(TensorInfo.of(weight), unread[weight]) if weight in unread else weight.data
            values = upcast(nf4.pack(values) if is_packed else values)
            layer.lora_magnitude_vector[ADAPTER].weight.data = values.norm(dim=0 if layer.fan_in_fan_out else 1)


def hold_frozen(model: Any, storage: FrozenStorage) -> None:
    """Downcast the frozen parameters. May be called again when more has been frozen."""
    hold_downcast(model, storage.dtypes(model))
    follow_autocast(model)  # which also upcasts them, where there is no autocast


def _can_downcast(model: Any, name: str) -> bool:
    """Return false for adapters, and for tensors that transformers keeps in float32 or recomputes at each load."""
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


# The reference model for preference tuning: the policy as it was loaded.
#
# With LoRA that is the policy itself with its adapter turned off. Otherwise it is a frozen copy, which is a part of the
# model like any other, so that a backend shards it or gives it stages.


def frozen_copy(model: Any, unread: Unread, is_mapped: bool) -> Any:
    """Return a frozen copy. It shares the weights that are mapped or `unread`, to which its own are added."""
    shared = [parameter for parameter in model.parameters() if is_mapped or parameter in unread]
    copies = {parameter: nn.Parameter(parameter.data, requires_grad=False) for parameter in shared}
    unread.update({its: unread[parameter] for parameter, its in copies.items() if parameter in unread})
    return copy.deepcopy(model, {id(parameter): its for parameter, its in copies.items()}).requires_grad_(False).eval()


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def for_reference(policy: TensorSource, is_copy: bool) -> TensorSource:
    """Rename the policy's initial weights to those of its frozen copy, or else its adapter to the frozen adapter."""
    if is_copy:
        return policy.under(HUGGINGFACE_PREFIX).renamed(lambda name: REFERENCE_PREFIX + name)
    ending = f".{ADAPTER}.weight"
    return policy.renamed(
        lambda name: f"{name.removesuffix(ending)}.{REFERENCE_ADAPTER}.weight" if is_adapter(name) else None
    )


def is_of_reference(name: str) -> bool:
    return name.startswith(REFERENCE_PREFIX) or (is_adapter(name) and name.endswith(f".{REFERENCE_ADAPTER}.weight"))
