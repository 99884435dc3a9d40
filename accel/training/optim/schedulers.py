"""Learning-rate schedules by AllenNLP's names."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch.optim import lr_scheduler

from accel.common.config.blueprint import SectionError, check_arguments
from accel.common.config.registrable import Registrable
from accel.common.errors import ConfigurationError


@dataclass(kw_only=True)
class LearningRateScheduler(Registrable):
    """A subclass overrides `rate`, or else `step` and the state methods."""

    builtin_modules = ("accel.training.optim.schedulers",)
    refused_types = {"combined": "register a LearningRateScheduler of your own."}
    refused_keys = {
        **dict.fromkeys(["num_epochs", "num_steps_per_epoch"], "the trainer knows the run's length; remove it."),
        **dict.fromkeys(
            ["discriminative_fine_tuning", "decay_factor"], "give layers their `lr` in `parameter_groups`."
        ),
        "gradual_unfreezing": "what is frozen is fixed for a run. Chain runs with `no_grad` and `initial_weights`.",
    }
    needs_total_steps = False
    follows_validations = False
    """Whether, under `validate_every_num_batches`, `step` is called after each validation and not each epoch."""

    last_epoch: Literal[-1] = -1
    """AllenNLP's key. Use `--recover` to go on from an earlier epoch."""

    def attach(self, optimizer: torch.optim.Optimizer, total_steps: int | None, higher_is_better: bool = True) -> None:
        if self.needs_total_steps and total_steps is None:
            raise ConfigurationError(
                "must know the number of steps, which a stream doesn't tell. Set trainer.max_steps."
            )
        self.optimizer = optimizer
        self.total_steps = total_steps or 0
        self.higher_is_better = higher_is_better
        self.base_rates = [group["lr"] for group in optimizer.param_groups]

    def rate(self, base: float, step: int) -> float | None:
        """The rate at optimizer step number `step`, from 1, of a group whose own is `base`. `None` leaves it."""
        return None

    def step_batch(self, step: int) -> None:
        """Called before each optimizer step."""
        for group, base in zip(self.optimizer.param_groups, self.base_rates, strict=True):
            if (rate := self.rate(base, step)) is not None:
                group["lr"] = rate

    def step(self, score: float | None) -> None:
        """Called after each epoch, with the validation score (higher is better) if there is one."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    @classmethod
    def _choose(cls, section: Any) -> tuple[str, Callable[..., Any], dict[str, Any]]:
        name, constructor, given = super()._choose(section)
        if isinstance(constructor, type) and issubclass(constructor, _WithWarmup):
            check_arguments(constructor, given, cls, name)  # a misspelt key is the cause of a missing one
            constructor.check_warmup(given)  # with the config, since a scheduler is built only after the model
        return name, constructor, given


@dataclass(kw_only=True)
class _WithWarmup(LearningRateScheduler):
    """A schedule that first rises, for `warmup_steps` or for the share `warmup_ratio` of its steps."""

    key_aliases = {"num_warmup_steps": "warmup_steps"}
    default_warmup: ClassVar[int | None] = None
    """The steps of a config that gives neither key. `None` if it must give one."""

    warmup_steps: NonNegativeInt | None = None
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] | None = None

    @classmethod
    def check_warmup(cls, given: Mapping[str, Any]) -> None:
        spellings = ("warmup_steps", "num_warmup_steps", "cut_frac", "warmup_ratio")
        keys = [key for key in spellings if given.get(key) is not None]
        if len(keys) > 1:
            raise SectionError((keys[1],), f"says how long to warm up, as `{keys[0]}` does. Set one of them to null.")
        if not keys and cls.default_warmup is None:
            raise SectionError(("warmup_steps",), "is required, or else `warmup_ratio`.")

    def attach(self, optimizer: torch.optim.Optimizer, total_steps: int | None, higher_is_better: bool = True) -> None:
        self.needs_total_steps |= bool(self.warmup_ratio)
        super().attach(optimizer, total_steps, higher_is_better)
        self.warmup = (self.default_warmup or 0) if self.warmup_steps is None else self.warmup_steps
        if self.warmup_ratio is not None:
            self.warmup = math.ceil(self.total_steps * self.warmup_ratio)  # as transformers rounds


@LearningRateScheduler.register("constant")
@dataclass(kw_only=True)
class Constant(LearningRateScheduler):
    """The optimizer's own rate."""


@LearningRateScheduler.register("constant_with_warmup")
@dataclass(kw_only=True)
class ConstantWithWarmup(_WithWarmup):
    """Rises linearly for `warmup_steps`, or for the share `warmup_ratio` of the run, and then stays."""

    def rate(self, base: float, step: int) -> float:
        return base * min(1.0, step / max(1, self.warmup))


