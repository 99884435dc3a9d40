"""The ways in which a plan may split a module or a parameter. Most have transformers' names.

A split parameter is a DTensor, of which each rank holds one box. During a call, an instance attribute of the same name
shadows it, and gives the module's own code the rank's local tensor. So that code runs unchanged, be it peft's or that
of a frozen layer in half precision, and DTensor's dispatch costs nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import nn

from accel.checkpoint.tensors import even_share
from accel.common import devices, nf4
from accel.common.arithmetic import ceil_div
from accel.parallel.collectives import Peers
from accel.parallel.dropout.places import current_places, exchanged
from accel.transforms.module_state import Place, overridden
from accel.transforms.patching import Forward

# The state that one model's split layers share while it runs.


class Mode(Enum):
    OFF = auto()
    """The model has its whole weights, and nothing communicates."""
    PAIRED = auto()
    """As the plan says: between a colwise layer and its rowwise one, each rank has a part of the features."""
    GATHERED = auto()
    """Every layer takes and gives whole tensors. That is slow, and right under any plan."""


class SplitState:
    peers: Peers
    """Set before the mode leaves `OFF`."""

    def __init__(self) -> None:
        self.mode = Mode.OFF
        self.is_in_pair = False
        """Whether a colwise layer has run, and its rowwise one not yet."""
        self.depth = 0
        """How many split layers are in the middle of their call."""
        self.shared_input: torch.Tensor | None = None
        """The whole input of the latest colwise layer."""
        self._given: tuple[torch.Tensor, int] | None = None

    @property
    def is_paired(self) -> bool:
        return self.mode is Mode.PAIRED

    @property
    def is_all_whole(self) -> bool:
        """Whether whatever is computed now is the same on all the ranks."""
        return not self.is_in_pair and not self.depth

    def share_input(self, given: torch.Tensor) -> torch.Tensor:
        """Return `peers.shared(given)`, cached so that layers with one input (Q, K, V) all-reduce its gradient once."""
        version = 0 if given.is_inference() else given._version
        is_known = self._given is not None and self._given[0] is given and self._given[1] == version
        if self.shared_input is None or not is_known:
            self._given = (given, version)
            # Left to autocast, each layer would save its own copy, and the all-reduce would be in float32.
            if given.dtype == torch.float32 and (dtype := devices.autocast_dtype(given.device)):
                given = given.to(dtype)
            self.shared_input = self.peers.shared(given)
        return self.shared_input

    def forget_input(self) -> None:
        self.shared_input = None
        self._given = None

    def end_pair(self) -> None:
        self.is_in_pair = False
        self.forget_input()


# What all styles have in common.


class Misfit(Exception):
    """Raised when a style doesn't apply to a module or parameter. The message is a clause about that one."""


@dataclass(frozen=True)
class Count:
    """A quantity that the ranks divide among them, such as heads or output features."""

    total: int
    noun: str
    must_be_even: bool

    def fits(self, ranks: int) -> bool:
        if self.must_be_even:
            return self.total % ranks == 0
        return even_share(self.total, ranks - 1, ranks).numel > 0


