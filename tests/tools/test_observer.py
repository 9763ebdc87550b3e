"""The observer that `watch` and `replay` share: its events, and what it can listen to."""

import json
import os
import re
import time
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
from support import ROOT, process, tokens

from paged_llama import paged
from paged_llama.cli import driver
from paged_llama.options import Options
from paged_llama.request import Request
from paged_llama.run import prepare
from paged_llama.tools.observer import observe, request_name, start_observed


@pytest.fixture
def make_run(tiny):
    def make(prompts, new, samples=1, **settings):
        fixed = {"model": tiny, "device": "cpu", "attention": "torch", "num_blocks": 8}
        run = prepare(Options(**fixed | settings), with_prompts=False)
        return replace(run, requests=[Request(prompt, new, samples=samples) for prompt in prompts])

    return make


def generate(run, on_step, scheduler_cls=paged.Scheduler):
    cache = paged.KVCache(run)
    return observe(run, start_observed(run, cache, scheduler_cls), cache.compute, on_step)


@pytest.fixture
def events(make_run):
    def collect(*args, scheduler_cls=paged.Scheduler, **settings):
        seen = []

        def on_step(observer):
            for event in observer.log.events:
                seen.append(f"{event.kind}: {observer.log.name(event.seq)} {event.text}")

        list(generate(make_run(*args, **settings), on_step, scheduler_cls))
        return seen

    return collect


def test_events_of_a_fork(events):
    assert events([tokens(20)], 2, samples=2) == [
        "allocated: A1 starts and takes blocks 0, 1 for 20 tokens",
        "shared: A2 forks from A1 and points to blocks 0, 1",
        "copied: A1 copies shared block 1 to block 2, to write in it",
        "freed: A1 is finished and frees block 2; others still use 1 block",
        "freed: A2 is finished and frees blocks 0, 1",
    ]


def test_a_preempted_sequence_that_finds_its_own_blocks_shares_nothing(events):
    assert events([tokens(16, 1), tokens(16, 2)], 3, num_blocks=3) == [
        "allocated: A starts and takes block 0 for 16 tokens",
        "allocated: B starts and takes block 1 for 16 tokens",
        "allocated: A has no empty slot and takes block 2",
        "preempted: B finds no free block, waits and frees block 1",
        "freed: A is finished and frees blocks 0, 2",
        "reused: B finds its first 16 tokens cached in block 1",
        "allocated: B resumes and takes block 2 for 1 token",
        "freed: B is finished and frees blocks 1, 2",
    ]


def test_a_preemption_names_its_cause(events):
    seen = events([tokens(16, 1), tokens(16, 2)], 2, num_blocks=2)
    assert seen[2:4] == [
        "preempted: B makes room for A, waits and frees block 1",
        "allocated: A has no empty slot and takes block 1 (evicted from the prefix cache)",
    ]
    assert "A2 is over --max-running" in events([tokens(4)], 2, 2, max_running=1)[2]


def test_a_preemption_names_whichever_victim_the_scheduler_chose(events):
    class SecondOldest(paged.Scheduler):
        def victim(self, candidates):
            return candidates[:2][-1]

    prompts = [tokens(16, seed) for seed in range(3)]
    seen = events(prompts, 2, scheduler_cls=SecondOldest, num_blocks=3)
    assert seen[3] == "preempted: B makes room for A, waits and frees block 1"


def test_a_policy_may_preempt_for_reasons_of_its_own(events):
    class Impatient(paged.Scheduler):
        def schedule(self):
            if self.stats.steps == 1:
                self.make_room(self.running)
            return super().schedule()

    assert events([tokens(4)], 2, scheduler_cls=Impatient)[1:3] == [
        "preempted: A is chosen by the scheduler, waits and frees block 0",
        "allocated: A resumes and takes block 0 for 5 tokens",
    ]


def test_the_scheduler_is_the_class_that_was_given_and_no_method_is_replaced(make_run):
    seen = []
    list(generate(make_run([tokens(4)], 2), seen.append))
    scheduler = seen[0].scheduler
    assert type(scheduler) is paged.Scheduler
    assert not set(vars(scheduler)) & set(dir(paged.Scheduler))
    assert not set(vars(scheduler.blocks)) & set(dir(paged.BlockManager))


def test_every_request_has_a_name_of_its_own():
    assert len({request_name(number) for number in range(3000)}) == 3000


def test_the_callback_is_off_the_clock(make_run):
    now = [0.0]

    def on_step(observer):
        now[0] += 100

    def compute(self, work, real=paged.KVCache.compute):
        now[0] += 1
        return real(self, work)

    run = make_run([tokens(4)], 4)
    with (
        mock.patch.object(time, "perf_counter", lambda: now[0]),
        mock.patch.object(paged.KVCache, "compute", compute),
    ):
        driver.drive(run, partial(generate, on_step=on_step), progress=False)
    assert run.stats.seconds == run.stats.steps == 4


BOTH_COMMANDS = """
import sys
from support import command
from paged_llama import paged

assert "labs" in paged.__file__, paged.__file__
out, *flags = sys.argv[1:]
print(command("watch", *flags).out)
sys.exit(command("replay", *flags, "--out", out).status)
"""


@pytest.mark.slow
@pytest.mark.parametrize("version", ["version-1", "version-2"])
def test_a_students_copy_of_the_script_is_watched_and_replayed(tiny, tmp_path, version):
    folder = ROOT / "tests" / "labs" / version / "solved"
    path = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
    environment = os.environ | {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "1"}
    flags = ["--model", tiny, "--device", "cpu", "--attention", "torch", "--ignore-eos"]
    flags += ["--prompt", "Hey", "--prompt", "Hoy", "--samples", 2, "--max-new-tokens", 12]
    flags += ["--block-size", 4, "--num-blocks", 14]
    page = tmp_path / "page.html"
    done = process("-c", BOTH_COMMANDS, page, *flags, cwd=folder, env=environment)
    assert done.status == 0, done.err
    assert re.search(r"preempted step \d+: ", done.out) and "Answered: 2 of 2" in done.out
    data = json.loads(re.search(r'json">(.*?)</script>', page.read_text("utf-8"))[1])
    kinds = {event["kind"] for frame in data["frames"] for event in frame["events"]}
    assert {"allocated", "shared", "copied", "preempted", "freed"} <= kinds
