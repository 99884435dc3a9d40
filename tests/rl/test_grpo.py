"""GRPO on one process, against a plain loop and TRL on the same samples."""

import json
import statistics

import pytest
import torch
import transformers

import accel
from accel.models.huggingface.generation import CachingDecoder
from accel.models.huggingface.model import HuggingfaceModel
from accel.run.config import Config
from tests.rl import repeat
from tests.rl.repeat import RATE, RECORDS, ROOM, assert_as_in_plain_loop, lines_of, make_config, sampled_steps
from tests.support import assert_same_bits, logged, weights, write_rows

LOSSES = {
    f"{loss_type}{'-beta' * bool(beta)}": {"loss_type": loss_type, "beta": beta}
    for loss_type in ("dapo", "grpo", "dr_grpo")
    for beta in (0, 0.5)
}
REUSED = {"num_iterations": 3, "epsilon": 0.02, "epsilon_high": 0.04}
OPTIONS = LOSSES | {
    "reused": REUSED | {"beta": 0.5},
    "truncated": {"mask_truncated_completions": True, "scale_rewards": "batch", "temperature": 0.7, "top_k": 12},
    "unscaled": {"mask_truncated_completions": True, "scale_rewards": "none", "loss_type": "grpo", "top_p": 0.9},
    "unpacked": {"packing": False, "temperature": 1.3, "rewards": {"repeats": 2, "sometimes": 0.5}},
    "undecided": {"rewards": {"sometimes": 1}},
}


@accel.reward("sometimes")
def sometimes(completion_ids):
    return [None if ids[0] % 3 == 0 else len(ids) for ids in completion_ids]


@accel.reward("only_at_first")
def only_at_first(completions, trainer_state):
    return [0.7 if trainer_state.global_step else number for number in range(len(completions))]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return repeat.save_base(tmp_path_factory.mktemp("base"))


def load(base):
    return transformers.AutoModelForCausalLM.from_pretrained(base)


def assert_same_weights(run, policy):
    trained = weights(run)
    torch.testing.assert_close(
        {name: trained[f"pretrained.{name}"] for name in policy.state_dict()}, policy.state_dict()
    )


@pytest.mark.parametrize("name", OPTIONS)
def test_training_equals_a_plain_loop(base, tmp_path, name):
    run = tmp_path / "run"
    loader = {"max_tokens": 40} if "beta" in name else {"batch_size": 5} if name == "unpacked" else {}
    accel.train(make_config(base, tmp_path, OPTIONS[name], loader), run)
    policy = load(base)
    assert_as_in_plain_loop(run, policy, OPTIONS[name])
    assert_same_weights(run, policy)
    assert max(logged(run, "grad_norm")) > 0.01
    if name == "reused":
        assert len(logged(run, "step")) == 9 and max(logged(run, "clipped_share")) > 0 < logged(run, "kl")[-1]


@pytest.mark.slow
@pytest.mark.parametrize("name", [*LOSSES, "reused"])
def test_every_step_equals_trl(base, tmp_path, name):
    trl = pytest.importorskip("trl")
    datasets = pytest.importorskip("datasets")
    run = tmp_path / "run"
    accel.train(make_config(base, tmp_path, OPTIONS[name]), run)
    steps = sampled_steps(run)

    class OnTheseSamples(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            lines = [line for group in steps[self.state.global_step] for line in group]
            assert prompt_ids == [line["prompt_ids"] for line in lines]
            return [line["completion_ids"] for line in lines], None, None

    options = trl.GRPOConfig(
        output_dir=str(tmp_path / "trl"),
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        max_grad_norm=0,
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        num_train_epochs=1,
        per_device_train_batch_size=12,
        num_generations=4,
        max_completion_length=ROOM,
        **{"shuffle_dataset": False, **OPTIONS[name]},
    )
    peer = OnTheseSamples(str(base), repeat.repeats, options, datasets.Dataset.from_list(RECORDS))
    peer.train()
    history = [line for line in peer.state.log_history if "loss" in line]
    assert logged(run, "loss") == pytest.approx([line["loss"] for line in history], abs=1e-5)
    assert logged(run, "reward")[0] == pytest.approx(history[0]["reward"])
    assert_same_weights(run, peer.model)


def test_lora_is_its_own_reference(base, tmp_path):
    peft = pytest.importorskip("peft")
    options = {"beta": 0.5, "lora": {"r": 2, "alpha": 16, "target_modules": ["q_proj", "down_proj"]}}
    experiment = Config.load(make_config(base, tmp_path, options)).parse()
    start = experiment.build_model(experiment.build_reader(), accel.DdpAccelerator())
    assert start.reference is None
    policy = peft.inject_adapter_in_model(
        peft.LoraConfig(r=2, lora_alpha=16, target_modules=["q_proj", "down_proj"]), load(base)
    )
    policy.load_state_dict(start.pretrained.state_dict())

    accel.train(make_config(base, tmp_path, options), tmp_path / "run")
    assert_as_in_plain_loop(tmp_path / "run", policy, options)
    assert logged(tmp_path / "run", "kl")[-1] > 0


def test_a_model_with_few_positions_and_dropout(tmp_path):
    shape = {"vocab_size": 16, "n_positions": 14, "n_embd": 32, "n_layer": 2, "n_head": 4}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape, eos_token_id=1)).save_pretrained(tmp_path / "gpt2")
    repeat.make_tokenizer().save_pretrained(tmp_path / "gpt2")
    accel.train(make_config(tmp_path / "gpt2", tmp_path), tmp_path / "run")
    assert_as_in_plain_loop(tmp_path / "run", load(tmp_path / "gpt2"), {})
    lengths = [len(line["prompt_ids"] + line["completion_ids"]) for line in lines_of(tmp_path / "run/samples.jsonl")]
    assert max(lengths) == 15  # the last token needs no position
    assert accel.verify(make_config(tmp_path / "gpt2", tmp_path, {"dropout": 0.1}), steps=2)


