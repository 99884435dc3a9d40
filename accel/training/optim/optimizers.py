"""Optimizers by AllenNLP's names, on torch's classes."""

import logging
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat
from torch import nn

from accel.common import devices
from accel.common.config.blueprint import check_arguments, located
from accel.common.config.registrable import Registrable
from accel.common.errors import ConfigurationError
from accel.common.randomness import preserved_randomness
from accel.parallel.state.gradients import local
from accel.parallel.state.optimizers import refuse_closure
from accel.parallel.state.sparse_rows import TouchFinder, touched_rows
from accel.training.optim.muon import MuonWithAdamW

logger = logging.getLogger(__name__)


# The torch optimizer behind `sparse_adam` and `dense_sparse_adam`.


class LazyAdam(torch.optim.Optimizer):
    """Adam that leaves alone the rows of a sparse embedding, and their moments, in a step that doesn't touch them.

    As in torch's SparseAdam, `eps` is added before the second moment is corrected for its bias.
    """

    def __init__(
        self, params: Any, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps})
        self.touch_finders: dict[torch.Tensor, TouchFinder] = {}
        """For the parameters whose sparse gradients are held as dense ones. The backend fills it."""

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad, group)
        return loss

    def _update(self, parameter: torch.Tensor, gradient: torch.Tensor, group: dict[str, Any]) -> None:
        state = self.state[parameter]
        if not state:
            state["step"] = torch.tensor(0.0)
            state["exp_avg"] = torch.zeros_like(parameter)
            state["exp_avg_sq"] = torch.zeros_like(parameter)
        state["step"] += 1

        find_touched = touched_rows if gradient.is_sparse else self.touch_finders.get(parameter)
        gradient = local(gradient).to_dense()
        # 1 where the step applies and 0 elsewhere: picking the rows out would make the host wait for the device.
        applies = find_touched(gradient).to(gradient.dtype) if find_touched else gradient.new_ones(())

        beta1, beta2 = group["betas"]
        mean = local(state["exp_avg"]).lerp_(gradient, applies * (1 - beta1))
        mean_square = local(state["exp_avg_sq"]).lerp_(gradient.square(), applies * (1 - beta2))

        count = float(state["step"])
        step_size = group["lr"] * math.sqrt(1 - beta2**count) / (1 - beta1**count)
        local(parameter).addcdiv_(mean * applies, mean_square.sqrt().add_(group["eps"]), value=-step_size)


# Optimizers by AllenNLP's names, on torch's classes.


def _check_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"is not a regular expression: {error}") from None
    return pattern


Pattern = Annotated[str, AfterValidator(_check_pattern)]
Beta = Annotated[float, Field(ge=0, lt=1)]


