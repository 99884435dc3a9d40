"""Step losses and batch statistics: `StepPlan` sets them up before wrapping, and `WholeSteps` runs each step."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from accel.backends.accelerator import DdpAccelerator
from accel.checkpoint.tensors import plain_name
from accel.common.arithmetic import ceil_div
from accel.common.errors import ConfigurationError, some_of
from accel.common.ranks import Ranks
from accel.data.loader import DataLoader
from accel.data.microbatches import Microbatch, StepResult, loss_of
from accel.model import Model
from accel.parallel.dropout.portable import is_portable, seed_each_row, untied_modules
from accel.parallel.wrapped_model import DdpWrappedModel
from accel.training.step_loss.hook import OWN_DRAWS, PER_MICROBATCH, Listener, StartUp, StepHook, refuse
from accel.training.step_loss.passes import StepPasses, find_peers, zero_loss
from accel.training.step_loss.probe import Findings, OnceAStep, probe_rows
from accel.training.step_loss.statistics import BatchStatistics, Synchronizer

logger = logging.getLogger(__name__)


class StepPlan:
    """Construction registers hooks on the model. Until training starts, a model with a step loss returns a `loss`."""

    def __init__(self, model: Model, accelerator: DdpAccelerator, step_rows: int, takes_statistics: bool) -> None:
        """Without `takes_statistics`, only a step loss that the model requires is computed over the whole step."""
        model.offer_step_loss(False)
        can_do_without = not model.has_step_loss
        model.offer_step_loss(takes_statistics)
        if model.has_step_loss and not accelerator.runs_step_losses:
            purpose, way_out = (
                (", for the balance of its experts", f" {PER_MICROBATCH}") if can_do_without else ("", "")
            )
            raise ConfigurationError(
                f"model: has a step_loss{purpose}, which needs the features of all microbatches before any backward "
                f"pass. The backend '{accelerator.registered_name()}' runs the model in parts, and can't gather them. "
                f"Use another, such as 'torch' or 'torch_fsdp'.{way_out}"
            )
        self.model = model
        self.accelerator = accelerator
        self.takes_statistics = takes_statistics
        self.statistics = BatchStatistics(model)
        is_offered = takes_statistics and accelerator.runs_whole_microbatches
        self.can_synchronize = bool(self.statistics) and is_offered and accelerator.world_size > 1
        if self.can_synchronize:
            self.statistics.take_over(model, accelerator.device)

        self.hook: StepHook | None = None
        if model.has_step_loss or self.can_synchronize:
            self.hook = StepHook(model, StartUp(step_rows) if model.has_step_loss else Listener())

        self.mixing: tuple[str, str] | None = None
        """If a step must be a single microbatch on a single rank: the reason, and how to lift that restriction."""
        self.once_a_step: OnceAStep | None = None
        self.refuses_new_randomness = False
        """Whether randomness that the first batch did not show would make the training depend on the layout."""

    def keep_rows_independent(self, loader: DataLoader, example: dict[str, Any]) -> None:
        """Collective, after packing and dropout are set up. Make rows independent of batching, or refuse the layout."""
        model = self.model
        untied = untied_modules(model)
        is_one_by_one = loader.settings.batch_size == 1
        findings = Findings()
        if self.takes_statistics and not self.statistics.in_use():
            findings = self._probe(loader, example, bool(untied))
        if findings.step_state:
            self._needs_whole_passes(f"each pass advances {self._named(findings.step_state)}", PER_MICROBATCH)
            self.once_a_step = OnceAStep(model, findings.step_state)

        if findings.row_state:
            cause = f"each pass sets {self._named(findings.row_state)} from its rows, and the next one reads that"
            self.mixing = cause, "Set it once a step, in a callback."
        elif findings.mixes_rows and not is_one_by_one:
            cause = "its loss mixes the rows of a batch, or is no mean by its `loss_weight`"
            self.mixing = cause, "Mix rows in a `step_loss`; `accel verify` says more."
        elif untied and self.takes_statistics and self.statistics.in_use():
            self.mixing = f"it has batch norm, and the randomness in {some_of(untied)} goes by the batch", OWN_DRAWS
        elif untied:
            cause = f"the randomness in {some_of(untied)} can't be tied to an example within a batch"
            self._needs_whole_passes(cause, OWN_DRAWS, is_met=not self.accelerator.splits_activations)
            loader.alone_above = 0
            # A pair's two sequences would draw other numbers packed than padded.
            model.limit_packing("joins_rows", "it draws random numbers by a tensor's shape")
            if not is_one_by_one:
                logger.warning("Each row is run alone, which is slow, since %s. %s", cause, OWN_DRAWS)
        if is_one_by_one or loader.alone_above == 0 or model.alone_above == 0:
            seed_each_row(model)
        else:
            self.refuses_new_randomness = is_portable(model) and not untied

    def _probe(self, loader: DataLoader, example: dict[str, Any], has_untied_draws: bool) -> Findings:
        """Probe whether rows depend on their batch, and set the model's `alone_above`."""
        model = self.model
        known = model.find_batch_dependence(example)
        findings = Findings()
        # Packed rows have already been compared with padded ones, value by value.
        if not model.packed_parts.joins_rows and (known is None or known[0]):
            with self.hook.telling(Listener()) if self.hook else nullcontext():
                findings = probe_rows(model, loader, self.accelerator.device, has_untied_draws)
        # A difference near the threshold may show on one kind of processor alone.
        known, reads_padding, mixes_rows = Ranks().broadcast([known, findings.reads_padding, findings.mixes_rows])
        if reads_padding:
            known = 0, "a row's result depends on its padding"
        model.alone_above = known[0] if known else None
        if known and loader.settings.batch_size != 1 and loader.longest_length() > known[0]:
            rows = f"row of more than {known[0]:,} tokens" if known[0] else "row"
            logger.warning("Each %s is run alone, which is slower, since %s. %s", rows, known[1], PER_MICROBATCH)
        return Findings(reads_padding, mixes_rows, findings.step_state, findings.row_state)

    def _needs_whole_passes(self, cause: str, way_out: str, is_met: bool = True) -> None:
        if not (is_met and self.accelerator.runs_whole_microbatches):
            name = self.accelerator.registered_name()
            refuse(cause, f"the backend '{name}' runs the model in parts", f"Use 'torch' or 'torch_fsdp'. {way_out}")

    def _named(self, places: set[Any]) -> str:
        paths = {module: plain_name(name) for name, module in self.model.named_modules()}
        return some_of(sorted(f"'{paths[module]}.{name}'".replace("'.", "'") for module, name in places), 3)


