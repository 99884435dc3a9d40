"""Precision, recall and F1 over whole entities, for tags such as B-PER and I-PER."""

import re
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from accel.data.collation import IGNORED_LABEL


class EntityCounter(nn.Module):
    """Reads BIO, IOB1, BIOES and BILOU tags as CoNLL's scorer does: an inside tag with nothing to continue starts one.

    It uses tensor operations alone, so that a pipeline can capture it.
    """

    kinds: torch.Tensor
    opens: torch.Tensor
    closes: torch.Tensor

    def __init__(self, tags: Sequence[str]) -> None:
        super().__init__()
        tags = [*tags, "O"]  # the last stands for places that have no word
        kinds = ["", *sorted({tag[2:] for tag in tags} - {""})]
        self.register_buffer("kinds", torch.tensor([kinds.index(tag[2:]) for tag in tags]), persistent=False)
        self.register_buffer("opens", torch.tensor([tag[0] in "BSU" for tag in tags]), persistent=False)
        self.register_buffer("closes", torch.tensor([tag[0] in "ELSU" for tag in tags]), persistent=False)

    @staticmethod
    def understands(tags: Sequence[str]) -> bool:
        return all(re.fullmatch(r"O|[BIESLU][-_].+", tag) for tag in tags)

    def forward(self, predictions: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        has_word = labels != IGNORED_LABEL
        predicted = self._entities(predictions, has_word)  # (rows, length + 1)
        actual = self._entities(labels, has_word)
        return {
            "predicted_entities": (predicted > 0).sum(),
            "actual_entities": (actual > 0).sum(),
            "correct_entities": ((actual > 0) & (predicted == actual)).sum(),
        }

    def _entities(self, tags: torch.Tensor, has_word: torch.Tensor) -> torch.Tensor:
        """At each entity's last word, a number that tells its first word and its kind; 0 elsewhere."""
        outside = self.kinds.shape[0] - 1
        # Words move together, from place 1. Place 0 stays outside, so rolling a row joins no entities.
        places = has_word.cumsum(1) * has_word
        tags = tags.masked_fill(~has_word, outside)
        blank = F.pad(torch.full_like(tags, outside), (1, 0), value=outside)  # (rows, length + 1)
        tags = blank.scatter(1, places, tags)

        kinds = self.kinds[tags]
        follows_an_end = self.closes[tags].roll(1, 1)
        changes_kind = kinds != kinds.roll(1, 1)
        is_first = self.opens[tags] | follows_an_end | changes_kind
        is_last = is_first.roll(-1, 1) & (kinds > 0)

        # At each word, the place where its entity began.
        positions = torch.arange(tags.shape[1], device=tags.device)
        first = (positions * is_first).cummax(1).values
        return (first * self.kinds.shape[0] + kinds) * is_last


def entity_metrics(counts: dict[str, Any]) -> dict[str, float]:
    """An entity is correct if its first word, its last word and its kind are."""
    correct = counts["correct_entities"]
    predicted = counts["predicted_entities"]
    actual = counts["actual_entities"]
    return {
        "entity_precision": correct / max(predicted, 1),
        "entity_recall": correct / max(actual, 1),
        "entity_f1": 2 * correct / max(predicted + actual, 1),
    }