@dataclass(frozen=True, kw_only=True)
class Optimizer(Registrable):
    """Settings that make a torch optimizer. A subclass adds its options as fields, and names its `torch_class`."""

    default_implementation = "adam"
    builtin_modules = ("accel.training.optim.optimizers",)
    refused_types = {
        "huggingface_adafactor": "its statistics over rows and columns would differ on shards; use 'adamw'.",
        "multi": "use one optimizer with `parameter_groups`.",
    }
    torch_class: ClassVar[type[torch.optim.Optimizer]]

    parameter_groups: list[tuple[list[Pattern], dict[str, Any]]] | None = None
    """Pairs of patterns and options. Parameters whose names match none form a last group."""

    def __post_init__(self) -> None:
        for index, (_, options) in enumerate(self.parameter_groups or []):
            with located("parameter_groups", str(index), "1"):
                self._group_options(options)

    @property
    def states(self) -> int:
        """How many tensors of a parameter's size it keeps for each. If that is unknown, as many as Adam."""
        names = self.state_names()
        return 2 if names is None else len(names)

    def state_names(self) -> list[str] | None:
        """Return the keys of those tensors, or `None` if a trial step can't be taken on the host."""
        parameter = nn.Parameter(torch.ones(8, 8))  # a matrix, since some optimizers take nothing else
        parameter.grad = torch.eye(8)
        try:
            optimizer = self.create([{"params": [parameter]}])
            refuse_closure(optimizer)
            with preserved_randomness(devices.HOST):
                optimizer.step()
        except (RuntimeError, ValueError, AssertionError) as error:  # it may have kernels for a GPU alone
            logger.debug("The optimizer doesn't run on the host, so its state is unknown: %r", error)
            return None
        kept = optimizer.state[parameter].items()
        return [key for key, value in kept if torch.is_tensor(value) and value.shape == parameter.shape]

    def options(self) -> dict[str, Any]:
        return {option.name: getattr(self, option.name) for option in fields(self) if option.name != "parameter_groups"}

    def create(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        return self.torch_class(groups, **self.options())

    def frozen_names(self, names: Sequence[str]) -> list[str]:
        """Of all the model's parameters, those whose group freezes them."""
        groups = self.parameter_groups or []
        frozen = {index for index, (_, options) in enumerate(groups) if options.get("requires_grad") is False}
        return [name for name in names if self._group_of(name) in frozen]

    def build(self, parameters: Sequence[tuple[str, nn.Parameter]]) -> torch.optim.Optimizer:
        """Empty groups are kept, so that groups have the same numbers on every rank and backend."""
        options = [self._group_options(options) for _, options in self.parameter_groups or []]
        groups: list[dict[str, Any]] = [{**group, "params": []} for group in [*options, {}]]
        for name, parameter in parameters:
            groups[self._group_of(name)]["params"].append(parameter)
        return self.create(groups)

    def _group_of(self, name: str) -> int:
        groups = self.parameter_groups or []
        matches = [index for index, (patterns, _) in enumerate(groups) if any(re.search(p, name) for p in patterns)]
        if len(matches) > 1:
            raise ConfigurationError(
                f"trainer.optimizer.parameter_groups: '{name}' matches groups {matches[0]} and {matches[1]}."
            )
        return matches[0] if matches else len(groups)

    def _group_options(self, options: dict[str, Any]) -> dict[str, Any]:
        own = {key: value for key, value in options.items() if key != "requires_grad"}
        if not isinstance(options.get("requires_grad", True), bool):
            raise ConfigurationError("requires_grad must be true or false.")
        checked = check_arguments(type(self), own)
        return {key: checked[key] for key in own}


@Optimizer.register("adam")
@dataclass(frozen=True, kw_only=True)
class Adam(Optimizer):
    """torch's Adam, fused."""

    torch_class: ClassVar[type[torch.optim.Optimizer]] = torch.optim.Adam
    lr: NonNegativeFloat = 1e-3
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: NonNegativeFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.0
    amsgrad: bool = False

    def create(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        from torch.utils._foreach_utils import _get_fused_kernels_supported_devices as fused_devices

        parameters = [parameter for group in groups for parameter in group["params"]]
        fused = all(p.is_floating_point() and p.device.type in fused_devices() for p in parameters)
        options: dict[str, Any] = {**self.options(), "fused": fused}
        return self.torch_class(groups, **options)


@Optimizer.register("adamw")
@dataclass(frozen=True, kw_only=True)
class AdamW(Adam):
    """torch's AdamW, fused."""

    torch_class = torch.optim.AdamW
    weight_decay: NonNegativeFloat = 0.01


@Optimizer.register("huggingface_adamw")
@dataclass(frozen=True, kw_only=True)
class HuggingfaceAdamW(AdamW):
    """torch's AdamW with the defaults of transformers' retired class, which added `eps` slightly earlier."""

    lr: NonNegativeFloat = 1e-5
    weight_decay: NonNegativeFloat = 0.0
    correct_bias: Literal[True] = True

    def options(self) -> dict[str, Any]:
        return {key: value for key, value in super().options().items() if key != "correct_bias"}


@Optimizer.register("dense_sparse_adam")
@dataclass(frozen=True, kw_only=True)
class DenseSparseAdam(Optimizer):
    """Adam that updates only the rows of a sparse embedding that a step touches, and other parameters whole."""

    torch_class = LazyAdam
    lr: NonNegativeFloat = 1e-3
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: PositiveFloat = 1e-8


@Optimizer.register("sparse_adam")
@dataclass(frozen=True, kw_only=True)
class SparseAdam(DenseSparseAdam):
    """The update of torch's SparseAdam. Unlike that class it takes dense parameters too, as `dense_sparse_adam`."""


@Optimizer.register("muon")
@dataclass(frozen=True, kw_only=True)
class Muon(Optimizer):
    """The update of torch's Muon, in float32, for the hidden matrices; and AdamW for all other parameters.

    `momentum`, `nesterov`, `ns_steps` and `adjust_lr_fn` are Muon's, and `betas` and `eps` AdamW's. With
    `match_rms_adamw`, one `lr` suits both. In a parameter group, `hidden` says whether its matrices go to Muon.
    """

    torch_class = MuonWithAdamW
    lr: NonNegativeFloat = 1e-3
    weight_decay: NonNegativeFloat = 0.1
    momentum: Beta = 0.95
    nesterov: bool = True
    ns_steps: Annotated[int, Field(ge=1, lt=100)] = 5
    adjust_lr_fn: Literal["match_rms_adamw", "original"] = "match_rms_adamw"
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: PositiveFloat = 1e-8
    hidden: bool | None = None

    @property
    def states(self) -> int:
        """An upper bound: a hidden matrix has one state, unless it shares a flat parameter with other kinds."""
        return 2


@Optimizer.register("sgd")
@dataclass(frozen=True, kw_only=True)
class Sgd(Optimizer):
    """torch's SGD."""

    torch_class = torch.optim.SGD
    lr: NonNegativeFloat
    momentum: NonNegativeFloat = 0.0
    dampening: float = 0.0
    weight_decay: NonNegativeFloat = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and (self.dampening or not self.momentum):
            raise ConfigurationError("nesterov needs a momentum above 0, and no dampening.")


@Optimizer.register("adagrad")
@dataclass(frozen=True, kw_only=True)
class Adagrad(Optimizer):
    """torch's Adagrad."""

    torch_class = torch.optim.Adagrad
    lr: NonNegativeFloat = 0.01
    lr_decay: NonNegativeFloat = 0.0
    weight_decay: NonNegativeFloat = 0.0
    initial_accumulator_value: NonNegativeFloat = 0.0
    eps: NonNegativeFloat = 1e-10


@Optimizer.register("rmsprop")
@dataclass(frozen=True, kw_only=True)
class RmsProp(Optimizer):
    """torch's RMSprop."""

    torch_class = torch.optim.RMSprop
    lr: NonNegativeFloat = 0.01
    alpha: NonNegativeFloat = 0.99
    eps: NonNegativeFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.0
    momentum: NonNegativeFloat = 0.0
    centered: bool = False


@Optimizer.register("adadelta")
@dataclass(frozen=True, kw_only=True)
class Adadelta(Optimizer):
    """torch's Adadelta."""

    torch_class = torch.optim.Adadelta
    lr: NonNegativeFloat = 1.0
    rho: Annotated[float, Field(ge=0, le=1)] = 0.9
    eps: NonNegativeFloat = 1e-6
    weight_decay: NonNegativeFloat = 0.0


@Optimizer.register("adamax")
@dataclass(frozen=True, kw_only=True)
class Adamax(Optimizer):
    """torch's Adamax."""

    torch_class = torch.optim.Adamax
    lr: NonNegativeFloat = 0.002
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: NonNegativeFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.0


@Optimizer.register("averaged_sgd")
@dataclass(frozen=True, kw_only=True)
class AveragedSgd(Optimizer):
    """torch's ASGD."""

    torch_class = torch.optim.ASGD
    lr: NonNegativeFloat = 0.01
    lambd: NonNegativeFloat = 1e-4
    alpha: float = 0.75
    t0: PositiveFloat = 1e6
    weight_decay: NonNegativeFloat = 0.0
