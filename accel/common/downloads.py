"""Fetching URLs and unpacking archives into the cache, with cached-path's clients and under its names.

Its own `cached_path` would wait half a minute for a server that is out of reach before it used a cached copy, never
notice a change on a server that sends no ETag, and fail on a file system without locks.
"""

import errno
import logging
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

import cached_path
import requests
from cached_path.schemes import HttpClient, SchemeClient, get_scheme_client, get_supported_schemes

from accel.common.cache import CacheError, cache_folder, publish, taking_turns, writing_cache
from accel.common.errors import DataError, some_of
from accel.common.files import staging_path, sync
from accel.common.notices import tell_once

logger = logging.getLogger(__name__)

_SECONDS_TO_ANSWER = 3  # if there is a copy to use instead
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)


def fetch(url: str) -> Path:
    """The cached copy, brought up to date if the server answers. It has the URL's file name, which tells its format."""
    folder = cache_folder("downloads")
    scheme = url.partition("://")[0]
    if scheme not in get_supported_schemes():
        raise DataError(
            f"{url}: can't be fetched: a URL starts with one of {some_of(sorted(get_supported_schemes()))}."
        )
    if scheme == "hf":  # the hub's client keeps names and works offline by itself
        return Path(cached_path.cached_path(url, folder, quiet=True))

    client = get_scheme_client(url)
    copy = cached_path.find_latest_cached(url, folder)
    try:
        version = _version(client, has_copy=copy is not None)
    except client.recoverable_errors:
        if copy is None:
            raise
        tell_once(logger, url, "can't be reached; using the copy that was fetched before.")
    else:
        copy = folder / cached_path.resource_to_filename(url, version)
        _download(client, copy)
    return _under_its_name(copy, url)


def unpack(archive: Path) -> Path:
    """The folder that has the archive's members."""
    if archive.is_dir():
        return archive
    status = archive.stat()
    name = cached_path.resource_to_filename(archive.resolve(), f"{status.st_size} {status.st_mtime_ns}")
    folder = cache_folder("archives") / name
    if not folder.exists():
        with taking_turns(folder.with_name(f"{name}.lock")):
            if not folder.exists():
                _unpack_into(folder, archive)
    return folder


def _version(client: SchemeClient, has_copy: bool) -> str | None:
    """What changes when the content does. None if the server doesn't say."""
    if not isinstance(client, HttpClient):
        return client.get_etag()
    if has_copy:
        response = requests.head(client.resource, allow_redirects=True, timeout=_SECONDS_TO_ANSWER)
        client.validate_response(response)
    else:
        response = client.head_response  # which tries for longer
    headers = response.headers
    if "ETag" not in headers and "Last-Modified" in headers:
        return f"{headers['Last-Modified']} {headers.get('Content-Length')}"
    return headers.get("ETag")


def _download(client: SchemeClient, path: Path) -> None:
    if path.exists():
        return
    with taking_turns(path.with_name(f"{path.name}.lock")):
        if path.exists():
            return
        logger.info("Fetching %s.", client.resource)
        staged = staging_path(path)
        try:
            with open(staged, "wb") as file:
                client.get_resource(file)
            sync(staged)
            publish(staged, path)
        except OSError as error:  # the errors of `requests` are of this class too
            raise CacheError.of(path, error) if error.errno in _DISK_ERRORS else error from None
        finally:
            with suppress(OSError):
                staged.unlink()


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


def _unpack_into(folder: Path, archive: Path) -> None:
    """cached-path checks that no member leads outside, and needs a lock. If the cache has none, a local disk does."""
    with writing_cache(folder):
        scratch = Path(tempfile.mkdtemp(prefix=".", dir=folder.parent))
    try:
        with taking_turns(scratch / "probe") as has_locks:
            if has_locks:
                unpacked = _extract(archive, scratch)
            else:
                with tempfile.TemporaryDirectory() as local:
                    unpacked = Path(shutil.move(_extract(archive, Path(local)), scratch))
        try:
            unpacked.rename(folder)
        except OSError:
            if not folder.exists():  # or else another process was first
                raise
    except OSError as error:
        raise CacheError.of(folder, error) if error.errno in _DISK_ERRORS else error from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _extract(archive: Path, scratch: Path) -> Path:
    unpacked = Path(cached_path.cached_path(archive, scratch, extract_archive=True, quiet=True))
    if not unpacked.is_dir():
        raise ValueError("what stands before the '!' is not a zip or tar archive")
    return unpacked
