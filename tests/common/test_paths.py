import errno
import fcntl
import functools
import http.server
import io
import os
import re
import shutil
import tarfile
import threading
from contextlib import contextmanager

import pytest

from accel import ConfigurationError
from accel.common.credentials import without_credentials
from accel.common.storage.paths import local_path, local_source
from accel.data.sources.corpus import describe


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCEL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    folder = tmp_path / "site"
    (folder / "inner").mkdir(parents=True)
    (folder / "inner" / "my words.conll").write_text("hello")
    for kind in ("gztar", "zip"):
        shutil.make_archive(folder / "data", kind, folder, "inner")
    return folder


class Handler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def send_head(self):
        self.server.requests.append(self.command)
        if self.server.is_down:
            return self.send_error(503)
        return super().send_head()


@contextmanager
def serving(folder, handler=Handler):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(handler, directory=folder)) as server:
        server.requests = []
        server.is_down = False
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def no_locks(*arguments):
    raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))


@pytest.mark.parametrize("has_locks", [True, False])
def test_urls_and_members_keep_their_names(site, tmp_path, monkeypatch, has_locks):
    flock = fcntl.flock

    def flock_outside_the_cache(file, operation):
        status = os.fstat(file if isinstance(file, int) else file.fileno())
        in_cache = any(os.path.samestat(status, path.lstat()) for path in (tmp_path / "cache").rglob("*"))
        return no_locks() if in_cache else flock(file, operation)

    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", flock_outside_the_cache)
    with serving(site) as server:
        locations = [f"{server.url}/inner/my%20words.conll?raw=1", (site / "inner" / "my words.conll").as_uri()]
        for base in (server.url, site, site.as_uri()):
            locations += [f"{base}/{name}!inner/my words.conll" for name in ("data.tar.gz", "data.zip")]
        for location in locations * 2:
            path = local_path(location)
            assert (path.name, path.read_text()) == ("my words.conll", "hello")
        assert server.requests.count("GET") == 3


def test_a_changed_download_is_fetched_again(site):
    with serving(site) as server:
        (site / "a.txt").write_text("one")
        assert local_path(f"{server.url}/a.txt").read_text() == "one"
        (site / "a.txt").write_text("two")
        os.utime(site / "a.txt", (10**9, 10**9))
        assert local_path(f"{server.url}/a.txt").read_text() == "two"


def test_the_last_content_that_was_served_is_used_offline(site):
    with serving(site) as server:
        for text, date in [("one", 10**9), ("two", 2 * 10**9), ("one", 10**9)]:
            (site / "a.txt").write_text(text)
            os.utime(site / "a.txt", (date, date))
            assert local_path(f"{server.url}/a.txt").read_text() == text
        server.is_down = True
        assert local_path(f"{server.url}/a.txt").read_text() == "one"


def test_a_replaced_archive_is_unpacked_again_though_its_date_is_the_same(site):
    for text in ("one", "another"):
        (site / "inner" / "a.txt").write_text(text)
        archive = shutil.make_archive(site / "data", "zip", site, "inner")
        os.utime(archive, (10**9, 10**9))
        assert local_path(f"{archive}!inner/a.txt").read_text() == text


def test_the_copy_is_used_after_one_try_when_the_server_is_down(site, caplog):
    with serving(site) as server:
        location = f"{server.url}/data.zip!inner/my words.conll"
        path = local_path(location)
        server.requests.clear()
        server.is_down = True
        assert local_path(location) == path
        assert server.requests == ["HEAD"]
    assert local_path(location) == path
    assert caplog.text.count("data.zip: can't be reached") == 1


def test_what_is_missing_is_named(site):
    with serving(site) as server, pytest.raises(ConfigurationError, match="can't be fetched: it is not there"):
        local_path(f"{server.url}/absent.txt")
    faults = {
        "data.zap": r"no such file.*Did you mean 'data\.zip'",
        "data.zap!a": r"no such file.*Did you mean 'data\.zip'",
        "data.zip!my words.conll": r"has no member.*Did you mean 'inner/my words\.conll'",
        "data.zip!..": "has no member",
        "inner/my words.conll!a": "not a zip or tar archive",
    }
    for name, message in faults.items():
        with pytest.raises(ConfigurationError, match=message):
            local_path(f"{site}/{name}")


def test_an_archive_writes_nothing_outside_its_folder(site, tmp_path):
    with tarfile.open(site / "bad.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("../../stray"), io.BytesIO())
    with pytest.raises(ConfigurationError, match="outside"):
        local_path(f"{site}/bad.tar!a")
    assert not list(tmp_path.rglob("stray"))


def test_the_source_of_a_member_is_its_archive(site):
    assert local_source(f"{site}/data.zip!inner/a") == site / "data.zip"
    assert local_source(site.as_uri()) == site
    assert local_source("pydoc:train") is None


class Signing(Handler):
    """As a store of objects behind a signed URL: it refuses HEAD. Nor does it say when a file changed."""

    def send_head(self):
        return super().send_head() if self.command == "GET" and "sig=old" not in self.path else self.send_error(403)

    def send_header(self, name, value):
        if name != "Last-Modified":
            super().send_header(name, value)


def test_a_signed_url_gives_todays_content_and_shows_no_secret(site, caplog):
    caplog.set_level("INFO", "accel")
    with serving(site, Signing) as server:
        url = server.url.replace("//", "//reader:sesame@") + "/a.txt?sheet=2&sig="
        (site / "a.txt").write_text("one")
        assert local_path(url + "monday") == local_path(url + "tuesday")
        (site / "a.txt").write_text("two")
        assert local_path(url + "tuesday").read_text() == "two"
        with pytest.raises(ConfigurationError, match=r"a\.txt\?sheet=2: can't be fetched: 403") as refusal:
            local_path(url + "old")
    shown = caplog.text + str(refusal.value) + describe(url + "monday")
    assert "a.txt?sheet=2: fetching" in shown and not re.search("sesame|day|=old", shown)


def test_a_url_keeps_what_names_its_file():
    signed = "https://a.example/b.zip?versionId=3&X-Amz-Date=1&X-Amz-Signature=f0!c@d.csv"
    assert without_credentials(signed) == "https://a.example/b.zip?versionId=3!c@d.csv"
    assert without_credentials("data/a@b?.csv") == "data/a@b?.csv"
