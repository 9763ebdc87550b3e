"""Turns each change to a block table into an event, with a sentence that describes it.

ObservedPool (pool.py) reports the changes. `watch` and `replay` display the events.
"""

from dataclasses import dataclass
from string import ascii_lowercase, ascii_uppercase

from paged_llama import paged
from paged_llama.base.units import counted
from paged_llama.request import Request
from paged_llama.stats import HOLE
from paged_llama.tools.observer.pool import ObservedPool

ALPHABET = ascii_uppercase + ascii_lowercase
MAX_BLOCKS_LISTED = 5


@dataclass(frozen=True)
class Event:
    kind: str  # such as allocated, shared, reused, copied, slid, preempted or freed
    seq: paged.Sequence
    blocks: list[int]
    text: str  # what follows the sequence's name: "is finished and frees block 7"


def request_name(number: int) -> str:
    """A to Z, a to z, then AA. Requests get letters so that a bare number is always a block."""
    higher, last = divmod(number, len(ALPHABET))
    prefix = request_name(higher - 1) if higher else ""
    return prefix + ALPHABET[last]


def name_blocks(blocks: list[int]) -> str:
    """'block 7' or 'blocks 7, 2, 5'. A list too long to read becomes '12 blocks'."""
    if len(blocks) > MAX_BLOCKS_LISTED:
        return counted(len(blocks), "block")
    noun = "block" if len(blocks) == 1 else "blocks"
    return f"{noun} {', '.join(map(str, blocks))}"


def without_holes(table: list[int]) -> list[int]:
    """A hole is a table entry whose block a sliding window has given back."""
    return [block for block in table if block != HOLE]


class EventLog:
    """The PoolListener of pool.py. It collects the events since the last call of `clear`."""

    def __init__(
        self, scheduler: paged.Scheduler, pool: ObservedPool, requests: list[Request]
    ) -> None:
        self.scheduler = scheduler
        self.pool = pool
        self.request_numbers = {request: number for number, request in enumerate(requests)}
        self.events: list[Event] = []
        self.evicted: set[int] = set()  # blocks that have just left the prefix cache
        # If the latest allocation failed, the sequence that asked. It is the cause of a preemption.
        self.short_of_blocks: paged.Sequence | None = None

    def clear(self) -> None:
        self.events.clear()
        self.evicted.clear()
        self.short_of_blocks = None

    def name(self, seq: paged.Sequence) -> str:
        """B for the second request, or B1 and B2 if it has two samples."""
        name = request_name(self.request_numbers[seq.request])
        return f"{name}{seq.sample + 1}" if seq.request.samples > 1 else name

    def add(self, kind: str, seq: paged.Sequence, blocks: list[int], text: str) -> None:
        self.events.append(Event(kind, seq, blocks, text))

    def add_with_evictions(
        self, kind: str, seq: paged.Sequence, blocks: list[int], text: str
    ) -> None:
        """Like `add`, but the sentence also says which of `blocks` left the prefix cache."""
        evicted = [block for block in blocks if block in self.evicted]
        if evicted == blocks:
            text += " (evicted from the prefix cache)"
        elif evicted:
            text += f" ({name_blocks(evicted)} evicted from the prefix cache)"
        self.add(kind, seq, blocks, text)

    # ---- What the pool reports ----

    def on_evict(self, block: int) -> None:
        self.evicted.add(block)

    def on_allocate(self, seq: paged.Sequence, old_table: list[int], succeeded: bool) -> None:
        self.short_of_blocks = None if succeeded else seq
        if old_table:
            self._add_table_changes(seq, old_table)  # a window slides even if allocation fails
        elif succeeded:
            self._add_admission(seq)

    def on_release(self, seq: paged.Sequence, old_table: list[int]) -> None:
        if seq.sample in seq.request.outputs:
            kind = "freed"
            reason = "is finished"
        else:
            kind = "preempted"
            reason = f"{self._reason_to_preempt(seq)}, waits"
        held = without_holes(old_table)
        freed = [block for block in held if block in self.pool.free]
        text = f"{reason} and frees {name_blocks(freed) if freed else 'nothing'}"
        if len(freed) < len(held):
            text += f"; others still use {counted(len(held) - len(freed), 'block')}"
        self.add(kind, seq, freed, text)

    def on_fork(self, child: paged.Sequence) -> None:
        parent = next(seq for seq in self.scheduler.running if seq.request is child.request)
        blocks = without_holes(child.block_table)
        text = f"forks from {self.name(parent)} and points to {name_blocks(blocks)}"
        self.add("shared", child, blocks, text)

    # ---- The wording ----

    def _add_admission(self, seq: paged.Sequence) -> None:
        """A sequence starts or resumes. Its table begins with its hits in the prefix cache."""
        size = self.pool.block_size
        num_hits = seq.num_computed // size
        hits = seq.block_table[:num_hits]
        shared = [block for block in hits if self.pool.ref_count[block] > 1]
        cached = [block for block in hits if self.pool.ref_count[block] == 1]
        if shared:
            tokens = counted(len(shared) * size, "token")
            text = f"finds its first {tokens} already in {name_blocks(shared)}"
            self.add("shared", seq, shared, text)
        if cached:
            which = "next" if shared else "first"
            tokens = counted(len(cached) * size, "token")
            text = f"finds its {which} {tokens} cached in {name_blocks(cached)}"
            self.add("reused", seq, cached, text)

        new = seq.block_table[num_hits:]
        verb = "resumes" if seq.num_lost else "starts"
        # Under a sliding window, a long prompt gets blocks for only its first tokens.
        num_tokens = min(len(seq.tokens) - seq.num_computed, len(new) * size)
        text = f"{verb} and takes {name_blocks(new)} for {counted(num_tokens, 'token')}"
        self.add_with_evictions("allocated", seq, new, text)

    def _add_table_changes(self, seq: paged.Sequence, old_table: list[int]) -> None:
        """A running sequence's table has changed: find the replaced entries, then the new ones."""
        for old, new in zip(old_table, seq.block_table, strict=False):
            if new == old:
                continue
            if new == HOLE:
                self.add("slid", seq, [old], f"moves its window on and lets go of block {old}")
            else:
                text = f"copies shared block {old} to block {new}, to write in it"
                self.add_with_evictions("copied", seq, [old, new], text)
        added = seq.block_table[len(old_table) :]
        if added:
            text = f"has no empty slot and takes {name_blocks(added)}"
            self.add_with_evictions("allocated", seq, added, text)

    def _reason_to_preempt(self, seq: paged.Sequence) -> str:
        if self.short_of_blocks is seq:
            return "finds no free block"
        if self.short_of_blocks is not None:
            return f"makes room for {self.name(self.short_of_blocks)}"
        others = [other for other in self.scheduler.running if other is not seq]
        if len(others) >= self.scheduler.max_running:
            return "is over --max-running"
        return "is chosen by the scheduler"  # a user's policy may have reasons of its own
