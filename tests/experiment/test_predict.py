import json
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import accel
from accel.run.evaluate import evaluate
from accel.training.generation import text_scores
from tests.data import chat_styles
from tests.experiment.tiny_runs import (
    CHATS,
    END,
    TEXTS,
    config_for,
    greedy,
    greedy_reply,
    read_records,
    train_and_export,
    write_records,
)
from tests.support import DEVICE, ROWS, environment, make_config, on_ranks, weights

LABELLED = [{"text": text, "label": "fine" if " g" in text else "poor"} for text in TEXTS]
PAIRS = [{"source": text, "target": " ".join(reversed(text.split()))} for text in TEXTS]
SMALL = {"hidden_size": 16, "num_layers": 2, "num_heads": 2}


@pytest.fixture
def predict(cli, tmp_path):
    def run(records, *words, run=tmp_path / "run"):
        data = write_records(tmp_path / "new.jsonl", records)
        status, _, err = cli("predict", run, data, "--output", tmp_path / "out.jsonl", "--device", DEVICE, *words)
        assert status == 0, err
        return read_records(tmp_path / "out.jsonl")

    return run


def predictions(lines):
    return [line["prediction"] for line in lines]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    accel.train(config_for(folder, {"type": "text_classifier", **SMALL}, "labelled_text", LABELLED), folder / "run")
    return folder / "run"


@pytest.fixture(scope="module")
def translator(tmp_path_factory):
    """The run, and transformers' answers."""
    folder = tmp_path_factory.mktemp("translator")
    reader = {"type": "text_pairs", "source_prefix": "user ", "target_length": 32}
    model, tokenizer = train_and_export(folder, "bart", "seq2seq", reader, PAIRS)
    model.generation_config.forced_eos_token_id = None
    answers = [greedy(model, tokenizer, tokenizer(f"user {text}")["input_ids"], 6) for text in TEXTS]
    assert len(set(answers)) > 2
    return folder / "run", answers


# Each task, against transformers.


def test_labels_and_probabilities_are_those_of_transformers(tmp_path, predict):
    model, tokenizer = train_and_export(
        tmp_path, "bert", "sequence_classification", {"type": "labelled_text"}, LABELLED
    )
    records = [{"text": text} for text in TEXTS]
    records[3]["label"] = "never seen"
    for text, line in zip(TEXTS, predict(records), strict=True):
        shares = model(**tokenizer(text, return_tensors="pt")).logits[0].softmax(-1)
        assert line["prediction"] == model.config.id2label[int(shares.argmax())]
        assert line["probabilities"] == pytest.approx({"fine": float(shares[0]), "poor": float(shares[1])}, abs=1e-5)


def test_scores_are_those_of_transformers(tmp_path, predict):
    records = [{"text": text, "label": len(text) / 10} for text in TEXTS]
    model, tokenizer = train_and_export(tmp_path, "bert", "regression", {"type": "labelled_text"}, records)
    scores = [model(**tokenizer(text, return_tensors="pt")).logits.item() for text in TEXTS]
    assert predictions(predict([{"text": text} for text in TEXTS])) == pytest.approx(scores, abs=1e-5)


def test_a_sentence_of_several_rows_gets_one_line_with_a_tag_for_each_word(tmp_path, predict):
    records = [{"words": text.split(), "tags": ["O", "B-X", *["O"] * (len(text.split()) - 2)]} for text in TEXTS]
    reader = {"type": "tagged_words", "sequence_length": 8}
    model, tokenizer = train_and_export(tmp_path, "bert", "token_classification", reader, records)

    def tags(words):
        encoded = tokenizer(words, is_split_into_words=True, return_tensors="pt")
        best = model(**encoded).logits[0].argmax(-1)
        return [model.config.id2label[int(best[encoded.word_to_tokens(word).start])] for word in range(len(words))]

    row = ["the", "plots", "was", "good", "."]  # six tokens, and so a full row
    lines = predict([{"words": ["a", "film"]}, {"words": row * 4 + ["bad"]}, {"words": ["plots"]}])
    assert predictions(lines) == [tags(["a", "film"]), tags(row) * 4 + tags(["bad"]), tags(["plots"])]


def test_masks_are_filled_as_transformers_fills_them(tmp_path, predict, caplog):
    records = [{"text": text} for text in TEXTS]
    model, tokenizer = train_and_export(tmp_path, "bert", "masked_lm", {"type": "masked_text"}, records)
    text = "The [MASK] was [MASK]."
    best = model(**tokenizer(text, return_tensors="pt")).logits[0].argmax(-1)
    first, second = tokenizer.convert_ids_to_tokens(best[[2, 4]].tolist())
    assert predictions(predict([{"text": text}, {"text": "a film"}])) == [f"The {first} was {second}.", "a film"]
    assert "line 2: has no mask token" in caplog.text


