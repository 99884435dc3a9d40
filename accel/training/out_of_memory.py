"""Going on after a pass has run out of memory, with smaller microbatches.

A step's examples and gradient don't depend on how it is cut into microbatches, so the remedy is a lower limit on their
tokens. One process just repeats the step. Several ranks can't, since the others wait in the pass's collectives: the one
that failed writes the new limit into the run's record, and raises `PassTooLarge` to have all of them restarted. The
same holds for the waves in which a step's samples are generated.
"""

import gc
import logging
import textwrap
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import torch
from pydantic import BaseModel
from torch import nn

from accel.common import devices
from accel.common.data_warnings import counted
from accel.common.errors import AccelError, DataError, PassTooLarge, TrainingError
from accel.common.ranks import Ranks
from accel.data.collation import Instance
from accel.data.loader import DataLoader, Step
from accel.data.microbatches import keys_at_failure
from accel.data.order import ExampleKey
from accel.data.rollouts import TrainerState
from accel.decoding.decoder import wave_at_failure
from accel.training.run_folder import RunFolder
from accel.training.steps import Outcome, StepRunner

logger = logging.getLogger(__name__)

Phase = Literal["training", "validation"]

_DECISION = "out_of_memory"
_ENTRIES_OF_PASSES = {nn.Module.__call__.__code__, torch.autograd.backward.__code__, torch.autograd.grad.__code__}
_WAYS_OUT = "turn on trainer.activation_checkpointing, or use more devices; `--dry-run` says what would fit"


class Lessons(BaseModel):
    """What running out of memory has taught. It is kept with the run's decisions, and so holds for one layout."""

    max_tokens: dict[Phase, int] = {}
    """Validation has a limit of its own, since it keeps no activations."""
    wave_tokens: int | None = None
    """The limit on the KV cache of the samples that are generated together."""
    tried: list[str] = []
    """The passes that can't be split, and have failed once. Memory may have been short only for a moment."""
    step: int | None = None
    """Where memory last ran out."""


