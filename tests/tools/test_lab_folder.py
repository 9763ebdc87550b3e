"""Inside a lab folder, a command either works on the student's script or says why it cannot."""

import json
import os

import pytest
from support import ROOT, Result, assert_one_message, command, greedy, process, tokens
from support.labs import fill_in, stored, todays

from paged_llama.__main__ import COMMANDS
from paged_llama.tools.lab.stages import PAGED

PROMPTS = [tokens(18) + tokens(count) for count in (2, 9, 5)]
POLICIES = "paged_llama.extras.policies"
TOO_NEW_FOR_VERSION_1 = {"graphs", "parallel", "speculate", "window"}
TOO_NEW_FOR_VERSION_1 |= {"replay window", "replay speculate"}

# The package imports the script once, so a folder needs a process. It runs many commands there.
RUN_COMMANDS = """
import dataclasses, json, sys
from support import command
print(json.dumps([dataclasses.asdict(command(*words)) for words in json.loads(sys.argv[1])]))
"""


def run_inside(folder, script, commands):
    (folder / "llama3-paged.py").write_text(script, "utf-8")
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    done = process("-c", RUN_COMMANDS, json.dumps(list(commands.values())), cwd=folder, env=env)
    assert done.status == 0, done.err
    return {name: Result(**result) for name, result in zip(commands, done.json, strict=True)}


@pytest.fixture
def commands(tiny, tmp_path):
    """A small run of each command, by a name that begins with the command's."""
    path = tmp_path / "prompts.json"
    path.write_text(json.dumps([{"prompt_token_ids": prompt} for prompt in PROMPTS]))
    run = ["3", "--model", tiny, "--prompts", str(path), "--device", "cpu", "--json"]
    run += ["--max-new-tokens", "12", "--ignore-eos"]
    tight = [*run, "--num-blocks", "14", "--block-size", "4"]
    roomy = [*run, "--kv-memory", "8MB"]
    page = ["--out", str(tmp_path / "replay.html")]
    words = {name: [name, *tight] for name in ("watch", "swap", "speculate", "int8", "graphs")}
    return words | {
        "beam": ["beam", *run, "--num-blocks", "40", "--block-size", "4", "--width", "2"],
        "window": ["window", *tight, "--window-blocks", "2"],
        "parallel": ["parallel", *tight],
        "vattention": ["vattention", *roomy],
        "replay": ["replay", *tight, *page],
        "replay window": ["replay", *tight, *page, "--lesson", "window"],
        "replay speculate": ["replay", *tight, *page, "--lesson", "speculate"],
        "compare": ["compare", *roomy, "--scheduler", f"{POLICIES}:LongestPrefixFirst"],
        "simulate": ["simulate", "5", "--scheduler", f"{POLICIES}:ShortestFirst"],
    }


def test_every_command_is_tried(commands):
    assert COMMANDS.keys() - commands.keys() == {"lab", "serve"}  # these are tried further down


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "refused"),
    [(1, TOO_NEW_FOR_VERSION_1), (2, set())],
)
def test_in_a_solved_folder_of_an_earlier_version(commands, tiny, tmp_path, version, refused):
    results = run_inside(tmp_path, stored(version, "solved"), commands)
    failed = {name: result.err for name, result in results.items() if result.status}
    assert failed.keys() == refused, failed
    for name in refused:
        assert_one_message(results[name], 2, "llama3-paged.py", "it has no", "another folder")
    for name in {"watch", "swap", "speculate", "graphs", "parallel", "replay"} - refused:
        assert results[name].answers == [[greedy(tiny, prompt, 12)] for prompt in PROMPTS], name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("raise NotImplementedError", "", "its cached_prefix is not written yet"),
        ("pass", "def unused(self, seq)", "it has no BlockManager.cached_prefix"),
    ],
)
def test_a_policy_calls_a_helper_that_the_student_did_without(commands, tmp_path, old, new, words):
    header = "def cached_prefix(self, seq: Sequence) -> list[int]"
    script = stored(2, "solved").replace("self.cached_prefix(", "self.look_up(")
    script = script.replace(
        header, f"{new or header}:\n        {old}\n\n    def look_up(self, seq)"
    )
    result = run_inside(tmp_path, script, {"compare": commands["compare"]})["compare"]
    assert_one_message(result, 2, words, "another folder")


@pytest.mark.parametrize("name", sorted(COMMANDS.keys() - {"lab", "vattention"}))
def test_an_unfinished_lab_is_refused(tmp_path, monkeypatch, name):
    half_done = fill_in(todays(PAGED), stored(2, "solved"), 5)
    (tmp_path / "llama3-paged.py").write_text(half_done, "utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    assert_one_message(command(name), 2, f"`{name}`", "fork is not written yet", "another folder")


def test_a_script_that_does_not_parse_stops_other_commands_but_not_the_lab(tmp_path, monkeypatch):
    (tmp_path / "llama3-paged.py").write_text("def (", "utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    assert_one_message(command("watch"), 2, "cannot read", "line 1")
    assert command("lab", tmp_path, "--kernel").status == 0
