"""A user's scheduler that cannot be loaded, or that breaks a rule, gets a message that says why."""

import pytest
import torch
from support import tokens

from paged_llama import paged
from paged_llama.api.rules import checked
from paged_llama.base.errors import BadInput
from paged_llama.cli.schedulers import load_scheduler
from paged_llama.request import Request


class NeverAdmits(paged.Scheduler):
    def admit(self):
        return False


class DropsOne(paged.Scheduler):
    def admit(self):
        if len(self.waiting) == 2:
            self.waiting.pop()
        return super().admit()


class AdmitsAll(paged.Scheduler):
    def admit(self):
        self.max_running, limit = 99, self.max_running
        started = super().admit()
        self.max_running = limit
        return started


class ForgetsTheStatus(paged.Scheduler):
    def admit(self):
        started = super().admit()
        self.running[-1].status = paged.Status.WAITING
        return started


class KeepsTheBlocks(paged.Scheduler):
    def preempt(self, seq):
        seq.status = paged.Status.WAITING
        self.waiting.append(seq)


class WrongVictim(paged.Scheduler):
    def victim(self, candidates):
        return self.waiting[0]


class ListsTwice(paged.Scheduler):
    def schedule(self):
        return super().schedule()[:1] * 2


class IgnoresTheBudget(paged.Scheduler):
    def chunk(self, seq, budget):
        return super().chunk(seq, 99)


class ComputesNothing(paged.Scheduler):
    def chunk(self, seq, budget):
        return 0


class PreemptsAfterListing(paged.Scheduler):
    def schedule(self):
        work = super().schedule()
        self.make_room(self.running)
        return work


class NeverAllocates(paged.Scheduler):
    def schedule(self):
        if self.stats.steps < 2:
            return super().schedule()
        return [(self.running[0], 1)]


class AddsAToken(paged.Scheduler):
    def schedule(self):
        for seq in self.running:
            seq.tokens.append(0)
        return super().schedule()


def answer(scheduler_cls):
    scheduler = scheduler_cls(paged.BlockManager(7, 4), 12, 2)
    requests = [Request(tokens(7, seed), 12) for seed in range(4)]
    for request in requests:
        scheduler.add(request)
    for _ in checked(scheduler, lambda work: torch.zeros(len(work), 1)):
        pass
    return scheduler, requests


def test_the_scripts_scheduler_keeps_every_rule():
    scheduler, requests = answer(paged.Scheduler)
    assert scheduler.stats.preemptions and all(request.finished for request in requests)


@pytest.mark.parametrize(
    ("scheduler_cls", "rule"),
    [
        (NeverAdmits, "an empty step"),
        (DropsOne, "exactly once"),
        (AdmitsAll, "max_running"),
        (ForgetsTheStatus, "status RUNNING"),
        (KeepsTheBlocks, "give its blocks back"),
        (WrongVictim, "one of the candidates"),
        (ListsTwice, "only once"),
        (IgnoresTheBudget, "max_batch_tokens"),
        (ComputesNothing, "at least one token"),
        (PreemptsAfterListing, "must stay in `running`"),
        (AddsAToken, "may not change"),
        (NeverAllocates, "must have blocks for"),
    ],
)
def test_a_broken_rule_is_named(scheduler_cls, rule):
    with pytest.raises(BadInput, match=f"{scheduler_cls.__name__} breaks a rule: .*{rule}"):
        answer(scheduler_cls)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("mine.py", "FILE.py:Class"),
        ("other.py:Mine", "no file other.py"),
        ("no_such_module:Mine", "No module named"),
        ("broken.py:Mine", "SyntaxError"),
        ("mine.py:Mien", "no class Mien"),
        ("mine.py:Unrelated", "subclass of"),
        ("mine.py:Greedy", "missing a required argument: 'more'"),
    ],
)
def test_a_class_that_cannot_be_loaded(tmp_path, monkeypatch, name, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.py").write_text("class Mine(")
    (tmp_path / "mine.py").write_text(
        "from paged_llama.paged import Scheduler\n"
        "class Unrelated: ...\n"
        "class Greedy(Scheduler):\n"
        "    def __init__(self, blocks, max_batch_tokens, max_running, more): ...\n"
    )
    with pytest.raises(BadInput, match=cause):
        load_scheduler(name)


def test_a_class_is_found_in_a_module():
    assert load_scheduler("paged_llama.paged:Scheduler") is paged.Scheduler
