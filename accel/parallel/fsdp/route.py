"""Making sure that all ranks of an FSDP take the same way through the model.

Collectives carry no names. If one rank skips a block, its next gather meets the others' gather of the skipped one: at
best the job hangs, and between blocks of equal size it mixes their weights without a word.

So each rank names every turn (a gather or a reduction) before it takes it. While the turn is the one that all ranks
agreed on when they last stood at that place of a pass, nothing is sent. Any other turn waits, at the job's store and
apart from the collectives, until every rank has named it too. A rank that is alone with its turn never takes it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from accel.cluster.job import current_job
from accel.common.errors import ConfigurationError
from accel.parallel.microbatches import Microbatch, StepResult
from accel.parallel.seam.step import T
from accel.parallel.sharded_model import ShardedWrappedModel
from accel.parallel.state.shards import ModelOutline

_PATIENCE_SECONDS = 120
"""For the others to leave the usual way too. The last collective kept them within a block's work of this rank."""


class Route:
    def __init__(self, identity: str, advice: str) -> None:
        """`identity` is the same on every rank, and no other route's."""
        self._identity = identity
        self._advice = advice
        self._is_checking = False
        self._place = 0  # a hash of the turns so far in this pass
        self._usual_turns: dict[int, str] = {}
        self._turns_taken = 0

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Collective."""
        self._is_checking = dist.get_world_size() > 1
        try:
            yield
        finally:
            self._is_checking = False

    @torch.compiler.disable
    def start(self, model: nn.Module, *unused: Any) -> None:
        self._place = hash((model.training, torch.is_grad_enabled()))

    @torch.compiler.disable
    def take(self, turn: str, *unused: Any) -> None:
        if not self._is_checking:
            return
        usual = self._usual_turns.get(self._place)
        if turn != usual:
            self._meet(turn, usual)
            self._usual_turns[self._place] = turn
        self._place = hash((self._place, turn))
        self._turns_taken += 1

    def _meet(self, turn: str, usual: str | None) -> None:
        job_store = dist.distributed_c10d._get_default_store()
        store = dist.PrefixStore(f"route/{self._identity}/{self._turns_taken}", job_store)
        first_turn = store.compare_set("turn", "", turn).decode()
        if first_turn != turn:
            store.set("dissent", turn)
            store.set("over", "")
            raise self._parted(turn, first_turn)
        if store.add("arrivals", 1) == dist.get_world_size():
            store.set("over", "")

        job = current_job()
        timeout = job.timeout if job else dist.default_pg_timeout.total_seconds()
        # Ranks on the usual way don't come here. This one must speak before their collective times out.
        patience = timeout if usual is None else min(timeout / 2, _PATIENCE_SECONDS)
        try:
            store.wait(["over"], timedelta(seconds=patience))
        except dist.DistStoreError:
            if usual is None:  # all ranks meet at a new place, so one of them is frozen
                raise
            raise self._parted(turn, usual) from None
        if store.check(["dissent"]):
            raise self._parted(turn, store.get("dissent").decode())

    def _parted(self, turn: str, other: str) -> ConfigurationError:
        return ConfigurationError(
            f"model: the ranks take different ways through it, as under layerdrop or with experts that some batches "
            f"skip: one comes to {turn}, and another to {other}. {self._advice}"
        )


class RoutedWrappedModel(ShardedWrappedModel):
    """A sharded model that gathers block by block. A subclass tells `route` of each turn."""

    advice_on_routes = "Use the 'torch' backend."

    def __init__(
        self, model: nn.Module, outline: ModelOutline, local_rank: int | None = None, world_size: int | None = None
    ) -> None:
        super().__init__(model, outline, local_rank, world_size)
        self.route = Route(self._identity, self.advice_on_routes)
        model.register_forward_pre_hook(self.route.start, prepend=True)
        model.register_forward_hook(lambda *unused: self.route.take("the end of the forward pass"))

    def forward_backward(
        self, microbatches: Sequence[Microbatch], scaler: torch.amp.GradScaler | None = None
    ) -> StepResult:
        with self.route.checking():
            return super().forward_backward(microbatches, scaler)

    def evaluate(self, microbatches: Sequence[Microbatch]) -> StepResult:
        with self.route.checking():
            return super().evaluate(microbatches)

    def call_module(self, function: Callable[[nn.Module], T]) -> T:
        with self.route.checking():
            return super().call_module(function)
