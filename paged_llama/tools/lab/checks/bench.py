"""The base class of PoolBench and SchedulerBench, which test a student's pool and scheduler.

A bench creates the student's pool and simulates the KV memory behind it, so it can tell whether a
block table leads to the right keys and values. It also verifies the pool's invariants.
"""

from __future__ import annotations

import math
from collections import Counter
from enum import Enum, auto
from typing import TYPE_CHECKING

from paged_llama.request import Request
from paged_llama.tools.lab.case import Case, Mismatch, expect

if TYPE_CHECKING:  # the student's classes have the same attributes as the script's
    from paged_llama.paged import BlockManager, Sequence

# A token and all the tokens before it. A token's key and value depend only on this prefix, so a
# slot of the simulated memory stores the prefix in their place.
Prefix = tuple[int, ...]


class Sharing(Enum):
    """Which of the pool's features for sharing blocks a check uses."""

    NONE = auto()  # up to stage 5: the plain BlockPool
    FORKS = auto()  # stage 6: the BlockManager, with its prefix cache off
    PREFIX_CACHE = auto()  # stage 7: all of the BlockManager


class Bench:
    def __init__(self, case: Case, sharing: Sharing, num_blocks: int, block_size: int) -> None:
        self.case = case
        self.has_ref_counts = sharing is not Sharing.NONE
        self.has_prefix_cache = sharing is Sharing.PREFIX_CACHE
        self.num_blocks = num_blocks
        self.block_size = block_size
        self.seqs = case.sequences
        # memory[block][offset] is one slot. None means that it is unwritten.
        self.memory: list[list[Prefix | None]] = [[None] * block_size for _ in range(num_blocks)]
        self.copies: list[tuple[int, int]] = []  # each call of on_copy(source, target)
        self._hash_names: dict[str, str] = {}  # repr(hash) -> "h1", "h2", ...

        # case.do runs a line of Python on the student's code. The line is text, so that a failure
        # can show the student what was called. It may use these two functions.
        case.namespace["copy"] = self._copy
        case.namespace["sequence"] = self._sequence
        self.pool: BlockManager = case.do(f"pool = {self._pool_constructor()}")
        case.describe_state = self.describe_pool

    def _pool_constructor(self) -> str:
        shape = f"num_blocks={self.num_blocks}, block_size={self.block_size}"
        if not self.has_ref_counts:
            return f"BlockPool({shape})"
        if not self.has_prefix_cache:  # stub out stage 7's methods, which may be unwritten
            self.case.override("BlockManager", publish=_stub, cached_prefix=_stub)
        return f"BlockManager({shape}, prefix_cache={self.has_prefix_cache}, on_copy=copy)"

    def _sequence(self, tokens: list[int]) -> object:
        return self.case.namespace["Sequence"](Request(tokens, max_tokens=99), tokens)

    def status(self, name: str) -> Enum:
        """A member of the `Status` in the student's file."""
        member: Enum = self.case.namespace["Status"][name]
        return member

    def blocks_needed(self, seq: Sequence) -> int:
        return math.ceil(len(seq.tokens) / self.block_size)

    def holders(self) -> Counter[int]:
        """For each block, how many tables hold it."""
        return Counter(block for seq in self.seqs.values() for block in seq.block_table)

    # ---- The simulated memory ----

    def _copy(self, source: int, target: int) -> None:
        self.copies.append((source, target))
        self.memory[target] = list(self.memory[source])

    def write(self, seq: Sequence, start: int, end: int) -> None:
        """Fill the slots of seq.tokens[start:end], as a forward pass would."""
        for position in range(start, end):
            logical, offset = divmod(position, self.block_size)
            self.memory[seq.block_table[logical]][offset] = tuple(seq.tokens[: position + 1])

    def verify_slots(self, seq: Sequence, end: int) -> None:
        """Through its table, seq must find the keys and values of its own tokens[:end]."""
        for position in range(end):
            logical, offset = divmod(position, self.block_size)
            block = seq.block_table[logical]
            found = self.memory[block][offset]
            prefix = seq.tokens[: position + 1]
            if found != tuple(prefix):
                raise Mismatch(
                    f"{self.case.show(seq)} to find, in block {block} at offset {offset}, "
                    f"the key and value for the last token of {prefix}",
                    f"those for the last token of {list(found)}" if found else "an unwritten slot",
                )

    # ---- The invariants, which hold after every call ----

    def verify_invariants(self) -> None:
        """Each block is either free or in a table, and its ref_count is its number of tables."""
        for name, seq in self.seqs.items():
            self._verify_block_numbers(f"{name}'s table", seq.block_table)
        self._verify_block_numbers("the free list", list(self.pool.free))

        holders = self.holders()
        for block in range(self.num_blocks):
            tables = holders[block]
            is_free = block in self.pool.free
            in_a_table = tables > 0
            if is_free == in_a_table:  # both, or neither
                expected = f"block {block} to be either free or in a table"
                raise Mismatch(expected, "both" if is_free else "neither")
            if self.has_ref_counts:
                self.case.expect_equal(f"ref_count[{block}]", self.pool.ref_count[block], tables)
            elif tables > 1:
                raise Mismatch(f"block {block} to be in one table", f"{tables} tables")

    def _verify_block_numbers(self, what: str, blocks: list[int]) -> None:
        valid = all(self._is_block(block) for block in blocks) and len(set(blocks)) == len(blocks)
        expected = f"{what} to hold different ints from 0 to {self.num_blocks - 1}"
        expect(valid, expected, self.case.show(blocks))

    def _is_block(self, value: object) -> bool:
        return type(value) is int and 0 <= value < self.num_blocks

    # ---- The state, for a report ----

    def describe_pool(self) -> list[str]:
        lines = []
        for name, seq in self.seqs.items():
            if seq.status is not self.status("FINISHED"):
                lines.append(f"{name}: {self._describe_sequence(seq)}")
        lines.append(f"free list: {self.case.show(list(self.pool.free))}")
        if self.has_ref_counts:
            lines.append(f"ref_count: {self.case.show(self.pool.ref_count)}")
        if self.has_prefix_cache:
            for name in ("block_of", "hash_of"):
                lines.append(f"{name}: {self._show_hashes(getattr(self.pool, name, {}))}")
        return lines

    def _describe_sequence(self, seq: Sequence) -> str:
        show = self.case.show
        text = f"tokens {show(seq.tokens)}, {show(seq.num_computed)} computed"
        text += f", table {show(seq.block_table)}"
        if self.has_prefix_cache:
            text += f", hashes {self._show_hashes(seq.hashes)}"
        return text

    def _show_hashes(self, hashes: list[bytes] | dict[object, object]) -> str:
        """A list or a dict, with h1, h2 and so on in place of the hashes in it."""
        name = self._short_name
        if isinstance(hashes, dict):
            pairs = [f"{name(key)}: {name(value)}" for key, value in hashes.items()]
            return "{" + ", ".join(pairs) + "}"
        return self.case.show([name(item) for item in hashes]).replace("'", "")

    def _short_name(self, item: object) -> str:
        if self._is_block(item):
            return str(item)
        return self._hash_names.setdefault(repr(item), f"h{len(self._hash_names) + 1}")


def _stub(*args: object, **keywords: object) -> list[int]:
    """Stands in for `publish` and `cached_prefix`: it publishes nothing and finds nothing."""
    return []
