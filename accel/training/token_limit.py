"""Choosing `max_tokens`, the token limit of a microbatch, when the config sets no microbatch size.

It is the most tokens for which the cost model's estimate of a rank's memory is within what is free.
"""

import logging
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn

from accel.backends.accelerator import DdpAccelerator
from accel.common import devices
from accel.common.ranks import Ranks
from accel.costs.generation import wave_tokens
from accel.costs.memory import least_free_memory
from accel.costs.pricing import CostContext, Hardware
from accel.costs.workload import Load, Workload
from accel.data.loader import DataLoader
from accel.model import Model
from accel.parallel.options import TrainingOptions
from accel.planning.survey import count_workload

logger = logging.getLogger(__name__)

DECISION = "max_tokens"
_WITH_RECOMPUTATION = "max_tokens_with_recomputation"
_WITH_COMPILE = "max_tokens_with_compile"

# Limits have three significant bits, so that two starts usually agree although free memory varies.
_LIMITS = [0, 1, 2, 3, *(leading << shift for shift in range(30) for leading in range(4, 8))]

Need = Callable[[Workload, int, bool], float]
"""Maps a workload, a microbatch's tokens and whether blocks are recomputed to the bytes that a rank needs."""


class Limit(NamedTuple):
    tokens: int
    """At least the longest example's length, since that must run in any case."""
    recompute: bool
    fits: bool
    """Whether the longest example fits."""


def training_need(model: nn.Module, accelerator: DdpAccelerator, options: TrainingOptions, is_on_host: bool) -> Need:
    layout = accelerator.describe_layout(model)
    hardware = Hardware.typical(not is_on_host, accelerator.world_size)
    memory_of = accelerator.memory_estimator(model, options)

    def need(workload: Workload, tokens: int, recompute: bool) -> float:
        load = Load.of_size(tokens, microbatches=2 * layout.stages)  # enough to fill a pipeline
        return memory_of(CostContext(workload, hardware, load, recompute, memory_limit=0))

    return need


def find_limit(workload: Workload, loader: DataLoader, need: Need, memory: float, recompute: bool | None) -> Limit:
    """Return the most tokens that fit in `memory` bytes. An open `recompute` is on only if a single row needs it."""
    longest = loader.longest_length()
    step_tokens = (loader.settings.global_batch_size or 1) * longest

    def within(counts: Workload, recompute: bool) -> int:
        return _LIMITS[max(bisect_right(_LIMITS, memory, key=lambda tokens: need(counts, tokens, recompute)) - 1, 0)]

    for choice in (False, True) if recompute is None else (recompute,):
        if (tokens := within(workload.from_smallest(), choice)) < step_tokens:
            tokens = within(workload, choice)
        if fits := tokens >= longest or need(workload, longest, choice) <= memory:
            break
    return Limit(max(tokens, longest), choice, fits)


def limit_for_training(
    model: Model, accelerator: DdpAccelerator, options: TrainingOptions, loader: DataLoader, may_recompute: bool
) -> bool:
    """Collective, before the model is wrapped. Give the loader a limit, and note it in the options' decisions.

    Returns whether the limit counts on activation checkpointing.
    """
    decisions = options.decisions
    device = accelerator.device
    is_on_host = devices.is_host(device)
    is_compiled = options.compile and not is_on_host
    may_recompute = may_recompute and not is_on_host
    recompute = decisions.get(_WITH_RECOMPUTATION, False)
    is_as_decided = recompute == options.activation_checkpointing or may_recompute
    if DECISION in decisions and is_as_decided and decisions.get(_WITH_COMPILE, False) == is_compiled:
        loader.max_tokens = decisions[DECISION]
        logger.info("data_loader.max_tokens is %s, as when this run began.", f"{loader.max_tokens:,}")
        return bool(recompute)

    need = training_need(model, accelerator, options, is_on_host)
    workload = Ranks().together(lambda: count_workload(model, options, is_on_host))
    # The weights that a rank has already are part of what it needs, and are not free.
    held = min(_resident_bytes(model, device), need(workload.from_smallest(), 0, False))
    wanted = None if may_recompute else options.activation_checkpointing
    recompute = _limit_by_free_memory(workload, loader, need, device, held, wanted).recompute
    if recompute and not options.activation_checkpointing:
        logger.info("trainer.activation_checkpointing is on, since the longest example does not fit without it.")
    decisions |= {DECISION: loader.max_tokens, _WITH_RECOMPUTATION: recompute, _WITH_COMPILE: is_compiled}
    return bool(recompute)


def limit_for_evaluation(model: Model, device: torch.device, options: TrainingOptions, loader: DataLoader) -> None:
    """Collective, for a model that is whole and on its device. It errs on the safe side by counting a backward pass."""
    options = replace(options, loader=loader, global_batch_size=loader.settings.global_batch_size)
    workload = Ranks().together(lambda: count_workload(model, options, devices.is_host(device)))
    workspace = Hardware.typical(not devices.is_host(device), 1).workspace_bytes

    def need(counts: Workload, tokens: int, recompute: bool) -> float:
        peak: float = counts.at(tokens).peak(recompute)
        if generation := counts.generation:
            wave = generation.wave(Ranks().size, wave_tokens(None, tokens, 1))
            casts = counts.by_layer.trainable_bytes.sum() * generation.cast_share
            peak = max(peak, casts + wave.cache + counts.wave_bytes(wave))
        return peak + counts.scoring_bytes + workspace

    _limit_by_free_memory(workload, loader, need, device, held=0, recompute=True)


def _limit_by_free_memory(
    workload: Workload, loader: DataLoader, need: Need, device: torch.device, held: float, recompute: bool | None
) -> Limit:
    memory = least_free_memory(device, held)
    ranks = Ranks()
    own = ranks.together(lambda: find_limit(workload, loader, need, memory, recompute))
    tokens, recomputes, fits = ranks.table(own).t()  # each (ranks,)
    limit = Limit(int(tokens.min()), bool(recomputes.any()), bool(fits.all()))
    loader.max_tokens = limit.tokens
    size = f"{memory / 2**30:,.1f}"
    logger.info(
        "data_loader.max_tokens is %s, chosen for the %s GB of memory that a rank can have.", f"{limit.tokens:,}", size
    )
    if not limit.fits:
        logger.warning("The longest example is estimated not to fit in %s GB. `--dry-run` says what would.", size)
    return limit


def _resident_bytes(model: nn.Module, device: torch.device) -> int:
    """Return the bytes of plain parameters on the device. Those that a backend has sharded are of another class."""
    weights = [weight for weight in model.parameters() if type(weight) is nn.Parameter]
    return sum(weight.nbytes for weight in weights if weight.device.type == device.type)
