"""Swapping: preempt without forgetting.      python -m paged_llama swap 8 --num-blocks 40 --to disk

When the pool runs out, llama3-paged.py throws a sequence's keys and values away and computes them
again later. An operating system would move the pages somewhere slower instead, and so does this.
They come back into whichever blocks are free by then: only the block table changes.

Recomputing costs arithmetic for each token, and swapping costs a transfer for each block.
Recomputing remains the safety net: with the swap space full or the disk failing, no answer changes.
"""

import io
import tempfile
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from typing import Any

import torch

from paged_llama import paged
from paged_llama.base.errors import first_line
from paged_llama.base.terminal import note
from paged_llama.cli import driver
from paged_llama.options import Options
from paged_llama.paged import Sequence, Work
from paged_llama.run import Run, prepare


class SwapSpace:
    """Numbered places for blocks, in RAM or in a file. Its methods may raise OSError."""

    def __init__(self, cache: paged.KVCache, places: int, on_disk: bool) -> None:
        self.cache, self.on_disk = cache, on_disk
        self.free = list(reversed(range(places)))  # the lowest first, so that the file stays small
        self.ram: dict[int, torch.Tensor] = {}
        self.file: io.FileIO | None = None

    def _seek(self, place: int, size: int) -> io.FileIO:
        # The system deletes this file however the process ends, Ctrl-C included.
        self.file = self.file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.file.seek(place * size)
        return self.file

    def save(self, block: int, place: int) -> None:
        data = torch.stack([self.cache.keys[:, block], self.cache.values[:, block]]).cpu()
        if not self.on_disk:
            self.ram[place] = data
            return
        raw = data.contiguous().view(torch.uint8).numpy().data
        if self._seek(place, data.nbytes).write(raw) != data.nbytes:
            raise OSError("no space left for the swap file")

    def load(self, place: int, block: int) -> None:
        if self.on_disk:
            data = torch.empty(2, *self.cache.keys[:, block].shape, dtype=self.cache.keys.dtype)
            raw = data.view(torch.uint8).numpy().data
            if self._seek(place, data.nbytes).readinto(raw) != data.nbytes:
                raise OSError("the swap file is cut off")
        else:
            data = self.ram.pop(place)
        self.cache.keys[:, block], self.cache.values[:, block] = data

    def close(self) -> None:
        if self.file:
            with suppress(OSError):
                self.file.close()


class SwapScheduler(paged.Scheduler):
    def __init__(self, *limits: Any, space: SwapSpace) -> None:
        super().__init__(*limits)
        self.space, self.broken = space, False
        self.swapped: dict[Sequence, tuple[list[int], int]] = {}  # its places, and num_computed
        self.stats.extra |= {"swapped_out_blocks": 0, "swapped_in_blocks": 0}
        self.count("swapped_out_blocks", 0)

    def preempt(self, seq: Sequence) -> None:
        """Save seq's blocks, if there is room for all of them, before they are released."""
        written = seq.block_table[: self.blocks.blocks_for(seq.num_computed)]
        if len(written) <= len(self.space.free) and not self.broken:
            places = [self.space.free.pop() for _ in written]
            try:
                for block, place in zip(written, places, strict=True):
                    self.space.save(block, place)
                self.swapped[seq] = places, seq.num_computed
                self.count("swapped_out_blocks", len(places))
            except OSError as error:
                self.space.free += places
                self.give_up(error)
        super().preempt(seq)

    def admit(self) -> bool:
        """Fill a returning sequence's new blocks. It then lacks only what it lacked before."""
        if not super().admit():
            return False
        seq = self.running[-1]
        places, computed = self.swapped.pop(seq, ([], 0))
        found = seq.num_computed // self.blocks.block_size  # these were still in the prefix cache
        try:
            for place, block in zip(places[found:], seq.block_table[found:], strict=False):
                self.space.load(place, block)
                self.count("swapped_in_blocks", 1)
            self.blocks.publish(seq, seq.num_computed, computed)
            seq.num_computed = max(seq.num_computed, computed)
        except OSError as error:
            self.give_up(error)
        self.space.free += places
        return True

    def count(self, name: str, blocks: int) -> None:
        self.stats.extra[name] += blocks
        out, back = self.stats.extra["swapped_out_blocks"], self.stats.extra["swapped_in_blocks"]
        self.stats.remarks = [f"Swap: {out:,} blocks out, {back:,} read back"]

    def give_up(self, error: OSError) -> None:
        if not self.broken:
            note(f"swapping failed ({first_line(error)}); recomputing instead")
        self.broken = True


def generate(run: Run) -> Iterator[Work]:
    cache, places = paged.KVCache(run), run.options.swap_blocks
    space = SwapSpace(cache, run.num_blocks if places is None else places, run.options.to == "disk")
    with closing(space):
        scheduler = paged.start(run, cache, partial(SwapScheduler, space=space))
        yield from paged.decode(scheduler, cache.compute)


def main(options: Options) -> int:
    return driver.answer(prepare(options), generate)
