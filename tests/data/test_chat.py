import csv
import datetime
import json
import string

import numpy as np
import pytest
import tokenizers
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

import accel
from accel.data.cached_reader import restore_state, stored_state, tell_of_model
from accel.models.huggingface.model import HuggingfaceModel
from tests.data.chat_styles import (
    PROSE,
    SPECIAL,
    TARGETS,
    TEMPLATES,
    answers,
    make_reader,
    save_tokenizer,
    texts,
    turns,
    write_records,
)

CHAT = turns("what is a kettle", "the kettle is green", "why", "a why")
SYSTEM = {"role": "system", "content": "be green"}
CALL = {"name": "boil", "arguments": {"cups": 2}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    save_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def readers(folder):
    return {style: make_reader(folder, chat_template=template) for style, template in TEMPLATES.items()}


@pytest.fixture
def read(tmp_path):
    def read(reader, *records):
        instances = reader.read(write_records(tmp_path / "data.jsonl", records))
        return [{key: list(map(int, value)) for key, value in instance.items()} for instance in instances]

    return read


def expected(reader, messages, target):
    def context(place):
        return reader.tokenizer.inner.apply_chat_template(messages[:place], add_generation_prompt=True)["input_ids"]

    return [(context(place), target(one)) for place, one in enumerate(messages) if one["role"] == "assistant"]


PIECES = ["the", " ", "\n", "kettle", "é", "水", "{{ x }}", "assistant\n", "<|open", "[/Q]"]
CONTENTS = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)


@pytest.mark.parametrize("style", TEMPLATES)
@given(
    exchanges=st.lists(st.tuples(CONTENTS, CONTENTS.filter(str.strip)), min_size=1, max_size=3),
    has_system=st.booleans(),
)
def test_each_answer_is_trained_on_the_context_that_inference_gives_it(readers, folder, style, exchanges, has_system):
    messages = turns(*(text for exchange in exchanges for text in exchange))
    if style == "qwen3":
        messages[1]["reasoning_content"] = "hm"
    if has_system and style != "gemma":
        messages.insert(0, SYSTEM)
    reader = readers[style]
    rows = list(reader.read(write_records(folder.parent / "random-chat.jsonl", [{"messages": messages}])))
    assert answers(reader, rows) == expected(reader, messages, TARGETS[style])


@pytest.mark.parametrize("prepend_scheme", ["first", "always"])
@pytest.mark.parametrize("style", ["llama2", "gemma", "spaced"])
def test_a_tokenizer_that_puts_a_space_before_a_text_has_the_same_contexts(tmp_path, read, style, prepend_scheme):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme)
    backend.decoder = tokenizers.decoders.Metaspace(prepend_scheme="never")
    alphabet = list(string.printable)
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(PROSE, trainer)
    hf.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>").save_pretrained(tmp_path)
    reader = make_reader(tmp_path, chat_template=TEMPLATES[style])
    assert answers(reader, read(reader, {"messages": CHAT})) == expected(reader, CHAT, TARGETS[style])


@pytest.mark.pretrained
def test_smollm2_has_its_answers_for_targets(read):
    reader = make_reader("HuggingFaceTB/SmolLM2-135M-Instruct")
    messages = turns("Hi", "\n\nHello!", "Say no", " No. ")
    rows = read(reader, {"messages": messages})
    assert answers(reader, rows) == expected(reader, messages, lambda message: message["content"] + "<|im_end|>")
    assert len(read(reader, {"messages": CHAT})) == 1
    assert reader.stop_tokens == [2]


@pytest.mark.parametrize(("style", "count"), [("llama2", 1), ("llama3", 1), ("qwen3", 2), ("spaced", 2)])
def test_a_chat_is_one_row_unless_the_tokens_of_its_turns_change(readers, read, style, count):
    assert len(read(readers[style], {"messages": CHAT})) == count


