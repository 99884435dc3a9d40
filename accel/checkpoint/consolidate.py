"""From any checkpoint to one weights file or folder, offline: no process group, GPU or model code."""

import json
import logging
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from accel.checkpoint.adapter import Adapter
from accel.checkpoint.export import Advance, write_adapter, write_huggingface, write_safetensors, write_torch
from accel.checkpoint.manifest import OPTIMIZER
from accel.checkpoint.pretrained_layout import REFERENCE_PREFIX, as_pretrained
from accel.checkpoint.sources import Saved
from accel.checkpoint.tensors import Catalog, TensorInfo, TensorSource
from accel.common import outputs
from accel.common.errors import CheckpointError, ConfigurationError, did_you_mean, some_of
from accel.common.files import staging_path, writing_to

logger = logging.getLogger(__name__)

_TORCH_SUFFIXES = (".pt", ".th", ".pth", ".bin")
_SUFFIXES = (".safetensors", *_TORCH_SUFFIXES)
_HALF_DTYPES = (torch.float16, torch.bfloat16)
_GROUPS_KEY = f"{OPTIMIZER}param_groups"


@dataclass(frozen=True)
class _OptimizerState:
    moments: TensorSource = field(default_factory=lambda: TensorSource("", Catalog(), {}))
    """Named `optimizer/<parameter>/<key>`."""
    groups: list[dict[str, Any]] = field(default_factory=list)

    @property
    def metadata(self) -> dict[str, str]:
        return {_GROUPS_KEY: json.dumps(self.groups)} if self.groups else {}


def consolidate(
    saved: Saved,
    output: Path,
    dtype: torch.dtype | None = None,
    with_optimizer: bool = False,
    progress: Callable[[int], Advance] = lambda total: lambda size: None,
    sources: Sequence[outputs.Location] = (),
    adapter_only: bool = False,
) -> int:
    """Returns how many tensors of the model were written. An adapter is merged, unless it is all that is wanted.

    `dtype` applies to floating-point weights. `progress` is told the total bytes, and returns what to advance.
    `sources` are what `saved` was opened from, none of which is ever replaced.
    """
    suffix = output.suffix.lower()
    is_folder = suffix not in _SUFFIXES
    adapter = _adapter_to_export(saved, output, is_folder) if adapter_only else None
    if saved.adapter and with_optimizer and not adapter_only:
        raise ConfigurationError(
            "--optimizer: its state is that of the adapter, which a merged model no longer has. Add --adapter."
        )
    output = _claim(output, is_folder, _inputs(saved, sources))

    weights = adapter.for_peft(saved.weights) if adapter else _whole_model(saved, is_folder)
    if dtype:
        weights = _cast(weights, dtype)
    optimizer = _optimizer_state(saved) if with_optimizer else _OptimizerState()
    if saved.extra_state and suffix not in _TORCH_SUFFIXES:
        logger.warning(
            "Left out, since safetensors holds only tensors: %s. A .pt file keeps them.", some_of(saved.extra_state)
        )

    # Only a single safetensors file holds a tied tensor once for each name.
    names = weights.catalog.names() if suffix == ".safetensors" else weights.catalog.tensors
    weight_bytes = sum(weights.catalog[name].nbytes for name in names)
    advance = progress(weight_bytes + optimizer.moments.catalog.nbytes)

    with writing_to(output):
        if suffix == ".safetensors":
            metadata = optimizer.metadata | {outputs.WEIGHTS_MARK: "1"}
            write_safetensors(output, weights | optimizer.moments, advance, metadata)
        elif suffix in _TORCH_SUFFIXES:
            groups = {_GROUPS_KEY: optimizer.groups} if optimizer.groups else {}
            write_torch(output, weights | optimizer.moments, advance, saved.extra_state | groups)
        else:
            with _exporting(output) as staging:
                if adapter:
                    write_adapter(staging, weights, advance, saved.huggingface_files, _peft_config(saved, adapter))
                else:
                    write_huggingface(staging, weights, advance, saved.huggingface_files)
                if with_optimizer:
                    write_safetensors(staging / "optimizer.safetensors", optimizer.moments, advance, optimizer.metadata)
    return len(weights.catalog.names())


def _inputs(saved: Saved, sources: Sequence[outputs.Location]) -> list[outputs.Location]:
    """A base counts too: it may be an earlier export, which another would replace."""
    base = [saved.base.name] if saved.base and saved.base.revision is None else []
    return [*sources, saved.weights.origin, *base]


def _claim(output: Path, is_folder: bool, inputs: Sequence[outputs.Location]) -> Path:
    """Where to write."""
    if not is_folder:
        return outputs.claim(output, outputs.WEIGHTS, inputs)
    suffix = output.suffix.lower()
    if not output.is_dir() and (output.exists() or suffix[1:].isalpha()):
        raise ConfigurationError(
            f"{output}: the output must end in .safetensors, .pt or .th, "
            f"or be a folder (make it first, if its name has a dot).{did_you_mean(suffix, _SUFFIXES)}"
        )
    outputs.claim_folder(output, inputs)
    return output


