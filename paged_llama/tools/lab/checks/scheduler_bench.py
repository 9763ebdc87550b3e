"""The test bench for scheduling.py: it runs a student's scheduler and verifies each step.

The simulated memory of bench.py stands in for the model. `budget` is the scheduler's
max_batch_tokens, and a victim is a preempted sequence. The student may choose any victim.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from paged_llama.request import Request
from paged_llama.tools.lab.case import Case, Mismatch, expect
from paged_llama.tools.lab.checks.bench import Bench, Sharing

if TYPE_CHECKING:  # the student's classes have the same attributes as the script's
    from paged_llama.paged import Scheduler, Sequence, Work

MAX_STEPS = 300  # far more than any run here takes, whoever is the victim


class SchedulerBench(Bench):
    def __init__(
        self,
        case: Case,
        sharing: Sharing,
        num_blocks: int,
        block_size: int,
        budget: int = 99,
        max_running: int = 9,
    ) -> None:
        self.budget = budget
        self.max_running = max_running
        self.publish_calls: list[tuple[Sequence, int, int]] = []  # in the latest step
        if sharing is Sharing.NONE:
            case.override("BlockPool", publish=self._publish)
        super().__init__(case, sharing, num_blocks, block_size)

        case.namespace["submit"] = self._submit
        case.namespace["model"] = self._model
        limits = f"max_batch_tokens={budget}, max_running={max_running}"
        self.scheduler: Scheduler = case.do(f"scheduler = Scheduler(pool, {limits})")
        case.describe_state = self._describe_pool_and_queues

    # ---- What a check can do ----

    def submit(self, name: str, prompt: list[int], max_tokens: int, samples: int = 1) -> None:
        arguments = f"{prompt}, max_tokens={max_tokens}"
        if samples > 1:
            arguments += f", samples={samples}"
        self.seqs[name] = self.case.do(f"{name} = submit({arguments})")

    def finish(self) -> None:
        """Take steps until every request is answered."""
        for _ in range(MAX_STEPS):
            if not self.scheduler.running and not self.scheduler.waiting:
                return
            self.step()
        raise Mismatch("every request to finish", f"{MAX_STEPS} steps without an end")

    def step(self) -> None:
        """Call `schedule` and verify the work that it returns, then run that work."""
        case = self.case
        running = list(self.scheduler.running)
        waiting = list(self.scheduler.waiting)
        missing = sum(self.blocks_needed(seq) - len(seq.block_table) for seq in running)
        shortfall = max(missing - len(self.pool.free), 0)  # blocks that preemption must free
        computed = {seq: seq.num_computed for seq in running + waiting}
        tokens = {name: list(seq.tokens) for name, seq in self.seqs.items()}
        self.publish_calls.clear()

        work = case.do("work = scheduler.schedule()")

        for name, seq in self.seqs.items():
            case.expect_equal(f"{name}.tokens", seq.tokens, tokens[name])
        self.verify_queues()
        self._verify_work(work)
        # The remaining rules apply only without sharing. With shared blocks, a victim may free
        # no block, or may be admitted again in the same step.
        if not self.has_ref_counts:
            victims = [seq for seq in running if seq not in self.scheduler.running]
            expected = f"at most {shortfall} preempted, as the running lack {shortfall} blocks"
            expect(len(victims) <= shortfall, expected, case.show(victims))
            self.verify_victims(victims)
            self._verify_order(work, running, waiting, victims)
            for seq, _ in work:
                case.expect_equal(f"{case.show(seq)}.num_computed", seq.num_computed, computed[seq])
            self._verify_budget(work, preempted=bool(victims))

        case.do("scheduler.step(work, model(work))")
        self._name_forks()
        self.verify_queues()

    # ---- The functions that the code given to case.do can call ----

    def _publish(self, seq: Sequence, start: int, end: int) -> None:
        self.publish_calls.append((seq, start, end))

    def _submit(self, prompt: list[int], max_tokens: int, samples: int = 1) -> Sequence:
        temperature = 1.0 if samples > 1 else 0.0  # so that a request's samples differ
        self.scheduler.add(Request(prompt, max_tokens, samples=samples, temperature=temperature))
        return self.scheduler.waiting[-1]

    def _model(self, work: Work) -> Tensor:
        """Stand in for the forward pass, which writes all new keys before it reads any."""
        for seq, count in work:
            self.write(seq, seq.num_computed, seq.num_computed + count)
        for seq, count in work:
            self.verify_slots(seq, seq.num_computed + count)
        return torch.zeros(len(work), 3)  # three tokens, all equally likely

    def _name_forks(self) -> None:
        """The forks of `a` are called a1, a2 and so on."""
        parents = {seq.request: name for name, seq in self.seqs.items() if seq.sample == 0}
        for seq in [*self.scheduler.running, *self.scheduler.waiting]:
            if seq.sample > 0:
                self.seqs[f"{parents[seq.request]}{seq.sample}"] = seq

    def _describe_pool_and_queues(self) -> list[str]:
        running = self.case.show(list(self.scheduler.running))
        waiting = self.case.show(list(self.scheduler.waiting))
        return [*self.describe_pool(), f"running: {running}, waiting: {waiting}"]

    # ---- The rules ----

    def verify_queues(self) -> None:
        """An unfinished sequence is in exactly one queue, and holds nothing if it waits."""
        case = self.case
        running = self.scheduler.running
        for name, seq in self.seqs.items():
            queues = ["running" for other in running if other is seq]
            queues += ["waiting" for other in self.scheduler.waiting if other is seq]
            finished = seq.sample in seq.request.outputs
            if not finished:
                expected = f"{name} to be either running or waiting"
                expect(len(queues) == 1, expected, " and ".join(queues) or "neither")
                case.expect_equal(f"{name}.status", seq.status, self.status(queues[0].upper()))
            if queues == ["waiting"]:
                case.expect_equal(f"the table of {name}, which waits,", seq.block_table, [])
                case.expect_equal(f"{name}.num_computed", seq.num_computed, 0)
        if len(running) > self.max_running:
            raise Mismatch(f"at most {self.max_running} running", case.show(running))
        self.verify_invariants()

    def _verify_work(self, work: Work) -> None:
        """The work must be valid: running sequences with enough blocks, within the budget."""
        show = self.case.show
        is_list_of_pairs = isinstance(work, list) and all(
            isinstance(item, tuple) and len(item) == 2 for item in work
        )
        expect(is_list_of_pairs and work, "a list of one or more (sequence, count)", show(work))
        for seq, count in work:
            name = show(seq)
            expect(seq in self.scheduler.running, "only running sequences in the work", name)
            expect(len(dict(work)) == len(work), "no sequence twice in the work", show(work))
            needed = self.blocks_needed(seq)
            self.case.expect_equal(f"the length of {name}'s table", len(seq.block_table), needed)
            left = len(seq.tokens) - seq.num_computed
            expected = f"{name} to compute at least 1 token, and at most the {left} it has left"
            expect(type(count) is int and 1 <= count <= left, expected, show(count))
        total = sum(count for _, count in work)
        expect(total <= self.budget, f"at most {self.budget} tokens in a step", total)

    def verify_victims(self, victims: list[Sequence]) -> None:
        front = list(self.scheduler.waiting)[: len(victims)]
        expected = f"the preempted, {self.case.show(victims)}, at the front of the queue"
        expect(set(front) == set(victims), expected, self.case.show(front))

    def _verify_order(
        self,
        work: Work,
        was_running: list[Sequence],
        was_waiting: list[Sequence],
        victims: list[Sequence],
    ) -> None:
        """First come, first served: all sequences but the victims keep their order."""
        case = self.case
        running = list(self.scheduler.running)
        waiting = list(self.scheduler.waiting)[len(victims) :]
        arrival_order = [seq for seq in was_running + was_waiting if seq not in victims]
        case.expect_equal(
            "the order of arrival, running and then waiting,", running + waiting, arrival_order
        )

        in_work = [seq for seq, _ in work]
        case.expect_equal("the sequences in the work", in_work, arrival_order[: len(work)])
        started_idle = [seq for seq in running if seq not in was_running + in_work]
        expect(not started_idle, "nobody started who has no work", case.show(started_idle))

        calls = [(seq, seq.num_computed, seq.num_computed + count) for seq, count in work]
        case.expect_equal("the calls of publish(seq, start, end)", self.publish_calls, calls)

    def _verify_budget(self, work: Work, preempted: bool) -> None:
        """The step must use all the budget it can, but need not admit after a preemption."""
        show = self.case.show
        left = self.budget
        for seq, count in work:
            expected_count = min(len(seq.tokens) - seq.num_computed, left)
            self.case.expect_equal(
                f"{show(seq)}'s count, with {left} left of the budget,", count, expected_count
            )
            left -= count
        if left == 0:
            return

        running = self.scheduler.running
        if len(running) > len(work):
            left_out = running[len(work)]
            raise Mismatch(f"{show(left_out)} in the work too, or a preemption", show(work))
        if self.scheduler.waiting and not preempted and len(running) < self.max_running:
            first = self.scheduler.waiting[0]
            if self.blocks_needed(first) <= len(self.pool.free):
                expected = f"{show(first)} in the work too, as there is room for it"
                raise Mismatch(expected, show(work))
