"""What a run keeps, beside its weights, so that `accel consolidate` can write a folder for `from_pretrained`.

That is the config, the tokenizer, and a layout: how `save_pretrained` would rename, split and join the model's tensors.
The layout is found by letting transformers rearrange tensors that have shapes and no data, and noting each copy.
"""

import copy
import logging
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from accel.checkpoint.pretrained_layout import LAYOUT_NAME, Join, Layout, View
from accel.checkpoint.tensors import TensorSource
from accel.common.devices import META
from accel.common.files import read_json, write_json
from accel.data.huggingface_tokenizer import HuggingfaceTokenizer
from accel.models.huggingface import configuration
from accel.models.huggingface.loading import Origin

logger = logging.getLogger(__name__)

ORIGIN_NAME = "origin.json"


class Exporter:
    def __init__(self, model: Any, stored_config: Any, origin: Origin, tokenizer: HuggingfaceTokenizer | None) -> None:
        """Made before a backend has changed the model."""
        self._stored_config = stored_config
        self._origin = origin
        self._tokenizer = tokenizer
        self.layout = trace_layout(model)

    def from_stored(self, weights: TensorSource) -> TensorSource:
        return self.layout.from_stored(weights) if self.layout else weights

    def save_files(self, model: Any, folder: Path, follows_origin: bool = True) -> None:
        """Without `follows_origin`, a checkpoint itself checks that the pretrained model has not changed."""
        from transformers.dynamic_module_utils import custom_object_save

        folder.mkdir(parents=True, exist_ok=True)
        if follows_origin or not (folder / ORIGIN_NAME).exists():
            self._record_origin(folder / ORIGIN_NAME)
        config = self._config_of(model)
        if self._origin.trust_remote_code and model._auto_class is not None:
            custom_object_save(model, folder, config=config)
        config.save_pretrained(folder)
        if model.can_generate():
            # Its own `save_pretrained` refuses settings that published models have, such as a lone temperature.
            model.generation_config.to_json_file(folder / "generation_config.json")
        if self._tokenizer is not None:
            self._tokenizer.save(folder)
        if self.layout:
            write_json(folder / LAYOUT_NAME, self.layout.model_dump(mode="json"))
        else:
            logger.warning(
                "An export of this %s will have the weights' names in memory, which transformers reads too, "
                "and not those of `save_pretrained`.",
                type(model).__name__,
            )

    def _config_of(self, model: Any) -> Any:
        config = copy.deepcopy(model.config)
        config.architectures = [type(model).__name__]
        configuration.restore_dropout(config, self._stored_config)
        # An export chooses its type, and states it at the top.
        for path, part in configuration.parts(config):
            part.dtype = None if path else torch.float32
        return config

    def _record_origin(self, path: Path) -> None:
        commit = self._origin.commit
        if not path.exists():
            write_json(path, {"model_name": self._origin.name, "commit": commit})
        elif (first := read_json(path).get("commit")) != commit:
            logger.warning(
                "This run began with commit %s of %s, which is now at %s. Its weights come from the checkpoint, "
                "but its config and tokenizer from the new commit.",
                first,
                self._origin.name,
                commit,
            )


def trace_layout(model: Any) -> Layout | None:
    """`None` if `save_pretrained` does more than move elements, or would itself fail."""
    try:
        return _trace_layout(model)
    except Exception:  # this leans on transformers' inner parts, and is no reason not to train
        logger.debug("The layout of %s can't be traced.", type(model).__name__, exc_info=True)
        return None


def _trace_layout(model: Any) -> Layout:
    """Watch transformers arrange empty tensors as it would for `save_pretrained`."""
    from transformers.core_model_loading import revert_weight_conversion
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    left_out = model._keys_to_ignore_on_save or ()
    state = {name: tensor for name, tensor in model.state_dict().items() if name not in left_out}
    state = remove_tied_weights_from_state_dict(state, model)
    outline = {name: torch.empty(tensor.shape, dtype=tensor.dtype, device=META) for name, tensor in state.items()}
    tracer = _Tracer(outline)
    with tracer:
        stored = revert_weight_conversion(model, dict(outline))
    return Layout(
        shapes={name: tuple(tensor.shape) for name, tensor in outline.items()},
        stored={name: tracer.view_of(tensor) for name, tensor in stored.items()},
    )


class _Tracer(TorchDispatchMode):
    """Knows what each storage holds. Views share their storage, so only operations that copy need to be noted."""

    def __init__(self, tensors: dict[str, torch.Tensor]) -> None:
        super().__init__()
        self._bases: dict[torch.UntypedStorage, str | Join] = {
            tensor.untyped_storage(): name for name, tensor in tensors.items()
        }

    def view_of(self, tensor: torch.Tensor) -> View:
        base = self._bases.get(tensor.untyped_storage())
        if base is None:
            raise NotImplementedError("The tensor was computed, not rearranged.")
        return View(base=base, shape=tuple(tensor.shape), stride=tensor.stride(), offset=int(tensor.storage_offset()))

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