@LearningRateScheduler.register("cosine_with_warmup")
@dataclass(kw_only=True)
class CosineWithWarmup(_WithWarmup):
    """Rises linearly, then follows `num_cycles` of a cosine until `num_training_steps` (unset: the run's)."""

    needs_total_steps = True
    num_training_steps: PositiveInt | None = None
    num_cycles: PositiveFloat = 0.5

    def attach(self, optimizer: torch.optim.Optimizer, total_steps: int | None, higher_is_better: bool = True) -> None:
        super().attach(optimizer, self.num_training_steps or total_steps, higher_is_better)
        self.needs_total_steps = self.num_training_steps is None

    def rate(self, base: float, step: int) -> float:
        if step < self.warmup:
            return base * step / self.warmup
        return base * self._factor((step - self.warmup) / max(1, self.total_steps - self.warmup))

    def _factor(self, progress: float) -> float:
        return (1 + math.cos(2 * math.pi * self.num_cycles * progress)) / 2


@LearningRateScheduler.register("cosine_hard_restarts_with_warmup")
@dataclass(kw_only=True)
class CosineHardRestartsWithWarmup(CosineWithWarmup):
    """Rises linearly, then falls to 0 along a cosine `num_cycles` times."""

    num_cycles: PositiveFloat = 1

    def _factor(self, progress: float) -> float:
        return 0.0 if progress >= 1 else (1 + math.cos(math.pi * (self.num_cycles * progress % 1))) / 2


@LearningRateScheduler.register("linear_with_warmup")
@dataclass(kw_only=True)
class LinearWithWarmup(_WithWarmup):
    """Rises linearly, by default for 100 steps, then falls linearly to 0 at the run's last step."""

    needs_total_steps = True
    default_warmup = 100

    def rate(self, base: float, step: int) -> float:
        if step < self.warmup:
            return base * step / self.warmup
        return self._decayed(base, max(0, self.total_steps - step) / max(1, self.total_steps - self.warmup))

    def _decayed(self, base: float, remaining: float) -> float:
        return base * remaining


@LearningRateScheduler.register("warmup_stable_decay")
@dataclass(kw_only=True)
class WarmupStableDecay(_WithWarmup):
    """Rises linearly, stays, and falls linearly to 0 over the run's last `decay_steps`.

    Until the decay begins, the run can be made longer without changing any rate, given `warmup_steps`.
    """

    needs_total_steps = True
    decay_steps: NonNegativeInt

    def attach(self, optimizer: torch.optim.Optimizer, total_steps: int | None, higher_is_better: bool = True) -> None:
        super().attach(optimizer, total_steps, higher_is_better)
        if self.warmup + self.decay_steps > self.total_steps:
            raise ConfigurationError(
                f"warmup_steps ({self.warmup}) and decay_steps ({self.decay_steps}) are together more than "
                f"the run's {self.total_steps} steps."
            )

    def rate(self, base: float, step: int) -> float:
        if step < self.warmup:
            return base * step / self.warmup
        steps_left = max(self.total_steps - step, 0)
        return base * steps_left / self.decay_steps if steps_left < self.decay_steps else base


@LearningRateScheduler.register("polynomial_decay")
@dataclass(kw_only=True)
class PolynomialDecay(LinearWithWarmup):
    """Rises linearly, by default for no step, then falls to `end_learning_rate` at the run's last step."""

    default_warmup = 0
    power: PositiveFloat = 1.0
    end_learning_rate: NonNegativeFloat = 0.0

    def _decayed(self, base: float, remaining: float) -> float:
        return float((base - self.end_learning_rate) * remaining**self.power + self.end_learning_rate)


@LearningRateScheduler.register("slanted_triangular")
@dataclass(kw_only=True)
class SlantedTriangular(_WithWarmup):
    """Rises linearly from 1 / `ratio` of the rate, then falls back to that.

    `cut_frac` is like `warmup_ratio`, but rounds down. Without any of the three keys, it is 0.1.
    """

    needs_total_steps = True
    default_warmup = 0
    cut_frac: Annotated[float, Field(ge=0, lt=1)] | None = None
    ratio: Annotated[float, Field(ge=1)] = 32

    def rate(self, base: float, step: int) -> float:
        peak = self.warmup
        if self.warmup_steps is None and self.warmup_ratio is None:
            peak = int(self.total_steps * (0.1 if self.cut_frac is None else self.cut_frac))
        height = step / peak if step < peak else max(0, self.total_steps - step) / max(1, self.total_steps - peak)
        return base * (1 + height * (self.ratio - 1)) / self.ratio


