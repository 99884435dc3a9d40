"""`evaluate` and `predict` on each way of dividing a model give what transformers, or one process, does."""

import json
from functools import partial

import pytest
import torch

import accel
from accel.common.ranks import Ranks
from accel.run import trained
from tests.experiment.test_predict import LABELLED, PAIRS, SMALL
from tests.experiment.tiny_runs import (
    CHATS,
    TEXTS,
    config_for,
    exported,
    greedy_reply,
    huggingface_config,
    read_records,
    write_records,
)
from tests.groups import RankGroup
from tests.support import DEVICE, TWO_RANK_LAYOUTS, on_ranks

on_two = RankGroup(2)
on_four = RankGroup(4)

NEW_TOKENS = 6
CHAT_RECORDS = [{"messages": chat} for chat in CHATS]
PREFERENCES = [
    {"prompt": chat[:1], "chosen": chat[1:], "rejected": [{"role": "assistant", "content": "dull"}]} for chat in CHATS
]
TAGGED = [{"words": text.split() * (1 + 3 * (text == TEXTS[1])), "tags": []} for text in TEXTS]
TAGGED = [record | {"tags": ["B-X" if word == "was" else "O" for word in record["words"]]} for record in TAGGED]
PLAIN_TEXTS = [{"text": text} for text in TEXTS]

JOBS = {
    "chat": ("llama", "causal_lm", {"type": "chat"}, CHAT_RECORDS, {}),
    "experts": ("mixtral", "causal_lm", {"type": "chat"}, CHAT_RECORDS, {"lora": {"r": 2}, "frozen_dtype": "bfloat16"}),
    "preference": ("llama", "preference", {"type": "preferences"}, PREFERENCES, {}),
    "seq2seq": ("bart", "seq2seq", {"type": "text_pairs", "target_length": 32}, PAIRS, {}),
    "labels": ("bert", "sequence_classification", {"type": "labelled_text"}, LABELLED, {}),
    "tags": ("bert", "token_classification", {"type": "tagged_words", "sequence_length": 8}, TAGGED, {}),
    "masks": ("bert", "masked_lm", {"type": "masked_text"}, PLAIN_TEXTS, {}),
    "embedding": ("bert", "embedding", {"type": "text_pairs"}, PAIRS, {}),
}
GENERATING = ("chat", "experts", "preference", "seq2seq")
LAYOUTS = TWO_RANK_LAYOUTS | {"mesh_experts": {"type": "mesh", "expert_parallel": 2}}


def config_of(name, folder):
    if name == "built_in":
        reader = {"type": "text", "mode": "paragraphs", "sequence_length": 32}
        return config_for(folder, {"type": "transformer_lm", **SMALL}, reader, PLAIN_TEXTS)
    model_type, task, reader, records, options = JOBS[name]
    config = huggingface_config(folder, model_type, task.replace("preference", "causal_lm"), reader, records, **options)
    config["model"]["task"] = task
    return config


def results(folder, name, accelerator, count=7):
    """Seven records make three batches, so that a rank has none in the last round."""
    data = folder / f"first-{count}.jsonl"
    Ranks().on_first(lambda: write_records(data, read_records(folder / "train.jsonl")[:count]))
    options = {"max_new_tokens": 3, "device": DEVICE, "accelerator": accelerator}
    accel.predict(folder / "run", data, folder / "out.jsonl", **options)
    metrics = accel.evaluate(folder / "run", str(data), generate=name in GENERATING, **options)
    return read_records(folder / "out.jsonl"), metrics


def train(folder, name, job):
    config = Ranks().on_first(lambda: config_of(name, folder))
    accel.train(config | {"distributed": {"device": DEVICE}}, folder / "run", {"trainer.max_steps": 1})


def assert_same(found, expected):
    (lines, metrics), (expected_lines, expected_metrics) = found, expected
    assert metrics == pytest.approx(expected_metrics, rel=1e-5, abs=1e-6)
    for line, expected_line in zip(lines, expected_lines, strict=True):
        assert line.keys() == expected_line.keys()
        for key, value in expected_line.items():
            assert line[key] == pytest.approx(value, abs=1e-5)


def compare(job, folder, name, layouts):
    """The whole model on each process is compared with transformers in `test_predict.py`."""
    train(folder, name, job)
    expected = results(folder, name, "torch")
    for layout in layouts:
        assert_same(results(folder, name, layout), expected)


