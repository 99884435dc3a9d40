"""Holding a model's parameters in shards while the rest of it is still being built.

A backend can shard properly only when it sees the whole model: its names, its ties, what is frozen. Until then each
rank keeps its share of every parameter that went through `wrap_module`, and the parameter keeps only its shape.
"""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import nn

from accel.checkpoint.regions import even_share
from accel.checkpoint.tensors import TensorSource
from accel.common.devices import HOST, META
from accel.common.errors import STALE_PARAMETER, ConfigurationError
from accel.common.ranks import Ranks
from accel.parallel.state.gradients import broadcast_from_first

_HARMLESS = {
    "shape", "dtype", "device", "layout", "ndim", "nbytes", "requires_grad", "is_leaf", "grad", "grad_fn", "is_meta",
    "is_sparse", "size", "numel", "nelement", "dim", "element_size", "requires_grad_", "is_floating_point",
    "is_complex", "__len__", "__hash__",
}  # fmt: skip


class StashedParameter(nn.Parameter):
    """Answers questions about its shape, and refuses any use of its values."""

    refusal = (
        "A parameter was used (by '{name}') after its module went through wrap_module, which has sharded it. "
        "Initialise, load and cast a module before wrap_module; or don't call it, and let auto_wrap find the blocks."
    )

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        name = function.__self__.__name__ if name in ("__get__", "__set__") else name  # type: ignore[attr-defined]
        if name not in _HARMLESS:
            raise ConfigurationError(cls.refusal.format(name=name))
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StashedParameter(shape={tuple(self.shape)})"


class _RetiredParameter(StashedParameter):
    refusal = STALE_PARAMETER


def retire(parameters: Iterable[nn.Parameter]) -> None:
    """Free parameters that shards have replaced. Whoever still holds one is told so on using it."""
    for parameter in parameters:
        parameter.data = parameter.data.new_empty(0)
        parameter.__class__ = _RetiredParameter


class LoadsWeights(Protocol):
    def load_weights(self, source: TensorSource, strict: bool = True) -> object: ...


class Stash:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._shares: dict[nn.Parameter, torch.Tensor] = {}
        self._mapped: dict[str, torch.Tensor] = {}
        self._unread: dict[nn.Parameter, torch.Tensor] = {}

    def add(self, module: nn.Module) -> None:
        """Collective. Keep this rank's share of the first rank's values."""
        ranks = Ranks()
        for parameter in module.parameters():
            if type(parameter) is nn.Parameter and not parameter.is_meta and parameter not in self._unread:
                flat = parameter.data.to(self._device).reshape(-1)
                broadcast_from_first([flat])
                share = even_share(flat.numel(), ranks.rank, ranks.size)
                # Padded to the size of the first rank's share, since a gather takes equal parts.
                self._shares[parameter] = flat.new_zeros(even_share(flat.numel(), 0, ranks.size).numel)
                self._shares[parameter][: share.numel] = flat[share.start : share.stop]
                parameter.data = parameter.data.new_zeros(()).expand(parameter.shape)
                parameter.__class__ = StashedParameter

    def defer(self, module: nn.Module) -> None:
        """For values that every rank has, such as a file's mapped into memory: leave them unread until `fill`.

        The parameters become float32. One that is given another type before `restore` is read in that type.
        """
        for parameter in module.parameters():
            self._unread[parameter] = parameter.data
            parameter.data = _shape_only(parameter.shape, torch.float32)

    def unseal(self, model: nn.Module) -> None:
        """Make the parameters ordinary objects again, for the backend to work on. Their values come with `restore`."""
        present = set(model.parameters())
        self._mapped = {name: self._unread[p] for name, p in model.named_parameters() if p in self._unread}
        for parameter in list(self._shares):
            parameter.__class__ = nn.Parameter
            if parameter not in present:  # replaced since, as by tying
                del self._shares[parameter]

    def restore(self, parameters: Iterable[nn.Parameter], keep: bool = True) -> None:
        """Collective. Give each parameter the first rank's values, on the device; without `keep`, only help others."""
        for parameter in parameters:
            if parameter in self._unread:
                del self._unread[parameter]
                values = torch.empty(parameter.shape, dtype=parameter.dtype, device=self._device if keep else META)
            elif parameter in self._shares:
                values = self._gather(self._shares.pop(parameter))[: parameter.numel()].view(parameter.shape)
            else:
                values = parameter.data.to(self._device).contiguous()
                broadcast_from_first([values])
            if keep and values.untyped_storage().nbytes() != values.nbytes:
                values = values.clone()  # FairScale frees the whole storage, which cuDNN shares among a layer's weights
            parameter.data = values if keep else _shape_only(values.shape, values.dtype)

    def fill(self, wrapped: LoadsWeights) -> None:
        """After sharding, read this rank's part of each deferred parameter, which `restore` left without values."""
        if self._mapped:
            wrapped.load_weights(TensorSource.of_state_dict(self._mapped, "The pretrained model"), strict=False)
            self._mapped = {}

    def _gather(self, share: torch.Tensor) -> torch.Tensor:
        size = Ranks().size
        if size == 1 or not share.numel():
            return share
        gathered = share.new_empty(size, share.numel())
        dist.all_gather(list(gathered), share)
        return gathered.view(-1)


def _shape_only(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    """Takes the memory of one element."""
    return torch.zeros((), dtype=dtype, device=HOST).expand(shape)
