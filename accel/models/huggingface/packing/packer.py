"""Deciding which parts of packing a model can use, and packing its batches accordingly."""

import copy
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch

from accel.common import devices
from accel.common.errors import ConfigurationError
from accel.common.randomness import preserved_randomness
from accel.data.batching.costs import Packing
from accel.models.huggingface import configuration
from accel.models.huggingface.head import Head, UnknownHead
from accel.models.huggingface.loading import quietly
from accel.models.huggingface.packing import interface, traits
from accel.models.huggingface.packing.check import check, reads_padding
from accel.models.huggingface.packing.passes import PackableTask, PackedPass, Rules, make_tables
from accel.parallel.spans.split import TokenSplit

logger = logging.getLogger(__name__)

_PART_LABELS = {"joins_rows": "join rows", "shares_prefixes": "share prefixes", "chunks_head": "run the head in chunks"}


class Packer:
    """Nothing is packed until `settle` has been called."""

    def __init__(self, requested: bool | Literal["auto"], model: Any, task: PackableTask) -> None:
        """Call this before the model has adapters."""
        if requested != "auto" and not isinstance(requested, bool):
            raise ConfigurationError(f"model.packing: must be 'auto', true or false, not {requested!r}.")
        self._requested = requested
        self._task = task
        self._models: list[Any] = []
        self._exact = Packing()
        self._unsupported_reasons: dict[str, str] = {}
        self._split: TokenSplit | None = None
        self._settle_again: Callable[[], None] | None = None
        self._dropout: traits.DropoutRates | None = None
        self._has_portable_dropout = False
        self._takes_types = False
        self._class = type(model)
        self._teacher: Packer | None = None
        self._name = type(model).__name__
        self._can_cache: bool | None = None
        self._position_padding = traits.position_padding(model)
        self._depends_on_width = traits.width_of_first_frequencies(model) is not None
        traits.forget_earlier_passes(model)

        self.head: Head | None = None
        self._head_unsupported_reason: str | None = None
        if task.predicts_tokens:
            try:
                self.head = Head.find(model)
            except UnknownHead as error:
                self._head_unsupported_reason = str(error)

    def add_teacher(self, model: Any, task: PackableTask) -> None:
        """Pack only as far as this model allows too, which runs on the same tables. It comes last in `settle`."""
        self._teacher = Packer(self._requested, model, task)
        self._depends_on_width |= self._teacher._depends_on_width

    def parts(self, is_training: bool) -> Packing:
        """Return the enabled parts. With dropout, different examples have different masks and can't share prefixes."""
        if not (is_training and self._exact.shares_prefixes and self._dropout and self._dropout.is_on):
            return self._exact
        if self._has_portable_dropout and self._task.has_texts_that_begin_alike:
            return replace(self._exact, shares_across_rows=False)
        return replace(self._exact, shares_prefixes=False)

    def settle(
        self,
        models: list[Any],
        example: Mapping[str, Any] | None,
        device: torch.device,
        by_default: bool,
        portable_dropout: bool,
        unsupported: str | None,
    ) -> None:
        """Choose the parts to enable: none, if `unsupported` gives a reason. The first of `models` trains."""
        self._models = models
        self._settle_again = partial(self.settle, models, example, device, by_default, portable_dropout, unsupported)
        self._has_portable_dropout = portable_dropout
        self._exact = Packing()
        self._unsupported_reasons = {}
        is_off = self._requested is False or (self._requested == "auto" and not by_default)
        if is_off and self._split is None:
            self._turn_off({})
            return

        # Context parallelism splits packed rows, so that part stays on.
        parts = ["joins_rows"] if is_off else self._task.packable_parts()
        reasons = self._find_unsupported(models[0], parts, example, unsupported)
        if self._teacher is not None:
            open_parts = [part for part in parts if part not in reasons]
            theirs = self._teacher._find_unsupported(models[-1], open_parts, example, None)
            reasons |= {part: f"its teacher can't: {reason}" for part, reason in theirs.items()}
        self._dropout = traits.DropoutRates(models[0]) if "shares_prefixes" in parts else None
        self._exact = Packing(**dict.fromkeys(parts, True), repeats_shapes=not devices.is_host(device))
        self._turn_off(reasons)
        if self._exact.joins_rows:
            for model in models:
                interface.install(model)
        self._report()

    def _report(self) -> None:
        """Log one line if `auto` has left any part off."""
        clauses = _clauses(self._unsupported_reasons)
        if self.parts(is_training=True) != self._exact:
            clauses.append("share prefixes between examples in training, since each has its own masks of dropout")
        if clauses and self._requested == "auto":
            logger.info("Packing: %s does not %s.", self._name, "; nor ".join(clauses))

    def find_batch_dependence(self, example: Mapping[str, Any]) -> tuple[int, str] | None:
        """After `settle`. Return the length above which a row's result depends on its batch, and why."""
        found = [self._batch_dependence(self._models[0], self._task, example)]
        if self._teacher and (theirs := self._batch_dependence(self._models[-1], self._teacher._task, example)):
            found.append((theirs[0], f"so it is with its teacher: {theirs[1]}"))
        return min(filter(None, found), default=None)

    def _batch_dependence(self, model: Any, task: PackableTask, example: Mapping[str, Any]) -> tuple[int, str] | None:
        if reason := traits.limited_experts(model):
            return 0, reason
        if not self._exact.joins_rows and (texts := task.texts_if_complete(example)):
            text = next(iter(texts.values()))
            if reads_padding(model, task, text.tokens, text.token_types is not None):
                return 0, "it reads the padding of a row"
        if (width := traits.width_of_first_frequencies(model)) is not None:
            return width, "its rotary frequencies follow the longest row of a batch"
        return None

    def can_cache(self, model: Any) -> bool:
        """Return whether tokens meet only in the attention interface, by the positions that the model is given.

        Generation can then keep the keys and values there. It is what sharing prefixes needs too.
        """
        if self._can_cache is None:
            # A wrapper that was put around it since, as for prompt tuning, may add tokens of its own.
            is_plain = isinstance(model, self._class) and self._position_padding is None
            is_plain = is_plain and not traits.why_not_joined(model)
            self._can_cache = is_plain and (self._exact.shares_prefixes or self._shares_prefixes_if_new(model.config))
        return self._can_cache

    def _shares_prefixes_if_new(self, config: Any) -> bool:
        """Check a new model without weights, since the real one may have been divided among ranks by now."""
        config = copy.deepcopy(config)
        for _, part in configuration.parts(config):
            if str(part._attn_implementation).startswith(interface.PREFIX):
                part._attn_implementation = {"": part._attn_implementation.removeprefix(interface.PREFIX)}
        try:
            with devices.META, preserved_randomness(devices.HOST), quietly():
                model = self._class(config)
        except Exception:  # a model's own code may need values
            logger.debug("The model can't be built without weights.", exc_info=True)
            return False
        with configuration.without_router_logits(config):
            reasons = check(model, self._task, self.head, ["joins_rows", "shares_prefixes"], None, False)
        for reason in dict.fromkeys(reasons.values()):
            logger.info("%s generates with transformers' own cache, which is slower, since %s.", self._name, reason)
        return not reasons

    def limit(self, part: str, reason: str) -> None:
        if getattr(self._exact, part):
            self._turn_off({part: reason})
            logger.info("Packing: %s does not %s, since %s.", self._name, _PART_LABELS[part], reason)

    def split_tokens(self, split: TokenSplit) -> None:
        """Split the packed tokens across context-parallel ranks. Call it after `settle`."""
        self._split = split
        if not self._exact.joins_rows and "joins_rows" not in self._unsupported_reasons and self._settle_again:
            self._settle_again()
        self._refuse_split(self._unsupported_reasons)
        for model in self._models if self._depends_on_width else ():
            traits.show_all_positions(model, split)

    @property
    def is_settled(self) -> bool:
        return self._settle_again is not None

    def pack(self, batch: dict[str, Any], is_training: bool, join: bool | None) -> dict[str, Any]:
        parts = self.parts(is_training)
        if not (parts.joins_rows or parts.chunks_head) or "packed" in batch:
            return batch
        texts = self._task.texts_if_complete(batch)
        if not texts or any(not devices.is_host(text.tokens.device) for text in texts.values()):
            return batch
        # The check may not have seen what the model does with token types.
        has_unchecked_types = not self._takes_types and any(text.token_types is not None for text in texts.values())
        if has_unchecked_types or join is False:
            parts = replace(parts, joins_rows=False)
        # On a device, the model's own attention may hold all scores, and would be one more graph to compile.
        always_joins = bool(join) or self._split is not None or parts.repeats_shapes
        tables = make_tables(texts, Rules(parts, always_joins, self._split, self._depends_on_width))
        return {**batch, "packed": tables} if tables else batch

    def read(self, tables: Mapping[str, Any] | None, model: Any, of_teacher: bool = False) -> PackedPass | None:
        """Build the pass for a batch's field `packed`. Return `None` if the model's own pass will do."""
        own = self._teacher if self._teacher and of_teacher else self
        # Where ranks split the vocabulary, none of them may make all logits, packed or not.
        is_head_split = own.head is not None and own.head.is_split(model)
        if not tables:
            return PackedPass(head=own.head) if is_head_split else None
        head = own.head if self._exact.chunks_head or is_head_split else None
        return PackedPass.of(tables, head, own._position_padding, self._split)

    def _find_unsupported(
        self, model: Any, parts: list[str], example: Mapping[str, Any] | None, unsupported: str | None
    ) -> dict[str, str]:
        joining = traits.why_not_joined(model)
        known = {"joins_rows": joining, "shares_prefixes": joining, "chunks_head": self._head_unsupported_reason}
        known = {part: unsupported or self._task.why_not_packed(part) or known[part] for part in parts}
        reasons = {part: reason for part, reason in known.items() if reason}

        texts = list(self._task.texts_if_complete(example or {}).values())
        self._takes_types = bool(getattr(model.config, "type_vocab_size", 0))
        self._takes_types |= any(text.token_types is not None for text in texts)
        if not (open_parts := [part for part in parts if part not in reasons]):
            return reasons
        tokens = texts[0].tokens if texts else None
        return reasons | check(model, self._task, self.head, open_parts, tokens, self._takes_types)

    def _refuse_split(self, reasons: Mapping[str, str]) -> None:
        if self._split is not None and "joins_rows" in reasons:
            raise ConfigurationError(
                f"model: ranks can't share a row of {self._name}, since {reasons['joins_rows']}. "
                "Set context_parallel to 1."
            )

    def _turn_off(self, reasons: dict[str, str]) -> None:
        self._refuse_split(reasons)
        if reasons and self._requested is True:
            raise ConfigurationError(
                f"model.packing: {self._name} can't {'; nor '.join(_clauses(reasons))}. "
                "Set it to 'auto', which keeps the parts that are exact, or to false."
            )
        self._unsupported_reasons |= reasons
        self._exact = replace(self._exact, **dict.fromkeys(reasons, False))
        if not self._exact.joins_rows:
            self._exact = replace(self._exact, shares_prefixes=False, repeats_shapes=False)
            for model in self._models:
                interface.uninstall(model)


def _clauses(reasons: Mapping[str, str]) -> list[str]:
    """Return a clause of a message for each distinct reason, with the parts that it rules out."""
    labels: dict[str, list[str]] = {}
    for part, label in _PART_LABELS.items():
        if part in reasons:
            labels.setdefault(reasons[part], []).append(label)
    return [f"{' or '.join(own)}, since {reason}" for reason, own in labels.items()]
