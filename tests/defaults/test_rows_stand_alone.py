"""What could depend on the batching is exact, or is refused with the setting that works."""

import random

import pytest
import torch
import transformers as hf

import accel
from accel.data.microbatches import running
from accel.run.evaluate import evaluate
from tests.defaults.support import (
    CHATS,
    LABELLED,
    LEARNING,
    PAIRS,
    Regressor,
    chat_loss,
    figures,
    on,
    points,
    predictions,
    regression,
    save_base,
    tuning,
)
from tests.dropout.support import keys_of, portable

ONE_BY_ONE = {"data_loader.batch_size": 1}
IN_HALVES = {"data_loader.batch_size": 2}


def same(wanted):
    return pytest.approx(wanted, rel=2e-5)


def test_longrope_goes_by_each_rows_own_length():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [3.0, 5.0, 7.0, 9.0]}
    model = save_base("phi3", original_max_position_embeddings=24, rope_parameters=rope, sliding_window=None)
    assert figures(tuning("causal_lm", CHATS))[0] == same(chat_loss(model).item())
    together, alone = (predictions("run", "causal_lm.jsonl", max_new_tokens=20, batch_size=size) for size in (4, 1))
    assert together == alone


@pytest.mark.parametrize("model_type", ["convbert", "fnet"])
def test_an_encoder_that_reads_padding_gets_none(model_type):
    save_base(model_type, hf.AutoModelForSequenceClassification, num_labels=2)
    figures(tuning("sequence_classification", LABELLED, model={"dropout": 0}))
    model = hf.AutoModelForSequenceClassification.from_pretrained("base")
    encode = hf.AutoTokenizer.from_pretrained("base")
    logits = torch.cat([model(torch.tensor([encode(row["text"]).input_ids])).logits for row in LABELLED])
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor([0, 1, 0, 1])).item()

    assert figures(tuning("sequence_classification", LABELLED, model={"dropout": 0}), force=True)[0] == same(loss)
    assert evaluate("run", "sequence_classification.jsonl")["loss"] == same(loss)
    found = [line["probabilities"]["x"] for line in predictions("run", "sequence_classification.jsonl")]
    assert found == same(logits.softmax(1)[:, 0].tolist())


@pytest.mark.parametrize(
    ("model_type", "options"),
    [("opt", {"layerdrop": 0.5}), ("mixtral", {"router_jitter_noise": 0.3})],
    ids=["layerdrop", "jitter"],
)
def test_layerdrop_and_jitter_need_no_row_to_go_alone(model_type, options, caplog):
    save_base(model_type, **options)
    config = tuning("causal_lm", CHATS, **LEARNING)
    together = figures(config)
    assert "run alone" not in caplog.text
    assert figures(config, "alone", ONE_BY_ONE) == same(together)
    assert figures(config | on("torch_fsdp"), "sharded") == same(together)
    assert figures(config, "still", {"model.config": dict.fromkeys(options, 0.0)}) != same(together)


def test_dropout_within_routed_experts_is_the_same_in_any_batches():
    save_base("switch_transformers", hf.AutoModelForSeq2SeqLM, decoder_start_token_id=0, num_sparse_encoder_layers=2)
    config = tuning("seq2seq", PAIRS, **LEARNING)
    assert figures(config, "alone", ONE_BY_ONE) == same(figures(config))


@pytest.mark.parametrize(
    ("habit", "is_slow"),
    [("noise", False), ("spectral_norm", False), ("recurrent_dropout", True), ("python_noise", True)],
)
def test_a_habit_gives_one_training_in_any_batches(habit, is_slow, caplog):
    config = regression(habit, points(13))  # the last step leaves a rank without rows
    whole = figures(config)
    assert ("run alone" in caplog.text) == is_slow
    assert figures(config, "halves", IN_HALVES) == same(whole)
    assert figures(config | on("torch"), "ranks", ONE_BY_ONE) == same(whole)


def test_spectral_norm_iterates_once_a_step():
    torch.manual_seed(13370)
    model = Regressor("spectral_norm")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    losses = []
    for start in (0, 4, 8):
        rows = points()[start : start + 4]
        loss = model(**{key: torch.tensor([row[key] for row in rows]) for key in "xy"})["loss"]
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert figures(regression("spectral_norm"), overrides=ONE_BY_ONE)[:3] == same(losses)


def test_ones_own_model_that_reads_padding_gets_none():
    rows = points(lengths=(3, 9, 5))
    config = regression("mean_over_padding", rows, optimizer={"type": "sgd", "lr": 0.0})
    losses = figures(config)[:3]
    model = accel.load("run")
    each = [model(torch.tensor([row["x"]]), torch.tensor([row["y"]]))["loss"].item() for row in rows]
    assert losses == same([sum(each[start : start + 4]) / 4 for start in (0, 4, 8)])


@pytest.mark.parametrize("habit", ["batch_norm", "centres_batch", "moving_average", "mixup"])
def test_what_mixes_rows_is_refused_over_several_microbatches(habit, caplog):
    config = regression(habit)
    with pytest.raises(accel.ConfigurationError, match=r"Set data_loader\.batch_size to 4"):
        accel.train(config, "halves", IN_HALVES)
    assert figures(config, "advised", {"data_loader.batch_size": 4}) == same(figures(config))
    assert "run alone" not in caplog.text
    assert figures(config, "accepted", IN_HALVES | {"trainer.whole_step_statistics": False}) != same(
        figures(config, "again")
    )


def test_a_loss_that_mixes_rows_is_refused_on_several_ranks():
    with pytest.raises(accel.ConfigurationError, match=r"2 ranks share a step.*step_loss"):
        accel.train(regression("centres_batch") | on("torch"), "run")


def test_randomness_that_only_later_data_reaches_stops_the_run(monkeypatch):
    forward = Regressor.forward

    def sometimes_random(self, x, y):
        return forward(self, x[:, torch.randperm(3)] if (y > 5).any() else x, y)

    monkeypatch.setattr(Regressor, "forward", sometimes_random)
    rows = [*points(20), *(row | {"y": 9.0} for row in points(4))]
    with pytest.raises(accel.ConfigurationError, match="batch_size to 1"):
        accel.train(regression(rows=rows), "run")
    assert len(figures(regression(rows=rows), overrides=ONE_BY_ONE, recover=True)) == 12


class Draws(accel.Model):
    def forward(self, x):
        uniform = torch.empty_like(x).uniform_(2, 4)
        return {
            "uniform": uniform,
            "normal": torch.randn(x.shape),
            "coin": torch.bernoulli(x * 0.3),
            "one": torch.rand([]),
        }


def test_portable_draws_have_their_distributions():
    from scipy import stats

    ones = torch.ones(50, 400)
    model = portable(Draws(), example={"x": ones})
    with running(keys_of(range(50))):
        drawn = model(x=ones)
    assert stats.kstest(drawn["uniform"].flatten(), "uniform", (2, 2)).pvalue > 0.01
    assert stats.kstest(drawn["normal"].flatten(), "norm").pvalue > 0.01
    assert stats.binomtest(int(drawn["coin"].sum()), ones.numel(), 0.3).pvalue > 0.01
    assert (
        abs(torch.corrcoef(torch.stack([drawn["normal"][:, :-1].flatten(), drawn["normal"][:, 1:].flatten()]))[0, 1])
        < 0.03
    )

    of_steps = []
    for step in random.Random(0).sample(range(10_000), 300):
        with running(keys_of([step])):
            of_steps.append(model(x=ones[:1, :1])["one"].item())
    assert stats.kstest(of_steps, "uniform").pvalue > 0.01
