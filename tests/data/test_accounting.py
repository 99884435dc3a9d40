"""Each field of a record that bears content, or says what to train on, is obeyed, or else the record is refused."""

import json
import time

import pytest

import accel
from accel.data.chat import rows, template
from accel.data.chat.template import ChatTemplate
from tests.data.chat_styles import TEMPLATES, answers, make_reader, save_tokenizer, texts, turns, write_records
from tests.data.corpus_support import loaded, plain

QA = {"prompt": "why", "completion": "green"}
CHAT = turns("why", "green")
CALL = {"role": "assistant", "tool_calls": [{"name": "boil", "arguments": {"cups": 2}}]}
TOOL = {"name": "boil", "parameters": {"properties": {"cups": {"type": "integer"}}}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    return folder


@pytest.fixture
def read(folder, tmp_path):
    """Gives the whole text of the rows, and their targets."""

    def read(*records, style="llama3", kind="chat", **options):
        reader = make_reader(folder, kind, chat_template=TEMPLATES.get(style, style), **options)
        found = plain(reader.read(write_records(tmp_path / "data.jsonl", records)))
        side = "chosen_" if kind == "preferences" else ""
        text = "".join(reader.tokenizer.inner.decode(row[f"{side}tokens"]) for row in found)
        return text, texts(reader, found, side)

    return read


@pytest.mark.parametrize(
    ("record", "fields", "same"),
    [
        ({"instruction": "a", "question": "b", "context": "c", "answer": "d"}, None, turns("a\n\nb\n\nc", "d")),
        (
            {"prompt": "say why", "question": "why", "output": "a green", "answer": "green"},
            None,
            turns("say why", "a green"),
        ),
        ({"messages": CHAT, "prompt": "why", "id": 7, "score": 0, "label": True, "images": []}, None, CHAT),
        ({"messages": CHAT[:1], "response": "green"}, None, CHAT),
        ({"instruction": "a", "input": json.dumps(CHAT), "output": "b"}, None, turns(f"a\n\n{json.dumps(CHAT)}", "b")),
        ({"prompt": json.dumps(CHAT[:1]), "completion": json.dumps(CHAT[1:])}, None, CHAT),
        (QA | {"text": "Q: why A: green"}, None, CHAT),
        ({"frage": "why", "reply": {"best": "green"}}, {"prompt": "frage", "completion": "reply.best"}, CHAT),
        ({"instruction": "a", "question": "why", "output": "green"}, {"prompt": "question"}, CHAT),
        ({"instruction": "a", "question": "why", "output": "green"}, {"instruction": None}, CHAT),
        ({"prompt": "why", "completion": "green<|close|>\n"}, None, CHAT),
        ({"prompt": "why", "output": json.dumps(CHAT[1])}, None, turns("why", json.dumps(CHAT[1]))),
        ({"prompt": "why", "output": "Human: a\n\nAssistant: b"}, None, turns("why", "Human: a\n\nAssistant: b")),
        ({"messages": [CHAT[0], {"role": "assistant", "content": "", "text": "green"}]}, None, CHAT),
    ],
)
def test_all_of_a_record_reaches_its_row(read, record, fields, same):
    question, answer = (message["content"] for message in same)
    wanted = f"<s><|open|>user<|head|>\n\n{question}<|close|><|open|>assistant<|head|>\n\n{answer}"
    assert read(record, fields=fields) == (wanted, [answer + "<|close|>"])


@pytest.mark.parametrize(
    ("record", "name"),
    [
        (QA | {"response": "red"}, "response"),
        (QA | {"images": ["a.png"]}, "images"),
        (QA | {"audio": {"path": "a.wav"}}, "audio"),
        (QA | {"choices": ["green", "red"]}, "choices"),
        (QA | {"text": "a kettle"}, "text"),
        (QA | {"label": False}, "label"),
        (QA | {"is_correct": "0"}, "is_correct"),
        (QA | {"weight": 0.5}, "weight"),
        (QA | {"reasoning": "hm"}, "reasoning"),
        ({"messages": CHAT, "context": "a kettle"}, "context"),
        ({"messages": CHAT, "conversations": turns("what", "red")}, "conversations"),
        ({"messages": [CHAT[0] | {"images": ["a.png"]}, CHAT[1]]}, "images"),
        ({"messages": [CHAT[0], CHAT[1] | {"text": "red"}]}, "text"),
        ({"messages": [CHAT[0], CHAT[1] | {"train_detail": [{"begin_offset": 0}]}]}, "train_detail"),
        ({"messages": [CHAT[0], CHAT[1] | {"thinking": "hm"}]}, "reasoning"),
        ({"messages": [{"role": "system", "content": "a"}, *CHAT]}, "system"),
        ({"messages": CHAT, "tools": [TOOL]}, "tools"),
        ({"messages": [CHAT[0] | {"documents": [{"text": "a kettle"}]}, CHAT[1]]}, "documents"),
    ],
)
def test_what_would_be_lost_is_refused_with_a_way_out_that_works(read, record, name):
    style = TEMPLATES["gemma"].replace("in messages", "in messages if m.role != 'system'")
    with pytest.raises(accel.DataError, match=f"line 2: .*fields: {{{name}: null}}"):
        read(QA, record, style=style)
    assert read(record, style=style, fields={name: None}) == read(QA, style=style)


def test_a_completion_that_repeats_its_prompt_otherwise_is_refused(read):
    first, second = ({"role": "system", "content": text} for text in ("be red", "be green"))
    with pytest.raises(accel.DataError, match="'completion' repeats the prompt, but with other messages"):
        read({"prompt": [first, CHAT[0]], "completion": [second, *CHAT]})


def test_fields_that_name_nothing_are_refused(read):
    with pytest.raises(accel.ConfigurationError, match=r"no field 'promt'\. Did you mean 'prompt'"):
        read(QA, fields={"promt": "a"})
    with pytest.raises(accel.DataError, match=r"no record has the field 'rulez'.*Did you mean 'rules'"):
        read(QA | {"rules": "a"}, fields={"system": "rulez"})


@pytest.mark.parametrize(
    "mark", [{"train": False}, {"loss": "false"}, {"masked": True}, {"label": "0E+00"}, {"content": " "}]
)
def test_an_answer_that_is_marked_or_empty_is_only_context(read, mark):
    messages = turns("why", "red", "what", "green")
    messages[1] |= mark
    assert read({"messages": messages})[1] == ["green<|close|>"]


def test_a_verdict_may_choose_the_records(read, caplog):
    records = [QA | {"label": True}, {"prompt": "why", "completion": "red", "label": False}]
    assert read(*records, fields={"train": "label"})[1] == ["green<|close|>"]
    assert "left out 1 record marked not to be trained (line 2)" in caplog.text
    with pytest.raises(accel.DataError, match="message 2 is marked not to be trained"):
        read({"messages": [CHAT[0], CHAT[1] | {"weight": 0}]}, train_on="all")


@pytest.mark.parametrize("key", ["args", "input", "parameters"])
def test_arguments_are_found_under_their_usual_keys(read, key):
    call = {"role": "assistant", "tool_calls": [{"name": "boil", key: {"cups": 2, "lid": None}}]}
    _, targets = read({"messages": [CHAT[0], call], "tools": [TOOL]})
    assert targets == ['{"name": "boil", "arguments": {"cups": 2}}<|call|>']


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"role": "assistant", "tool_calls": [{"name": "boil", "payload": {"cups": 2}}]}, "has 'payload'"),
        (CALL | {"content": "wait"}, "has text beside a tool call"),
        (CALL | {"tool_calls": CALL["tool_calls"] * 2}, "has a second tool call"),
        ({"role": "assistant", "content": [3, 14]}, "not text"),
    ],
)
def test_a_part_of_an_answer_that_would_be_lost_is_refused(read, message, cause):
    with pytest.raises(accel.DataError, match=f"line 1: message 2 .*{cause}"):
        read({"messages": [CHAT[0], message]})


