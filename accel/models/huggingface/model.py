"""The `huggingface` model: a transformers model, a task, and the files that an export needs."""

from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field

from accel.checkpoint.sources import HUGGINGFACE_FILES
from accel.checkpoint.tensors import TensorSource
from accel.data.huggingface_tokenizer import loading
from accel.data.reader import DatasetReader
from accel.models.huggingface import configuration, reader_checks
from accel.models.huggingface.export import Exporter
from accel.models.huggingface.loading import Origin, add_embeddings, load_pretrained, start_at_random
from accel.models.huggingface.tasks import TASKS, check_ability
from accel.models.model import Model
from accel.parallel.accelerator import DdpAccelerator

Task = Literal["causal_lm", "masked_lm", "seq2seq", "sequence_classification", "token_classification", "regression"]


@Model.register("huggingface")
class HuggingfaceModel(Model):
    """A transformers model, by its name on the hub or its folder, with the head for `task`.

    `dropout` replaces every dropout rate, and `config` any other entries of the model's config. Without `pretrained`,
    weights start at random. `revision` and `trust_remote_code` are as in transformers. For `causal_lm`, each of
    `labels` is the token after the one at its place.
    """

    def __init__(
        self,
        model_name: str,
        task: Task,
        dropout: Annotated[float, Field(ge=0, lt=1)] | None = None,
        config: dict[str, Any] | None = None,
        pretrained: bool = True,
        dataset_reader: DatasetReader | None = None,
        ddp_accelerator: DdpAccelerator | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        super().__init__()
        self.task = task
        self.objective = TASKS[task]()
        accelerator = ddp_accelerator or DdpAccelerator()
        changes = config or {}
        # A dry run builds the model without memory, and must not read its weights.
        reads_weights = pretrained and not torch.empty(0).is_meta

        reader_checks.check_kind(dataset_reader, self.objective)
        with loading(model_name):
            origin = Origin.find(model_name, revision, trust_remote_code)
            stored = origin.read_config()
            check_ability(self.objective, stored, origin)
            settings = configuration.changed(stored, dropout, changes)
            configuration.check_layer_drop(settings, accelerator)
            token_count = reader_checks.count_tokens(dataset_reader, settings, origin, pretrained)
            self.objective.configure(settings, dataset_reader, pretrained)
            if reads_weights:
                model = load_pretrained(origin, settings, self.objective)
            else:
                model = start_at_random(origin, settings, self.objective)

        add_embeddings(model, token_count)
        if dropout is not None:
            configuration.set_dropout_modules(model, dropout, changes)
        reader_checks.check_length(dataset_reader, model)
        self.objective.prepare(model, dataset_reader)
        self._exporter = Exporter(model, stored, origin, reader_checks.tokenizer_of(dataset_reader))
        self.pretrained = (accelerator.adopt_pretrained(model) if reads_weights else model).train()

    def forward(
        self,
        tokens: torch.Tensor,
        labels: torch.Tensor,
        mask: torch.Tensor | None = None,
        token_types: torch.Tensor | None = None,
    ) -> dict[str, Any]:
        inputs = self.objective.inputs(tokens, mask, token_types)
        return self.objective.run(self.pretrained, inputs, labels)

    def loss_weight(self, batch: dict[str, Any]) -> float:
        # Every batch passes here while it is on the host, where looking at its values costs no wait.
        self.objective.check_batch(batch)
        return super().loss_weight(batch)

    def summarize(self, counts: dict[str, Any]) -> dict[str, float]:
        return self.objective.summarize(counts)

    def translate_weights(self, weights: TensorSource) -> TensorSource:
        return self._exporter.from_stored(weights)

    def save_files(self, serialization_dir: Path) -> None:
        self._exporter.save_files(self.pretrained, serialization_dir / HUGGINGFACE_FILES)
