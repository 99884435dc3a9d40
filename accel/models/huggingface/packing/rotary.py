"""Rotary scalings that choose their frequencies by the last position, on a rank that has only a slice of the tokens."""

from functools import partial
from typing import Any

from torch import nn
from torch.utils._pytree import tree_map

from accel.parallel.spans.split import TokenSplit


def show_all_positions(model: nn.Module, split: TokenSplit) -> None:
    """The rotary layers get the positions of all slices, and their results are cut again."""
    for layer in model.modules():
        if hasattr(layer, "rope_type") and not list(layer.children()):
            layer.register_forward_pre_hook(partial(_gather_positions, split), with_kwargs=True)
            layer.register_forward_hook(partial(_take_angles, split))


def _gather_positions(split: TokenSplit, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if "position_ids" in kwargs:
        return args, kwargs | {"position_ids": split.gather(kwargs["position_ids"])}
    hidden, positions, *rest = args
    return (hidden, split.gather(positions), *rest), kwargs


def _take_angles(split: TokenSplit, layer: nn.Module, args: tuple[Any, ...], angles: Any) -> Any:
    return tree_map(split.take, angles)
