import os

import pytest

from accel import DataError
from accel.common import text_files
from accel.common.text_files import read_lines

UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]


@pytest.mark.parametrize("encoding", UNICODE)
@pytest.mark.parametrize(
    "text",
    ["a b\n", "été,à\nçà,où\n", "Größe,süß\nÄÖÜ,ß\n", "Ã©tÃ© x\n", "😀😀 ┌──┐ ∑∫√\n", "очень хорошо\n", "好,1\n坏,0\n"],
    ids=range(7),
)
def test_unicode_is_read_however_odd_it_looks(tmp_path, text, encoding):
    (tmp_path / "a").write_bytes(text.encode(encoding))
    assert "".join(read_lines(tmp_path / "a")) == text


@pytest.mark.parametrize("encoding", UNICODE)
def test_a_character_may_lie_across_the_end_of_the_sample(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(text_files, "_SAMPLE_BYTES", 32)
    for length in range(5, 36):
        text = ("plain words " * 3)[:length] + "😀é and more\n"
        (tmp_path / "a").write_bytes(text.encode(encoding))
        assert "".join(read_lines(tmp_path / "a")) == text


def test_windows_1252_is_read_with_one_warning(tmp_path, caplog):
    text = "text,label\n“A café” for 5€,pos\n"
    (tmp_path / "a").write_bytes(text.encode("cp1252"))
    assert ["".join(read_lines(tmp_path / "a")) for _ in range(2)] == [text, text]
    assert caplog.text.count("Windows-1252") == 1


def test_utf8_with_one_bad_byte_is_refused(tmp_path):
    (tmp_path / "a").write_bytes("The café by the sea\nis a caf".encode() + b"\xe9\n")
    with pytest.raises(DataError, match="line 2 is not valid utf-8"):
        list(read_lines(tmp_path / "a"))


def test_a_mark_wins_over_the_declared_encoding(tmp_path):
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "a").write_bytes("café\n".encode(encoding))
        assert list(read_lines(tmp_path / "a", "cp1251")) == ["café\n"]


def test_a_pipe_is_refused_and_not_read_in_part(tmp_path):
    os.mkfifo(tmp_path / "a")
    with pytest.raises(DataError, match="is a pipe"):
        list(read_lines(tmp_path / "a"))
