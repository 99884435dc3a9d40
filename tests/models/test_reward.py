"""Reward models, against transformers' sequence classifier used directly. The conformance suite has more layouts."""

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf

import accel
from tests.models import taught
from tests.models.taught import LORA, PAIRS, chat_of, config_of, lines_of, save_model
from tests.support import weights, write_rows

SIDES = ("chosen", "rejected")


def scores_of(model, tokenizer, pair):
    texts = [tokenizer.apply_chat_template(chat_of(pair, side), return_tensors="pt") for side in SIDES]
    return torch.cat([model(text["input_ids"]).logits[0] for text in texts])


def assert_as_plain_loop(config, run, trained):
    name = config["model"]["model_name"]
    plain = hf.AutoModelForSequenceClassification.from_pretrained(name, num_labels=1)
    if config["model"].get("lora"):
        layers = [name for name, layer in plain.model.named_modules() if isinstance(layer, torch.nn.Linear)]
        peft.inject_adapter_in_model(peft.LoraConfig(r=2, lora_alpha=6, target_modules=layers), plain)
        plain.score.requires_grad_()
    first = taught.build(config)[1].pretrained.state_dict()
    drawn = ("lora_A", "score", "classifier", "pooler")
    plain.load_state_dict({key: first[key] for key in first if any(word in key for word in drawn)}, strict=False)
    tokenizer = hf.AutoTokenizer.from_pretrained(name)

    def losses_of(pair):
        chosen, rejected = scores_of(plain, tokenizer, pair)
        return -F.logsigmoid(chosen - rejected)[None]

    taught.assert_as_plain_loop(run, trained, plain, losses_of)


def reward_on(job, folder, backend, lora=None):
    """A case for a group of ranks, which `test_distillation.py` starts."""
    config = config_of(folder, "preferences", save_model(folder / "base"), {"task": "reward", "lora": lora})
    trainer = taught.train_on(backend, config, folder / "run")
    assert trainer.model.packed_parts.shares_prefixes
    assert_as_plain_loop(config, folder / "run", weights(folder / "run"))


@pytest.mark.parametrize(("model_type", "lora"), [("llama", LORA), ("gpt2", None), ("bert", None)])
def test_it_trains_as_a_plain_loop_and_its_export_gives_the_same_scores(tmp_path, cli, model_type, lora):
    """GPT-2 and BERT have dropout in their configs, and BERT's sides can share nothing."""
    config = config_of(
        tmp_path, "preferences", save_model(tmp_path / "base", model_type), {"task": "reward", "lora": lora}
    )
    run = tmp_path / "run"
    accel.train(config, run)
    assert_as_plain_loop(config, run, weights(run))

    assert cli("consolidate", run, "--output", tmp_path / "export")[0] == 0
    model = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "export")
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path / "export")
    # Padded by its own tokenizer, as whoever uses it would.
    chats = [chat_of(pair, side) for pair in PAIRS for side in SIDES]
    with torch.no_grad():
        scores = model(**tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")).logits.view(-1, 2)

    data = write_rows(tmp_path / "new.jsonl", [*PAIRS, {"messages": chats[1], "id": "alone"}])
    accel.predict(run, data, tmp_path / "scores.jsonl")
    *pairs, alone = lines_of(tmp_path / "scores.jsonl")
    torch.testing.assert_close(torch.tensor([line["prediction"] for line in pairs]), scores, atol=1e-4, rtol=0)
    assert (alone["id"], alone["prediction"]) == ("alone", pytest.approx(scores[0, 1].item(), abs=1e-4))

    margins = scores[:, 0] - scores[:, 1]
    metrics = accel.evaluate(run, config["train_data_path"])
    assert metrics["reward_margin"] == pytest.approx(margins.mean().item(), abs=1e-4)
    assert metrics["reward_accuracy"] == pytest.approx((margins > 0).float().mean().item())


def test_a_pair_that_does_not_fit_is_left_out_and_not_cut(tmp_path, caplog):
    config = config_of(tmp_path, "preferences", save_model(tmp_path / "base"), {"task": "reward"})
    reader = accel.DatasetReader.from_config(config["dataset_reader"] | {"sequence_length": 60})
    for_dpo = reader.load(config["train_data_path"])
    reader.set_task("reward")
    assert len(reader.load(config["train_data_path"]).lengths) == len(PAIRS) - 2
    assert "chosen_labels" in for_dpo[0]
    assert "left out 2 records with a side that is longer than `sequence_length`" in caplog.text


def test_its_export_is_a_reward_in_grpo(tmp_path, cli):
    base = save_model(tmp_path / "base")
    accel.train(config_of(tmp_path, "preferences", base, {"task": "reward"}), tmp_path / "run")
    assert cli("consolidate", tmp_path / "run", "--output", tmp_path / "judge")[0] == 0
    options = {"rewards": {str(tmp_path / "judge"): 1}, "num_generations": 3, "max_new_tokens": 4, "samples_every": 1}
    accel.train(config_of(tmp_path, "prompts", base, {"task": "grpo", **options}, max_steps=1), tmp_path / "grpo")

    samples = lines_of(tmp_path / "grpo" / "samples.jsonl")
    answered = [line for line in samples if line["completion"].strip()]
    chats = [
        chat_of(PAIRS[number // 3] | line, "completion") for number, line in enumerate(samples) if line in answered
    ]
    data = write_rows(tmp_path / "samples.jsonl", [{"messages": chat} for chat in chats])
    accel.predict(tmp_path / "run", data, tmp_path / "scores.jsonl")
    scores = [line["prediction"] for line in lines_of(tmp_path / "scores.jsonl")]
    assert len(set(scores)) > 6
    assert [line["reward"] for line in answered] == pytest.approx(scores, abs=1e-4)
