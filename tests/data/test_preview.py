import json

import pytest

from tests.data.chat_styles import TEMPLATES, reader_config, save_tokenizer, turns
from tests.support import ROWS, make_config, write_config


@pytest.fixture
def preview(tmp_path, cli):
    def preview(reader, records, *words, **loader):
        config = make_config(tmp_path, loader=loader, rows=records) | {"dataset_reader": reader}
        (tmp_path / "config.json").write_text(json.dumps(config))
        status, out, err = cli("preview", tmp_path / "config.json", *words)
        assert status == 0, err
        return out

    return preview


@pytest.mark.parametrize("streaming", [False, True])
def test_a_chat_has_its_targets_marked_and_its_text_stays_text(tmp_path, preview, streaming):
    save_tokenizer(tmp_path / "tokenizer", TEMPLATES["gemma"])
    records = [{"messages": turns("[/red] :smile: \x1b[2J ⟦", "green")}, {"messages": turns("unanswered")}]
    out = preview(reader_config(tmp_path / "tokenizer"), records, streaming=streaming)
    assert r"[/red] :smile: \x1b[2J \u27e6<|close|>" in out
    assert "⟦green<|close|>⟧" in out
    assert "\x1b" not in out
    assert "Left out 1 record with no answer" in out


def test_classes_are_named_and_cuts_counted(preview):
    records = [{"text": "abcdefgh", "label": "long"}, {"text": "a", "label": "short"}]
    out = preview({"type": "labelled_text", "sequence_length": 6}, records)
    assert "abcde<end>" in out
    assert "⟦long⟧" in out
    assert "2 examples. Lengths: shortest 2, median 4, longest 6" in out
    assert "3 tokens cut off, from 1 example" in out


def test_a_users_reader_is_shown_in_the_order_of_its_file(tmp_path, cli):
    config = write_config(tmp_path)
    status, out, _ = cli("preview", config, "-n", 2, "--json")
    assert status == 0
    assert [json.loads(line) for line in out.splitlines()] == ROWS[:2]
    assert "23 examples" in cli("preview", config)[1]