@contextmanager
def _exporting(folder: Path) -> Iterator[Path]:
    """A folder to write into, whose files become those of `folder` if the block succeeds."""
    staging = staging_path(folder.resolve())
    staging.mkdir()
    try:
        yield staging
        outputs.replace_export(folder, staging)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


# The whole model.


def _whole_model(saved: Saved, is_folder: bool) -> TensorSource:
    weights = saved.weights
    if saved.adapter:
        if saved.base:
            saved.base.find_files(weights.origin)  # before any folder is made
        weights = _widened(saved.adapter.merged(weights))
    if saved.huggingface_files:
        weights = weights.renamed(lambda name: None if name.startswith(REFERENCE_PREFIX) else name)
    if is_folder and saved.huggingface_files:
        weights = as_pretrained(_widened(weights), saved.huggingface_files)
    return weights


def _widened(source: TensorSource) -> TensorSource:
    """A model is loaded in one type. If only its frozen weights are in half precision, that must be float32."""
    if all(info.dtype != torch.float32 for info in source.catalog.tensors.values()):
        return source
    return _cast(source, torch.float32, lambda dtype: dtype in _HALF_DTYPES)


def _cast(
    source: TensorSource,
    dtype: torch.dtype,
    applies_to: Callable[[torch.dtype], bool] = lambda dtype: dtype.is_floating_point,
) -> TensorSource:
    """Only the catalog changes: a piece is converted as it is read."""
    tensors = {
        name: TensorInfo(info.shape, dtype) if applies_to(info.dtype) else info
        for name, info in source.catalog.tensors.items()
    }
    return TensorSource(source.origin, Catalog(tensors, source.catalog.ties), source.pieces)


# The adapter alone.


def _adapter_to_export(saved: Saved, output: Path, is_folder: bool) -> Adapter:
    origin = saved.weights.origin
    if saved.adapter is None:
        raise ConfigurationError(f"--adapter: {origin} was not trained with `model.lora`. Leave --adapter out.")
    if not is_folder:
        raise ConfigurationError(f"--adapter: peft loads a folder, and {output} names a file. Give a folder.")
    if saved.base is None:
        raise ConfigurationError(
            f"--adapter: the frozen weights of {origin} are not those of a pretrained model, "
            "so its adapter is of no use without them. Leave --adapter out, to export the merged model."
        )

    unmatched = _in_neither(saved, saved.adapter)
    if changed := [name for name in saved.base.changed if name in unmatched]:
        raise ConfigurationError(
            f"--adapter: {origin} was trained with other values of {some_of(changed, 3)} than its base has, as "
            "`trainer.initial_weights` or a callback can give. Leave --adapter out, to export the merged model."
        )
    if unmatched:
        logger.warning(
            "Neither the adapter nor its base's files have %s, which transformers will initialise anew. "
            "Without --adapter, the export has them.",
            some_of(unmatched, 3),
        )

    # The adapter is whole without the base, and this may be the way to save it. So it is not refused.
    try:
        saved.base.find_files(origin)
    except CheckpointError as error:
        logger.warning("%s The adapter is exported, and is right only with the original.", error)
    return saved.adapter


def _in_neither(saved: Saved, adapter: Adapter) -> list[str]:
    """The tensors that the model computes with, and that peft will find neither in the adapter nor in the base."""
    found = {*adapter.peft_names, *(saved.base.tensors if saved.base else ())}
    unused = {name for name, merged in adapter.merged_names.items() if merged is None}
    return [name for name in saved.weights.catalog.tensors if name not in found and name not in unused]


def _peft_config(saved: Saved, adapter: Adapter) -> dict[str, Any]:
    """The base is named as it is found now, from any working directory."""
    place = {"base_model_name_or_path": saved.base.name, "revision": saved.base.revision} if saved.base else {}
    return {**adapter.config, **place}


# The optimizer.


def _optimizer_state(saved: Saved) -> _OptimizerState:
    moments = saved.optimizer or TensorSource("", Catalog(), {})
    groups = []
    if saved.checkpoint:
        groups = saved.checkpoint.optimizer_groups()
        with saved.checkpoint.decoding(OPTIMIZER):
            scalars = {
                f"{name}/{key}": torch.as_tensor(value)
                for name, state in saved.checkpoint.values_under(OPTIMIZER).items()
                for key, value in dict(state).items()
                if isinstance(value, torch.Tensor | int | float)
            }
        moments |= TensorSource.of_state_dict(scalars, moments.origin)
    if not groups and not moments.catalog.tensors:
        raise ConfigurationError(f"--optimizer: {saved.weights.origin} holds no optimizer state that can be read.")
    return _OptimizerState(moments.renamed(lambda name: OPTIMIZER + name), groups)
