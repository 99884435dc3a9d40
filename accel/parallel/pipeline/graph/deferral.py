"""Putting off the products that give linear layers' weights their gradients.

They are about half of a backward pass, and no other stage waits for them. torch's own split walks each microbatch's
autograd graph in Python, and keeps all activations until both halves have run. Here the captured graph says once which
nodes are such products. Their backward pass sets its two factors aside, and everything else is freed as usual.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx

from accel.parallel.pipeline.graph.cuts import CutGraph
from accel.parallel.pipeline.graph.nodes import arguments_of
from accel.parallel.pipeline.graph.sizes import Sizes, evaluate

aten = torch.ops.aten


class WeightProducts:
    """Those of one microbatch in one chunk. The backward pass fills it, and `finish` empties it."""

    def __init__(self) -> None:
        self._factors: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = []

    def add(self, weight: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
        """The weight's gradient is `left.T @ right`. Both have a row for each token."""
        self._factors.append((weight, left, right))

    def part_from_gradients(self, state: Iterable[torch.Tensor]) -> None:
        """After the backward pass. Autograd may have made a factor a weight's `grad`, to which the next pass adds."""
        storages = {factor.untyped_storage() for _, *factors in self._factors for factor in factors}
        for tensor in state:
            gradient = tensor.grad
            if gradient is not None and not gradient.is_sparse and gradient.untyped_storage() in storages:
                tensor.grad = gradient.clone()

    @torch.no_grad()
    def finish(self) -> None:
        while self._factors:
            weight, left, right = self._factors.pop()
            gradient = weight.grad
            with torch.autocast(weight.device.type, enabled=False):  # a hand-written loop's may be open
                if gradient is not None and gradient.dtype == left.dtype and not gradient.is_sparse:
                    gradient.addmm_(left.T, right)
                else:
                    torch.autograd.backward(weight, (left.T @ right).to(weight.dtype))


def deferring_operation(graph: CutGraph, node: fx.Node) -> Callable[..., torch.Tensor] | None:
    """If the node has a product to put off, what to call in its place, with a `WeightProducts` first."""
    if node.target not in _REPLACEMENTS or node not in graph.differentiated:
        return None
    weight_argument, operation = _REPLACEMENTS[node.target]
    weight = arguments_of(node)[weight_argument]
    value = weight.meta["val"]

    is_matrix = graph.state.get(weight) in graph.parameters and value.dim() == 2 and value.is_floating_point()
    # torch forbids an update in place of a view that an autograd function has made.
    is_plain = not node.kwargs and not graph.is_written(node) and not graph.is_written(weight)
    return operation if is_matrix and is_plain and weight in graph.differentiated else None


class ProductSize(NamedTuple):
    nbytes: int
    """Of the two factors that are set aside."""
    flops: int


def product_size(node: fx.Node, sizes: Sizes) -> ProductSize:
    arguments = arguments_of(node)
    inputs = arguments["mat1"] if node.target is aten.addmm.default else arguments["input"]
    *rows, width_in = (evaluate(size, sizes) for size in inputs.meta["val"].shape)
    output = node.meta["val"]
    width_out = evaluate(output.shape[-1], sizes)
    tokens = math.prod(rows)
    return ProductSize(tokens * (width_in + width_out) * output.dtype.itemsize, 2 * tokens * width_in * width_out)


def deferring_linear(
    products: WeightProducts, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    if not _can_wait(weight):
        return F.linear(inputs, weight, bias)
    return _DeferringLinear.apply(_autocast(inputs), weight, _autocast(bias), products, False)


def deferring_addmm(
    products: WeightProducts, bias: torch.Tensor, inputs: torch.Tensor, weight: torch.Tensor
) -> torch.Tensor:
    """As in GPT-2, whose weights are (inputs, outputs)."""
    if not _can_wait(weight) or bias.shape != weight.shape[1:]:
        return torch.addmm(bias, inputs, weight)
    return _DeferringLinear.apply(_autocast(inputs), weight, _autocast(bias), products, True)


_REPLACEMENTS: dict[Any, tuple[str, Callable[..., torch.Tensor]]] = {
    aten.linear.default: ("weight", deferring_linear),
    aten.addmm.default: ("mat2", deferring_addmm),
}


class _DeferringLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        inputs: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        products: WeightProducts,
        is_transposed: bool,
    ) -> torch.Tensor:
        matrix = _autocast(weight.T if is_transposed else weight)  # (outputs, inputs)
        context.save_for_backward(inputs, matrix)  # and not as attributes, which recomputation couldn't drop
        context.weight = weight
        context.products = products
        context.is_transposed = is_transposed
        context.bias_shape = None if bias is None else bias.shape
        return F.linear(inputs, matrix, bias)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, matrix = context.saved_tensors
        needs_inputs, _, needs_bias, *_ = context.needs_input_grad
        tokens = math.prod(inputs.shape[:-1])
        by_token = gradient.reshape(tokens, matrix.shape[0])  # (tokens, outputs)

        factors = [by_token, inputs.detach().reshape(tokens, matrix.shape[1])]
        context.products.add(context.weight, *(reversed(factors) if context.is_transposed else factors))

        for_inputs = (by_token @ matrix).view(inputs.shape) if needs_inputs else None
        for_bias = gradient.sum_to_size(context.bias_shape) if needs_bias else None
        return for_inputs, None, for_bias, None, None


def _can_wait(weight: torch.Tensor) -> bool:
    """A hook on a weight expects its gradient within the backward pass."""
    has_hooks = weight._backward_hooks or getattr(weight, "_post_accumulate_grad_hooks", None)
    return weight.requires_grad and torch.is_grad_enabled() and not has_hooks


def _autocast(tensor: Any) -> Any:
    """As a product would take it. The backward pass needs the factors in that type."""
    if tensor is None or tensor.dtype == torch.float64 or not torch.is_autocast_enabled(tensor.device.type):
        return tensor
    return tensor.to(torch.get_autocast_dtype(tensor.device.type))
