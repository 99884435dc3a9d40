import os

import pytest

from accel import DataError
from accel.common.storage.text_files import read_lines

UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-32"]


@pytest.mark.parametrize("encoding", UNICODE)
@pytest.mark.parametrize(
    "text",
    ["a b\n", "été,à\nçà,où\n", "Größe,süß\nÄÖÜ,ß\n", "Ã©tÃ© x\n", "😀😀 ┌──┐ ∑∫√\n", "очень хорошо\n", "好,1\n坏,0\n"],
    ids=range(7),
)
def test_unicode_is_read_however_odd_it_looks(tmp_path, text, encoding):
    (tmp_path / "a").write_bytes(text.encode(encoding))
    assert "".join(read_lines(tmp_path / "a")) == text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_mark_tells_the_byte_order(tmp_path, encoding):
    (tmp_path / "a").write_bytes("\ufeffcafé\n".encode(encoding))
    assert list(read_lines(tmp_path / "a")) == ["café\n"]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("a café\n", "cp1252"), ("skvělá hudba\n", "cp1250"), ("很好 x\n", "gbk"), ("a café\n", "utf-16-le")],
)
def test_an_encoding_is_never_guessed_nor_applied_to_utf8(tmp_path, text, encoding):
    (path := tmp_path / "a").write_bytes(text.encode(encoding))
    with pytest.raises(DataError, match=r"line 1 .*`encoding`"):
        list(read_lines(path))
    assert list(read_lines(path, encoding)) == [text]
    path.write_text(text, encoding="utf-8")
    with pytest.raises(DataError, match=f"is UTF-8, which the reader's `encoding`, '{encoding}', would garble"):
        list(read_lines(path, encoding))


def test_ascii_is_read_under_any_code_page(tmp_path):
    (tmp_path / "a").write_text("plain\n")
    assert list(read_lines(tmp_path / "a", "cp1251")) == ["plain\n"]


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
