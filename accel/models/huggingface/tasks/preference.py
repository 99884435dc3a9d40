"""The tasks that learn from pairs of answers: reward models, and direct preference optimisation (DPO).

For DPO, see Rafailov et al., 2023, https://arxiv.org/abs/2305.18290.
"""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat

from accel.data.collation import IGNORED_LABEL
from accel.data.reader import DatasetReader
from accel.models.huggingface import configuration
from accel.models.huggingface.packing.interface import one_text_a_row
from accel.models.huggingface.packing.passes import PackedPass, Text
from accel.models.huggingface.tasks.classifiers import Regression
from accel.models.huggingface.tasks.language_models import TextScoring
from accel.models.huggingface.tasks.objective import StepModels
from accel.parallel.dropout.places import TokenPlaces, placed


class Preference(TextScoring):
    """Direct preference optimisation (DPO). `beta` scales the rewards, and so holds the model near its start.

    A row is a pair. Each side is a whole text, whose shifted labels mark the answer.
    """

    name = "preference"
    reader_names = ("preferences",)
    fields = ("chosen_tokens", "chosen_labels", "rejected_tokens", "rejected_labels")
    needs_reference = True
    has_texts_that_begin_alike = True

    def __init__(self, beta: PositiveFloat = 0.1) -> None:
        super().__init__()
        self.beta = beta

    def loss_weight(self, batch: dict[str, Any]) -> float:
        return len(batch["chosen_tokens"])

    def texts(self, batch: Mapping[str, Any]) -> dict[str, Text]:
        # Both sides go through a model at once, so that a sharded one gathers its weights once.
        tokens = _stacked(batch["chosen_tokens"], batch["rejected_tokens"], 0)  # (2 * pairs, length)
        labels = _stacked(batch["chosen_labels"], batch["rejected_labels"], IGNORED_LABEL)
        return {"tokens": Text(tokens, labels=labels, is_causal=True, examples=batch["chosen_tokens"].shape[0])}

    def step(self, models: StepModels, batch: dict[str, torch.Tensor], packed: PackedPass | None) -> dict[str, Any]:
        """Return the DPO `loss` and `counts` of pairs. Plain `tokens`, as in generating, go to the language model."""
        if "tokens" in batch:
            return super().step(models, batch, packed)
        text = self.texts(batch)["tokens"]
        pairs = batch["chosen_tokens"].shape[0]
        # The two sides are one example, so dropout treats their prompts alike.
        examples = torch.arange(pairs, device=text.tokens.device).repeat(2)

        # Nothing in the reference requires a gradient, so it keeps no activations. It goes first, so that its logits
        # are freed before the policy's are made.
        with one_text_a_row(text.tokens.device), placed(TokenPlaces(examples[:, None])):
            with models.reference() as model:
                reference_scores = self._log_probabilities(model, text, packed)
            policy_scores = self._log_probabilities(models.policy, text, packed)

        # Taking the difference token by token spares float32 the difference of two long sums.
        rewards = self.beta * (policy_scores - reference_scores).sum(-1)  # (2 * pairs,)
        return _pair_loss(rewards, _sides_differ(text, pairs))

    def summarize(self, counts: dict[str, Any]) -> dict[str, float]:
        return _pair_metrics(counts)


class Reward(Regression):
    """A reward model. A row is a pair of whole conversations, and the model's sequence classifier scores each."""

    name = "reward"
    reader_names = ("preferences",)
    fields = ("chosen_tokens", "chosen_mask", "rejected_tokens", "rejected_mask")
    has_texts_that_begin_alike = True
    keeps_own_dropout = False

    def prepare(self, model: Any, reader: DatasetReader | None) -> None:
        super().prepare(model, reader)
        # Only a decoder's sides can share their prompt. The check of packing confirms that it attends causally.
        text = configuration.text_part(model.config)
        is_bidirectional = getattr(text, "use_bidirectional_attention", None) in (True, "all")
        self.is_causal = hasattr(model, "score") and not is_bidirectional
        # The head skips only the config's padding, so the export's tokenizer must pad with that token.
        tokenizer = getattr(getattr(reader, "tokenizer", None), "inner", None)
        if tokenizer is not None and tokenizer.pad_token_id != self._pad_id and self._pad_id < len(tokenizer):
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(self._pad_id)

    def loss_weight(self, batch: dict[str, Any]) -> float:
        return len(batch["chosen_tokens"])

    def texts(self, batch: Mapping[str, Any]) -> dict[str, Text]:
        tokens, mask = (_stacked(batch[f"chosen_{key}"], batch[f"rejected_{key}"], 0) for key in ("tokens", "mask"))
        return {"tokens": Text(tokens, mask, is_causal=self.is_causal, examples=batch["chosen_tokens"].shape[0])}

    def step(self, models: StepModels, batch: dict[str, torch.Tensor], packed: PackedPass | None) -> dict[str, Any]:
        """Return the `loss` and `counts` of pairs; or for plain `tokens`, their scores as `logits` of (rows, 1)."""
        if "tokens" in batch:
            return super().step(models, batch, packed)
        text = self.texts(batch)["tokens"]
        inputs = self.inputs(text.tokens, text.mask, None)
        examples = torch.arange(batch["chosen_tokens"].shape[0], device=text.tokens.device).repeat(2)
        joining = packed.joining_in_body(models.policy, ["tokens"]) if packed else nullcontext()
        with placed(TokenPlaces(examples[:, None])), joining:
            scores = models.policy(**inputs).logits.float().squeeze(-1)  # (2 * pairs,)
        chosen, rejected = inputs["input_ids"].chunk(2)
        return _pair_loss(scores, (chosen != rejected).any(-1))

    def summarize(self, counts: dict[str, Any]) -> dict[str, float]:
        return _pair_metrics(counts)


def _pair_loss(rewards: torch.Tensor, sides_differ: torch.Tensor) -> dict[str, Any]:
    """Return the mean of -log sigmoid(chosen - rejected), and the counts. `rewards` has the chosen sides first."""
    chosen, rejected = rewards.chunk(2)
    margins = chosen - rejected  # (pairs,)
    # Between sides that are the same the margin is only rounding, whose sign depends on the layout.
    is_won = (margins > 0) & sides_differ
    counts = {"pairs": torch.ones_like(margins).sum(), "won_pairs": is_won.sum(), "margins": margins.detach().sum()}
    return {"loss": -F.logsigmoid(margins).mean(), "counts": counts}


def _pair_metrics(counts: dict[str, Any]) -> dict[str, float]:
    pairs = max(counts["pairs"], 1)
    return {"reward_accuracy": counts["won_pairs"] / pairs, "reward_margin": counts["margins"] / pairs}


def _sides_differ(text: Text, pairs: int) -> torch.Tensor:
    """Return whether each pair's sides differ in a label, or in a token up to the last target: (pairs,)."""
    assert text.labels is not None
    is_target = text.labels[:pairs] != IGNORED_LABEL
    is_read = is_target.flip(-1).cumsum(-1).flip(-1) > 0  # up to the last target
    other_labels = text.labels[:pairs] != text.labels[pairs:]
    other_tokens = text.tokens[:pairs] != text.tokens[pairs:]
    return (other_labels | (other_tokens & is_read)).any(-1)


def _stacked(chosen: torch.Tensor, rejected: torch.Tensor, padding: int) -> torch.Tensor:
    length = max(chosen.shape[1], rejected.shape[1])
    return torch.cat([F.pad(side, (0, length - side.shape[1]), value=padding) for side in (chosen, rejected)])
