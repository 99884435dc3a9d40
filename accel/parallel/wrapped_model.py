"""A model as a backend runs it. Every default here is right for a model that each rank holds whole."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from accel.checkpoint.manifest import EXTRA_STATE, MODEL
from accel.checkpoint.regions import whole
from accel.checkpoint.sources import HUGGINGFACE_PREFIX, open_saved
from accel.checkpoint.state import CheckpointState, StateReader
from accel.checkpoint.tensors import Catalog, TensorSource, is_extra_state, plain_name, plain_names
from accel.common import devices
from accel.common.errors import CheckpointError, some_of
from accel.common.randomness import preserved_randomness
from accel.parallel.habits.refusals import refuse_on_several_ranks, refuse_writes_that_add_up
from accel.parallel.habits.watch import attributes_kept, find_habits
from accel.parallel.microbatches import Microbatch, StepResult, loss_of, to_device
from accel.parallel.options import TrainingOptions
from accel.parallel.state import gradients, optimizer_state
from accel.parallel.state.optimizer_trial import (
    FLAT_RANGES,
    REPLICAS,
    SOME_PARAMETERS,
    Holding,
    OptimizerFactory,
    try_optimizer,
)
from accel.parallel.state.shards import Shard, gather_state, spread
from accel.parallel.state.sparse_rows import make_dense, touch_finders

StateDictType = dict[str, Any]


class LoadStateDictReturnType(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class ShardedModuleMixin:
    """Marks a wrapper that holds only a part of its module's parameters."""

    def get_original_module(self) -> nn.Module:
        raise NotImplementedError


