"""From a freshly built model to one that a backend is ready to train.

A model is changed in one order: build, load, adapt, settle, recompute, compile, wrap. Its constructor builds it, loads
pretrained weights and adds any adapters. `adapt` decides what is frozen, and in which type. Step losses, packing and
dropout are settled next. The backend's `configure` recomputes and compiles its blocks, and `wrap_model` distributes
it. Initial weights and checkpoints are read after that, by each rank into its own part.
"""

import logging
import re
from dataclasses import dataclass, replace
from typing import Any

import torch

from accel.common import devices
from accel.common.errors import ConfigurationError, some_of
from accel.costs.flops import Arithmetic
from accel.data.loader import DataLoader
from accel.models.model import Model
from accel.parallel.accelerator import DdpAccelerator
from accel.parallel.dropout.portable import make_dropout_portable, restore_torch_dropout
from accel.parallel.options import TrainingOptions
from accel.parallel.wrapped_model import DdpWrappedModel
from accel.training.modes import Modes
from accel.training.packing import agree_on_packing
from accel.training.settings import TrainerSettings
from accel.training.steps import find_example
from accel.training.stored_weights import open_initial_weights
from accel.training.token_limit import limit_for_training
from accel.training.whole_step.plan import StepPlan

logger = logging.getLogger(__name__)


def training_options(
    settings: TrainerSettings, loader: DataLoader, example: dict[str, Any], decisions: dict[str, Any] | None = None
) -> TrainingOptions:
    return TrainingOptions(
        amp_dtype=settings.half_dtype if settings.use_amp else None,
        half_dtype=settings.half_dtype,
        activation_checkpointing=settings.activation_checkpointing,
        compile=settings.compile,
        has_parameter_groups=bool(settings.optimizer.parameter_groups),
        optimizer_states=settings.optimizer.states,
        global_batch_size=loader.settings.global_batch_size,
        batch_size=loader.settings.batch_size,
        max_tokens=loader.max_tokens,
        example_batch=example,
        decisions={} if decisions is None else decisions,
    )


def freeze(model: Model, settings: TrainerSettings) -> None:
    """Apply `no_grad` and the groups that say `requires_grad: false`, by the unwrapped model's names."""
    parameters = dict(model.named_parameters())
    frozen = settings.optimizer.frozen_names(list(parameters))
    for pattern in settings.no_grad or []:
        if not (matches := [name for name in parameters if re.search(pattern, name)]):
            logger.warning("trainer.no_grad: '%s' matches no parameter.", pattern)
        frozen += matches
    for name in frozen:
        parameters[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise ConfigurationError("model: has no parameter to train" + (": all are frozen." if parameters else "."))


@dataclass(frozen=True)
class Prepared:
    model: Model
    wrapped: DdpWrappedModel
    modes: Modes
    arithmetic: Arithmetic
    """Of the whole model, which a rank may no longer have."""
    example: dict[str, Any]
    """As it was given, or a smaller one that keeps to the limit on tokens."""
    step_plan: StepPlan


def prepare_for_training(
    model: Model,
    accelerator: DdpAccelerator,
    settings: TrainerSettings,
    loader: DataLoader,
    example: dict[str, Any],
    decisions: dict[str, Any] | None = None,
    seed: int = 0,
) -> Prepared:
    """Collective."""
    if accelerator.splits_activations and settings.portable_dropout is None:
        settings = replace(settings, portable_dropout=True)
    modes = adapt(model, settings)
    arithmetic = Arithmetic.of(model)
    _describe(model)
    step_plan = plan_steps(model, accelerator, settings, loader)
    agree_on_packing(model, example, accelerator.device, settings.has_portable_dropout(accelerator.device))
    _settle_dropout(model, settings, seed, example, accelerator.device)
    options = training_options(settings, loader, example, decisions)
    if loader.goes_by_memory:
        limit_for_training(model, accelerator, options, loader)
        example = find_example(model, loader, accelerator.world_size)
        options = training_options(settings, loader, example, options.decisions)
    accelerator.configure(model, options)  # recompute and compile
    model, wrapped = accelerator.wrap_model(model)
    wrapped.options = accelerator.options
    dtype = wrapped.options.amp_dtype
    if dtype and devices.is_emulated(wrapped.device, dtype):
        logger.warning("This CPU emulates %s, so mixed precision will be much slower than float32.", dtype)
    wrapped.prepare(example)
    return Prepared(model, wrapped, modes, arithmetic, example, step_plan)


def adapt(model: Model, settings: TrainerSettings) -> Modes:
    """Decide what trains, and put the model into training mode."""
    if settings.initial_weights:
        model.expect_initial_weights()
    modes = Modes(model)
    freeze(model, settings)
    model.hold_frozen()
    modes.train(model)
    return modes


def plan_steps(model: Model, accelerator: DdpAccelerator, settings: TrainerSettings, loader: DataLoader) -> StepPlan:
    """Settle what goes by the whole step. After it, a model with a step loss gives the start-up passes a `loss`."""
    return StepPlan(model, accelerator, loader.settings.global_batch_size or 1, settings.whole_step_statistics)


def _settle_dropout(
    model: Model, settings: TrainerSettings, seed: int, example: dict[str, Any], device: torch.device
) -> None:
    if settings.has_portable_dropout(device):
        make_dropout_portable(model, seed, example, device)
    else:
        restore_torch_dropout(model)  # an earlier trainer may have had the same model


def _describe(model: Model) -> None:
    name = type(model).__name__
    total = sum(parameter.numel() for parameter in model.parameters())
    trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    logger.info("%s has %s parameters, %s of them trainable.", name, f"{total:,}", f"{trainable:,}")
    if hasattr(model, "get_metrics"):
        logger.warning("%s.get_metrics is not called: return `counts`, and define `summarize`.", name)


def load_initial_weights(model: Model, wrapped: DdpWrappedModel, location: str) -> None:
    saved = open_initial_weights(location, model)
    missing, unexpected = wrapped.load_weights(model.translate_weights(saved.weights), strict=False)
    if len(missing) == len(wrapped.catalog().names()):
        raise ConfigurationError(
            f"trainer.initial_weights: {location} has none of the model's tensors. "
            f"It has {some_of(unexpected, 3)}, and the model has {some_of(missing, 3)}."
        )
    wrapped.set_extra_state(saved.extra_state)
    logger.info("Initial weights from %s.", saved.weights.origin)
    if missing:
        logger.warning("Missing from the initial weights, and left as initialised: %s.", some_of(missing, 20))
    if unexpected:
        logger.warning("Unexpected in the initial weights, and ignored: %s.", some_of(unexpected, 20))
