"""Finding the experts of a mixture in a model."""

from dataclasses import dataclass
from typing import Any

from torch import nn


@dataclass(frozen=True)
class ExpertLayer:
    """The experts of one layer."""

    path: str
    module: nn.Module
    """What the model calls, with the tokens (tokens, width), the experts that each chose and the weights of those,
    both (tokens, top_k). It is the `holder`, or peft's wrapper around it."""
    holder: Any
    """Has `num_experts`. Each of its own parameters has an entry for each expert, along the first dimension."""

    @property
    def count(self) -> int:
        return int(self.holder.num_experts)

    @property
    def weights(self) -> list[nn.Parameter]:
        return list(self.holder.parameters(recurse=False))


def find_experts(model: nn.Module) -> list[ExpertLayer]:
    """Return the modules that have transformers' interface for experts, or that say so by `holds_experts`."""
    layers: dict[nn.Module, ExpertLayer] = {}
    for path, module in model.named_modules():
        holder = module
        while inner := holder._modules.get("base_layer"):
            holder = inner
        is_marked = "_is_expert_parallel" in vars(holder) or getattr(type(holder), "holds_experts", False)
        if is_marked and "num_experts" in vars(holder):
            layers.setdefault(holder, ExpertLayer(path, module, holder))
    return list(layers.values())


def expert_weights(model: nn.Module) -> set[nn.Parameter]:
    return {weight for layer in find_experts(model) for weight in layer.weights}
