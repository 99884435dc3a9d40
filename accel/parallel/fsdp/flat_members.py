"""Sparing the unused members of a flat parameter from the optimizer's step.

One process gives an unused parameter no gradient, and the optimizer skips it. Inside a flat parameter it has a gradient
of zero, so decay and momentum would move it. Its values and its optimizer state are therefore put back after the step.
"""

import logging
from collections.abc import Sequence
from typing import Any

import torch

from accel.common.errors import some_of
from accel.parallel.state.optimizer_state import is_elementwise
from accel.parallel.state.shards import Shard
from accel.parallel.state.usage import Usage

logger = logging.getLogger(__name__)


class FlatMembers:
    def __init__(self, members: Sequence[Shard]) -> None:
        self._members = {shard.name: shard for shard in members}
        self.usage = Usage(self._members)
        self._kept: dict[str, tuple[torch.Tensor, dict[str, torch.Tensor]]] = {}
        self._ever_spared: set[str] = set()
        self._has_warned = False

    def spare_unused(self, optimizer: torch.optim.Optimizer) -> None:
        """The optimizer's step becomes collective."""
        if self._members:
            optimizer.register_step_pre_hook(self._before_step)
            optimizer.register_step_post_hook(self._after_step)

    def _before_step(self, optimizer: torch.optim.Optimizer, *unused: Any) -> None:
        for name in self.usage.unused():
            shard = self._members[name]
            if shard.holder.grad is not None:  # or the optimizer skips the whole flat parameter
                moments = {key: values.clone() for key, values in _moments(optimizer, shard).items()}
                self._kept[name] = (shard.view().clone(), moments)

    def _after_step(self, optimizer: torch.optim.Optimizer, *unused: Any) -> None:
        for name, (weights, moments) in self._kept.items():
            shard = self._members[name]
            shard.view().copy_(weights)
            for key, values in _moments(optimizer, shard).items():
                if key in moments:
                    values.copy_(moments[key])
                else:  # this step has made it
                    values.zero_()
        self._warn_of_shared_count(optimizer)
        self._ever_spared.update(self._kept)
        self._kept = {}

    def _warn_of_shared_count(self, optimizer: torch.optim.Optimizer) -> None:
        late = []
        for name in sorted(self._ever_spared - self._kept.keys()):  # used in this step, but not in every one
            holder = self._members[name].holder
            if holder.grad is not None and "step" in optimizer.state[holder]:
                late.append(name)
        if late and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Only some steps use %s. A flat parameter has one count of steps for all its members, so the "
                "optimizer's bias correction of these differs from one process's. 'torch_fsdp' counts each apart.",
                some_of(late, 3),
            )


def _moments(optimizer: torch.optim.Optimizer, shard: Shard) -> dict[str, torch.Tensor]:
    state = optimizer.state.get(shard.holder, {})
    return {key: shard.view(value) for key, value in state.items() if is_elementwise(key, value, shard.holder)}
