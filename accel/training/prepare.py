"""Preparing a freshly built model for training: freezing, packing, dropout, memory limits and wrapping.

A model is changed in one order: build, load, adapt, configure, recompute, compile, wrap. Its constructor builds it,
loads pretrained weights and adds any adapters. `adapt` decides what is frozen, and in which dtype. Step losses,
packing, dropout and which rows may share a microbatch are configured next. The backend's `configure` and `wrap_model`
then apply activation checkpointing, compile the blocks and distribute the model. Initial weights and checkpoints are
loaded after that, by each rank into its own shards.
"""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from accel.backends.accelerator import DdpAccelerator
from accel.common import compilation, devices, nf4
from accel.common.errors import ConfigurationError, some_of
from accel.common.flops import FlopsPerToken
from accel.common.ranks import Ranks
from accel.data.loader import DataLoader
from accel.model import Model
from accel.parallel.dropout.portable import drops_picked_tokens, make_dropout_portable, restore_torch_dropout
from accel.parallel.options import TrainingOptions
from accel.parallel.wrapped_model import DdpWrappedModel
from accel.training.settings import Defaults, TrainerSettings
from accel.training.step_loss.plan import StepPlan
from accel.training.steps import find_example
from accel.training.token_limit import limit_for_training

logger = logging.getLogger(__name__)

_PARTS = ("joins_rows", "shares_prefixes", "chunks_head")


class Modes:
    """Keeps submodules that the constructor put in evaluation mode that way: a frozen teacher, a fixed batch norm.

    A submodule with children and trainable parameters is not one of them, even if it is in evaluation mode:
    `from_pretrained` returns every model that way.
    """

    def __init__(self, model: nn.Module) -> None:
        """Call this on the model as built, before `no_grad` freezes more."""
        self._kept = [part for part in _outermost_in_evaluation(model) if _is_meant_to_stay(part)]

    def train(self, model: nn.Module) -> None:
        """`model` is the one given above, or a wrapper around it."""
        model.train()
        for part in self._kept:
            part.eval()


