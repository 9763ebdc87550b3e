import re

import pytest
import torch
from support import ROOT, command, tokens

from paged_llama import paged
from paged_llama.extras.policies import LongestPrefixFirst, ShortestFirst
from paged_llama.options import SMALL_MODEL, Options
from paged_llama.request import Request
from paged_llama.run import prepare


def steps(scheduler):
    """The script's loop, with a model that always says 0."""
    return paged.decode(scheduler, lambda work: torch.zeros(len(work), 2))


def answered(scheduler, prompts, new=2):
    requests = [Request(prompt, new) for prompt in prompts]
    for request in requests:
        scheduler.add(request)
    list(steps(scheduler))
    return requests


def starting_order(requests):
    return sorted(range(len(requests)), key=lambda index: requests[index].first_token_step)


def test_the_shortest_prompt_starts_first_and_equals_keep_their_order():
    scheduler = ShortestFirst(paged.BlockManager(9, 4), 99, max_running=1)
    requests = answered(scheduler, [tokens(count) for count in (20, 5, 9, 5, 1)])
    assert starting_order(requests) == [4, 1, 3, 2, 0]


def test_a_refused_request_leaves_the_queue_alone():
    scheduler = ShortestFirst(paged.BlockManager(2, 4), 99, 99)
    too_long, fine = answered(scheduler, [tokens(99), tokens(3)])
    assert too_long.error and fine.finished


def test_a_short_newcomer_passes_the_waiting_but_not_the_preempted():
    scheduler = ShortestFirst(paged.BlockManager(4, 4), 99, 99)
    for count in 7, 8, 12:
        scheduler.add(Request(tokens(count), 6))
    loop = steps(scheduler)
    while not scheduler.stats.preemptions:
        next(loop)
    scheduler.add(Request(tokens(1), 6))
    assert [len(seq.request.prompt) for seq in scheduler.waiting] == [8, 1, 12]


@pytest.mark.parametrize(
    ("scheduler_cls", "reused"), [(paged.Scheduler, 0), (LongestPrefixFirst, 3 * 3 * 32)]
)
def test_each_system_prompt_is_computed_once_in_a_pool_that_holds_only_one(scheduler_cls, reused):
    prompts = [tokens(32, seed=index % 3) + tokens(2, seed=index) for index in range(12)]
    requests = answered(scheduler_cls(paged.BlockManager(9, 4), 99, 99), prompts)
    assert sum(request.cached_tokens for request in requests) == reused


@pytest.mark.parametrize("pool_cls", [paged.BlockPool, paged.BlockManager])
def test_with_nothing_cached_the_first_to_come_starts_first(pool_cls):
    scheduler = LongestPrefixFirst(pool_cls(9, 4), 99, max_running=1)
    requests = answered(scheduler, [tokens(count) for count in (20, 5, 9)])
    assert starting_order(requests) == [0, 1, 2]


@pytest.mark.parametrize(
    ("scheduler_cls", "method"), [(ShortestFirst, "rank"), (LongestPrefixFirst, "cached_blocks")]
)
def test_a_step_costs_no_more_with_thousands_waiting(scheduler_cls, method, monkeypatch):
    looked_at = []
    original = getattr(scheduler_cls, method)

    def counting(scheduler, seq):
        looked_at.append(seq)
        return original(scheduler, seq)

    monkeypatch.setattr(scheduler_cls, method, counting)
    scheduler = scheduler_cls(paged.BlockManager(2, 4), 99, 99)
    for index in range(2000):
        scheduler.add(Request([index] * 5, 3))
    assert len(looked_at) < 15 * 2000  # a binary search for each, at most
    looked_at.clear()
    next(steps(scheduler))
    assert len(looked_at) <= 2 * 128  # for one that starts, and one that does not fit


# ---- docs/policies.md

PAGE = (ROOT / "docs" / "policies.md").read_text("utf-8")
MINE, DESKS = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.slow
def test_the_pages_policy_gets_the_pages_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(MINE)
    console = re.search(r"\$ python -m paged_llama (.*?)```", PAGE, re.DOTALL)[1]
    line, *table = console.replace("\\\n", "").splitlines()
    printed = command(*line.split()).out.splitlines()
    assert len(table) == 5 and [row for row in table if row not in printed] == []


@pytest.mark.slow
def test_the_pages_help_desks_get_the_pages_counts(tmp_path, capsys):
    """With the real tokenizer and no model, as --ignore-eos makes the counts the same for any."""
    exec(DESKS, {})
    file = tmp_path / "desks.jsonl"
    file.write_text(capsys.readouterr().out)
    options = Options(model=SMALL_MODEL, prompts=str(file), count=16, attention="torch")
    prompts = [request.prompt for request in prepare(options).requests]
    columns = []
    for scheduler_cls in paged.Scheduler, LongestPrefixFirst:
        scheduler = scheduler_cls(paged.BlockManager(64, 16), options.max_batch_tokens, 99)
        reused = sum(request.cached_tokens for request in answered(scheduler, prompts, new=16))
        stats = scheduler.stats
        columns.append([reused, stats.peak_running, stats.steps, stats.preemptions])
    rows = ["Prompt tokens reused", "Requests at once, peak", "Steps", "Preemptions"]
    for row, default, ours in zip(rows, *columns, strict=True):
        assert f"| {row} | {default:,} | {ours:,} |" in PAGE
