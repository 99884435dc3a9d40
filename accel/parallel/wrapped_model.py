"""`DdpWrappedModel`: a model as a backend runs it. The trainer talks to nothing else of a backend."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from accel.checkpoint.manifest import EXTRA_STATE, MODEL
from accel.checkpoint.quantized import as_held
from accel.checkpoint.sources import HUGGINGFACE_PREFIX, open_saved
from accel.checkpoint.state import CheckpointState, StateReader
from accel.checkpoint.tensors import Catalog, TensorSource, is_extra_state, plain_name, plain_names, whole
from accel.common import devices
from accel.common.errors import CheckpointError, some_of
from accel.common.randomness import preserved_randomness
from accel.data.batching.costs import PLAIN_OVERHEAD
from accel.data.microbatches import Microbatch, StepResult, as_packed, loss_of, running, to_device
from accel.parallel.options import TrainingOptions
from accel.parallel.rank_mesh import RankMesh
from accel.parallel.state import gradients, optimizer_state
from accel.parallel.state.optimizers import (
    FLAT_RANGES,
    REPLICAS,
    SOME_PARAMETERS,
    Holding,
    OptimizerFactory,
    local_part,
    shard_optimizer_state,
    try_optimizer,
)
from accel.parallel.state.shards import Shard, gather_state, spread
from accel.parallel.state.sparse_rows import make_dense, touch_finders
from accel.transforms.module_state import attributes_kept
from accel.transforms.probe import find_model_facts, refuse_on_several_ranks, refuse_writes_that_add_up

T = TypeVar("T")
StateDictType = dict[str, Any]


class LoadStateDictReturnType(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class ShardedModuleMixin:
    """Marks a wrapper that holds only a part of its module's parameters."""

    def get_original_module(self) -> nn.Module:
        raise NotImplementedError


