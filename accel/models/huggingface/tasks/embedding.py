"""A vector for each text, trained so that a source is nearer to its target than to its step's other texts."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat

from accel.common.errors import ConfigurationError
from accel.data.reader import NO_LIMIT, DatasetReader
from accel.models.huggingface import configuration
from accel.models.huggingface.packing.passes import PackedPass, Text
from accel.models.huggingface.sentence_modules import Find, Pooling, SentenceModules, pad_on_the_right
from accel.models.huggingface.tasks.classifiers import SequenceClassification
from accel.models.huggingface.tasks.language_models import CausalLm, MaskedLm
from accel.models.huggingface.tasks.objective import Objective, StepModels
from accel.parallel.dropout.places import TokenPlaces, placed

# Similarities this close are a tie. Copies of a target differ by rounding when their microbatches differ in shape.
_TIE = 1e-5
# Of these the encoder alone is taken, as sentence-transformers does.
_ENCODERS = {"t5", "mt5", "umt5"}
# More than any text has. Times the reader's limit on negatives, it fits the 32 bits of a position.
_POSITIONS_OF_A_SLOT = 1 << 20
_NEGATIVE_FIELDS = ("negative_tokens", "negative_mask", "negative_token_types")


class Embedding(Objective):
    """Cross-entropy over each source's cosine similarities to all targets and hard negatives of its step.

    `temperature` divides the similarities. `pooling` replaces a sentence-transformer's own, and its dense layers; for
    any other model it is `'mean'` if unset.
    """

    name = "embedding"
    auto_class = "AutoModel"
    peft_task = "FEATURE_EXTRACTION"
    reader_names = ("text_pairs",)
    fields = ("tokens", "mask", "target_tokens", "target_mask")
    optional_fields = (*Objective.optional_fields, "target_token_types", *_NEGATIVE_FIELDS)
    has_step_loss = True
    sentence_modules = SentenceModules()

    def __init__(self, temperature: PositiveFloat = 0.05, pooling: Pooling | None = None) -> None:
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

        if (tokenizer := getattr(getattr(reader, "tokenizer", None), "inner", None)) is not None:
            pad_on_the_right(tokenizer)
            if not modules.pools_prompt:
                prompts: list[list[int]] = [tokenizer(prefix)["input_ids"] if prefix else [] for prefix in prefixes]
                self._unpooled = [len(ids) - bool(ids and ids[-1] in tokenizer.all_special_ids) for ids in prompts]

    def loss_weight(self, batch: dict[str, Any]) -> float:
        return len(batch["tokens"])

    def texts(self, batch: Mapping[str, Any]) -> dict[str, Text]:
        source = Text(batch["tokens"], batch.get("mask"), batch.get("token_types"))
        return {"tokens": source, "target_tokens": _candidates(batch)}

    def step(self, models: StepModels, batch: dict[str, torch.Tensor], packed: PackedPass | None) -> dict[str, Any]:
        """Return the `features` of records; or without a target, the source's vector as the `prediction`."""
        model, source = models.policy, self.source(batch)
        if "target_tokens" not in batch:
            return {"prediction": self._vectors(model, source, side=0)}
        rows = len(source.tokens)
        candidates = _candidates(batch)
        # Each side has a call of its own, and so its own padding and its own masks of dropout. Negatives share the
        # targets' call, so that a sharded model runs the same collectives for a batch that has none.
        with packed.joining_in_body(model, ["tokens"]) if packed else nullcontext():
            sources = self._vectors(model, source, side=0)
        with (
            placed(_places(candidates, rows)) if candidates.has_empty_rows else nullcontext(),
            packed.joining_in_body(model, ["target_tokens"]) if packed else nullcontext(),
        ):
            documents = self._vectors(model, candidates, side=1).unflatten(0, (rows, -1))  # (rows, slots, width)

        keys = _key(candidates).unflatten(0, (rows, -1))  # (rows, slots, length)
        features = {"source": sources, "target": documents[:, 0], "negatives": documents[:, 1:]}
        output = {"features": features | {"has_negative": keys[:, 1:, 0] >= 0}}
        if not self.training:
            queries = {"query_keys": _key(source), "queries": sources}
            output["ranking"] = queries | {"document_keys": keys, "documents": documents}
        return output

    def step_loss(self, features: dict[str, torch.Tensor]) -> dict[str, Any]:
        sources = features["source"]
        # Divided by the temperature, a similarity in half precision would be off by a tenth.
        with nullcontext() if sources.is_meta else torch.autocast(sources.device.type, enabled=False):
            similarities = sources @ features["target"].T  # (pairs, pairs)
            if "negatives" in features:
                to_negatives = sources @ features["negatives"].flatten(0, 1).T  # (pairs, pairs * slots)
                is_empty = ~features["has_negative"].flatten()
                similarities = torch.cat([similarities, to_negatives.masked_fill(is_empty, -torch.inf)], 1)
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
        mask = torch.ones_like(text.tokens) if text.mask is None else text.mask
        positions = torch.arange(mask.shape[1], device=mask.device)
        is_pooled = (mask != 0) & (positions >= self._unpooled[side])
        if text.has_empty_rows:  # they get one token, since attention and pooling over none may give NaN
            stand_ins = (mask == 0).all(1, keepdim=True) & (positions == 0)
            text = replace(text, mask=mask.masked_fill(stand_ins, 1))
            is_pooled |= stand_ins
        output = model(**self.inputs(text.tokens, text.mask, text.token_types))
        hidden = output.last_hidden_state.float()  # (rows, length, width)
        vectors = self.sentence_modules.pool(hidden, is_pooled)
        for layer in self.layers.values():
            vectors = layer(vectors)
        return F.normalize(vectors.float())

    def save_files(self, folder: Path) -> None:
        self.sentence_modules.save(folder, self._width)


def _candidates(batch: Mapping[str, Any]) -> Text:
    """Return each record's target and then its negatives, as rows: (records * slots, length). A slot may be empty."""
    types = batch.get("target_token_types")
    negatives = batch.get("negative_tokens")
    if negatives is None or not negatives.numel():
        return Text(batch["target_tokens"], batch.get("target_mask"), types)
    if negatives.dim() != 3 or "negative_mask" not in batch or (types is None) == ("negative_token_types" in batch):
        raise ConfigurationError(
            "model: `negative_tokens` must have a list of sequences for each row, with a `negative_mask` of the same "
            "shape, and `negative_token_types` if the targets have types."
        )
    length = max(batch["target_tokens"].shape[1], negatives.shape[2])

    def stacked(name: str) -> torch.Tensor:
        both = batch[f"target_{name}"][:, None], batch[f"negative_{name}"]
        return torch.cat([F.pad(each, (0, length - each.shape[2])) for each in both], 1).flatten(0, 1)

    types = None if types is None else stacked("token_types")
    return Text(stacked("tokens"), stacked("mask"), types, has_empty_rows=True)


def _places(candidates: Text, records: int) -> TokenPlaces:
    """Tell dropout that a record's candidates are stretches of one example, so that each has masks of its own."""
    rows, length = candidates.tokens.shape
    numbers = torch.arange(rows, device=candidates.tokens.device)[:, None]
    slots = rows // records
    starts = numbers % slots * _POSITIONS_OF_A_SLOT
    return TokenPlaces(numbers // slots, starts + torch.arange(length, device=numbers.device))


def _key(text: Text) -> torch.Tensor:
    """Return the tokens, padded with -1, by which copies of a text are known."""
    return text.tokens if text.mask is None else text.tokens.masked_fill(text.mask == 0, -1)