def test_texts_go_on_as_in_transformers_and_one_that_is_too_long_keeps_its_end(tmp_path, predict, caplog):
    records = [{"text": text} for text in TEXTS]
    model, tokenizer = train_and_export(tmp_path, "gpt2", "causal_lm", {"type": "text"}, records)
    texts = [*TEXTS[:4], "a film was bad " * 20]
    prompts = [tokenizer(text)["input_ids"][:-1] for text in texts]
    assert END not in prompts[0]
    expected = [greedy(model, tokenizer, ids[-(64 - 5) :], 5) for ids in prompts]
    assert any(expected)
    assert predictions(predict([{"text": text} for text in texts], "--max-new-tokens", 5)) == expected
    assert "line 5: fills the model's 64 positions" in caplog.text


def test_a_lora_chat_is_answered_after_its_last_user_turn(tmp_path, predict):
    pytest.importorskip("peft")
    records = [{"messages": chat} for chat in CHATS]
    model, tokenizer = train_and_export(tmp_path, "llama", "causal_lm", {"type": "chat"}, records, lora={"r": 2})
    asked = [CHATS[0][:1], CHATS[1][:1], CHATS[2] + CHATS[4][:1]]
    given = [asked[0], CHATS[1], CHATS[2] + CHATS[4]]
    expected = [greedy_reply(model, tokenizer, chat, 5) for chat in asked]
    assert any(expected)
    assert predictions(predict([{"messages": chat} for chat in given], "--max-new-tokens", 5)) == expected

    tokens = torch.tensor([[2, 7, 9, 11]])
    torch.testing.assert_close(accel.load(tmp_path / "run")(tokens=tokens)["logits"], model(tokens).logits)


def test_generated_answers_are_scored_as_sacrebleu_scores_those_of_transformers(tmp_path, cli, predict, translator):
    sacrebleu = pytest.importorskip("sacrebleu")
    run, answers = translator
    assert predictions(predict([{"source": text} for text in TEXTS], "--max-new-tokens", 6, run=run)) == answers

    references = [pair["target"] for pair in PAIRS]
    for index in [index for index, answer in enumerate(answers) if answer][:3]:
        references[index] = answers[index]
    records = [{"source": text, "target": target} for text, target in zip(TEXTS, references, strict=True)]
    data = write_records(tmp_path / "test.jsonl", records)
    metrics = json.loads(cli("evaluate", run, data, "--generate", "--max-new-tokens", 6, "--device", DEVICE)[1])
    assert metrics.pop("exact_match") == 3 / 12
    assert metrics.pop("bleu") == sacrebleu.corpus_bleu(answers, [references]).score > 0
    assert metrics.pop("chrf") == sacrebleu.corpus_chrf(answers, [references]).score > 0
    assert metrics == json.loads(cli("evaluate", run, data, "--device", DEVICE)[1])


def test_an_exact_match_ignores_only_outer_spaces_and_the_form_of_accents():
    pytest.importorskip("sacrebleu")
    assert text_scores([" cafe\u0301\n", "Yes", "a  b"], ["caf\u00e9", "yes", "a b"])["exact_match"] == 1 / 3


# Built-in models, and the user's.


def test_the_built_in_language_model_gives_the_texts_that_it_has_learnt(tmp_path, predict):
    records = [{"text": "a=one"}, {"text": "bb=two"}]
    reader = {"type": "text", "mode": "paragraphs", "sequence_length": 16}
    config = config_for(tmp_path, {"type": "transformer_lm", **SMALL}, reader, records)
    accel.train(config, tmp_path / "run", {"trainer.optimizer": {"type": "adam", "lr": 0.02}, **many_steps(60)})
    assert predictions(predict([{"text": "bb="}, {"text": "a"}])) == ["two", "=one"]


def many_steps(count):
    return {"trainer.max_steps": count, "trainer.checkpointer.save_completed_epochs": False}


def test_load_gives_the_best_model_and_leaves_random_numbers_alone(classifier, predict):
    torch.manual_seed(7)
    state = torch.get_rng_state()
    model = accel.load(classifier)
    assert torch.equal(torch.get_rng_state(), state)
    assert not any(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), weights(classifier / "best.safetensors"), atol=0, rtol=0)

    logits = model(torch.tensor([[byte + 2 for byte in b"a film"] + [1]]))["logits"][0]
    (line,) = predict([{"text": "a film"}], run=classifier)
    assert list(line["probabilities"].values()) == pytest.approx(logits.softmax(-1).tolist(), abs=1e-5)


@accel.Model.register("averager")
class Averager(accel.Model):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(19, 19, padding_idx=0)

    def loss_weight(self, batch):
        return len(batch["tokens"])

    def forward(self, tokens, labels=None):
        lengths = (tokens != 0).sum(1)
        vectors = self.embed(tokens).sum(1) / lengths[:, None]
        if labels is None:
            return {"prediction": vectors, "length": lengths, "largest": vectors.max()}
        return {"loss": F.cross_entropy(vectors, labels[:, 0])}


def test_a_users_model_gives_its_own_prediction(tmp_path, predict):
    accel.train(make_config(tmp_path, model={"type": "averager"}, max_steps=1), tmp_path / "run")
    table = weights(tmp_path / "run")["embed.weight"]
    lines = predict([ROWS[0], *({"tokens": row["tokens"]} for row in ROWS[1:5])])
    for number, (row, line) in enumerate(zip(ROWS[:5], lines, strict=True)):
        assert line == {
            "record": number,
            "prediction": pytest.approx(table[row["tokens"]].mean(0).tolist(), abs=1e-5),
            "length": len(row["tokens"]),
        }


