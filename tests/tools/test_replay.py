"""What `replay` records and writes. test_replay_page.py opens the page."""

import errno
import json
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import VOCAB, assert_one_message, command, greedy, tokens

from paged_llama import paged
from paged_llama.cli import report
from paged_llama.model.tokenizer import load_tokenizer
from paged_llama.tools.replay.words import words_of

A = 64  # the tiny Llama's token for the letter a


@pytest.fixture
def out(tmp_path):
    return tmp_path / "page.html"


@pytest.fixture
def record(tiny, out):
    fixed = ["--model", tiny, "--device", "cpu", "--attention", "torch", "--json", "--out", out]
    return lambda *flags: command("replay", *fixed, *flags)


def data(out):
    return json.loads(re.search(r'application/json">(.*?)</script>', out.read_text("utf-8"))[1])


def events(out):
    return [event for frame in data(out)["frames"] for event in frame["events"]]


def test_the_default_run_has_all_five_events(record, out):
    stats = record().stats
    kinds = [event["kind"] for event in events(out)]
    assert {"allocated", "shared", "copied", "preempted", "freed"} <= set(kinds)
    assert kinds.count("preempted") == stats["preemptions"]
    assert kinds.count("copied") == stats["copied_blocks"]


def test_options_are_honoured_even_at_their_usual_defaults(record, out):
    flags = ["--samples=1", "--max-new-tokens", 3, "--temperature", 0, "--max-seq-len", 100]
    result = record(*flags, "--block-size", 8, "--num-blocks", 40)
    model = result.json["config"]["model"]
    prompts = [request["prompt_token_ids"] for request in result.json["requests"]]
    assert result.answers == [[greedy(model, prompt, 3)] for prompt in prompts]
    assert [data(out)[key] for key in ("blockSize", "numBlocks", "maxSeqLen")] == [8, 40, 100]


@pytest.mark.parametrize(
    ("lesson", "flags"),
    [("speculate", ["--draft", 2]), ("window", ["--window-blocks", 2, "--sink-blocks", 2])],
)
def test_recording_a_lesson_changes_nothing(decode, out, lesson, flags):
    run = [[tokens(30), tokens(9)], 40, *flags, "--block-size", 4, "--num-blocks", 20]
    recorded, plain = decode("replay", *run, "--lesson", lesson, "--out", out), decode(lesson, *run)
    assert recorded.answers == plain.answers
    assert recorded.stats | {"generate_seconds": 0} == plain.stats | {"generate_seconds": 0}
    assert recorded.stats["steps"] != decode("paged", *run[:2], *run[-4:]).stats["steps"]


@pytest.mark.parametrize(
    ("flags", "lesson"),
    [(["--draft", 4], "speculate"), (["--lesson", "speculate", "--sink-blocks", 0], "window")],
)
def test_a_lessons_option_needs_its_lesson(record, flags, lesson):
    assert_one_message(record(*flags), 2, f"{flags[-2]} needs --lesson {lesson}")


def test_no_event_names_a_hole(decode, out):
    flags = ["--window-blocks", 2, "--block-size", 4, "--num-blocks", 4, "--samples", 2]
    decode("replay", [tokens(18)], 9, "--lesson", "window", *flags, "--out", out)
    seen = events(out)
    assert {"slid", "shared", "preempted", "freed"} <= {event["kind"] for event in seen}
    assert min(block for event in seen for block in event["blocks"]) == 0
    assert seen[0]["text"] == "starts and takes blocks 0, 1, 2 for 12 tokens"
    assert "others" not in seen[-1]["text"]


def test_guesses_are_told_as_the_speculator_counts_them(decode, out):
    flags = ["--lesson", "speculate", "--draft", 6, "--block-size", 4, "--num-blocks", 40]
    stats = decode("replay", [tokens(30), tokens(9)], 40, *flags, "--out", out).stats
    told = "\n".join(f"{event['kind']}: {event['text']}" for event in events(out))
    assert sum(map(int, re.findall(r"writes (\d+) guessed", told))) == stats["drafted_tokens"]
    assert sum(map(int, re.findall(r"keeps (\d+) of", told))) == stats["accepted_tokens"] > 0
    assert re.search(r"allocated: takes block \d+ for its guesses", told)
    assert re.search(r"rejected: keeps \d of \d guessed tokens and gives back block \d+:", told)
    assert told.count("rejected:") == len(re.findall("the model chose “.+”, not “.+”", told))


def test_an_answer_that_ends_on_a_guess_rejects_nothing(record, out):
    def compute(self, work, batch=None):
        """A model that goes round the letters a, b, c, d."""
        wanted = (batch or paged.Batch(work, 4, "cpu")).last.long()
        ids = paged.Batch(work, 4, "cpu").ids[wanted].long()
        return torch.eye(VOCAB)[A + (ids - A + 1) % 4]

    prompt = out.with_name("prompt.json")
    prompt.write_text(json.dumps([{"prompt_token_ids": [A + n % 4 for n in range(8)]}]))
    flags = ["--prompts", prompt, "--block-size", 4, "--num-blocks", 8, "--stop", "c"]
    with mock.patch.object(paged.KVCache, "compute", compute):
        assert record(1, "--lesson", "speculate", *flags).status == 0
    [verdict] = [event for event in events(out) if event["text"].startswith("keeps")]
    assert verdict["kind"] == "accepted"
    assert verdict["text"] == "keeps 1 of 4 guessed tokens, and then its answer ends"


