"""Norms, averages and loss scaling that come out the same however the gradients are spread over ranks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from accel.common import devices
from accel.common.ranks import Ranks

_BUCKET_BYTES = 16 << 20
_NORM_ROW = 8192


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's data of a tensor that may be a DTensor, outside autograd."""
    return getattr(tensor, "_local_tensor", tensor).detach()


def squared_norm(gradients: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    """The sum of all squares, in float64."""
    dense = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
    if not dense:
        return torch.zeros((), dtype=torch.float64, device=device)
    if not devices.is_host(device):
        return torch.stack([norm.double() for norm in torch._foreach_norm(dense)]).square().sum()
    # On the CPU, torch's float32 norm of millions of elements is off by 1e-3. Row by row it is exact, and as fast.
    norms = []
    for flat in (gradient.reshape(-1) for gradient in dense):
        cut = flat.numel() - flat.numel() % _NORM_ROW
        for rows in filter(torch.numel, (flat[:cut].view(-1, _NORM_ROW), flat[None, cut:])):
            norms.append(torch.linalg.vector_norm(rows, dim=1))
    return torch.cat([torch.zeros(1), *norms]).double().square().sum()


def clip_(gradients: Sequence[torch.Tensor], norm: torch.Tensor, max_norm: float) -> None:
    """Scale as `torch.nn.utils.clip_grad_norm_` does."""
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    if gradients and max_norm != float("inf") and not (devices.is_host(norm.device) and factor == 1):
        torch._foreach_mul_(list(gradients), factor)


def clamp_(gradients: Sequence[torch.Tensor], limit: float) -> None:
    for gradient in gradients:
        gradient.clamp_(-limit, limit)


def all_reduce_gradients(
    parameters: Iterable[torch.Tensor], group: dist.ProcessGroup | None = None, divisor: int | None = None
) -> None:
    """Collective. Sum the gradients over the group and divide, by default by its size.

    One that no rank has stays `None`.
    """
    ranks, parameters = Ranks(group), [parameter for parameter in parameters if parameter.requires_grad]
    if ranks.size == 1 or not parameters:
        return
    gradients = []
    for parameter, holders in zip(parameters, ranks.sum([p.grad is not None for p in parameters]), strict=True):
        if holders:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            gradients.append(parameter.grad)

    def reduce(flat: torch.Tensor) -> None:
        dist.all_reduce(flat, group=group)
        flat.div_(divisor or ranks.size)

    in_buckets(gradients, reduce)


def broadcast_from_first(tensors: Iterable[torch.Tensor], group: dist.ProcessGroup | None = None) -> None:
    """Collective. Give every rank the first rank's values."""
    if dist.is_initialized() and dist.get_world_size(group) > 1:
        in_buckets(
            [t.data for t in tensors], lambda flat: dist.broadcast(flat.view(torch.uint8), group=group, group_src=0)
        )


def in_buckets(tensors: Sequence[torch.Tensor], change: Callable[[torch.Tensor], Any]) -> None:
    """Apply an in-place collective to the tensors, joining small ones."""
    for bucket in _buckets(tensors):
        if len(bucket) == 1 and bucket[0].is_contiguous():
            change(bucket[0].view(-1))
            continue
        change(flat := torch.cat([tensor.reshape(-1) for tensor in bucket]))
        for tensor, part in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
            tensor.copy_(part.view_as(tensor))


def _buckets(tensors: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    bucket: list[torch.Tensor] = []
    size = 0
    for tensor in filter(torch.numel, tensors):
        if bucket and (size + tensor.nbytes > _BUCKET_BYTES or tensor.dtype != bucket[0].dtype):
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.nbytes
    if bucket:
        yield bucket


class AgreeingGradScaler(torch.amp.GradScaler):
    """An overflow on one rank skips the step, and lowers the scale, on all. Unscaling is collective."""

    def __init__(self, device: torch.device, **options: Any) -> None:
        super().__init__(device.type, **options)
        self._home = device

    def _unscale_grads_(
        self, optimizer: torch.optim.Optimizer, inv_scale: torch.Tensor, found_inf: torch.Tensor, allow_fp16: bool
    ) -> dict[torch.device, torch.Tensor]:
        found = torch.zeros((), device=self._home)
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        gradients = [local(parameter.grad) for parameter in parameters if parameter.grad is not None]
        for dtype in {gradient.dtype for gradient in gradients}:
            values = [g._values() if g.is_sparse else g for g in gradients if g.dtype == dtype and g.numel()]
            if values:
                torch._amp_foreach_non_finite_check_and_unscale_(values, found, inv_scale.to(self._home))
        return {self._home: found.fill_(Ranks().any(bool(found)))}
