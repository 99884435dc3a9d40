"""The first capture, which settles what the pipeline can take of the model's packing."""

from typing import Any

from torch import nn

from accel.common.errors import ConfigurationError
from accel.parallel.pipeline.graph.batches import FlatBatch
from accel.parallel.pipeline.graph.packing import Batch, packed, packing_of
from accel.parallel.pipeline.program import Bound, Program


def capture_example(model: nn.Module, program: Program, example: Batch) -> Bound:
    """The example's graph. A part of packing that can't be captured is turned off, or refused if it was asked for."""

    def fault_of(batch: FlatBatch) -> Exception | None:
        try:
            program.bind(batch)
        except Exception as error:
            return error
        return None

    parts = packing_of(model)
    if (parts.joins_rows or parts.chunks_head) and (fault := fault_of(packed(model, example))):
        unjoined_fault = fault_of(packed(model, example, join=False)) if parts.joins_rows else fault
        if unjoined_fault:
            program.bind(FlatBatch.of(example))  # raises what has nothing to do with packing
            _turn_off(model, "chunks_head", unjoined_fault)
            fault = fault_of(packed(model, example))
        if fault:
            _turn_off(model, "joins_rows", fault)
    return program.bind(packed(model, example))


def _turn_off(model: Any, part: str, fault: Exception) -> None:
    cause = str(fault).strip().partition("\n")[0]
    if not isinstance(fault, ConfigurationError):
        cause = f"{type(fault).__name__}: {cause}"
    model.limit_packing(part, f"the pipeline can't capture that ({cause})")