class Style:
    """One entry of a plan. The base class changes nothing."""

    opens_pair = False
    closes_pair = False

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        """The module whose calls go through `run`."""
        self.cuts: dict[Place, int] = {}
        """The parameters to split, and along which dimension."""
        self.shared: list[Place] = []
        """The parameters that stay replicated, and whose gradients are all-reduced."""
        self.counts: list[Count] = []

    def run(self, state: SplitState, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        with overridden(self.stand_ins(state)):
            return forward(*args, **kwargs)

    def stand_ins(self, state: SplitState) -> dict[Place, Any]:
        """Return the attributes that the module sees during a call."""
        parts = {place: getattr(*place).to_local() for place in self.cuts}
        return parts | {place: state.peers.shared(getattr(*place)) for place in self.shared}


def parameter_places(module: nn.Module) -> list[Place]:
    return [(part, key) for part in module.modules() for key, _ in part.named_parameters(recurse=False)]


# Linear layers.


class _Linear(Style):
    """torch's linear layer or GPT-2's, with or without peft's low-rank adapters."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self._base: Any = getattr(module, "base_layer", module)
        self._downs = [(layer, "weight") for layer in getattr(module, "lora_A", {}).values()]
        self._ups = [(layer, "weight") for layer in getattr(module, "lora_B", {}).values()]
        if not is_linear(module):
            raise Misfit(f"is a {type(module).__name__}, and the style is for linear layers")
        known = {(self._base, "weight"), (self._base, "bias"), *self._downs, *self._ups}
        if not known.issuperset(parameter_places(module)):
            raise Misfit("has other parameters than a weight, a bias and low-rank adapters")

        self._is_transposed = not isinstance(self._base, nn.Linear)
        self._output_dimension = int(self._is_transposed)
        self._shape = nf4.weight_shape(self._base.weight)
        self._outputs = self._shape[self._output_dimension]
        self._inputs = self._shape[1 - self._output_dimension]
        self._has_bias = self._base.bias is not None

    def run(self, state: SplitState, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        # The input may have been given by name.
        given, *others = args or [kwargs.pop(next(iter(kwargs)))]
        with overridden(self.stand_ins(state)):
            return self._multiply(state, lambda inputs: forward(inputs, *others, **kwargs), given)

    def stand_ins(self, state: SplitState) -> dict[Place, Any]:
        parts = super().stand_ins(state)
        place, columns = (self._base, "weight"), self._shape[1]
        if parts[place].dtype != nf4.PACKED or self.cuts[place] == 0 or columns % (nf4.BLOCK * state.peers.size) == 0:
            return parts
        # The cuts go through blocks of NF4, so the ranks gather the bytes, and each takes the blocks that it needs.
        own = state.peers.share_of(columns)
        first, last = own.start // nf4.BLOCK, ceil_div(own.stop, nf4.BLOCK)
        packed = state.peers.gathered(parts[place], nf4.packed_shape(self._shape)[1])
        blocks = packed[:, first * nf4.BLOCK_BYTES : last * nf4.BLOCK_BYTES].contiguous()
        return parts | {place: blocks, (self._base, "packed_columns"): (own.start % nf4.BLOCK, own.numel)}

    def _multiply(self, state: SplitState, layer: Forward, inputs: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError


def is_linear(module: nn.Module) -> bool:
    """A subclass with a forward pass of its own may do anything, but for the two of transformers that are known."""
    kind = type(getattr(module, "base_layer", module))
    return kind.forward is nn.Linear.forward or kind.__name__ in ("Conv1D", "FalconLinear")


class Colwise(_Linear):
    """Each rank computes some of the outputs; if these are several `blocks` end to end, some of each block."""

    def __init__(self, module: nn.Module, is_paired: bool = True, blocks: int = 1) -> None:
        super().__init__(module)
        self.opens_pair = is_paired
        self._blocks = blocks
        self.cuts = {(self._base, "weight"): self._output_dimension} | dict.fromkeys(self._ups, 0)
        if self._has_bias:
            self.cuts[self._base, "bias"] = 0
        self.shared = list(self._downs)
        if self._outputs % blocks:
            raise Misfit(f"has {self._outputs} outputs, which are not {blocks} equal blocks")
        noun = "outputs" if blocks == 1 else "outputs a block"
        self.counts = [Count(self._outputs // blocks, noun, must_be_even=is_paired)]

    def stand_ins(self, state: SplitState) -> dict[Place, Any]:
        width = {(self._base, "nf"): state.peers.share_of(self._outputs).numel} if self._is_transposed else {}
        return super().stand_ins(state) | width

    def _multiply(self, state: SplitState, layer: Forward, inputs: torch.Tensor) -> torch.Tensor:
        part: torch.Tensor = layer(state.share_input(inputs))  # (..., outputs / ranks)
        if self.opens_pair and state.is_paired:
            state.is_in_pair = True
            return part if self._blocks == 1 else state.peers.regrouped(part, self._blocks)
        if not state.is_in_pair:
            state.forget_input()
        return state.peers.gathered(part, self._outputs)


class Rowwise(_Linear):
    """Each rank multiplies some of the inputs, and the ranks add up what they get."""

    def __init__(self, module: nn.Module, is_paired: bool = True) -> None:
        super().__init__(module)
        self.closes_pair = is_paired
        self.cuts = {(self._base, "weight"): 1 - self._output_dimension} | dict.fromkeys(self._downs, 1)
        self.shared = list(self._ups)
        # Dropout, which an adapter has on its input, finds a feature's place only among equal parts.
        self.counts = [Count(self._inputs, "inputs", must_be_even=is_paired or bool(self._downs))]

    def stand_ins(self, state: SplitState) -> dict[Place, Any]:
        bias = {(self._base, "bias"): state.peers.once(self._base.bias)} if self._has_bias else {}
        return super().stand_ins(state) | bias

    def _multiply(self, state: SplitState, layer: Forward, inputs: torch.Tensor) -> torch.Tensor:
        peers = state.peers
        if self.closes_pair and state.is_paired:
            term = layer(inputs)  # (..., outputs)
            state.end_pair()
        else:
            with exchanged(current_places(), peers.rank, peers.size):
                term = layer(peers.sliced(inputs))
        return peers.summed(term)


# Embeddings.


class _Embedding(Style):
    def __init__(self, module: nn.Module, dimension: int, noun: str) -> None:
        super().__init__(module)
        if not isinstance(module, nn.Embedding):
            raise Misfit(f"is a {type(module).__name__}, and the style is for an nn.Embedding")
        self._padding = module.padding_idx
        self._total = module.weight.shape[dimension]
        self.cuts = {(module, "weight"): dimension}
        self.shared = [place for place in parameter_places(module) if place not in self.cuts]
        self.counts = [Count(self._total, noun, must_be_even=False)]


class WordwiseEmbedding(_Embedding):
    """A vocabulary-parallel embedding: each rank looks up the token ids that it has, and gives zeros for the others."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, 0, "words")

    def run(self, state: SplitState, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        words, *others = args or [kwargs.pop(next(iter(kwargs)))]
        own = state.peers.share_of(self._total)
        # An id that no rank has is left in, so that the lookup fails as it does in one process.
        is_known = (words >= 0) & (words < self._total)
        is_anothers = is_known & ((words < own.start) | (words >= own.stop))

        has_padding = self._padding is not None and own.start <= self._padding < own.stop
        padding = self._padding - own.start if self._padding is not None and has_padding else None
        with overridden(self.stand_ins(state) | {(self.module, "padding_idx"): padding}):
            vectors = forward((words - own.start).masked_fill(is_anothers, 0), *others, **kwargs)  # (..., width)
        return state.peers.summed(vectors.masked_fill(is_anothers[..., None], 0))


class FeaturewiseEmbedding(_Embedding):
    """Each rank looks up a part of every vector."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, 1, "features")
        if type(module).forward is not nn.Embedding.forward:
            raise Misfit("has a forward pass of its own, which may need whole vectors")

    def run(self, state: SplitState, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        return state.peers.gathered(super().run(state, forward, *args, **kwargs), self._total)


# Parameters and attributes used between a colwise layer and its rowwise one.


class SharedParameters(Style):
    """Parameters that act on every rank's part alike, such as the weight of a norm over each head."""

    def __init__(self, module: nn.Module, key: str | None = None) -> None:
        super().__init__(module)
        self.shared = parameter_places(module) if key is None else [(module, key)]

    def stand_ins(self, state: SplitState) -> dict[Place, Any]:
        return super().stand_ins(state) if state.is_paired else {}


class SplitVector(Style):
    """A parameter with an element for each head or feature, such as attention's sinks."""

    def __init__(self, module: nn.Module, key: str) -> None:
        super().__init__(module)
        shape = getattr(module, key).shape
        if len(shape) != 1:
            raise Misfit("is a parameter, and only a vector can be split apart from its layer. Name the layer")
        self._total = shape[0]
        self.cuts = {(module, key): 0}
        self.counts = [Count(self._total, "elements", must_be_even=True)]

    def stand_ins(self, state: SplitState) -> dict[Place, Any]:
        parts = super().stand_ins(state)
        if state.is_paired:
            return parts
        return {place: state.peers.gathered(part, self._total) for place, part in parts.items()}


class DividedNumber(Style):
    """An attribute by which a module reshapes its features, such as its number of heads."""

    def __init__(self, module: nn.Module, key: str) -> None:
        super().__init__(module)
        self._place = (module, key)
        self._total = getattr(module, key)
        self.counts = [Count(self._total, "as its value", must_be_even=True)]

    def stand_ins(self, state: SplitState) -> dict[Place, Any]:
        return {self._place: self._total // state.peers.size} if state.is_paired else {}


class LatentKeys(Style):
    """DeepSeek's projection to compressed keys. Its last features go to every head, past the colwise layer."""

    def __init__(self, module: nn.Module, rotated_width: int) -> None:
        super().__init__(module)
        self._rotated_width = rotated_width

    def run(self, state: SplitState, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)  # (..., latent_width + rotated_width)
        if not state.is_paired:
            return output
        latent, rotated = output.split([output.shape[-1] - self._rotated_width, self._rotated_width], dim=-1)
        return torch.cat([latent, state.peers.shared(rotated)], dim=-1)


# Mixtures of experts.


class Experts(Style):
    """Each rank holds whole experts, and computes the tokens that chose those.

    transformers' plan cuts every expert instead, which would leave a rank two strips of each fused matrix. The sum over
    the ranks is the same.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self._total: int = getattr(module, "num_experts", 0)
        own = dict(module.named_parameters(recurse=False))
        is_stacked = all(parameter.shape[0] == self._total for parameter in own.values())
        if not (own and is_stacked and hasattr(module, "_is_expert_parallel")):
            raise Misfit("holds its experts in another way than transformers' usual one")
        self.cuts = {(module, key): 0 for key in own}
        self.shared = [place for place in parameter_places(module) if place not in self.cuts]
        self.counts = [Count(self._total, "experts", must_be_even=True)]

    def run(self, state: SplitState, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        hidden, chosen, weights = *args, *kwargs.values()  # (tokens, width), and twice (tokens, experts_a_token)
        peers = state.peers
        own = peers.share_of(self._total)
        is_anothers = (chosen < own.start) | (chosen >= own.stop)
        # The number after the last stands for no expert. The gathered mode tests that by doing without it.
        chosen = (chosen - own.start).masked_fill(is_anothers, own.numel if state.is_paired else 0)
        hidden = peers.shared(hidden)
        weights = peers.shared(weights).masked_fill(is_anothers, 0)

        tensors = self.stand_ins(state)
        numbers = {(self.module, "num_experts"): own.numel, (self.module, "_is_expert_parallel"): True}
        with overridden(tensors | numbers):
            term = forward(hidden, chosen, weights)
        return peers.summed(_Anchored.apply(term, hidden, weights, *tensors.values()))


class _Anchored(torch.autograd.Function):
    """Returns its first argument, tied to the others in the graph: a rank with idle experts still joins collectives."""

    @staticmethod
    def forward(ctx: Any, term: torch.Tensor, *anchors: torch.Tensor) -> torch.Tensor:
        # Recomputation stops at the last tensor that was saved, which must be at the same place on every rank.
        ctx.save_for_backward(term.new_empty(0))
        ctx.anchor_count = len(anchors)
        return term.view_as(term)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        _ = ctx.saved_tensors  # and it must start at the same place
        return gradient, *[None] * ctx.anchor_count


MODULE_STYLES: dict[str, Callable[[nn.Module], Style]] = {
    "colwise": Colwise,
    "rowwise": Rowwise,
    "packed_colwise": partial(Colwise, blocks=2),
    "qkv_colwise": partial(Colwise, blocks=3),
    "colwise_gather_output": partial(Colwise, is_paired=False),
    "colwise_rep": partial(Colwise, is_paired=False),
    "rowwise_split_input": partial(Rowwise, is_paired=False),
    "rowwise_rep": partial(Rowwise, is_paired=False),
    "embedding_rowwise": WordwiseEmbedding,
    "embedding_colwise": FeaturewiseEmbedding,
    "replicated_with_grad_allreduce": SharedParameters,
    "moe_tp_experts": Experts,
}
PARAMETER_STYLES: dict[str, Callable[[nn.Module, str], Style]] = {
    "colwise": SplitVector,
    "replicated_with_grad_allreduce": SharedParameters,
}
