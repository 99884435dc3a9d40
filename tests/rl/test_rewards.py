"""The reader of prompts, and what rewards are given and may return."""

import asyncio
import csv
import json
import math
import sys

import numpy as np
import pytest
import torch
import transformers

import accel
from accel.data.order import ExampleKey
from accel.data.rollouts import Group, Sample, TrainerState
from accel.models.rewards import exact_match, find_reward, score_groups
from tests.rl import repeat
from tests.rl.repeat import RECORDS, lines_of, make_config
from tests.support import write_rows

TEMPLATE = (
    "{% for message in messages %}{{ 'please' if message.role == 'user' else 'now' }} {{ message.content }} <end> "
    "{% endfor %}{% if add_generation_prompt %}now {% endif %}"
)
QUESTION = [{"role": "user", "content": "say lamp"}]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return repeat.save_base(tmp_path_factory.mktemp("base"))


def make_reader(base, **options):
    tokenizer = {"type": "huggingface", "model_name": str(base)}
    return accel.DatasetReader.from_config({"type": "prompts", "tokenizer": tokenizer, **options})


def instances_of(reader, path):
    dataset = reader.load(str(path))
    return [dataset[index] for index in range(len(dataset.lengths))]


def scores_of(function, base, folder, records, **options):
    reader = make_reader(base, **options)
    samples = [Sample([5, 1], True, 0, [], "lamp"), Sample([4, 4], False, 0, [], "stone stone")]
    prompts = instances_of(reader, write_rows(folder / "prompts.jsonl", records))
    groups = [Group(ExampleKey(0, place), prompt, samples) for place, prompt in enumerate(prompts)]
    return score_groups({"mine": function}, groups, reader, TrainerState(7, 9), seed=0)


# The reader.


@pytest.mark.parametrize("options", [{}, {"max_instances": 9}], ids=["cached", "uncached"])
def test_all_other_fields_reach_the_rewards_as_they_are(base, tmp_path, options):
    fields = {"tokens": 2**40, "Tests": [{"é": None, "b": 0.1}], "place": "\U0001f600\n", "context": "x"}
    records = [{"prompt": ""}, {"prompt": "say " * 9}, {"prompt": "say lamp", **fields}, {"prompt": "now", "more": 1}]
    calls = []

    def mine(**arguments):
        calls.append(json.loads(json.dumps(arguments, default=repr)))
        arguments["completion_ids"][0].clear()
        return [0, 1]

    scores_of(mine, base, tmp_path, records, sequence_length=8, **options)
    expected = {"prompts": ["say lamp"] * 2, "completions": ["lamp", "stone stone"], "more": [None] * 2}
    expected |= {name: [value] * 2 for name, value in fields.items()}
    assert {name: calls[0][name] for name in expected} == expected
    assert (calls[1]["more"], calls[1]["completion_ids"]) == ([1, 1], [[5, 1], [4, 4]])
    first = instances_of(make_reader(base, sequence_length=8, **options), tmp_path / "prompts.jsonl")[0]
    assert (first["record"], first["place"]) == (2, f"{tmp_path / 'prompts.jsonl'}: line 3")


def test_a_template_makes_a_message_of_a_text_and_rewards_get_the_form_that_was_given(base, tmp_path):
    answered = [*QUESTION, {"role": "assistant", "content": "lamp"}]
    records = [{"prompt": "say lamp", "answer": "lamp"}, {"prompt": QUESTION, "answer": "lamp"}, {"messages": answered}]
    calls = []
    scores_of(lambda **given: calls.append(given) or [0, 0], base, tmp_path, records, chat_template=TEMPLATE)
    assert [call["prompts"][0] for call in calls] == ["say lamp", QUESTION, QUESTION]
    assert [call["completions"][0] for call in calls] == ["lamp", answered[1:], answered[1:]]
    assert [exact_match(call["completions"], call["answer"]) for call in calls] == [[1, 0]] * 3

    reader, path = make_reader(base, chat_template=TEMPLATE), tmp_path / "prompts.jsonl"
    ids = repeat.make_tokenizer(TEMPLATE).apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    assert [instance["tokens"].tolist() for instance in instances_of(reader, path)] == [ids] * 3
    assert [(query.tokens, query.reference) for query in reader.queries(str(path))] == [(ids, "lamp")] * 3


def test_a_spreadsheet_with_its_own_names(base, tmp_path):
    with open(tmp_path / "sheet.csv", "w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["Frage", "Antwort", "Notiz"], ["say lamp", "lamp", "x"]])
    reader = make_reader(base, fields={"prompt": "Frage", "answer": "Antwort", "notiz": None})
    (instance,) = instances_of(reader, tmp_path / "sheet.csv")
    assert (instance["prompt"], instance["fields"]["answer"]) == ("say lamp", "lamp")
    assert "Notiz" not in instance["fields"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"question": "say lamp"}, "line 1: has only 'question'. A record needs 'prompt'"),
        ({"prompt": QUESTION}, "line 1: its prompt is a list of messages, and the tokenizer has no chat template"),
        ({"prompt": "say", "image": "a.png"}, "line 1: has 'image'"),
    ],
)
def test_a_record_that_is_no_prompt_is_refused(base, tmp_path, record, message):
    with pytest.raises(accel.DataError, match=message):
        instances_of(make_reader(base), write_rows(tmp_path / "prompts.jsonl", [record]))


# Rewards.


def test_exact_match():
    completions = [" 42\n", "<think>41</think> b", "4", "", "x"]
    assert exact_match(completions, [42.0, ["a", "b"], 42, None, ""]) == [1, 1, 0, None, None]


