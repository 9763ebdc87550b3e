"""A weight matrix on a CPU, for the small batches of decoding.

The reference implementation is `x @ weight.T`. With a few rows of x, that waits for the weights to
arrive from memory, and a BLAS library rearranges them anew on every call. So here:

- The weights are rearranged once, into panels of a few outputs each (see panels.py).
- Each panel serves all the rows of x while it is in the cache, and the next is already on its way.
- In float32, bfloat16 weights stay bfloat16 and are widened in registers. That is exact, and
  halves the traffic. Other weights are kept as float32; nothing is ever rounded.
- In bfloat16, the weights and x are rounded to it, and the products are summed in float32. That
  is faster where the processor has instructions for bfloat16. Elsewhere both are widened again.

A *tile* is the few rows of one panel's output that the innermost loop computes (see tile.py), and
a *word* is 32 bits. Start at PackedLinear, at the end.
Numba compiles the functions marked @kernel and @helper to machine code (see jit.py).
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from paged_llama.kernels.cpu import amx_tile, panels, team, tile
from paged_llama.kernels.cpu.intrinsics import Matrix, address_of, shift
from paged_llama.kernels.cpu.jit import Array, helper, kernel
from paged_llama.kernels.cpu.panels import AHEAD, BAND, PANEL
from paged_llama.kernels.cpu.processor import AMX, AVX512_BFLOAT16, LANES

# `_pack` views the weight as (panel, half, lane, input, pair). A panel's outputs fill two vectors,
# its halves, and a lane is one element of a vector. `pair` has size 2 if the processor multiplies
# two bfloat16 inputs at a time, and otherwise 1. The axes are stored in one of two orders:
_HALF_BY_HALF = (0, 3, 1, 2, 4)  # (panel, input, half, lane, pair)
# (panel, input, lane, half, pair)
_HALVES_IN_ONE_WORD = (0, 3, 2, 1, 4)  # one load then brings the bfloat16s for both vectors


@helper
def _multiply_panel(out: Array, x: Array, weights: Array, panel: int, on_amx: bool) -> None:
    """Compute one panel's columns of `out`, a tile at a time."""
    _, depth, width = weights.shape
    b = Matrix(address_of(weights, (panel, 0, 0)), width)
    ahead = Matrix(shift(b.start, AHEAD), width)  # the weights to prefetch
    row = 0
    while row < len(x):
        c = Matrix(address_of(out, (row, panel * PANEL)), out.shape[1])
        a = Matrix(address_of(x, (row, 0)), depth)
        if AMX and on_amx:
            height = min(amx_tile.ROWS, len(x) - row)
            amx_tile.amx_tile(c, a, b, ahead, height, depth)
        else:
            height = panels.tile_height(len(x) - row, tile.ROWS)
            tile.wide_tile(c, a, b, ahead, height, depth, False)
        row += height


@team.on_threads  # so a caller gives the number of threads in place of `thread`
@helper
def _multiply(
    thread: int, out: Array, x: Array, weights: Array, counters: Array, on_amx: bool
) -> None:
    """One thread's part of the work: for each band of rows, panels until none is left."""
    for band in range(len(counters)):
        rows = slice(band * BAND, (band + 1) * BAND)
        panel = panels.take_panel(counters, band, thread, len(weights))
        while panel < len(weights):
            _multiply_panel(out[rows], x[rows], weights, panel, on_amx)
            panel = panels.take_panel(counters, band, thread, len(weights))


@kernel
def _matmul(out: Array, x: Array, weights: Array, on_amx: bool, threads: int) -> None:
    counters = np.zeros(panels.counters_shape(len(x), threads), np.int64)
    _multiply(threads, out, x, weights, counters, on_amx)


class PackedLinear:
    """x -> x @ weight.T, for a weight of shape (outputs, inputs).

    The products are summed in float32. The result is rounded to `dtype`, unless `wide` is set.
    """

    def __init__(
        self, weight: Tensor, dtype: torch.dtype = torch.float32, wide: bool = False
    ) -> None:
        self.outputs, self.inputs = weight.shape
        self.dtype = dtype
        self.result = torch.float32 if wide else dtype
        self.in_pairs = AVX512_BFLOAT16 and dtype == torch.bfloat16 and self.inputs % 2 == 0
        self.on_amx = AMX and self.in_pairs and self.inputs % (2 * amx_tile.WORDS) == 0
        self._pack(weight)
        self(torch.empty(0, self.inputs))  # compile now, not in the first step

    def _pack(self, weight: Tensor) -> None:
        in_16_bits = torch.bfloat16 in (self.dtype, weight.dtype)
        order = _HALVES_IN_ONE_WORD if in_16_bits and not self.in_pairs else _HALF_BY_HALF
        pair = 2 if self.in_pairs else 1
        if self.outputs % PANEL:
            weight = functional.pad(weight, (0, 0, 0, -self.outputs % PANEL))
        source = weight.reshape(-1, 2, LANES, self.inputs // pair, pair).permute(order)
        stored = torch.bfloat16 if in_16_bits else torch.float32
        packed = panels.arena.empty(*source.shape, dtype=stored).copy_(source)
        # Two views of the same memory: one with the axes as they were, and one for the kernel.
        self.weight = packed.permute([order.index(axis) for axis in range(len(order))])
        self.panels = packed.flatten(2).view(torch.int32 if in_16_bits else torch.float32).numpy()

    def __call__(self, x: Tensor) -> Tensor:
        panels.check_input(x, self.inputs)
        if self.in_pairs:
            x = x.bfloat16().contiguous().view(torch.int32)
        elif self.dtype is torch.bfloat16:
            x = x.bfloat16().float()
        elif x.dtype is not torch.float32:
            raise ValueError(f"expected float32, not {x.dtype}")
        # NumPy's calls are cheaper than torch's, and a step makes over a hundred of these.
        array = np.ascontiguousarray(x.numpy())
        sums = np.empty((len(array), len(self.panels) * PANEL), np.float32)
        _matmul(sums, array, self.panels, self.on_amx, team.size())
        return panels.as_result(sums, self.outputs, self.result)

    def rows(self, ids: Tensor) -> Tensor:
        """weight[ids], so that a tied embedding needs no second copy."""
        panel = ids // PANEL
        half = ids // LANES % 2
        lane = ids % LANES
        return self.weight[panel, half, lane].flatten(-2).to(self.dtype)
