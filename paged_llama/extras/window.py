"""A sliding window: free the blocks that it has passed.            python -m paged_llama window 4

If a token attends only to the latest blocks, the older ones can return to the pool, and an answer
of any length fits in a fixed number of blocks. But a model puts its spare attention weight on the
first tokens, and writes nonsense without them. So the first blocks stay too: the *attention sinks*
of Xiao et al., "Efficient Streaming Language Models with Attention Sinks" (ICLR 2024).

    logical block    0     1     2     3     4     5         1 sink and a window of 3
    block table   [  7,  HOLE, HOLE,   2,    9,    4  ]      the kernel is shown [7, 2, 9, 4]

HOLE marks an entry whose block was freed. The kernels need no change, as they see a shorter
sequence with no holes. RoPE rotated each key for its position before it was stored, so the key
stays valid wherever its block now stands in the table.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from copy import copy
from functools import partial

from torch import Tensor

from paged_llama import kernels, paged
from paged_llama.cli import driver
from paged_llama.cli.flags import options_from
from paged_llama.paged import Sequence, Work
from paged_llama.run import Run, prepare
from paged_llama.stats import HOLE


class WindowPool(paged.BlockManager):
    """A table holds at most `sinks + window` blocks, including the one being written."""

    def __init__(
        self,
        num_blocks: int,
        block_size: int,
        prefix_cache: bool = True,
        on_copy: Callable[[int, int], None] | None = None,
        *,
        window: int,
        sinks: int,
    ) -> None:
        super().__init__(num_blocks, block_size, prefix_cache, on_copy)
        self.window = window  # how many of the latest blocks a token sees
        self.sinks = sinks  # how many of the first blocks every token sees

    def chunk_limit(self, seq: Sequence) -> int:
        """The position at which seq's next chunk must end, as the window would move there.

        A chunk is the tokens that seq computes in one step, and they all see the same blocks. The
        window first moves after `sinks + window` blocks, and then at the end of every block.
        """
        current_block = seq.num_computed // self.block_size
        return max(self.sinks + self.window, current_block + 1) * self.block_size

    def allocate(self, seq: Sequence) -> bool:
        """Move the window on. Then give slots to the next chunk, and to no later token."""
        self.slide(seq)
        # The base class allocates for all of a sequence's tokens, so pass it a truncated copy.
        # The copy is shallow: the new blocks go into seq's own table.
        truncated = copy(seq)
        truncated.tokens = seq.tokens[: self.chunk_limit(seq)]
        allocated = super().allocate(truncated)
        seq.num_computed = truncated.num_computed  # a hit in the prefix cache increases it
        return allocated

    def slide(self, seq: Sequence) -> None:
        """Give back the block just before the window, unless it is a sink."""
        current_block = seq.num_computed // self.block_size
        outside = current_block - self.window
        if outside >= self.sinks:
            self.give_back(seq.block_table[outside])
            seq.block_table[outside] = HOLE

    def give_back(self, block: int) -> None:
        if block != HOLE:
            super().give_back(block)

    def share(self, seq: Sequence, blocks: list[int]) -> None:
        """A fork of a long prompt gets its parent's holes too, which have no reference count."""
        for block in blocks:
            if block == HOLE:
                seq.block_table.append(HOLE)
            else:
                super().share(seq, [block])


class WindowScheduler(paged.Scheduler):
    """Ends a chunk where the window moves, and lets an answer grow longer than the pool."""

    blocks: WindowPool

    def __init__(self, blocks: WindowPool, max_batch_tokens: int, max_running: int) -> None:
        super().__init__(blocks, max_batch_tokens, max_running)
        if blocks.sinks + blocks.window <= blocks.num_blocks:
            self.max_blocks = sys.maxsize  # holes take no memory, so a table may be any length

    def chunk(self, seq: Sequence, budget: int) -> int:
        until_window_moves = self.blocks.chunk_limit(seq) - seq.num_computed
        return min(super().chunk(seq, budget), until_window_moves)


def without_holes(seq: Sequence, block_size: int) -> Sequence:
    """A copy of seq for `Batch`, shortened as if the tokens in the holes had never existed."""
    dropped_tokens = seq.block_table.count(HOLE) * block_size
    shorter = copy(seq)
    shorter.block_table = [block for block in seq.block_table if block != HOLE]
    shorter.num_computed = seq.num_computed - dropped_tokens
    # `Batch` reads only the new tokens, at the end, so it does not matter which earlier ones go.
    shorter.tokens = seq.tokens[dropped_tokens:]
    return shorter


class WindowCache(paged.KVCache):
    def compute(self, work: Work, batch: paged.Batch | None = None) -> Tensor:
        """Find the slots in the tables without holes, but give RoPE each token's true position."""
        block_size = self.keys.shape[2]
        device = self.keys.device
        shorter_work = [(without_holes(seq, block_size), count) for seq, count in work]
        batch = paged.Batch(shorter_work, block_size, device)
        positions = [seq.num_computed + i for seq, count in work for i in range(count)]
        batch.positions = kernels.int32(positions, device)
        return super().compute(shorter_work, batch)


def generate(run: Run, window: int, sinks: int) -> Iterator[Work]:
    cache = WindowCache(run)
    pool_cls = partial(WindowPool, window=window, sinks=sinks)
    scheduler = paged.start(run, cache, WindowScheduler, pool_cls)
    return paged.decode(scheduler, cache.compute)


def main(args: argparse.Namespace) -> int:
    run = prepare(options_from(args))
    return driver.answer(run, partial(generate, window=args.window_blocks, sinks=args.sink_blocks))
