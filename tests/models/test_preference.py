"""What the reference of preference tuning is, and that it stays so."""

import copy
import math

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

import accel
from tests.models import tuning
from tests.models.tuning import LORA, PAIRS, Case, PairsReader
from tests.support import logged

with_and_without_lora = pytest.mark.parametrize("lora", [None, LORA], ids=["whole", "lora"])


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    return tuning.save_models(tmp_path_factory.mktemp("hub"))


def all_pairs():
    reader = PairsReader("preference")
    return reader.collate(list(reader.read("")))


@with_and_without_lora
def test_initial_weights_are_the_reference_also_after_a_resume(hub, tmp_path, lora):
    base = hub / "llama"
    first = Case("causal_lm", lora)
    first.train(base, tmp_path / "tuned")
    policy = tuning.plain_policy(first, base)
    tuning.plain_loop(first, base, policy)

    case = Case("preference", lora, trainer={"initial_weights": str(tmp_path / "tuned")})
    case.train(base, tmp_path / "run", max_steps=1)
    (tmp_path / "tuned").rename(tmp_path / "gone")
    case.train(base, tmp_path / "run")

    expected, _ = tuning.plain_loop(case, base, policy, reference=copy.deepcopy(policy))
    assert expected[0] == pytest.approx(math.log(2))
    assert tuning.losses_of(tmp_path / "run") == pytest.approx(expected, abs=1e-5)


@with_and_without_lora
def test_the_reference_has_no_dropout_and_the_policy_keeps_its_own(hub, lora):
    model = Case("preference", lora).build(hub / "gpt2", dropout=0.5).train()
    logits = []
    for part in filter(None, (model.reference, model.pretrained)):
        part.register_forward_hook(lambda module, inputs, output: logits.append(output.logits))
    model(**all_pairs())
    model(**all_pairs())
    assert torch.equal(logits[0], logits[2])
    assert not logits[0].requires_grad
    assert not torch.equal(logits[1], logits[3])


def test_embeddings_that_grow_under_lora_do_not_move_the_reference(hub, tmp_path):
    tokenizer = hf.AutoTokenizer.from_pretrained(hub / "llama")
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    reader = PairsReader("preference")
    reader.tokenizer = accel.Tokenizer.from_config({"type": "huggingface", "model_name": str(tmp_path / "tokenizer")})
    section = {"type": "huggingface", "model_name": str(hub / "llama"), "task": "preference", "beta": tuning.BETA}
    model = accel.Model.from_config(section | {"lora": LORA}, dataset_reader=reader)
    policy = copy.deepcopy(model.pretrained)

    tuning.train(model, "preference", tmp_path / "run")
    assert policy.model.embed_tokens.weight.requires_grad
    expected, _ = tuning.plain_loop(Case("preference"), hub / "llama", policy, reference=copy.deepcopy(policy))
    assert tuning.losses_of(tmp_path / "run") == pytest.approx(expected, abs=1e-5)


def test_metrics_are_means_over_pairs(hub, tmp_path):
    model = Case("preference").train(hub / "llama", tmp_path).model
    counts = {name: float(count) for name, count in model(**all_pairs())["counts"].items()}
    reference = tuning.load_plain(hub / "llama")
    margins = torch.tensor([tuning.margin(model.pretrained, reference, pair).item() for pair in PAIRS])
    expected = {"reward_accuracy": float((margins > 0).float().mean()), "reward_margin": float(margins.mean())}
    assert model.summarize(counts) == pytest.approx(expected, abs=1e-5)


def test_a_reader_without_pairs_is_refused(hub, tmp_path):
    with pytest.raises(
        accel.ConfigurationError, match=r"needs chosen_tokens, .* but the reader gives the fields tokens"
    ):
        tuning.train(Case("preference").build(hub / "llama"), "causal_lm", tmp_path)


def test_a_field_that_the_task_does_not_take_is_refused(hub):
    model = Case("preference").build(hub / "llama")
    batch = all_pairs() | {"weights": torch.ones(len(PAIRS))}
    for call in (lambda: model.loss_weight(batch), lambda: model(**batch)):
        with pytest.raises(accel.ConfigurationError, match=r"takes the fields chosen_tokens, .* also has weights"):
            call()


@pytest.mark.slow
@with_and_without_lora
def test_exports_leave_the_reference_out_and_stop_at_the_end_of_a_turn(hub, tmp_path, cli, lora):
    template = (
        "{% for message in messages %}{{ message.role[0] }} {{ message.content }} [MASK] {% endfor %}"
        "{% if add_generation_prompt %}a {% endif %}"
    )
    (tmp_path / "pairs.jsonl").write_text('{"prompt": "b c", "chosen": "d e", "rejected": "f"}\n' * 4)
    base = str(hub / "llama")
    tokenizer = {"type": "huggingface", "model_name": base}
    config = {
        "dataset_reader": {"type": "preferences", "tokenizer": tokenizer, "chat_template": template},
        "train_data_path": str(tmp_path / "pairs.jsonl"),
        "model": {"type": "huggingface", "model_name": base, "task": "preference", "lora": lora},
        "data_loader": {"global_batch_size": 2},
        "trainer": {"optimizer": {"type": "sgd", "lr": 0.3}, "num_epochs": 1},
    }
    accel.train(config, tmp_path / "run")
    first, second = logged(tmp_path / "run", "loss")
    assert second < first == pytest.approx(math.log(2))

    for output in ("export", "export.safetensors"):
        assert cli("consolidate", tmp_path / "run", "--output", tmp_path / output)[0] == 0
    exported, report = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "export", output_loading_info=True)
    assert not any(report.values())
    assert set(load_file(tmp_path / "export.safetensors")) == {f"pretrained.{name}" for name in exported.state_dict()}
    assert exported.generation_config.eos_token_id == [tuning.WORDS.index("[MASK]"), tuning.WORDS.index("[SEP]")]
    assert hf.AutoTokenizer.from_pretrained(tmp_path / "export").chat_template == template

    tokens = torch.tensor([[5, 6, 7]])
    torch.testing.assert_close(exported(tokens).logits, accel.load(tmp_path / "run")(tokens=tokens)["logits"])
