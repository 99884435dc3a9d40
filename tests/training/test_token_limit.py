import json

import pytest
import torch
from torch import nn

import accel
from accel.run.evaluate import evaluate
from accel.run.predict import predict
from accel.training import token_limit

LENGTHS = [5 + 7 * index % 36 for index in range(32)]
WIDTH = 1024
PASSES = []


@accel.DatasetReader.register("limited_rows")
class Rows(accel.DatasetReader):
    def read(self, path):
        for length in LENGTHS:
            yield {"tokens": [1 + length % 5] * length, "labels": [length % 3] * length}


@accel.Model.register("limited_wide")
class Wide(accel.Model):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(8, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 3))

    def forward(self, tokens, labels=None):
        logits = self.layers(tokens)
        if type(logits) is torch.Tensor:  # and not one without values, by which a pass is counted
            PASSES.append(tokens.shape)
        if labels is None:
            return {"prediction": logits[:, 0].argmax(-1)}
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}


def config(**loader):
    return {
        "dataset_reader": "limited_rows",
        "train_data_path": __file__,
        "validation_data_path": __file__,
        "model": "limited_wide",
        "data_loader": {"global_batch_size": 16, **loader},
        "trainer": {"optimizer": {"type": "sgd", "lr": 0.01}, "num_epochs": 1},
        "distributed": {"device": "cpu"},
    }


def largest_pass(action):
    PASSES.clear()
    action()
    return max(shape.numel() for shape in PASSES if shape[0] > 1)


def losses(run):
    return [json.loads(line)["loss"] for line in (run / "steps.jsonl").read_text().splitlines()]


def test_every_pass_keeps_to_the_limit_which_may_change_on_a_resume(tmp_path):
    run = tmp_path / "run"
    accel.train(config(batch_size=16), tmp_path / "free", {"trainer.num_epochs": 2})
    assert 35 < largest_pass(lambda: accel.train(config(max_tokens=70), run)) <= 70
    assert largest_pass(lambda: evaluate(run, __file__, device="cpu")) <= 70
    assert largest_pass(lambda: predict(run, __file__, tmp_path / "answers.jsonl", device="cpu")) <= 70
    assert largest_pass(lambda: accel.train(config(max_tokens=30), run, {"trainer.num_epochs": 2}, recover=True)) <= 30
    assert losses(run) == pytest.approx(losses(tmp_path / "free"), rel=1e-5)


def test_the_limit_is_chosen_to_fit_and_kept_for_a_resume(tmp_path, monkeypatch):
    run = tmp_path / "run"
    free = 1_200_000
    monkeypatch.setattr(token_limit, "least_free_memory", lambda device, held: free + held)
    largest = largest_pass(lambda: accel.train(config(), run))
    limit = json.loads((run / "run.json").read_text())["decisions"]["max_tokens"]
    assert largest <= limit < 16 * min(LENGTHS) * 2
    assert (run / "out.log").read_text().count(f"max_tokens is {limit},") == 1

    # The backward pass has what was kept, its gradient, and that of the layer before.
    model = Wide()
    tokens = torch.ones(1, limit, dtype=torch.long)
    saved = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.add(each.untyped_storage()), lambda unused: None):
        model(tokens, tokens)
    kept = sum(each.nbytes() for each in saved - {weight.untyped_storage() for weight in model.parameters()})
    assert free / 2 < 3 * kept <= free

    free = 10**9
    assert largest_pass(lambda: accel.train(config(), run, {"trainer.num_epochs": 2}, recover=True)) == largest
    assert largest_pass(lambda: accel.train(config(), tmp_path / "roomy")) > limit
    free = 1_200_000
    assert largest_pass(lambda: evaluate(tmp_path / "roomy", __file__, device="cpu")) <= 1.25 * limit
