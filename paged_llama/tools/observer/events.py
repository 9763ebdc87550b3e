"""Changes to the block tables, as sentences."""

from dataclasses import dataclass
from string import ascii_lowercase, ascii_uppercase

from paged_llama import paged
from paged_llama.base.units import counted
from paged_llama.request import Request
from paged_llama.stats import HOLE
from paged_llama.tools.observer.pool import ObservedPool

ALPHABET = ascii_uppercase + ascii_lowercase
LONGEST_LIST = 5  # more blocks than this are counted, and not listed


@dataclass(frozen=True)
class Event:
    kind: str  # such as allocated, shared, reused, copied, slid, preempted or freed
    seq: paged.Sequence
    blocks: list[int]
    text: str  # what follows the sequence's name: "is finished and frees block 7"


def letters(number: int) -> str:
    """A to Z, a to z, then AA. Requests get letters so that a bare number is always a block."""
    higher, last = divmod(number, len(ALPHABET))
    prefix = letters(higher - 1) if higher else ""
    return prefix + ALPHABET[last]


def listed(blocks: list[int]) -> str:
    """'block 7', 'blocks 7, 2, 5', or only how many where a list would be too long to read."""
    if len(blocks) > LONGEST_LIST:
        return counted(len(blocks), "block")
    noun = "block" if len(blocks) == 1 else "blocks"
    return f"{noun} {', '.join(map(str, blocks))}"


def without_holes(table: list[int]) -> list[int]:
    return [block for block in table if block != HOLE]


class EventLog:
    """Listens to a pool, and collects an event for each change until it is cleared."""

    def __init__(
        self, scheduler: paged.Scheduler, pool: ObservedPool, requests: list[Request]
    ) -> None:
        self.scheduler = scheduler
        self.pool = pool
        self.request_numbers = {request: number for number, request in enumerate(requests)}
        self.events: list[Event] = []
        self.evicted: set[int] = set()
        self.short_of_blocks: paged.Sequence | None = None  # if the latest allocation failed

    def clear(self) -> None:
        self.events.clear()
        self.evicted.clear()
        self.short_of_blocks = None

    def name(self, seq: paged.Sequence) -> str:
        """B for the second request, or B1 and B2 if it has two samples."""
        name = letters(self.request_numbers[seq.request])
        return f"{name}{seq.sample + 1}" if seq.request.samples > 1 else name

    def add(self, kind: str, seq: paged.Sequence, blocks: list[int], text: str) -> None:
        self.events.append(Event(kind, seq, blocks, text))

    def add_taking(self, kind: str, seq: paged.Sequence, blocks: list[int], text: str) -> None:
        """An event in which blocks are taken. It also says which of them were still cached."""
        evicted = [block for block in blocks if block in self.evicted]
        if evicted == blocks:
            text += " (evicted from the prefix cache)"
        elif evicted:
            text += f" ({listed(evicted)} evicted from the prefix cache)"
        self.add(kind, seq, blocks, text)

    # ---- What the pool reports ----

    def on_evict(self, block: int) -> None:
        self.evicted.add(block)

    def on_allocate(self, seq: paged.Sequence, old_table: list[int], granted: bool) -> None:
        self.short_of_blocks = None if granted else seq
        if old_table:
            self._add_growth(seq, old_table)  # a window slides even if nothing is granted
        elif granted:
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
        text = f"{reason} and frees {listed(freed) if freed else 'nothing'}"
        if len(freed) < len(held):
            text += f"; others still use {counted(len(held) - len(freed), 'block')}"
        self.add(kind, seq, freed, text)

    def on_fork(self, child: paged.Sequence) -> None:
        parent = next(seq for seq in self.scheduler.running if seq.request is child.request)
        blocks = without_holes(child.block_table)
        text = f"forks from {self.name(parent)} and points to {listed(blocks)}"
        self.add("shared", child, blocks, text)

    # ---- The wording ----

    def _add_admission(self, seq: paged.Sequence) -> None:
        size = self.pool.block_size
        num_hits = seq.num_computed // size
        hits = seq.block_table[:num_hits]
        shared = [block for block in hits if self.pool.ref_count[block] > 1]
        cached = [block for block in hits if self.pool.ref_count[block] == 1]
        if shared:
            tokens = counted(len(shared) * size, "token")
            text = f"finds its first {tokens} already in {listed(shared)}"
            self.add("shared", seq, shared, text)
        if cached:
            which = "next" if shared else "first"
            tokens = counted(len(cached) * size, "token")
            self.add(
                "reused", seq, cached, f"finds its {which} {tokens} cached in {listed(cached)}"
            )

        new = seq.block_table[num_hits:]
        verb = "resumes" if seq.num_lost else "starts"
        # Under a sliding window, a long prompt gets blocks for only its first tokens.
        num_tokens = min(len(seq.tokens) - seq.num_computed, len(new) * size)
        text = f"{verb} and takes {listed(new)} for {counted(num_tokens, 'token')}"
        self.add_taking("allocated", seq, new, text)

    def _add_growth(self, seq: paged.Sequence, old_table: list[int]) -> None:
        for old, new in zip(old_table, seq.block_table, strict=False):
            if new == old:
                continue
            if new == HOLE:
                self.add("slid", seq, [old], f"moves its window on and lets go of block {old}")
            else:
                text = f"copies shared block {old} to block {new}, to write in it"
                self.add_taking("copied", seq, [old, new], text)
        added = seq.block_table[len(old_table) :]
        if added:
            self.add_taking("allocated", seq, added, f"has no empty slot and takes {listed(added)}")

    def _reason_to_preempt(self, seq: paged.Sequence) -> str:
        if self.short_of_blocks is seq:
            return "finds no free block"
        if self.short_of_blocks is not None:
            return f"makes room for {self.name(self.short_of_blocks)}"
        others = [other for other in self.scheduler.running if other is not seq]
        if len(others) >= self.scheduler.max_running:
            return "is over --max-running"
        return "is chosen by the scheduler"  # a user's policy may have reasons of its own
