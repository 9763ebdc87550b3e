"""The live block map."""

import contextlib
import io
import json
import os
import re
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
from rich.cells import cell_len
from support import command, greedy, tokens

from paged_llama.__main__ import make_parser
from paged_llama.model.tokenizer import load_tokenizer
from paged_llama.tools.watch import screen
from paged_llama.tools.watch.command import main

NASTY = "\x1b[2J[bold]x[/bold] 漢字"
COLOUR = re.compile(r"\x1b\[[\d;]*m")
UP = "\x1b[1A"
ERASING = re.compile(r"\r(?:\x1b\[2K|\x1b\[1A)+")


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def terminal(monkeypatch):
    for name, value in {"TERM": "xterm-256color", "COLUMNS": "80", "LINES": "24"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("NO_COLOR", raising=False)
    return Terminal()


@pytest.fixture
def watch(tiny):
    """Runs `watch` on the present standard streams, which `support.command` would replace."""

    def run(*flags):
        fixed = ["--model", tiny, "--device", "cpu", "--attention", "torch", "--ignore-eos"]
        argv = ["watch", *fixed, "--max-new-tokens", 4, "--num-blocks", 8, *flags]
        argv = [str(word) for word in argv]
        return main(make_parser(argv).parse_args(argv))

    return run


def frames(text):
    return ["Step " + frame for frame in re.split(r"(?m)^Step ", text)[1:]]


def test_watching_changes_nothing_and_leaves_standard_output_to_the_json(decode, tiny):
    prompts, flags = [tokens(15), tokens(17)], ["--num-blocks", 3, "--attention", "torch"]
    watched, plain = (decode(name, prompts, 20, *flags) for name in ("watch", "paged"))
    assert watched.answers == [[greedy(tiny, prompt, 20)] for prompt in prompts]
    assert watched.stats | {"generate_seconds": 0} == plain.stats | {"generate_seconds": 0}
    assert "waiting 1: B" in watched.err and "\x1b" not in watched.err


def test_a_frame_shows_owners_fill_sharing_and_the_cache(decode):
    prompts = [tokens(16) + tokens(4), tokens(16) + tokens(8)]
    shown = frames(decode("watch", prompts, 2, "--num-blocks", 4, "--attention", "torch").err)
    assert "0 * ▇▇▇▇▇▇▇▇ 1 A ▇▇▁▁▁▁▁▁ 2 B ▇▇▇▇▁▁▁▁ 3 ." in " ".join(shown[0].split())
    assert "A owned 2   * shared 1   ~ cached 0   . free 1" in shown[0]
    assert "20 of 48 slots empty" in shown[0] and "B table [0 2]" in shown[0]
    assert "0 ~ 1 . 2 . 3 ." in " ".join(shown[-1].split())


def test_slots_that_await_their_chunk_are_not_called_empty(decode):
    flags = ["--max-batch-tokens", 20, "--num-blocks", 8, "--attention", "torch"]
    first = frames(decode("watch", [tokens(100)], 2, *flags).err)[0]
    assert "Step 1 |" in first and "12 of 112 slots empty" in first


@pytest.mark.parametrize(
    ("count", "blocks", "size", "title"),
    [
        (1, 1, 512, "1 block of 512 slots ─"),
        (4, 100, 16, "100 blocks of 16 slots ─"),
        (4, 20_000, 16, "16 slots, all free from"),
        (60, 200_000, 1, "to a cell"),
    ],
)
def test_any_pool_fits_80_by_24(watch, terminal, count, blocks, size, title):
    prompts = [f"--prompt={number} {NASTY}" for number in range(count)]
    with contextlib.redirect_stderr(terminal), mock.patch.object(screen, "REDRAW_SECONDS", 0):
        watch(*prompts, "--num-blocks", blocks, "--block-size", size, "--json")
    shown = frames(ERASING.sub("", COLOUR.sub("", terminal.getvalue())))
    assert title in shown[-1] and "\x1b" not in "".join(shown)
    for frame in shown:
        assert frame.count("\n") < 24 and max(map(cell_len, frame.split("\n"))) < 80
        assert frame.splitlines()[-1].startswith("freed")  # nothing was cut off to fit
    moves = [erasing.count(UP) for erasing in ERASING.findall(terminal.getvalue())]
    assert moves == [frame.count("\n") for frame in shown[:-1]]


@pytest.mark.parametrize("no_color", [False, True])
def test_no_color(watch, terminal, monkeypatch, no_color):
    if no_color:
        monkeypatch.setenv("NO_COLOR", "1")
    with contextlib.redirect_stdout(terminal):
        watch("--prompt", "Hi")
    assert bool(COLOUR.search(terminal.getvalue())) != no_color


def test_markup_and_escapes_stay_text(decode, tiny):
    prompt = load_tokenizer(Path(tiny)).plain("\x1b[2J[bold]x")
    shown = decode("watch", [prompt], 2, "--attention", "torch").err
    assert r"\x1b[2J[bold]x" in frames(shown)[0] and "\x1b" not in shown


def test_a_stream_that_has_only_ascii_gets_ascii_bars(watch):
    stream = io.TextIOWrapper(io.BytesIO(), "ascii", errors="replace")
    with contextlib.redirect_stdout(stream):
        watch("--prompt", "Hi")
    stream.flush()
    assert b"0 A ########" in stream.buffer.getvalue()


@pytest.mark.parametrize("live", [False, True])
def test_a_delay_draws_every_step_and_pauses_off_the_clock(watch, terminal, capsys, live):
    stream, pauses = terminal if live else io.StringIO(), []

    def sleep(seconds):
        pauses.append((seconds, stream.getvalue().count("Latest events")))

    with (
        contextlib.redirect_stderr(stream),
        mock.patch.object(time, "sleep", sleep),
        mock.patch.object(time, "perf_counter", lambda: 30.0 * len(pauses)),
    ):
        watch("--prompt", "Hi", "--json", "--delay", 30)
    assert re.findall(r"Step (\d+) \|", stream.getvalue()) == list("012344")
    assert pauses == [(30, drawn) for drawn in range(1, 6)]  # none after the last frame
    assert json.loads(capsys.readouterr().out)["stats"]["generate_seconds"] == 0


@pytest.mark.parametrize(("failure", "status"), [(KeyboardInterrupt, 130), (BrokenPipeError, 141)])
def test_a_run_cut_short_keeps_its_finished_answers(tiny, failure, status):
    def draw(self, observer):
        if self.run.requests[0].outputs:
            raise failure

    flags = ["--model", tiny, "--device", "cpu", "--num-blocks", 3, "--attention", "torch"]
    prompts = ["--prompt", "first", "--prompt", "second", "--max-new-tokens", 4]
    with mock.patch.object(screen.Screen, "draw", draw):
        result = command("watch", *flags, *prompts, "--max-running", 1)
    shown = result.out if status == 130 else result.err
    assert result.status == status and "[1] first" in shown and "[2]" not in shown


def test_the_json_survives_a_closed_pipe_for_the_frames(watch, capsys):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as closed, mock.patch.object(sys, "stderr", closed):
        assert watch("--prompt", "Hi", "--json") == 0
    assert '"finish_reason": "length"' in capsys.readouterr().out
