"""The script's block manager, reporting each change that it makes to a block table.

Whatever a scheduler decides, it has to ask the pool for it. So listening to the pool works with
any subclass of the scheduler, and with a student's copy of the script.
"""

from collections.abc import Callable
from typing import Protocol

from paged_llama import paged
from paged_llama.run import Run


class PoolListener(Protocol):
    """Each method is called once the change has been made."""

    def on_allocate(self, seq: paged.Sequence, old_table: list[int], granted: bool) -> None: ...

    def on_release(self, seq: paged.Sequence, old_table: list[int]) -> None: ...

    def on_fork(self, child: paged.Sequence) -> None: ...

    def on_evict(self, block: int) -> None: ...


class ObservedPool(paged.BlockManager):
    """Decides nothing: each method calls the one that it overrides, and tells the listener."""

    listener: PoolListener  # to be set before the first step
    num_touched = 0  # no block from this number on has ever been taken
    _allocating = False

    def allocate(self, seq: paged.Sequence) -> bool:
        old_table = list(seq.block_table)
        self._allocating = True
        granted = super().allocate(seq)
        self._allocating = False
        self.listener.on_allocate(seq, old_table, granted)
        return granted

    def release(self, seq: paged.Sequence) -> None:
        old_table = list(seq.block_table)
        super().release(seq)
        if not self._allocating:  # a student's `allocate` may release to undo a failed attempt
            self.listener.on_release(seq, old_table)

    def share(self, seq: paged.Sequence, blocks: list[int]) -> None:
        super().share(seq, blocks)
        if not self._allocating:  # there it is a hit in the prefix cache, and no fork
            self.listener.on_fork(seq)

    def take(self) -> int:
        num_cached = len(self.hash_of)
        block = super().take()
        if len(self.hash_of) < num_cached:
            self.listener.on_evict(block)
        self.num_touched = max(self.num_touched, block + 1)
        return block


def start_observed(
    run: Run,
    cache: paged.KVCache,
    scheduler_cls: Callable[..., paged.Scheduler] = paged.Scheduler,
    pool_cls: Callable[..., ObservedPool] = ObservedPool,
) -> paged.Scheduler:
    """`paged.start`, with a pool that can be listened to."""
    pool = pool_cls(run.num_blocks, run.block_size, run.options.prefix_cache, cache.copy)

    # In a student's older copy of the script, `start` cannot be told the pool's class. So the
    # pool that it makes is set aside here.
    def make_scheduler(_: paged.BlockPool, *limits: int) -> paged.Scheduler:
        return scheduler_cls(pool, *limits)

    return paged.start(run, cache, make_scheduler)
