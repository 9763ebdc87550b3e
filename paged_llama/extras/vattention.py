"""vAttention: let the operating system do the paging.           python -m paged_llama vattention 49

A block table is a page table written in Python, and the processor has a real one. llama3-naive.py
keeps its KV cache in one contiguous tensor, the *slab*, with a row for each request. This lesson
keeps that slab and its ordinary kernel, but reserves only virtual addresses for it. A physical page
is allocated when a token is first written to it, and is freed when its request is answered.

The waste is the unfilled end of one page in every layer's keys and every layer's values, so the
page size takes the place of the block size. This version cannot share pages, or make a request wait
for memory. The idea is from Prabhu et al., "vAttention" (ASPLOS 2025), who do it on a GPU.
"""

import argparse
import ctypes
import math
import mmap
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from paged_llama import naive
from paged_llama.base.errors import BadInput, OutOfMemory
from paged_llama.base.units import format_size
from paged_llama.cli import driver
from paged_llama.cli.flags import options_from
from paged_llama.request import Request
from paged_llama.run import Run, prepare
from paged_llama.stats import Stats

# Reserves addresses without setting memory aside. Python names this flag only from 3.13 on.
MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


def reserve_addresses(size: int) -> mmap.mmap:
    """A range of addresses with no memory behind it. Writing to a page *commits* that page."""
    try:
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | MAP_NORESERVE)
    except OSError as error:
        raise OutOfMemory(
            f"the system will not reserve {format_size(size)} of addresses: see "
            "`ulimit -v` and vm.overcommit_memory, or ask for fewer requests"
        ) from error
    # With huge pages, a request's first token would commit 2 MB for each layer's keys.
    with suppress(OSError):  # a Linux built without huge pages rejects this flag
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return memory


class VirtualSlab:
    """The naive slab, (2, layers, rows, max_seq_len, G, D), with no memory behind it yet.

    The first axis selects keys or values, G counts the key/value heads, and D is the head size.
    One row's keys in one layer are a *region*, and so are its values. Each region is padded to a
    whole number of pages, so that no page belongs to two rows.
    """

    def __init__(self, run: Run, rows: int) -> None:
        config = run.config
        self.rows = rows
        self.regions_per_row = 2 * config.layers
        self.vector_bytes = run.kv_bytes_per_token // self.regions_per_row  # per token and region
        self.region_bytes = self.pages_for(run.max_seq_len) * mmap.PAGESIZE
        self.size = rows * self.regions_per_row * self.region_bytes
        self.memory = reserve_addresses(self.size)

        regions = torch.frombuffer(self.memory, dtype=run.dtype).view(2, config.layers, rows, -1)
        region_shape = (run.max_seq_len, config.kv_heads, config.head_dim)
        unpadded = regions[..., : math.prod(region_shape)]
        self.tensor = unpadded.unflatten(-1, region_shape)

    def pages_for(self, tokens: int) -> int:
        """The pages that so many tokens take in one region."""
        return math.ceil(tokens * self.vector_bytes / mmap.PAGESIZE)

    def bytes_for(self, tokens: int) -> int:
        """The memory that a row with so many tokens commits, in all its regions."""
        return self.pages_for(tokens) * mmap.PAGESIZE * self.regions_per_row

    def committed(self) -> int:
        """Bytes of the slab that are in physical memory, as the system counts them."""
        present = np.empty(self.size // mmap.PAGESIZE, np.uint8)  # mincore sets a byte a page
        libc = ctypes.CDLL(None)
        failed = libc.mincore(
            ctypes.c_void_p(self.tensor.data_ptr()),
            ctypes.c_size_t(self.size),
            ctypes.c_void_p(present.ctypes.data),
        )
        if failed:
            raise OSError("the system will not say which pages are in memory (mincore failed)")
        return int(np.count_nonzero(present)) * mmap.PAGESIZE

    def release(self, row: int) -> None:
        """Return a row's physical pages to the system. Its addresses stay reserved."""
        for index in range(self.regions_per_row):
            # `index` runs over the first two axes, (2, layers), and each has `rows` regions.
            start = (index * self.rows + row) * self.region_bytes
            self.memory.madvise(mmap.MADV_DONTNEED, start, self.region_bytes)


def decode(run: Run, slab: VirtualSlab, requests: list[Request]) -> Iterator[None]:
    """The naive script's loop, with the pages counted and given back between its steps."""
    # The naive script would count every row as fully allocated. So it gets a throwaway `Stats`,
    # and `measure` records the real use in `run.stats`.
    steps = naive.decode(replace(run, stats=Stats()), slab.tensor, requests)
    live_rows = list(range(len(requests)))
    cached = [0] * len(requests)  # how many of each row's tokens are in the cache
    while live_rows:
        # After the next step, a row holds at most its whole prompt, or one more token than now.
        next_lengths = [max(len(requests[row].prompt), cached[row] + 1) for row in live_rows]
        check_budget(slab, next_lengths, run.kv_memory)
        cached = next(steps)
        measure(run, slab, [cached[row] for row in live_rows])
        for row in live_rows:
            if requests[row].finished:
                slab.release(row)
        live_rows = [row for row in live_rows if not requests[row].finished]
        yield


def check_budget(slab: VirtualSlab, lengths: list[int], kv_memory: int) -> None:
    """Raise if the next step would exceed the budget. A page fault cannot be refused later."""
    needed = sum(slab.bytes_for(length) for length in lengths)
    if needed > kv_memory:
        raise OutOfMemory(
            f"{len(lengths):,} requests need {format_size(needed)} of pages to go on, but there is "
            f"{format_size(kv_memory)}: raise --kv-memory, or ask for fewer requests"
        )


def measure(run: Run, slab: VirtualSlab, lengths: list[int]) -> None:
    """Count the waste: whatever is committed and holds no token."""
    committed = slab.committed()
    held_slots = math.ceil(committed / run.kv_bytes_per_token)
    run.stats.record(len(lengths), held_slots, empty=held_slots - sum(lengths))
    peak = max(committed, run.stats.extra.get("committed_bytes", 0))
    run.stats.extra = {"committed_bytes": peak, "reserved_bytes": slab.size}
    run.stats.remarks = [
        f"Pages: {format_size(slab.size)} of addresses reserved, at most {format_size(peak)} "
        f"committed, in pages of {mmap.PAGESIZE:,} bytes"
    ]


def check_platform(device: str) -> None:
    if sys.platform != "linux":
        raise BadInput("vattention needs Linux, where pages can be counted and given back at once")
    if device != "cpu":
        raise BadInput("vattention runs on the CPU only: pass --device cpu", field="device")


def adapt(run: Run) -> Run:
    """A copy of `run` for this lesson: the same requests and budget, but no block pool."""
    check_platform(run.device.type)
    return replace(run.again(), paged=False)


def generate(run: Run) -> Iterator[None]:
    requests = [request for request in run.requests if not request.error]
    if not requests:
        return iter(())  # mmap refuses a length of 0
    return decode(run, VirtualSlab(run, len(requests)), requests)


def main(args: argparse.Namespace) -> int:
    options = options_from(args)
    if options.device == "auto":
        options = replace(options, device="cpu")
    check_platform(options.device)
    return driver.answer(prepare(options, paged=False), generate)
