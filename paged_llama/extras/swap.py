"""Swapping: preempt without forgetting.      python -m paged_llama swap 8 --num-blocks 40 --to disk

When the pool runs out, llama3-paged.py throws a sequence's keys and values away and computes them
again later. An operating system would move the pages somewhere slower instead, and so does this.
They come back into whichever blocks are free by then: only the block table changes.

Recomputing costs arithmetic for each token, and swapping costs a transfer for each block. When the
swap space is full or the disk fails, a sequence is recomputed as in the script.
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
    """A tensor's own memory, for a file to read from or write to."""
    return data.view(torch.uint8).numpy().data


class SwapSpace:
    """Numbered places that hold a block each, in RAM or in a file.

    `save` and `load` raise OSError if the file fails.
    """

    def __init__(self, cache: paged.KVCache, places: int, on_disk: bool) -> None:
        self.cache = cache
        self.on_disk = on_disk
        self.free = list(reversed(range(places)))  # `pop` gives the lowest, so the file stays small
        self.ram: dict[int, Tensor] = {}  # by place
        self.file: io.FileIO | None = None  # opened at the first save

    def save(self, block: int, place: int) -> None:
        """Copy a block's keys and values, of every layer, out of the cache."""
        data = torch.stack([self.cache.keys[:, block], self.cache.values[:, block]]).cpu()
        if self.on_disk:
            self.write(place, data.contiguous())
        else:
            self.ram[place] = data

    def load(self, place: int, block: int) -> None:
        """Copy them back, into any block."""
        keys, values = self.read(place) if self.on_disk else self.ram.pop(place)
        self.cache.keys[:, block] = keys
        self.cache.values[:, block] = values

    def write(self, place: int, data: Tensor) -> None:
        if self.file is None:
            # The system deletes this file however the process ends, Ctrl-C included.
            self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.file.seek(place * data.nbytes)
        written = self.file.write(bytes_of(data))
        if written != data.nbytes:
            raise OSError("no space left for the swap file")

    def read(self, place: int) -> Tensor:
        assert self.file, "nothing has been saved"
        one_block = self.cache.keys[:, 0]
        data = torch.empty(2, *one_block.shape, dtype=one_block.dtype)
        self.file.seek(place * data.nbytes)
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

    places: list[int]  # like a block table: logical block -> place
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
        self.blocks_out = 0
        self.blocks_in = 0
        self.report()

    def preempt(self, seq: Sequence) -> None:
        if not self.space_failed:
            self.swap_out(seq)
        super().preempt(seq)

    def admit(self) -> bool:
        started = super().admit()
        if started and self.running[-1] in self.swapped:
            self.swap_in(self.running[-1])
        return started

    def swap_out(self, seq: Sequence) -> None:
        """Save the blocks that seq has written, if there is room for all of them."""
        written = seq.block_table[: self.blocks.blocks_for(seq.num_computed)]
        if len(written) > len(self.space.free):
            return
        places = [self.space.free.pop() for _ in written]
        try:
            for block, place in zip(written, places, strict=True):
                self.space.save(block, place)
        except OSError as error:
            self.space.free += places
            self.stop_swapping(error)
            return
        self.swapped[seq] = Swapped(places, seq.num_computed)
        self.blocks_out += len(places)
        self.report()

    def swap_in(self, seq: Sequence) -> None:
        """Fill seq's new blocks, except for those that it has found in the prefix cache."""
        saved = self.swapped.pop(seq)
        cached_blocks = seq.num_computed // self.blocks.block_size
        try:
            for logical in range(cached_blocks, len(saved.places)):
                self.space.load(saved.places[logical], seq.block_table[logical])
                self.blocks_in += 1
        except OSError as error:
            self.stop_swapping(error)
        else:
            self.blocks.publish(seq, seq.num_computed, saved.num_computed)
            seq.num_computed = max(seq.num_computed, saved.num_computed)
        self.space.free += saved.places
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
    places = run.num_blocks if swap_blocks is None else swap_blocks
    with closing(SwapSpace(cache, places, on_disk)) as space:
        scheduler = paged.start(run, cache, partial(SwapScheduler, space=space))
        yield from paged.decode(scheduler, cache.compute)


def main(args: argparse.Namespace) -> int:
    run = prepare(options_from(args))
    on_disk = args.to == "disk"
    return driver.answer(run, partial(generate, swap_blocks=args.swap_blocks, on_disk=on_disk))
