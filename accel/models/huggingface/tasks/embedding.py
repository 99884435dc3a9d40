"""A vector for each text, trained so that a source is nearer to its own target than to the others of its step."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from accel.common.errors import ConfigurationError
from accel.data.reader import NO_LIMIT, DatasetReader
from accel.models.huggingface import configuration
from accel.models.huggingface.packing.passes import PackedPass, Text
from accel.models.huggingface.sentence_modules import Find, Pooling, SentenceModules
from accel.models.huggingface.tasks.classifiers import SequenceClassification
from accel.models.huggingface.tasks.language_models import CausalLm, MaskedLm
from accel.models.huggingface.tasks.objective import Objective, StepModels

# Similarities this close are a tie. Copies of a target differ by rounding when their microbatches differ in shape.
_TIE = 1e-5
# Of these the encoder alone is taken, as sentence-transformers does.
_ENCODERS = {"t5", "mt5", "umt5"}


class Embedding(Objective):
    name = "embedding"
    auto_class = "AutoModel"
    peft_task = "FEATURE_EXTRACTION"
    reader_names = ("text_pairs",)
    fields = ("tokens", "mask", "target_tokens", "target_mask")
    optional_fields = (*Objective.optional_fields, "target_token_types")
    has_step_loss = True
    sentence_modules = SentenceModules()

    def __init__(self, temperature: float = 0.05, pooling: Pooling | None = None) -> None:
        super().__init__()
        self.temperature = temperature
        self._pooling = pooling

    @classmethod
    def suits(cls, config: Any) -> bool:
        if config.model_type in _ENCODERS:
            return True
        is_remote = cls.auto_class in (getattr(config, "auto_map", None) or {})
        is_of_text = is_remote or any(task.suits(config) for task in (MaskedLm, CausalLm, SequenceClassification))
        return is_of_text and super().suits(config) and not getattr(config, "is_encoder_decoder", False)

    def configure(self, config: Any, reader: DatasetReader | None, pretrained: bool) -> None:
        if config.model_type in _ENCODERS:
            self.auto_class = "AutoModelForTextEncoding"

    def read_base(self, find_settings: Find, find_weights: Find | None) -> Sequence[str]:
        """Use the pretrained model's modules after its transformer, unless the config names its own `pooling`."""
        modules = SentenceModules.read(find_settings)
        self.sentence_modules = modules.with_pooling(self._pooling) if self._pooling else modules
        if self.sentence_modules.unknown:
            raise ConfigurationError(
                f"its modules.json has {self.sentence_modules.unknown}, which can't be trained here. "
                "To train its transformer alone, set `pooling`, such as to 'mean'."
            )
        self.layers = self.sentence_modules.build_layers(find_weights)
        return modules.files

    def prepare(self, model: Any, reader: DatasetReader | None) -> None:
        super().prepare(model, reader)
        if isinstance(pooler := getattr(model, "pooler", None), torch.nn.Module):
            pooler.requires_grad_(False)  # nothing uses its output, but whoever loads the export expects its weights
        self._width = configuration.text_part(model.config).hidden_size
        prefixes = [getattr(reader, f"{side}_prefix", "") for side in ("source", "target")]
        longest = getattr(reader, "sequence_length", NO_LIMIT)
        modules = self.sentence_modules.with_prefixes(*prefixes)
        self.sentence_modules = replace(modules, longest=longest if longest < NO_LIMIT else None)
        self._unpooled = [0, 0]
        """How many of the first tokens of a source and of a target are left out of the pooling."""

        # Whoever uses the export must be able to pad, and on the side on which the model was trained.
        if (tokenizer := getattr(getattr(reader, "tokenizer", None), "inner", None)) is not None:
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
            tokenizer.padding_side = "right"
            tokenizer.init_kwargs["padding_side"] = "right"
            if not modules.pools_prompt:
                prompts: list[list[int]] = [tokenizer(prefix)["input_ids"] if prefix else [] for prefix in prefixes]
                self._unpooled = [len(ids) - bool(ids and ids[-1] in tokenizer.all_special_ids) for ids in prompts]

    def loss_weight(self, batch: dict[str, Any]) -> float:
        return len(batch["tokens"])

    def texts(self, batch: Mapping[str, Any]) -> dict[str, Text]:
        return {
            f"{side}tokens": Text(batch[f"{side}tokens"], batch.get(f"{side}mask"), batch.get(f"{side}token_types"))
            for side in ("", "target_")
        }

    def step(self, models: StepModels, batch: dict[str, torch.Tensor], packed: PackedPass | None) -> dict[str, Any]:
        """Return the `features` of pairs; or without a target, the source's vector as the `prediction`."""
        model, source = models.policy, self.source(batch)
        if "target_tokens" not in batch:
            return {"prediction": self._vectors(model, source, side=0)}
        # Each side has a call of its own, and so its own padding and its own masks of dropout.
        with packed.joining_in_body(model, ["tokens", "target_tokens"]) if packed else nullcontext():
            sources = self._vectors(model, source, side=0)
            target = self.texts(batch)["target_tokens"]
            return {"features": {"source": sources, "target": self._vectors(model, target, side=1)}}

    def step_loss(self, features: dict[str, torch.Tensor]) -> dict[str, Any]:
        sources = features["source"]
        # Divided by the temperature, a similarity in half precision would be off by a tenth.
        with nullcontext() if sources.is_meta else torch.autocast(sources.device.type, enabled=False):
            similarities = sources @ features["target"].T  # (pairs, pairs)
        loss = F.cross_entropy(similarities / self.temperature, torch.arange(len(sources), device=sources.device))

        # A tie counts against the model, or one that gives all texts the same vector would be perfect.
        ranks = (similarities >= similarities.diagonal()[:, None] - _TIE).sum(1).clamp(min=1)  # (pairs,)
        counts = {"pairs": len(sources), "correct": (ranks == 1).sum(), "reciprocal_ranks": (1 / ranks).sum()}
        return {"loss": loss, "counts": counts}

    def summarize(self, counts: dict[str, Any]) -> dict[str, float]:
        pairs = max(counts["pairs"], 1)
        return {"accuracy": counts["correct"] / pairs, "mrr": counts["reciprocal_ranks"] / pairs}

    def _vectors(self, model: Any, text: Text, side: int) -> torch.Tensor:
        """Return a vector of length 1 for each row: (rows, features)."""
        output = model(**self.inputs(text.tokens, text.mask, text.token_types))
        hidden = output.last_hidden_state.float()  # (rows, length, width)
        mask = torch.ones_like(text.tokens) if text.mask is None else text.mask
        is_pooled = (mask != 0) & (torch.arange(mask.shape[1], device=mask.device) >= self._unpooled[side])
        vectors = self.sentence_modules.pool(hidden, is_pooled)
        for layer in self.layers.values():
            vectors = layer(vectors)
        return F.normalize(vectors.float())

    def save_files(self, folder: Path) -> None:
        self.sentence_modules.save(folder, self._width)
