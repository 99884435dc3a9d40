"""What a forward and backward pass over one microbatch computes and keeps, counted without memory or a device.

The model is seen as a row of layers: whatever runs before its first block, each block, and all the rest. A block that
is like an earlier one, on like inputs, is not run, so a deep model is counted as fast as a shallow one.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from accel.common import devices
from accel.common.randomness import preserved_randomness
from accel.costs.hollow import FusedAttention, Hollow
from accel.costs.ledger import Ledger, Stretch, Work

logger = logging.getLogger(__name__)


class LayerCounts(NamedTuple):
    """The last dimension of each is the layers. Sizes are in bytes."""

    forward: np.ndarray
    """The fields of `Work`: (4, layers)."""
    backward: np.ndarray
    kept: np.ndarray
    """From the forward pass until the layer's backward pass."""
    kept_states: np.ndarray
    """The part of `kept` that is hidden states, which dividing a block's matrices leaves whole."""
    working: np.ndarray
    """What the layer needs besides while it runs, with the gradients of its weights until they are added up."""
    output: np.ndarray
    """What it passes on."""

    def held(self, recompute: bool) -> np.ndarray:
        """What each layer holds while later ones run. Of a block that is computed again, that is its output."""
        if not recompute:
            return self.kept
        return np.concatenate([self.kept[:1], np.minimum(self.kept, self.output)[1:-1], self.kept[-1:]])

    def in_use(self, recompute: bool) -> np.ndarray:
        """For each layer, the most that the pass has while that one runs."""
        held = self.held(recompute)
        return np.asarray(held.cumsum() - held + self.kept + self.working)


@dataclass(frozen=True)
class PassCounts:
    layers: LayerCounts
    users: dict[nn.Parameter, tuple[int, ...]]
    """For each weight, the layers that use it."""
    obstacle: str | None = None
    """Why the pass could not be followed, if so. The counts are then a guess from the shapes of the weights."""
    runs_in_order: bool = True
    """Whether no block runs twice, or after a later one."""


def activation_bytes(
    model: nn.Module,
    batch: Mapping[str, Any],
    blocks: Sequence[nn.Module] = (),
    *,
    amp_dtype: torch.dtype | None = None,
    recompute: bool = False,
    is_on_host: bool = True,
) -> int:
    """The most memory that a forward and backward pass over `batch` takes, beside the weights and their gradients.

    The model must not be wrapped yet. Only the shapes of its weights are read, and it is left as it was.
    """
    return int(count_pass(model, batch, blocks, amp_dtype, is_on_host).layers.in_use(recompute).max())


def count_pass(
    model: nn.Module,
    batch: Mapping[str, Any],
    blocks: Sequence[nn.Module],
    amp_dtype: torch.dtype | None,
    is_on_host: bool = True,
) -> PassCounts:
    batch = tree_map_only(torch.Tensor, lambda tensor: tensor.to(devices.HOST, copy=True), dict(batch))
    fake_logger = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled = fake_logger.disabled
    fake_logger.disabled = True  # it logs a traceback for each error that it raises
    try:
        with preserved_randomness(devices.HOST), torch.enable_grad(), nullcontext() if is_on_host else FusedAttention():
            return _follow(model, batch, blocks, amp_dtype)
    except Exception as error:  # a model may do anything with values that aren't there; its own faults show in training
        logger.debug("The pass can't be followed without values.", exc_info=True)
        obstacle = f"{type(error).__name__}: {error}".splitlines()[0]
        return _guess(model, batch, blocks, obstacle)
    finally:
        fake_logger.disabled = was_disabled


def begun_apart(batch: dict[str, Any]) -> dict[str, Any]:
    """With another first token in each text, so that copies of a row share no prefix. Only their shapes count."""
    texts = {key: value.clone() for key, value in batch.items() if key.endswith("tokens") and torch.is_tensor(value)}
    for number, tokens in enumerate(texts.values()):
        tokens[:, 0] = torch.arange(len(tokens)) * len(texts) + number  # (rows, length)
    return batch | texts


def _follow(
    model: nn.Module, batch: dict[str, Any], blocks: Sequence[nn.Module], amp_dtype: torch.dtype | None
) -> PassCounts:
    hollow = Hollow()
    with hollow.standing_in(model) as weights:
        for weight in weights.values():
            if weight.requires_grad:  # as in any microbatch but a step's first
                weight.grad = hollow.like(weight)
        ledger = Ledger(hollow, list(weights.values()))
        calls = _BlockCalls(ledger, last_layer=len(blocks) + 1)
        for layer, block in enumerate(blocks, 1):
            block.forward = partial(calls.run, layer, _describe_block(block), block.forward)

        with ledger:
            with torch.autocast(devices.HOST.type, amp_dtype, enabled=amp_dtype is not None):
                output = model(**batch)
            roots = [leaf.sum() for leaf in _tensors(_loss_part(output)) if leaf.requires_grad]
            ledger.end_forward()
            torch.autograd.backward(roots)

    users = dict(zip(weights, ledger.users, strict=True))
    runs_in_order = calls.order == sorted(set(calls.order))
    return PassCounts(_by_layer(ledger.stretches, calls), _with_members(users, blocks), runs_in_order=runs_in_order)


def _loss_part(output: Any) -> Any:
    """Without a loss, as when that is computed over the whole step, all that the model returns stands for one."""
    return output["loss"] if isinstance(output, Mapping) and "loss" in output else output


