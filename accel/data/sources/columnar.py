"""Parquet and Arrow files, through pyarrow."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

from accel.common.errors import DataError
from accel.common.storage.text_files import first_bytes, follow_reading, open_bytes
from accel.data.sources.fields import find_column, matching_columns

_PARQUET = b"PAR1"
_ARROW_FILE = b"ARROW1"
_ARROW_STREAM = b"\xff\xff\xff\xff"  # what `datasets` writes
_ROWS_AT_ONCE = 256
_BUFFER_BYTES = 1 << 20


def is_columnar(path: str) -> bool:
    """Detect Parquet or Arrow by the file's first bytes, since a download's name may say nothing."""
    start = first_bytes(path)
    # A text may begin with the same letters, but not with a control character after them.
    is_parquet = start.startswith(_PARQUET) and (start[4:5] == b"\x15" or path.lower().endswith(".parquet"))
    return is_parquet or start.startswith((_ARROW_FILE + b"\0", _ARROW_STREAM))


def read_columnar(
    path: str, fields: Sequence[str] | None, optional: Sequence[str], also: Callable[[str], bool] | None
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each row with its number, from 1. It has the columns that `fields` are in, or else all.

    With `also`, it has the other columns too, but None in those that `also` doesn't pick, which are not loaded.
    """
    try:
        import pyarrow
    except ImportError:
        raise DataError(f"{path}: Parquet and Arrow need pyarrow: install accel's extra 'corpora'.") from None

    unloaded: dict[str, None] = {}

    def choose_columns(names: list[str]) -> list[str]:
        if fields is None:
            return names
        wanted = [*fields, *(field for field in optional if matching_columns(names, field))]
        chosen = [names[find_column(names, field, path).index] for field in wanted]
        if also:
            chosen += filter(also, names)
            unloaded.update({name: None for name in names if name not in chosen})
        return list(dict.fromkeys(chosen))

    number = 0
    try:
        with open_bytes(path) as file:
            follow_reading(path, file)
            read_batches = _parquet_batches if first_bytes(path).startswith(_PARQUET) else _arrow_batches
            for batch in read_batches(file, choose_columns):
                nested = {column.name: column.type for column in batch.schema if _needs_restoring(column.type)}
                for start in range(0, batch.num_rows, _ROWS_AT_ONCE):
                    for row in batch.slice(start, _ROWS_AT_ONCE).to_pylist():
                        restored = {name: _restored(row[name], kind, fields is None) for name, kind in nested.items()}
                        number += 1
                        yield number, row | restored | unloaded
    except (pyarrow.ArrowException, OSError, ValueError, RecursionError) as error:
        place = f"{path}: after row {number}" if number else path
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise DataError(f"{place}: can't be read, and may be damaged or cut short: {cause}.") from None


def _is_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _needs_restoring(kind: Any) -> bool:
    import pyarrow.types

    if _is_json(kind) or pyarrow.types.is_struct(kind) or pyarrow.types.is_map(kind):
        return True
    return hasattr(kind, "value_type") and _needs_restoring(kind.value_type)


def _restored(value: Any, kind: Any, drops_nulls: bool) -> Any:
    """Return the value as it was before Arrow gave it the type `kind`.

    A struct has the keys of every object in its column, with nulls for those that this one lacked. Where that would
    not do, `datasets` stores JSON text.
    """
    if value is None:
        return None
    if _is_json(kind):
        return json.loads(value)
    kind = getattr(kind, "storage_type", kind)
    if isinstance(value, dict):
        items = ((key, item) for key, item in value.items() if item is not None or not drops_nulls)
        return {key: _restored(item, kind[key].type, drops_nulls) for key, item in items}
    if isinstance(value, list) and hasattr(kind, "item_type"):  # a map, as pairs
        return {str(key): _restored(item, kind.item_type, drops_nulls) for key, item in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_restored(item, kind.value_type, drops_nulls) for item in value]
    return value


def _parquet_batches(file: IO[bytes], choose_columns: Callable[[list[str]], list[str]]) -> Iterator[Any]:
    import pyarrow.parquet

    # Without a buffer, a whole group of rows is read at once, and that is often the whole file.
    table = pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    if not table.metadata.num_rows:  # an empty shard may have no columns either
        return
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
    for batch in filter(len, batches):
        batch.validate(full=True)  # a damaged offset would otherwise be followed out of the buffer
        yield batch.select(choose_columns(table.schema.names))
