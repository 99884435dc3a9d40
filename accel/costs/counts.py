"""Counting the FLOPs and activation memory of one microbatch's forward and backward passes, on fake tensors.

The model is seen as a sequence of layers, in the order of their first calls: each block, and whatever uses weights
before, between and after them. A block that matches an earlier one, inputs included, is not run, so a deep model is
counted as fast as a shallow one.
"""

import itertools
import logging
from bisect import bisect_right
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from accel.common import compilation, devices
from accel.common.randomness import preserved_randomness
from accel.costs.compiled_blocks import BlockMemory, compiled_memory
from accel.costs.op_trace import FakeModel, GpuRules, OpTrace, Segment, Work
from accel.transforms.experts import expert_weights, find_experts
from accel.transforms.patching import Patch, find_blocks, patch_forward
from accel.transforms.probe import MOST_CALLS

logger = logging.getLogger(__name__)

_USUAL_TOP_K = 8


class LayerCounts(NamedTuple):
    """The last dimension of each is the layers. Sizes are in bytes."""

    forward: np.ndarray
    """The fields of `Work`: (4, layers)."""
    backward: np.ndarray
    kept: np.ndarray
    """Activations saved from the forward pass until the layer's backward pass."""
    kept_states: np.ndarray
    """The part of `kept` that is hidden states, which tensor parallelism doesn't shard."""
    working: np.ndarray
    """Temporary memory while the layer runs, including weight gradients until they are accumulated."""
    output: np.ndarray
    """The size of the layer's output."""
    in_block: np.ndarray
    """Above 0 for a layer that is a block, or a part of one."""

    def held(self, recompute: bool) -> np.ndarray:
        """Return the bytes that each layer holds while later ones run: for a recomputed block, only its output."""
        if not recompute:
            return self.kept
        return np.where(self.in_block > 0, np.minimum(self.kept, self.output), self.kept)

    def in_use(self, recompute: bool) -> np.ndarray:
        """Return the pass's peak bytes while each layer runs: (layers,)."""
        held = self.held(recompute)
        return np.asarray(held.cumsum() - held + self.kept + self.working)

    def peak(self, recompute: bool) -> int:
        """Return the pass's peak bytes, not counting the weights and their gradients."""
        return int(self.in_use(recompute).max())


@dataclass(frozen=True)
class PassCounts:
    layers: LayerCounts
    users: dict[nn.Parameter, tuple[int, ...]]
    """For each weight, the layers that use it."""
    starts: list[str | None]
    """For each layer, the module or weight with which it begins, if a pipeline may be cut there."""
    laps: int = 1
    """How often the pass goes through the layers, as DPO does twice."""
    obstacle: str | None = None
    """Why the pass could not be traced, if so. The counts are then estimated from the shapes of the weights."""
    experts: Collection[nn.Parameter] = field(default_factory=set)
    """The weights of a mixture's experts."""
    routed_share: float = 0.0
    """The bytes of the rows that a block sends to its experts, as a multiple of its output's."""


def count_pass(
    model: nn.Module,
    batch: Mapping[str, Any],
    blocks: Sequence[nn.Module],
    amp_dtype: torch.dtype | None,
    is_on_host: bool = True,
    compile: bool = False,
) -> PassCounts:
    """Count one pass of a model that is not wrapped yet. Only its weights' shapes are read, and it is left unchanged.

    Each of `blocks` is a layer: the model's blocks, or smaller modules for finer cuts.
    `compile` counts only on a device. On the CPU, an eager pass errs on the safe side, and is quicker to count.
    """
    batch = tree_map_only(torch.Tensor, lambda tensor: tensor.to(devices.HOST, copy=True), dict(batch))
    fake_logger = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled = fake_logger.disabled
    fake_logger.disabled = True  # it logs a traceback for each error that it raises
    try:
        with preserved_randomness(devices.HOST), torch.enable_grad(), ExitStack() as as_on_device:
            is_compiled = compile and not is_on_host
            if not is_on_host:
                as_on_device.enter_context(devices.planning_for_accelerator())
                as_on_device.enter_context(GpuRules())
            return _trace_pass(model, batch, blocks, amp_dtype, is_compiled)
    except Exception as error:  # a model may do anything with values that aren't there; its own faults show in training
        logger.debug("The pass can't be followed without values.", exc_info=True)
        obstacle = f"{type(error).__name__}: {error}".splitlines()[0]
        return replace(_guess(model, batch, blocks, obstacle), experts=expert_weights(model), routed_share=_USUAL_TOP_K)
    finally:
        fake_logger.disabled = was_disabled


