"""Lending state between stages for one step, for layers that the example batch skipped or that only evaluation runs.

Every method is collective over one pipeline, whose ranks all have the same batches and so find the same names.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from torch import nn

from accel.parallel.groups import Group
from accel.parallel.pipeline.placement import Placement
from accel.parallel.pipeline.program import Variant
from accel.parallel.state import gradients

Loans = dict[str, torch.Tensor]
"""The weights that are lent for one step, by name. Every stage of the pipeline has a copy of each."""


@dataclass(frozen=True)
class Lender:
    model: nn.Module
    """The whole model, in which another stage's weight is only a shape."""
    placement: Placement
    stage: int
    pipeline: Group | None
    device: torch.device

    def lend_weights(self, variants: Sequence[Variant]) -> Loans:
        names = dict.fromkeys(name for variant in variants for name in self.placement.strays(variant))

        loans = {}
        for name in names:
            weight = self.model.get_parameter(name)
            loan = torch.empty(weight.shape, dtype=weight.dtype, device=self.device)
            if self.stage == self.placement.keeper(name):
                loan.copy_(weight.detach())
            self._share(loan, self.placement.keeper(name))
            loans[name] = loan.requires_grad_(weight.requires_grad)
        return loans

    def return_gradients(self, loans: Loans) -> None:
        if not self.pipeline:
            return
        self.pipeline.sum_gradients(loans.values())
        for name, loan in loans.items():
            if loan.grad is not None and self.stage == self.placement.keeper(name):
                weight = self.model.get_parameter(name)
                weight.grad = loan.grad if weight.grad is None else loan.grad + weight.grad

    @contextmanager
    def lending_buffers(self, variants: Sequence[Variant]) -> Iterator[None]:
        """A buffer goes from its keeper to the stage that updates it, and back."""
        strays = self.placement.stray_updates(variants)
        for name in strays:
            self._share(self.model.get_buffer(name).data, self.placement.keeper(name))
        yield
        for name, stage in strays.items():
            self._share(self.model.get_buffer(name).data, stage)

    def _share(self, tensor: torch.Tensor, stage: int) -> None:
        assert self.pipeline, "a single stage holds everything"
        broadcast_tensors([tensor], stage, self.pipeline.device)


def broadcast_tensors(tensors: Sequence[torch.Tensor], source: int, group: dist.ProcessGroup | None = None) -> None:
    send = partial(dist.broadcast, group=group, group_src=source)
    # As bytes, since not every backend sends every type.
    gradients.in_buckets(tensors, lambda flat: send(flat.view(torch.uint8)))
