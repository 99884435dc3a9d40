"""Resolving a config's data path to local files: one list of files, or a weighted mix of several lists."""

import glob
import logging
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainValidator

from accel.common.config.blueprint import SectionError, located, show
from accel.common.credentials import without_credentials
from accel.common.data_warnings import tell_once
from accel.common.errors import AccelError, DataError, did_you_mean, some_of
from accel.common.storage.files import read_json
from accel.common.storage.paths import local_path, local_source

logger = logging.getLogger(__name__)

# What tools and people leave beside the data.
_NO_DATA = re.compile(
    r"(readme|licen[cs]e|copying|citation)(\.(md|txt|rst|cff))?|_success|_(common_)?metadata|dataset_infos?\.json"
    r"|thumbs\.db|desktop\.ini|~\$.*|.*~|.*\.(md5|sha256|crc|lock)|(md5|sha256)sums(\.txt)?",
    re.IGNORECASE,
)
_NO_DATA_FOLDERS = ("__MACOSX", "__pycache__")
_WILDCARD = re.compile(r"[*?[]")


@dataclass(frozen=True)
class Source:
    """One source of a weighted mix, or the whole of a data path that is not a mix."""

    locations: tuple[str, ...]
    weight: float | None = None

    def __str__(self) -> str:
        return some_of(map(without_credentials, self.locations), 3)


def sources_of(path: Any) -> list[Source]:
    """Parse a data path into its sources. This checks its form, and looks at no file."""
    is_list = isinstance(path, list | tuple)
    if not is_list or not any(isinstance(item, Mapping) for item in path):
        return [Source(_locations(path, ()))]
    return [_weighted(item, index) for index, item in enumerate(path)]


def _checked(path: Any) -> Any:
    sources_of(path)
    return path


DataPath = Annotated[str | list[str] | list[dict[str, Any]], PlainValidator(_checked)]
"""A file, folder, glob or URL; a list of those; or a list of `{path, weight}`."""

UNNAMED = ""
"""Stands for the name of a data path that is a single set, and of several named sets taken together."""


def sets_of(path: Any) -> dict[str, Any]:
    """Return the data path of each named set, or the one path under `UNNAMED`."""
    return dict(path) if isinstance(path, Mapping) else {} if path is None else {UNNAMED: path}


def _checked_sets(path: Any) -> Any:
    if not isinstance(path, Mapping):
        return _checked(path)
    if not path:
        raise SectionError((), "names no set. Write {name: path, ...}, or leave the key out.")
    if isinstance(path.get("weight"), int | float):
        raise SectionError((), "an object names its sets, as in {news: path, code: path}. A mix is a list of objects.")
    for name, of_set in path.items():
        if not re.fullmatch(r"[\w-]{1,60}", str(name)):
            raise SectionError((), f"{show(name)} can't begin a metric's name. Use up to 60 letters, digits, _ and -.")
        with located(name):
            sources_of(of_set)
    return path


DataSets = Annotated[DataPath | dict[str, DataPath], PlainValidator(_checked_sets)]
"""A data path, or one for each of several named sets."""

AnyDataPath = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Corpus:
    """A data path's files on this machine."""

    name: str
    """For messages."""
    parts: list[list[str]]
    """The files of each source."""
    weights: list[float]
    """Empty unless it is a mix."""

    @staticmethod
    def of(path: AnyDataPath, takes_folder: Callable[[str], bool] = lambda _: False) -> "Corpus":
        """List the files, downloading remote ones. A folder gives its files, unless the reader `takes_folder`."""
        sources = sources_of(path)
        parts = [
            [file for location in source.locations for file in _files_at(location, takes_folder)] for source in sources
        ]
        weights = [source.weight for source in sources if source.weight]
        return Corpus(describe(path), parts, weights)

    @property
    def files(self) -> list[str]:
        return [file for part in self.parts for file in part]

    @staticmethod
    def inputs_of(path: AnyDataPath) -> list[str]:
        """Return the local files and folders that a data path reads, so that no output overwrites them."""
        inputs = []
        for location in (location for source in sources_of(path) for location in source.locations):
            inputs.append(location)
            with suppress(AccelError, OSError):
                for match in _matches(location) if _is_glob(location) else filter(None, [local_source(location)]):
                    inputs += map(str, [match, *files_in(match)] if match.is_dir() else [match])
        return inputs


def describe(path: AnyDataPath) -> str:
    return some_of(sources_of(path), 3)


def local_paths(location: str) -> list[Path]:
    """Return the files and folders that a glob matches; for any other location, the one that it names."""
    if not _is_glob(location):
        return [local_path(location)]
    matches = _matches(location)
    if not matches:
        raise DataError(f"{without_credentials(location)}: no file matches this pattern.")
    return matches


def files_in(folder: Path) -> list[Path]:
    """List the files at any depth, sorted by name, without hidden files and the folders of runs."""
    return list(_walk(folder, within=(), follows_datasets=False))