class _BlockCalls:
    """Runs the first call of each kind. A later one only hands its input on, and is booked as the first was."""

    def __init__(self, ledger: Ledger, last_layer: int) -> None:
        self.last_layer = last_layer
        self.repeats: list[tuple[int, Stretch]] = []
        self.widths: dict[Stretch, int] = {}
        self.order: list[int] = []
        self._sweep: set[int] = set()
        self._ledger = ledger
        self._firsts: dict[str, tuple[Stretch, Any]] = {}

    def run(self, layer: int, description: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if layer in self._sweep:  # another way through the model, perhaps with its adapters off
            self._sweep.clear()
            self._firsts.clear()
        self._sweep.add(layer)
        self.order.append(layer)

        inputs = _tensors((args, kwargs))
        kind = repr([description, torch.is_grad_enabled(), *map(_describe_tensor, inputs)])
        if kind in self._firsts:
            stretch, form = self._firsts[kind]
            self.repeats.append((layer, stretch))
            return tree_map_only(int, inputs.__getitem__, form)

        stretch = self._ledger.begin(layer)
        output = forward(*args, **kwargs)
        self._ledger.begin(self.last_layer)

        outputs = _tensors(output)
        stretch.output_bytes = sum(tensor.nbytes for tensor in outputs)
        self.widths[stretch] = outputs[0].shape[-1] if outputs and outputs[0].dim() else 0
        if (form := _in_terms_of(inputs, output)) is not None:
            self._firsts[kind] = (stretch, form)
        return output


def _in_terms_of(inputs: list[torch.Tensor], output: Any) -> Any:
    """The output, with the number of a like input in place of each tensor; `None` if it can't be put so."""
    known = list(map(_describe_tensor, inputs))
    leaves = [leaf for leaf in tree_leaves(output) if leaf is not None]
    if all(isinstance(leaf, torch.Tensor) and _describe_tensor(leaf) in known for leaf in leaves):
        return tree_map_only(torch.Tensor, lambda tensor: known.index(_describe_tensor(tensor)), output)
    return None


def _describe_block(block: nn.Module) -> str:
    """Numbers are left out, since a block often knows its own."""
    settings = [
        (type(module), [value for value in vars(module).values() if isinstance(value, str | bool | None)])
        for module in block.modules()
    ]
    return repr([settings, list(map(_describe_tensor, block.parameters()))])


def _describe_tensor(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tuple(tensor.shape), tensor.dtype, tensor.requires_grad


def _by_layer(stretches: list[Stretch], calls: _BlockCalls) -> LayerCounts:
    working = {}
    kept_so_far = 0
    for stretch in stretches:
        kept_so_far += sum(allocation.nbytes for allocation in stretch.kept)
        working[stretch] = max(stretch.peak - kept_so_far, 0)

    counts = _no_counts(calls.last_layer + 1)
    for layer, stretch in [*((stretch.layer, stretch) for stretch in stretches), *calls.repeats]:
        width = calls.widths.get(stretch)
        counts.forward[:, layer] += stretch.forward
        counts.backward[:, layer] += stretch.backward
        counts.kept[layer] += sum(allocation.nbytes for allocation in stretch.kept)
        counts.kept_states[layer] += sum(allocation.nbytes for allocation in stretch.kept if allocation.width == width)
        counts.working[layer] = max(counts.working[layer], working[stretch])
        counts.output[layer] += stretch.output_bytes
    counts.output[0] = counts.output[1]
    return counts


def _no_counts(layers: int) -> LayerCounts:
    return LayerCounts(*np.zeros((2, len(Work._fields), layers)), *np.zeros((4, layers)))


def _with_members(
    users: dict[nn.Parameter, set[int]], blocks: Sequence[nn.Module]
) -> dict[nn.Parameter, tuple[int, ...]]:
    """A block uses its own weights, whether or not it was run. What nothing uses goes with the last layer."""
    for layer, block in enumerate(blocks, 1):
        for weight in block.parameters():
            users[weight].add(layer)
    return {weight: tuple(sorted(layers)) or (len(blocks) + 1,) for weight, layers in users.items()}


def _guess(model: nn.Module, batch: dict[str, Any], blocks: Sequence[nn.Module], obstacle: str) -> PassCounts:
    """As if each token went through each matrix once, and what goes in and what comes out were kept, twice over."""
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)}
    matrices = {
        weight
        for module in model.modules()
        for weight in module.parameters(recurse=False)
        if weight.dim() > 1 and not isinstance(module, nn.Embedding | nn.EmbeddingBag)
    }
    users = _with_members({weight: {0} if weight in tables else set() for weight in model.parameters()}, blocks)
    sizes = [
        len(tensor) if tensor.is_floating_point() else tensor.numel() for tensor in _tensors(batch) if tensor.dim()
    ]
    tokens = max(sizes, default=1)

    counts = _no_counts(len(blocks) + 2)
    for weight in matrices:
        layer = users[weight][-1] or len(blocks) + 1  # a table that is also multiplied is the head
        kept = 2 * tokens * (weight.shape[0] + weight.shape[1]) * torch.float32.itemsize
        work = np.array(Work(2 * tokens * weight.numel(), 0, kept + weight.nbytes, 4))
        counts.forward[:, layer] += work
        counts.backward[:, layer] += 2 * work
        counts.kept[layer] += kept
        counts.working[layer] = max(counts.working[layer], kept + weight.nbytes)
        counts.output[layer] = max(counts.output[layer], tokens * min(weight.shape[:2]) * torch.float32.itemsize)
    return PassCounts(counts, users, obstacle)


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