def test_train_on_and_weights_choose_the_targets(folder, readers, read):
    last, everything = (make_reader(folder, chat_template=TEMPLATES["gemma"], train_on=on) for on in ("last", "all"))
    only_last = read(last, {"messages": CHAT})
    assert texts(last, only_last) == ["a why<|close|>"]
    assert read(readers["gemma"], {"prompt": CHAT[:3], "completion": CHAT[3:]}) == only_last
    assert read(readers["gemma"], {"messages": [CHAT[0], CHAT[1] | {"weight": 0}, *CHAT[2:]]}) == only_last
    ids = everything.tokenizer.inner.apply_chat_template(CHAT)["input_ids"]
    assert read(everything, {"messages": CHAT}) == [{"tokens": ids[:-1], "labels": ids[1:]}]


@pytest.mark.parametrize(
    "call",
    [
        {"role": "assistant", "tool_calls": [{"type": "function", "function": CALL}]},
        {"role": "assistant", "content": None, "tool_calls": [{"function": CALL | {"arguments": '{"cups": 2}'}}]},
        {"from": "function_call", "value": json.dumps(CALL)},
    ],
)
def test_a_tool_call_is_a_target_and_its_result_is_not(readers, read, call):
    reader = readers["llama3"]
    record = {"messages": [CHAT[0], call, {"role": "tool", "content": "hot"}, CHAT[1]], "tools": '[{"name": "boil"}]'}
    rows = read(reader, record)
    assert texts(reader, rows) == [json.dumps(CALL) + "<|call|>", "the kettle is green<|close|>"]
    assert reader.tokenizer.inner.decode(rows[0]["tokens"]).startswith(
        '<s>[{"type": "function", "function": {"name": "boil"}}]'
    )
    assert reader.tokenizer.inner.convert_ids_to_tokens(reader.stop_tokens) == ["<|close|>", "<|call|>", "</s>"]
    with pytest.raises(accel.DataError, match="line 1: message 2 calls a tool, which the chat template leaves out"):
        read(readers["qwen3"], record)


@pytest.mark.parametrize(
    "record",
    [
        {"conversations": [{"from": "human", "value": "a\n\nb"}, {"from": "gpt", "value": "7"}]},
        {"Messages": [{"role": "User ", "content": "a\r\n\r\nb"}, {"role": "model", "content": 7, "name": None}]},
        {"messages": turns([{"type": "text", "text": "a\n"}, {"type": "text", "text": "\nb"}], ["7"])},
        {"messages": {"role": ["user", "assistant"], "content": ["a\n\nb", "7"]}},
        {"messages": None, "prompt": "a\n\nb", "completion": "7"},
        {"instruction": "a", "input": "b", "output": "7"},
        {"prompt": "a", "context": "b", "response": "7"},
        {"prompt": "a\n\nb", "input": "b", "output": "7"},
        {"instruction": "a\n\nb", "input": "", "output": 7},
    ],
)
def test_every_form_gives_the_same_row(readers, read, record):
    assert read(readers["qwen3"], record) == read(readers["qwen3"], {"messages": turns("a\n\nb", "7")})


def test_parquet_gives_the_rows_of_json_though_it_fills_in_nulls(tmp_path, readers, read):
    parquet = pytest.importorskip("pyarrow.parquet")
    call = {"role": "assistant", "tool_calls": [{"function": CALL}]}
    records = [{"messages": CHAT}, {"messages": [CHAT[0], call]}]
    parquet.write_table(pytest.importorskip("pyarrow").Table.from_pylist(records), tmp_path / "chats.parquet")
    reader = readers["llama3"]
    assert answers(reader, reader.read(str(tmp_path / "chats.parquet"))) == answers(reader, read(reader, *records))


