"""Direct preference optimisation: Rafailov et al., 2023, https://arxiv.org/abs/2305.18290."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F

from accel.common.errors import ConfigurationError, DataError
from accel.data.collation import IGNORED_LABEL
from accel.data.reader import DatasetReader
from accel.models.huggingface.packing.passes import PackedPass
from accel.models.huggingface.packing.tables import Text
from accel.models.huggingface.tasks.language_models import CausalLm, check_shifted
from accel.models.huggingface.waits import one_text_a_row
from accel.parallel.dropout.places import TokenPlaces, placed

DEFAULT_BETA = 0.1


class Preference(CausalLm):
    """A row is a pair. Each side is a whole text, whose shifted labels mark the answer."""

    name = "preference"
    reader_names = ("preferences",)
    fields = ("chosen_tokens", "chosen_labels", "rejected_tokens", "rejected_labels")
    needs_reference = True
    has_texts_that_begin_alike = True

    def prepare(self, model: Any, reader: DatasetReader | None) -> None:
        super().prepare(model, reader)
        if self._has_auxiliary_loss:
            raise ConfigurationError(
                "the task 'preference' has no auxiliary loss. "
                "Turn it off in `config`, as with `output_router_logits: false`."
            )

    def check_batch(self, batch: dict[str, Any]) -> None:
        for side in ("chosen", "rejected"):
            tokens = batch[f"{side}_tokens"]
            labels = batch[f"{side}_labels"]
            if tokens.shape != labels.shape:
                raise DataError(f"For 'preference', `{side}_tokens` and `{side}_labels` must be equally long.")
            check_shifted(tokens, labels)

    def loss_weight(self, batch: dict[str, Any]) -> float:
        return len(batch["chosen_tokens"])

    def texts(self, batch: Mapping[str, Any]) -> dict[str, Text]:
        # Both sides go through a model at once, so that a sharded one gathers its weights once.
        tokens = _stacked(batch["chosen_tokens"], batch["rejected_tokens"], 0)  # (2 * pairs, length)
        labels = _stacked(batch["chosen_labels"], batch["rejected_labels"], IGNORED_LABEL)
        return {"tokens": Text(tokens, labels=labels, is_causal=True, examples=batch["chosen_tokens"].shape[0])}

    def compare(
        self,
        policy: Any,
        reference: AbstractContextManager[Any],
        batch: dict[str, torch.Tensor],
        beta: float,
        packed: PackedPass | None = None,
    ) -> dict[str, Any]:
        """The `loss` and the `counts`. `reference` gives that model for as long as it is entered."""
        text = self.texts(batch)["tokens"]
        pairs = batch["chosen_tokens"].shape[0]
        # The two sides are one example, so dropout treats their prompts alike.
        examples = torch.arange(pairs, device=text.tokens.device).repeat(2)

        # Nothing in the reference requires a gradient, so it keeps no activations. It goes first, so that its logits
        # are freed before the policy's are made.
        with one_text_a_row(text.tokens.device), placed(TokenPlaces(examples[:, None])):
            with reference as model:
                reference_scores = self._log_probabilities(model, text, packed)
            policy_scores = self._log_probabilities(policy, text, packed)

        # Taking the difference token by token spares float32 the difference of two long sums.
        rewards = beta * (policy_scores - reference_scores).sum(-1)  # (2 * pairs,)
        margins = rewards[:pairs] - rewards[pairs:]  # (pairs,)
        # Between sides that are the same the margin is only rounding, whose sign depends on the layout.
        is_won = (margins > 0) & _sides_differ(text, pairs)
        counts = {
            "pairs": torch.ones_like(margins).sum(),
            "won_pairs": is_won.sum(),
            "margins": margins.detach().sum(),
        }
        return {"loss": -F.logsigmoid(margins).mean(), "counts": counts}

    def summarize(self, counts: dict[str, Any]) -> dict[str, float]:
        pairs = max(counts["pairs"], 1)
        return {"reward_accuracy": counts["won_pairs"] / pairs, "reward_margin": counts["margins"] / pairs}

    def _log_probabilities(self, model: Any, text: Text, packed: PackedPass | None) -> torch.Tensor:
        """Of each target, and 0 elsewhere: (rows, length)."""
        assert text.labels is not None
        packed = packed or PackedPass()
        surprisal = packed.score(model, self.inputs(text.tokens, None, None), text.labels).surprisal
        if packed.targets is not None:
            surprisal = surprisal.new_zeros(text.labels.numel()).index_copy(0, packed.targets, surprisal)
        return -surprisal.view(text.labels.shape)


def _sides_differ(text: Text, pairs: int) -> torch.Tensor:
    """Whether in a label, or in a token that some target follows: (pairs,)."""
    assert text.labels is not None
    is_target = text.labels[:pairs] != IGNORED_LABEL
    is_read = is_target.flip(-1).cumsum(-1).flip(-1) > 0  # up to the last target
    other_labels = text.labels[:pairs] != text.labels[pairs:]
    other_tokens = text.tokens[:pairs] != text.tokens[pairs:]
    return (other_labels | (other_tokens & is_read)).any(-1)


def _stacked(chosen: torch.Tensor, rejected: torch.Tensor, padding: int) -> torch.Tensor:
    # With Python's `max`, a captured graph would hold only while the same side is the longer one.
    length = torch.sym_max(chosen.shape[1], rejected.shape[1])
    return torch.cat([F.pad(side, (0, length - side.shape[1]), value=padding) for side in (chosen, rejected)])