def _outermost_in_evaluation(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children() if module.training else ():
        if child.training:
            yield from _outermost_in_evaluation(child)
        else:
            yield child


def _is_meant_to_stay(part: nn.Module) -> bool:
    is_one_layer = next(part.children(), None) is None
    return is_one_layer or not any(parameter.requires_grad for parameter in part.parameters())


def agree_on_packing(model: Model, example: dict[str, Any], device: torch.device, portable_dropout: bool) -> None:
    """Collective. Keep the packing features that all ranks support: each rank partitions the whole step by them."""
    model.settle_packing(example, device, portable_dropout)
    supported = Ranks().table([getattr(model.packed_parts, part) for part in _PARTS])  # (ranks, parts)
    for part, of_ranks in zip(_PARTS, supported.t(), strict=True):
        if of_ranks.any() and not of_ranks.all():
            model.limit_packing(part, f"it was found not to be exact on rank {int(of_ranks.argmin())}")


def with_device_defaults(
    settings: TrainerSettings, accelerator: DdpAccelerator, device: torch.device
) -> TrainerSettings:
    if settings.compile is None and not accelerator.can_compile:
        settings = replace(settings, compile=False)
    return settings.with_defaults(Defaults.of(device))


def resolve_settings(settings: TrainerSettings, accelerator: DdpAccelerator) -> TrainerSettings:
    """Collective. Fill in the device's defaults, and turn `compile` off if the compiler doesn't work here.

    That must be known before the microbatches are sized, since eager blocks save more activations than compiled ones.
    """
    settings = with_device_defaults(settings, accelerator, accelerator.device)
    if not settings.compile:
        return settings
    if cause := next(filter(None, Ranks().gather(compilation.try_compiler(accelerator.device))), None):
        logger.warning("Compiling failed (%s), so the model runs eagerly.", cause)
        return replace(settings, compile=False)
    return settings


def training_options(
    settings: TrainerSettings, loader: DataLoader, example: dict[str, Any], decisions: dict[str, Any] | None = None
) -> TrainingOptions:
    return TrainingOptions(
        amp_dtype=settings.half_dtype if settings.use_amp else None,
        half_dtype=settings.half_dtype,
        activation_checkpointing=bool(settings.activation_checkpointing),
        compile=bool(settings.compile),
        has_parameter_groups=bool(settings.optimizer.parameter_groups),
        optimizer_states=settings.optimizer.states,
        global_batch_size=loader.settings.global_batch_size,
        batch_size=loader.settings.batch_size,
        max_tokens=loader.max_tokens,
        example_batch=example,
        loader=loader,
        decisions={} if decisions is None else decisions,
    )


def check_patterns(model: Model, settings: TrainerSettings) -> None:
    """Refuse patterns that match no parameter. A group needs just one match: it may serve several architectures."""
    names = [name for name, _ in model.named_parameters()]
    wanted = [("no_grad", [pattern]) for pattern in settings.no_grad or []]
    wanted += [("optimizer.parameter_groups", patterns) for patterns, _ in settings.optimizer.parameter_groups or []]
    for key, patterns in wanted:
        idle = [pattern for pattern in patterns if not any(re.search(pattern, name) for name in names)]
        if len(idle) < len(patterns) or all("bias" in pattern for pattern in idle):  # many models have no biases
            for pattern in idle:
                logger.warning("trainer.%s: '%s' matches no parameter.", key, pattern)
        else:
            raise ConfigurationError(
                f"trainer.{key}: {some_of(map(repr, patterns))} matches no parameter. The model has {some_of(names)}."
            )


def freeze(model: Model, settings: TrainerSettings) -> None:
    """Apply `no_grad` and the groups that say `requires_grad: false`, by the unwrapped model's names."""
    parameters = dict(model.named_parameters())
    frozen = settings.optimizer.frozen_names(list(parameters))
    for pattern in settings.no_grad or []:
        frozen += [name for name in parameters if re.search(pattern, name)]
    for name in frozen:
        parameters[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise ConfigurationError("model: has no parameter to train" + (": all are frozen." if parameters else "."))


@dataclass(frozen=True)
class Prepared:
    model: Model
    wrapped: DdpWrappedModel
    modes: Modes
    flops_per_token: FlopsPerToken
    """Of the whole model, counted before it was sharded."""
    example: dict[str, Any]
    """The example batch as given, or a smaller one that respects the token limit."""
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
    """Collective. Take a freshly built model through the steps above, up to and including wrapping."""
    modes = adapt(model, settings)
    flops_per_token = FlopsPerToken.of(model)
    _describe(model)
    step_plan = plan_steps(model, accelerator, settings, loader)
    portable_dropout = settings.has_portable_dropout(accelerator.device)
    agree_on_packing(model, example, accelerator.device, portable_dropout)
    if portable_dropout:
        make_dropout_portable(model, seed, example, accelerator.device, loader.settings.global_batch_size or 1)
    else:
        restore_torch_dropout(model)  # an earlier trainer may have had the same model
    step_plan.keep_rows_independent(loader, example)
    if settings.compile and drops_picked_tokens(model):
        logger.info("The blocks are not compiled: dropout on tokens that the model picks is portable only eagerly.")
        settings = replace(settings, compile=False)
    options = training_options(settings, loader, example, decisions)
    if loader.goes_by_memory:
        may_recompute = settings.activation_checkpointing is None
        recompute = limit_for_training(model, accelerator, options, loader, may_recompute)
        settings = replace(settings, activation_checkpointing=recompute)
        example = find_example(model, loader, accelerator.world_size)
        options = training_options(settings, loader, example, options.decisions)
    accelerator.configure(model, options)
    model, wrapped = accelerator.wrap_model(model)
    wrapped.options = accelerator.options
    dtype = wrapped.options.amp_dtype
    if dtype and devices.is_emulated(wrapped.device, dtype):
        logger.warning("This CPU emulates %s, so mixed precision will be much slower than float32.", dtype)
    wrapped.prepare(example)
    return Prepared(model, wrapped, modes, flops_per_token, example, step_plan)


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
    """Set up step losses and batch statistics. Afterwards, start-up passes of a model with a step loss get a `loss`."""
    return StepPlan(model, accelerator, loader.settings.global_batch_size or 1, settings.whole_step_statistics)


def _describe(model: Model) -> None:
    name = type(model).__name__
    total = sum(nf4.weight_shape(parameter).numel() for parameter in model.parameters())
    trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    logger.info("%s has %s parameters, %s of them trainable.", name, f"{total:,}", f"{trainable:,}")
    if hasattr(model, "get_metrics"):
        logger.warning("%s.get_metrics is not called: return `counts`, and define `summarize`.", name)
