"""Parquet and Arrow files, through pyarrow."""

from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

from accel.common.errors import DataError
from accel.common.text_files import first_bytes, follow_reading, open_bytes
from accel.data.sources.fields import find_column, matching_columns

_PARQUET = b"PAR1"
_ARROW_FILE = b"ARROW1"
_ARROW_STREAM = b"\xff\xff\xff\xff"  # what `datasets` writes
_ROWS_AT_ONCE = 256
_BUFFER_BYTES = 1 << 20


def is_columnar(path: str) -> bool:
    """By the content, since a download's name may say nothing."""
    start = first_bytes(path)
    # A text may begin with the same letters, but not with a control character after them.
    is_parquet = start.startswith(_PARQUET) and (start[4:5] == b"\x15" or path.lower().endswith(".parquet"))
    return is_parquet or start.startswith((_ARROW_FILE + b"\0", _ARROW_STREAM))


def read_columnar(
    path: str, fields: Sequence[str] | None, optional: Sequence[str] = ()
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row with its number, from 1. It has the columns that `fields` are in, or else all."""
    try:
        import pyarrow
    except ImportError:
        raise DataError(f"{path}: Parquet and Arrow need pyarrow: install accel's extra 'corpora'.") from None

    def choose_columns(names: list[str]) -> list[str]:
        if fields is None:
            return names
        wanted = [*fields, *(field for field in optional if matching_columns(names, field))]
        return list(dict.fromkeys(names[find_column(names, field, path).index] for field in wanted))

    number = 0
    try:
        with open_bytes(path) as file:
            follow_reading(path, file)
            read_batches = _parquet_batches if first_bytes(path).startswith(_PARQUET) else _arrow_batches
            for batch in read_batches(file, choose_columns):
                for start in range(0, batch.num_rows, _ROWS_AT_ONCE):
                    for row in batch.slice(start, _ROWS_AT_ONCE).to_pylist():
                        number += 1
                        yield number, row
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        place = f"{path}: after row {number}" if number else path
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise DataError(f"{place}: can't be read, and may be damaged or cut short: {cause}.") from None


def _parquet_batches(file: IO[bytes], choose_columns: Callable[[list[str]], list[str]]) -> Iterator[Any]:
    import pyarrow.parquet

    # Without a buffer, a whole group of rows is read at once, and that is often the whole file.
    table = pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    columns = choose_columns(table.schema_arrow.names)
    yield from table.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False)


def _arrow_batches(file: IO[bytes], choose_columns: Callable[[list[str]], list[str]]) -> Iterator[Any]:
    import pyarrow.ipc

    is_stream = file.read(len(_ARROW_STREAM)) == _ARROW_STREAM
    file.seek(0)
    if not is_stream:
        table = pyarrow.ipc.open_file(file)
        batches = map(table.get_batch, range(table.num_record_batches))
    else:
        table = pyarrow.ipc.open_stream(file)
        batches = table
    columns = choose_columns(table.schema.names)
    for batch in batches:
        batch.validate(full=True)  # a damaged offset would otherwise be followed out of the buffer
        yield batch.select(columns)
