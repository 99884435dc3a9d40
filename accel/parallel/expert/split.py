"""Expert parallelism: each rank holds some of a layer's experts, and the tokens travel to them.

A rank routes its own tokens as one process would, so the router and its balancing loss are untouched. It *dispatches* a
row for each pair of a token and a chosen expert to that expert's rank (all-to-all). There the model's own module runs
on the rows that have arrived, as if each had chosen one expert with a weight of 1. The results travel back, and the
sender *combines* them by the router's weights. No token is dropped, however uneven the choices.

Tensor-parallel ranks have the same tokens. Each dispatches a slice of those, and holds experts of its own.
"""

import math
from collections import Counter
from contextlib import AbstractContextManager
from functools import cache, partial, wraps
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from accel.common import compilation, devices
from accel.common.errors import ConfigurationError, some_of
from accel.parallel.collectives import Peers, scaled_gradient, with_gradient
from accel.parallel.ownership import Ownership
from accel.parallel.rank_mesh import Axis, RankMesh
from accel.transforms.experts import ExpertLayer, find_experts
from accel.transforms.module_state import Place, overridden
from accel.transforms.patching import Forward, Patch, patch_forward

_PLACE = "distributed.ddp_accelerator.expert_parallel"
_AXES: tuple[Axis, ...] = ("experts", "tensor")

OWNERSHIP = Ownership(cut_among=_AXES, sharded_among=("expert_shards", "context"))
"""Of the weights of experts. Their adapters, and any layer that they share, belong to the block around them."""

_SPARE_ROWS = 2
"""Rows of zeros that the experts always get, and whose results are dropped. A rank to which no token comes thus runs
the same operations as the others, and has a gradient. With only one row, `torch.compile` would make another graph."""


def sizes_that_fit(model: nn.Module, tensor_parallel: int = 1) -> list[int]:
    """Return the sizes of `expert_parallel`, above 1, that divide every layer's experts. Refuses unsuitable layers."""
    layers = find_experts(model)
    uses = Counter(weight for module in model.modules() for weight in module.parameters(recurse=False))
    for layer in layers:
        if reason := _unsupported_reason(layer, uses):
            raise ConfigurationError(f"{_PLACE}: can't divide '{layer.path}', since {reason}. Leave it at 1.")
    count = math.gcd(*(layer.count for layer in layers))
    return [size for size in range(2, count + 1) if count % (size * tensor_parallel) == 0]


def _unsupported_reason(layer: ExpertLayer, uses: Counter[nn.Parameter]) -> str | None:
    holder = layer.holder
    if not layer.weights or any(weight.shape[:1] != (layer.count,) for weight in layer.weights):
        return f"its weights don't all have its {layer.count} experts in their first dimension"
    if any(uses[weight] > 1 for weight in layer.weights):
        return "its weights are tied to another module's"
    if saved := holder._buffers.keys() - holder._non_persistent_buffers_set:
        return f"it keeps '{min(saved)}' in a buffer, of which each rank would see other tokens"
    if any(isinstance(module, nn.Dropout) and module.p for module in holder.modules()):
        return "it has dropout, whose masks would depend on the rank that a token is sent to"
    return None


