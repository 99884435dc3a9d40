"""What torch's FSDP and FairScale's share: preparing a model for sharding, choosing its units, and mixed precision."""

import logging
import warnings
from collections import Counter
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from functools import partial, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_any, tree_leaves, tree_map_only

from accel.common import devices
from accel.common.errors import ConfigurationError, some_of
from accel.common.processes import return_freed_memory
from accel.common.ranks import Ranks
from accel.common.torch_versions import let_fsdp_shard_integers
from accel.parallel.options import TrainingOptions, with_dense_gradients
from accel.parallel.state.deferred_init import DeferredShards
from accel.parallel.state.gradients import broadcast_from_first
from accel.transforms.patching import Forward, Patch, find_blocks, is_callable, patch_forward
from accel.transforms.probe import (
    SKIPPED_AT_RANDOM,
    ModelFacts,
    find_model_facts,
    refuse_on_several_ranks,
    refuse_on_shards,
)

logger = logging.getLogger(__name__)

_LARGE_MODEL_BYTES = 256 << 20


# Recurrent layers.
#
# On a GPU, `flatten_parameters` moves an LSTM's or GRU's weights into one buffer for cuDNN, and the layer calls it
# whenever its weights are other tensors than before. FSDP would go on gathering into the memory that they have left.


def keep_weights_in_place(model: nn.Module) -> None:
    """Disable `flatten_parameters`. cuDNN then copies the weights in each call, cheaply beside the all-gather."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            vars(module)["flatten_parameters"] = _leave_in_place
            warnings.filterwarnings("ignore", message="RNN module weights are not part of single contiguous chunk")


def _leave_in_place() -> None:
    pass


# Choosing the FSDP units. A block that can't be all-gathered on its own is gathered with the module around it.


def possible_units(model: nn.Module, wanted: set[nn.Module]) -> dict[str, nn.Module]:
    """Return, by path, the modules of `wanted` that can be FSDP units as far as the model's structure tells."""
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))

    def stands_alone(unit: nn.Module) -> bool:
        """A parameter that is tied to one outside must be gathered by a unit that holds both."""
        inside = Counter(parameter for _, parameter in unit.named_parameters(remove_duplicate=False))
        return is_callable(unit) and all(uses[p] == count for p, count in inside.items())

    units = {path: unit for path, unit in model.named_modules() if path and unit in wanted and stands_alone(unit)}
    # FairScale puts a wrapper in a unit's place, which a call through a plain list would pass by.
    listed = {id(leaf) for module in model.modules() for leaf in tree_leaves(vars(module) | {"_modules": None})}
    return {path: unit for path, unit in units.items() if id(unit) not in listed}


def _without_obstacles(possible: dict[str, nn.Module], facts: ModelFacts) -> list[nn.Module]:
    """Return the possible units that the forward-pass probe didn't rule out, innermost first."""
    for reason in dict.fromkeys(facts.obstacles.values()):
        paths = [path for path in possible if facts.obstacles.get(path) == reason]
        logger.warning("Gathered with the module around them, since %s: %s.", reason, some_of(paths, 4))
    chosen = [path for path in possible if path not in facts.obstacles]
    return [possible[path] for path in sorted(chosen, key=lambda path: -path.count("."))]


# Preparing a model whose ranks will each hold a part of it.

Unit = tuple[nn.Module, list[nn.Parameter]]
"""A module that is all-gathered as one, with the parameters that are in no unit within it."""