def test_rewards_that_are_written_for_trl(base, tmp_path):
    started = []

    async def waits_for_the_other_group(prompts, completions, trainer_state, log_metric, log_extra, **fields):
        started.append(prompts[0])
        async with asyncio.timeout(30):
            while len(started) < 2:
                await asyncio.sleep(0)
        log_metric("calls", 1)
        log_extra("seen", completions)
        return np.array([trainer_state.global_step, trainer_state.max_steps])

    expected = {"rewards": {"mine": [7, 9]}, "metrics": [["calls", 1]], "columns": {"seen": ["lamp", "stone stone"]}}
    assert scores_of(waits_for_the_other_group, base, tmp_path, RECORDS[:2]) == [expected] * 2
    mixed = scores_of(lambda completions: [torch.tensor(0.5), None], base, tmp_path, RECORDS[:1])
    assert mixed[0]["rewards"] == {"mine": [0.5, None]}
    assert find_reward("tests.rl.repeat.repeats") is repeat.repeats


async def leaves(completions):
    sys.exit(3)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda completions: [1], "returned 1 values for 2 completions"),
        (lambda completions: 1.0, "returned 1.0 for 2 completions"),
        (lambda completions: [0, math.nan], "returned NaN for sample 1"),
        (lambda completions: torch.tensor([math.inf, 0]), "returned inf for sample 0"),
        (lambda completions: ["1", 0], "returned '1' for sample 0"),
        (lambda completions: {}["key"], r"raised KeyError: 'key' \(at .*test_rewards.py, line"),
        (leaves, "raised SystemExit: 3"),
        (lambda completions, words: [0, 0], "needs the field 'words', which this record lacks. Did you mean 'word'"),
    ],
)
def test_a_faulty_reward_is_named_with_the_record(base, tmp_path, function, message):
    with pytest.raises(accel.AccelError, match=f"prompts.jsonl: line 1: .*the reward 'mine' {message}"):
        scores_of(function, base, tmp_path, RECORDS[:1])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"rewards": {"repeat": 1}}, "model.rewards: no reward is named 'repeat', and no folder. Did you mean"),
        ({"rewards": {"BASE": 1}}, "is not a sequence classifier with one label"),
        ({"rewards": {}}, "model.rewards"),
        ({"num_generations": 1}, "model.num_generations"),
        ({"temperature": 0}, "model.temperature"),
    ],
)
def test_a_bad_config_is_refused_before_the_folder_is_used(base, tmp_path, model, message):
    model = json.loads(json.dumps(model).replace("BASE", str(base)))
    with pytest.raises(accel.ConfigurationError, match=message):
        accel.train(make_config(base, tmp_path, model), tmp_path / "run")
    assert not (tmp_path / "run" / "config.json").exists()


@pytest.mark.parametrize("template", [TEMPLATE, None], ids=["template", "plain"])
def test_a_reward_model_scores_as_in_transformers(base, tmp_path, template):
    kind = transformers.LlamaForSequenceClassification
    template = template and "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}" + template
    judge = repeat.save_base(tmp_path / "judge", kind, template, num_labels=1, pad_token_id=0 if template else None)
    tools = [{"type": "function", "function": {"name": "lamp", "parameters": {}}}]
    records = [RECORDS[0] | {"system": "quietly", "tools": tools}, *RECORDS[1:]]
    config = make_config(base, tmp_path, {"rewards": {str(judge): 2}}, records=records, max_steps=1)
    accel.train(config, tmp_path / "run")

    model, tokenizer = kind.from_pretrained(judge), repeat.make_tokenizer(template)
    for line in lines_of(tmp_path / "run" / "samples.jsonl"):
        prompt = RECORDS[line["record"]]["prompt"]
        chat = [{"role": "user", "content": prompt}, {"role": "assistant", "content": line["completion"]}]
        chat = chat if line["record"] else [{"role": "system", "content": "quietly"}, *chat]
        options = {"tools": None if line["record"] else tools, "tokenize": False}
        text = tokenizer.apply_chat_template(chat, **options) if template else prompt + line["completion"]
        score = model(torch.tensor([tokenizer(text)["input_ids"]])).logits.item()
        assert line["reward"] == pytest.approx(2 * score, abs=1e-5)


def test_a_text_too_long_for_a_reward_model_is_not_cut(base, tmp_path):
    kind = transformers.LlamaForSequenceClassification
    judge = repeat.save_base(tmp_path / "judge", kind, num_labels=1, max_position_embeddings=1)
    with pytest.raises(accel.TrainingError, match="the reward model takes 1"):
        accel.train(make_config(base, tmp_path, {"rewards": {str(judge): 1}}, max_steps=1), tmp_path / "run")


def test_a_changed_reward_model_is_refused_by_its_run_and_taken_by_a_fork(base, tmp_path):
    kind = transformers.LlamaForSequenceClassification
    judge = repeat.save_base(tmp_path / "judge.v1", kind, num_labels=1)
    config, run, fork = make_config(base, tmp_path, {"rewards": {str(judge): 1}}), tmp_path / "run", tmp_path / "fork"
    accel.train(config, run, {"trainer.max_steps": 1})
    (judge / "README.md").write_text("This changes no score.")
    accel.evaluate(run, config["train_data_path"])

    other = kind.from_pretrained(judge)
    other.score.weight.data.neg_()
    other.save_pretrained(judge)
    refusal = "judge.v1 is not the reward model that this run began with: .*model.safetensors"
    with pytest.raises(accel.ConfigurationError, match=refusal):
        accel.train(config, run, recover=True)
    with pytest.raises(accel.ConfigurationError, match=refusal):
        accel.evaluate(run, config["train_data_path"])
    accel.train(config, fork, {"trainer.max_steps": 2}, fork_from=run)
    assert accel.train(config, fork, recover=True)["training_reward"]