@LearningRateScheduler.register("noam")
@dataclass(kw_only=True)
class Noam(_WithWarmup):
    """Rises linearly, then falls with the square root of the step. It does not use the optimizer's rate."""

    model_size: PositiveInt
    factor: PositiveFloat = 1.0

    def rate(self, base: float, step: int) -> float:
        return self.factor * min(1 / math.sqrt(step), step / max(1, self.warmup) ** 1.5) / math.sqrt(self.model_size)


@LearningRateScheduler.register("cosine")
@dataclass(kw_only=True)
class CosineWithRestarts(LearningRateScheduler):
    """Falls along a cosine for `t_initial` epochs, then restarts, `t_mul` times as long and `eta_mul` as high."""

    t_initial: PositiveInt
    t_mul: PositiveFloat = 1.0
    eta_min: NonNegativeFloat = 0.0
    eta_mul: PositiveFloat = 1.0

    def __post_init__(self) -> None:
        self._restarts = self._into_cycle = 0

    def rate(self, base: float, step: int) -> float:
        height = (1 + math.cos(math.pi * self._into_cycle / self._cycle_length())) / 2
        return self.eta_min + (base * self.eta_mul**self._restarts - self.eta_min) * height

    def step(self, score: float | None) -> None:
        self._into_cycle += 1
        if self._into_cycle == self._cycle_length():
            self._restarts = self._restarts + 1
            self._into_cycle = 0

    def state_dict(self) -> dict[str, Any]:
        return {"restarts": self._restarts, "into_cycle": self._into_cycle}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._restarts = state["restarts"]
        self._into_cycle = state["into_cycle"]

    def _cycle_length(self) -> int:
        return max(1, int(self.t_initial * self.t_mul**self._restarts))


class _TorchScheduler(LearningRateScheduler):
    """One of torch's, stepped after each epoch."""

    torch_class: Any

    def attach(self, optimizer: torch.optim.Optimizer, total_steps: int | None, higher_is_better: bool = True) -> None:
        super().attach(optimizer, total_steps, higher_is_better)
        self._inner = self.torch_class(optimizer, **self._options())

    def _options(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key not in ("last_epoch", "verbose")}

    def step(self, score: float | None) -> None:
        with warnings.catch_warnings(action="ignore"):  # about stepping before the optimizer, as after a resume
            self._inner.step()

    def state_dict(self) -> dict[str, Any]:
        return dict(self._inner.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._inner.load_state_dict(state)


@LearningRateScheduler.register("step")
@dataclass(kw_only=True)
class Step(_TorchScheduler):
    """Multiplies the rate by `gamma` after every `step_size` epochs."""

    torch_class = lr_scheduler.StepLR
    step_size: PositiveInt
    gamma: PositiveFloat = 0.1


@LearningRateScheduler.register("multi_step")
@dataclass(kw_only=True)
class MultiStep(_TorchScheduler):
    """Multiplies the rate by `gamma` when the number of finished epochs reaches each of `milestones`."""

    torch_class = lr_scheduler.MultiStepLR
    milestones: list[NonNegativeInt]
    gamma: PositiveFloat = 0.1


@LearningRateScheduler.register("exponential")
@dataclass(kw_only=True)
class Exponential(_TorchScheduler):
    """Multiplies the rate by `gamma` after each epoch."""

    torch_class = lr_scheduler.ExponentialLR
    gamma: PositiveFloat = 0.1


@LearningRateScheduler.register("reduce_on_plateau")
@dataclass(kw_only=True)
class ReduceOnPlateau(_TorchScheduler):
    """Multiplies the rate by `factor` when the validation metric stalls.

    That metric's sign, not `mode`, says what is better.
    """

    torch_class = lr_scheduler.ReduceLROnPlateau
    follows_validations = True
    mode: Literal["min", "max"] = "min"
    factor: Annotated[float, Field(gt=0, lt=1)] = 0.1
    patience: NonNegativeInt = 10
    threshold: NonNegativeFloat = 1e-4
    threshold_mode: Literal["rel", "abs"] = "rel"
    cooldown: NonNegativeInt = 0
    min_lr: NonNegativeFloat = 0.0
    eps: NonNegativeFloat = 1e-8
    verbose: bool = False

    def _options(self) -> dict[str, Any]:
        return super()._options() | {"mode": "max" if self.higher_is_better else "min"}

    def step(self, score: float | None) -> None:
        if score is not None:
            self._inner.step(score if self.higher_is_better else -score)
