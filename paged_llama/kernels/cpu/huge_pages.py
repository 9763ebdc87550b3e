"""Memory in pages of 2 MB instead of 4 kB, which Linux gives to programs that ask.

A step reads every weight and much of the KV cache once. With small pages, the processor spends
much of that time in the system's own page tables.
"""

import ctypes
import math
import mmap
import sys
import threading

import numpy as np
import torch
from torch import Tensor

CHUNK_BYTES = 32 * 2**20
CACHE_LINE = 64  # bytes


def use_huge_pages(*tensors: Tensor) -> None:
    """Ask for huge pages behind those parts of the tensors that have not been written yet."""
    if sys.platform != "linux":
        return
    for tensor in tensors:
        memory = tensor.untyped_storage()
        first_page = ctypes.c_void_p(memory.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(first_page, ctypes.c_size_t(memory.nbytes()), mmap.MADV_HUGEPAGE)


class Arena:
    """Cuts small tensors from large chunks, as alone they would not fill a huge page."""

    def __init__(self) -> None:
        self.unused = np.empty(0, np.uint8)
        self.lock = threading.Lock()  # two threads may each be loading a model

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """Like torch.empty. The tensor starts at a cache line."""
        size = math.prod(shape) * dtype.itemsize
        with self.lock:
            if size > len(self.unused):
                self._start_chunk(size if size > CHUNK_BYTES // 4 else CHUNK_BYTES)
            memory = self.unused[:size]
            self.unused = self.unused[math.ceil(size / CACHE_LINE) * CACHE_LINE :]
        return torch.from_numpy(memory).view(dtype).view(shape)

    def _start_chunk(self, size: int) -> None:
        # NumPy asks for huge pages behind its large arrays, and torch does not.
        chunk = np.empty(size + mmap.PAGESIZE, np.uint8)
        to_next_page = -chunk.ctypes.data % mmap.PAGESIZE
        self.unused = chunk[to_next_page:]
