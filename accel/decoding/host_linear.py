"""Linear layers on the CPU, for the few rows of a decoding step.

For float32 torch calls its BLAS, which first copies the whole weight into a layout of its own. With few rows that takes
as long as the product. oneDNN reads the weight where it lies.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from accel.common import devices
from accel.transforms.patching import Forward, Patch, is_patched, patched

_SMALLEST_WEIGHT = 2**16


@contextmanager
def fast_linear_layers(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Have the model's large linear layers multiply by oneDNN. No gradient passes through them in the block."""
    has_kernel = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    is_wanted = has_kernel and torch.backends.mkldnn.enabled
    is_of_use = devices.has_host_kernels(device) and is_wanted and not devices.autocast_dtype(device)
    with ExitStack() as patches:
        for layer in model.modules() if is_of_use else ():
            is_plain = type(layer).forward is nn.Linear.forward and not is_patched(layer, Patch.WEIGHT_GRADIENTS)
            if is_plain and layer.in_features * layer.out_features >= _SMALLEST_WEIGHT:  # type: ignore[operator]
                patches.enter_context(patched(layer, Patch.WEIGHTS, partial(partial, _linear, layer)))
        yield


def _linear(layer: Any, forward: Forward, input: Tensor) -> Tensor:
    weight = layer.weight
    is_dense = type(weight) in (Tensor, nn.Parameter) and type(input) is Tensor and input.numel() > 0
    if is_dense and weight.dtype == input.dtype == torch.float32 and weight.is_contiguous():
        return torch.ops.mkldnn._linear_pointwise(input, weight, layer.bias, "none", [], "")
    return forward(input)
