"""A stand-in for the model and its KV cache, which checks every read.

A real model gives plausible tokens even from a wrong slot, so comparing answers misses most
faults. Here a slot records which token it holds, with every token before it. A block table that
leads to any other slot fails in the step that reads it.
"""

import random

import torch

from paged_llama import paged
from paged_llama.stats import HOLE

VOCAB = 4
UNFILLED = -1


def looping_tokens(first, count):
    """Text of the kind that the stand-in likes to write: 2, 3, 1, 2, 3, 1 ..."""
    return [1 + (first + index) % 3 for index in range(count)]


class StandInCache(paged.KVCache):
    """One layer, whose key for a token is the number of that token's prefix."""

    def __init__(self, num_blocks, block_size, sees=lambda query, key: True):
        self.keys = torch.full((1, num_blocks, block_size), UNFILLED)
        self.values = self.keys.clone()
        self.slots = self.keys[0].numpy()
        self.block_size = block_size
        self.sees = sees  # whether the token at one position attends to that at another
        self.numbers = {}  # prefix -> its number
        self.scheduled = []  # the scheduler's work, before a lesson's `compute` changes it

    def number(self, tokens, position):
        return self.numbers.setdefault(tuple(tokens[: position + 1]), len(self.numbers))

    def describe(self, number):
        return "nothing" if number == UNFILLED else list(list(self.numbers)[number])

    def check_slot(self, block, offset, tokens, position):
        found = self.slots[block, offset]
        assert found == self.number(tokens, position), (
            f"block {block}, offset {offset} holds {self.describe(found)}, "
            f"and should hold {tokens[: position + 1]}"
        )

    def compute(self, work, batch=None):
        """Like the real model, this finds its slots through the batch alone."""
        batch = batch or paged.Batch(work, self.block_size, self.keys.device)
        new = [
            (row, seq.tokens, position)
            for row, (seq, count) in enumerate(self.scheduled)
            for position in range(seq.num_computed, seq.num_computed + count)
        ]
        assert batch.ids.tolist() == [tokens[position] for _, tokens, position in new]
        assert batch.positions.tolist() == [position for _, _, position in new]

        slots = list(zip(batch.blocks.tolist(), batch.offsets.tolist(), strict=True))
        assert len(set(slots)) == len(slots), "two tokens are written to one slot"
        for slot, (_, tokens, position) in zip(slots, new, strict=True):
            self.slots[slot] = self.number(tokens, position)

        for row, table in enumerate(batch.block_tables.tolist()):
            self.check_reads(*self.scheduled[row], table, batch.k_lens[row])
        wanted = [new[index] for index in batch.last.tolist()]
        return torch.tensor([logits(tokens[: position + 1]) for _, tokens, position in wanted])

    def check_reads(self, seq, count, table, num_keys):
        first = seq.num_computed
        last = first + count - 1
        seen = [position for position in range(last + 1) if self.sees(last, position)]
        assert num_keys == len(seen)
        seen_by_first = [position for position in range(first + 1) if self.sees(first, position)]
        assert seen_by_first == seen[: len(seen) - count + 1], "a chunk's tokens see other blocks"
        for index, position in enumerate(seen):
            logical, offset = divmod(index, self.block_size)
            self.check_slot(table[logical], offset, seq.tokens, position)

    def check_table(self, seq):
        """Between steps, every token that counts as computed is where its table says."""
        for position in range(seq.num_computed):
            logical, offset = divmod(position, self.block_size)
            if seq.block_table[logical] != HOLE:
                self.check_slot(seq.block_table[logical], offset, seq.tokens, position)

    def check_prefix_cache(self, blocks):
        """Between steps, every block on offer holds what its hash says, wanted or not."""
        prefixes = list(self.numbers)
        for block, key in blocks.hash_of.items():
            assert UNFILLED not in self.slots[block], f"nobody filled cached block {block}"
            tokens = list(prefixes[self.slots[block, -1]])
            probe = paged.Sequence(self.scheduled[0][0].request, tokens)
            assert blocks.block_hash(probe, len(tokens) // self.block_size - 1) == key

    def forget_unused(self, blocks):
        """Old contents must not pass for new ones, as they would when a prompt is repeated."""
        self.slots[[block for block in blocks.free if block not in blocks.hash_of]] = UNFILLED


def logits(tokens):
    """They depend on every token so far, and favour a loop, so that guesses are often right."""
    stream = random.Random(hash(tuple(tokens)))
    row = [3 * stream.random() for _ in range(VOCAB)]
    row[1 + tokens[-1] % 3] += 2
    return row
