"""What one pass of a model, or of a part of it, costs: measured by running it, or estimated by counting."""

import math
from collections.abc import Callable, Iterable, Sequence
from statistics import median
from typing import Any, NamedTuple, TypeVar

import torch

from accel.common import devices
from accel.costs.rates import LAYER_SECONDS, Rates
from accel.costs.timing import Laps

T = TypeVar("T")
Forward = Callable[[], Sequence[torch.Tensor]]

_REPEATS = 3


class PassSeconds(NamedTuple):
    forward: float
    backward: float


def time_passes(forward: Forward, device: torch.device) -> PassSeconds:
    forwards = Laps(device)
    backwards = Laps(device)
    for _ in range(_REPEATS):
        with forwards.timing():
            outputs = forward()
        roots = [output for output in outputs if output.grad_fn]
        gradients = [torch.full_like(root, 1e-3) for root in roots]
        with backwards.timing():
            torch.autograd.backward(roots, gradients)

    # All backward passes but the first add to existing gradients, as those of microbatches do.
    return PassSeconds(median(forwards.seconds()), median(backwards.seconds()[1:]))


def estimate_passes(forward: Forward, moved_bytes: int, rates: Rates) -> PassSeconds:
    """From a count of the operations. `forward` may run on tensors that have no data."""
    from torch.utils.flop_counter import FlopCounterMode

    uncounted = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops}
    with FlopCounterMode(display=False, custom_mapping=uncounted) as counter:
        outputs = forward()

    traffic = 2 * moved_bytes  # read, and written
    seconds = rates.seconds(_known(counter.get_total_flops()), traffic) + LAYER_SECONDS
    has_backward_pass = any(output.grad_fn for output in outputs)
    return PassSeconds(seconds, 2 * seconds if has_backward_pass else 0.0)


def with_activation_bytes(forward: Callable[[], T], weights: Iterable[torch.Tensor]) -> tuple[T, int]:
    """The pass's result, and the bytes other than weights that it keeps for a backward pass, which can't follow."""
    kept: set[torch.UntypedStorage] = set()

    def note(tensor: torch.Tensor) -> torch.Tensor:
        kept.add(tensor.untyped_storage())
        return tensor.detach()  # or it would keep its own graph alive

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        result = forward()

    activations = kept - {weight.untyped_storage() for weight in weights}
    return result, sum(_known(storage.nbytes()) for storage in activations)


def time_memory(device: torch.device, weight_bytes: int) -> float:
    """The seconds that an update in place takes for each byte. It takes no more memory than a real one would."""
    beyond_the_cache = (16 if devices.is_host(device) else 64) << 20
    elements = max(min(weight_bytes, beyond_the_cache) // 4, 1)
    weights, gradients = torch.zeros(2, elements, device=device)
    laps = Laps(device)
    for _ in range(_REPEATS):
        with laps.timing():
            weights.add_(gradients)
    return min(laps.seconds()) / weights.nbytes


def update_seconds(trainable_bytes: Any, optimizer_states: int, seconds_per_byte: float) -> Any:
    """An optimizer step reads the gradient twice, and reads and writes the weight and each state."""
    return trainable_bytes * (2 + optimizer_states) * seconds_per_byte


def _attention_flops(query: Sequence[int], key: Sequence[int], *args: Any, **kwargs: Any) -> int:
    """Two products. Both shapes are (rows, heads, length, head size)."""
    return 4 * math.prod(query) * key[-2]


def _known(size: Any) -> int:
    """A size that depends on the batch's values counts as nothing in an estimate."""
    return size if isinstance(size, int) else 0