class MemoryGuard:
    """Runs a trainer's passes, and lowers its loaders' limits when one runs out of memory."""

    def __init__(self, folder: RunFolder, decisions: dict[str, Any] | None) -> None:
        """Without `decisions` the trainer is not a run's, so nothing is stored and nobody restarts it."""
        self._folder = folder
        self._decisions = decisions
        self.lessons = Lessons.model_validate((decisions or {}).get(_DECISION, {}))
        for phase, tokens in self.lessons.max_tokens.items():
            limit = counted(tokens, "token")
            logger.info("Passes of %s keep to %s, since larger ones ran out of memory.", phase, limit)

    def limit(self, loader: DataLoader, phase: Phase) -> None:
        loader.memory_limit = self.lessons.max_tokens.get(phase)

    @contextmanager
    def starting_up(self, loader: DataLoader) -> Iterator[None]:
        """Put this around preparing the model, whose trial passes run on copies of the longest row at most."""
        self.limit(loader, "training")
        try:
            yield
        except Exception as error:
            # If the weights themselves don't fit, no smaller pass helps.
            if not (cause := devices.memory_failure(error)) or not _is_from_pass(cause):
                raise
            rows = loader.longest_rows * loader.sample_size(Ranks().size)
            raise self._restart(self._learn(loader, "training", rows, "start-up", error)) from None

    def run(
        self,
        runner: StepRunner,
        passes: Callable[[Step], Outcome],
        loader: DataLoader,
        step: Step,
        phase: Phase,
        number: int,
    ) -> tuple[Step, Outcome]:
        """Return the step as it was run in the end, and its outcome. `number` is that of the optimizer step."""
        while True:
            rewind = runner.rewinder_after_failure()
            try:
                return step, passes(step)
            except Exception as error:
                failed = keys_at_failure(error)
                if failed is None or not devices.memory_failure(error):  # no smaller pass helps the optimizer
                    raise
                keys, rows = _suspect(runner, loader, step, failed)
                self.lessons.step = number
                reason = runner.reason_for_one_microbatch()
                lesson = self._learn(loader, phase, rows, _place(phase, number), error, keys, reason)
            self._rewind_or_restart(rewind, lesson)
            loader.redistribute()
            step = loader.planned_again(step)

    def roll_out(self, runner: StepRunner, step: Step, state: TrainerState, phase: Phase) -> Step:
        """Return a step of prompts with batches of their samples, and halve a wave of those that doesn't fit."""
        if not step.groups:
            return step
        while True:
            runner.rollouts.memory_limit = self.lessons.wave_tokens
            rewind = runner.rewinder_after_failure()
            try:
                return runner.rollouts.roll_out(step, state, is_training=phase == "training")
            except Exception as error:
                wave = wave_at_failure(error)
                if wave is None or not devices.memory_failure(error):
                    raise
                self.lessons.step = number = state.global_step + (phase == "training")
                lesson = self._learn_from_wave(*wave, _place(phase, number), error)
            self._rewind_or_restart(rewind, lesson)

    def _rewind_or_restart(self, rewind: Callable[[], None] | None, lesson: str) -> None:
        if rewind is None:
            raise self._restart(lesson)
        gc.collect()  # the failed pass's graph or cache, which the error has kept until now
        rewind()
        logger.warning("Repeating a step, since %s", lesson)

    def _learn_from_wave(self, rows: int, tokens: int, place: str, error: Exception) -> str:
        """Like `_learn`, for a wave of generation that would have cached `tokens`."""
        event = _event(place, f"a wave of {counted(rows, 'sample')} and {counted(tokens, 'token')}", error)
        if rows > 1:
            self.lessons.wave_tokens = tokens // 2
            remedy = f"Waves of samples now keep to {counted(tokens // 2, 'token')}."
        elif (name := f"a sample in {place}") not in self.lessons.tried:
            self.lessons.tried.append(name)
            remedy = "It can't be split, so it is tried once more."
        else:
            raise DataError(
                f"model: a sample does not fit in memory even alone: {event} "
                "Lower model.max_new_tokens, shorten the prompts, or use more devices."
            ) from None
        self._store()
        return f"{event} {remedy}"

    def _learn(
        self,
        loader: DataLoader,
        phase: Phase,
        rows: Sequence[Instance],
        place: str,
        error: Exception,
        keys: Sequence[ExampleKey] = (),
        reason_to_stay_whole: str | None = None,
    ) -> str:
        """Note what to do about a pass over `rows` that failed, and describe that. Raises if nothing is left to try."""
        tokens = loader.tokens_of(rows)
        event = _event(place, f"a pass of {counted(len(rows), 'row')} and {counted(tokens, 'token')}", error)
        name = f"example {keys[0].place + 1} of the epoch in {place}" if keys else "the longest example"

        if len(rows) > 1 and not reason_to_stay_whole and loader.max_tokens != 1:
            self.lessons.max_tokens[phase] = limit = _lower_limit(loader, tokens)
            self.limit(loader, phase)
            remedy = f"Passes of {phase} now keep to {counted(limit, 'token')}."
        elif name not in self.lessons.tried:
            self.lessons.tried.append(name)
            remedy = f"The pass can't be split, so {name} is tried once more."
        elif len(rows) > 1 and reason_to_stay_whole:
            raise DataError(
                f"model: {event} It can't be split, since {reason_to_stay_whole}. "
                f"Lower data_loader.global_batch_size, {_WAYS_OUT}."
            ) from None
        else:
            row = loader.place_of(keys[0] if keys else None)
            raise DataError(
                f"{row}: this row does not fit in memory even alone: {event} Shorten the rows, {_WAYS_OUT}."
            ) from None
        self._store()
        return f"{event} {remedy}"

    def _store(self) -> None:
        """Write the record from this rank, since rank 0 may be stuck. If several ranks do, any one's lesson helps."""
        if self._decisions is not None and self._folder.record.exists():
            self._decisions[_DECISION] = self.lessons.model_dump(mode="json")
            self._folder.write_record(self._folder.read_record().model_copy(update={"decisions": self._decisions}))

    def _restart(self, lesson: str) -> AccelError:
        if _DECISION in (self._decisions or {}):
            return PassTooLarge(lesson)
        return TrainingError(f"{lesson} Only `accel train` restarts for that: lower data_loader.max_tokens yourself.")


def _place(phase: Phase, number: int) -> str:
    return f"step {number}" if phase == "training" else f"the validation after step {number}"


def _event(place: str, work: str, error: Exception) -> str:
    summary = textwrap.shorten(traceback.format_exception_only(devices.memory_failure(error))[0], 160)
    return f"rank {Ranks().rank} ran out of memory in {place}, in {work} ({summary})."


def _is_from_pass(error: BaseException) -> bool:
    return any(frame.f_code in _ENTRIES_OF_PASSES for frame, _ in traceback.walk_tb(error.__traceback__))


def _suspect(
    runner: StepRunner, loader: DataLoader, step: Step, failed: tuple[ExampleKey, ...]
) -> tuple[tuple[ExampleKey, ...], list[Instance]]:
    """Return the microbatch to blame: the one that failed, or if that is in doubt, this rank's largest."""
    instances = dict(step.examples or loader.examples_at(step.position))
    # A filler has no keys. In a pipeline, one row may have found the memory full of other microbatches.
    is_certain = len(failed) > 1 or (failed and not runner.overlaps_microbatches)
    candidates = [failed] if is_certain else [failed, *step.keys, step.spare_keys]
    microbatches = [(keys, [instances[key] for key in keys]) for keys in candidates if keys]
    return max(microbatches, key=lambda microbatch: loader.tokens_of(microbatch[1]))


def _lower_limit(loader: DataLoader, tokens: int) -> int:
    """Halve the pass that failed.

    The longest row has to fit in any case, so the limit first stops at its length. A small pass that fails by chance
    then doesn't slow the rest of the run.
    """
    longest = loader.longest_length()
    limit = loader.max_tokens or max(tokens, longest + 1)
    return max(min(tokens, limit) // 2, longest if limit > longest else 1)
