"""The habits of a model under which several ranks, or shards, would not train as one process does."""

from collections.abc import Callable, Mapping

import torch
from torch import nn

from accel.common.errors import ConfigurationError, some_of
from accel.parallel.habits.watch import Habits


def refuse_on_several_ranks(habits: Habits) -> None:
    for name, reason in habits.written_by_batch.items():
        raise ConfigurationError(
            f"model: the forward pass changes '{name}', and {reason}, so the ranks' copies would drift apart. "
            "Compute with a changed copy, and leave the parameter as it is; or train on one process."
        )
    if habits.scaled_by_frequency:
        raise ConfigurationError(
            f"model: scale_grad_by_freq would count the tokens of '{habits.scaled_by_frequency[0]}' on each rank "
            "alone. Turn it off, or train on one process."
        )


def refuse_on_shards(habits: Habits) -> None:
    for name in habits.written:
        reason = f" ({habits.written_by_batch[name]})" if name in habits.written_by_batch else ""
        raise ConfigurationError(
            f"model: the forward pass changes '{name}'{reason}. A sharded backend gives it only a gathered copy, so "
            "the change would be lost. Compute with a changed copy, and leave the parameter as it is."
        )
    if habits.sparse:
        raise ConfigurationError(
            f"model: the forward pass asks for a sparse gradient of {some_of(habits.sparse, 3)}, which can't be "
            "scattered. Use nn.Embedding(sparse=True), or the 'torch' backend."
        )


@torch.no_grad()
def refuse_writes_that_add_up(written: Mapping[str, nn.Parameter], forward: Callable[[], object]) -> None:
    """Ranks run unequal numbers of passes, so a second write must change nothing: a clamp may stay, an average not.

    Leaves the parameters changed.
    """
    for parameter in written.values():
        if parameter.is_floating_point():  # as initialised, a moving average equals what it follows
            parameter.add_(torch.randn_like(parameter))
    forward()
    after_one = {name: parameter.clone() for name, parameter in written.items()}
    forward()
    for name, parameter in written.items():
        if not torch.allclose(parameter, after_one[name], rtol=1e-5, atol=1e-6, equal_nan=True):
            raise ConfigurationError(
                f"model: each forward pass changes '{name}' further, so its value would depend on how many "
                "microbatches a rank runs. Make the change once a step, in a callback's on_batch."
            )