@dataclass
class Sharding:
    """A backend's settings for FSDP, and what it has been handed while the model was being built."""

    device: torch.device
    mixed_precision: bool = False
    auto_wrap: bool = True
    allows_skipped_layers: bool = True
    marked: list[nn.Module] = field(default_factory=list)
    """The modules that went through `wrap_module`."""

    def __post_init__(self) -> None:
        self.deferred = DeferredShards(self.device)

    def start(self, model: nn.Module, options: TrainingOptions) -> TrainingOptions:
        """Collective. Make the model ready to be probed and divided, and return the options that it will run with."""
        self.deferred.unseal(model)
        for buffer in model.buffers():
            buffer.data = buffer.data.to(self.device)
        broadcast_from_first(model.buffers())
        options = with_dense_gradients(model, options)
        return replace(options, amp_dtype=options.half_dtype) if self.mixed_precision else options

    def gather_dtype(self, options: TrainingOptions) -> torch.dtype | None:
        return options.half_dtype if self.mixed_precision else None

    def choose_units(
        self, model: nn.Module, options: TrainingOptions, example: dict[str, Any] | None
    ) -> list[nn.Module]:
        """Collective. Return the FSDP units within the model, innermost first."""
        if not dist.is_initialized():
            raise ConfigurationError("A sharded backend needs a process group: call accel.init_distributed() first.")
        _refuse_gradient_hooks(model)
        if devices.is_host(self.device) and sum(p.nbytes for p in model.parameters()) > _LARGE_MODEL_BYTES:
            return_freed_memory()
        keep_weights_in_place(model)
        if not all(parameter.is_floating_point() for parameter in model.parameters()):
            let_fsdp_shard_integers()

        wanted = set(self.marked)
        self.marked.clear()
        if self.auto_wrap:
            wanted.update(_blocks_beside(model, wanted))
        if self.mixed_precision:  # these need weights of the type of their float32 statistics
            wanted.update(module for module in model.modules() if keeps_float32(module))
        possible = possible_units(model, wanted)

        dtype = options.amp_dtype
        with torch.autocast(self.device.type, dtype, cache_enabled=False) if dtype else nullcontext():
            found_here = find_model_facts(model, example, self.device, possible)
        facts = ModelFacts(**Ranks().broadcast(asdict(found_here)))  # all ranks must choose the same units
        self._check(facts)
        return _without_obstacles(possible, facts)

    def _check(self, facts: ModelFacts) -> None:
        refuse_on_shards(facts)
        if dist.get_world_size() > 1:
            refuse_on_several_ranks(facts)
        skipped = [path for path, reason in facts.obstacles.items() if reason == SKIPPED_AT_RANDOM]
        if skipped and not self.allows_skipped_layers:
            raise ConfigurationError(
                f"model: skips {some_of(skipped, 3)} at random (layerdrop), and this backend needs every rank to run "
                "the same layers. Turn that off, or use the 'torch' or 'torch_fsdp' backend."
            )


def with_parameters(modules: Iterable[nn.Module], root: nn.Module) -> list[Unit]:
    """Give each parameter to the innermost of the modules that has it. The root comes last, and takes the rest."""
    taken: set[nn.Parameter] = set()
    units = []
    for module in [*modules, root]:
        own = [parameter for parameter in module.parameters() if parameter not in taken]
        taken.update(own)
        if own or module is root:
            units.append((module, own))
    return units


def _refuse_gradient_hooks(model: nn.Module) -> None:
    hooked = [name for name, parameter in model.named_parameters() if parameter._backward_hooks]
    if hooked:
        raise ConfigurationError(
            f"model: the gradient hook on {some_of(hooked, 3)} would be lost in sharding. "
            "Do its work in forward, or use the 'torch' or 'pipeline' backend."
        )


def _blocks_beside(model: nn.Module, marked: set[nn.Module]) -> list[nn.Module]:
    """Return the blocks to wrap automatically: all, or if the model marked its own, those of unmarked frozen parts.

    A frozen teacher that the model holds marks none, and would otherwise stay whole.
    """
    if not marked:
        return find_blocks(model)
    unmarked = [part for part in model.children() if marked.isdisjoint(part.modules())]
    frozen = [part for part in unmarked if not any(parameter.requires_grad for parameter in part.parameters())]
    return [block for part in frozen for block in find_blocks(part)]


def copy_views(unit: nn.Module) -> None:
    """Clone outputs that are views: one changed in place would lose the hook that all-gathers for the backward pass."""
    patch_forward(unit, Patch.FSDP, lambda forward: wraps(forward)(partial(_with_copied_views, forward)))


def _with_copied_views(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    def is_view(leaf: Any) -> bool:
        return isinstance(leaf, torch.Tensor) and leaf.requires_grad and leaf._is_view()

    output = forward(*args, **kwargs)
    return tree_map_only(is_view, torch.clone, output) if tree_any(is_view, output) else output


def keeps_float32(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._NormBase)


def autocast_forward(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Weights gathered in half precision need autocast around them, in a hand-written loop too."""
    patch_forward(model, Patch.FSDP, torch.autocast(device.type, dtype, cache_enabled=False))
