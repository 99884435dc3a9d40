"""Saving and loading an optimizer's state by parameter name, so that it can be resharded between any two layouts."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from accel.checkpoint.manifest import GROUP_OF, GROUPS, OPTIMIZER
from accel.checkpoint.state import CheckpointState, StateReader
from accel.checkpoint.tensors import Catalog, StoredPiece, TensorInfo, TensorSource, whole
from accel.common.errors import CheckpointError, ConfigurationError
from accel.parallel.state.shards import Shard

SCALARS = {"step", "eta", "mu", "mu_product"}  # these have a scalar parameter's shape, but not its layout
_OF_THIS_PROCESS = {"params", "param_names", "fused", "foreach", "capturable", "differentiable"}


def save_optimizer(
    state: CheckpointState,
    optimizer: torch.optim.Optimizer,
    shards: Sequence[Shard],
    catalog: Catalog,
    state_of: Callable[[Shard], Mapping[str, Any]] | None = None,
) -> None:
    """Add this rank's part of the optimizer's state to `state`.

    `state_of` gives a shard's entries, if they are not just those of its holder.
    """
    by_holder = _by_holder(shards)
    state.add_value(GROUPS, [_options(group) for group in optimizer.param_groups])
    for index, group in enumerate(optimizer.param_groups):
        for parameter in group["params"]:
            if id(parameter) not in by_holder:
                raise ConfigurationError("The optimizer holds a parameter that is not in the wrapped model's state.")
            for shard in by_holder[id(parameter)]:
                if shard.owned:
                    state.add_value(GROUP_OF + shard.name, index)
                    entries = state_of(shard) if state_of else optimizer.state.get(shard.holder, {})
                    _save_entries(state, type(optimizer).__name__, entries, shard, catalog[shard.name])


def _save_entries(
    state: CheckpointState, optimizer_name: str, entries: Mapping[str, Any], shard: Shard, info: TensorInfo
) -> None:
    """Entries that are laid out like the parameter become pieces. The others, such as the step, are saved whole."""
    others = {}
    for key, value in entries.items():
        if is_elementwise(key, value, shard.holder):
            stored = TensorInfo(info.shape, value.dtype)
            state.add_piece(f"{OPTIMIZER}{shard.name}/{key}", stored, shard.region, shard.view(value.to_dense()))
        else:
            others[key] = value

    is_partial = shard.region.numel < info.numel
    if is_partial and any(torch.is_tensor(value) and value.dim() for value in others.values()):
        raise ConfigurationError(
            f"{optimizer_name} keeps statistics over rows or columns of '{shard.name}', which "
            "are wrong on a shard. Use an element-wise optimizer, or a backend that keeps parameters whole."
        )
    if others:
        state.add_value(OPTIMIZER + shard.name, others)


def load_optimizer(saved: StateReader, optimizer: torch.optim.Optimizer, shards: Sequence[Shard]) -> None:
    """Reads only this rank's part, and doesn't communicate. The groups' options are `load_group_options`'s job."""
    moments = saved.tensors.under(OPTIMIZER)
    keys = defaultdict[str, list[str]](list)
    for name in moments.catalog.tensors:
        parameter_name, _, key = name.rpartition("/")
        keys[parameter_name].append(key)

    by_holder = _by_holder(shards)
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            optimizer.state.pop(parameter, None)
            entries: dict[str, Any] = {}
            # A flat holder has several shards, each of which fills its part of the same entries.
            for shard in by_holder[id(parameter)]:
                for key in keys[shard.name]:
                    stored_name = f"{shard.name}/{key}"
                    if key not in entries:
                        entries[key] = torch.zeros_like(parameter, dtype=moments.catalog[stored_name].dtype)
                    moments.read_into(stored_name, shard.region, shard.view(entries[key]))
                for key, value in saved.value(OPTIMIZER + shard.name, {}).items():
                    entries.setdefault(key, _placed(key, value, group, parameter.device))
            if entries:
                optimizer.state[parameter] = entries


def _placed(key: str, value: Any, group: Mapping[str, Any], device: torch.device) -> Any:
    """Move a value to where torch's optimizers keep it: the step count is on the host, unless a kernel reads it."""
    stays_on_host = key == "step" and not (group.get("fused") or group.get("capturable"))
    return value.to(device) if torch.is_tensor(value) and not stays_on_host else value


def load_group_options(saved: StateReader, optimizer: torch.optim.Optimizer) -> None:
    groups = saved.value(GROUPS, [])
    if len(groups) != len(optimizer.param_groups):
        raise CheckpointError(
            f"{saved.tensors.origin}: has {len(groups)} parameter groups, "
            f"and the optimizer has {len(optimizer.param_groups)}."
        )
    for group, options in zip(optimizer.param_groups, groups, strict=True):
        group.update(options)


def to_state_dict(saved: StateReader) -> dict[str, Any]:
    """Convert saved optimizer state to the form of torch's `state_dict`, with names in place of indices."""
    state = saved.values_under(OPTIMIZER)
    for name, tensor in saved.tensors.under(OPTIMIZER).state_dict().items():
        parameter_name, _, key = name.rpartition("/")
        state.setdefault(parameter_name, {})[key] = tensor
    return {"state": state, "param_groups": saved.optimizer_groups()}


def from_state_dict(full: Mapping[str, Any], catalog: Catalog) -> StateReader:
    state = CheckpointState()
    state.add_value(GROUPS, [_options(group) for group in full["param_groups"]])
    for name, entries in full["state"].items():
        if name not in catalog:
            raise CheckpointError(f"The optimizer's state names '{name}', which is not a parameter of this model.")
        elementwise = {key: value for key, value in entries.items() if is_elementwise(key, value, catalog[name])}
        for key, value in elementwise.items():
            state.add_piece(f"{OPTIMIZER}{name}/{key}", TensorInfo.of(value), whole(value.shape), value)
        state.add_value(OPTIMIZER + name, {key: value for key, value in entries.items() if key not in elementwise})
    pieces = {piece.name: [StoredPiece.in_memory(piece.region, piece.tensor)] for piece in state.pieces}
    return StateReader(TensorSource("The optimizer's state", state.catalog, pieces), state.values)


def is_elementwise(key: str, value: Any, parameter: torch.Tensor | TensorInfo) -> bool:
    return torch.is_tensor(value) and tuple(value.shape) == tuple(parameter.shape) and key not in SCALARS


def _options(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _OF_THIS_PROCESS}


def _by_holder(shards: Sequence[Shard]) -> dict[int, list[Shard]]:
    by_holder: dict[int, list[Shard]] = {}
    for shard in shards:
        by_holder.setdefault(id(shard.holder), []).append(shard)
    return by_holder
