"""The loader counts what a packed pass will compute. Here the model's own layers count it too."""

import numpy as np
import pytest
import torch

import accel
from accel.common.flops import FlopsPerToken
from tests.data.test_padded_batching import Given
from tests.models.tuning import WORDS, Case, save_models, shifted

pytestmark = pytest.mark.slow


def test_the_limit_and_the_metrics_go_by_the_tokens_that_the_layers_get(tmp_path):
    generator = np.random.RandomState(0)

    def text(length):
        return generator.randint(5, len(WORDS), length).tolist()

    system = text(20)
    documents = [text(12), text(30), []]
    rows = [shifted(system + documents[n % 3] + text(1 + n % 4), text(2 + n % 7)) for n in range(24)]
    model = Case("causal_lm").build(save_models(tmp_path) / "llama")
    arithmetic = FlopsPerToken.of(model)
    settings = accel.LoaderSettings(global_batch_size=12, max_tokens=100)
    trainer = accel.GradientDescentTrainer(
        model,
        accel.DataLoader(Given(rows), __file__, settings),
        tmp_path / "run",
        accel.TrainerSettings.from_config({"optimizer": {"type": "sgd", "lr": 0.1}, "num_epochs": 1}),
    )
    passes = []
    layer = model.pretrained.model.layers[0].mlp
    layer.register_forward_pre_hook(lambda _, inputs: passes.append(torch.Size(inputs[0].shape[:-1]).numel()))
    metrics = trainer.train()

    tokens = sum(len(row["tokens"]) for row in rows)
    targets = sum(label != -100 for row in rows for label in row["labels"])
    assert max(passes) <= 100 and sum(passes) < tokens / 2
    assert metrics["padding_share"] == 0
    assert metrics["skipped_share"] == pytest.approx(1 - sum(passes) / tokens)

    head = 6 * len(WORDS) * model.pretrained.config.hidden_size
    body = arithmetic.flops(tokens, len(rows)) / tokens - head
    flops_per_token = metrics["flops_per_second"] / metrics["tokens_per_second"]
    assert flops_per_token * tokens == pytest.approx(sum(passes) * body + targets * head)
