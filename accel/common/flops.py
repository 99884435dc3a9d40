"""A model's FLOPs per token, and a device's compute rates and peak FLOP/s (for MFU)."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from accel.common import nf4

# Vendors' peak TFLOP/s for dense products in bfloat16 or float16. The first matching pattern wins.
_PEAK_TFLOPS = {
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


# Device rates: measured by `calibration`, or else those of a typical device of the kind.


@dataclass(frozen=True)
class Rates:
    flops: float
    """FLOP/s in a large matrix product."""
    bytes_per_second: float
    """Memory bandwidth, counting reads and writes."""
    attention_share: float = 0.6
    """The share of `flops` that fused attention reaches."""
    operation_seconds: float = 0.0
    """The host's overhead for each operation, however small."""
    is_accelerator: bool = False
    """If so, the host launches operations while earlier ones run, and collectives run beside them."""

    def seconds(self, flops: Any = 0, nbytes: Any = 0, *, attention_flops: Any = 0, operations: Any = 0) -> Any:
        """Estimate the seconds for this many FLOPs, bytes of memory traffic and operations (numbers or arrays)."""
        computing = (flops + attention_flops / self.attention_share) / self.flops + nbytes / self.bytes_per_second
        launching = operations * self.operation_seconds
        return np.maximum(computing, launching) if self.is_accelerator else computing + launching

    def __str__(self) -> str:
        return f"{self.flops / 1e12:.3g} TFLOP/s, {self.bytes_per_second / 1e9:,.0f} GB/s"


def default_rates(is_accelerator: bool, is_half_precision: bool = False) -> Rates:
    """Return the rates of a data-centre GPU, or of one CPU core."""
    if is_accelerator:
        return Rates(400e12 if is_half_precision else 40e12, 2.5e12, operation_seconds=10e-6, is_accelerator=True)
    return Rates(5e10, 1e10, operation_seconds=10e-6)


LAUNCH_SECONDS = 50e-6
"""The kernel launch time for each parameter tensor that is not overlapped with the device's work."""


# FLOP counts, for MFU.


def peak_flops(device_name: str) -> float | None:
    """Return the device's peak half-precision FLOP/s, or `None` if it is not known."""
    return next((peak * 1e12 for pattern, peak in _PEAK_TFLOPS.items() if re.search(pattern, device_name)), None)


@dataclass(frozen=True)
class FlopsPerToken:
    """The forward and backward FLOPs of one token, without recomputation, as is usual for MFU."""

    per_token: float
    """FLOPs in the matrix products with weights."""
    per_attended_token: float
    """Attention FLOPs for each token of the sequence. Known only for a model with a Hugging Face config."""
    tensors: int
    """The number of parameter tensors, to which the number of kernel launches is proportional."""
    in_head: float = 0.0
    """The part of `per_token` that a language model's head takes."""

    @staticmethod
    def of(model: nn.Module) -> "FlopsPerToken":
        """Count the FLOPs of an unsharded model, from its shapes alone."""
        config = _transformer_config(model)
        head = _head_weights(model)
        per_token = 0.0
        in_head = 0.0
        for weight in _matrices(model):
            # A multiply and an add, for the output, the input's gradient, and the weight's if it trains.
            products = 3 if weight.requires_grad else 2
            flops = 2 * products * nf4.weight_shape(weight).numel() * _share_in_use(weight, config)
            per_token += flops
            in_head += flops if weight in head else 0.0
        # Two products (scores and values), each forward and twice backward.
        attention = 12 * config.num_hidden_layers * config.hidden_size if config else 0
        return FlopsPerToken(per_token, attention, len(list(model.parameters())), in_head)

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
    """Return the share of a weight that a token uses: less than 1 for MoE weights of (experts, rows, columns)."""
    visited = getattr(config, "num_experts_per_tok", None)
    return min(visited / weight.shape[0], 1.0) if visited and weight.dim() == 3 else 1.0
