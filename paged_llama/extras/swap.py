"""Swapping: keep preempted blocks.        python -m paged_llama swap 8 --num-blocks 40 --to disk

When the pool runs out, llama3-paged.py throws a sequence's keys and values away and computes them
again later. An operating system would move the pages to slower storage instead, and so does this
lesson. The data comes back into whichever blocks are free by then: only the block table changes.

Recomputing costs arithmetic for each token, and swapping costs a transfer for each block. When the
swap space is full or the disk fails, a sequence is recomputed as before.
"""

import argparse
import io
import tempfile
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from paged_llama import paged
from paged_llama.base.errors import first_line
from paged_llama.base.terminal import note
from paged_llama.cli import driver
from paged_llama.cli.flags import options_from
from paged_llama.paged import Sequence, Work
from paged_llama.run import Run, prepare


def bytes_of(data: Tensor) -> memoryview:
    """A view of a tensor's memory, so that file reads and writes need no extra copy."""
    return data.view(torch.uint8).numpy().data


class SwapSpace:
    """A second pool, in RAM or in a file. Each of its numbered *swap blocks* holds one KV block.

    `save` and `load` raise OSError if the file fails.
    """

    def __init__(self, cache: paged.KVCache, num_blocks: int, on_disk: bool) -> None:
        self.cache = cache
        self.on_disk = on_disk
        # Reversed, so that `pop` starts with the lowest numbers and the file stays small.
        self.free = list(reversed(range(num_blocks)))
        self.ram: dict[int, Tensor] = {}  # swap block -> its keys and values
        self.file: io.FileIO | None = None  # opened at the first save

    def save(self, block: int, swap_block: int) -> None:
        """Copy a block's keys and values, of every layer, out of the cache."""
        data = torch.stack([self.cache.keys[:, block], self.cache.values[:, block]]).cpu()
        if self.on_disk:
            self.write(swap_block, data.contiguous())
        else:
            self.ram[swap_block] = data

    def load(self, swap_block: int, block: int) -> None:
        """Copy saved keys and values back into the cache, into any block."""
        keys, values = self.read(swap_block) if self.on_disk else self.ram.pop(swap_block)
        self.cache.keys[:, block] = keys
        self.cache.values[:, block] = values

    def write(self, swap_block: int, data: Tensor) -> None:
        if self.file is None:
            # The system deletes this file however the process ends, Ctrl-C included.
            self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.file.seek(swap_block * data.nbytes)
        written = self.file.write(bytes_of(data))
        if written != data.nbytes:
            raise OSError("no space left for the swap file")

    def read(self, swap_block: int) -> Tensor:
        assert self.file, "nothing has been saved"
        one_block = self.cache.keys[:, 0]
        data = torch.empty(2, *one_block.shape, dtype=one_block.dtype)
        self.file.seek(swap_block * data.nbytes)
        found = self.file.readinto(bytes_of(data))
        if found != data.nbytes:
            raise OSError("the swap file is cut off")
        return data

    def close(self) -> None:
        if self.file:
            with suppress(OSError):  # its contents are no longer needed
                self.file.close()


@dataclass
class Swapped:
    """What a preempted sequence has in the swap space."""

    swap_blocks: list[int]  # like a block table: logical block -> swap block
    num_computed: int


class SwapScheduler(paged.Scheduler):
    """Saves a sequence's blocks when it is preempted, and loads them when it starts again."""

    def __init__(
        self, blocks: paged.BlockPool, max_batch_tokens: int, max_running: int, *, space: SwapSpace
    ) -> None:
        super().__init__(blocks, max_batch_tokens, max_running)
        self.space = space
        self.space_failed = False
        self.swapped: dict[Sequence, Swapped] = {}
        self.blocks_out = 0  # for the stats
        self.blocks_in = 0
        self.report()

    def preempt(self, seq: Sequence) -> None:
        if not self.space_failed:
            self.swap_out(seq)
        super().preempt(seq)

    def admit(self) -> bool:
        started = super().admit()  # which appends the started sequence to `running`
        if started and self.running[-1] in self.swapped:
            self.swap_in(self.running[-1])
        return started

    def swap_out(self, seq: Sequence) -> None:
        """Save the blocks that seq has written, if there is room for all of them."""
        written = seq.block_table[: self.blocks.blocks_for(seq.num_computed)]
        if len(written) > len(self.space.free):
            return
        swap_blocks = [self.space.free.pop() for _ in written]
        try:
            for block, swap_block in zip(written, swap_blocks, strict=True):
                self.space.save(block, swap_block)
        except OSError as error:
            self.space.free += swap_blocks
            self.stop_swapping(error)
            return
        self.swapped[seq] = Swapped(swap_blocks, seq.num_computed)
        self.blocks_out += len(swap_blocks)
        self.report()

    def swap_in(self, seq: Sequence) -> None:
        """Fill seq's new blocks, except for those that it has found in the prefix cache."""
        saved = self.swapped.pop(seq)
        # `allocate` has just set `num_computed` to the tokens that it found in the prefix cache.
        cached_blocks = seq.num_computed // self.blocks.block_size
        try:
            for logical in range(cached_blocks, len(saved.swap_blocks)):
                self.space.load(saved.swap_blocks[logical], seq.block_table[logical])
                self.blocks_in += 1
        except OSError as error:
            self.stop_swapping(error)
        else:
            self.blocks.publish(seq, seq.num_computed, saved.num_computed)
            seq.num_computed = max(seq.num_computed, saved.num_computed)
        self.space.free += saved.swap_blocks
        self.report()

    def stop_swapping(self, error: OSError) -> None:
        if not self.space_failed:
            note(f"swapping failed ({first_line(error)}); recomputing instead")
        self.space_failed = True

    def report(self) -> None:
        """Put the counts in the JSON and the printout."""
        self.stats.extra["swapped_out_blocks"] = self.blocks_out
        self.stats.extra["swapped_in_blocks"] = self.blocks_in
        self.stats.remarks = [f"Swap: {self.blocks_out:,} blocks out, {self.blocks_in:,} read back"]


def generate(run: Run, swap_blocks: int | None = None, on_disk: bool = False) -> Iterator[Work]:
    cache = paged.KVCache(run)
    if swap_blocks is None:
        swap_blocks = run.num_blocks
    with closing(SwapSpace(cache, swap_blocks, on_disk)) as space:
        scheduler = paged.start(run, cache, partial(SwapScheduler, space=space))
        yield from paged.decode(scheduler, cache.compute)


def main(args: argparse.Namespace) -> int:
    run = prepare(options_from(args))
    on_disk = args.to == "disk"
    return driver.answer(run, partial(generate, swap_blocks=args.swap_blocks, on_disk=on_disk))
