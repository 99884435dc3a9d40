"""The one place where text files are decoded: by their byte-order mark, by a given encoding, or else as UTF-8."""

import codecs
import gzip
import io
import logging
import os
import re
import stat
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any
from weakref import WeakValueDictionary

from accel.common.data_warnings import warn_about_file
from accel.common.errors import DataError

logger = logging.getLogger(__name__)

_LARGEST_WINDOW = 1 << 31  # what `zstd --long=31` writes
_PACKED_BYTES_AT_ONCE = 1 << 12  # which can unpack to 128 MiB

MAX_LINE_CHARACTERS = 1 << 27
_BLOCK_SIZE = 1 << 20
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
_MARKS = {  # that of UTF-32 begins with that of UTF-16
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}

FilePath = str | os.PathLike[str]

_open_files: WeakValueDictionary[str, io.BufferedReader] = WeakValueDictionary()


# Reading a `.zst` file. The library's own reader takes a file that is cut short for one that has ended.


class ZstandardReader(io.RawIOBase):
    def __init__(self, packed: IO[bytes]) -> None:
        self._packed = packed
        try:
            import zstandard
        except ImportError:
            raise OSError("Zstandard needs a package: install accel's extra 'corpora'") from None
        self._error = zstandard.ZstdError
        self._decompressor = zstandard.ZstdDecompressor(max_window_size=_LARGEST_WINDOW)
        self._frame = self._decompressor.decompressobj()
        self._unpacked = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (size := self._unpacked.readinto(buffer)):
            if not self._unpack_more():
                break
        return size

    def _unpack_more(self) -> bool:
        if self._frame.eof:
            packed = self._frame.unused_data or self._packed.read(_PACKED_BYTES_AT_ONCE)
            if not packed:
                return False
            self._frame = self._decompressor.decompressobj()
        else:
            packed = self._packed.read(_PACKED_BYTES_AT_ONCE)
            if not packed:
                raise EOFError("the compressed file is cut short")
        try:
            self._unpacked = io.BytesIO(self._frame.decompress(packed))
        except self._error as error:
            raise OSError(str(error)) from None
        return True


# Decoding text.


def read_lines(path: FilePath, encoding: str | None = None, limit: int = MAX_LINE_CHARACTERS) -> Iterator[str]:
    """Yield the lines, each ending in "\\n". Reads gzip and Zstandard. A byte-order mark wins over `encoding`."""
    with _open_text(path, encoding) as text:
        for number, line in enumerate(iter(lambda: text.readline(limit + 1), ""), 1):
            if len(line) > limit:
                raise DataError(f"{path}: line {number} is longer than the limit of {limit:,} characters.")
            if not line.isascii():
                line = line.lstrip("\ufeff")  # files joined with `cat` keep their marks
                if bad := _UNDECODABLE.search(line):
                    raise DataError(
                        f"{path}: line {number} is not valid {text.encoding} (byte 0x{ord(bad[0]) - 0xDC00:02x}). "
                        "Save the file as UTF-8; for a data file, you can set the reader's `encoding` instead, "
                        "such as 'cp1252', 'cp1251', 'gbk' or 'cp932'."
                    )
            if "\0" in line:
                raise DataError(
                    f"{path}: line {number} holds a NUL character, so this is not plain text, or is UTF-16 without a "
                    "byte-order mark. Save it as UTF-8; for a data file, you can set the reader's `encoding` instead."
                )
            if line != "\x1a":  # DOS's end of file
                yield line if line.endswith("\n") else line + "\n"


def read_text(path: FilePath, limit: int) -> str:
    """Read a whole file of at most `limit` characters."""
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
        while size <= limit and (block := text.read(_BLOCK_SIZE)):
            size += len(block)
    return size > limit


def format_suffix(path: FilePath) -> str:
    """The suffix that tells a file's format, in lower case: `.csv` for `Reviews.CSV.gz`."""
    return os.path.splitext(os.fspath(path).lower().removesuffix(".gz").removesuffix(".zst"))[1]


@contextmanager
def open_bytes(path: FilePath) -> Iterator[io.BufferedReader]:
    """Open the file without decompressing it."""
    # What was read to tell the format would be missing from the text.
    if stat.S_ISFIFO(os.stat(path).st_mode):
        raise DataError(f"{path}: is a pipe, and an input is read more than once. Write it to a file first.")
    with open(path, "rb") as file:
        yield file


def first_bytes(path: FilePath) -> bytes:
    """Return the file's first 8 bytes, which are enough to tell its format."""
    try:
        with open_bytes(path) as file:
            return file.read(8)
    except OSError as error:
        raise DataError(f"{path}: can't be read: {error.strerror}.") from None


def follow_reading(path: FilePath, file: io.BufferedReader) -> None:
    """Have `bytes_read` answer for this open file."""
    _open_files[os.fspath(path)] = file


def bytes_read(path: FilePath) -> int:
    """Return the byte position of the file's latest reader, for a progress bar. 0 if it is not being read."""
    with suppress(KeyError, ValueError, OSError):
        return _open_files[os.fspath(path)].tell()
    return 0


def _encoding_of(path: FilePath, declared: str | None) -> str:
    with _open(path) as file:
        start = file.read(8)
    for magic, what in _NOT_TEXT.items():
        if start.startswith(magic):
            raise DataError(f"{path}: is not text but {what}.")
    if marked := next((name for mark, name in _MARKS.items() if start.startswith(mark)), None):
        return marked
    if not declared:
        return "utf-8"
    try:
        "".encode(declared)
    except (LookupError, ValueError):
        raise DataError(f"{path}: there is no encoding named '{declared}'.") from None
    if not codecs.lookup(declared).name.startswith("utf-8"):
        _check_declared(path, declared)
    return declared


def _check_declared(path: FilePath, encoding: str) -> None:
    """Refuse to garble UTF-8. A code page takes any bytes, and a run applies its own to each file that it is given."""
    with _open(path) as file:
        blocks = iter(lambda: file.read(_BLOCK_SIZE) + file.readline(_BLOCK_SIZE), b"")
        is_wide = "a".encode(encoding) != b"a"
        block = next((block for block in blocks if is_wide or not block.isascii()), b"")
    if not block:  # ASCII, which both read alike
        return
    with suppress(UnicodeDecodeError):
        if "\0" not in block.decode():
            raise DataError(
                f"{path}: is UTF-8, which the reader's `encoding`, '{encoding}', would garble. Set that to 'utf-8', "
                "as with -o dataset_reader.encoding=utf-8, or save the file with a byte-order mark, which wins over it."
            )
    warn_about_file(logger, path, f"reading it as {encoding}, which is the reader's `encoding`.", logging.INFO)


@contextmanager
def _open_text(path: FilePath, declared: str | None) -> Iterator[io.TextIOWrapper]:
    encoding = declared
    try:
        encoding = _encoding_of(path, declared)
        with _open(path) as file, io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
            yield text
    except UnicodeError as error:
        raise DataError(f"{path}: is not valid {encoding}: {error}.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{path}: can't be read: {getattr(error, 'strerror', None) or error}.") from None


@contextmanager
def _open(path: FilePath) -> Iterator[IO[bytes]]:
    """Open the file, and decompress it if it is gzip or Zstandard."""
    with open_bytes(path) as file:
        follow_reading(path, file)
        start = file.peek(4)
        if start.startswith(_GZIP):
            yield gzip.GzipFile(fileobj=file)  # type: ignore[misc]
        elif start.startswith(_ZSTANDARD):
            yield io.BufferedReader(ZstandardReader(file))
        else:
            yield file