class WholeSteps:
    """Runs a step's microbatches through the backend, adding step losses and batch statistics. All is collective."""

    def __init__(self, plan: StepPlan, wrapped: DdpWrappedModel, seed: int) -> None:
        self._plan = plan
        self._wrapped = wrapped
        self._seed = seed
        self._statistics = plan.statistics
        self._peers = None
        if plan.hook:
            plan.hook.listener = Listener()  # between steps the model is as its author wrote it
            self._peers = find_peers(wrapped.data_parallel_rank)

        self._synchronizer: Synchronizer | None = None
        self.wants_one_microbatch = self.reason_for_one_microbatch() is not None
        """Whether a rank's rows should form one microbatch, whatever the padding costs."""
        self._check_layout()
        if plan.can_synchronize and self._peers:
            self._synchronizer = Synchronizer(self._peers)

    @property
    def needs_all_rows(self) -> bool:
        """Whether rows without targets have a gradient too, through what they share with the others."""
        return self._plan.model.has_step_loss or (self._synchronizer is not None and bool(self._statistics.in_use()))

    def forward_backward(
        self, microbatches: Sequence[Microbatch], most: int, scaler: torch.amp.GradScaler | None
    ) -> StepResult:
        """`most` is the largest number of microbatches that any rank has."""
        plan = self._plan
        with self._synchronizing(microbatches, most), plan.once_a_step.step() if plan.once_a_step else nullcontext():
            if plan.model.has_step_loss:
                has_early = most > 1 or not plan.accelerator.runs_whole_microbatches
                result = self._passes(microbatches).forward_backward(scaler, has_early)
            elif plan.hook and self.needs_all_rows:
                with plan.hook.telling(_Targetless(microbatches)):
                    result = self._wrapped.forward_backward(microbatches, scaler)
            else:
                result = self._wrapped.forward_backward(microbatches, scaler)
        if plan.refuses_new_randomness and (untied := untied_modules(plan.model)):
            cause = f"{some_of(untied)} has begun to draw random numbers that can't be tied to an example"
            advice = f"Set data_loader.batch_size to 1, and pass --recover. {OWN_DRAWS}"
            refuse(cause, "rows share a microbatch", advice)
        return result

    def evaluate(self, microbatches: Sequence[Microbatch], most: int) -> StepResult:
        with self._synchronizing(microbatches, most):
            if self._plan.model.has_step_loss:
                return self._passes(microbatches).evaluate()
            return self._wrapped.evaluate(microbatches)

    def _passes(self, microbatches: Sequence[Microbatch]) -> StepPasses:
        plan = self._plan
        assert plan.hook is not None
        return StepPasses(plan.model, self._wrapped, plan.hook, self._peers, microbatches, self._seed)

    def reason_for_one_microbatch(self) -> tuple[str, str] | None:
        """Return the cause and its remedy, for the model's current training or evaluation mode."""
        if self._plan.mixing and self._plan.model.training:
            return self._plan.mixing
        if self._plan.takes_statistics and (names := self._statistics.in_use()):
            cause = f"{some_of(map(repr, names), 3)} takes batch statistics"
            return cause, "LayerNorm and GroupNorm keep to one row."
        return None

    def _check_layout(self) -> None:
        """Refuse an unsuitable layout from the config alone, before any training."""
        if (reason := self.reason_for_one_microbatch()) is None:
            return
        cause, way_out = reason
        options = self._wrapped.options
        ranks = self._wrapped.data_parallel_size
        share = ceil_div(options.global_batch_size or 1, ranks)
        if not self._plan.accelerator.runs_whole_microbatches:
            refuse(cause, "the backend cuts a step into microbatches", f"Use another. {way_out} {PER_MICROBATCH}")
        elif self._plan.mixing and ranks > 1:
            refuse(cause, f"{ranks} ranks share a step", f"Train on one process. {way_out} {PER_MICROBATCH}")
        elif options.batch_size and options.batch_size < share:
            advice = f"Set data_loader.batch_size to {share}, or leave it unset. {way_out} {PER_MICROBATCH}"
            refuse(cause, "a rank would run several microbatches in a step", advice)

    def _synchronizing(self, microbatches: Sequence[Microbatch], most: int) -> AbstractContextManager[Any]:
        if most > 1 and (reason := self.reason_for_one_microbatch()):
            advice = f"Raise data_loader.max_tokens, or lower global_batch_size. {reason[1]} {PER_MICROBATCH}"
            refuse(reason[0], f"a rank needs {most} microbatches for this step", advice)
        if most == 1 and self._synchronizer and self._statistics.in_use():
            return self._synchronizer.synchronizing(microbatches[0])
        return nullcontext()


class _Targetless(Listener):
    """Zeroes the loss of a microbatch without targets: its share is 0, but 0 times its NaN loss is still NaN."""

    def __init__(self, microbatches: Sequence[Microbatch]) -> None:
        self._waiting = iter(microbatches)

    def after(self, model: Model, output: Any) -> Any:
        microbatch = next(self._waiting)
        if microbatch.share or microbatch.is_filler:
            return output
        return {**output, "loss": zero_loss(loss_of(output), ())}
