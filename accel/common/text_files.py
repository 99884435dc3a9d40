"""The one place where text files are decoded, whatever editor or system saved them."""

import gzip
import io
import logging
import os
import re
import stat
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO
from weakref import WeakValueDictionary

import charset_normalizer

from accel.common.errors import DataError
from accel.common.remarks import remark
from accel.common.zstandard_files import ZstandardReader

logger = logging.getLogger(__name__)

MAX_LINE_CHARACTERS = 1 << 27
_SAMPLE_BYTES = 1 << 20
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a workbook; save it as CSV, or name a member as 'archive.zip!member'",
    b"\xd0\xcf\x11\xe0": "an Office document; save it as CSV or text",
    b"%PDF-": "a PDF",
    b"PAR1": "a Parquet file, which can be read only as records, and only if it is not packed again",
    b"\xfd7zXZ": "compressed with xz; unpack it, or compress it with gzip",
    b"BZh91AY": "compressed with bzip2; unpack it, or compress it with gzip",
}
_GZIP = b"\x1f\x8b"
_ZSTANDARD = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # `pzstd` starts with a frame that is skipped
_UNDECODABLE = re.compile("[\udc80-\udcff]")
_UTF8_CONTINUATION = range(0x80, 0xC0)
_UTF16_HIGH_SURROGATE = range(0xD8, 0xDC)

FilePath = str | os.PathLike[str]

_open_files: WeakValueDictionary[str, io.BufferedReader] = WeakValueDictionary()


def read_lines(path: FilePath, encoding: str | None = None, limit: int = MAX_LINE_CHARACTERS) -> Iterator[str]:
    """The lines, each ending in one line feed. Reads gzip and Zstandard. A byte-order mark wins over `encoding`."""
    with _open_text(path, encoding) as text:
        for number, line in enumerate(iter(lambda: text.readline(limit + 1), ""), 1):
            if len(line) > limit:
                raise DataError(f"{path}: line {number} is longer than the limit of {limit:,} characters.")
            if not line.isascii():
                line = line.lstrip("\ufeff")  # files joined with `cat` keep their marks
                if bad := _UNDECODABLE.search(line):
                    raise _wrong_encoding(path, number, text.encoding, ord(bad[0]) - 0xDC00)
            if "\0" in line:
                raise DataError(f"{path}: line {number} holds a NUL character, so this is not plain text.")
            if line != "\x1a":  # DOS's end of file
                yield line if line.endswith("\n") else line + "\n"


def read_text(path: FilePath, limit: int) -> str:
    """The whole of a small file."""
    lines = []
    size = 0
    for line in read_lines(path, limit=limit):
        lines.append(line)
        size += len(line)
        if size > limit:
            raise DataError(f"{path}: is longer than the limit of {limit:,} characters.")
    return "".join(lines)


def is_longer_than(path: FilePath, limit: int, encoding: str | None = None) -> bool:
    """Whether the text has more than `limit` characters. Holds little of it at a time."""
    size = 0
    with _open_text(path, encoding) as text:
        while size <= limit and (block := text.read(_SAMPLE_BYTES)):
            size += len(block)
    return size > limit


def format_suffix(path: FilePath) -> str:
    """The suffix that tells a file's format, in lower case: `.csv` for `Reviews.CSV.gz`."""
    return os.path.splitext(os.fspath(path).lower().removesuffix(".gz").removesuffix(".zst"))[1]


@contextmanager
def open_bytes(path: FilePath) -> Iterator[io.BufferedReader]:
    """The file as it is stored."""
    # What was read to tell the format would be missing from the text.
    if stat.S_ISFIFO(os.stat(path).st_mode):
        raise DataError(f"{path}: is a pipe, and an input is read more than once. Write it to a file first.")
    with open(path, "rb") as file:
        yield file


def first_bytes(path: FilePath) -> bytes:
    """Enough to tell a format by."""
    try:
        with open_bytes(path) as file:
            return file.read(8)
    except OSError as error:
        raise DataError(f"{path}: can't be read: {error.strerror}.") from None


