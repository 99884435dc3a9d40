"""From any checkpoint to one weights file, offline: no process group, GPU or model code."""

import json
import logging
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from accel.checkpoint.export import Advance, write_huggingface, write_safetensors, write_torch
from accel.checkpoint.manifest import OPTIMIZER
from accel.checkpoint.pretrained_layout import as_pretrained
from accel.checkpoint.sources import Saved
from accel.checkpoint.tensors import Catalog, TensorInfo, TensorSource
from accel.common import outputs
from accel.common.errors import ConfigurationError, did_you_mean, some_of
from accel.common.files import staging_path, writing_to

logger = logging.getLogger(__name__)

_TORCH_SUFFIXES = (".pt", ".th", ".pth", ".bin")
_SUFFIXES = (".safetensors", *_TORCH_SUFFIXES)


def consolidate(
    saved: Saved,
    output: Path,
    dtype: torch.dtype | None = None,
    with_optimizer: bool = False,
    progress: Callable[[int], Advance] = lambda total: lambda size: None,
    sources: Sequence[outputs.Location] = (),
) -> None:
    """`dtype` applies to floating-point weights. `progress` is told the total bytes, and returns what to advance.

    `sources` are what `saved` was opened from, none of which is ever replaced.
    """
    suffix = output.suffix.lower()
    output = _claim(output, suffix, [*sources, saved.weights.origin])
    weights = _cast(saved.weights, dtype) if dtype else saved.weights
    moments, groups = _optimizer_state(saved) if with_optimizer else (TensorSource("", Catalog(), {}), None)

    # Only a single safetensors file holds a tied tensor once for each name.
    names = weights.catalog.names() if suffix == ".safetensors" else weights.catalog.tensors
    total = sum(weights.catalog[name].nbytes for name in names)
    advance = progress(total + sum(info.nbytes for info in moments.catalog.tensors.values()))

    metadata = {f"{OPTIMIZER}param_groups": json.dumps(groups)} if groups else {}
    if saved.extra_state and suffix not in _TORCH_SUFFIXES:
        logger.warning(
            "Left out, since safetensors holds only tensors: %s. A .pt file keeps them.", some_of(saved.extra_state)
        )
    with writing_to(output):
        if suffix == ".safetensors":
            write_safetensors(output, weights | moments, advance, metadata | {outputs.WEIGHTS_MARK: "1"})
        elif suffix in _TORCH_SUFFIXES:
            extra = saved.extra_state | ({f"{OPTIMIZER}param_groups": groups} if groups else {})
            write_torch(output, weights | moments, advance, extra)
        else:
            staging = staging_path(output.resolve())
            staging.mkdir()
            try:
                own = as_pretrained(weights, saved.huggingface_files) if saved.huggingface_files else weights
                write_huggingface(staging, own, advance, saved.huggingface_files)
                if with_optimizer:
                    write_safetensors(staging / "optimizer.safetensors", moments, advance, metadata)
                outputs.replace_export(output, staging)
            finally:
                shutil.rmtree(staging, ignore_errors=True)


def _claim(output: Path, suffix: str, inputs: Sequence[outputs.Location]) -> Path:
    """Where to write."""
    if suffix in _SUFFIXES:
        return outputs.claim(output, outputs.WEIGHTS, inputs)
    if not output.is_dir() and (output.exists() or suffix[1:].isalpha()):
        raise ConfigurationError(
            f"{output}: the output must end in .safetensors, .pt or .th, "
            f"or be a folder (make it first, if its name has a dot).{did_you_mean(suffix, _SUFFIXES)}"
        )
    outputs.claim_folder(output, inputs)
    return output


def _cast(source: TensorSource, dtype: torch.dtype) -> TensorSource:
    tensors = {
        name: TensorInfo(info.shape, dtype) if info.dtype.is_floating_point else info
        for name, info in source.catalog.tensors.items()
    }
    return TensorSource(source.origin, Catalog(tensors, source.catalog.ties), source.pieces)


def _optimizer_state(saved: Saved) -> tuple[TensorSource, Any]:
    """The optimizer's tensors as `optimizer/<parameter>/<key>`, and its parameter groups."""
    moments = saved.optimizer or TensorSource("", Catalog(), {})
    groups = None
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
    return moments.renamed(lambda name: OPTIMIZER + name), groups
