"""Which parts of packing a model has in force, and packing its batches by them."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch

from accel.common import devices
from accel.common.errors import ConfigurationError
from accel.costs.packing import Packing
from accel.models.huggingface.head import Head, UnknownHead
from accel.models.huggingface.packing import interface, rotary, traits
from accel.models.huggingface.packing.check import check
from accel.models.huggingface.packing.passes import PackedPass
from accel.models.huggingface.packing.tables import Rules, make_tables
from accel.models.huggingface.packing.task import PackableTask
from accel.parallel.spans.on_device import try_kernel
from accel.parallel.spans.split import TokenSplit
from accel.parallel.spans.tree import Spans

logger = logging.getLogger(__name__)

_DEEDS = {"joins_rows": "join rows", "shares_prefixes": "share prefixes", "chunks_head": "run the head in chunks"}


class Packer:
    """Nothing is packed until `settle` has been called."""

    def __init__(self, wish: bool | Literal["auto"], model: Any, task: PackableTask) -> None:
        """Before the model has adapters."""
        if wish != "auto" and not isinstance(wish, bool):
            raise ConfigurationError(f"model.packing: must be 'auto', true or false, not {wish!r}.")
        self._wish = wish
        self._task = task
        self._models: list[Any] = []
        self._exact = Packing()
        self._obstacles: dict[str, str] = {}
        self._split: TokenSplit | None = None
        self._settle_again: Callable[[], None] | None = None
        self._noise: traits.Noise | None = None
        self._has_portable_dropout = False
        self._takes_types = False
        self._name = type(model).__name__
        self._position_padding = traits.position_padding(model)
        self._depends_on_width = traits.depends_on_width(model)

        self.head: Head | None = None
        self._head_obstacle: str | None = None
        if task.predicts_tokens:
            try:
                self.head = Head.find(model)
            except UnknownHead as error:
                self._head_obstacle = str(error)

    def parts(self, is_training: bool) -> Packing:
        """Rows of different examples have different masks of dropout, and so nothing in common."""
        if not (is_training and self._exact.shares_prefixes and self._noise and self._noise.is_on):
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
        obstacle: str | None,
    ) -> None:
        """`models` are the one that trains, and then its copies. An `obstacle` is one to all parts."""
        self._models = models
        self._settle_again = partial(self.settle, models, example, device, by_default, portable_dropout, obstacle)
        self._has_portable_dropout = portable_dropout
        self._exact = Packing()
        self._obstacles = {}
        is_off = self._wish is False or (self._wish == "auto" and not by_default)
        if is_off and self._split is None:
            self._turn_off({})
            return

        # Ranks share the tokens of joined rows, so that much stays.
        parts = ["joins_rows"] if is_off else self._task.packable_parts()
        obstacles, head_sizes = self._find_obstacles(models[0], parts, example, obstacle)
        self._noise = traits.Noise(models[0]) if "shares_prefixes" in parts else None
        self._exact = Packing(**dict.fromkeys(parts, True), repeats_shapes=not devices.is_host(device))
        self._turn_off(obstacles)
        if self._exact.joins_rows:
            for model in models:
                interface.install(model)
            for size in head_sizes if not devices.is_host(device) else ():
                try_kernel(device, size)
        self._report()

    def _report(self) -> None:
        """One line, if anything that `auto` stands for is off."""
        clauses = _clauses(self._obstacles)
        if self.parts(is_training=True) != self._exact:
            clauses.append("share prefixes between examples in training, since each has its own masks of dropout")
        if clauses and self._wish == "auto":
            logger.info("Packing: %s does not %s.", self._name, "; nor ".join(clauses))

    def limit(self, part: str, reason: str) -> None:
        if getattr(self._exact, part):
            self._turn_off({part: reason})
            logger.info("Packing: %s does not %s, since %s.", self._name, _DEEDS[part], reason)

    def split_tokens(self, split: TokenSplit) -> None:
        """After `settle`."""
        self._split = split
        if not self._exact.joins_rows and "joins_rows" not in self._obstacles and self._settle_again:
            self._settle_again()
        self._refuse_split(self._obstacles)
        for model in self._models if self._depends_on_width else ():
            rotary.show_all_positions(model, split)

    @property
    def is_settled(self) -> bool:
        return self._settle_again is not None

    def pack(self, batch: dict[str, Any], is_training: bool, join: bool | None) -> dict[str, Any]:
        parts = self.parts(is_training)
        is_complete = all(field in batch for field in self._task.fields)
        if not (parts.joins_rows or parts.chunks_head) or not is_complete or "packed" in batch:
            return batch
        texts = self._task.texts(batch)
        if any(not devices.is_host(text.tokens.device) for text in texts.values()):
            return batch
        if not self._takes_types and any(text.token_types is not None for text in texts.values()):
            parts = replace(parts, joins_rows=False)  # the check has not seen what the model does with them
        if join is False:
            parts = replace(parts, joins_rows=False)
        always_joins = bool(join) or self._split is not None
        tables = make_tables(texts, Rules(parts, always_joins, self._split, self._depends_on_width))
        return {**batch, "packed": tables} if tables else batch

    def read(self, tables: Mapping[str, Any] | None, model: Any) -> PackedPass | None:
        """For the batch's field `packed`. `None` if the model's own pass will do."""
        # Where ranks split the vocabulary, none of them may make all logits, packed or not.
        is_head_split = self.head is not None and self.head.is_split(model)
        if not tables:
            return PackedPass(head=self.head) if is_head_split else None
        texts = {name: Spans(**spans) for name, spans in tables.get("joined", {}).items()}
        head = self.head if self._exact.chunks_head or is_head_split else None
        return PackedPass(
            texts, tables.get("targets"), head, self._position_padding, self._split, tables.get("own_targets")
        )

    def _find_obstacles(
        self, model: Any, parts: list[str], example: Mapping[str, Any] | None, obstacle: str | None
    ) -> tuple[dict[str, str], set[int]]:
        """Also the sizes of the model's attention heads."""
        joining = traits.obstacle_to_joining(model)
        known = {"joins_rows": joining, "shares_prefixes": joining, "chunks_head": self._head_obstacle}
        known = {part: obstacle or self._task.obstacle_to_packing(part) or known[part] for part in parts}
        obstacles = {part: reason for part, reason in known.items() if reason}

        is_complete = example is not None and all(field in example for field in self._task.fields)
        texts = list(self._task.texts(example).values()) if example is not None and is_complete else []
        self._takes_types = bool(getattr(model.config, "type_vocab_size", 0))
        self._takes_types |= any(text.token_types is not None for text in texts)
        if not (open_parts := [part for part in parts if part not in obstacles]):
            return obstacles, set()
        tokens = texts[0].tokens if texts else None
        findings = check(model, self._task, self.head, open_parts, tokens, self._takes_types)
        return obstacles | findings.obstacles, findings.head_sizes

    def _refuse_split(self, obstacles: Mapping[str, str]) -> None:
        if self._split is not None and "joins_rows" in obstacles:
            raise ConfigurationError(
                f"model: ranks can't share a row of {self._name}, since {obstacles['joins_rows']}. "
                "Set context_parallel to 1."
            )

    def _turn_off(self, obstacles: dict[str, str]) -> None:
        self._refuse_split(obstacles)
        if obstacles and self._wish is True:
            raise ConfigurationError(
                f"model.packing: {self._name} can't {'; nor '.join(_clauses(obstacles))}. "
                "Set it to 'auto', which keeps the parts that are exact, or to false."
            )
        self._obstacles |= obstacles
        self._exact = replace(self._exact, **dict.fromkeys(obstacles, False))
        if not self._exact.joins_rows:
            self._exact = replace(self._exact, shares_prefixes=False, repeats_shapes=False)
            for model in self._models:
                interface.uninstall(model)


def _clauses(obstacles: Mapping[str, str]) -> list[str]:
    """One for each reason."""
    deeds: dict[str, list[str]] = {}
    for part, deed in _DEEDS.items():
        if part in obstacles:
            deeds.setdefault(obstacles[part], []).append(deed)
    return [f"{' or '.join(own)}, since {reason}" for reason, own in deeds.items()]
