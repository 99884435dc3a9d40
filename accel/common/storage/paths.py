"""Where an input is on this machine."""

import os
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

from accel.common.credentials import without_credentials
from accel.common.errors import AccelError, DataError, did_you_mean
from accel.common.storage.cache import cache_folder, writing_cache
from accel.common.storage.cache import cache_root as cache_root
from accel.common.storage.files import atomic_file

_PYDOC_SPLITS = ("pydoc:train", "pydoc:validation")
_URL = re.compile(r"[a-z][a-z0-9]+://")
_SIBLINGS_TO_COMPARE = 2000


def local_path(location: str | os.PathLike[str]) -> Path:
    """Resolve a path, a URL, `archive.tar.gz!member`, `pydoc:train` or `pydoc:validation` to an existing path."""
    text = os.fspath(location)
    if text and os.path.exists(_as_path(text)):
        return _as_path(text)
    if text in _PYDOC_SPLITS:
        return _python_docs(text.removeprefix("pydoc:"))
    source, has_member, member = text.partition("!")
    if not _is_remote(source) and not (has_member and os.path.exists(_as_path(source))):
        raise _not_found(source)

    from accel.common.storage import downloads  # takes a second, which plain paths shouldn't pay

    try:
        path = downloads.fetch(source, without_credentials(source)) if _is_remote(source) else _as_path(source)
        if not has_member:
            return path
        folder = downloads.unpack(path)
    except AccelError:
        raise
    except Exception as error:  # each scheme's client has errors of its own
        cause = "it is not there" if isinstance(error, FileNotFoundError) else str(error).rstrip(".")
        raise DataError(f"{without_credentials(text)}: can't be fetched: {without_credentials(cause)}.") from None
    return _member(folder, member, without_credentials(source))


def local_source(location: str | os.PathLike[str]) -> Path | None:
    """Return the local file or folder that a location is read from: for a member, its archive. None for a URL."""
    text = os.fspath(location)
    for candidate in (text, text.partition("!")[0]):
        if candidate and os.path.exists(_as_path(candidate)):
            return _as_path(candidate)
    return None


def _is_remote(text: str) -> bool:
    return bool(_URL.match(text)) and not text.startswith("file://")


def _as_path(text: str) -> Path:
    if not text.startswith("file://"):
        return Path(os.path.expanduser(text))
    as_written = os.path.expanduser(text.removeprefix("file://"))
    return Path(as_written if os.path.exists(as_written) else unquote(urlsplit(text).path))


def _member(folder: Path, member: str, archive: str) -> Path:
    path = folder / member
    is_inside = Path(os.path.abspath(path)).is_relative_to(os.path.abspath(folder))
    if not is_inside or not os.path.exists(path):
        names = [str(inner.relative_to(folder)) for inner in folder.rglob("*")][:_SIBLINGS_TO_COMPARE]
        raise DataError(f"{archive}: has no member '{member}'.{did_you_mean(member, names)}")
    return path


def _not_found(text: str) -> DataError:
    path = _as_path(text)
    is_listable = os.access(path.parent, os.R_OK) and path.parent.is_dir()
    siblings = os.listdir(path.parent)[:_SIBLINGS_TO_COMPARE] if is_listable else []
    return DataError(f"{text or repr(text)}: no such file or folder.{did_you_mean(path.name, siblings)}")


def _python_docs(split: str) -> Path:
    """English text that every Python installation has: the language reference, with each tenth topic held out."""
    import platform
    from pydoc_data.topics import topics

    path = cache_folder("pydoc") / f"{split}-{platform.python_version()}.txt"
    if not path.exists():
        is_validation = split == "validation"
        texts = [topics[name] for number, name in enumerate(sorted(topics)) if (number % 10 == 5) == is_validation]
        with writing_cache(path), atomic_file(path) as file:
            file.write("\n\n".join(texts).encode())
    return path
