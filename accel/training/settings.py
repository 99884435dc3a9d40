"""The `trainer` section of a config, and the process-wide numerics switches that it sets."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import torch
from pydantic import AfterValidator, BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt

from accel.common import compilation, devices
from accel.common.config.blueprint import Blueprint, located
from accel.common.config.registrable import Configurable
from accel.kernels.host_products import fast_products
from accel.training.callbacks.base import TrainerCallback
from accel.training.optim.optimizers import Adam, Optimizer, Pattern
from accel.training.optim.schedulers import Constant, LearningRateScheduler

# Device-dependent defaults for settings that a config leaves unset. A run keeps those of its first start.


class Defaults(BaseModel, frozen=True):
    """The fields are keys of the `trainer` section, but for the `huggingface` model's `frozen_dtype`."""

    use_amp: bool = False
    compile: bool = False
    matmul_precision: Literal["highest", "high"] | None = None
    portable_dropout: bool = True
    frozen_dtype: Literal["auto", "float32"] = "float32"

    @staticmethod
    def of(device: torch.device) -> "Defaults":
        if not devices.is_gpu(device):
            return Defaults()
        is_modern = devices.has_bfloat16(device)
        return Defaults(use_amp=is_modern, compile=is_modern, matmul_precision="high", frozen_dtype="auto")

    def in_full_precision(self) -> "Defaults":
        """Return the defaults for a comparison, in which half precision would hide a small bug."""
        return self.model_copy(update={"use_amp": False, "matmul_precision": self.matmul_precision and "highest"})

    def resumed_on(self, device: torch.device) -> "Defaults":
        """Return the defaults for resuming on `device`. Nothing new is turned on; GPU-only speed-ups may turn off."""
        here = Defaults.of(device)
        precision = here.matmul_precision and (self.matmul_precision or "highest")
        return self.model_copy(update={"compile": self.compile and here.compile, "matmul_precision": precision})

    def used_on(self, device: torch.device) -> "Defaults":
        """Return the defaults for inference on `device`: no compiling, and no autocast if bfloat16 is emulated."""
        use_amp = self.use_amp and devices.has_bfloat16(device)
        return self.resumed_on(device).model_copy(update={"use_amp": use_amp, "compile": False})


# The `trainer` section.


def _check_sign(metric: str) -> str:
    if len(metric) < 2 or metric[0] not in "+-":
        raise ValueError("needs + (higher is better) or - before the metric's name")
    return metric


SignedMetric = Annotated[str, AfterValidator(_check_sign)]


@dataclass(frozen=True, kw_only=True)
class CheckpointerSettings(Configurable):
    """When checkpoints are saved, and how many stay. One is always saved at the end of a run."""

    key_aliases = {
        "num_serialized_models_to_keep": "keep_most_recent_by_count",
        "model_save_interval": "save_every_num_seconds",
    }

    type: Literal["default"] = "default"
    """AllenNLP's name."""
    save_completed_epochs: bool = True
    """Save after each epoch."""
    save_every_num_batches: PositiveInt | None = None
    """Save after every so many optimizer steps."""
    save_every_num_seconds: PositiveFloat | None = 1800
    """Save before this long has passed since the last save."""
    keep_most_recent_by_count: NonNegativeInt | None = 2
    """A checkpoint stays if this or the next rule keeps it; with both null, all stay. The newest always does."""
    keep_most_recent_by_age: PositiveFloat | None = None
    """In seconds."""
    asynchronous: bool = False
    """Write in the background. It costs one copy of the rank's state in main memory."""


@dataclass(frozen=True, kw_only=True)
class ProfileSettings(Configurable):
    """Which steps the torch profiler records, into the run's `profile` folder."""

    skip_steps: NonNegativeInt = 2
    """Steps to run first, counted from where the run starts or resumes."""
    num_steps: PositiveInt = 3
    """Steps to record."""


@dataclass(frozen=True, kw_only=True)
class GenerationSettings(Configurable):
    """How validation generates the answers that it compares with those in the data."""

    max_new_tokens: PositiveInt | None = None
    """Cut an answer off after this many tokens. Unset: there is room for the longest answer in the data."""
    max_instances: PositiveInt | None = None
    """Answer only this many records, from the start of each set. Unset: the reader's `max_instances`, or all."""


