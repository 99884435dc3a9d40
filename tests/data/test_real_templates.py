"""Each chat template that the installed TRL brings gives exact targets, or a refusal that is true."""

import importlib.util
import json
import re
from pathlib import Path

import pytest

import accel
from tests.data.chat_styles import answers, make_reader, save_tokenizer, turns, write_records
from tests.data.corpus_support import plain

pytestmark = pytest.mark.slow

TRL = importlib.util.find_spec("trl")
FILES = sorted(Path(TRL.origin).parent.glob("chat_templates/*.jinja")) if TRL else []
MARKERS = re.compile(r"<[|\uff5c][^<>|\uff5c\s'\"]+[|\uff5c]>|<\|[a-z_]+>|<[a-z_]+\|>|\[/?[A-Z_]{4,}\]|<\w+_of_\w+>")
SWITCHES = [{}, {"enable_thinking": True}, {"thinking": True}]

CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "Tells of rain.", "parameters": CITY}}]
ASKED = turns("Is it wet?")
RESULT = {"role": "tool", "name": "forecast", "tool_call_id": "call00000", "content": "drizzle"}


def calling(*cities, text=""):
    calls = [{"name": "forecast", "arguments": {"city": city}} for city in cities]
    listed = [{"id": f"call0000{place}", "type": "function", "function": call} for place, call in enumerate(calls)]
    return {"role": "assistant", "content": text, "tool_calls": listed}


def saying(text, **more):
    return {"role": "assistant", "content": text, **more}


# The messages, and for each answer the texts that its targets must hold.
CHATS = {
    "plain": (turns("Is it wet?", "Soaked.", "And now?", "Drying."), [["Soaked."], ["Drying."]]),
    "system": ([{"role": "system", "content": "Be terse."}, *ASKED, saying("Soaked.")], [["Soaked."]]),
    "reasoning": ([*ASKED, saying("Soaked.", reasoning_content="Look out.")], [["Look out.", "Soaked."]]),
    "inline": ([*ASKED, saying("<think>\nLook out.\n</think>\n\nSoaked.")], [["Look out.", "Soaked."]]),
    "call": ([*ASKED, calling("Bergen"), RESULT, saying("Soaked.")], [["Bergen"], ["Soaked."]]),
    "two calls": ([*ASKED, calling("Bergen", "Quito")], [["Bergen", "Quito"]]),
    "text and call": ([*ASKED, calling("Bergen", text="Wait.")], [["Wait.", "Bergen"]]),
}


def spellings(messages):
    """As they are, with each content as parts, and with arguments as JSON text."""
    yield messages
    yield [one | {"content": [{"type": "text", "text": one["content"]}]} for one in messages]
    yield json.loads(re.sub(r'\{"city": "\w+"\}', lambda found: json.dumps(found[0]), json.dumps(messages)))


def renderings(tokenizer, messages, tools, **options):
    """All that transformers makes of the messages, with thinking on or off."""
    texts = []
    for spelling in spellings(messages):
        for switch in SWITCHES:
            try:
                texts.append(tokenizer.apply_chat_template(spelling, tools=tools, tokenize=False, **switch, **options))
            except Exception:
                break
    return texts


def check_chat(reader, path, name):
    tokenizer = reader.tokenizer.inner
    messages, wanted = CHATS[name]
    tools = TOOLS if "call" in name else None
    write_records(path, [{"messages": messages, "tools": tools}])
    try:
        found = answers(reader, reader.read(str(path)))
    except accel.DataError:
        assert name not in ("plain", "inline")
        parts = [part for some in wanted for part in some] + [one["content"] for one in messages]
        parts += ["Tells of rain."] if tools else []
        assert not any(all(part in text for part in parts) for text in renderings(tokenizer, messages, tools))
        return

    places = [place for place, one in enumerate(messages) if one["role"] == "assistant"]
    stops = tokenizer.convert_ids_to_tokens(reader.stop_tokens)
    for place, parts, (context_ids, target) in zip(places, wanted, found, strict=True):
        context = tokenizer.decode(context_ids)
        assert context in renderings(tokenizer, messages[:place], tools, add_generation_prompt=True)
        assert [target.count(part) for part in parts] == [1] * len(parts)
        assert target.endswith(tuple(stops)) and sum(map(target.count, stops)) == 1
        # Where the template's own text goes on from the context and has all of the answer, the targets are that text.
        finished = renderings(tokenizer, messages[: place + 1], tools)
        own = [text[len(context) :] for text in finished if text.startswith(context)]
        own = [text for text in own if all(part in text for part in parts)]
        body = next(target.removesuffix(stop) for stop in stops if target.endswith(stop))
        assert name == "inline" or not own or any(text.startswith(body) for text in own)

    prompt = reader.prompt({"messages": messages, "tools": tools})
    context_ids, target = next(pair for pair in reversed(found) if pair[0] == prompt.tokens)
    reasoning, text = reader.answer_parts(reader.tokenizer.encode([target])[0], context_ids)
    assert text == prompt.reference
    if not tools:
        assert [*filter(None, [reasoning]), text] == wanted[-1]


@pytest.mark.parametrize("file", [file for file in FILES if "_training" not in file.name], ids=lambda file: file.stem)
def test_a_template_gives_exact_targets_or_a_true_refusal(tmp_path, file):
    template = file.read_text()
    tokenizer = save_tokenizer(tmp_path, template)
    tokenizer.add_tokens(sorted(set(MARKERS.findall(template))), special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    reader = make_reader(tmp_path, sequence_length=20_000)
    for name in CHATS:
        check_chat(reader, tmp_path / "chat.jsonl", name)

    def rows_of(prompt):
        return plain(reader.read(write_records(tmp_path / "chat.jsonl", [{"prompt": prompt, "completion": "Soaked."}])))

    def count_special(prompt):
        return sum(token in tokenizer.added_tokens_decoder for token in rows_of(prompt)[0]["tokens"])

    assert rows_of(tokenizer.decode(reader.prompt("Wet?").tokens)) == rows_of("Wet?")
    assert count_special(" ".join(["Say", *MARKERS.findall(template), "now"])) == count_special("Say now")
