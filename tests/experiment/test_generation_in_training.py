import json
from functools import partial
from pathlib import Path

import pytest
import torch

import accel
from tests.experiment.tiny_runs import CHATS, TEXTS, exported, greedy_reply, huggingface_config
from tests.support import BACKENDS, logged, on_ranks, placement, weights

QUESTIONS = [TEXTS[0], CHATS[1] + CHATS[4][:1]]


@accel.TrainerCallback.register("ask")
class Ask(accel.TrainerCallback):
    """Generates in both ways, before the first step and after each."""

    def on_start(self, trainer, is_primary=True, **kwargs):
        random_state = torch.get_rng_state()
        modes = [module.training for module in trainer.model.modules()]
        questions = QUESTIONS if is_primary else []
        answers = [trainer.generate(questions, 4, keep_sharded=keep_sharded) for keep_sharded in (False, True)]
        assert torch.equal(torch.get_rng_state(), random_state)
        assert [module.training for module in trainer.model.modules()] == modes
        Path(self.serialization_dir, f"answers-{trainer.ranks.rank}.json").write_text(json.dumps(answers))

    def on_batch(self, trainer, is_primary=True, **kwargs):
        self.on_start(trainer, is_primary)


def train_on_each_backend(config, folder, job):
    for backend in BACKENDS:
        accelerator = {"type": backend} | ({"num_stages": 2} if backend == "pipeline" else {})
        distributed = {"ddp_accelerator": accelerator, **placement(2)}
        accel.train(config, folder / backend, {"distributed": distributed, "trainer.callbacks": ["ask"]})


@pytest.mark.slow
def test_a_callback_generates_as_transformers_does_and_training_is_unchanged(tmp_path):
    records = [{"messages": chat} for chat in CHATS]
    config = huggingface_config(tmp_path, "llama", "causal_lm", {"type": "chat"}, records)
    plain = tmp_path / "plain"
    accel.train(config, plain)
    model, tokenizer = exported(plain, "causal_lm")
    expected = [greedy_reply(model, tokenizer, chat, 4) for chat in (CHATS[0][:1], QUESTIONS[1])]
    assert any(expected)

    on_ranks(partial(train_on_each_backend, config, tmp_path), time_limit=220)
    for run in (tmp_path / backend for backend in BACKENDS):
        assert logged(run, "loss") == pytest.approx(logged(plain, "loss"), abs=1e-5)
        torch.testing.assert_close(weights(run), weights(plain), atol=1e-5, rtol=1e-5)
        for rank in (0, 1):
            assert json.loads((run / f"answers-{rank}.json").read_text()) == [expected, expected]