def test_tied_groups_are_not_run_and_adam_still_steps(base, tmp_path):
    config = make_config(base, tmp_path, {"rewards": {"only_at_first": 1}}, optimizer={"type": "adam", "eps": 1e-3})
    run = tmp_path / "run"
    accel.train(config, run)
    assert logged(run, "tied_share") == [0, 1, 1] and logged(run, "tokens")[1:] == [1, 1]
    policy = load(base)
    assert_as_in_plain_loop(run, policy, {}, torch.optim.Adam(policy.parameters(), eps=1e-3))
    assert_same_weights(run, policy)


def test_a_resume_among_the_steps_on_one_set_of_samples_is_exact(base, tmp_path):
    config = make_config(base, tmp_path, REUSED, {"shuffle": True}, optimizer="adam")
    whole, run = tmp_path / "whole", tmp_path / "run"
    accel.train(config, whole)
    accel.train(config, run, {"trainer.max_steps": 4})
    with (run / "samples.jsonl").open("a") as file:  # as a crash leaves it
        file.write('{"step": 5}\n{"ste')
    accel.train(config, run, recover=True)
    assert_same_bits(run, whole)
    assert (run / "samples.jsonl").read_text() == (whole / "samples.jsonl").read_text()

    accel.train(config, run, {"trainer.max_steps": 1, "model.samples_every": 2}, force=True)
    assert not (run / "samples.jsonl").exists()


def test_a_pass_that_runs_out_of_memory_is_repeated_on_the_same_samples(base, tmp_path, monkeypatch):
    accel.train(make_config(base, tmp_path), tmp_path / "roomy")
    inputs_of = accel.DdpWrappedModel.inputs_of

    def within_memory(wrapped, microbatch):
        if len(microbatch.keys) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return inputs_of(wrapped, microbatch)

    monkeypatch.setattr(accel.DdpWrappedModel, "inputs_of", within_memory)
    accel.train(make_config(base, tmp_path), tmp_path / "run")
    assert json.loads((tmp_path / "run" / "run.json").read_text())["decisions"]["out_of_memory"]["max_tokens"]
    assert sampled_steps(tmp_path / "run") == sampled_steps(tmp_path / "roomy")
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "roomy"))


@pytest.mark.parametrize("backend", ["torch", "torch_fsdp"], ids=["in place", "by a restart"])
def test_a_wave_that_runs_out_of_memory_is_halved(base, tmp_path, monkeypatch, backend):
    accel.train(make_config(base, tmp_path), tmp_path / "roomy")
    step, most_rows = CachingDecoder.step, 5

    def within_memory(decoder, tokens):
        if len(tokens) > most_rows:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return step(decoder, tokens)

    monkeypatch.setattr(CachingDecoder, "step", within_memory)
    accel.train(make_config(base, tmp_path, backend=backend), tmp_path / "run")
    assert json.loads((tmp_path / "run" / "run.json").read_text())["decisions"]["out_of_memory"]["wave_tokens"]
    assert sampled_steps(tmp_path / "run") == sampled_steps(tmp_path / "roomy")
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "roomy"))
    most_rows = 0
    with pytest.raises(accel.DataError, match="a sample does not fit in memory even alone"):
        accel.train(make_config(base, tmp_path), tmp_path / "hopeless")