def test_a_model_without_a_prediction_is_told_what_to_return(tmp_path, cli):
    accel.train(make_config(tmp_path, max_steps=1), tmp_path / "run")
    for rows in (ROWS, [{"tokens": [1, 2]}]):
        data = write_records(tmp_path / "new.jsonl", rows)
        status, _, err = cli("predict", tmp_path / "run", data, "--output", tmp_path / "out.jsonl")
        assert status == 2 and "Let `labels` default to None" in err


# Nothing is lost.


def test_output_replaces_only_earlier_predictions_and_a_bad_record_leaves_them(tmp_path, cli, predict, classifier):
    predict([{"text": "one"}], run=classifier)
    lines = predict([{"text": "one"}, {"text": "two"}], run=classifier)
    output = tmp_path / "out.jsonl"
    bad = write_records(tmp_path / "bad.jsonl", [{"text": "one"}, {"txet": "two"}])

    status, _, err = cli("predict", classifier, bad, "--output", output)
    assert status == 2 and "bad.jsonl: line 2" in err
    assert read_records(output) == lines
    assert "one of the sources" in cli("predict", classifier, output, "--output", output)[2]
    assert "is left as it is" in cli("predict", classifier, tmp_path / "new.jsonl", "--output", bad)[2]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bad.jsonl", "new.jsonl", "out.jsonl"]


@accel.Model.register("reciter", exist_ok=True)
class Reciter(accel.Model):
    """Writes the same tokens after any prompt."""

    def __init__(self, recital: list[int]):
        super().__init__()
        self.recital = recital
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, tokens, labels):
        return {"loss": self.weight.square().sum()}

    def generate(self, prompts, max_new_tokens, stop_tokens=()):
        return [self.recital[:max_new_tokens] for _ in prompts]


def test_an_answer_is_generated_and_scored_whole_and_apart_from_its_reasoning(tmp_path, predict):
    tokenizer = chat_styles.save_tokenizer(tmp_path / "tokenizer", chat_styles.TEMPLATES["qwen3"])
    answer = "the" + " kettle" * 1500
    records = [{"prompt": "why", "reasoning": "hm", "completion": answer}]
    config = config_for(
        tmp_path, {"type": "reciter", "recital": tokenizer.encode(f"<think>hm</think>{answer}")}, "chat", records
    )
    config["dataset_reader"] = chat_styles.reader_config(tmp_path / "tokenizer", sequence_length=2000)
    accel.train(config, tmp_path / "run")
    assert predict(records) == [{"record": 0, "sample": 0, "prediction": answer, "reasoning": "hm", "finished": True}]
    assert evaluate(tmp_path / "run", str(tmp_path / "new.jsonl"), device=DEVICE, generate=True)["exact_match"] == 1
    (cut,) = predict(records, "--max-new-tokens", 100)
    assert cut["finished"] is False and 0 < len(cut["prediction"]) < len(answer)


def test_generate_is_refused_for_a_classifier(cli, classifier):
    pytest.importorskip("sacrebleu")
    status, _, err = cli("evaluate", classifier, classifier.with_name("train.jsonl"), "--generate")
    assert status == 2 and "needs a model that writes text" in err


# Several processes.


def results_of(run, output, job=None):
    data = str(run.with_name("train.jsonl"))
    accel.predict(run, data, output, max_new_tokens=6, device=DEVICE)
    return output.read_text(), evaluate(run, data, device=DEVICE, generate=True, max_new_tokens=6)


@pytest.mark.slow
def test_three_processes_give_what_one_does(tmp_path, translator):
    pytest.importorskip("sacrebleu")
    run, _ = translator
    lines, metrics = results_of(run, tmp_path / "one.jsonl")
    # Four batches, so that two ranks have none in the second turn.
    for their_lines, their_metrics in on_ranks(partial(results_of, run, tmp_path / "three.jsonl"), 3):
        assert their_lines == lines
        assert their_metrics == pytest.approx(metrics, rel=1e-5)


@pytest.mark.slow
def test_own_workers_and_a_launchers_give_what_one_process_does(tmp_path, predict, classifier):
    records = [{"text": text * (number % 5 + 1)} for number, text in enumerate(TEXTS * 25)]
    one = predict(records, "--batch-size", 1, run=classifier)  # more than one window of batches
    two = predict(records, "--batch-size", 1, "-n", 2, run=classifier)
    assert predictions(two) == predictions(one)
    shares = [[line["probabilities"]["fine"] for line in lines] for lines in (one, two)]
    assert shares[1] == pytest.approx(shares[0], abs=1e-6)

    data = str(classifier.with_name("train.jsonl"))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "-m", "accel"]
    words = ["evaluate", classifier, data, "--device", "cpu"]
    printed = subprocess.run([*torchrun, *words], env=environment(), stdout=subprocess.PIPE, check=True, timeout=200)
    assert json.loads(printed.stdout) == pytest.approx(evaluate(classifier, data, device="cpu"), rel=1e-5)
