"""Choosing `max_tokens` where a config says nothing of the size of a pass.

A pass over copies of the longest example is counted without memory (`costs.counts`), and the backend says what a rank
then needs in all. Two sizes of pass give a line, and the limit is where that meets the memory that is free.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from accel.common import devices
from accel.common.randomness import preserved_randomness
from accel.common.ranks import Ranks
from accel.costs import capacity
from accel.costs.counts import activation_bytes, begun_apart
from accel.costs.memory import ModelSize
from accel.data.loader import DataLoader
from accel.data.row_tree import batch_tokens
from accel.models.model import Model
from accel.parallel.accelerator import DdpAccelerator
from accel.parallel.blocks import find_blocks
from accel.parallel.options import TrainingOptions

logger = logging.getLogger(__name__)

DECISION = "max_tokens"
_WITH_RECOMPUTATION = "max_tokens_with_recomputation"

_FEWEST_PROBED_ROWS = 2  # batch norm refuses one
_MOST_PROBED_ROWS = 64
_SIGNIFICANT_BITS = 3

Need = Callable[[int], float]
"""From the bytes of a pass's activations to all the bytes that a rank needs."""


def limit_for_training(model: Model, accelerator: DdpAccelerator, options: TrainingOptions, loader: DataLoader) -> None:
    """Collective, before the model is wrapped. Give the loader a limit, and note it in the options' decisions."""
    decisions = options.decisions
    is_decided = DECISION in decisions and decisions.get(_WITH_RECOMPUTATION, False) == options.activation_checkpointing
    if is_decided:
        loader.max_tokens = decisions[DECISION]
        logger.info("data_loader.max_tokens is %s, as when this run began.", f"{loader.max_tokens:,}")
        return

    need = training_need(model, accelerator, options)
    # The weights that a rank has already are part of what it needs, and are not free.
    held = min(_resident_bytes(model, accelerator.device), need(0))
    _limit_by_free_memory(model, loader, options, need, accelerator.device, held)
    decisions[DECISION] = loader.max_tokens
    decisions.pop(_WITH_RECOMPUTATION, None)
    if options.activation_checkpointing:
        decisions[_WITH_RECOMPUTATION] = True


def limit_for_evaluation(model: Model, device: torch.device, options: TrainingOptions, loader: DataLoader) -> None:
    """Collective, for a model that is whole and on its device. It errs on the safe side by counting a backward pass."""
    _limit_by_free_memory(model, loader, replace(options, activation_checkpointing=True), float, device, held=0)


def training_need(model: Model, accelerator: DdpAccelerator, options: TrainingOptions) -> Need:
    size = ModelSize.of(model, find_blocks(model), activations=0)
    return lambda activations: accelerator.estimate_memory(replace(size, activations=activations), options)


def tokens_that_fit(
    model: Model, loader: DataLoader, options: TrainingOptions, need: Need, memory: float, is_on_host: bool = True
) -> int:
    """In that many bytes; but no fewer than the longest example has, which must be run in any case."""
    blocks = find_blocks(model)

    def probe(rows: int) -> tuple[int, float]:
        with preserved_randomness(devices.HOST):
            batch, tokens = _pass_of_longest(model, loader, rows)
        recompute = options.activation_checkpointing
        activations = activation_bytes(
            model, batch, blocks, amp_dtype=options.amp_dtype, recompute=recompute, is_on_host=is_on_host
        )
        return tokens, need(activations)

    step_rows = loader.settings.global_batch_size or 1
    first_rows = min(_FEWEST_PROBED_ROWS, step_rows)
    first = probe(first_rows)
    # This takes all of the pass's memory to grow with its tokens, so it is too low if anything.
    limit = _reach((0, need(0)), first, memory)
    longest = loader.longest_length()
    if limit < step_rows * longest and step_rows > first_rows:
        second_rows = min(max(int(limit // longest), first_rows + 1), step_rows, _MOST_PROBED_ROWS)
        limit = _reach(first, probe(second_rows), memory)
    return max(_rounded_down(int(max(limit, 0))), longest)


def _limit_by_free_memory(
    model: Model, loader: DataLoader, options: TrainingOptions, need: Need, device: torch.device, held: float
) -> None:
    memory = capacity.least_free_memory(device) + held
    ranks = Ranks()
    own = ranks.together(lambda: tokens_that_fit(model, loader, options, need, memory, devices.is_host(device)))
    loader.max_tokens = int(ranks.table([own]).min())
    logger.info(
        "data_loader.max_tokens is %s, chosen for the %s GB of memory that a rank can have.",
        f"{loader.max_tokens:,}",
        f"{memory / 2**30:,.1f}",
    )


def _pass_of_longest(model: Model, loader: DataLoader, rows: int) -> tuple[dict[str, Any], int]:
    """What the model gets for that many copies of the longest example, and the tokens that it computes."""
    packing = model.packed_parts
    batch = loader.longest_batch(rows)
    if packing.shares_prefixes:
        batch = begun_apart(batch)
    joined = batch_tokens(batch, packing) if packing.joins_rows else 0
    return model.pack_microbatch(batch), joined or rows * loader.longest_length()


def _reach(first: tuple[int, float], second: tuple[int, float], memory: float) -> float:
    """The tokens at which the line through two points of (tokens, bytes) comes to `memory`."""
    bytes_per_token = max((second[1] - first[1]) / max(second[0] - first[0], 1), 1.0)
    return first[0] + (memory - first[1]) / bytes_per_token


def _rounded_down(tokens: int) -> int:
    """So that two starts on one machine mostly agree, though what is free is never quite the same."""
    dropped = max(tokens.bit_length() - _SIGNIFICANT_BITS, 0)
    return tokens >> dropped << dropped


def _resident_bytes(model: nn.Module, device: torch.device) -> int:
    """A weight that a backend has already taken apart is of another class."""
    weights = [weight for weight in model.parameters() if type(weight) is nn.Parameter]
    return sum(weight.nbytes for weight in weights if weight.device.type == device.type)
