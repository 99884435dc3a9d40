"""Optimizers on a part of the model: probing that one updates shards correctly, and sharding its state (ZeRO-1)."""

import inspect
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from accel.common import devices
from accel.common.errors import ConfigurationError
from accel.common.randomness import preserved_randomness
from accel.parallel.state.gradients import local
from accel.parallel.state.optimizer_state import SCALARS
from accel.parallel.state.shards import Shard

logger = logging.getLogger(__name__)


# Probing, before training, whether an optimizer makes the same update from only one rank's shards.
#
# Nothing declares that an optimizer works element by element. So it takes a few steps on a miniature of the model, once
# with whole parameters and once with only a rank's part of them. Where the two disagree, it needs what the rank lacks.


OptimizerFactory = Callable[[list[tuple[str, nn.Parameter]]], torch.optim.Optimizer]

_SIZES = (12, 8)  # of a miniature's first dimensions; any others have 2
_GRADIENT_SCALES = (1.0, 30.0, 0.1)  # one for each step; far apart, so as to cross any threshold for clipping
_RATE = 0.01


@dataclass(frozen=True, kw_only=True)
class Holding:
    """How a backend lays parameters out, as one rank's optimizer sees them."""

    part: Callable[[int, torch.Tensor], torch.Tensor | None]
    """Given a parameter's index and its value or gradient, returns the part that the rank has, or `None`."""
    fault: str
    """The error message, which follows the optimizer's name."""
    cuts_parameters: bool = False
    tolerance: float = 1e-3
    """The error allowed, relative to the norm of the update."""