class DdpWrappedModel:
    """Methods are local unless they say that they are collective."""

    lockstep = True
    """Whether every rank must run the same number of microbatches; the trainer adds fillers to make it so."""
    microbatch_overhead = 32.0
    """What one more microbatch costs, in tokens. The loader weighs it against padding."""
    communication_seconds = 0.0
    """A running total of the time that this thread was busy, and not merely waiting, with communication."""
    _written: Sequence[nn.Parameter] = ()
    """The parameters that a forward pass changes."""
    _sparse: frozenset[str] = frozenset()
    """The parameters that a function, and not a layer, gives sparse gradients."""

    def __init__(self, model: nn.Module, local_rank: int | None = None, world_size: int | None = None) -> None:
        self.model = model
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.local_rank = self.rank if local_rank is None else local_rank
        self.world_size = world_size or (dist.get_world_size() if dist.is_initialized() else 1)
        self.is_primary = self.rank == 0
        """True on one rank of the whole job."""
        self.options = TrainingOptions()

    # Where things are.

    @property
    def module(self) -> nn.Module:
        """The model without its wrappers."""
        module = self.model
        while isinstance(module, DistributedDataParallel | ShardedModuleMixin) or "_orig_mod" in module._modules:
            is_sharding = isinstance(module, ShardedModuleMixin)
            module = module.get_original_module() if is_sharding else next(module.children())  # type: ignore[operator]
        return module

    @property
    def is_sharded(self) -> bool:
        return isinstance(self.model, ShardedModuleMixin)

    @property
    def device(self) -> torch.device:
        """Where batches go."""
        return next((parameter.device for parameter in self.model.parameters()), devices.HOST)

    @property
    def data_parallel_rank(self) -> int:
        """Ranks of the same number are given the same rows."""
        return self.rank

    @property
    def data_parallel_size(self) -> int:
        return self.world_size

    def catalog(self) -> Catalog:
        """The names, shapes and ties of the whole model's state."""
        return Catalog.of(self._plain_state(keep_vars=True))

    def shards(self) -> list[Shard]:
        """What this rank holds. Replicas share the work of saving, but buffers are always rank 0's."""
        if self.is_sharded:
            raise NotImplementedError(f"{type(self).__name__} is sharded, so it should subclass ShardedWrappedModel.")
        state = self._plain_state(keep_vars=True)
        tensors = {name: state[name] for name in Catalog.of(state).tensors}
        owners = spread({name: t.nbytes for name, t in tensors.items() if isinstance(t, nn.Parameter)}, self.world_size)
        return [Shard(name, t, whole(t.shape), owned=owners.get(name, 0) == self.rank) for name, t in tensors.items()]

    # One step.

    def prepare(self, example_batch: dict[str, Any]) -> None:
        """Collective; called once, before the optimizer exists, with the same batch on every rank.

        DDP lays out its buckets anew after its first backward pass, which changes the order of sums. A pass here
        that counts for nothing makes the first step of a resumed run add up exactly like any other.
        """
        if self.is_sharded:
            return
        self._adapt_to_habits(example_batch)
        self._settle_on(example_batch)
        if self.world_size > 1:
            with self.leaving_no_trace():
                self.forward_backward([Microbatch.filler(example_batch)])

    def build_optimizer(self, factory: OptimizerFactory) -> torch.optim.Optimizer:
        """The factory gets the trainable parameters that this rank updates, under their unwrapped names.

        Before that it is tried on small stand-ins, and refused if its update would not be that of one process.
        """
        catalog = self.catalog()
        trainable = [s for s in self.shards() if isinstance(s.holder, nn.Parameter) and s.holder.requires_grad]
        if trainable and (holding := self._holding(trainable)):
            dimensions = {shard.name: len(catalog[shard.name].shape) for shard in trainable}
            try_optimizer(factory, dimensions, trainable[0].holder.device, holding)

        named: dict[int, tuple[str, Any]] = {}
        for shard in trainable:
            named.setdefault(id(shard.holder), (shard.name, shard.holder))
        return self._told_of_sparse_rows(factory(list(named.values())))

    def forward_backward(
        self, microbatches: Sequence[Microbatch], scaler: torch.amp.GradScaler | None = None
    ) -> StepResult:
        """Collective. Add the step's gradient: that of each microbatch's loss times its share, over all ranks."""
        result = StepResult()
        self.sync_buffers()
        for index, microbatch in enumerate(microbatches, 1):
            accumulation = self.accumulating() if index < len(microbatches) else nullcontext()
            with accumulation, self._buffers_kept(microbatch.is_filler):
                with self.autocast():
                    output = self.model(**to_device(microbatch.batch, self.device))
                loss = loss_of(output) * (microbatch.share * self.data_parallel_size)  # the backend averages
                self._backward(scaler.scale(loss) if scaler else loss, microbatch)
            result.add(microbatch, output)
        return result

    @torch.no_grad()
    def evaluate(self, microbatches: Sequence[Microbatch]) -> StepResult:
        """Collective. The same without gradients; the caller has set the mode and called `sync_buffers`."""
        result = StepResult()
        for microbatch in microbatches:
            with self.autocast():
                result.add(microbatch, self.model(**to_device(microbatch.batch, self.device)))
        return result

    def autocast(self) -> AbstractContextManager[Any]:
        dtype = self.options.amp_dtype
        return torch.autocast(self.device.type, dtype) if dtype else nullcontext()

    def accumulating(self) -> AbstractContextManager[Any]:
        """The context of each microbatch of a step but the last."""
        return self.no_sync()

    def no_sync(self) -> AbstractContextManager[Any]:
        """Backward passes in this context, with their forward passes, keep their gradients on this rank."""
        return getattr(self.model, "no_sync", nullcontext)()

    def allreduce_grads(self) -> None:
        """Collective. Average the gradients that were left unreduced under `no_sync`."""
        gradients.all_reduce_gradients(self.model.parameters())

    def sync_buffers(self) -> None:
        """Collective. Give every rank the first rank's saved buffers, such as running statistics."""
        if self.world_size > 1:
            gradients.broadcast_from_first(self.saved_buffers())

    def saved_buffers(self) -> list[torch.Tensor]:
        return [
            buffer
            for module in self.model.modules()
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
        ]

    def clip_grad_norm_(self, max_norm: float) -> torch.Tensor:
        """Collective if sharded. Clip by the whole model's norm, and return that norm, the same on every rank."""
        norm = self.grad_norm()
        gradients.clip_(self.local_gradients(), norm, float(max_norm))
        return norm

    def clip_grad_value_(self, limit: float) -> None:
        """Clamp each element of the gradients to `limit` either side of zero."""
        gradients.clamp_(self.local_gradients(), limit)

    def grad_norm(self) -> torch.Tensor:
        return gradients.squared_norm(self.local_gradients(), self.device).sqrt().float()

    def local_gradients(self) -> list[torch.Tensor]:
        return [gradients.elements(parameter) for parameter in self.model.parameters() if parameter.grad is not None]

    def init_grad_scaler(self) -> torch.amp.GradScaler:
        """A scaler with which an overflow on one rank skips the step on all."""
        return gradients.AgreeingGradScaler(self.device)

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """For passes between steps that must not change weights, gradients, buffers or random generators."""
        weights = [parameter.detach().clone() for parameter in self._written]
        with preserved_randomness(self.device), self._buffers_kept(True):
            yield
        for parameter, values in zip(self._written, weights, strict=True):
            parameter.data.copy_(values)
        self.model.zero_grad()

    # State.

    def state_dict(self, *args: Any, **kwargs: Any) -> StateDictType:
        """Never communicates."""
        return self._plain_state(*args, **kwargs)

    def full_state_dict(self) -> StateDictType:
        """Collective. The whole model's state, on every rank, as a copy in main memory."""
        gathered = gather_state(self.checkpoint_state())
        return gathered.weights.state_dict() | gathered.extra_state()

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> LoadStateDictReturnType:
        own = {plain_name(name): name for name in self.module.state_dict()}
        names = self.match_names(list(state_dict))
        loaded = self.module.load_state_dict({own.get(names[k], names[k]): v for k, v in state_dict.items()}, strict)
        return LoadStateDictReturnType([plain_name(name) for name in loaded.missing_keys], loaded.unexpected_keys)

    def load_weights(self, source: TensorSource, strict: bool = True) -> LoadStateDictReturnType:
        """Read this rank's part of each tensor that `source` has under any of its tied names."""
        catalog = self.catalog()
        source = source.renamed(self.match_names(source.catalog.names()).__getitem__)
        # From the first of a tensor's names in the model, to the name that the source has it under.
        found = {catalog.ties.get(name, name): name for name in catalog.names() if name in source.catalog}
        missing = [name for name in catalog.names() if catalog.ties.get(name, name) not in found]
        unexpected = [name for name in source.catalog.names() if name not in catalog]
        for name, stored in found.items():
            if source.catalog[stored].shape != catalog[name].shape:
                shapes = f"{source.catalog[stored].shape} there and {catalog[name].shape} in the model"
                raise CheckpointError(f"{source.origin}: is of another model: '{stored}' has shape {shapes}.")
        if strict and (missing or unexpected):
            raise CheckpointError(
                f"{source.origin}: is of another model. Missing: {some_of(missing) or 'nothing'}. "
                f"Unexpected: {some_of(unexpected) or 'nothing'}."
            )
        for shard in self.shards():
            if shard.name in found:
                source.read_into(found[shard.name], shard.region, shard.view())
        return LoadStateDictReturnType(missing, unexpected)

    def match_names(self, names: Sequence[str]) -> dict[str, str]:
        """For each of another state dict's names, this model's, if they differ only by what wrappers add."""
        catalog = self.catalog()
        matched = {}
        for name, plain in plain_names(names).items():
            candidates = (name, plain, f"module.{plain}", HUGGINGFACE_PREFIX + plain)
            matched[name] = next((candidate for candidate in candidates if candidate in catalog), plain)
        return matched

    def extra_state(self) -> dict[str, Any]:
        return {name: value for name, value in self._plain_state().items() if is_extra_state(name)}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        if state:
            self.load_state_dict(state, strict=False)

    @staticmethod
    def consolidate_sharded_state(sharded_state_files: Sequence[str | os.PathLike[str]]) -> StateDictType:
        """The full state dict, from each rank's saved `state_dict()` in any order. Needs no process group."""
        saved = open_saved(sharded_state_files)
        return saved.weights.state_dict() | saved.extra_state

    def full_optimizer_state_dict(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        """Collective. `{"state": {name: ...}, "param_groups": [...]}` for the whole model, on every rank."""
        state = CheckpointState()
        self.save_optimizer(state, optimizer)
        return optimizer_state.to_state_dict(gather_state(state))

    def load_full_optimizer_state_dict(self, optimizer: torch.optim.Optimizer, state: Mapping[str, Any]) -> None:
        self.load_optimizer(optimizer_state.from_state_dict(state, self.catalog()), optimizer)

    def save_optimizer(self, state: CheckpointState, optimizer: torch.optim.Optimizer) -> None:
        optimizer_state.save_optimizer(state, optimizer, self.shards(), self.catalog())

    def load_optimizer(self, saved: StateReader, optimizer: torch.optim.Optimizer) -> None:
        optimizer_state.load_optimizer(saved, optimizer, self.shards())

    def checkpoint_state(self, optimizer: torch.optim.Optimizer | None = None) -> CheckpointState:
        """This rank's part of a checkpoint. A backend with state of its own adds it with `add_value`."""
        catalog = self.catalog()
        state = CheckpointState(catalog.renamed(lambda name: MODEL + name))
        for shard in self.shards():
            if shard.owned:
                state.add_piece(MODEL + shard.name, catalog[shard.name], shard.region, shard.view())
        if self.rank == 0:
            for name, value in self.extra_state().items():
                state.add_value(EXTRA_STATE + name, value)
        if optimizer is not None:
            self.save_optimizer(state, optimizer)
        return state

    def load_checkpoint_state(self, checkpoint: StateReader, optimizer: torch.optim.Optimizer | None = None) -> None:
        """Load what any backend saved, on any number of ranks. Must not communicate: another rank's read may fail."""
        self.load_weights(checkpoint.weights)
        self.set_extra_state(checkpoint.extra_state())
        if optimizer is not None:
            self.load_optimizer(checkpoint, optimizer)

    def _adapt_to_habits(self, example_batch: dict[str, Any]) -> None:
        """Watch a forward pass of a model that is held whole. All ranks see the same, and so refuse the same."""
        with self.autocast():
            habits = find_habits(self.module, example_batch, self.device)
        parameters = {plain_name(name): parameter for name, parameter in self.module.named_parameters()}
        written = {name: parameters[name] for name in habits.written}
        self._written = list(written.values())

        if self.options.is_for_trainer:  # a hand-written loop may count on its gradients being sparse
            self._sparse = frozenset(habits.sparse)
            for name in self._sparse:
                parameters[name].register_post_accumulate_grad_hook(make_dense)

        if self.world_size > 1:
            refuse_on_several_ranks(habits)
        if self.world_size > 1 and written:
            batch = to_device(example_batch, self.device)
            with self.leaving_no_trace(), attributes_kept(self.module), self.autocast():
                refuse_writes_that_add_up(written, lambda: self.module(**batch))

    def _settle_on(self, example_batch: dict[str, Any]) -> None:
        """Collective. What a backend must decide before its first pass."""

    def _backward(self, loss: torch.Tensor, microbatch: Microbatch) -> None:
        loss.backward()

    def _holding(self, trainable: Sequence[Shard]) -> Holding | None:
        """How this rank's optimizer sees the model; `None` if as in one process."""
        catalog = self.catalog()
        if any(tuple(shard.holder.shape) != catalog[shard.name].shape for shard in trainable):
            return FLAT_RANGES
        if catalog.tensors.keys() - {shard.name for shard in self.shards()}:
            return SOME_PARAMETERS
        return REPLICAS if self.world_size > 1 else None

    def _told_of_sparse_rows(self, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        if hasattr(optimizer, "touch_finders"):
            sparse = self.options.sparse_parameters | self._sparse
            optimizer.touch_finders = touch_finders(self.shards(), self.catalog(), sparse)
        return optimizer

    def _plain_state(self, *args: Any, **kwargs: Any) -> StateDictType:
        state = self.module.state_dict(*args, **kwargs)
        if all(plain_name(name) == name for name in state):
            return state  # as it is, with the modules' versions that torch attaches
        return {plain_name(name): value for name, value in state.items()}

    @contextmanager
    def _buffers_kept(self, keep: bool) -> Iterator[None]:
        if not keep:
            yield
            return
        before = [buffer.clone() for buffer in self.saved_buffers()]
        yield
        for buffer, value in zip(self.saved_buffers(), before, strict=False):
            buffer.data = buffer.data.copy_(value) if buffer.shape == value.shape else value