def with_distinct_prefixes(batch: dict[str, Any]) -> dict[str, Any]:
    """Give each sequence a different first token, so that copies of a row share no prefix. Only shapes matter."""
    texts = {key: value.clone() for key, value in batch.items() if key.endswith("tokens") and torch.is_tensor(value)}
    for number, tokens in enumerate(texts.values()):
        tokens[:, 0] = torch.arange(len(tokens)) * len(texts) + number  # (rows, length)
    return batch | texts


def losses_in(output: Any) -> list[torch.Tensor]:
    """Return the loss; or the sums of all outputs, if a step loss or a hand-written loop computes it from them."""
    if isinstance(output, Mapping) and "loss" in output:
        output = output["loss"]
    return [leaf.sum() for leaf in _tensors(output) if leaf.requires_grad]


def _trace_pass(
    model: nn.Module, batch: dict[str, Any], blocks: Sequence[nn.Module], amp_dtype: torch.dtype | None, compile: bool
) -> PassCounts:
    fake_model = FakeModel()
    with fake_model.fake_weights(model) as weights, compilation.fusing(fake_model.as_one_kernel if compile else None):
        for weight in weights.values():
            if weight.requires_grad:  # as in any microbatch but a step's first
                weight.grad = fake_model.like(weight)
        trace = OpTrace(fake_model, list(weights.values()))
        calls = _BlockCalls(trace, compiled=set(find_blocks(model) if compile else ()))
        for block in blocks:  # leaving the context removes the patches
            patch_forward(block, Patch.PROBE, partial(partial, calls.run, block, _describe_block(block)))
        routed: list[float] = []
        for experts in find_experts(model):
            patch_forward(experts.module, Patch.PROBE, partial(partial, _noting_rows, routed))

        with trace:
            with torch.autocast(devices.HOST.type, amp_dtype, enabled=amp_dtype is not None):
                output = model(**batch)
            roots = losses_in(output)
            trace.end_forward()
            torch.autograd.backward(roots)

    users = dict(zip(weights, trace.users, strict=True))
    layers = _Layers(model, blocks, calls.places, users)
    starts, laps = layers.starts(), 1
    steps_back = [(layers.of(to), layers.of(start)) for start, to in itertools.pairwise(calls.order) if to < start]
    for layer in range(len(starts)):
        crossings = sum(to < layer <= start for to, start in steps_back)
        if crossings >= MOST_CALLS:  # a loop, perhaps over the input
            starts[layer] = None
        elif starts[layer]:
            laps = max(laps, crossings + 1)
    counts = _by_layer(trace.segments, calls, layers)
    return PassCounts(counts, layers.users, starts, laps, None, expert_weights(model), max(routed, default=0.0))