POLICIES = """
from paged_llama.paged import Scheduler

class Oldest(Scheduler):
    def victim(self, candidates):
        return candidates[0]

class Greedy(Scheduler):
    def chunk(self, seq, budget):
        return super().chunk(seq, budget) + (self.stats.steps == 2)
"""


@pytest.fixture
def policies(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text(POLICIES)
    return path


def test_a_users_scheduler_decides_what_is_recorded(decode, out, policies):
    def first(kind, *flags):
        prompts = [tokens(16, 1), tokens(16, 2), tokens(15, 3)]
        assert decode("replay", prompts, 3, "--num-blocks", 3, "--out", out, *flags).status == 0
        index = next(event["seq"] for event in events(out) if event["kind"] == kind)
        return data(out)["sequences"][index]["name"]

    assert first("preempted") == "C"
    assert first("preempted", "--scheduler", f"{policies}:Oldest") == "A"
    assert first("allocated", "--scheduler", "paged_llama.extras.policies:ShortestFirst") == "C"


def test_a_scheduler_that_breaks_a_rule_is_told_which_and_gets_the_page_so_far(
    decode, out, policies
):
    result = decode("replay", [tokens(5)], 9, "--scheduler", f"{policies}:Greedy", "--out", out)
    assert_one_message(result, 2, "Greedy breaks a rule", "only tokens not yet computed")
    assert data(out)["frames"][-1]["step"] == 2


def test_a_scheduler_is_neither_combined_with_a_lesson_nor_overwritten(record, policies):
    mine = ["--scheduler", f"{policies}:Oldest"]
    assert_one_message(record(*mine, "--lesson", "window"), 2, "--lesson", "--scheduler")
    assert_one_message(record(*mine, "--out", policies), 2, "would overwrite")


def test_the_default_path_is_checked_before_the_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "replay.html").mkdir()
    assert_one_message(command("replay", "--model", tmp_path), 2, "cannot write replay.html")


def test_a_write_that_fails_keeps_the_old_page(decode, out):
    def fill_the_disk(path, text, *how, real=Path.write_text):
        real(path, text[:1000], *how)
        if path.suffix == ".html":
            raise OSError(errno.ENOSPC, "No space left on device")

    out.write_text("the old page")
    with mock.patch.object(Path, "write_text", fill_the_disk):
        result = decode("replay", [tokens(5)], 2, "--out", out)
    assert result.status and f"cannot write {out}: No space left" in result.err
    assert result.answers[0] and out.read_text() == "the old page"


def test_a_character_split_over_tokens_is_whole(tiny):
    tokenizer = load_tokenizer(Path(tiny))
    assert words_of(tokenizer, tokenizer.plain("a漢b")) == ["a", "", "", "漢", "b"]


def test_ctrl_c_keeps_the_answers_and_the_page(decode, out):
    def compute(self, work, real=paged.KVCache.compute):
        if self.run.stats.steps == 3:
            raise KeyboardInterrupt
        return real(self, work)

    with mock.patch.object(paged.KVCache, "compute", compute):
        result = decode("replay", [tokens(5), tokens(6)], [2, 9], "--out", out)
    assert result.status == 130 and [len(answers) for answers in result.answers] == [1, 0]
    assert data(out)["frames"][-1]["step"] == 3
    assert events(out)[-1]["text"] == "The run ends here, with 1 request unanswered"


def test_a_closed_pipe_keeps_the_page(record, out):
    with mock.patch.object(report, "show", side_effect=BrokenPipeError):
        assert record("--prompt", "Hi", "--max-new-tokens", 2, "--num-blocks", 8).status == 141
    assert data(out)["sequences"][0]["history"][-1][1] == "finished"


@pytest.mark.slow
def test_the_file_grows_with_the_tokens_and_not_with_the_pool(decode, out):
    def size(blocks):
        decode("replay", [tokens(40), tokens(41)], 30, "--num-blocks", blocks, "--out", out)
        return out.stat().st_size

    assert size(20_000) - size(20) < 100


def test_a_step_is_described_as_prefill_or_decode(decode, out):
    decode("replay", [tokens(4), tokens(9)], 3, "--max-batch-tokens", 8, "--out", out)
    assert [frame["work"] for frame in data(out)["frames"] if frame["work"]] == [
        "Prefill: 8 tokens of 2 sequences.",
        "Prefill: 5 tokens. Decode: 1 token.",
        "Decode: 2 sequences, 1 token each.",
        "Decode: 1 sequence, 1 token each.",
    ]
