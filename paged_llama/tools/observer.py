"""What `watch` and `replay` both see: the real scheduler, with its decisions put into words."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from string import ascii_lowercase, ascii_uppercase
from typing import Any, Literal

from torch import Tensor

from paged_llama import paged
from paged_llama.base.units import counted
from paged_llama.extras import speculate, window
from paged_llama.run import Run
from paged_llama.stats import HOLE

# A step is seen twice: with its tokens in the cache, and after it has forked and stopped sequences.
Moment = Literal["start", "computed", "ended"]
Look = Callable[["Observer", Moment], None]


@dataclass
class Event:
    kind: str  # allocated, shared, reused, copied, slid, preempted or freed
    seq: paged.Sequence
    blocks: list[int]
    text: str  # it begins with the name of seq


@dataclass
class Held:
    """A physical block that at least one block table points to."""

    holders: list[paged.Sequence]
    logical: int  # the same in every table, as only beginnings are shared
    filled: int


def letters(number: int) -> str:
    """A to Z, a to z, then AA. Requests get letters so that a bare number is always a block."""
    alphabet = ascii_uppercase + ascii_lowercase
    higher, last = divmod(number, len(alphabet))
    return (letters(higher - 1) if higher else "") + alphabet[last]


def listed(blocks: Iterable[int]) -> str:
    """'block 7', 'blocks 7, 2, 5', or only how many where a list would be too long to read."""
    numbers = [str(block) for block in blocks]
    if len(numbers) > 5:
        return counted(len(numbers), "block")
    return f"block{'s' * (len(numbers) > 1)} {', '.join(numbers)}"


class NotingManager(paged.BlockManager):
    """The real block manager, which also tells the observer of every request for blocks."""

    observer: "Observer"
    touched = 0  # no block from this number on has ever been taken

    def take(self) -> int:
        cached = len(self.hash_of)
        block = super().take()
        if len(self.hash_of) < cached:
            self.observer.evicted.append(block)
        self.touched = max(self.touched, block + 1)
        return block

    def allocate(self, seq: paged.Sequence) -> bool:
        before = list(seq.block_table)
        if not (granted := super().allocate(seq)):
            self.observer.refused = seq
        self.observer.note_allocation(seq, before)  # a window slides even then
        return granted


class Observer(paged.Scheduler):
    """Decides nothing: each method calls the one it overrides, and notes what that changed."""

    blocks: NotingManager

    def __init__(self, run: Run, look: Look, *limits: Any, **lesson: Any) -> None:
        super().__init__(*limits, **lesson)
        self.blocks.observer = self
        self.clock, self.look = run.clock, look
        self.numbers = {request: number for number, request in enumerate(run.requests)}
        self.events: list[Event] = []  # since the last look
        self.work: paged.Work = []
        self.refused: paged.Sequence | None = None  # the last to ask for blocks in vain
        self.evicted: list[int] = []  # by the allocation that is under way

    def name(self, seq: paged.Sequence) -> str:
        """B for the second request, or B1 and B2 if it has two samples."""
        sample = str(seq.sample + 1) if seq.request.samples > 1 else ""
        return letters(self.numbers[seq.request]) + sample

    def held(self) -> dict[int, Held]:
        size = self.blocks.block_size
        found: dict[int, Held] = {}
        for seq in self.running:
            for logical, block in enumerate(seq.block_table):
                if block not in found:
                    filled = max(0, min(size, seq.num_computed - logical * size))
                    found[block] = Held([], logical, filled)
                found[block].holders.append(seq)
        found.pop(HOLE, None)
        return found

    def note(self, kind: str, seq: paged.Sequence, blocks: list[int], text: str) -> None:
        self.events.append(Event(kind, seq, blocks, f"{self.name(seq)} {text}"))

    def note_allocation(self, seq: paged.Sequence, before: list[int]) -> None:
        if before:
            self._note_growth(seq, before)
        elif seq.block_table:
            self._note_admission(seq)
        if self.evicted:
            event = self.events[-1]
            which = "" if self.evicted == event.blocks else f"{listed(self.evicted)} "
            event.text += f" ({which}evicted from the prefix cache)"
            self.evicted = []

    def _note_admission(self, seq: paged.Sequence) -> None:
        size, known = self.blocks.block_size, seq.num_computed
        hits, new = seq.block_table[: known // size], seq.block_table[known // size :]
        shared = [block for block in hits if self.blocks.ref_count[block] > 1]
        cached = [block for block in hits if self.blocks.ref_count[block] == 1]
        if shared:
            found = f"its first {counted(len(shared) * size, 'token')}"
            self.note("shared", seq, shared, f"finds {found} already in {listed(shared)}")
        if cached:
            found = f"its {'next' if shared else 'first'} {counted(len(cached) * size, 'token')}"
            self.note("reused", seq, cached, f"finds {found} cached in {listed(cached)}")
        verb = "resumes" if seq.num_lost else "starts"
        uncached = counted(min(len(seq.tokens) - known, len(new) * size), "token")
        self.note("allocated", seq, new, f"{verb} and takes {listed(new)} for {uncached}")

    def _note_growth(self, seq: paged.Sequence, before: list[int]) -> None:
        for old, own in zip(before, seq.block_table, strict=False):
            if own == HOLE != old:
                self.note("slid", seq, [old], f"moves its window on and lets go of block {old}")
            elif own != old:
                text = f"copies shared block {old} to block {own}, to write in it"
                self.note("copied", seq, [old, own], text)
        if new := seq.block_table[len(before) :]:
            self.note("allocated", seq, new, f"has no empty slot and takes {listed(new)}")

    def _note_release(self, kind: str, seq: paged.Sequence, why: str, table: list[int]) -> None:
        freed = [block for block in table if block in self.blocks.free]
        text = f"{why} and frees {listed(freed) if freed else 'nothing'}"
        if kept := len(table) - table.count(HOLE) - len(freed):
            text += f"; others still use {counted(kept, 'block')}"
        self.note(kind, seq, freed, text)

    def preempt(self, seq: paged.Sequence) -> None:
        table = list(seq.block_table)
        super().preempt(seq)
        if self.refused is None:
            why = "is over --max-running"
        elif self.refused is seq:
            why = "finds no free block"
        else:
            why = f"makes room for {self.name(self.refused)}"
        self._note_release("preempted", seq, f"{why}, waits", table)

    def stop(self, seq: paged.Sequence) -> None:
        table = list(seq.block_table)
        super().stop(seq)
        self._note_release("freed", seq, "is finished", table)

    def fork(self, parent: paged.Sequence, sample: int) -> paged.Sequence:
        child = super().fork(parent, sample)
        table = [block for block in child.block_table if block != HOLE]
        text = f"forks from {self.name(parent)} and points to {listed(table)}"
        self.note("shared", child, table, text)
        return child

    def step(self, work: paged.Work, logits: Tensor) -> None:
        self.work, self.refused = work, None
        super().step(work, logits)

    def measure(self) -> None:
        super().measure()
        self.pause("computed")

    def pause(self, moment: Moment) -> None:
        with self.clock.running(False):  # looking does not count as generating
            self.look(self, moment)
        self.events.clear()

    def steps(self, compute: Callable[[paged.Work], Tensor]) -> Iterator[paged.Work]:
        self.pause("start")
        for work in paged.decode(self, compute):
            self.pause("ended")
            yield work


class Guessing(Observer, speculate.Speculator):
    """In these three, the noting class's `super()` is the lesson's class."""


class NotingWindow(NotingManager, window.WindowPool): ...


class Sliding(Observer, window.WindowScheduler):
    blocks: NotingWindow


def observe(run: Run, look: Look, lesson: str | None = None) -> Iterator[paged.Work]:
    """paged.generate, or a lesson's, calling `look` at every moment."""
    options: Any = run.options
    kind: Any = partial(Guessing, draft=options.draft) if lesson == "speculate" else Observer
    pool: Any = NotingManager
    if lesson == "window":
        kind = Sliding
        pool = partial(NotingWindow, window=options.window_blocks, sinks=options.sink_blocks)
    cache = window.WindowCache(run) if lesson == "window" else paged.KVCache(run)
    # Not through `start`'s own `pool`, which a student's earlier copy of the script lacks.
    blocks = pool(run.num_blocks, run.block_size, options.prefix_cache, cache.copy)
    seen: Any = paged.start(run, cache, lambda _, *limits: kind(run, look, blocks, *limits))
    compute = partial(seen.compute, cache) if lesson == "speculate" else cache.compute
    return Observer.steps(seen, compute)