@pytest.mark.parametrize("write", [json.dumps, repr, lambda messages: str(np.array(messages))])
def test_messages_may_stand_in_a_cell(tmp_path, readers, read, write):
    with (tmp_path / "chats.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["id", "messages"], [1, write(CHAT)]])
    reader = readers["gemma"]
    assert answers(reader, reader.read(str(tmp_path / "chats.csv"))) == expected(reader, CHAT, TARGETS["gemma"])


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"text": "a"}, "A record needs 'messages'"),
        ({"messages": "[{'role': 'user', "}, "must be a list"),
        ({"messages": [{"role": "asistant", "content": "a"}]}, "Did you mean 'assistant'"),
        ({"messages": turns("a", None)}, "message 2 of 'messages' has no 'content'"),
        ({"messages": turns([{"type": "image_url", "image_url": "a.png"}], "b")}, "not text"),
        ({"messages": [SYSTEM, *CHAT]}, "No system role"),
        ({"messages": CHAT * 501}, "the limit is 2,000"),
        ({"messages": CHAT, "chat_template_kwargs": {"chat_template": "a"}}, "can't set"),
    ],
)
def test_a_bad_record_is_named(readers, read, record, cause):
    with pytest.raises(accel.DataError, match=f"data.jsonl: line 2: .*{cause}"):
        read(readers["gemma"], {"messages": CHAT}, record)


def test_targets_that_cannot_be_told_are_refused(folder, read):
    reader = make_reader(folder, chat_template=TEMPLATES["gemma"].replace("<|open|>model", "<|open|>model:"))
    with pytest.raises(accel.DataError, match="line 1: the targets of message 2 can't be told"):
        read(reader, {"messages": CHAT})


def test_a_template_without_an_end_of_turn_gets_the_end_of_text(folder, read, caplog):
    reader = make_reader(folder, chat_template=TEMPLATES["spaced"].replace("eos_token", "'\\n'"))
    assert texts(reader, read(reader, {"messages": CHAT})) == ["the kettle is green</s>", "a why</s>"]
    assert "holds no special token" in caplog.text


def test_a_template_comes_from_a_file_or_is_asked_for(tmp_path, folder, readers, read):
    (tmp_path / "own.jinja").write_text(TEMPLATES["gemma"], encoding="utf-8-sig", newline="\r\n")
    reader = make_reader(folder, chat_template=str(tmp_path / "own.jinja"))
    assert read(reader, {"messages": CHAT}) == read(readers["gemma"], {"messages": CHAT})
    for template, cause in [(None, "has no chat template"), ("own.jinj", "no such file"), ("{% if %}", "fails")]:
        with pytest.raises(accel.ConfigurationError, match=cause):
            make_reader(folder, chat_template=template)


def test_a_run_keeps_the_date_that_its_template_wrote(folder):
    reader = make_reader(folder, chat_template="{{ strftime_now('%Y') }}" + TEMPLATES["gemma"])
    assert datetime.date.fromisoformat(reader.state_dict()["template_date"])
    reader.load_state_dict({"template_date": "1999-01-02"})
    assert reader.tokenizer.inner.decode(reader.prompt("why").tokens).startswith("1999<s>")


def test_cuts_and_rows_without_a_target_are_counted(folder, readers, read, caplog):
    (whole,) = read(readers["gemma"], {"messages": CHAT})
    room = len(whole["tokens"]) - 2
    reader = make_reader(folder, chat_template=TEMPLATES["gemma"], sequence_length=room)
    assert read(reader, {"messages": CHAT}) == [{key: value[:room] for key, value in whole.items()}]
    assert "2 tokens cut off" in caplog.text
    assert read(reader, {"messages": CHAT[:1]}, {"messages": turns("why " * room, "a")}) == []
    assert "1 record with no answer to train on (line 1)" in caplog.text
    assert "1 record in which no target fits in `sequence_length` (line 2)" in caplog.text


