"""Seeded random workloads through every scheduler, over a stand-in model that checks each read.

The pools are tiny and the prompts repeat, so that sharing, forks and preemption meet in one step.
"""

import math
import random
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import pytest
from support import check_books
from support.stand_in_model import StandInCache, looping_tokens

from paged_llama import paged
from paged_llama.extras import speculate
from paged_llama.extras.beam import BeamScheduler
from paged_llama.extras.policies import LongestPrefixFirst, ShortestFirst
from paged_llama.extras.speculate import Speculator
from paged_llama.extras.swap import SwapScheduler, SwapSpace
from paged_llama.extras.window import WindowCache, WindowPool, WindowScheduler
from paged_llama.request import Request

SEEDS = range(80)
UNLIMITED = 10**6


class RandomVictim(paged.Scheduler):
    """The script says that any candidate is safe to preempt."""

    def victim(self, candidates):
        return random.Random(self.stats.preemptions).choice(candidates)


class StandInWindowCache(WindowCache, StandInCache):
    """The lesson's `compute`, on top of the stand-in's."""


@dataclass
class Case:
    requests: list[dict]
    block_size: int
    num_blocks: int
    prefix_cache: bool
    max_batch_tokens: int
    max_running: int
    width: int
    draft: int
    swap_blocks: int
    on_disk: bool
    window: int
    sinks: int

    def in_window(self, query, key):
        block = key // self.block_size
        return block < self.sinks or block > query // self.block_size - self.window


def random_case(seed, name):
    rng = random.Random(seed)
    prompts = [looping_tokens(rng.randrange(3), rng.randint(1, 14)) for _ in range(2)]
    requests = [
        {
            "prompt": rng.choice(prompts) + rng.choice([[], [], [0], [0, 1, 2]]),
            "max_tokens": rng.choice([1, 4, 9, 14]),
            "stop_tokens": frozenset(rng.choice([[], [], [0]])),
            "samples": 1 if name == "beam" else rng.choice([1, 2, 2, 4]),
            "temperature": rng.choice([0, 0, 1]),
            "seed": index,
        }
        for index in range(rng.randint(2, 5))
    ]
    case = Case(
        requests,
        block_size=rng.choice([1, 2, 2, 3, 4, 8]),
        num_blocks=0,
        prefix_cache=rng.random() < 0.85,
        max_batch_tokens=rng.choice([3, 7, 20, UNLIMITED, UNLIMITED]),
        max_running=rng.choice([1, 3, 5, UNLIMITED, UNLIMITED]),
        width=rng.randint(1, 4),
        draft=rng.choice([1, 4, 8]),
        swap_blocks=rng.choice([0, 3, 40, 40]),
        on_disk=rng.random() < 0.5,
        window=rng.randint(1, 3),
        sinks=rng.randint(0, 2),
    )
    return replace(case, num_blocks=fewest_blocks(case, name) + rng.randint(0, 8))


def fewest_blocks(case, name):
    """The smallest pool in which no answer is cut short."""
    if name == "window":
        return case.sinks + case.window
    longest = max(len(request["prompt"]) + request["max_tokens"] - 1 for request in case.requests)
    fewest = math.ceil(longest / case.block_size)
    if name == "beam":
        prompt = max(len(request["prompt"]) for request in case.requests)
        return max(fewest, prompt // case.block_size + case.width)
    return fewest


def scheduler_class(name, case, space):
    return {
        "script": paged.Scheduler,
        "random victim": RandomVictim,
        "shortest first": ShortestFirst,
        "longest prefix first": LongestPrefixFirst,
        "beam": partial(BeamScheduler, width=case.width, length_penalty=1.0),
        "swap": partial(SwapScheduler, space=space),
        "speculate": partial(Speculator, draft=case.draft),
        "window": WindowScheduler,
    }[name]


def cache_and_pool(name, case):
    size = case.num_blocks, case.block_size
    if name == "window":
        cache = StandInWindowCache(*size, sees=case.in_window)
        pool_cls = partial(WindowPool, window=case.window, sinks=case.sinks)
    else:
        cache = StandInCache(*size)
        pool_cls = paged.BlockManager
    return cache, pool_cls(*size, case.prefix_cache, cache.copy)


def answer(name, case, check_between_steps=True):
    """Returns the case's answers, and counts of what happened."""
    cache, blocks = cache_and_pool(name, case)
    requests = [Request(**settings) for settings in case.requests]

    def compute(work):
        assert sum(count for _, count in work) <= case.max_batch_tokens
        cache.scheduled = work
        return scheduler.compute(cache, work) if name == "speculate" else cache.compute(work)

    with closing(SwapSpace(cache, case.swap_blocks, case.on_disk)) as space:
        scheduler_cls = scheduler_class(name, case, space)
        scheduler = scheduler_cls(blocks, case.max_batch_tokens, case.max_running)
        for request in requests:
            scheduler.add(request)
        for _ in paged.decode(scheduler, compute):
            assert scheduler.stats.steps < 5_000, "no progress"
            if check_between_steps:
                check_books(scheduler)
                for seq in scheduler.running:
                    cache.check_table(seq)
                cache.check_prefix_cache(blocks)
                cache.forget_unused(blocks)

    assert len(blocks.free) == case.num_blocks
    assert sorted(space.free) == list(range(case.swap_blocks))
    assert all(request.outputs for request in requests)
    events = {
        "preemptions": scheduler.stats.preemptions,
        "copies": blocks.copies,
        "cached tokens": sum(request.cached_tokens for request in requests),
    }
    return [request.outputs for request in requests], events | scheduler.stats.extra


def expected_answers(name, case):
    """With memory to spare, no prefix cache and no limit on a step."""
    roomy = replace(
        case,
        num_blocks=600,
        prefix_cache=False,
        max_batch_tokens=UNLIMITED,
        max_running=UNLIMITED,
    )
    changes_answers = name in ("beam", "window")
    return answer(name if changes_answers else "script", roomy, check_between_steps=False)[0]


@pytest.mark.parametrize(
    "name",
    [
        "script",
        "random victim",
        "shortest first",
        "longest prefix first",
        "beam",
        "swap",
        "speculate",
        "window",
    ],
)
def test_no_unfilled_slot_leak_stall_or_changed_answer(name, monkeypatch):
    monkeypatch.setattr(speculate, "SMALL_STEP", UNLIMITED)  # guess in large steps too
    totals = Counter()
    for seed in SEEDS:
        print("seed", seed)  # pytest shows it after a failure
        case = random_case(seed, name)
        answers, events = answer(name, case)
        assert answers == expected_answers(name, case)
        totals.update(events)
    assert min(totals.values()) >= 20, f"the cases are too easy: {totals}"
