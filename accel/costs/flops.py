"""The arithmetic that training a model takes, and how much of it a device can do."""

import re
from dataclasses import dataclass
from typing import Any

from torch import nn

# The makers' figures for dense products in bfloat16 or float16, in TFLOP/s. The first name that matches counts.
_PEAKS = {
    r"\bB200\b": 2250,
    r"\bH[12]00 NVL\b": 835,
    r"\bH100 PCIe\b": 756,
    r"\b(H100|H200|GH200)\b": 989,
    r"\bA100\b": 312,
    r"\bL40S\b": 362,
    r"\bL4\b": 121,
    r"\bV100-SXM2\b": 125,
    r"\bT4\b": 65,
    r"\bMI3(00|25)X\b": 1307,
}


def peak_flops(device_name: str) -> float | None:
    """The most that one such device does in a second, in half precision; `None` if that is not known."""
    return next((peak * 1e12 for pattern, peak in _PEAKS.items() if re.search(pattern, device_name)), None)


@dataclass(frozen=True)
class Arithmetic:
    """What a token costs forward and backward, in the usual way of counting, which leaves recomputation out."""

    per_token: float
    """In the products with weights."""
    per_attended_token: float
    """In attention, for each token of the row. It is known only for a model with a Hugging Face config."""
    tensors: int
    """The number of parameters, in proportion to which kernels are launched."""
    in_head: float = 0.0
    """The part of `per_token` that a language model's head takes."""

    @staticmethod
    def of(model: nn.Module) -> "Arithmetic":
        """The model must be whole. Only its shapes are looked at."""
        config = _transformer_config(model)
        head = _head_weights(model)
        per_token = 0.0
        in_head = 0.0
        for weight in _matrices(model):
            # A multiply and an add, for the output, the input's gradient, and the weight's if it trains.
            products = 3 if weight.requires_grad else 2
            flops = 2 * products * weight.numel() * _share_in_use(weight, config)
            per_token += flops
            in_head += flops if weight in head else 0.0
        # Two products (scores and values), each forward and twice backward.
        attention = 12 * config.num_hidden_layers * config.hidden_size if config else 0
        return Arithmetic(per_token, attention, len(list(model.parameters())), in_head)

    @property
    def head_share(self) -> float:
        return self.in_head / self.per_token if self.per_token else 0.0

    def flops(self, tokens: int, rows: int) -> float:
        return tokens * (self.per_token + self.per_attended_token * tokens / max(rows, 1))


def _matrices(model: nn.Module) -> set[nn.Parameter]:
    """An embedding is looked up and not multiplied, unless another layer shares its weight."""
    layers = [module for module in model.modules() if not isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    return {weight for layer in layers for weight in layer.parameters(recurse=False) if weight.dim() > 1}


def _head_weights(model: nn.Module) -> set[nn.Parameter]:
    heads = [getattr(module, "get_output_embeddings", lambda: None)() for module in model.modules()]
    return {weight for head in heads if isinstance(head, nn.Module) for weight in head.parameters()}


def _transformer_config(model: nn.Module) -> Any:
    for module in model.modules():
        config = getattr(module, "config", None)
        if all(isinstance(getattr(config, key, None), int) for key in ("num_hidden_layers", "hidden_size")):
            return config
    return None


def _share_in_use(weight: nn.Parameter, config: Any) -> float:
    """A mixture keeps its experts in one tensor of shape (experts, rows, columns), and a token visits a few."""
    visited = getattr(config, "num_experts_per_tok", None)
    return min(visited / weight.shape[0], 1.0) if visited and weight.dim() == 3 else 1.0
