"""Continuous batching without paging: a request reserves all its memory before it starts.

The decoders `reserved` and `tight` use this scheduler. The reservation is only bookkeeping: keys
and values go into blocks as usual. So these decoders have the same kernels as `paged`, and differ
from it only in which requests may run.
"""

from collections.abc import Callable

from paged_llama import paged
from paged_llama.request import Request


class ReservingScheduler(paged.Scheduler):
    """Admits a request only if its whole reservation fits, and so never has to preempt."""

    def __init__(
        self,
        blocks: paged.BlockPool,
        max_batch_tokens: int,
        max_running: int,
        *,
        capacity: int,
        slots_for: Callable[[Request], int],
    ) -> None:
        super().__init__(blocks, max_batch_tokens, max_running)
        self.capacity = capacity  # in blocks
        self.slots_for = slots_for  # how many slots a request reserves

    def reserved_blocks(self, seqs: list[paged.Sequence]) -> int:
        return sum(self.blocks.blocks_for(self.slots_for(seq.request)) for seq in seqs)

    def admit(self) -> bool:
        # One request alone may always run, as `add` has cut its answer to what the pool holds.
        if self.running and self.waiting:
            wanted = self.reserved_blocks([*self.running, self.waiting[0]])
            if wanted > self.capacity:
                return False
        return super().admit()

    def measure(self) -> None:
        """Count the whole reservation as held, and each slot without a token as empty."""
        blocks = min(self.reserved_blocks(self.running), self.capacity)
        held = blocks * self.blocks.block_size
        used = sum(len(seq.tokens) for seq in self.running)
        self.stats.record(len(self.running), held, empty=held - used)


def tight_slots(request: Request) -> int:
    """The least that is safe to reserve: the prompt, and the request's own token limit."""
    return len(request.prompt) + request.max_tokens