def data_files_only(files: list[Path]) -> list[Path]:
    """Leave out a README, checksums and the like, unless there is nothing else."""
    return [file for file in files if not _NO_DATA.fullmatch(file.name)] or files


def _files_at(location: str, takes_folder: Callable[[str], bool]) -> list[str]:
    files: list[Path] = []
    for path in local_paths(location):
        if path.is_dir() and not takes_folder(str(path)):
            files += _walk(path, within=(), follows_datasets=True)
        else:
            files.append(path)
    if not files:
        raise DataError(f"{without_credentials(location)}: holds no files.")

    files = list(dict.fromkeys(files))  # `**` matches a folder, and also what is in it
    data = data_files_only(files)
    if len(data) < len(files):
        others = dict.fromkeys(file.name for file in files if _NO_DATA.fullmatch(file.name))
        message = f"taking {some_of(others)} for no part of the data."
        tell_once(logger, without_credentials(location), message, logging.INFO)
    return list(map(str, data))


def _walk(folder: Path, within: tuple[Path, ...], follows_datasets: bool) -> Iterator[Path]:
    if folder.resolve() in within:  # a link back up
        return
    if follows_datasets and (shards := _dataset_shards(folder)) is not None:
        yield from shards
        return
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise DataError(f"{folder}: can't be read: {error.strerror}.") from None
    if "state.json" in names:  # `datasets` writes into a saved dataset's folder whenever someone maps over it
        names = [name for name in names if not re.fullmatch(r"cache-.*\.arrow", name)]
    for path in (folder / name for name in names if not name.startswith(".")):
        if not path.is_dir():
            yield path
        elif path.name not in _NO_DATA_FOLDERS and not _is_run(path):
            yield from _walk(path, (*within, folder.resolve()), follows_datasets)


def _dataset_shards(folder: Path) -> list[Path] | None:
    """Return the shards of a folder that `datasets` saved, without its caches. None for any other folder."""
    if (folder / "dataset_dict.json").is_file():
        splits = sorted(str(path) for path in folder.iterdir() if path.is_dir())
        raise DataError(f"{folder}: holds the splits of a dataset. Name one of them: {some_of(splits)}.")
    if not (folder / "state.json").is_file() or not (folder / "dataset_info.json").is_file():
        return None
    try:
        return [
            local_path(folder / Path(shard["filename"]).name)
            for shard in read_json(folder / "state.json")["_data_files"]
        ]
    except (KeyError, TypeError):
        raise DataError(f"{folder / 'state.json'}: doesn't list the dataset's files. Save it again.") from None


def _is_run(folder: Path) -> bool:
    return (folder / "run.json").exists() and ((folder / "config.json").exists() or (folder / ".lock").exists())


def _is_glob(location: str) -> bool:
    """A name that exists is no pattern, whatever its characters."""
    is_url = "://" in location and not location.startswith("file://")
    if is_url:
        return bool(_WILDCARD.search(location.partition("!")[2]))
    return bool(_WILDCARD.search(location)) and not os.path.exists(os.path.expanduser(location.removeprefix("file://")))


def _matches(location: str) -> list[Path]:
    archive, has_member, member = location.partition("!")
    if has_member and ("://" in archive or os.path.isfile(os.path.expanduser(archive))):
        root = local_path(f"{archive}!.")
        if (root / member).exists():
            return [local_path(location)]
        return sorted(local_path(f"{archive}!{name}") for name in glob.glob(member, root_dir=root, recursive=True))

    pattern = os.path.expanduser(location.removeprefix("file://"))
    matches = sorted(map(Path, glob.glob(pattern, recursive=True)))
    # A run that is kept beside its data must not come to read its own logs.
    named = set(Path(_WILDCARD.split(pattern)[0] + "_").parents)
    return [path for path in matches if not any(map(_is_run, {path, *path.parents} - named))]


def _locations(path: Any, place: tuple[str | int, ...]) -> tuple[str, ...]:
    items = path if isinstance(path, list | tuple) else [path]
    if not items or not all(isinstance(item, str | os.PathLike) for item in items):
        raise SectionError(place, f"expected a path, a list of paths, or a list of {{path, weight}}; got {show(path)}.")
    return tuple(map(os.fspath, items))


def _weighted(item: Any, index: int) -> Source:
    if not isinstance(item, Mapping):
        raise SectionError((index,), f"in a mix, every source has a weight: write {{path: {show(item)}, weight: ...}}.")
    keys = ("path", "weight")
    for key in item:
        if key not in keys:
            raise SectionError((index, key), f"unknown key.{did_you_mean(key, keys)} A source takes: path, weight.")
    for key in keys:
        if key not in item:
            raise SectionError((index, key), "is required.")
    weight = item["weight"]
    if isinstance(weight, bool) or not isinstance(weight, int | float) or not 0 < weight < math.inf:
        raise SectionError((index, "weight"), f"should be a number greater than 0; got {show(weight)}.")
    return Source(_locations(item["path"], (index, "path")), weight)
