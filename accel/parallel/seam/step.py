"""What a backend may change about a step: its passes, its gradients, and the optimizer that takes them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import nn

from accel.checkpoint.tensors import plain_name
from accel.common.randomness import preserved_randomness
from accel.costs.microbatches import PLAIN_OVERHEAD
from accel.parallel.habits.refusals import refuse_on_several_ranks, refuse_writes_that_add_up
from accel.parallel.habits.watch import attributes_kept, find_habits
from accel.parallel.microbatches import Microbatch, StepResult, as_packed, loss_of, running, to_device
from accel.parallel.rank_mesh import RankMesh
from accel.parallel.seam.layout import LayoutSeam
from accel.parallel.state import gradients
from accel.parallel.state.optimizer_trial import (
    FLAT_RANGES,
    REPLICAS,
    SOME_PARAMETERS,
    Holding,
    OptimizerFactory,
    try_optimizer,
)
from accel.parallel.state.shards import Shard
from accel.parallel.state.sparse_rows import make_dense, touch_finders

T = TypeVar("T")


class StepSeam(LayoutSeam):
    lockstep = True
    """Whether every rank must run the same number of microbatches; the trainer adds fillers to make it so."""
    microbatch_overhead = PLAIN_OVERHEAD
    """What one more microbatch costs, in tokens. The loader weighs it against padding."""
    least_microbatches = 1
    """How many a rank should get in a step, of equal cost. The loader heeds it where the model joins its rows."""
    communication_seconds = 0.0
    """A running total of the time that this thread was busy, and not merely waiting, with communication."""
    _written: Sequence[nn.Parameter] = ()
    """The parameters that a forward pass changes."""
    _sparse: frozenset[str] = frozenset()
    """The parameters that a function, and not a layer, gives sparse gradients."""

    # Before the first step.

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
        trainable = [shard for shard in self.shards() if shard.is_trainable]
        if trainable and (holding := self._holding(trainable)):
            dimensions = {shard.name: len(catalog[shard.name].shape) for shard in trainable}
            try_optimizer(factory, dimensions, trainable[0].holder.device, holding)

        named: dict[int, tuple[str, Any]] = {}
        for shard in trainable:
            named.setdefault(id(shard.holder), (shard.name, shard.holder))
        optimizer = factory(list(named.values()))
        self._introduce(optimizer, self.arrange_ranks())
        return optimizer

    def init_grad_scaler(self) -> torch.amp.GradScaler:
        """A scaler with which an overflow on one rank skips the step on all."""
        return gradients.AgreeingGradScaler(self.device)

    # Passes.

    def forward_backward(
        self, microbatches: Sequence[Microbatch], scaler: torch.amp.GradScaler | None = None
    ) -> StepResult:
        """Collective. Add the step's gradient: that of each microbatch's loss times its share, over all ranks."""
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
        """Collective. The same without gradients; the caller has set the mode and called `sync_buffers`."""
        result = StepResult()
        for microbatch in microbatches:
            with running(microbatch.keys), self.autocast():
                result.add(microbatch, self.model(**self.inputs_of(microbatch)))
        return result

    @property
    def reduces_once_a_step(self) -> bool:
        """Whether gradients are sent only in a step's last backward pass, which must then reach every parameter."""
        return not self.is_sharded

    def inputs_of(self, microbatch: Microbatch) -> dict[str, Any]:
        """What the model is called with: the batch as the model packs it, on the device."""
        return dict(to_device(as_packed(self.module, microbatch.batch), self.device))

    def call_module(self, function: Callable[[nn.Module], T]) -> T:
        """Collective, without gradients. Call `function` with the unwrapped model, whose parts it may run.

        Every rank must run the same parts in the same order.
        """
        return function(self.module)

    def autocast(self) -> AbstractContextManager[Any]:
        dtype = self.options.amp_dtype
        # The cache would hold every weight's copy to the end of the pass, though recomputation has let it go.
        caches = not self.options.activation_checkpointing
        return torch.autocast(self.device.type, dtype, cache_enabled=caches) if dtype else nullcontext()

    def sync_buffers(self) -> None:
        """Collective. Give every rank the first rank's saved buffers, such as running statistics."""
        if self.world_size > 1:
            gradients.broadcast_from_first(self.saved_buffers())

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """For passes between steps that must not change weights, gradients, buffers or random generators."""
        weights = [parameter.detach().clone() for parameter in self._written]
        with preserved_randomness(self.device), self._buffers_kept(True):
            yield
        for parameter, values in zip(self._written, weights, strict=True):
            parameter.data.copy_(values)
        self.model.zero_grad()

    # Gradients.

    def accumulating(self) -> AbstractContextManager[Any]:
        """The context of each microbatch of a step but the last."""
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

    # For the built-in backends.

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

    def _introduce(self, optimizer: torch.optim.Optimizer, mesh: RankMesh) -> None:
        """Collective over `mesh`. Tell an optimizer that asks for it what the parameters that it holds are parts of."""
        if hasattr(optimizer, "touch_finders"):
            sparse = self.options.sparse_parameters | self._sparse
            optimizer.touch_finders = touch_finders(self.shards(), self.catalog(), sparse)
        if hasattr(optimizer, "take_layout"):
            shards = self.shards()
            with self._unsharded(with_values=False) as model:
                optimizer.take_layout(model, shards, mesh)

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