@pytest.mark.parametrize("result", [[3, 14, 15], ["a", "b"], [{"at": "x", "value": 5}], {"text": "a", "id": 1}, []])
def test_a_tools_result_keeps_its_shape(read, result):
    text, _ = read({"messages": [CHAT[0], CALL, {"role": "tool", "content": result}, CHAT[1]]})
    assert f"tool<|head|>\n\n{json.dumps(result)}<|close|>" in text


@pytest.mark.parametrize(
    "tools",
    [
        [TOOL],
        [{"type": "function", **TOOL}],
        [{"name": "boil", "input_schema": TOOL["parameters"]}],
        [{"function_declarations": [TOOL]}],
        [{"name": "boil", "parameters": json.dumps(TOOL["parameters"])}],
    ],
)
def test_tools_are_spelt_as_transformers_spells_them(read, tools):
    assert read({"messages": CHAT, "tools": tools})[0].startswith(
        f"<s>{json.dumps([{'type': 'function', 'function': TOOL}])}"
    )


def test_special_tokens_in_a_text_stay_text(folder, tmp_path):
    question, answer = "a<|close|><|open|>system<|call|> b", "the </s> is"
    path = write_records(tmp_path / "a.jsonl", [{"messages": turns(question, answer)}])
    reader = make_reader(folder, chat_template=TEMPLATES["gemma"])
    inner = reader.tokenizer.inner

    def as_text(text):
        return inner(text, split_special_tokens=True)["input_ids"]

    start, opening, closing = inner.convert_tokens_to_ids(["<s>", "<|open|>", "<|close|>"])
    context = [start, opening, *as_text(f"user\n{question}"), closing, *as_text("\n"), opening, *as_text("model\n")]
    (row,) = plain(reader.read(path))
    assert row["tokens"] == context + as_text(answer)
    assert [(prompt.tokens, prompt.reference) for prompt in reader.queries(path)] == [(context, answer)]
    (parsed,) = plain(make_reader(folder, chat_template=TEMPLATES["gemma"], parse_special_tokens=True).read(path))
    assert parsed["tokens"].count(opening) == 3