def test_a_chat_may_be_as_long_as_the_model_has_room_for(tmp_path, folder, read):
    hf.GPT2Config(n_positions=2000).save_pretrained(tmp_path)
    reader, later, limited = (
        make_reader(folder, chat_template=TEMPLATES["gemma"], sequence_length=n) for n in (None, None, 64)
    )
    for each in (reader, limited):
        tell_of_model(each, HuggingfaceModel.describe_inputs({"model_name": str(tmp_path), "task": "causal_lm"}))
    restore_state(later, stored_state(reader))
    assert [each.sequence_length for each in (reader, later, limited)] == [2000, 2000, 64]
    answer = "the" + " kettle" * 1500
    assert texts(reader, read(reader, {"messages": turns("why", answer)})) == [answer + "<|close|>"]
    shorter = {"model_name": str(tmp_path), "task": "causal_lm", "config": {"n_positions": 90}}
    tell_of_model(reader, HuggingfaceModel.describe_inputs(shorter))
    assert reader.sequence_length == 90


def test_a_chat_is_asked_after_its_last_question(tmp_path, readers):
    reader = readers["qwen3"]
    records = [{"messages": CHAT}, {"messages": CHAT[:3]}, {"prompt": CHAT[:3], "chosen": "a", "rejected": "b"}]
    prompts = list(reader.queries(write_records(tmp_path / "ask.jsonl", records)))
    context, answer = expected(reader, CHAT, TARGETS["qwen3"])[-1]
    assert [prompt.tokens for prompt in prompts] == [context] * 3
    assert [prompt.reference for prompt in prompts] == ["a why", None, "a"]
    assert reader.answer_text(reader.tokenizer.encode([answer + "more"])[0]) == "a why"


@pytest.fixture(scope="module")
def pairs(folder):
    return make_reader(folder, "preferences", chat_template=TEMPLATES["qwen3"])


GOOD = turns("q", "a", "r", "good")
BAD = turns("q", "a", "r", "bad")


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": GOOD[:3], "chosen": "good", "rejected": "bad"},
        {"prompt": GOOD[:3], "chosen": GOOD[3:], "rejected": BAD[3:]},
        {"chosen": GOOD, "rejected": BAD},
        {"prompt": "q", "chosen": GOOD, "rejected": BAD, "messages": GOOD},
        {"conversations": GOOD[:3], "chosen": GOOD[3], "rejected": {"from": "gpt", "value": "bad"}},
        {
            "chosen": "\n\nHuman: q\n\nAssistant: a\n\nHuman: r\n\nAssistant: good",
            "rejected": "\n\nHuman: q\n\nAssistant: a\n\nHuman: r\n\nAssistant: bad",
        },
    ],
)
def test_a_pair_is_one_row_whose_targets_follow_the_shared_prompt(pairs, read, record):
    (row,) = read(pairs, record)
    assert answers(pairs, [row], "chosen_") == expected(pairs, GOOD, TARGETS["qwen3"])[-1:]
    assert answers(pairs, [row], "rejected_") == expected(pairs, BAD, TARGETS["qwen3"])[-1:]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"chosen": "It is green.", "rejected": "It is red."}, "where the prompt ends can't be told"),
        ({"chosen": turns("q", "a"), "rejected": turns("r", "a")}, "part at message 1"),
        ({"prompt": "other", "chosen": GOOD, "rejected": BAD}, "none of its questions"),
        ({"chosen": GOOD, "rejected": turns("q", "b")}, "train_on: 'last'"),
        ({"prompt": "q", "chosen": "a", "rejected": None}, "'rejected' is empty"),
    ],
)
def test_a_bad_pair_is_named(pairs, read, record, cause):
    with pytest.raises(accel.DataError, match=f"line 1: .*{cause}"):
        read(pairs, record)


def test_a_pair_of_equal_sides_is_left_out(pairs, read, caplog):
    assert read(pairs, {"prompt": "q", "chosen": "a", "rejected": "a"}) == []
    assert "1 record whose two sides are the same" in caplog.text
