"""Fetching URLs and unpacking archives into the cache, with cached-path's clients and under its names.

Its own `cached_path` serves only `hf://`. For other URLs it would never notice a change on a server that sends no ETag,
wait half a minute for one that is out of reach before it used a cached copy, and store the URL's credentials. It would
take a replaced archive with the same modification time for the old one, and fail on a file system without locks.
"""

import errno
import logging
import os
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

import cached_path
import requests
from cached_path.schemes import HttpClient, SchemeClient, get_scheme_client, get_supported_schemes

from accel.common.data_warnings import tell_once
from accel.common.errors import DataError, some_of
from accel.common.storage.cache import CacheError, cache_folder, file_digest, publish, taking_turns, writing_cache
from accel.common.storage.files import sync

logger = logging.getLogger(__name__)

_SECONDS_TO_ANSWER = 3  # if there is a copy to use instead
_REFUSALS_OF_HEAD = (400, 401, 403, 405, 501)  # a signature is for one method, and that is GET
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)


def fetch(url: str, name: str) -> Path:
    """Return the cached copy, updated if the server answers. It has the URL's file name, which tells its format.

    `name` stands for the URL in the cache and in messages.
    """
    folder = cache_folder("downloads")
    scheme = url.partition("://")[0]
    if scheme not in get_supported_schemes():
        raise DataError(
            f"{name}: can't be fetched: a URL starts with one of {some_of(sorted(get_supported_schemes()))}."
        )
    if scheme == "hf":  # the hub's client keeps names and works offline by itself
        return Path(cached_path.cached_path(url, folder, quiet=True))

    client = get_scheme_client(url)
    copy = latest = cached_path.find_latest_cached(name, folder)
    try:
        version = _version(client, has_copy=copy is not None)
    except client.recoverable_errors:
        if copy is None:
            raise
        tell_once(logger, name, "can't be reached; using the copy that was fetched before.")
    else:
        copy = folder / cached_path.resource_to_filename(name, version)
        if version is None:
            copy = _download(client, name, folder, version)
        else:
            _make_once(copy, lambda: _download(client, name, folder, version))
        if latest and copy != latest and copy.stat().st_mtime <= latest.stat().st_mtime:
            with suppress(OSError):  # the server is back at an earlier content, and offline the newest copy counts
                copy.touch()
    return _under_its_name(copy, url)


def unpack(archive: Path) -> Path:
    """Extract the archive into the cache, once, and return the folder of its members."""
    if archive.is_dir():
        return archive
    status = archive.stat()
    version = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    folder = cache_folder("archives") / cached_path.resource_to_filename(archive.resolve(), version)
    _make_once(folder, lambda: _extract(archive, folder))
    return folder


def _make_once(path: Path, make: Callable[[], object]) -> None:
    """Call `make` unless `path` exists, or another process makes it while this one waits for the lock."""
    if not path.exists():
        with taking_turns(path.with_name(f"{path.name}.lock")):
            if not path.exists():
                make()


def _version(client: SchemeClient, has_copy: bool) -> str | None:
    """Return the ETag, or another text that changes with the content. None if the server sends none."""
    if not isinstance(client, HttpClient):
        return client.get_etag()
    try:
        if has_copy:
            response = requests.head(client.resource, allow_redirects=True, timeout=_SECONDS_TO_ANSWER)
            client.validate_response(response)
        else:
            response = client.head_response  # which tries for longer
    except requests.HTTPError as error:
        if error.response is None or error.response.status_code not in _REFUSALS_OF_HEAD:
            raise
        with requests.get(client.resource, stream=True, timeout=10 * _SECONDS_TO_ANSWER) as response:
            client.validate_response(response)
    headers = response.headers
    if "ETag" not in headers and "Last-Modified" in headers:
        return f"{headers['Last-Modified']} {headers.get('Content-Length')}"
    return headers.get("ETag")


def _download(client: SchemeClient, name: str, folder: Path, version: str | None) -> Path:
    """Download into `folder`, and name the copy by its `version`, or without one by the hash of its content."""
    tell_once(logger, name, "fetching it.", logging.INFO)
    with _staged_in(folder) as staged:
        with open(staged, "wb") as file:
            client.get_resource(file)
        sync(staged)
        path = folder / cached_path.resource_to_filename(name, file_digest(staged) if version is None else version)
        publish(staged, path)
    return path


def _under_its_name(copy: Path, url: str) -> Path:
    name = PurePosixPath(unquote(urlsplit(url).path)).name
    if name in ("", ".."):
        return copy
    # The end of a name that is too long for the file system has the suffix.
    link = copy.parent / "named" / copy.name / name[-60:]
    if not link.exists():
        with writing_cache(link), suppress(FileExistsError):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(os.path.relpath(copy, link.parent))
    return link


def _extract(archive: Path, folder: Path) -> None:
    with _staged_in(folder.parent) as staged:
        staged.mkdir(0o700)  # the archive may be private
        if tarfile.is_tarfile(archive):
            with tarfile.open(archive) as members:
                cached_path.check_tarfile(members)  # refuses a member that leads outside the folder
                members.extractall(staged)
        elif zipfile.is_zipfile(archive):
            with zipfile.ZipFile(archive) as zipped:
                zipped.extractall(staged)
        else:
            raise ValueError("what stands before the '!' is not a zip or tar archive")
        try:
            staged.rename(folder)
        except OSError:
            if not folder.exists():  # or else another process was first
                raise


@contextmanager
def _staged_in(folder: Path) -> Iterator[Path]:
    """Yield a temporary path in a folder of the cache. Report a full or read-only disk as a `CacheError`."""
    try:
        with tempfile.TemporaryDirectory(prefix=".", dir=folder, ignore_cleanup_errors=True) as scratch:
            yield Path(scratch, "staged")
    except OSError as error:  # the errors of `requests` are of this class too
        raise CacheError.of(folder, error) if error.errno in _DISK_ERRORS else error from None
