"""Runs the paged script's decoding loop, and calls `on_step` before it and twice in each step.

`watch` passes an `on_step` that draws the pool, and `replay` passes one that records it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from paged_llama import paged
from paged_llama.run import Run
from paged_llama.stats import HOLE
from paged_llama.tools.observer.events import EventLog
from paged_llama.tools.observer.pool import ObservedPool, start_observed

# The points at which `on_step` is called:
#   "start"     once, when the requests are queued
#   "computed"  in each step, when the forward pass has written its tokens to the KV cache
#   "ended"     in each step, when the next tokens are sampled and sequences have forked or finished
Moment = Literal["start", "computed", "ended"]


@dataclass
class HeldBlock:
    """A physical block that at least one block table points to."""

    logical: int  # its index, which is the same in every table, as only prefixes are shared
    filled: int  # slots that hold a token
    pending: int  # slots for tokens that a later prefill chunk will compute. They are not waste.
    holders: list[paged.Sequence] = field(default_factory=list)  # whose tables point to it


class Observer:
    """What `on_step` receives: the scheduler, its pool, the new events and the current step."""

    def __init__(self, run: Run, scheduler: paged.Scheduler) -> None:
        assert isinstance(scheduler.blocks, ObservedPool), "start it with start_observed"
        self.scheduler = scheduler
        self.pool = scheduler.blocks
        self.log = EventLog(scheduler, self.pool, run.requests)
        self.pool.listener = self.log
        self.moment: Moment = "start"
        self.step = 0
        # For each sequence: how many tokens this step computed, and how many are still to prefill.
        self.written: dict[paged.Sequence, int] = {}
        self.pending: dict[paged.Sequence, int] = {}

    def mark_computed(self, work: paged.Work) -> None:
        self.moment = "computed"
        self.step += 1
        self.written = dict(work)
        running = self.scheduler.running
        self.pending = {seq: len(seq.tokens) - self.num_computed(seq) for seq in running}

    def mark_ended(self) -> None:
        self.moment = "ended"

    def num_computed(self, seq: paged.Sequence) -> int:
        """How many of a sequence's tokens are in the cache."""
        if self.moment == "computed":  # seq.num_computed does not yet include this step
            return seq.num_computed + self.written.get(seq, 0)
        return seq.num_computed

    def held_blocks(self) -> dict[int, HeldBlock]:
        """The blocks in the running sequences' tables, by physical block number."""
        held: dict[int, HeldBlock] = {}
        for seq in self.scheduler.running:
            for logical, block in enumerate(seq.block_table):
                if block == HOLE:
                    continue
                if block not in held:
                    held[block] = self._held_block(seq, logical)
                held[block].holders.append(seq)
        return held

    def _held_block(self, seq: paged.Sequence, logical: int) -> HeldBlock:
        size = self.pool.block_size
        computed = self.num_computed(seq) - logical * size  # counted from the block's start
        known = computed + self.pending.get(seq, 0)
        filled = max(0, min(size, computed))
        used = max(0, min(size, known))
        return HeldBlock(logical, filled, pending=used - filled)


StepCallback = Callable[[Observer], None]
Compute = Callable[[paged.Work], Tensor]
Decode = Callable[[paged.Scheduler, Compute], Iterator[paged.Work]]


def observe(
    run: Run,
    scheduler: paged.Scheduler,
    compute: Compute,
    on_step: StepCallback,
    decode: Decode = paged.decode,
) -> Iterator[paged.Work]:
    """Run `decode`, and call `on_step` at each Moment. The time in `on_step` is not counted."""
    observer = Observer(run, scheduler)

    def notify() -> None:
        with run.stats.untimed():
            on_step(observer)
        observer.log.clear()

    def compute_and_notify(work: paged.Work) -> Tensor:
        logits = compute(work)
        if logits.is_cuda:
            # CUDA is asynchronous. Wait now, so that its work does not end in the untimed call.
            torch.cuda.synchronize(logits.device)
        observer.mark_computed(work)
        notify()
        return logits

    notify()
    for work in decode(scheduler, compute_and_notify):
        observer.mark_ended()
        notify()
        yield work


def generate_observed(run: Run, on_step: StepCallback) -> Iterator[paged.Work]:
    """`paged.generate`, with calls to `on_step`."""
    cache = paged.KVCache(run)
    scheduler = start_observed(run, cache)
    return observe(run, scheduler, cache.compute, on_step)