REPLICAS = Holding(
    part=lambda number, tensor: tensor,
    fault="draws random numbers, so the ranks' copies of the model would drift apart. "
    "Give it a generator of its own, with the same seed on every rank.",
)
SOME_PARAMETERS = Holding(
    part=lambda number, tensor: None if number % 2 else tensor,
    fault="needs all parameters together, or draws random numbers, and here a rank's optimizer has only some of them. "
    "Use the 'torch' backend without shard_optimizer.",
)
FLAT_RANGES = Holding(
    part=lambda number, tensor: tensor.flatten()[: tensor.numel() // 2],
    fault="needs whole parameters, or draws random numbers, and here a rank's optimizer has only a piece of each. "
    "Use the 'torch' backend, which keeps parameters whole; its shard_optimizer saves memory too.",
    cuts_parameters=True,
)


def try_optimizer(
    factory: OptimizerFactory, dimensions: Mapping[str, int], device: torch.device, holding: Holding
) -> None:
    """Refuse an optimizer that would go wrong under `holding`. `dimensions` has each trainable parameter's `ndim`."""
    # The blocks of a model repeat, so one name of each pattern will do.
    names = {(re.sub(r"\d+", "", name), count): name for name, count in dimensions.items()}
    names_kept = list(names.values()) if len(names) > 1 else list(dimensions)[:2]
    miniature = _Miniature({name: dimensions[name] for name in names_kept}, device)
    with preserved_randomness(device):
        try:
            optimizer, expected = miniature.train(factory, REPLICAS)
        except Exception as error:
            # It can't be judged; a real fault comes again with the real parameters. An optimizer that takes the
            # layout into account itself, as `muon` does, ends here too, since it is told of none.
            logger.debug("The optimizer doesn't run on a miniature of the model: %r", error)
            return
        refusal = ConfigurationError(f"trainer.optimizer: {type(optimizer).__name__} {holding.fault}")
        try:
            optimizer, results = miniature.train(factory, holding)
        except Exception as error:
            raise refusal from error

    for number, result in results.items():
        wanted = holding.part(number, expected[number])
        start = holding.part(number, miniature.values[number])
        assert wanted is not None and start is not None
        update = (local(wanted) - local(start)).norm()
        rounding = 1e-6 * local(wanted).norm()
        if (local(result) - local(wanted)).norm() > holding.tolerance * update + rounding:
            raise refusal
    if holding.cuts_parameters and _has_state_of_another_shape(optimizer):
        raise refusal


def refuse_closure(optimizer: torch.optim.Optimizer) -> None:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is inspect.Parameter.empty:
        raise ConfigurationError(
            f"trainer.optimizer: {type(optimizer).__name__} evaluates the loss again within a step, through a "
            "closure, and the trainer gives it none. Use an optimizer that needs only the gradient."
        )


class _Miniature:
    def __init__(self, dimensions: Mapping[str, int], device: torch.device) -> None:
        generator = torch.Generator(devices.HOST).manual_seed(0)

        def draw(count: int) -> torch.Tensor:
            shape = (*_SIZES, *[2] * count)[: max(count, 1)]
            # Rows of unequal size make every statistic of a part differ from that of the whole.
            growth = torch.linspace(0.2, 3, shape[0]).view(-1, *[1] * (len(shape) - 1))  # (rows, 1, ...)
            return (torch.randn(shape, generator=generator) * growth).to(device)

        self._names = list(dimensions)
        self.values = [draw(count) / 10 for count in dimensions.values()]
        self._gradients = [[draw(count) * scale for count in dimensions.values()] for scale in _GRADIENT_SCALES]

    def train(
        self, factory: OptimizerFactory, holding: Holding
    ) -> tuple[torch.optim.Optimizer, dict[int, torch.Tensor]]:
        """Take a few steps. Return the optimizer, and the rank's parts of the parameters by their indices."""
        parts = {number: holding.part(number, value.clone()) for number, value in enumerate(self.values)}
        parameters = {number: nn.Parameter(part) for number, part in parts.items() if part is not None}
        optimizer = factory([(self._names[number], parameter) for number, parameter in parameters.items()])

        given = set(parameters.values())
        if not all(given.issuperset(group["params"]) for group in optimizer.param_groups):
            raise ValueError("The factory takes parameters from elsewhere, which a trial must not update.")
        for group in optimizer.param_groups:
            if isinstance(group.get("lr"), float):  # a tiny rate would hide the update in rounding
                group["lr"] = _RATE

        for gradients in self._gradients:
            for number, parameter in parameters.items():
                parameter.grad = holding.part(number, gradients[number].clone())
            optimizer.step()
        return optimizer, {number: parameter.detach() for number, parameter in parameters.items()}


def _has_state_of_another_shape(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it keeps, say, row or column statistics. A checkpoint couldn't say which part of them a rank has."""
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            if torch.is_tensor(value) and key not in SCALARS and value.shape != parameter.shape:
                is_spread = type(value) is not torch.Tensor  # a DTensor
                if value.dim() or is_spread:
                    return True
    return False


# Sharding an optimizer's state among ranks that hold the same parameters (ZeRO-1).
#
# Each rank updates some whole parameters with an optimizer of its own, and sends the others the new values.


def shard_optimizer_state(
    optimizer: torch.optim.Optimizer,
    factory: OptimizerFactory,
    shards: Sequence[Shard],
    introduce: Callable[[torch.optim.Optimizer], None],
    group: dist.ProcessGroup,
) -> torch.optim.Optimizer:
    """Collective over `group`. Return a sharded replacement for `optimizer`, which `factory` made and hasn't stepped.

    `introduce` is called with this rank's local optimizer, whose parameters no other rank of the group updates.
    """
    from torch.distributed.optim import ZeroRedundancyOptimizer

    names = {id(shard.holder): shard.name for shard in shards}

    def build_local(groups: list[dict[str, Any]], **defaults: Any) -> torch.optim.Optimizer:
        own = [(names[id(parameter)], parameter) for options in groups for parameter in options["params"]]
        local_optimizer = factory(own)
        introduce(local_optimizer)
        return local_optimizer

    if not any(options["params"] for options in optimizer.param_groups):  # torch's class needs one
        return build_local([])
    return ZeroRedundancyOptimizer(optimizer.param_groups, build_local, group, **optimizer.defaults)  # type: ignore[arg-type]


def local_part(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """Return this rank's local optimizer, with the groups' current options. An unsharded one is returned as it is."""
    own = getattr(optimizer, "optim", optimizer)
    # ZeRO passes the groups' options, such as the rate, to its local optimizer only in a step.
    for group, current in zip(own.param_groups, optimizer.param_groups, strict=True):
        group.update({key: value for key, value in current.items() if key != "params"})
    return own
