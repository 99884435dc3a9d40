"""Context parallelism: ranks that get the same rows, and each compute a slice of their tokens.

The model does the slicing, through the `TokenSplit` that it is handed here. Every rank's model is called with whole
rows and returns their whole loss, and the mean of the ranks' gradients is that of one process.
"""

import inspect
import logging
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from accel.common import devices
from accel.common.errors import ConfigurationError
from accel.data.microbatches import to_device
from accel.parallel.collectives import Peers
from accel.parallel.rank_mesh import RankMesh
from accel.parallel.sharded_model import ShardedWrappedModel
from accel.parallel.spans.split import TokenSplit
from accel.parallel.split_check import compare_passes
from accel.transforms.module_state import overridden

logger = logging.getLogger(__name__)


_PLACE = "distributed.ddp_accelerator.context_parallel"


class ContextSplit:
    """Until `start`, the model runs whole rows."""

    def __init__(self, model: Any, size: int, tensor_parallel: int = 1) -> None:
        """Refuses what doesn't fit. It sends nothing."""
        self._name = type(model).__name__
        if not hasattr(model, "split_tokens"):
            raise ConfigurationError(
                f"{_PLACE}: {self._name} doesn't say how ranks can share a row. Give it a method `split_tokens`."
            )
        _check_heads(model, size, tensor_parallel)
        self._split = TokenSplit(size)
        self._device = devices.HOST
        model.split_tokens(self._split)
        self._has_warned = False
        self._fields = list(inspect.signature(type(model).forward).parameters)[1:]
        if "packed" in self._fields:
            model.register_forward_pre_hook(self._pack, with_kwargs=True)

    def start(self, mesh: RankMesh, device: torch.device) -> None:
        """Collective. From now on the model runs slices."""
        self._device = device
        self._split.peers = Peers(mesh.process_group("context"), mesh.index("context"), mesh.context)

    def suspended(self) -> AbstractContextManager[None]:
        """Have the model run whole rows, and send nothing."""
        return overridden({(self._split, "peers"): None})

    def check(self, wrapped: ShardedWrappedModel, batch: Mapping[str, Any], args: tuple[Any, ...] = ()) -> None:
        """Collective. Refuse a model that computes something else on slices than on whole rows."""
        comparison = compare_passes(wrapped, args, batch, self.suspended, nullcontext)
        if comparison.differs:
            raise ConfigurationError(
                f"{_PLACE}: {self._name} computes something else on slices of a row than on the whole: {comparison}. "
                "That is so where a layer mixes tokens outside attention, as a recurrent or convolutional one does, or "
                "counts their positions itself. Set it to 1, and save memory by activation_checkpointing."
            )

    @torch.compiler.disable
    def _pack(self, model: Any, args: tuple[Any, ...], batch: dict[str, Any]) -> Any:
        """Pack the batch if a hand-written loop hasn't: the model slices only a batch that it has packed."""
        if self._split.peers is None:
            return None
        batch = dict(zip(self._fields, args, strict=False)) | batch
        if batch.get("packed") is None:
            given = {name: value for name, value in batch.items() if value is not None}
            on_host = {
                name: value.to(devices.HOST) if torch.is_tensor(value) else value for name, value in given.items()
            }
            batch = to_device(model.pack_microbatch(on_host), self._device)
        if "joined" not in batch.get("packed", ()) and torch.is_grad_enabled() and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Each rank computes the whole of a microbatch that has no target, or whose padding is not all on the "
                "right. The result is the same, but context_parallel saves no memory on it."
            )
        return (), batch


def _check_heads(model: Any, size: int, tensor_parallel: int) -> None:
    counts = model.tensor_parallel_counts() if hasattr(model, "tensor_parallel_counts") else {}
    for noun, heads in counts.items():
        own_heads = heads // tensor_parallel
        if not noun.startswith("attention heads") or heads % tensor_parallel or own_heads % size == 0:
            continue
        sizes = ", ".join(str(fitting) for fitting in range(1, own_heads + 1) if own_heads % fitting == 0)
        left = f" that tensor_parallel ({tensor_parallel}) leaves each rank" if tensor_parallel > 1 else ""
        raise ConfigurationError(f"{_PLACE}: {size} doesn't divide the {own_heads} {noun}{left}. These do: {sizes}.")
