"""A vector for each text, trained so that a source is nearer to its own target than to the others of its step."""

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from accel.common.files import write_json
from accel.data.reader import DatasetReader
from accel.models.huggingface import configuration
from accel.models.huggingface.packing.passes import PackedPass
from accel.models.huggingface.packing.tables import Text
from accel.models.huggingface.tasks.classifiers import SequenceClassification
from accel.models.huggingface.tasks.language_models import CausalLm, MaskedLm
from accel.models.huggingface.tasks.objective import Objective

DEFAULT_TEMPERATURE = 0.05

# Similarities this close are a tie. Copies of a target differ by rounding when their microbatches differ in shape.
_TIE = 1e-5
# Of these the encoder alone is taken, as sentence-transformers does.
_ENCODERS = {"t5", "mt5", "umt5"}
# The names under which every release of sentence-transformers finds its modules, and the folder of each.
_MODULES = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}


class Embedding(Objective):
    name = "embedding"
    auto_class = "AutoModel"
    peft_task = "FEATURE_EXTRACTION"
    reader_names = ("text_pairs",)
    fields = ("tokens", "mask", "target_tokens", "target_mask")
    has_step_loss = True
    temperature = DEFAULT_TEMPERATURE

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

    def prepare(self, model: Any, reader: DatasetReader | None) -> None:
        super().prepare(model, reader)
        if isinstance(pooler := getattr(model, "pooler", None), torch.nn.Module):
            pooler.requires_grad_(False)  # nothing uses its output, but whoever loads the export expects its weights
        self._width = configuration.text_part(model.config).hidden_size
        self._longest = getattr(reader, "sequence_length", None)
        self._prefix = getattr(reader, "source_prefix", "")

        # Whoever uses the export must be able to pad, and on the side on which the model was trained.
        if (tokenizer := getattr(getattr(reader, "tokenizer", None), "inner", None)) is not None:
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
            tokenizer.padding_side = "right"
            tokenizer.init_kwargs["padding_side"] = "right"

    def loss_weight(self, batch: dict[str, Any]) -> float:
        return len(batch["tokens"])

    def texts(self, batch: Mapping[str, Any]) -> dict[str, Text]:
        return {
            f"{side}tokens": Text(batch[f"{side}tokens"], batch.get(f"{side}mask"), batch.get(f"{side}token_types"))
            for side in ("", "target_")
        }

    def embed(self, model: Any, source: Text, target: Text | None, packed: PackedPass | None) -> dict[str, Any]:
        """The `features` of pairs; or without a target, the source's vector as the `prediction`."""
        if target is None:
            return {"prediction": self._vectors(model, source)}
        # Each side has a call of its own, and so its own padding and its own masks of dropout.
        with packed.joining_in_body(model, ["tokens", "target_tokens"]) if packed else nullcontext():
            return {"features": {"source": self._vectors(model, source), "target": self._vectors(model, target)}}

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

    def _vectors(self, model: Any, text: Text) -> torch.Tensor:
        """The mean over each row's tokens, of length 1: (rows, width)."""
        output = model(**self.inputs(text.tokens, text.mask, text.token_types))
        hidden = output.last_hidden_state.float()  # (rows, length, width)
        if text.mask is not None:
            hidden = hidden.masked_fill(text.mask[..., None] == 0, 0)
        return F.normalize(hidden.sum(1))  # the sum points where the mean does

    def save_files(self, folder: Path) -> None:
        """What sentence-transformers needs to compute the same vectors."""
        modules = [
            {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for number, (kind, path) in enumerate(_MODULES.items())
        ]
        write_json(folder / "modules.json", modules)
        write_json(folder / "sentence_bert_config.json", {"max_seq_length": self._longest, "do_lower_case": False})

        pooling = folder / _MODULES["Pooling"]
        pooling.mkdir(exist_ok=True)
        write_json(pooling / "config.json", {"word_embedding_dimension": self._width, "pooling_mode_mean_tokens": True})

        # As in `accel predict`, a text is a source unless it is said to be a document.
        prompts = {"prompts": {"query": self._prefix, "document": ""}, "default_prompt_name": "query"}
        settings = {"similarity_fn_name": "cosine", **(prompts if self._prefix else {})}
        write_json(folder / "config_sentence_transformers.json", settings)
