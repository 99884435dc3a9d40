"""Whatever a config does, the process that reads it goes on."""

import os
import signal
import threading

import pytest

from accel import ConfigurationError
from accel.cluster.signals import stop_requests
from accel.common.config import jsonnet
from accel.common.config.loading import load_config
from accel.common.errors import Preempted

ENDLESS = "local f(n) = if n == 0 then 1 else f(n - 1) + f(n - 1); { a: f(80) }"


@pytest.mark.parametrize(
    ("text", "limits", "message"),
    [
        (ENDLESS, {"MAX_SECONDS": 1}, "longer to evaluate than the limit"),
        (
            "local f(s, n) = if n == 0 then s else f(std.join('', [s, s]), n - 1); { a: f('ab', 45) }",
            {"MAX_MEMORY_BYTES": 1 << 28},
            "more memory to evaluate than the limit of 256 MiB",
        ),
        ("{ a: " + "!" * 1_000_000 + "true }", {}, "too deep"),
        ("{ a: std.range(1, 1000) }", {"MAX_RESULT_CHARACTERS": 1000}, "more JSON than the limit"),
        ("{ a: std.foldl(function(inner, _) [inner], std.range(1, 120), 0) }", {}, "nested more than 100"),
    ],
    ids=["time", "memory", "stack", "size", "depth"],
)
def test_config_past_a_limit_is_refused(tmp_path, monkeypatch, capfd, text, limits, message):
    for name, limit in limits.items():
        monkeypatch.setattr(jsonnet, name, limit)
    (tmp_path / "bad.jsonnet").write_text(text)
    with pytest.raises(ConfigurationError, match=rf"bad\.jsonnet: .*{message}"):
        load_config(tmp_path / "bad.jsonnet")
    assert capfd.readouterr() == ("", "")


def test_a_long_sum_is_evaluated():
    assert load_config({}, "{ a: " + "+".join(["1"] * 20_000) + " }") == {"a": 20_000}


def test_a_trace_is_logged(caplog):
    caplog.set_level("INFO", "accel")
    assert load_config({}, "{ a: std.trace('got here', 1) }") == {"a": 1}
    assert "got here" in caplog.text


def test_a_stop_signal_ends_an_endless_config_but_not_an_ordinary_one():
    with stop_requests():
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGTERM]).start()
        with pytest.raises(Preempted, match="config"):
            load_config({}, ENDLESS)
        assert load_config({}, "{ a: 1 }") == {"a": 1}
