"""Named validation sets, and generation in validation."""

import json

import pytest

import accel
from accel.common.ranks import Ranks
from accel.testing.task import Reference, TiedModel, make_rows
from tests.experiment.test_compare import table_rows
from tests.experiment.tiny_runs import CHATS, exported, greedy_reply, huggingface_config, read_records, write_records
from tests.groups import RankGroup
from tests.support import DEVICE, ROWS, TWO_RANK_LAYOUTS, logged, make_config, placement, write_rows

sacrebleu = pytest.importorskip("sacrebleu")

on_two = RankGroup(2)

SETS = {"news": make_rows(9, seed=1), "code": make_rows(4, seed=2)}


def with_sets(folder, *args, sets=SETS, **kwargs):
    paths = {name: write_rows(folder / f"{name}.jsonl", rows) for name, rows in sets.items()}
    return make_config(folder, *args, **kwargs) | {"validation_data_path": paths}


def metrics_by_plain_loop(steps):
    reference = Reference().train(ROWS[: 7 * steps], 7)
    apart = {f"{name}_{key}": value for name, rows in SETS.items() for key, value in reference.metrics(rows).items()}
    return reference.metrics(SETS["news"] + SETS["code"]) | apart


@on_two.tests({name: {"backend": TWO_RANK_LAYOUTS[name]} for name in ("torch_fsdp", "pipeline")})
def test_sets_are_scored_apart_and_together(job, folder, backend):
    trainer = {"max_steps": 4, "validate_every_num_batches": 1, "validation_metric": "+code_loss"}
    config = Ranks().on_first(lambda: with_sets(folder, backend, 2, **trainer))
    config |= {"test_data_path": config["validation_data_path"], "evaluate_on_test": True}
    metrics = accel.train(config, folder / "run")

    expected = [metrics_by_plain_loop(steps) for steps in range(1, 5)]
    for step, (line, wanted) in enumerate(
        zip(read_records(folder / "run/validations.jsonl"), expected, strict=True), 1
    ):
        assert line == pytest.approx({"step": step, **wanted}, abs=1e-5)
    best = max(expected, key=lambda wanted: wanted["code_loss"])
    assert metrics["best_step"] == expected.index(best) + 1 < 4
    for group in ("best_validation", "test"):
        assert {name: metrics[f"{group}_{name}"] for name in best} == pytest.approx(best, abs=1e-5)
    assert accel.evaluate(folder / "run", config["test_data_path"], device=DEVICE) == pytest.approx(best, abs=1e-5)


def test_sets_are_logged_compared_and_fingerprinted(tmp_path, cli, caplog):
    config = with_sets(tmp_path, num_epochs=1, validation_metric="+news_f1")
    news = config["validation_data_path"]["news"]
    config["validation_data_path"]["news"] = [{"path": news, "weight": 3}]  # a mix, whose weights don't count here
    accel.train(config, tmp_path / "run")
    wanted = metrics_by_plain_loop(4)
    assert f"news_loss {wanted['news_loss']:.4g}" in (tmp_path / "run" / "out.log").read_text()

    out = cli("compare", tmp_path / "run")[1]
    assert float(table_rows(out)["best_validation_code_loss"][0]) == pytest.approx(wanted["code_loss"], abs=1e-4)
    panels = {panel.splitlines()[0]: panel.split()[2] for panel in out.split("\n\n") if panel.startswith("validation ")}
    plotted = ("loss", "news_loss", "code_loss", "news_f1")
    assert panels == {f"validation {name}": f"{wanted[name]:.4g}" for name in plotted}
    assert cli("compare", tmp_path / "run", "--plot", tmp_path / "curves.svg")[0] == 0
    assert "validation code_loss" in (tmp_path / "curves.svg").read_text()

    fingerprints = json.loads((tmp_path / "run" / "run.json").read_text())["data"]
    assert fingerprints.keys() == {"train_data_path", "validation_data_path.news", "validation_data_path.code"}
    assert accel.train(config, tmp_path / "run", "trainer.num_epochs=2", recover=True)["validation_code_rows"] == 4


