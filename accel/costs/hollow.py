"""Running a model whose weights have no values, in no memory and next to no time.

The weights are swapped for torch's fake tensors, and so is all that is computed from them. The batch stays real, and so
does what follows from it alone: masks, positions, the places of targets. A model may therefore branch on its batch, or
size a tensor by it, as it does in training.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from accel.common import devices

_MOST_REAL_ELEMENTS = 1 << 22


class Hollow:
    """Makes tensors without values, and runs operations on any mix of them and real ones."""

    def __init__(self) -> None:
        self._mode = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)

    def like(self, tensor: torch.Tensor) -> torch.Tensor:
        shape = tensor.shape
        dtype = tensor.dtype
        with self._mode:
            return torch.empty(shape, dtype=dtype, device=devices.HOST)

    @contextmanager
    def standing_in(self, model: nn.Module) -> Iterator[dict[nn.Parameter, torch.Tensor]]:
        """Give the model hollow weights, and yield them by the real ones. Attributes set meanwhile are undone."""
        weights = {weight: self.like(weight).requires_grad_(weight.requires_grad) for weight in model.parameters()}
        attributes = {module: dict(vars(module)) for module in model.modules()}
        try:
            for module in attributes:
                own = {name: None if weight is None else weights[weight] for name, weight in module._parameters.items()}
                vars(module)["_parameters"] = own
                vars(module)["_buffers"] = tree_map_only(torch.Tensor, self._copy_of_buffer, dict(module._buffers))
            yield weights
        finally:
            for module, before in attributes.items():
                vars(module).clear()
                vars(module).update(before)

    def run(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For a dispatch mode to call in place of the operation."""
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if any(map(_is_on_meta, tensors)):  # a plain attribute of a model that was built without memory
            args, kwargs = tree_map_only(_is_on_meta, self.like, (args, kwargs))
        elif not any(map(is_hollow, tensors)):
            return self._run_on_real(operation, args, kwargs)

        if operation is torch.ops.aten._local_scalar_dense.default:  # mostly a check for a fault, or a number to log
            return torch.zeros((), dtype=args[0].dtype).item()
        result = operation(*args, **kwargs)
        if operation is torch.ops.aten.topk.default:
            return result[0], _even_choices(args[0], result[1], args[2] if len(args) > 2 else -1)
        return result

    def _run_on_real(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A large result, such as the mask of a long row, is left hollow."""
        if not operation.is_view and not operation._schema.is_mutable:
            with suppress(RuntimeError), self._mode:  # it raises if the result's size depends on values
                result = operation(*args, **kwargs)
                if isinstance(result, torch.Tensor) and result.numel() > _MOST_REAL_ELEMENTS:
                    return result
        return operation(*args, **kwargs)

    def _copy_of_buffer(self, buffer: torch.Tensor) -> torch.Tensor:
        if buffer.is_meta or buffer.is_floating_point():
            return self.like(buffer)
        return buffer.to(devices.HOST, copy=True)  # its values may be indices


class FusedAttention(TorchFunctionMode):
    """A hollow pass takes the host's kernels. An accelerator's attention keeps no scores even if it has dropout."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if function is torch.nn.functional.scaled_dot_product_attention:
            kwargs.pop("dropout_p", None)
            args = [0.0 if place == 4 else argument for place, argument in enumerate(args)]
        return function(*args, **kwargs)


def is_hollow(tensor: Any) -> bool:
    return isinstance(tensor, FakeTensor)


def _is_on_meta(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and not is_hollow(leaf) and leaf.is_meta


def _even_choices(scores: torch.Tensor, chosen: torch.Tensor, dim: int) -> torch.Tensor:
    """Real indices in place of hollow ones. A mixture sizes its work by them, and so gives each expert the same."""
    return torch.arange(chosen.numel()).remainder(scores.shape[dim]).view(chosen.shape)