class ExpertSplit:
    """Until `start`, each rank runs all experts."""

    def __init__(self, model: nn.Module, size: int, tensor_parallel: int = 1) -> None:
        """Refuses what doesn't fit. It sends nothing."""
        self.layers = find_experts(model)
        if not self.layers:
            raise ConfigurationError(
                f"{_PLACE}: {type(model).__name__} has no experts that can be divided: those that transformers stacks "
                "in one tensor, or a module with `holds_experts = True`. Leave it at 1."
            )
        if size not in (sizes := sizes_that_fit(model, tensor_parallel)):
            counts = " and ".join(map(str, sorted({layer.count for layer in self.layers})))
            times = f" times tensor_parallel ({tensor_parallel})" * (tensor_parallel > 1)
            raise ConfigurationError(
                f"{_PLACE}: {size}{times} doesn't divide the {counts} experts of a layer. "
                f"Sizes that fit: {some_of([1, *sizes], 12)}."
            )
        self.weights = {weight for layer in self.layers for weight in layer.weights}
        self._is_running = False

    def start(self, mesh: RankMesh, compile: bool) -> None:
        """Collective. From now on the layers expect weights that have been `cut`, and communicate."""
        self._peers = Peers.along(mesh, *_AXES)
        self._same_tokens = Peers.along(mesh, "tensor") if mesh.tensor > 1 else None
        self._gradient_scale = OWNERSHIP.gradient_scale(mesh)
        self._compile = compile
        self._is_running = True
        # Only now: a pipeline is planned before this, and must count the model as `auto` and a dry run do.
        for layer in self.layers:
            patch_forward(layer.module, Patch.EXPERT_PARALLEL, partial(self._dispatching, layer))

    def cut(self, parameter: nn.Parameter) -> None:
        """Keep only this rank's experts, if the parameter is a weight of experts."""
        if parameter in self.weights:
            own = self._peers.share_of(len(parameter))
            parameter.data = parameter.data[own.start : own.stop].clone()

    def suspended(self) -> AbstractContextManager[None]:
        """Turn expert parallelism off, while the model has its whole weights back."""
        return overridden({(self, "_is_running"): False})

    def _dispatching(self, layer: ExpertLayer, forward: Forward) -> Forward:
        """A block's graph breaks here, since the messages' sizes depend on values. The experts get their own."""
        compiled = cache(partial(compilation.compiled, forward))

        @torch.compiler.disable
        @wraps(forward)
        def run(*args: Any, **kwargs: Any) -> Any:
            if not self._is_running:
                return forward(*args, **kwargs)
            hidden, chosen, weights = *args, *kwargs.values()
            experts = compiled() if self._compile else forward
            if (peers := self._same_tokens) is None:
                return self._run(layer, experts, hidden, chosen, weights)
            # `Peers` slices and gathers the last dimension.
            slices = [peers.sliced(whole.T).T for whole in (hidden, chosen, weights)]
            return peers.gathered(self._run(layer, experts, *slices).T, len(hidden)).T.clone(
                memory_format=torch.contiguous_format
            )

        return run

    def _run(self, layer: ExpertLayer, forward: Forward, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Collective, forward and backward. From (tokens, width), and twice (tokens, top_k), to (tokens, width)."""
        peers = self._peers
        choices = chosen.flatten()  # (pairs,)
        order = choices.argsort(stable=True)  # by expert, and so by rank
        counts_out = choices.new_zeros(layer.count).index_add_(0, choices, torch.ones_like(choices))
        counts_in = torch.empty_like(counts_out)
        dist.all_to_all_single(counts_in, counts_out, group=peers.group)
        sizes_out, sizes_in = rows_by_rank(torch.stack([counts_out, counts_in]), peers.size, len(choices))

        # The experts would cast the rows anyway, and they travel at half the size.
        rows = hidden[order // chosen.shape[1]].to(devices.autocast_dtype(hidden.device) or hidden.dtype)
        dispatch = partial(_all_to_all, peers, sizes_out, sizes_in, _SPARE_ROWS)
        send_back = partial(_all_to_all, peers, sizes_in, sizes_out, 0)
        arrived = with_gradient(rows, dispatch, send_back)  # (arrived pairs + spare rows, width)
        del rows

        # Each rank's rows arrive sorted by expert.
        own_numbers = torch.arange(layer.count, device=choices.device) % (layer.count // peers.size)
        experts = own_numbers.repeat_interleave(counts_in, output_size=sum(sizes_in))
        inputs = arrived, F.pad(experts[:, None], (0, 0, 0, _SPARE_ROWS)), arrived.new_ones(len(arrived), 1)
        for tensor in inputs if self._compile else ():
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        with overridden(self._stand_ins(layer)):
            results = forward(*inputs)

        returned = with_gradient(results, send_back, dispatch)  # (pairs, width)
        by_token = returned.index_select(0, order.argsort()).unflatten(0, chosen.shape)  # (tokens, top_k, width)
        return (by_token * weights[..., None]).sum(1).to(hidden.dtype)

    def _stand_ins(self, layer: ExpertLayer) -> dict[Place, Any]:
        """Return the attributes that the layer sees during a call. Its adapters read `own_experts`."""
        own = self._peers.share_of(layer.count)
        values: dict[Place, Any] = {
            (layer.holder, "num_experts"): own.numel,
            (layer.holder, "own_experts"): slice(own.start, own.stop),
        }
        for module in layer.module.modules():
            for key, weight in module._parameters.items():
                if weight is None or not weight.requires_grad:
                    continue
                if module is layer.holder:
                    values[module, key] = scaled_gradient(weight, self._gradient_scale)
                elif self._same_tokens:  # each has a whole copy, and uses it for other experts
                    values[module, key] = self._same_tokens.shared(weight)
        return values


def rows_by_rank(counts: Tensor, ranks: int, pairs: int) -> list[list[int]]:
    """Return the rows to send to each rank, and to receive from each. The host waits here for the device.

    `counts` is (2, experts): this rank's rows for each expert, and each rank's rows for each of this one's experts.
    """
    sent, received = counts.view(2, ranks, -1).sum(2).tolist()
    assert sum(sent) == pairs
    return [sent, received]


def _all_to_all(peers: Peers, sizes_out: list[int], sizes_in: list[int], spare_rows: int, rows: Tensor) -> Tensor:
    """Send each rank its number of the first rows. Return those that arrive, followed by `spare_rows` of zeros."""
    count = sum(sizes_in)
    arrived = rows.new_empty(count + spare_rows, rows.shape[1])
    arrived[count:].zero_()
    dist.all_to_all_single(arrived[:count], rows[: sum(sizes_out)].contiguous(), sizes_in, sizes_out, peers.group)
    return arrived