@dataclass(frozen=True, kw_only=True)
class TrainerSettings(Configurable):
    """How the model is trained."""

    refused_keys = {
        "momentum_scheduler": "set the optimizer's momentum from a callback's on_batch.",
        "moving_average": "average the weights of several checkpoints after `accel consolidate`.",
        "run_confidence_checks": "there are no confidence checks; remove it.",
        "distributed": "the `distributed` section stands at the top level.",
    }

    type: Literal["gradient_descent"] = "gradient_descent"
    """AllenNLP's name."""
    optimizer: Optimizer = Adam()  # noqa: RUF009
    """An optimizer, by name."""
    learning_rate_scheduler: Blueprint[LearningRateScheduler] | None = None
    """A schedule, by name."""
    num_epochs: PositiveInt | None = None
    """Unset: 20, or as many as `max_steps` takes."""
    max_steps: PositiveInt | None = None
    """Stop after this many optimizer steps, even in mid-epoch."""
    validate_every_num_batches: PositiveInt | None = None
    """Validate after every so many optimizer steps, in place of after each epoch, into `validations.jsonl`."""
    patience: PositiveInt | None = None
    """Stop after this many validations without a better score."""
    validation_metric: SignedMetric | Annotated[list[SignedMetric], Field(min_length=1)] | None = None
    """The score: a metric's name after + (higher is better) or -. A list is summed. Unset: -loss, or GRPO's +reward."""
    validation_generation: bool | GenerationSettings | None = None
    """Also score generated answers: `exact_match`, `bleu` and `chrf`. Unset: if `validation_metric` names one."""
    grad_norm: bool | PositiveFloat | None = False
    """A number clips the whole model's gradient to that norm. The norm is logged in any case."""
    grad_clipping: PositiveFloat | None = None
    """Clip each element of the gradient to this size, after `grad_norm`."""
    num_gradient_accumulation_steps: PositiveInt = 1
    """Batches in a step on each process, if the loader has no `global_batch_size`."""
    no_grad: list[Pattern] | None = None
    """Freeze the parameters whose names match any of these patterns."""
    use_amp: bool | None = None
    """Autocast, over float32 master weights. Unset: on for a GPU that has bfloat16 in hardware."""
    amp_dtype: Literal["bfloat16", "float16"] = "bfloat16"
    """The type for `use_amp`, and for a sharded backend's `mixed_precision`."""
    grad_scaling: bool = True
    """Scale the loss under float16."""
    matmul_precision: Literal["highest", "high", "medium"] | None = None
    """For products in float32: `high` lets a GPU use TensorFloat-32, and `medium` bfloat16. Unset: `high` on a GPU."""
    deterministic: bool = False
    """Use only kernels that give the same bits in every run; one that has no such form is an error."""
    whole_step_statistics: bool = True
    """Make what mixes rows or reads padding, such as batch norm, exact or refuse it. Off: it goes by the microbatch."""
    portable_dropout: bool | None = None
    """Draw masks from the seed, the example and the place in the model. Unset: on."""
    activation_checkpointing: bool | None = None
    """Keep only each block's input, and compute the rest again. Unset: on a device, if one row fits no other way."""
    compile: bool | None = None
    """Run the blocks and the head through `torch.compile`. Unset: on for a GPU that has bfloat16 in hardware."""
    initial_weights: str | None = None
    """A weights file, checkpoint or run folder to start from. A resumed run does not read it."""
    checkpointer: CheckpointerSettings | None = CheckpointerSettings()
    """Null saves only when a signal stops the run."""
    callbacks: list[Blueprint[TrainerCallback]] | None = None
    """Callbacks, by name."""
    enable_default_callbacks: bool = True
    """Add `console_logger`, if it is not listed."""
    profile: bool | ProfileSettings = False
    """Write a torch profiler trace of a few steps."""
    cuda_device: Annotated[int, Field(ge=-1)] | None = None
    """AllenNLP's key for the device of a one-process run; -1 is the CPU. `distributed.cuda_devices` wins."""

    @property
    def epoch_limit(self) -> int | None:
        return self.num_epochs or (None if self.max_steps else 20)

    @property
    def max_norm(self) -> float:
        return float("inf") if self.grad_norm is None or isinstance(self.grad_norm, bool) else self.grad_norm

    @property
    def half_dtype(self) -> torch.dtype:
        return torch.float16 if self.amp_dtype == "float16" else torch.bfloat16

    @property
    def signed_metrics(self) -> list[str]:
        named = self.validation_metric or "-loss"
        return [named] if isinstance(named, str) else named

    def with_defaults(self, defaults: Defaults) -> "TrainerSettings":
        """Fill in the keys that are unset."""
        keys = ("use_amp", "compile", "matmul_precision", "portable_dropout")
        return replace(self, **{key: getattr(defaults, key) for key in keys if getattr(self, key) is None})

    def has_portable_dropout(self, device: torch.device) -> bool:
        return Defaults.of(device).portable_dropout if self.portable_dropout is None else self.portable_dropout

    def total_steps(self, steps_per_epoch: int | None, extra_steps: int = 0) -> int | None:
        """Return the run's length. A fork's first epochs, which its parent ran, may have had `extra_steps` more."""
        by_epochs = steps_per_epoch and self.epoch_limit and steps_per_epoch * self.epoch_limit + extra_steps
        return min(filter(None, [by_epochs, self.max_steps]), default=None)

    def build_scheduler(self, optimizer: torch.optim.Optimizer, total_steps: int | None) -> LearningRateScheduler:
        blueprint = self.learning_rate_scheduler
        is_higher_better = any(metric.startswith("+") for metric in self.signed_metrics)
        with located("trainer", "learning_rate_scheduler"):
            scheduler = blueprint.build() if blueprint else Constant()
            scheduler.attach(optimizer, total_steps, is_higher_better)
        return scheduler


# torch's process-wide numerics switches.


@contextmanager
def numerics(settings: TrainerSettings, device: torch.device) -> Iterator[None]:
    """Apply `matmul_precision`, `deterministic` and `compile`, where set, and the CPU's kernels during the block."""
    with fast_products(device), ExitStack() as undo:
        if settings.compile and not devices.is_host(device):  # on the CPU, the head and dropout work in place
            undo.enter_context(compilation.fusing())
        if settings.matmul_precision:
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision(settings.matmul_precision)
        if settings.deterministic:
            _make_deterministic(undo)
        yield


def _make_deterministic(undo: ExitStack) -> None:
    # cuBLAS repeats its results only with a workspace of fixed size, which it reads at its first use.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    undo.callback(
        torch.use_deterministic_algorithms,
        torch.are_deterministic_algorithms_enabled(),
        warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    torch.use_deterministic_algorithms(True)
    # Choosing among kernels by timing them can end differently in each run.
    undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
    torch.backends.cudnn.benchmark = False