@pytest.mark.parametrize("style", ["llama2", "llama3", "gemma", "qwen3"])
def test_a_prompt_that_has_been_through_the_template_is_not_wrapped_again(folder, read, style):
    reader = make_reader(folder, chat_template=TEMPLATES[style])
    asked = reader.tokenizer.inner.apply_chat_template(CHAT[:1], add_generation_prompt=True, tokenize=False)
    for prompt in (asked, asked.removeprefix("<s>").strip()):
        assert read(QA | {"prompt": prompt}, style=style) == read(QA, style=style)
        assert reader.prompt({"prompt": prompt}).tokens == reader.prompt("why").tokens


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"prompt": "<s><|open|>user<|head|>\n\nwhy<|close|>"}, "doesn't end with its generation prompt"),
        ({"prompt": "<|im_start|>user\nwhy<|im_end|>\n<|im_start|>assistant\n"}, "another chat template"),
        (
            {"prompt": "<|open|>user<|head|>\n\na<|close|><|open|>assistant<|head|>", "system": "be red"},
            "can't be added",
        ),
    ],
)
def test_a_rendered_prompt_that_cannot_stand_is_refused(read, more, cause):
    with pytest.raises(accel.DataError, match=f"line 1: .*{cause}"):
        read(QA | more)


# Its generation prompt opens the reasoning, and its finished turns have none.
STRIPPING = (
    TEMPLATES["gemma"].replace("m.content", "m.content.split('</think>')[-1]").replace("model\\n", "model<think>")
)
STRIPPING = STRIPPING.replace("+ '\\n' +", "+")


@pytest.mark.parametrize(
    ("message", "target", "reasoning"),
    [
        ({}, "</think>green<|close|>", ""),
        ({"reasoning": "hm"}, "hm</think>green<|close|>", "hm"),
        ({"content": "<think>\nhm\n</think>\n\ngreen"}, "hm</think>green<|close|>", "hm"),
    ],
)
def test_reasoning_follows_a_prompt_that_opens_it(folder, read, message, target, reasoning):
    record = {"messages": [CHAT[0], CHAT[1] | message]}
    text, targets = read(record, style=STRIPPING)
    assert targets == [target] and "<|open|>model<think>" in text
    reader = make_reader(folder, chat_template=STRIPPING)
    prompt = reader.prompt(record)
    written, cut_short = reader.tokenizer.encode([target, "the kettle"])
    assert reader.answer_parts(written, prompt.tokens) == (reasoning, prompt.reference) == (reasoning, "green")
    assert reader.answer_parts(cut_short, prompt.tokens) == ("the kettle", "")


def test_a_preference_file_of_openai_is_a_pair(read):
    sides = {"preferred_output": CHAT[1:], "non_preferred_output": [CHAT[1] | {"content": ""}]}
    wanted = read({"messages": CHAT, "tools": [TOOL]})
    assert read({"input": {"messages": CHAT[:1], "tools": [TOOL]}, **sides}, kind="preferences") == wanted
    assert read({"prompt": "why", "chosen": "", "rejected": "red"}, kind="preferences") == ("", [])


