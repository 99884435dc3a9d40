"""Where an input is on this machine, and where the library keeps what it caches."""

import os
import re
from pathlib import Path

from accel.common.errors import ConfigurationError, DataError, did_you_mean
from accel.common.files import atomic_file

_PYDOC_SPLITS = ("pydoc:train", "pydoc:validation")


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "accel"
    return Path(os.environ.get("ACCEL_CACHE_DIR") or default)


def cache_folder(name: str) -> Path:
    folder = cache_root() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigurationError(f"{folder}: can't be made: {error.strerror}. Set ACCEL_CACHE_DIR.") from None
    return folder


def local_path(location: str | os.PathLike[str]) -> Path:
    """A path that exists, for a path, a URL, `archive.tar.gz!member`, or `pydoc:train` and `pydoc:validation`."""
    text = os.fspath(location)
    path = Path(os.path.expanduser(text))
    if text and os.path.exists(path):
        return path
    if text in _PYDOC_SPLITS:
        return _python_docs(text.removeprefix("pydoc:"))
    if "!" not in text and not re.match(r"[a-z][a-z0-9]+://", text):
        siblings = os.listdir(path.parent) if os.access(path.parent, os.R_OK) and path.parent.is_dir() else []
        raise DataError(f"{text or repr(text)}: no such file or folder.{did_you_mean(path.name, siblings[:2000])}")
    from cached_path import cached_path  # takes a second, which plain paths shouldn't pay

    try:
        return Path(cached_path(text, cache_folder("downloads"), extract_archive="!" in text, quiet=True))
    except Exception as error:  # each scheme's client has errors of its own
        raise DataError(f"{text}: can't be fetched: {error}") from None


def _python_docs(split: str) -> Path:
    """English text that every Python installation has: the language reference, with each tenth topic held out."""
    import platform
    from pydoc_data.topics import topics

    path = cache_folder("pydoc") / f"{split}-{platform.python_version()}.txt"
    if not path.exists():
        texts = [topics[name] for i, name in enumerate(sorted(topics)) if (i % 10 == 5) == (split == "validation")]
        with atomic_file(path) as file:
            file.write("\n\n".join(texts).encode())
    return path
