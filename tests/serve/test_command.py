"""`serve` as a command: its flags, its greeting, Ctrl-C and its benchmark."""

import json
import resource
import runpy
import shlex
import signal
import subprocess
import sys

import httpx
import pytest
from support import (
    ROOT,
    Result,
    assert_one_message,
    command,
)
from support.server import HELLO

from paged_llama.serve.command import allow_connections, greeting, listen, warn_if_open_to_all
from paged_llama.serve.flags import ServerSettings


def test_the_limit_on_open_files_is_raised_and_never_lowered():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, before[1]))
        for count in (300, 100):
            allow_connections(count)
            assert resource.getrlimit(resource.RLIMIT_NOFILE) == (300, before[1])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_a_port_in_use_is_one_line():
    with listen("127.0.0.1", 0) as taken:
        port = taken.getsockname()[1]
        assert_one_message(command("serve", "--port", port), 2, f"--port {port}", "in use")


def test_a_missing_extra_and_an_empty_key_are_one_line(monkeypatch):
    assert_one_message(command("serve", "--api-key", ""), 2, "--api-key", "is empty")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert_one_message(command("serve"), 2, "pip install uvicorn")


@pytest.mark.parametrize(
    ("address", "key", "warned"),
    [("127.0.0.1", None, 0), ("::1", None, 0), ("0.0.0.0", None, 1), ("0.0.0.0", "secret", 0)],
)
def test_serving_beyond_loopback_without_a_key_warns(capsys, address, key, warned):
    settings = ServerSettings(model_name="tiny", api_key=key)
    assert "secret" not in greeting(settings, address, 8000)
    warn_if_open_to_all(settings, address)
    assert capsys.readouterr().err.count("warning") == warned


def test_the_printed_request_is_quoted_for_windows(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    settings = ServerSettings(model_name="R&D", api_key="secret")
    line = greeting(settings, "127.0.0.1", 8000).split("\n")[1]
    assert not set(line) & set("'$&|<>^")
    *_, header, _, body = shlex.split(line)  # within double quotes, the rules for \" are the same
    assert header == "Authorization: Bearer %API_KEY%" and json.loads(body)["messages"]


def test_an_origin_or_host_that_no_browser_would_send_is_one_line():
    for origin in ("localhost:3000", "http://localhost:3000/", ""):
        assert_one_message(command("serve", "--allowed-origins", origin), 2, "--allowed-origins")
    for host in ("http://proxy.test", "proxy.test:443", "*.test", ""):
        assert_one_message(command("serve", "--allowed-hosts", host), 2, "--allowed-hosts")


@pytest.mark.slow
def test_the_printed_request_works_and_ctrl_c_ends_a_stream_cleanly(tiny):
    flags = ["--model", tiny, "--device", "cpu", "--kv-memory", "8MB", "--port", "0"]
    flags += ["--allowed-hosts", "proxy.test"]
    line = [sys.executable, "-m", "paged_llama", "serve", *flags]
    how = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": ROOT}
    how["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # even under `&`
    with subprocess.Popen(line, **how) as server, httpx.Client(trust_env=False, timeout=60) as http:
        try:
            assert "http://127.0.0.1:" in server.stdout.readline()
            _, url, *_, body = shlex.split(server.stdout.readline())
            answered = http.post(url, content=body, headers={"Host": "proxy.test"})
            assert answered.json()["choices"][0]["message"]["content"]
            endless = {"messages": HELLO, "n": 64, "ignore_eos": True, "stream": True}
            with http.stream("POST", url, json=endless) as stream:
                lines = stream.iter_lines()
                next(lines)
                server.send_signal(signal.SIGINT)
                assert "shutting down" in list(lines)[-4]
            result = Result(server.wait(60), *server.communicate())
        finally:
            server.kill()
    assert_one_message(result, 130, "interrupted")


@pytest.mark.slow
def test_the_benchmark_and_a_short_soak(tiny, monkeypatch, capsys):
    sizes = ["--requests", "3", "--rounds", "1", "--visits", "64"]
    monkeypatch.setattr(sys, "argv", ["benchmarks.serve", "--model", tiny, *sizes])
    monkeypatch.chdir(ROOT)
    runpy.run_module("benchmarks.serve", run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    assert any("serve" in line and line.endswith("| 3 of 3 |") for line in lines)
    total, answered, abandoned, refused, wrong, _, left, held, _ = (
        lines[-1].strip("| ").split(" | ")
    )
    assert (total, abandoned, wrong, left, held) == ("64", "22", "0", "0", "0")
    assert int(answered) > int(refused) > 0
