"""The paged script's block manager, extended to report each change to a block table.

A scheduler carries out every decision through the pool. Listening to the pool therefore works with
any subclass of the scheduler, and with a student's copy of the script. The listener is the EventLog
in events.py.
"""

from collections.abc import Callable
from typing import Protocol

from paged_llama import paged
from paged_llama.run import Run


class PoolListener(Protocol):
    """Each method is called once the change has been made."""

    def on_allocate(self, seq: paged.Sequence, old_table: list[int], succeeded: bool) -> None: ...

    def on_release(self, seq: paged.Sequence, old_table: list[int]) -> None: ...

    def on_fork(self, child: paged.Sequence) -> None: ...

    def on_evict(self, block: int) -> None: ...


class ObservedPool(paged.BlockManager):
    """Each method calls the method that it overrides, and then tells the listener.

    Whatever happens inside `allocate` is reported once, by `on_allocate`, apart from evictions.
    """

    listener: PoolListener  # the Observer sets it before the first step
    high_water_mark = 0  # no block from this number on was ever taken, so none needs drawing
    _allocating = False  # whether a call of `allocate` is in progress

    def allocate(self, seq: paged.Sequence) -> bool:
        old_table = list(seq.block_table)
        self._allocating = True
        succeeded = super().allocate(seq)
        self._allocating = False
        self.listener.on_allocate(seq, old_table, succeeded)
        return succeeded

    def release(self, seq: paged.Sequence) -> None:
        old_table = list(seq.block_table)
        super().release(seq)
        if not self._allocating:  # a student's `allocate` may release to undo a failed attempt
            self.listener.on_release(seq, old_table)

    def share(self, seq: paged.Sequence, blocks: list[int]) -> None:
        super().share(seq, blocks)
        if not self._allocating:  # outside `allocate`, only a fork shares blocks
            self.listener.on_fork(seq)

    def take(self) -> int:
        num_cached = len(self.hash_of)  # it has an entry for each block in the prefix cache
        block = super().take()
        if len(self.hash_of) < num_cached:  # the block has left the prefix cache
            self.listener.on_evict(block)
        self.high_water_mark = max(self.high_water_mark, block + 1)
        return block


def start_observed(
    run: Run,
    cache: paged.KVCache,
    scheduler_cls: Callable[..., paged.Scheduler] = paged.Scheduler,
    pool_cls: Callable[..., ObservedPool] = ObservedPool,
) -> paged.Scheduler:
    """`paged.start`, with an ObservedPool."""
    pool = pool_cls(run.num_blocks, run.block_size, run.options.prefix_cache, cache.copy)

    # Inside a lab folder, `paged` is the student's copy of the script, and in the first labs its
    # `start` has no `pool_cls`. So let `start` make its own pool, and give the scheduler ours.
    def make_scheduler(_unused_pool: paged.BlockPool, *limits: int) -> paged.Scheduler:
        return scheduler_cls(pool, *limits)

    return paged.start(run, cache, make_scheduler)
