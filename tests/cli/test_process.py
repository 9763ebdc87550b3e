"""A signal, a full disk or a closed stream loses no finished answer and destroys no file."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
from support import ROOT, assert_one_message, command, greedy, tokens

from paged_llama.cli.files import replacing
from paged_llama.stats import Stats

linux = pytest.mark.skipif(sys.platform != "linux", reason="uses signals, a shell or /dev/full")


@pytest.fixture
def signal_at(monkeypatch):
    """A real signal in the middle of a step. A careless library may swallow its exception."""

    def arrange(step, number=signal.SIGINT, swallowed=()):
        record = Stats.record

        def record_and_signal(stats, *args, **more):
            record(stats, *args, **more)
            if stats.steps == step:
                with suppress(*swallowed):
                    signal.raise_signal(number)

        monkeypatch.setattr(Stats, "record", record_and_signal)

    return arrange


@pytest.mark.parametrize("script", ["naive", "paged"])
@pytest.mark.parametrize("swallowed", [[], [KeyboardInterrupt]])
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_keeps_the_finished_answers(
    decode, tiny, signal_at, script, swallowed, number, status
):
    signal_at(9, number, swallowed)
    result = decode(script, [tokens(5), tokens(6)], [2, 50])
    assert_one_message(result, status, "interrupted")
    assert result.answers == [[greedy(tiny, tokens(5), 2)], []]
    assert [request["error"] for request in result.json["requests"]] == [None, "interrupted"]


def test_some_of_a_requests_samples_are_not_a_whole_answer(tiny, signal_at):
    signal_at(8)
    flags = ["--model", tiny, "--prompt", "Hi", "--samples", 9, "--max-running", 1, "--ignore-eos"]
    flags += ["--max-new-tokens", 3, "--num-blocks", 9]
    (request,) = command("paged", *flags, "--json").json["requests"]
    assert (len(request["outputs"]), request["error"]) == (3, "interrupted")
    out = command("paged", *flags).out
    assert "Only 3 of 9: interrupted" in out and "Answered: 0 of 1" in out


def test_a_signal_during_the_printout_waits_for_its_end(decode, tiny, monkeypatch):
    def dumps(*args, dumps=json.dumps):
        if "stats" in args[0]:
            signal.raise_signal(signal.SIGINT)
        return dumps(*args)

    expected = greedy(tiny, tokens(5), 2)
    monkeypatch.setattr("paged_llama.cli.report.json.dumps", dumps)
    result = decode("paged", [tokens(5)], 2)
    assert (result.status, result.answers) == (130, [[expected]])


def shell(tiny, rest, **environment):
    start = f"'{sys.executable}' llama3-paged.py --model '{tiny}' --num-blocks 9 --max-new-tokens 3"
    how = {"capture_output": True, "encoding": "cp1252", "timeout": 200}
    return subprocess.run(
        f"{start} {rest}", shell=True, cwd=ROOT, env=os.environ | environment, **how
    )


@linux
@pytest.mark.parametrize("library", ["torch", pytest.param("numba", marks=pytest.mark.slow)])
def test_ctrl_c_in_an_import_that_would_swallow_it(tiny, tmp_path, library):
    (tmp_path / f"{library}.py").write_text(
        "import signal\n"
        "try: signal.raise_signal(signal.SIGINT)\n"
        "except BaseException: raise ImportError('a false cause')\n"
    )
    done = shell(tiny, "--prompt Hi", PYTHONPATH=str(tmp_path))
    assert (done.returncode, done.stderr) == (130, "interrupted\n")


@linux
def test_standard_output_closed(tiny):
    done = shell(tiny, ">&-")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1) and "closed" in done.stderr


@linux
@pytest.mark.slow
@pytest.mark.parametrize("redirect", ["2>&-", "2>/dev/full"])
def test_notes_with_nowhere_to_go_leave_the_json_whole(tiny, redirect):
    done = shell(tiny, f"2 --prompt Hi --json {redirect}")  # a note says that the prompt repeats
    assert (done.returncode, len(json.loads(done.stdout)["requests"])) == (0, 2)


@linux
@pytest.mark.slow
def test_answers_that_a_full_disk_refuses_go_to_standard_error(tiny):
    done = shell(tiny, "--prompt Hi --json >/dev/full")
    answers, message = done.stderr.splitlines()[-2:]
    assert done.returncode == 1 and "No space left" in message
    assert json.loads(answers)["requests"][0]["outputs"]


@pytest.mark.slow
def test_closed_pipe(tiny):
    script = [sys.executable, ROOT / "llama3-paged.py", "--model", tiny, "--num-blocks", "99"]
    with subprocess.Popen(script, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.close()
        assert (child.stderr.read(), child.wait(200)) == (b"", 141)


@linux
@pytest.mark.slow
def test_a_console_that_cannot_show_the_text(tiny):
    done = shell(tiny, "--prompt 'é 你好 🦙'", PYTHONIOENCODING="cp1252")
    assert (done.returncode, done.stderr) == (0, "") and "[1] é ?? ?" in done.stdout


@pytest.mark.parametrize(
    "flags", ["replay --prompts {} --out {}", "simulate --lengths {} --plot {}"]
)
def test_an_output_may_not_be_an_input(tmp_path, flags):
    (file := tmp_path / "mine.svg").write_text("1,2")
    os.link(file, tmp_path / "other.svg")
    words = [word.format(tmp_path / "other.svg") for word in flags.split()[:-1]]
    assert_one_message(command(*words, file), 2, "would overwrite")
    assert file.read_text() == "1,2"


def test_a_write_that_fails_leaves_the_old_file(tmp_path):
    (old := tmp_path / "plot.png").write_text("old")
    with pytest.raises(OSError, match=r"plot\.png: No space"), replacing(old) as path:
        path.write_text("half")
        raise OSError(28, "No space left on device")
    assert old.read_text() == "old" and list(tmp_path.iterdir()) == [old]
    with replacing(old) as path:
        path.write_text("new")
    assert old.read_text() == "new" and list(tmp_path.iterdir()) == [old]
