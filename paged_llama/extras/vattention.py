"""vAttention: let the operating system do the paging.           python -m paged_llama vattention 49

A block table is a page table written in Python, and the processor has a real one. So keep the
naive script's slab and its ordinary kernel, but only reserve the slab's addresses. A physical
page arrives when a token is first written to it, and goes back when its request is answered.

The waste is the unfilled end of one page in every layer's keys and every layer's values, so the
page size takes the place of the block size. What is lost is sharing, and any way to wait for
memory. The idea is from Prabhu et al., "vAttention" (ASPLOS 2025), who do it on a GPU.
"""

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
from paged_llama.options import Options
from paged_llama.request import Request
from paged_llama.run import Run, prepare
from paged_llama.stats import Stats

# Reserve addresses without a promise of memory. Python names this flag only from 3.13 on.
MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


class VirtualSlab:
    """The naive slab, (2, layers, rows, max_seq_len, G, D), with no memory behind it yet."""

    def __init__(self, run: Run, rows: int) -> None:
        c = run.config
        self.rows, self.regions = rows, 2 * c.layers  # a row's keys, and values, in each layer
        self.token_bytes = run.kv_bytes_per_token // self.regions
        # Whole pages, so that no page has two owners.
        self.region_bytes = self.pages_for(run.max_seq_len) * mmap.PAGESIZE
        self.size = self.regions * rows * self.region_bytes
        try:
            self.memory = mmap.mmap(-1, self.size, mmap.MAP_PRIVATE | MAP_NORESERVE)
        except OSError as error:
            raise OutOfMemory(
                f"the system will not reserve {format_size(self.size)} of addresses: see "
                "`ulimit -v` and vm.overcommit_memory, or ask for fewer requests"
            ) from error
        with suppress(OSError):  # a Linux built without huge pages does not know this advice
            self.memory.madvise(mmap.MADV_NOHUGEPAGE)  # or one token could commit 2 MB a region
        flat = torch.frombuffer(self.memory, dtype=run.dtype).view(2, c.layers, rows, -1)
        shape = (run.max_seq_len, c.kv_heads, c.head_dim)
        self.tensor = flat[..., : math.prod(shape)].unflatten(-1, shape)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens * self.token_bytes // mmap.PAGESIZE)

    def committed(self) -> int:
        """Bytes of the slab that are in physical memory, as the system counts them."""
        present = np.empty(self.size // mmap.PAGESIZE, np.uint8)
        start, size = ctypes.c_void_p(self.tensor.data_ptr()), ctypes.c_size_t(self.size)
        if ctypes.CDLL(None).mincore(start, size, ctypes.c_void_p(present.ctypes.data)):
            raise OSError("the system will not say which pages are in memory (mincore failed)")
        return int(np.count_nonzero(present)) * mmap.PAGESIZE

    def release(self, row: int) -> None:
        """Give a row's pages back. Its addresses stay."""
        for region in range(row, self.regions * self.rows, self.rows):
            self.memory.madvise(mmap.MADV_DONTNEED, region * self.region_bytes, self.region_bytes)


def decode(run: Run, slab: VirtualSlab, requests: list[Request]) -> Iterator[None]:
    """The naive script's loop, with the pages counted and given back between its steps."""
    steps = naive.decode(replace(run, stats=Stats()), slab.tensor, requests)
    live, cached, peak = dict(enumerate(requests)), [0] * len(requests), 0
    while live:
        # A write cannot be refused once it is under way, so look before each step.
        lengths = [max(len(request.prompt), cached[row] + 1) for row, request in live.items()]
        needed = sum(map(slab.pages_for, lengths)) * slab.regions * mmap.PAGESIZE
        if needed > run.kv_memory:
            raise OutOfMemory(
                f"{len(live)} requests need {format_size(needed)} of pages to go on, but there is "
                f"{format_size(run.kv_memory)}: raise --kv-memory, or ask for fewer requests"
            )
        cached = next(steps)
        committed = slab.committed()
        held = -(-committed // run.kv_bytes_per_token)
        run.stats.record(len(live), held, empty=held - sum(cached[row] for row in live))
        peak = max(peak, committed)
        run.stats.extra = {"committed_bytes": peak, "reserved_bytes": slab.size}
        run.stats.remarks = [
            f"Pages: {format_size(slab.size)} of addresses reserved, at most {format_size(peak)} "
            f"committed, in pages of {mmap.PAGESIZE:,} bytes"
        ]
        for row in [row for row, request in live.items() if request.outputs]:
            slab.release(row)
            del live[row]
        yield


def check_platform(device: str) -> None:
    if sys.platform != "linux":
        raise BadInput("vattention needs Linux, where pages can be counted and given back at once")
    if device != "cpu":
        raise BadInput("vattention runs on the CPU only: pass --device cpu")


def adapt(run: Run) -> Run:
    """The same requests and the same budget, with no blocks."""
    check_platform(run.device.type)
    return replace(run.again(), paged=False)


def generate(run: Run) -> Iterator[None]:
    requests = [request for request in run.requests if not request.error]
    return decode(run, VirtualSlab(run, len(requests)), requests) if requests else iter(())


def main(options: Options) -> int:
    options = replace(options, device="cpu" if options.device == "auto" else options.device)
    check_platform(options.device)
    return driver.answer(prepare(options, paged=False), generate)