def test_the_logs_and_the_commands_of_a_run(base, tmp_path, cli):
    config = make_config(base, tmp_path, {"rewards": {"repeats": 2, "sometimes": 0.5}}, {"shuffle": True}, num_epochs=2)
    config["validation_data_path"] = held_out = write_rows(tmp_path / "held-out.jsonl", RECORDS[:4])
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    run = tmp_path / "run"
    metrics = accel.train(path, run)

    tokenizer = repeat.make_tokenizer()
    for groups, logs in zip(sampled_steps(run), lines_of(run / "steps.jsonl"), strict=True):
        lines = [line for group in groups for line in group]
        assert [line["sample"] for line in lines] == [0, 1, 2, 3] * 3
        for line in lines:
            record = RECORDS[line["record"]]
            assert line["prompt_ids"] == tokenizer(record["prompt"])["input_ids"]
            assert line["completion"] == tokenizer.decode(line["completion_ids"], skip_special_tokens=True)
            (first,), (second,) = (
                repeat.repeats([line["completion"]], [record["word"]]),
                sometimes([line["completion_ids"]]),
            )
            assert line["reward"] == pytest.approx(2 * first + 0.5 * (second or 0))
        assert logs["reward"] == pytest.approx(statistics.mean(line["reward"] for line in lines))
        assert logs["sometimes"] == pytest.approx(
            statistics.mean(filter(None, (e["rewards"]["sometimes"] for e in lines)))
        )
        assert logs["completion_length"] == pytest.approx(statistics.mean(len(e["completion_ids"]) for e in lines))

    rewards = [json.loads((run / f"metrics_epoch_{epoch}.json").read_text())["validation_reward"] for epoch in (0, 1)]
    assert metrics["best_validation_reward"] == max(rewards) != min(rewards)
    assert accel.evaluate(run, held_out)["reward"] == pytest.approx(max(rewards))
    assert accel.verify(config, {"model.beta": 0.5, "model.loss_type": "grpo", "model.num_iterations": 2})

    status, out, _ = cli("preview", path, "-n", 1)
    assert status == 0 and RECORDS[0]["prompt"] in out
    assert cli("train", path, "-s", tmp_path / "unused", "--dry-run")[0] == 0

    # What needs only the weights doesn't need the rewards.
    (run / "config.json").write_text((run / "config.json").read_text().replace('"sometimes"', '"gone"'))
    assert isinstance(accel.load(run), HuggingfaceModel)
    assert cli("consolidate", run, "--output", tmp_path / "export")[0] == 0
    assert cli("predict", run, held_out, "--max-new-tokens", 3, "--output", tmp_path / "answers.jsonl")[0] == 0
    prompt = tokenizer(RECORDS[0]["prompt"], return_tensors="pt")["input_ids"]
    answer = load(tmp_path / "export").generate(prompt, max_new_tokens=3, do_sample=False)[0, prompt.shape[1] :]
    assert lines_of(tmp_path / "answers.jsonl")[0]["prediction"] == tokenizer.decode(answer, skip_special_tokens=True)


@accel.TrainerCallback.register("stop_when_learnt")
class StopWhenLearnt(accel.TrainerCallback):
    def on_batch(self, trainer, **kwargs):
        if trainer.progress.step % 10 == 0 and statistics.mean(logged(trainer.folder.path, "reward")[-10:]) > 0.8:
            trainer.request_stop()


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_it_learns_to_repeat_a_word(base, tmp_path):
    model = {"num_generations": 8, "samples_every": None}
    settings = {"optimizer": {"type": "adamw", "lr": 3e-3, "weight_decay": 0}, "grad_norm": 1.0}
    settings["callbacks"] = ["stop_when_learnt"]
    config = make_config(base, tmp_path, model, {"global_batch_size": 8}, records=repeat.make_records(2400), **settings)
    accel.train(config, tmp_path / "run")
    rewards = logged(tmp_path / "run", "reward")
    assert len(rewards) <= 300 and statistics.mean(rewards[:10]) < 0.2 and statistics.mean(rewards[-10:]) > 0.8
