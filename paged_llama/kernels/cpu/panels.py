"""How matmul.py and int8_matmul.py divide their work between threads.

A weight matrix is stored as *panels*. A panel holds all the weights for PANEL outputs, in the
order in which the innermost loop reads them. A *band* is up to BAND rows of x. One job multiplies
one band with one panel, a few rows at a time; the output for those few rows is a *tile*.

Each thread owns a contiguous range of panels, so that it reads memory in one stream. Cores are
seldom equally fast, so a thread that finishes early takes panels from others (work stealing).

The functions marked @helper are compiled by Numba (see jit.py).
"""

import torch
from torch import Tensor

from paged_llama.kernels.cpu.huge_pages import Arena
from paged_llama.kernels.cpu.intrinsics import address_of, atomic_increment
from paged_llama.kernels.cpu.jit import Array, helper
from paged_llama.kernels.cpu.processor import LANES

PANEL = 2 * LANES  # outputs in a panel
BAND = 128 if LANES == 16 else 96  # rows of x that stay in the cache while the panels pass by
AHEAD = 64 * LANES  # the prefetch distance for the weights, in 32-bit words
HELPED = 3  # how many other threads' panels a thread tries, after its own
COUNTER_STRIDE = 16  # int64s from one counter to the next, so that no two share a cache line

arena = Arena()  # holds all the panels


@helper
def divide_up(total: int, size: int) -> int:
    return (total + size - 1) // size


@helper
def counters_shape(rows: int, threads: int) -> tuple[int, int, int]:
    """For each band and each thread, a counter says how many of that thread's panels are taken."""
    return divide_up(rows, BAND), threads, COUNTER_STRIDE


@helper
def take_panel(counters: Array, band: int, thread: int, panels: int) -> int:
    """The next panel for this thread to multiply with this band, or `panels` if none is left."""
    threads = counters.shape[1]
    for turn in range(min(1 + HELPED, threads)):
        owner = (thread + turn) % threads
        first = panels * owner // threads
        end = panels * (owner + 1) // threads
        panel: int = first + atomic_increment(address_of(counters, (band, owner, 0)))
        if panel < end:
            return panel
    return panels


@helper
def tile_height(rows_left: int, most: int) -> int:
    """How many rows the next tile should take.

    Each addition must wait for the previous one in its row, so a tile of under 4 rows takes as
    long as a tile of 4. So 9 rows are better cut into 5 + 4 than into 8 + 1.
    """
    if rows_left <= most:
        return rows_left
    return min(most, max(4, rows_left - 4))


def check_input(x: Tensor, inputs: int) -> None:
    """The kernels check no index, so a row of another length would be read past its end."""
    _, width = x.shape
    if width != inputs:
        raise ValueError(f"expected rows of {inputs}, not of {width}")


def as_result(sums: Array, outputs: int, dtype: torch.dtype) -> Tensor:
    """The kernel's float32 sums as a tensor, without the columns that fill up the last panel."""
    if sums.shape[1] > outputs:
        sums = sums[:, :outputs].copy()
    result = torch.from_numpy(sums)
    return result if dtype is torch.float32 else result.to(dtype)
