"""Deferred, sharded initialisation: holding a model's parameters in shards while the rest of it is being built.

A backend can shard properly only when it sees the whole model: its names, its ties, what is frozen. Until then each
rank keeps its share of every parameter that went through `wrap_module`, and the parameter keeps only its shape.
"""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import nn

from accel.checkpoint.tensors import (
    Fetch,
    StoredPiece,
    TensorInfo,
    TensorSource,
    even_share,
    shape_only,
    whole,
)
from accel.common.devices import META
from accel.common.errors import STALE_PARAMETER, ConfigurationError
from accel.common.ranks import Ranks
from accel.parallel.state.gradients import broadcast_from_first
from accel.transforms.probe import METADATA, function_name, sets_requires_grad


class DeferredParameter(nn.Parameter):
    """Answers questions about its shape, and refuses any use of its values."""

    refusal = (
        "A parameter was used (by '{name}') after its module went through wrap_module, which has sharded it. "
        "Initialise, load and cast a module before wrap_module; or don't call it, and let auto_wrap find the blocks."
    )

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function_name(function)
        if name == "__set__":
            name = function.__self__.__name__  # type: ignore[attr-defined]
        if name not in METADATA and not sets_requires_grad(function):
            raise ConfigurationError(cls.refusal.format(name=name))
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DeferredParameter(shape={tuple(self.shape)})"


class _RetiredParameter(DeferredParameter):
    refusal = STALE_PARAMETER


def retire(parameters: Iterable[nn.Parameter]) -> None:
    """Free parameters that shards have replaced. Any later use of one raises an error that says so."""
    for parameter in parameters:
        parameter.data = parameter.data.new_empty(0)
        parameter.__class__ = _RetiredParameter


class LoadsWeights(Protocol):
    def load_weights(self, source: TensorSource, strict: bool = True) -> object: ...


class DeferredShards:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._shares: dict[nn.Parameter, torch.Tensor] = {}
        self._unread: dict[nn.Parameter, tuple[TensorInfo, Fetch]] = {}
        self._to_fill: dict[str, tuple[TensorInfo, Fetch]] = {}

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
                parameter.__class__ = DeferredParameter

    def defer(self, parameter: nn.Parameter, fetch: Fetch | None = None) -> None:
        """Leave values that every rank has unread until `fill`: those of `fetch`, or else the parameter's own.

        The parameter becomes float32. One that is given another type before `restore` is read in that type.
        """
        fetch = fetch or StoredPiece.in_memory(whole(parameter.shape), parameter.data).fetch
        self._unread[parameter] = TensorInfo.of(parameter), fetch
        parameter.data = shape_only(parameter.shape, torch.float32)

    def unseal(self, model: nn.Module) -> None:
        """Make the parameters ordinary objects again, for the backend to work on. Their values come with `restore`."""
        present = set(model.parameters())
        self._to_fill = {name: self._unread[p] for name, p in model.named_parameters() if p in self._unread}
        for parameter in list(self._shares):
            parameter.__class__ = nn.Parameter
            if parameter not in present:  # replaced since, as by tying
                del self._shares[parameter]

    def restore(self, parameters: Iterable[nn.Parameter], keep: bool = True) -> None:
        """Collective. Give each parameter the first rank's values, on the device; without `keep`, only its shape."""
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
            parameter.data = values if keep else shape_only(values.shape, values.dtype)

    def fill(self, wrapped: LoadsWeights) -> None:
        """After sharding, read this rank's part of each deferred parameter, which `restore` left without values."""
        unread, self._to_fill = self._to_fill, {}
        if unread:
            tensors = {name: info for name, (info, _) in unread.items()}
            source = TensorSource.computed("The pretrained model", tensors, lambda name: unread[name][1])
            wrapped.load_weights(source, strict=False)

    def _gather(self, share: torch.Tensor) -> torch.Tensor:
        size = Ranks().size
        if size == 1 or not share.numel():
            return share
        gathered = share.new_empty(size, share.numel())
        dist.all_gather(list(gathered), share)
        return gathered.view(-1)
