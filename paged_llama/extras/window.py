"""A sliding window: give back a table's middle.                    python -m paged_llama window 4

If a token attends only to the latest blocks, the older ones can return to the pool, and an answer
of any length fits in a fixed number. But a model parks the attention that it has no use for on its
first tokens, and falls apart without them. So those stay too: the *attention sinks* of Xiao et
al., "Efficient Streaming Language Models with Attention Sinks" (ICLR 2024).

    logical block    0     1     2     3     4     5         1 sink and a window of 3
    block table   [  7,  HOLE, HOLE,   2,    9,    4  ]      the kernel is shown [7, 2, 9, 4]

The kernels need no change, as they see a shorter sequence with no holes. A key was rotated for its
position before it was stored, so it means the same wherever it now stands in the table.
"""

from collections.abc import Iterator
from copy import copy
from functools import partial
from typing import Any

from torch import Tensor

from paged_llama import kernels, paged
from paged_llama.cli import driver
from paged_llama.cli.arguments import WindowOptions
from paged_llama.paged import Sequence, Work
from paged_llama.run import Run, prepare
from paged_llama.stats import HOLE


class WindowPool(paged.BlockManager):
    """A table holds at most `sinks + window` blocks, the one being written among them."""

    def __init__(self, *settings: Any, window: int, sinks: int) -> None:
        super().__init__(*settings)
        self.window, self.sinks = window, sinks

    def reach(self, seq: Sequence) -> int:
        """Where seq's next chunk must end, for all its tokens to see the same blocks."""
        logical = seq.num_computed // self.block_size
        return max(self.sinks + self.window, logical + 1) * self.block_size

    def allocate(self, seq: Sequence) -> bool:
        """Give back the block that has left the window. Then serve the tokens within reach."""
        left = seq.num_computed // self.block_size - self.window
        if left >= self.sinks:
            self.give_back(seq.block_table[left])
            seq.block_table[left] = HOLE
        within = copy(seq)  # with the same table, which so gains the blocks
        within.tokens = seq.tokens[: self.reach(seq)]
        granted = super().allocate(within)
        seq.num_computed = within.num_computed  # the prefix cache may have had some
        return granted

    def give_back(self, block: int) -> None:
        if block != HOLE:
            super().give_back(block)

    def share(self, seq: Sequence, blocks: list[int]) -> None:
        """Only a long prompt's forks have holes to share."""
        table = seq.block_table + blocks
        super().share(seq, [block for block in blocks if block != HOLE])
        seq.block_table[:] = table


class WindowScheduler(paged.Scheduler):
    blocks: WindowPool

    def __init__(self, *limits: Any) -> None:
        super().__init__(*limits)
        if self.blocks.sinks + self.blocks.window <= self.blocks.num_blocks:
            self.max_blocks = 2**63  # holes take no room, so any length fits

    def chunk(self, seq: Sequence, budget: int) -> int:
        return min(super().chunk(seq, budget), self.blocks.reach(seq) - seq.num_computed)


class WindowCache(paged.KVCache):
    def closed_up(self, seq: Sequence) -> Sequence:
        """The shorter sequence that is left when the holes are cut out, for `Batch` to read."""
        short = copy(seq)
        short.block_table = [block for block in seq.block_table if block != HOLE]
        gone = seq.block_table.count(HOLE) * self.keys.shape[2]
        short.tokens, short.num_computed = seq.tokens[gone:], seq.num_computed - gone
        return short

    def compute(self, work: Work, batch: paged.Batch | None = None) -> Tensor:
        """Slots are counted without the holes, and positions with them."""
        shorter = [(self.closed_up(seq), count) for seq, count in work]
        batch = paged.Batch(shorter, self.keys.shape[2], self.keys.device)
        positions = [seq.num_computed + i for seq, count in work for i in range(count)]
        batch.positions = kernels.int32(positions, self.keys.device)
        return super().compute(shorter, batch)


def generate(run: Run, window: int, sinks: int) -> Iterator[Work]:
    cache, pool = WindowCache(run), partial(WindowPool, window=window, sinks=sinks)
    return paged.decode(paged.start(run, cache, WindowScheduler, pool), cache.compute)


def main(options: WindowOptions) -> int:
    lesson = partial(generate, window=options.window_blocks, sinks=options.sink_blocks)
    return driver.answer(prepare(options), lesson)
