"""The one place where text files are decoded, whatever editor or system saved them."""

import codecs
import gzip
import io
import logging
import os
import re
import zlib
from collections.abc import Iterator
from typing import IO

from accel.common.errors import DataError

logger = logging.getLogger(__name__)

MAX_LINE_CHARACTERS = 1 << 27
_SAMPLE_BYTES = 1 << 20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a workbook; save it as CSV, or name a member as 'archive.zip!member'",
    b"\xd0\xcf\x11\xe0": "an Office document; save it as CSV or text",
    b"%PDF-": "a PDF",
    b"PAR1": "a Parquet file; export it as JSON Lines",
}
_UNDECODABLE = re.compile("[\udc80-\udcff]")
_UTF8_SEQUENCE = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")

FilePath = str | os.PathLike[str]


def read_lines(path: FilePath, encoding: str | None = None, limit: int = MAX_LINE_CHARACTERS) -> Iterator[str]:
    """The lines, each ending in one line feed. Reads gzip too. A byte-order mark wins over `encoding`."""
    number = 0
    try:
        encoding = detect_encoding(path, encoding)
        with io.TextIOWrapper(_open(path), encoding, errors="surrogateescape") as text:
            while line := text.readline(limit + 1):
                number += 1
                if len(line) > limit:
                    raise DataError(f"{path}: line {number} is longer than the limit of {limit:,} characters.")
                if not line.isascii():
                    line = line.lstrip("\ufeff")  # files joined with `cat` keep their marks
                    if bad := _UNDECODABLE.search(line):
                        raise _wrong_encoding(path, number, encoding, ord(bad[0]) - 0xDC00)
                if "\0" in line:
                    raise DataError(f"{path}: line {number} holds a NUL character, so this is not plain text.")
                if line != "\x1a":  # DOS's end of file
                    yield line if line.endswith("\n") else line + "\n"
    except UnicodeError as error:
        raise DataError(f"{path}: is not valid {encoding} after line {number}: {error}.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{path}: can't be read: {getattr(error, 'strerror', None) or error}.") from None


def read_text(path: FilePath, limit: int) -> str:
    """The whole of a small file."""
    lines, size = [], 0
    for line in read_lines(path, limit=limit):
        lines.append(line)
        if (size := size + len(line)) > limit:
            raise DataError(f"{path}: is longer than the limit of {limit:,} characters.")
    return "".join(lines)


def detect_encoding(path: FilePath, declared: str | None = None) -> str:
    with _open(path) as file:
        sample = file.read(_SAMPLE_BYTES)
    for magic, what in _NOT_TEXT.items():
        if sample.startswith(magic):
            raise DataError(f"{path}: is not text but {what}.")
    for mark, encoding in _MARKS:
        if sample.startswith(mark):
            return encoding
    if declared:
        try:
            "".encode(declared)
            return codecs.lookup(declared).name
        except LookupError:
            raise DataError(f"{path}: there is no encoding named '{declared}'.") from None
    even, odd = sample[0::2].count(0), sample[1::2].count(0)
    if max(even, odd) > max(len(sample) // 40, 4 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    if _is_western(sample):
        logger.warning("%s is not UTF-8; reading it as Windows-1252. If that is wrong, set `encoding`.", path)
        return "cp1252"
    return "utf-8"


def _is_western(sample: bytes) -> bool:
    """Whether the bytes past ASCII stand alone, as accents and curly quotes do. Other scripts come in runs."""
    runs = re.findall(rb"[\x80-\xff]+", sample[:-3] if len(sample) == _SAMPLE_BYTES else sample)
    return bool(runs) and max(map(len, runs)) <= 3 and not _UTF8_SEQUENCE.search(sample)


def _open(path: FilePath) -> IO[bytes]:
    with open(path, "rb") as file:
        compressed = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if compressed else open(path, "rb")  # type: ignore[return-value]


def _wrong_encoding(path: FilePath, line: int, encoding: str, byte: int) -> DataError:
    return DataError(
        f"{path}: line {line} is not valid {encoding} (byte 0x{byte:02x}). Save the file as UTF-8; "
        "for a data file, you can set the reader's `encoding` instead, such as 'cp1252', 'cp1251', 'gbk' or 'cp932'."
    )