def _noting_rows(routed: list[float], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a layer's experts, and note the bytes of their rows, one for each choice, over those of the tokens."""
    if not torch.compiler.is_compiling():
        hidden, chosen, *_ = *args, *kwargs.values()
        dtype = devices.autocast_dtype(hidden.device) or hidden.dtype
        routed.append(chosen.shape[-1] * dtype.itemsize / hidden.dtype.itemsize)
    return forward(*args, **kwargs)


class _Layers:
    """Numbers a pass's layers. A trace has *places*: an odd one for each block, and even ones before and after it."""

    def __init__(
        self,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        places: Mapping[nn.Module, int],
        users: Mapping[nn.Parameter, set[int]],
    ) -> None:
        self._model = model
        self._places = places
        last = max(2 * len(places), 1)
        place = 0
        for block in blocks:  # one that was skipped goes with the block before it
            place = places.get(block, place)
            for weight in block.parameters():
                users[weight].add(place)
        self._kept = sorted({0, last, *places.values(), *itertools.chain.from_iterable(users.values())})
        self.users = {weight: tuple(sorted(set(map(self.of, its or [last])))) for weight, its in users.items()}
        """For each weight, the layers that use it. An unused one goes to the last."""

    def of(self, place: int) -> int:
        """Return the layer of a place. Code that uses no weight counts towards the layer before it."""
        return bisect_right(self._kept, place) - 1

    def no_counts(self) -> LayerCounts:
        count = len(self._kept)
        counts = LayerCounts(*np.zeros((2, len(Work._fields), count)), *np.zeros((5, count)))
        within_blocks = {module for block in find_blocks(self._model) for module in block.modules()}
        for block, place in self._places.items():
            counts.in_block[self.of(place)] = block in within_blocks
        return counts

    def starts(self) -> list[str | None]:
        starts: list[str | None] = [None] * len(self._kept)
        for path, module in reversed(list(self._model.named_modules())):
            for key, weight in module.named_parameters(recurse=False):
                starts[self.users[weight][0]] = f"{path}.{key}".lstrip(".") if module._modules else path
        for path, module in self._model.named_modules():
            if module in self._places:
                starts[self.of(self._places[module])] = path
        first = min((layers[0] for layers in self.users.values()), default=0)  # the first stage needs a weight
        return [start if layer > first else None for layer, start in enumerate(starts)]


class _BlockCalls:
    """Runs only the first block call of each kind. A later one passes its input on, and gets the first's counts."""

    def __init__(self, trace: OpTrace, compiled: set[nn.Module]) -> None:
        self.places: dict[nn.Module, int] = {}
        self.repeats: list[tuple[int, Segment]] = []
        self.widths: dict[Segment, int] = {}
        self.compiled: dict[Segment, BlockMemory] = {}
        self.order: list[int] = []
        self._compiled = compiled
        self._sweep: set[int] = set()
        self._trace = trace
        self._firsts: dict[str, tuple[Segment, Any]] = {}

    def run(self, block: nn.Module, description: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        layer = self.places.setdefault(block, 2 * len(self.places) + 1)
        if layer in self._sweep:  # another way through the model, perhaps with its adapters off
            self._sweep.clear()
            self._firsts.clear()
        self._sweep.add(layer)
        self.order.append(layer)

        inputs = _tensors((args, kwargs))
        kind = repr([description, torch.is_grad_enabled(), *map(_describe_tensor, inputs)])
        if kind in self._firsts:
            segment, form = self._firsts[kind]
            self.repeats.append((layer, segment))
            self._trace.begin(layer + 1)
            return tree_map_only(int, inputs.__getitem__, form)

        segment = self._trace.begin(layer)
        output = forward(*args, **kwargs)
        self._trace.begin(layer + 1)

        outputs = _tensors(output)
        trains = any(tensor.requires_grad for tensor in outputs)
        if block in self._compiled and trains and (memory := compiled_memory(forward, args, kwargs)):
            self.compiled[segment] = memory
        segment.output_bytes = sum(tensor.nbytes for tensor in outputs)
        self.widths[segment] = outputs[0].shape[-1] if outputs and outputs[0].dim() else 0
        if (form := _in_terms_of(inputs, output)) is not None:
            self._firsts[kind] = (segment, form)
        return output


def _in_terms_of(inputs: list[torch.Tensor], output: Any) -> Any:
    """Replace each output tensor with the index of an input of the same kind. Return `None` if one has no match."""
    known = list(map(_describe_tensor, inputs))
    leaves = [leaf for leaf in tree_leaves(output) if leaf is not None]
    if all(isinstance(leaf, torch.Tensor) and _describe_tensor(leaf) in known for leaf in leaves):
        return tree_map_only(torch.Tensor, lambda tensor: known.index(_describe_tensor(tensor)), output)
    return None


def _describe_block(block: nn.Module) -> str:
    """Return a key that is equal for identical blocks. It omits numbers, since a block often stores its index."""
    settings = [
        (type(module), [value for value in vars(module).values() if isinstance(value, str | bool | None)])
        for module in block.modules()
    ]
    return repr([settings, list(map(_describe_tensor, block.parameters()))])


def _describe_tensor(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tuple(tensor.shape), tensor.dtype, tensor.requires_grad


def _by_layer(segments: list[Segment], calls: _BlockCalls, layers: _Layers) -> LayerCounts:
    working = {}
    kept_so_far = 0
    for segment in segments:
        kept_so_far += sum(allocation.nbytes for allocation in segment.kept)
        working[segment] = max(segment.peak - kept_so_far, 0)

    counts = layers.no_counts()
    for place, segment in [*((segment.layer, segment) for segment in segments), *calls.repeats]:
        layer = layers.of(place)
        width = calls.widths.get(segment)
        counts.forward[:, layer] += segment.forward
        counts.backward[:, layer] += segment.backward
        kept = sum(allocation.nbytes for allocation in segment.kept)
        states = sum(allocation.nbytes for allocation in segment.kept if allocation.width == width)
        memory = calls.compiled.get(segment, BlockMemory(kept, 0))
        counts.kept[layer] += memory.kept
        counts.kept_states[layer] += states * memory.kept // max(kept, 1)
        # Only the eager pass has traced the inside of accel's custom operators.
        counts.working[layer] = max(counts.working[layer], working[segment], memory.working)
        counts.output[layer] += segment.output_bytes
    for layer in np.flatnonzero(counts.output[:-1] == 0).tolist():  # what lies between blocks gives about what they do
        counts.output[layer] = counts.output[layer - 1 if layer else 1]
    return counts


def _guess(model: nn.Module, batch: dict[str, Any], blocks: Sequence[nn.Module], obstacle: str) -> PassCounts:
    """Estimate counts as if each token went through each matrix once, saving twice its input and output sizes."""
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)}
    matrices = {
        weight
        for module in model.modules()
        for weight in module.parameters(recurse=False)
        if weight.dim() > 1 and not isinstance(module, nn.Embedding | nn.EmbeddingBag)
    }
    places = {block: 2 * number + 1 for number, block in enumerate(blocks)}
    layers = _Layers(
        model, blocks, places, {weight: {0} if weight in tables else set() for weight in model.parameters()}
    )
    sizes = [
        len(tensor) if tensor.is_floating_point() else tensor.numel() for tensor in _tensors(batch) if tensor.dim()
    ]
    tokens = max(sizes, default=1)

    counts = layers.no_counts()
    for weight in matrices:
        layer = layers.users[weight][-1] or -1  # a table that is also multiplied is the head
        kept = 2 * tokens * (weight.shape[0] + weight.shape[1]) * torch.float32.itemsize
        work = np.array(Work(2 * tokens * weight.numel(), 0, kept + weight.nbytes, 4))
        counts.forward[:, layer] += work
        counts.backward[:, layer] += 2 * work
        counts.kept[layer] += kept
        counts.working[layer] = max(counts.working[layer], kept + weight.nbytes)
        counts.output[layer] = max(counts.output[layer], tokens * min(weight.shape[:2]) * torch.float32.itemsize)
    return PassCounts(counts, layers.users, layers.starts(), obstacle=obstacle)


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