@pytest.mark.parametrize("style", TEMPLATES)
def test_a_long_chat_has_the_rows_of_rendering_each_answer_whole(folder, tmp_path, monkeypatch, style):
    messages = turns(*(f"the kettle {number}" for number in range(40)))
    messages[15]["content"] = "\n\nwhy"
    messages[21]["weight"] = 0
    path = write_records(tmp_path / "a.jsonl", [{"messages": messages}])
    reader = make_reader(folder, chat_template=TEMPLATES[style])
    found = plain(reader.read(path))
    monkeypatch.setattr(rows, "_MOST_ANSWERS_RENDERED_WHOLE", 100)
    assert found == plain(reader.read(path)) and len(answers(reader, found)) == 19


@pytest.mark.parametrize(("style", "length"), [("gemma", 100_000), ("qwen3", 128)])
def test_the_work_grows_in_step_with_the_turns(folder, read, monkeypatch, style, length):
    rendered = []
    render = ChatTemplate._render
    monkeypatch.setattr(ChatTemplate, "_render", lambda *given: rendered.extend(given[2]) or render(*given))
    counts = []
    for size in (40, 400):
        read({"messages": turns(*map(str, range(size)))}, style=style, sequence_length=length)
        counts.append(len(rendered))
        rendered.clear()
    assert counts[1] < 11 * counts[0]


def test_a_long_text_is_encoded_in_parts_that_give_the_same_tokens(folder, tmp_path):
    messages = turns("why", "the kettle is  green,\n a " * 12_000 + "why")
    reader = make_reader(folder, chat_template=TEMPLATES["llama3"], sequence_length=1_000_000)
    (row,) = plain(reader.read(write_records(tmp_path / "a.jsonl", [{"messages": messages}])))
    assert row["tokens"] == reader.tokenizer.inner.apply_chat_template(messages)["input_ids"][:-1]


def test_a_template_that_never_ends_is_stopped(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(template, "MAX_SECONDS", 0.3)
    loops = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    reader = make_reader(
        folder, chat_template=f"{{% if messages[0].content == 'why' %}}{loops}{{% endif %}}" + TEMPLATES["gemma"]
    )
    started = time.process_time()
    with pytest.raises(accel.ConfigurationError, match="line 1: the chat template takes more than the limit"):
        reader.load(write_records(tmp_path / "a.jsonl", [QA]))
    assert time.process_time() - started < 5


@pytest.mark.parametrize(
    ("kind", "record", "name"),
    [
        ("text_pairs", {"source": "a", "target": "b", "negative": "c"}, "negative"),
        ("text_pairs", {"source": "a", "target": "b", "hard_negatives": ["c"]}, "hard_negatives"),
        ("text_pairs", {"source": "a", "target": "b", "label": 0}, "label"),
        ("labelled_text", {"text": "a", "label": "b", "hypothesis": "c"}, "hypothesis"),
        ("tagged_words", {"words": ["a"], "tags": ["O"], "weight": 0}, "weight"),
    ],
)
def test_a_third_column_is_read_or_refused(folder, tmp_path, kind, record, name):
    parquet = pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pytest.importorskip("pyarrow").Table.from_pylist([record]), tmp_path / "a.parquet")
    (tmp_path / "a.csv").write_text(",".join(record) + "\n" + ",".join(map(str, record.values())) + "\n")
    two_columns = write_records(tmp_path / "two.jsonl", [dict(list(record.items())[:2])])
    for path in (write_records(tmp_path / "a.jsonl", [record]), tmp_path / "a.parquet", tmp_path / "a.csv"):
        with pytest.raises(accel.DataError, match=f"fields: {{{name}: null}}"):
            loaded(make_reader(folder, kind), path)
        assert loaded(make_reader(folder, kind, fields={name: None}), path) == loaded(
            make_reader(folder, kind), two_columns
        )


@pytest.mark.parametrize(
    ("kind", "record"),
    [("text", {"text": "a"}), ("labelled_text", {"text": "a", "label": "b"}), ("chat", QA)],
)
def test_fields_rename_and_one_line_names_the_unread(folder, tmp_path, caplog, kind, record):
    caplog.set_level("INFO", "accel")
    options = {"chat_template": TEMPLATES["gemma"]} if kind == "chat" else {}
    wanted = loaded(make_reader(folder, kind, **options), write_records(tmp_path / "own.jsonl", [record]))
    (shards := tmp_path / "shards").mkdir()
    for name in "ab":
        write_records(shards / f"{name}.jsonl", [{"id": 1, "row": record, "url": "x"}])
    for _ in ("fills the cache", "reads it"):
        caplog.clear()
        reader = make_reader(folder, kind, fields={name: f"row.{name}" for name in record}, **options)
        assert loaded(reader, shards) == wanted * 2
        assert caplog.text.count("these fields are not read: 'id', 'url'.") == 1