@pytest.mark.slow
@on_two.tests(
    {
        "chat": {"name": "chat", "layouts": TWO_RANK_LAYOUTS.keys() - {"torch"}},
        "built_in": {"name": "built_in", "layouts": ["torch_fsdp", "fairscale_fsdp"]},
        "experts": {"name": "experts", "layouts": ["mesh_experts", "pipeline"]},
        "preference": {"name": "preference", "layouts": ["pipeline"]},
        **{name: {"name": name, "layouts": ["torch_fsdp"]} for name in ("seq2seq", "tags", "masks", "embedding")},
        "labels": {"name": "labels", "layouts": ["fairscale_fsdp", "pipeline"]},
    }
)
def test_each_task_gives_the_whole_models_results(job, folder, name, layouts):
    compare(job, folder, name, [LAYOUTS[layout] for layout in sorted(layouts)])


@pytest.mark.slow
@on_four.test
def test_meshes_give_the_whole_models_results(job, folder):
    meshes = [{"type": "mesh", "tensor_parallel": 2}, {"type": "mesh", "pipeline_parallel": 2}]  # each with two shards
    compare(job, folder, "chat", meshes)


def answer_on_shards(folder, data, job):
    """Return how much of the model a rank holds, without a backend named and with too little memory for all of it."""
    shares = []
    load_run_weights = trained.load_run_weights

    def note_share(run, model, wrapped):
        shares.append(sum(shard.view().nbytes for shard in wrapped.shards()) / wrapped.catalog().nbytes)
        load_run_weights(run, model, wrapped)

    trained.load_run_weights = note_share
    options = {"max_new_tokens": NEW_TOKENS, "device": DEVICE, "batch_size": 1}
    accel.predict(folder / "run", data, folder / "whole.jsonl", **options)
    trained.least_free_memory = lambda device: 1000
    accel.predict(folder / "run", data, folder / "sharded.jsonl", **options)
    one = write_records(folder / f"one-{job.rank}.jsonl", CHAT_RECORDS[:1])
    return shares, accel.evaluate(folder / "run", one, {"data_loader.batch_size": None}, DEVICE)


def test_a_model_that_does_not_fit_is_sharded_and_answers_as_in_transformers(tmp_path):
    config = config_of("chat", tmp_path)
    records = [
        {"messages": [chat[0], {"role": "assistant", "content": "good " * (1 + 3 * (" good" in chat[0]["content"]))}]}
        for chat in CHATS
    ]
    data = write_records(tmp_path / "train.jsonl", records)
    learning = {"trainer.optimizer": {"type": "adam", "lr": 0.01}, "trainer.max_steps": 40}
    accel.train(config, tmp_path / "run", learning | {"trainer.checkpointer.save_completed_epochs": False})
    with torch.no_grad():
        model, tokenizer = exported(tmp_path / "run", "causal_lm")
        expected = [greedy_reply(model, tokenizer, chat[:1], NEW_TOKENS) for chat in CHATS[:5]]
    assert len({len(answer.split()) for answer in expected}) > 1  # so the ranks' answers end at different times

    data = write_records(tmp_path / "five.jsonl", records[:5])
    alone = accel.evaluate(tmp_path / "run", write_records(tmp_path / "one.jsonl", CHAT_RECORDS[:1]), device=DEVICE)
    for shares, metrics in on_ranks(partial(answer_on_shards, tmp_path, data)):
        assert shares == pytest.approx([1, 0.5, 0.5], abs=0.01)
        assert metrics == pytest.approx(alone, rel=1e-5)  # of one row, so that a rank has none
    for name in ("whole", "sharded"):
        assert [line["prediction"] for line in read_records(tmp_path / f"{name}.jsonl")] == expected


def test_the_commands_take_a_name_or_a_section(tmp_path, cli):
    accel.train(config_for(tmp_path, {"type": "text_classifier", **SMALL}, "labelled_text", LABELLED), tmp_path / "run")
    evaluate = partial(cli, "evaluate", tmp_path / "run", tmp_path / "train.jsonl", "--device", DEVICE)
    expected = json.loads(evaluate()[1])
    for backend in ("torch_fsdp", "{type: 'torch_fsdp', reshard_after_forward: false}"):
        assert json.loads(evaluate("--accelerator", backend)[1]) == pytest.approx(expected, rel=1e-5)

    status, _, message = evaluate("--accelerator", "torch-fsdp")
    assert status == 2 and "Did you mean 'torch_fsdp'?" in message
    status, _, message = evaluate("--accelerator", "{type: 'mesh', tensor_parallel: 2}")
    assert status == 2 and "must divide the number of processes (1)" in message
