"""Holding a plan for tensor parallelism to the model's own result.

No rank may have room for the whole model. But a layer that gathers its output, or slices its input, computes what the
whole layer does, whatever lies around it. So the model runs once in that way, and once as the plan says.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from accel.common.errors import ConfigurationError
from accel.parallel.mesh.tensor import TensorSplit
from accel.parallel.mesh.trial import compare_passes
from accel.parallel.sharded_model import ShardedWrappedModel

_ADVICE = (
    "Between a 'colwise' layer and its 'rowwise' one, a rank has only a part of the features. What stands there must "
    "work on each head or feature alone; a parameter there needs the style 'replicated_with_grad_allreduce', and a "
    "stored number of heads the style 'divided'. 'colwise_gather_output' and 'rowwise_split_input' fit anywhere."
)


def check_plan(
    wrapped: ShardedWrappedModel, split: TensorSplit, args: tuple[Any, ...], batch: Mapping[str, Any]
) -> bool:
    """Collective. Refuses a plan that changes the result. Returns whether the batch could tell."""
    try:
        comparison = compare_passes(wrapped, batch, split.gathering, split.slicing_all, args=args)
    except (dist.DistError, torch.OutOfMemoryError):
        raise
    except (RuntimeError, IndexError, ValueError, AssertionError) as error:
        split.plan.check_likely_heads(split.size)
        reads_weights = "DTensor" in str(error)
        advice = "A split weight may be used only by calling its layer." if reads_weights else _ADVICE
        cause = str(error).partition("\n")[0].rstrip(".")
        raise ConfigurationError(
            f"model: fails under its plan for tensor_parallel, with {type(error).__name__}: {cause}. {advice}"
        ) from error

    if comparison.differs:
        split.plan.check_likely_heads(split.size)
        may_be_slices = comparison.is_loss_equal and split.slices_activations
        hint = " If two pairs overlap in time, set slice_activations to false." if may_be_slices else ""
        raise ConfigurationError(
            f"model: its plan for tensor_parallel changes the result: {comparison}. {_ADVICE}{hint}"
        )
    return comparison.is_finite