def test_a_misspelt_metric_is_corrected_with_no_flag(tmp_path):
    config = with_sets(tmp_path, max_steps=1)
    with pytest.raises(accel.ConfigurationError, match="run the command again"):
        accel.train(config, tmp_path / "run", "trainer.validation_metric=-new_loss")
    assert accel.train(config, tmp_path / "run", "trainer.validation_metric=-news_loss")["steps"] == 1
    with pytest.raises(accel.ConfigurationError, match="already holds a run"):
        accel.train(config, tmp_path / "run")


@accel.Model.register("with_more_metrics")
class WithMoreMetrics(TiedModel):
    def summarize(self, counts):
        return {"code_loss": 0.0, "exact_match": 0.25}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"trainer.validation_metric": "-new_loss"}, "no metric 'new_loss'. Did you mean 'news_loss'?"),
        ({"trainer.validation_metric": "+bleu"}, "no metric 'bleu'"),
        ({"trainer.validation_generation": {}}, "trainer.validation_generation needs a model that writes text"),
        ({"trainer.validation_generation": True, "validation_data_path": None}, "needs a validation_data_path"),
        ({"model.type": "with_more_metrics"}, "'code_loss', which is the name of another metric"),
        ({"validation_data_path": {}}, "validation_data_path: names no set"),
        ({"validation_data_path": {"a.b": "train.jsonl"}}, "can't begin a metric's name"),
        ({"validation_data_path": {"path": "train.jsonl", "weight": 1}}, "A mix is a list"),
        ({"validation_data_path.news": 3}, "validation_data_path.news: expected a path"),
        ({"validation_data_path.news": "nowhere"}, "validation_data_path.news: nowhere: no such file"),
        ({"validation_data_path.news": "empty.jsonl"}, "empty.jsonl: holds no examples"),
        ({"validation_data_path.news": "empty.jsonl", "data_loader.streaming": True}, "empty.jsonl: holds no examples"),
    ],
)
def test_bad_input_is_refused_before_the_first_step(tmp_path, monkeypatch, overrides, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.jsonl").touch()
    with pytest.raises(accel.ConfigurationError) as error:
        accel.train(with_sets(tmp_path), "run", overrides)
    assert message in str(error.value)
    assert not (tmp_path / "run" / "steps.jsonl").exists()


# Generation.

NEW_TOKENS = 5
REPLIES = [
    {"messages": [question, {"role": "assistant", "content": " ".join(question["content"].split()[:4][::-1])}]}
    for question, _ in CHATS
]
ASKED = {"the": REPLIES[:6], "a": REPLIES[6:11]}


def chat_config(folder, **trainer):
    config = huggingface_config(folder, "llama", "causal_lm", {"type": "chat"}, REPLIES)
    config["validation_data_path"] = {name: write_records(folder / f"{name}.jsonl", its) for name, its in ASKED.items()}
    config["trainer"] |= trainer
    return config


def scores_by_transformers(run, most=None):
    model, tokenizer = exported(run, "causal_lm")
    chats = {f"{name}_": [record["messages"] for record in records[:most]] for name, records in ASKED.items()}
    scores = {}
    for prefix, its in (chats | {"": chats["the_"] + chats["a_"]}).items():
        answers = [greedy_reply(model, tokenizer, chat[:1], NEW_TOKENS) for chat in its]
        references = [chat[1]["content"] for chat in its]
        scores[f"{prefix}exact_match"] = sum(map(str.__eq__, answers, references)) / len(its)
        scores[f"{prefix}bleu"] = sacrebleu.corpus_bleu(answers, [references]).score
        scores[f"{prefix}chrf"] = sacrebleu.corpus_chrf(answers, [references]).score
    return scores


def test_naming_a_score_of_answers_picks_the_best_weights_and_stops_the_run(tmp_path):
    trainer = {"validation_metric": "+exact_match", "validate_every_num_batches": 15, "patience": 2, "max_steps": 600}
    config = chat_config(tmp_path, optimizer={"type": "adam", "lr": 0.01}, checkpointer=None, **trainer)
    metrics = accel.train(config, tmp_path / "run")

    history = [line["exact_match"] for line in read_records(tmp_path / "run" / "validations.jsonl")]
    assert history[0] < max(history) and history.index(max(history)) == len(history) - 3
    assert metrics["steps"] == metrics["best_step"] + 30 < 600
    expected = scores_by_transformers(tmp_path / "run")
    assert {name: metrics[f"best_validation_{name}"] for name in expected} == pytest.approx(expected)


@on_two.test
def test_every_layout_gives_the_scores_of_transformers_and_trains_as_without_them(job, folder):
    trainer = {"optimizer": {"type": "adam", "lr": 0.01}, "max_steps": 15, "checkpointer": None}
    config = Ranks().on_first(lambda: chat_config(folder, **trainer)) | {"distributed": placement(2)}
    accel.train(config, folder / "start", {"validation_data_path": None})  # so that the answers are not all wrong
    trainer = {"optimizer": {"type": "sgd", "lr": 0.02}, "max_steps": 2, "initial_weights": str(folder / "start")}
    config["trainer"] |= trainer
    accel.train(config, folder / "plain", {"validation_data_path": None})
    expected = Ranks().on_first(lambda: scores_by_transformers(folder / "plain", most=5))
    assert 0 < expected["chrf"] < 100 and expected["the_chrf"] != expected["a_chrf"]

    generation = {"max_new_tokens": NEW_TOKENS, "max_instances": 5}
    config["trainer"] |= {"validation_generation": generation, "validate_every_num_batches": 1}
    for name, layout in TWO_RANK_LAYOUTS.items():
        metrics = accel.train(config, folder / name, {"distributed.ddp_accelerator": layout})
        assert {key: metrics[f"validation_{key}"] for key in expected} == pytest.approx(expected), name
        assert logged(folder / name, "loss") == pytest.approx(logged(folder / "plain", "loss"), abs=1e-5), name

    data = config["validation_data_path"]["a"]
    alone = accel.evaluate(folder / name, data, device=DEVICE, generate=True, max_new_tokens=NEW_TOKENS)
    assert alone == pytest.approx({key: metrics[f"best_validation_a_{key}"] for key in alone}, abs=1e-5)


def test_a_resumed_run_goes_on_generating_and_its_test_data_are_scored(tmp_path):
    config = chat_config(tmp_path, validation_metric="+a_chrf", max_steps=2)
    config["model"]["config"] = {"max_position_embeddings": 32}  # which ends an untrained model's answers
    accel.train(config, tmp_path / "run")
    test = {"test_data_path": config["validation_data_path"]["a"], "evaluate_on_test": True}
    assert "validation_a_chrf" in accel.train(config, tmp_path / "run", "trainer.max_steps=4", recover=True)
    metrics = accel.train(config | test, tmp_path / "tested")
    assert metrics["test_chrf"] == metrics["best_validation_a_chrf"]


def test_a_baseline_has_the_room_for_answers_that_validation_has(tmp_path):
    limited = {"validation_generation": {"max_new_tokens": 2}, "max_steps": 1}
    config = chat_config(tmp_path, optimizer={"type": "sgd", "lr": 0}, **limited)
    baseline = accel.evaluate(config, config["validation_data_path"], device=DEVICE, generate=True)
    metrics = accel.train(config, tmp_path / "run")
    assert baseline["chrf"] > 0
    assert baseline == pytest.approx({name: metrics[f"validation_{name}"] for name in baseline}, abs=1e-5)


def test_a_models_own_exact_match_needs_no_generation(tmp_path):
    config = make_config(tmp_path, model={"type": "with_more_metrics"}, max_steps=1, validation_metric="+exact_match")
    metrics = accel.train(config | {"validation_data_path": config["train_data_path"]}, tmp_path / "run")
    assert metrics["validation_exact_match"] == 0.25 and "validation_bleu" not in metrics