def follow_reading(path: FilePath, file: io.BufferedReader) -> None:
    """Have `bytes_read` answer for this open file."""
    _open_files[os.fspath(path)] = file


def bytes_read(path: FilePath) -> int:
    """How far the latest reading of a file has come, for a progress bar. 0 if it is not being read."""
    with suppress(KeyError, ValueError, OSError):
        return _open_files[os.fspath(path)].tell()
    return 0


def detect_encoding(path: FilePath, declared: str | None = None) -> str:
    """UTF-8 unless the start of the file says otherwise. If that is wrong, reading it names the first bad line."""
    sample = _sample(path)
    for magic, what in _NOT_TEXT.items():
        if sample.startswith(magic):
            raise DataError(f"{path}: is not text but {what}.")

    # Left to choose among them all, the library takes a short line of UTF-8 with many accents for UTF-16, and UTF-8
    # with one bad byte for Windows-1252.
    is_wide = sample.count(0) > 1 + len(sample) // 100
    has_utf8 = not sample.decode(errors="ignore").isascii()
    candidates = ["utf_16", "utf_32"]  # with a mark
    if is_wide:
        candidates += ["utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]
    else:
        candidates += ["utf_8"] if has_utf8 or sample.isascii() else ["cp1252"]
    # Its measure of how odd a text looks is what tells Windows-1252 from the code pages of other scripts.
    oddness = 0.2 if "cp1252" in candidates else float("inf")
    matches = charset_normalizer.from_bytes(
        sample, cp_isolation=candidates, threshold=oddness, preemptive_behaviour=False
    )
    # They come best first. In the wrong byte order, a text has no line ends.
    match = min(matches, key=lambda reading: "\n" not in str(reading), default=None)

    if declared and not (match and match.bom):
        return _known_encoding(path, declared)
    encoding = match.encoding.replace("_", "-") if match else "utf-8"
    if encoding == "cp1252":
        word = next((word for word in str(match).split() if not word.isascii()), "")
        message = f"is not UTF-8; reading it as Windows-1252, as in {word[:40]!r}. If that is wrong, set `encoding`."
        remark(logger, path, message)
    return encoding


def _known_encoding(path: FilePath, name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise DataError(f"{path}: there is no encoding named '{name}'.") from None
    return name


def _sample(path: FilePath) -> bytes:
    """The start of the file, which ends between two characters in UTF-8, UTF-16 and UTF-32 alike."""
    with _open(path) as file:
        start = file.read(_SAMPLE_BYTES + 1)
    if len(start) <= _SAMPLE_BYTES:
        return start
    for end in range(_SAMPLE_BYTES, 0, -4):
        is_inside_pair = any(byte in _UTF16_HIGH_SURROGATE for byte in start[end - 2 : end])
        if start[end] not in _UTF8_CONTINUATION and not is_inside_pair:
            return start[:end]
    return start


@contextmanager
def _open_text(path: FilePath, declared: str | None) -> Iterator[io.TextIOWrapper]:
    encoding = declared
    try:
        encoding = detect_encoding(path, declared)
        with _open(path) as file, io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
            yield text
    except UnicodeError as error:
        raise DataError(f"{path}: is not valid {encoding}: {error}.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{path}: can't be read: {getattr(error, 'strerror', None) or error}.") from None


@contextmanager
def _open(path: FilePath) -> Iterator[IO[bytes]]:
    """The file's content, unpacked."""
    with open_bytes(path) as file:
        follow_reading(path, file)
        start = file.peek(4)
        if start.startswith(_GZIP):
            yield gzip.GzipFile(fileobj=file)  # type: ignore[misc]
        elif start.startswith(_ZSTANDARD):
            yield io.BufferedReader(ZstandardReader(file))
        else:
            yield file


def _wrong_encoding(path: FilePath, line: int, encoding: str, byte: int) -> DataError:
    return DataError(
        f"{path}: line {line} is not valid {encoding} (byte 0x{byte:02x}). Save the file as UTF-8; "
        "for a data file, you can set the reader's `encoding` instead, such as 'cp1252', 'cp1251', 'gbk' or 'cp932'."
    )
