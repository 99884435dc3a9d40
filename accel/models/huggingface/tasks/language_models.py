"""The tasks that predict tokens."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F

from accel.common.devices import HOST
from accel.common.errors import ConfigurationError, DataError
from accel.data.collation import IGNORED_LABEL
from accel.data.reader import DatasetReader
from accel.models.huggingface import configuration
from accel.models.huggingface.generation import decoder_start
from accel.models.huggingface.packing.interface import one_text_a_row
from accel.models.huggingface.packing.passes import PackedPass, Text
from accel.models.huggingface.tasks.objective import Objective
from accel.models.metrics import perplexity

# The load-balancing loss of a mixture of experts, as a loss over the whole step.
#
# It is the product, summed over the experts, of two means over all tokens and layers: how often an expert is chosen,
# and its probability. A product of means can't be averaged over microbatches. But both are sums over rows, so each
# row's sums are its features, and the step's loss is computed from those.


_FUNCTION = "load_balancing_loss_func"


@dataclass(frozen=True)
class BalancingLoss:
    factor: float
    top_k: int
    """How many experts a token chooses."""

    @staticmethod
    def of(model: Any) -> "BalancingLoss | None":
        """Return `None` unless the model's auxiliary loss is exactly this one, as tested by calling its function."""
        forward = inspect.unwrap(type(model).forward)
        is_known_code = forward.__module__.startswith("transformers.") and _FUNCTION in forward.__code__.co_names
        config = configuration.text_part(model.config)
        factor = _setting([model, config], "router_aux_loss_coef", "aux_loss_coef")
        top_k = _setting([model, config], "num_experts_per_tok") or 2  # NLLB's is fixed
        if not is_known_code or factor is None or not isinstance(top_k, int):
            return None
        balance = BalancingLoss(factor, top_k)
        return balance if balance._agrees_with(getattr(sys.modules[forward.__module__], _FUNCTION)) else None

    def loss(self, features: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """An encoder and a decoder are each balanced on their own."""
        return self.factor * torch.stack([self._imbalance(sums) for sums in features.values()]).sum()

    def sums(
        self,
        layers: Sequence[torch.Tensor] | None,
        mask: torch.Tensor,
        padded: Callable[[torch.Tensor], torch.Tensor] = lambda values: values,
    ) -> torch.Tensor:
        """Return a feature of (rows, 2, experts): how often each expert was chosen, and its summed probabilities.

        Each layer's router logits are (tokens, experts), which `padded` makes (rows * length, ...). The `mask` says
        which of (rows, length) are tokens.
        """
        if not layers:  # a stack may have no layer of experts
            return torch.zeros(mask.shape[0], 2, 1, device=mask.device)
        of_tokens = torch.zeros((), device=mask.device)
        for logits in layers:
            probabilities = logits.softmax(-1).flatten(0, -2).float()  # (tokens, experts)
            chosen = torch.zeros_like(probabilities).scatter_(-1, probabilities.topk(self.top_k).indices, 1.0)
            of_tokens = of_tokens + torch.stack([chosen, probabilities], dim=1)
        return (padded(of_tokens).unflatten(0, mask.shape) * mask[..., None, None]).sum(1)

    def _imbalance(self, sums: torch.Tensor) -> torch.Tensor:
        choices, probabilities = sums.sum(0)  # each (experts,)
        choices = choices.detach()
        tokens = (choices.sum() / self.top_k).clamp(min=1)
        return len(choices) * (choices / tokens * probabilities / tokens).sum()

    def _agrees_with(self, function: Any) -> bool:
        experts = self.top_k + 3
        generator = torch.Generator().manual_seed(0)
        with HOST:  # a dry run builds the model on a device without values
            layers = tuple(torch.randn(2, 6, experts, generator=generator))
            mask = torch.tensor([[1, 1, 1], [1, 0, 0]])
            try:
                theirs = function(layers, experts, top_k=self.top_k, attention_mask=mask)
            except (TypeError, ValueError, RuntimeError, IndexError):  # it takes other arguments
                return False
            return torch.allclose(self._imbalance(self.sums(layers, mask)), theirs, rtol=1e-5)


def _setting(holders: Sequence[Any], *names: str) -> Any:
    """Return the first of these attributes that a holder has. Most models copy it from somewhere in their config."""
    return next((getattr(holder, name) for holder in holders for name in names if hasattr(holder, name)), None)


# transformers has a "causal" class for these, in which a token sees the later ones all the same.
_NEVER_CAUSAL = {"cpmant", "prophetnet", "xlnet"}


class _TokenPrediction(Objective):
    predicts_tokens = True

    def prepare(self, model: Any, reader: DatasetReader | None) -> None:
        super().prepare(model, reader)
        parts = [part for _, part in configuration.parts(model.config)]
        balances_experts = any(getattr(part, "output_router_logits", False) for part in parts)
        has_z_loss = any(getattr(part, "z_loss_coefficient", 0) for part in parts)
        self._has_auxiliary_loss = balances_experts or has_z_loss
        self._balance = BalancingLoss.of(model) if balances_experts and not has_z_loss else None
        self.has_step_loss = self._balance is not None
        self._gives_features = False  # a hand-written loop offers no step loss, and balances each batch alone
        self.own_auxiliary_loss = self._has_auxiliary_loss and self._balance is None

    def offer_step_loss(self, is_offered: bool) -> None:
        self.has_step_loss = is_offered and self._balance is not None
        self._gives_features = self.has_step_loss

    def step_loss(self, features: dict[str, torch.Tensor]) -> dict[str, Any]:
        assert self._balance is not None
        return {"loss": self._balance.loss(features)}

    def run(self, model: Any, inputs: dict[str, Any], labels: torch.Tensor) -> dict[str, Any]:
        output = self._own_pass(model, inputs, labels)
        nll = _cross_entropy(output.logits, labels) if self._has_auxiliary_loss else output.loss
        correct = (output.logits.argmax(-1) == labels).sum()
        counts = _counts(nll, labels) | {"correct": correct}
        if self._balance is None:
            return {"loss": output.loss, "counts": counts}
        source_mask = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"]))
        features = {
            "encoder": self._balance.sums(output.encoder_router_logits, source_mask),
            "decoder": self._balance.sums(output.decoder_router_logits, labels != IGNORED_LABEL),
        }
        return self._balanced(nll, counts, features)

    def run_packed(
        self, model: Any, inputs: dict[str, Any], labels: torch.Tensor, packed: PackedPass
    ) -> dict[str, Any]:
        scores = packed.score(model, self._without_labels(model, inputs, labels), labels, True, with_correct=True)
        nll = scores.nll / (labels != IGNORED_LABEL).sum()
        return {"loss": nll, "counts": _counts(nll, labels) | {"correct": scores.correct}}

    def why_not_packed(self, part: str) -> str | None:
        return "it has an auxiliary loss" if self._has_auxiliary_loss else None

    def trial_values(self, model: Any, text: Text, packed: PackedPass | None) -> torch.Tensor:
        """Return each target's NLL, followed by their mean, which the model's own loss must equal."""
        assert text.labels is not None
        inputs = self.inputs(text.tokens, text.mask, text.token_types)
        if packed is not None:
            each = packed.score(model, self._without_labels(model, inputs, text.labels), text.labels).nll
            return torch.cat([each, each.mean()[None]])
        output = self._own_pass(model, inputs, text.labels)
        is_target = text.labels != IGNORED_LABEL
        each = F.cross_entropy(output.logits[is_target].float(), text.labels[is_target], reduction="none")
        return torch.cat([each, (each.mean() if self.is_causal else output.loss)[None]])

    def summarize(self, counts: dict[str, Any]) -> dict[str, float]:
        return {"perplexity": perplexity(counts), "accuracy": counts["correct"] / max(counts["targets"], 1)}

    def _balanced(self, nll: torch.Tensor, counts: Any, features: dict[str, torch.Tensor]) -> dict[str, Any]:
        if self._gives_features:
            return {"loss": nll, "counts": counts, "features": features}
        return {"loss": nll + self.step_loss(features)["loss"], "counts": counts}

    def _own_pass(self, model: Any, inputs: dict[str, Any], labels: torch.Tensor) -> Any:
        return model(**inputs, labels=labels)

    def _without_labels(self, model: Any, inputs: dict[str, Any], labels: torch.Tensor) -> dict[str, Any]:
        """The inputs of a pass in which the model takes no loss of its own."""
        return inputs


class MaskedLm(_TokenPrediction):
    name = "masked_lm"
    auto_class = "AutoModelForMaskedLM"
    reader_names = ("masked_text",)

    @classmethod
    def suits(cls, config: Any) -> bool:
        # BART is listed for it, but its decoder would be fed the labels, which are nearly all padding.
        return super().suits(config) and not getattr(config, "is_encoder_decoder", False)

    def configure(self, config: Any, reader: DatasetReader | None, pretrained: bool) -> None:
        if getattr(config, "is_decoder", False):
            raise ConfigurationError(
                "its config says `is_decoder`, so a hidden token would not see the words after it. "
                "Set `config: {is_decoder: false}`."
            )
        if config.model_type == "perceiver":
            raise ConfigurationError("it predicts all its positions, whatever a row's length. Choose another model.")


class Seq2Seq(_TokenPrediction):
    name = "seq2seq"
    auto_class = "AutoModelForSeq2SeqLM"
    peft_task = "SEQ_2_SEQ_LM"
    reader_names = ("text_pairs",)
    optional_fields = (*Objective.optional_fields, "decoder_tokens")
    generates = True

    @classmethod
    def suits(cls, config: Any) -> bool:
        # Some decoders that listen to audio are listed for it too.
        return super().suits(config) and getattr(config, "is_encoder_decoder", False)

    def prepare(self, model: Any, reader: DatasetReader | None) -> None:
        super().prepare(model, reader)
        self._longest_target = configuration.longest_target(model.config)

    def check_batch(self, batch: dict[str, Any]) -> None:
        longest = int((batch["labels"] != IGNORED_LABEL).sum(-1).max())
        if self._longest_target and longest > self._longest_target:
            raise DataError(
                f"A target has {longest} tokens, and the model has positions for {self._longest_target}. "
                f"Set the reader's target_length to {self._longest_target}."
            )

    def logits(self, model: Any, inputs: dict[str, Any], batch: dict[str, torch.Tensor]) -> Any:
        """Return the logits of the answer's first token, and of the token after each of `decoder_tokens`."""
        sources = inputs["input_ids"]
        start = sources.new_full((sources.shape[0], 1), decoder_start(model))
        answers = torch.cat([start, batch["decoder_tokens"]], dim=1) if "decoder_tokens" in batch else start
        return model(**inputs, decoder_input_ids=answers).logits

    def _own_pass(self, model: Any, inputs: dict[str, Any], labels: torch.Tensor) -> Any:
        # As transformers' collator does. Left to itself, FSMT would feed its decoder the source.
        if hasattr(model, "prepare_decoder_input_ids_from_labels"):
            inputs = self._without_labels(model, inputs, labels)
        return model(**inputs, labels=labels)

    def _without_labels(self, model: Any, inputs: dict[str, Any], labels: torch.Tensor) -> dict[str, Any]:
        if hasattr(model, "prepare_decoder_input_ids_from_labels"):
            return inputs | {"decoder_input_ids": model.prepare_decoder_input_ids_from_labels(labels=labels.clone())}
        answers = F.pad(labels[:, :-1], (1, 0), value=model.config.decoder_start_token_id)
        return inputs | {"decoder_input_ids": answers.masked_fill(answers == IGNORED_LABEL, self._pad_id)}


class CausalLm(_TokenPrediction):
    """Its labels come shifted, so that every position of a row has one. The cross-entropy is therefore taken here."""

    name = "causal_lm"
    auto_class = "AutoModelForCausalLM"
    peft_task = "CAUSAL_LM"
    reader_names: ClassVar[tuple[str, ...]] = ("text", "chat")
    generates = True
    is_causal = True

    @classmethod
    def suits(cls, config: Any) -> bool:
        return super().suits(config) and config.model_type not in _NEVER_CAUSAL

    def configure(self, config: Any, reader: DatasetReader | None, pretrained: bool) -> None:
        text = configuration.text_part(config)
        for key, is_wrong in [
            ("use_bidirectional_attention", getattr(text, "use_bidirectional_attention", None) in (True, "all")),
            ("is_causal", getattr(text, "is_causal", None) is False),
        ]:
            if is_wrong:
                raise ConfigurationError(
                    f"is not causal: with its `{key}`, each token sees the one that it should predict. "
                    "Change that in `config`, or choose another model."
                )
        # BERT and its kin attend in both directions unless they are told otherwise. XLM has its own word for it.
        for key in ("is_decoder", "causal"):
            if getattr(text, key, None) is False:
                setattr(text, key, True)

    def prepare(self, model: Any, reader: DatasetReader | None) -> None:
        super().prepare(model, reader)
        if not self._has_auxiliary_loss or self._balance is not None:
            return
        if "loss_function" not in inspect.unwrap(type(model).forward).__code__.co_names:
            raise ConfigurationError(
                f"{type(model).__name__} doesn't give its auxiliary loss apart from the main one. "
                "Turn it off in `config`, as with `output_router_logits: false`."
            )
        # The model adds its own terms to this, each with its own factor.
        model.loss_function = _no_loss

    def check_batch(self, batch: dict[str, Any]) -> None:
        """Check each field of tokens against its labels, such as `chosen_tokens` against `chosen_labels`."""
        for prefix in (field.removesuffix("tokens") for field in self.fields if field.endswith("tokens")):
            tokens = batch[f"{prefix}tokens"]
            labels = batch[f"{prefix}labels"]
            if tokens.shape != labels.shape:
                raise DataError(f"For '{self.name}', `{prefix}tokens` and `{prefix}labels` must be equally long.")
            _check_shifted(tokens, labels)

    def run(self, model: Any, inputs: dict[str, Any], labels: torch.Tensor) -> dict[str, Any]:
        inputs = self._for_auxiliary_loss(inputs, labels)
        output = self._own_pass(model, inputs, labels)
        return self._result(_cross_entropy(output.logits, labels), output, inputs, labels, PackedPass())

    def run_packed(
        self, model: Any, inputs: dict[str, Any], labels: torch.Tensor, packed: PackedPass
    ) -> dict[str, Any]:
        inputs = self._for_auxiliary_loss(inputs, labels)
        with one_text_a_row(labels.device):
            scores = packed.score(model, inputs, labels, summed=True)
        return self._result(scores.nll / (labels != IGNORED_LABEL).sum(), scores.output, inputs, labels, packed)

    def why_not_packed(self, part: str) -> str | None:
        return None if part == "chunks_head" or self._balance is not None else super().why_not_packed(part)

    def texts(self, batch: Mapping[str, Any]) -> dict[str, Text]:
        """Return the inputs. Every unmasked token counts in the MoE balancing loss, even after the last target."""
        counts_all = self._balance is not None and batch.get("mask") is not None
        return {name: replace(text, needs_all_tokens=counts_all) for name, text in super().texts(batch).items()}

    def summarize(self, counts: dict[str, Any]) -> dict[str, float]:
        return {"perplexity": perplexity(counts)}

    def _own_pass(self, model: Any, inputs: dict[str, Any], labels: torch.Tensor) -> Any:
        with one_text_a_row(labels.device):
            return model(**inputs)

    def _for_auxiliary_loss(self, inputs: dict[str, Any], labels: torch.Tensor) -> dict[str, Any]:
        if not self._has_auxiliary_loss:
            return inputs
        # Padding must not count in the balance of the experts. It is what follows a row's last target.
        targets_to_come = (labels != IGNORED_LABEL).flip(1).cumsum(1).flip(1)  # (rows, length)
        inputs = {"attention_mask": (targets_to_come > 0).long(), **inputs}
        return inputs if self._balance is not None else inputs | {"labels": labels}

    def _result(
        self, nll: torch.Tensor, output: Any, inputs: dict[str, Any], labels: torch.Tensor, packed: PackedPass
    ) -> dict[str, Any]:
        counts = _counts(nll, labels)
        if self._balance is None:
            return {"loss": nll + output.loss if self._has_auxiliary_loss else nll, "counts": counts}
        # Spread over the padded rows again, a token that several of them share counts once for each.
        sums = self._balance.sums(output.router_logits, inputs["attention_mask"], packed.padded)
        return self._balanced(nll, counts, {"decoder": sums})


class TextScoring(CausalLm):
    """The base of the tasks whose loss is made of each target's log-probability, such as DPO and GRPO."""

    def prepare(self, model: Any, reader: DatasetReader | None) -> None:
        super().prepare(model, reader)
        if self._has_auxiliary_loss:
            raise ConfigurationError(
                f"the task '{self.name}' has no auxiliary loss. "
                "Turn it off in `config`, as with `output_router_logits: false`."
            )

    def _log_probabilities(self, model: Any, text: Text, packed: PackedPass | None) -> torch.Tensor:
        """Return the log-probability of each target, and 0 elsewhere: (rows, length)."""
        assert text.labels is not None
        packed = packed or PackedPass()
        nll = packed.score(model, self.inputs(text.tokens, None, None), text.labels).nll
        if packed.targets is not None:
            nll = nll.new_zeros(text.labels.numel()).index_copy(0, packed.targets, nll)
        return -nll.view(text.labels.shape)


def _check_shifted(tokens: torch.Tensor, labels: torch.Tensor) -> None:
    is_target = labels != IGNORED_LABEL
    if not torch.equal(labels[is_target], tokens[is_target]):
        return
    # In a text that repeats one token, labels equal their tokens by right.
    has_next = is_target[:, :-1] & is_target[:, 1:]
    if (has_next & (labels[:, :-1] != tokens[:, 1:])).any():
        raise DataError(
            "The reader's `labels` equal its `tokens`, which would teach the model to copy. Unlike in "
            "transformers, each label must be the token after the one at its place: give ids[:-1] and ids[1:]."
        )


def _cross_entropy(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def _counts(mean_nll: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
    targets = (labels != IGNORED_LABEL).sum()
    # A mean over no targets is NaN.
    return {"surprisal": torch.where(targets > 0, mean_nll.detach() * targets, 0.0), "targets": targets}


def _no_loss(logits: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return logits.new_zeros((), dtype=torch.float32)
