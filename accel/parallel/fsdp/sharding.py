"""What the two FSDP backends share: preparing a model and its units, and mixed precision."""

from dataclasses import asdict, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_any, tree_map_only

from accel.common import devices
from accel.common.errors import ConfigurationError, some_of
from accel.common.processes import return_freed_memory
from accel.common.ranks import Ranks
from accel.costs.memory import ModelSize, rank_bytes
from accel.parallel.accelerator import DdpAccelerator, M
from accel.parallel.blocks import find_blocks
from accel.parallel.fsdp.recurrent import keep_weights_in_place
from accel.parallel.fsdp.units import choose_units, possible_units
from accel.parallel.habits.refusals import refuse_on_several_ranks, refuse_on_shards
from accel.parallel.habits.watch import SKIPPED_AT_RANDOM, Habits, find_habits
from accel.parallel.options import TrainingOptions, with_dense_gradients
from accel.parallel.state.gradients import broadcast_from_first
from accel.parallel.state.stash import Stash

_LARGE_MODEL_BYTES = 256 << 20


class ShardingAccelerator(DdpAccelerator):
    def __init__(
        self, *, mixed_precision: bool, auto_wrap: bool, example_batch: dict[str, Any] | None, **placement: Any
    ) -> None:
        super().__init__(**placement)
        self.mixed_precision = mixed_precision
        self.auto_wrap = auto_wrap
        self._example_batch = example_batch
        self.stash = Stash(self.device)
        self._marked: list[nn.Module] = []

    def wrap_module(self, module: M) -> M:
        self.stash.add(module)
        self._marked.append(module)
        return module

    def adopt_pretrained(self, module: M) -> M:
        self.stash.defer(module)
        return module

    def estimate_memory(self, size: ModelSize, options: TrainingOptions) -> int:
        return rank_bytes(size, options.optimizer_states, shards=self.shard_count)

    @property
    def shard_count(self) -> int:
        """How many ranks hold one copy of the model between them."""
        return self.world_size

    @property
    def gather_dtype(self) -> torch.dtype | None:
        return self.options.half_dtype if self.mixed_precision else None

    def start_sharding(self, model: nn.Module) -> list[tuple[nn.Module, list[nn.Parameter]]]:
        """Collective. The units, innermost first and the model last, each with the parameters that it will manage."""
        if not dist.is_initialized():
            raise ConfigurationError("A sharded backend needs a process group: call accel.init_distributed() first.")
        if self.mixed_precision:
            self.options = replace(self.options, amp_dtype=self.options.half_dtype)
        self.stash.unseal(model)
        _refuse_gradient_hooks(model)

        if devices.is_host(self.device) and sum(p.nbytes for p in model.parameters()) > _LARGE_MODEL_BYTES:
            return_freed_memory()
        for buffer in model.buffers():
            buffer.data = buffer.data.to(self.device)
        broadcast_from_first(model.buffers())
        self.options = with_dense_gradients(model, self.options)
        keep_weights_in_place(model)

        # A parameter belongs to the innermost unit that has it.
        taken: set[nn.Parameter] = set()
        units = []
        for unit in [*self._choose_units(model), model]:
            own = [parameter for parameter in unit.parameters() if parameter not in taken]
            taken.update(own)
            if own or unit is model:
                units.append((unit, own))
                unit.register_forward_hook(_copy_views)
        self._marked.clear()
        return units

    def _choose_units(self, model: nn.Module) -> list[nn.Module]:
        wanted = set(self._marked)
        if self.auto_wrap:
            wanted.update(_blocks_beside(model, wanted))
        if self.mixed_precision:  # these need weights of the type of their float32 statistics
            wanted.update(module for module in model.modules() if keeps_float32(module))
        possible = possible_units(model, wanted)

        example = self._example_batch or self.options.example_batch
        found_here = find_habits(model, example, self.device, possible)
        habits = Habits(**Ranks().broadcast(asdict(found_here)))  # all ranks must choose the same units
        self._check(habits)
        return choose_units(possible, habits)

    def _check(self, habits: Habits) -> None:
        refuse_on_shards(habits)
        if self.world_size > 1:
            refuse_on_several_ranks(habits)
        skipped = [path for path, obstacle in habits.obstacles.items() if obstacle == SKIPPED_AT_RANDOM]
        if skipped and not self.allows_skipped_layers:
            raise ConfigurationError(
                f"model: skips {some_of(skipped, 3)} at random (layerdrop), and this backend needs every rank to run "
                "the same layers. Turn that off, or use the 'torch' or 'torch_fsdp' backend."
            )


def _refuse_gradient_hooks(model: nn.Module) -> None:
    hooked = [name for name, parameter in model.named_parameters() if parameter._backward_hooks]
    if hooked:
        raise ConfigurationError(
            f"model: the gradient hook on {some_of(hooked, 3)} would be lost in sharding. "
            "Do its work in forward, or use the 'torch' or 'pipeline' backend."
        )


def _blocks_beside(model: nn.Module, marked: set[nn.Module]) -> list[nn.Module]:
    """A model that marks its blocks has chosen them. A frozen teacher that it holds has not, and would stay whole."""
    if not marked:
        return find_blocks(model)
    unmarked = [part for part in model.children() if marked.isdisjoint(part.modules())]
    frozen = [part for part in unmarked if not any(parameter.requires_grad for parameter in part.parameters())]
    return [block for part in frozen for block in find_blocks(part)]


def _copy_views(unit: nn.Module, inputs: Any, output: Any) -> Any:
    """A hook on a unit's output gathers its weights for the backward pass. A view loses it if changed in place."""

    def is_view(leaf: Any) -> bool:
        return isinstance(leaf, torch.Tensor) and leaf.requires_grad and leaf._is_view()

    return tree_map_only(is_view, torch.clone, output) if tree_any(is_view, output) else output


def keeps_float32(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._NormBase)


def autocast_forward(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Weights gathered in half precision need autocast around them, in a hand-written loop too."""
    model.forward = torch.autocast(device.type, dtype, cache_enabled=False)(model.forward)
