"""The decoding loop, with a pause before it and two in each step, for a viewer to look."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from paged_llama import paged
from paged_llama.run import Run
from paged_llama.stats import HOLE
from paged_llama.tools.observer.events import EventLog
from paged_llama.tools.observer.pool import ObservedPool

# "start": the requests are queued.
# "computed": a step's tokens are in the cache, and the next ones are not yet chosen.
# "ended": the step has chosen them, and has forked and stopped sequences.
Moment = Literal["start", "computed", "ended"]


@dataclass
class HeldBlock:
    """A physical block that at least one block table points to."""

    logical: int  # the same in every table, as only beginnings are shared
    filled: int  # slots that hold a token
    pending: int  # slots whose token is known, and waits for a later step. They are not waste.
    holders: list[paged.Sequence] = field(default_factory=list)


class Observer:
    """What a viewer sees of a scheduler and its pool at one moment."""

    def __init__(self, run: Run, scheduler: paged.Scheduler) -> None:
        assert isinstance(scheduler.blocks, ObservedPool), "start it with start_observed"
        self.scheduler = scheduler
        self.pool = scheduler.blocks
        self.log = EventLog(scheduler, self.pool, run.requests)
        self.pool.listener = self.log
        self.moment: Moment = "start"
        self.step = 0
        self.written: dict[paged.Sequence, int] = {}  # the tokens that this step has computed
        self.pending: dict[paged.Sequence, int] = {}  # and the known ones that it has left

    def begin_step(self, work: paged.Work) -> None:
        self.moment = "computed"
        self.step += 1
        self.written = dict(work)
        running = self.scheduler.running
        self.pending = {seq: len(seq.tokens) - self.num_computed(seq) for seq in running}

    def end_step(self) -> None:
        self.moment = "ended"

    def num_computed(self, seq: paged.Sequence) -> int:
        """How many of a sequence's tokens are in the cache."""
        if self.moment == "computed":  # the scheduler has yet to count this step's
            return seq.num_computed + self.written.get(seq, 0)
        return seq.num_computed

    def held_blocks(self) -> dict[int, HeldBlock]:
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


Look = Callable[[Observer], None]
Compute = Callable[[paged.Work], Tensor]
Decode = Callable[[paged.Scheduler, Compute], Iterator[paged.Work]]


def observe(
    run: Run,
    scheduler: paged.Scheduler,
    compute: Compute,
    look: Look,
    decode: Decode = paged.decode,
) -> Iterator[paged.Work]:
    """The steps of `decode`, calling `look` at every moment with the events since the last one."""
    observer = Observer(run, scheduler)

    def pause() -> None:
        with run.stats.untimed():
            look(observer)
        observer.log.clear()

    def compute_and_pause(work: paged.Work) -> Tensor:
        logits = compute(work)
        if logits.is_cuda:  # or the GPU would do the step's work while the clock is stopped
            torch.cuda.synchronize(logits.device)
        observer.begin_step(work)
        pause()
        return logits

    pause()
    for work in decode(scheduler, compute_and_pause):
        observer.end_step()
        pause()
        yield work