class DdpWrappedModel:
    """A model as a backend runs it. Methods are local unless they say that they are collective.

    The defaults are right for a model that each rank holds whole. A backend overrides what it does otherwise.
    """

    lockstep = True
    """Whether every rank must run the same number of microbatches; the trainer adds dummy ones (fillers) for that."""
    microbatch_overhead = PLAIN_OVERHEAD
    """What one more microbatch costs, in tokens. The loader weighs it against padding."""
    least_microbatches = 1
    """How many equally costly microbatches a rank should get in a step. The loader heeds it for packed sequences."""
    communication_seconds = 0.0
    """A running total of the time that this thread was busy, and not merely waiting, with communication."""
    _written: Sequence[nn.Parameter] = ()
    """The parameters that a forward pass changes."""
    _sparse: frozenset[str] = frozenset()
    """The parameters that a function, and not a layer, gives sparse gradients."""
    _zero_group: dist.ProcessGroup | None = None
    """The replicas that shard the optimizer's state (ZeRO-1), if they do."""

    def __init__(self, model: nn.Module, local_rank: int | None = None, world_size: int | None = None) -> None:
        self.model = model
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.local_rank = self.rank if local_rank is None else local_rank
        self.world_size = world_size or (dist.get_world_size() if dist.is_initialized() else 1)
        self.is_primary = self.rank == 0
        """True on one rank of the whole job."""
        self.options = TrainingOptions()

    # The ranks.

    def arrange_ranks(self) -> RankMesh:
        """Return this backend's mesh of ranks. It need not be known before `prepare`, and doesn't change afterwards."""
        return RankMesh(rank=self.rank, replicas=self.world_size)

    @cached_property
    def mesh(self) -> RankMesh:
        """How the ranks are arranged. Ask after `prepare`."""
        # A backend may state its data-parallel rank and size, and nothing else.
        return self.arrange_ranks().numbered(self.data_parallel_rank, self.data_parallel_size)

    @property
    def data_parallel_rank(self) -> int:
        """Ranks of the same number are given the same rows."""
        return self.arrange_ranks().data_parallel_rank

    @property
    def data_parallel_size(self) -> int:
        return self.arrange_ranks().data_parallel_size

    @property
    def device(self) -> torch.device:
        """Where batches go."""
        return next((parameter.device for parameter in self.model.parameters()), devices.HOST)

    # The model.

    @property
    def module(self) -> nn.Module:
        """The model without its wrappers."""
        module = self.model
        while True:
            if isinstance(module, ShardedModuleMixin):
                module = module.get_original_module()
            elif isinstance(module, DistributedDataParallel) or "_orig_mod" in module._modules:  # or compiled
                module = next(module.children())
            else:
                return module

    @property
    def is_sharded(self) -> bool:
        return isinstance(self.model, ShardedModuleMixin)

    def catalog(self) -> Catalog:
        """Return the names, shapes and ties of the whole model's state."""
        return Catalog.of(self._plain_state(keep_vars=True))

    def shards(self) -> list[Shard]:
        """Return this rank's shards. Replicas share the work of saving, but buffers are always rank 0's."""
        if self.is_sharded:
            raise NotImplementedError(f"{type(self).__name__} is sharded, so it should subclass ShardedWrappedModel.")
        state = self._plain_state(keep_vars=True)
        tensors = {name: state[name] for name in Catalog.of(state).tensors}
        sizes = {name: tensor.nbytes for name, tensor in tensors.items() if isinstance(tensor, nn.Parameter)}
        owners = spread(sizes, self.world_size)
        return [
            Shard(name, tensor, whole(tensor.shape), owned=owners.get(name, 0) == self.rank)
            for name, tensor in tensors.items()
        ]

    def saved_buffers(self) -> list[torch.Tensor]:
        return [
            buffer
            for module in self.model.modules()
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
        ]

    @contextmanager
    def whole_model(self) -> Iterator[nn.Module]:
        """Collective on entering. Yield the unwrapped model with all its weights, in eval mode and under `no_grad`.

        Within the block nothing communicates, so each rank may call what it likes. The model must fit on one device.
        """
        self.sync_buffers()
        with self._unsharded(with_values=True) as model:
            modes = {module: module.training for module in model.modules()}
            try:
                with torch.no_grad(), self.autocast(), preserved_randomness(self.device):
                    yield model.eval()
            finally:
                for module, is_training in modes.items():
                    module.training = is_training

    def _unsharded(self, with_values: bool) -> AbstractContextManager[nn.Module]:
        """Yield the model with parameters of their whole shapes. Giving them their values is collective."""
        return nullcontext(self.module)

    def _plain_state(self, *args: Any, **kwargs: Any) -> StateDictType:
        state = self.module.state_dict(*args, **kwargs)
        if all(plain_name(name) == name for name in state):
            return state  # as it is, with the modules' versions that torch attaches
        return {plain_name(name): value for name, value in state.items()}

    # Before the first step.

    def prepare(self, example_batch: dict[str, Any]) -> None:
        """Collective; called once, before the optimizer exists, with the same batch on every rank.

        DDP lays out its buckets anew after its first backward pass, which changes the order of sums. A pass here
        that counts for nothing makes the first step of a resumed run add up exactly like any other.
        """
        if self.is_sharded:
            return
        self._adapt_to_facts(example_batch)
        self._configure_for(example_batch)
        if self.world_size > 1:
            with self.leaving_no_trace(), attributes_kept(self.module):
                self.forward_backward([Microbatch.filler(example_batch)])

    def build_optimizer(self, factory: OptimizerFactory) -> torch.optim.Optimizer:
        """Build the optimizer from the trainable parameters that this rank updates, under their unwrapped names.

        The factory is first tried on small proxy parameters, and refused if its update differs from one process's.
        """
        catalog = self.catalog()
        trainable = [shard for shard in self.shards() if shard.is_trainable]
        if trainable and (holding := self._holding(trainable)):
            dimensions = {shard.name: len(catalog[shard.name].shape) for shard in trainable}
            try_optimizer(factory, dimensions, trainable[0].holder.device, holding)

        named: dict[int, tuple[str, Any]] = {}
        for shard in trainable:
            named.setdefault(id(shard.holder), (shard.name, shard.holder))
        optimizer = factory(list(named.values()))
        self._introduce(optimizer, self.arrange_ranks())
        if self._zero_group is None:
            return optimizer
        introduce_alone = partial(self._introduce, mesh=RankMesh())  # no other rank updates this one's parameters
        return shard_optimizer_state(optimizer, factory, self.shards(), introduce_alone, self._zero_group)

    def init_grad_scaler(self) -> torch.amp.GradScaler:
        """Return a gradient scaler with which an overflow on one rank skips the step on all."""
        return gradients.AgreeingGradScaler(self.device)

    # Passes.

    def forward_backward(
        self, microbatches: Sequence[Microbatch], scaler: torch.amp.GradScaler | None = None
    ) -> StepResult:
        """Collective. Accumulate the step's gradient: of each microbatch's loss times its share, over all ranks."""
        result = StepResult()
        self.sync_buffers()
        for index, microbatch in enumerate(microbatches, 1):
            accumulation = self.accumulating() if index < len(microbatches) else nullcontext()
            # The keys stay for the backward pass, in which a model may compute a part again.
            with accumulation, running(microbatch.keys), self._buffers_kept(microbatch.is_filler):
                with self.autocast():
                    output = self.model(**self.inputs_of(microbatch))
                loss = loss_of(output) * (microbatch.share * self.data_parallel_size)  # the backend averages
                self._backward(scaler.scale(loss) if scaler else loss, microbatch)
            result.add(microbatch, output)
        return result

    @torch.no_grad()
    def evaluate(self, microbatches: Sequence[Microbatch]) -> StepResult:
        """Collective. Run the microbatches without gradients. The caller has set the mode and called `sync_buffers`."""
        result = StepResult()
        for microbatch in microbatches:
            with running(microbatch.keys), self.autocast():
                result.add(microbatch, self.model(**self.inputs_of(microbatch)))
        return result

    @property
    def reduces_once_a_step(self) -> bool:
        """Whether gradients are sent only in a step's last backward pass, which must then reach every parameter."""
        return not self.is_sharded

    @property
    def survives_failed_pass(self) -> bool:
        """Whether a pass that has raised can be run again. A wrapper, or another rank, would be left in its middle."""
        return self.world_size == 1 and not self.is_sharded and self.model is self.module and not self._written

    @property
    def computes_loss(self) -> bool:
        """Whether this rank sees the model's output. In a pipeline, only the last stage does."""
        return True

    def divide(self, microbatches: Sequence[Microbatch]) -> Sequence[Microbatch]:
        """Collective. Return the microbatches that `forward_backward` would run for these."""
        return microbatches

    def inputs_of(self, microbatch: Microbatch) -> dict[str, Any]:
        """Return the model's keyword arguments: the batch as the model packs it, on the device."""
        return dict(to_device(as_packed(self.module, microbatch.batch), self.device))

    def call_module(self, function: Callable[[nn.Module], T]) -> T:
        """Collective, without gradients. Call `function` with the unwrapped model, whose parts it may run.

        Every rank must run the same parts in the same order.
        """
        return function(self.module)

    @property
    def has_stages(self) -> bool:
        """Whether `call_module` must lend each rank the weights of other stages."""
        return False

    def runs_in_stages(self, caching: Sequence[nn.Module] | None) -> bool:
        """Return whether `pass_through_stages` can run passes in which these modules keep something for the next."""
        return False

    def pass_through_stages(
        self, forward: Callable[[], torch.Tensor], finish: Callable[[torch.Tensor], torch.Tensor], like: torch.Tensor
    ) -> torch.Tensor:
        """Collective, without gradients. Return `finish(forward())` on all stages, each having run its own layers.

        `forward` is one pass of the model, and the last stage calls `finish`, whose result has the form of `like`.
        """
        raise NotImplementedError

    def autocast(self) -> AbstractContextManager[Any]:
        dtype = self.options.amp_dtype
        # The cache would hold every weight's copy to the end of the pass, which only a backward pass needs.
        caches = torch.is_grad_enabled() and not self.options.activation_checkpointing
        return torch.autocast(self.device.type, dtype, cache_enabled=caches) if dtype else nullcontext()

    def sync_buffers(self) -> None:
        """Collective. Give every rank the first rank's saved buffers, such as running statistics."""
        if self.world_size > 1:
            gradients.broadcast_from_first(self.saved_buffers())

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """Undo the passes run in this context: restore weights, buffers and RNG state, and clear the gradients."""
        with self.keeping_state():
            yield
        self.model.zero_grad()

    @contextmanager
    def keeping_state(self) -> Iterator[None]:
        """Restore what the forward passes in this context change: weights, buffers and RNG state."""
        weights = [parameter.detach().clone() for parameter in self._written]
        with preserved_randomness(self.device), self._buffers_kept(True):
            yield
        for parameter, values in zip(self._written, weights, strict=True):
            parameter.data.copy_(values)

    # Gradients.

    def accumulating(self) -> AbstractContextManager[Any]:
        """Return the context for gradient accumulation, put around each microbatch of a step but the last."""
        return self.no_sync()

    def no_sync(self) -> AbstractContextManager[Any]:
        """Backward passes in this context, with their forward passes, keep their gradients on this rank."""
        return getattr(self.model, "no_sync", nullcontext)()

    def allreduce_grads(self) -> None:
        """Collective. Average the gradients that were left unreduced under `no_sync`."""
        gradients.all_reduce_gradients(self.model.parameters())

    def grad_norm(self) -> torch.Tensor:
        return gradients.squared_norm(self.local_gradients(), self.device).sqrt().float()

    def local_gradients(self) -> list[torch.Tensor]:
        return [gradients.elements(parameter) for parameter in self.model.parameters() if parameter.grad is not None]

    def clip_grad_norm_(self, max_norm: float) -> torch.Tensor:
        """Collective if sharded. Clip by the whole model's norm, and return that norm, the same on every rank."""
        norm = self.grad_norm()
        gradients.clip_(self.local_gradients(), norm, float(max_norm))
        return norm

    def clip_grad_value_(self, limit: float) -> None:
        """Clamp each element of the gradients to `limit` either side of zero."""
        gradients.clamp_(self.local_gradients(), limit)

    # Checkpoints.

    def checkpoint_state(self, optimizer: torch.optim.Optimizer | None = None) -> CheckpointState:
        """Return this rank's part of a checkpoint. A backend with state of its own adds it with `add_value`."""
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

    def save_optimizer(self, state: CheckpointState, optimizer: torch.optim.Optimizer) -> None:
        own = local_part(optimizer)
        shards = self.shards()
        if own is not optimizer:  # under ZeRO-1 each replica saves the state that it alone has
            shards = [replace(shard, owned=not self._is_copy(shard.name)) for shard in shards]
        optimizer_state.save_optimizer(state, own, shards, self.catalog())

    def load_optimizer(self, saved: StateReader, optimizer: torch.optim.Optimizer) -> None:
        optimizer_state.load_group_options(saved, optimizer)
        optimizer_state.load_optimizer(saved, local_part(optimizer), self.shards())

    # Weights.

    def state_dict(self, *args: Any, **kwargs: Any) -> StateDictType:
        """Never communicates."""
        return self._plain_state(*args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> LoadStateDictReturnType:
        own = {plain_name(name): name for name in self.module.state_dict()}
        names = self.match_names(list(state_dict))
        renamed = {own.get(names[key], names[key]): value for key, value in state_dict.items()}
        loaded = self.module.load_state_dict(renamed, strict)
        return LoadStateDictReturnType([plain_name(name) for name in loaded.missing_keys], loaded.unexpected_keys)

    def load_weights(self, source: TensorSource, strict: bool = True) -> LoadStateDictReturnType:
        """Read this rank's part of each tensor that `source` has under any of its tied names."""
        catalog = self.catalog()
        source = as_held(source.renamed(self.match_names(source.catalog.names()).__getitem__), catalog)
        # From the first of a tensor's names in the model, to the name that the source has it under.
        found = {catalog.ties.get(name, name): name for name in catalog.names() if name in source.catalog}
        saved = [name for name in catalog.names() if not name.startswith(getattr(self.module, "unsaved_prefixes", ()))]
        missing = [name for name in saved if catalog.ties.get(name, name) not in found]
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
        """Map each name of another state dict to this model's, if they differ only by what wrappers add."""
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

    # The whole state.

    def full_state_dict(self) -> StateDictType:
        """Collective. Return the whole model's state dict, on every rank, as a copy in CPU memory."""
        gathered = gather_state(self.checkpoint_state())
        return gathered.weights.state_dict() | gathered.extra_state()

    def full_optimizer_state_dict(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        """Collective. Return `{"state": {name: ...}, "param_groups": [...]}` for the whole model, on every rank."""
        state = CheckpointState()
        self.save_optimizer(state, optimizer)
        return optimizer_state.to_state_dict(gather_state(state))

    def load_full_optimizer_state_dict(self, optimizer: torch.optim.Optimizer, state: Mapping[str, Any]) -> None:
        self.load_optimizer(optimizer_state.from_state_dict(state, self.catalog()), optimizer)

    @staticmethod
    def consolidate_sharded_state(sharded_state_files: Sequence[str | os.PathLike[str]]) -> StateDictType:
        """Merge the ranks' saved `state_dict()`s, in any order, into the full state dict. Needs no process group."""
        saved = open_saved(sharded_state_files)
        return saved.weights.state_dict() | saved.extra_state

    # For the built-in backends.

    def _configure_for(self, example_batch: dict[str, Any]) -> None:
        """Collective. Make the decisions that a backend needs before its first pass."""

    def _backward(self, loss: torch.Tensor, microbatch: Microbatch) -> None:
        loss.backward()

    def _is_copy(self, name: str) -> bool:
        """Return whether another rank of this replica holds the same elements of a parameter, and saves them."""
        return False

    def _holding(self, trainable: Sequence[Shard]) -> Holding | None:
        """Describe how this rank's optimizer sees the model; `None` if as in one process."""
        catalog = self.catalog()
        if any(tuple(shard.holder.shape) != catalog[shard.name].shape for shard in trainable):
            return FLAT_RANGES
        if self._zero_group or catalog.tensors.keys() - {shard.name for shard in self.shards()}:
            return SOME_PARAMETERS
        return REPLICAS if self.world_size > 1 else None

    def _introduce(self, optimizer: torch.optim.Optimizer, mesh: RankMesh) -> None:
        """Collective over `mesh`. Tell an optimizer that asks for it which parameters are sparse, and how sharded."""
        if hasattr(optimizer, "touch_finders"):
            sparse = self.options.sparse_parameters | self._sparse
            optimizer.touch_finders = touch_finders(self.shards(), self.catalog(), sparse)
        if hasattr(optimizer, "take_layout"):
            shards = self.shards()
            with self._unsharded(with_values=False) as model:
                optimizer.take_layout(model, shards, mesh)

    def _adapt_to_facts(self, example_batch: dict[str, Any]) -> None:
        """Probe a forward pass of an unsharded model. All ranks see the same, and so raise the same errors."""
        with self.autocast():
            facts = find_model_facts(self.module, example_batch, self.device)
        parameters = {plain_name(name): parameter for name, parameter in self.module.named_parameters()}
        written = {name: parameters[name] for name in facts.written}
        self._written = list(written.values())

        if self.options.is_for_trainer:  # a hand-written loop may count on its gradients being sparse
            self._sparse = frozenset(facts.sparse)
            for name in self._sparse:
                parameters[name].register_post_accumulate_grad_hook(make_dense)

        if self.world_size > 1:
            refuse_on_several_ranks(facts)
        if self.world_size > 1 and written:
            batch = to_device(as_packed(self.module, example_batch), self.device)
            with self.leaving_no_trace(), attributes_kept(self.module), self.autocast():
                refuse_writes_that_add_up(written, lambda: self.module(**batch))

    @contextmanager
    def _buffers_kept(self, keep: bool) -> Iterator[None]:
        if not keep:
            yield
            return
        before = [buffer.clone() for buffer in self.saved_buffers()]
        yield
        for buffer, value in zip(self.saved_buffers(), before, strict=False):
            buffer.data = buffer.data.copy_(value) if buffer.shape == value.shape else value
