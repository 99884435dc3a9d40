"""Gradient norms, clipping, all-reduce, loss scaling and unused parameters, however gradients are spread over ranks."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from accel.common import devices
from accel.common.ranks import Ranks

_BUCKET_BYTES = 16 << 20
_NORM_ROW = 8192


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's data of a tensor that may be a DTensor, detached."""
    return getattr(tensor, "_local_tensor", tensor).detach()


def elements(parameter: torch.Tensor) -> torch.Tensor:
    """Return this rank's elements of a parameter's gradient, to read or to change in place."""
    assert parameter.grad is not None
    if not parameter.grad.is_sparse:
        return local(parameter.grad)
    parameter.grad = parameter.grad.coalesce()  # until then an element may be the sum of several entries
    return parameter.grad._values()


def squared_norm(gradients: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    """Return the sum of all squares, in float64, on `device`."""
    dense = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
    if not dense:
        return torch.zeros((), dtype=torch.float64, device=device)
    norms = _norms_by_row(dense) if devices.is_host(dense[0].device) else torch.stack(torch._foreach_norm(dense))
    return norms.double().square().sum().to(device)


def _norms_by_row(gradients: Sequence[torch.Tensor]) -> torch.Tensor:
    """On the CPU, torch's float32 norm of millions of elements is off by 1e-3. Row by row it is exact, and as fast."""
    norms = [torch.zeros(1)]
    for gradient in gradients:
        flat = gradient.reshape(-1)
        cut = flat.numel() - flat.numel() % _NORM_ROW
        full_rows = flat[:cut].view(-1, _NORM_ROW)  # (rows, _NORM_ROW)
        last_row = flat[None, cut:]  # (1, what is left)
        norms += [torch.linalg.vector_norm(rows, dim=1) for rows in (full_rows, last_row) if rows.numel()]
    return torch.cat(norms)


def clip_(gradients: Sequence[torch.Tensor], norm: torch.Tensor, max_norm: float) -> None:
    """Scale as `torch.nn.utils.clip_grad_norm_` does."""
    if not gradients or max_norm == float("inf"):
        return
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0).to(gradients[0].device)
    # On a device, looking at the factor would cost more than multiplying by 1.
    if not (devices.is_host(factor.device) and factor == 1):
        torch._foreach_mul_(list(gradients), factor)


def clamp_(gradients: Sequence[torch.Tensor], limit: float) -> None:
    for gradient in gradients:
        gradient.clamp_(-limit, limit)


def all_reduce_gradients(
    parameters: Iterable[torch.Tensor],
    group: dist.ProcessGroup | None = None,
    divisor: int | None = None,
    host_group: dist.ProcessGroup | None = None,
) -> None:
    """Collective. Sum the gradients over the group and divide, by default by its size.

    One that no rank has stays `None`. The ranks agree on those through `host_group`, a group of the same ranks that
    sends the host's tensors; without it, a `group` that sends a device's makes them wait for their devices.
    """
    ranks = Ranks(host_group or group)
    parameters = [parameter for parameter in parameters if parameter.requires_grad]
    if ranks.size == 1 or not parameters:
        return

    holder_counts = ranks.sum([parameter.grad is not None for parameter in parameters])
    gradients = []
    for parameter, holders in zip(parameters, holder_counts, strict=True):
        if holders:
            if parameter.grad is None or parameter.grad.is_sparse:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            gradients.append(local(parameter.grad))

    def reduce(flat: torch.Tensor) -> None:
        is_offloaded = host_group is not None and devices.is_host(flat.device)
        dist.all_reduce(flat, group=host_group if is_offloaded else group)
        flat.div_(divisor or ranks.size)

    in_buckets(gradients, reduce)


def broadcast_from_first(
    tensors: Iterable[torch.Tensor], group: dist.ProcessGroup | None = None, source: int = 0
) -> None:
    """Collective. Give every rank the values of the group's first rank, or of its rank number `source`."""

    def broadcast(flat: torch.Tensor) -> None:
        dist.broadcast(flat.view(torch.uint8), group=group, group_src=source)  # not every backend sends every type

    if dist.is_initialized() and dist.get_world_size(group) > 1:
        in_buckets([tensor.data for tensor in tensors], broadcast)


def in_buckets(tensors: Sequence[torch.Tensor], change: Callable[[torch.Tensor], Any]) -> None:
    """Apply an in-place collective to the tensors, joining small ones."""
    for bucket in _buckets(tensors):
        if len(bucket) == 1 and bucket[0].is_contiguous():
            change(bucket[0].view(-1))
            continue
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
        change(flat)
        for tensor, part in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
            tensor.copy_(part.view_as(tensor))


def _buckets(tensors: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    bucket: list[torch.Tensor] = []
    size = 0
    for tensor in filter(torch.numel, tensors):
        if bucket and (size + tensor.nbytes > _BUCKET_BYTES or tensor.dtype != bucket[0].dtype):
            yield bucket
            bucket = []
            size = 0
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
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        gradients = [elements(parameter) for parameter in parameters if parameter.grad is not None]
        gradients = [gradient for gradient in gradients if gradient.numel()]

        # Offloaded gradients are on the host, while the scale is on the device.
        place = gradients[0].device if gradients else self._home
        found = torch.zeros((), device=place)
        for dtype in {gradient.dtype for gradient in gradients}:
            of_this_type = [gradient for gradient in gradients if gradient.dtype == dtype]
            torch._amp_foreach_non_finite_check_and_unscale_(of_this_type, found, inv_scale.to(place))

        found = found.to(self._home)
        if dist.is_initialized() and dist.get_world_size() > 1:
            dist.all_reduce(found, dist.ReduceOp.MAX)
        return {self._home: found}


# Tracking which parameters a step has used on any rank.
#
# One process leaves a parameter that a step doesn't use without a gradient, and the optimizer then skips it: no decay,
# no momentum. Ranks must all send the same gradients, so each sends zeros for what it hasn't used. Afterwards they
# agree, on the host, on the parameters that none of them used, and take those zeros away again.


class Usage:
    def __init__(self, names: Iterable[str], ranks: Ranks | None = None) -> None:
        """All of the `ranks`, by default the job's, give the same names in the same order."""
        self._ranks = ranks
        self._names = list(names)
        self._used: set[str] = set()
        self._is_counting = True

    def note(self, name: str) -> None:
        if self._is_counting:
            self._used.add(name)

    def forget(self) -> None:
        self._used.clear()

    @contextmanager
    def counting(self, counts: bool) -> Iterator[None]:
        """Record uses only if `counts`. Those of a dummy microbatch (a filler) don't count."""
        before = self._is_counting
        self._is_counting = counts
        try:
            yield
        finally:
            self._is_counting = before

    def unused(self) -> list[str]:
        """Collective. Return the names that no rank has noted since the last call."""
        is_used = [name in self._used for name in self._names]
        self.forget()
        ranks = self._ranks or Ranks()
        if ranks.size > 1 and is_used:
            flags = torch.tensor(is_used, dtype=torch.uint8, device=devices.collective_device(ranks.group))
            dist.all_reduce(flags, dist.ReduceOp.MAX, ranks.group)
            is_used = flags.tolist()
        return [name for name, flag in zip(self._names, is_used, strict=True) if not flag]

    @contextmanager
    def dropping_unused(self, parameters: Mapping[str, torch.Tensor]) -> Iterator[None]:
        """Collective. Around a step: a parameter that no rank uses in it gets no gradient from it."""
        self._used = {name for name, parameter in parameters.items() if parameter.grad is not None}
        yield
        for name in self.unused():
            parameters[name].grad = None
