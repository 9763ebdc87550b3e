"""A weight matrix on a CPU, for the small batches of decoding.

Plain form: `x @ weight.T`. With a few rows of x, that spends its time waiting for the weights to
arrive from memory, and a BLAS library rearranges them anew on every call. So here:

- The weights are rearranged once, into panels of a few output columns, in the order of reading.
- bfloat16 weights stay bfloat16 and are widened in registers. That is exact, and halves the
  traffic. Other weights are kept as float32; nothing is ever rounded.
- Each panel serves all the rows of x while it is in the cache, and the next is already on its way.
"""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from paged_llama.kernels import huge_pages
from paged_llama.kernels.simd import LANES, ROWS, Array, at, jit, shift, wide_tile

PANEL = 2 * LANES
ROW_GROUP = 16 * ROWS  # rows of x that stay in the cache while the panels pass by
AHEAD = 64 * LANES  # how many words ahead the weights are fetched


@jit(parallel=True)
def _matmul(out: Array, x: Array, panels: Array) -> None:
    count, depth, words = panels.shape
    for first in range(0, len(x), ROW_GROUP):
        end = min(first + ROW_GROUP, len(x))
        for panel in prange(count):
            w = at(panels, (panel, 0, 0))
            for row in range(first, end, ROWS):
                c = at(out, (row, np.intp(panel) * PANEL)), count * PANEL
                a, rows = (at(x, (row, 0)), depth), min(ROWS, end - row)
                wide_tile(c, a, (w, words), (shift(w, AHEAD), words), rows, depth, False)


class PackedLinear:
    """x -> x @ weight.T in float32, for a weight of shape (outputs, inputs)."""

    def __init__(self, weight: Tensor) -> None:
        self.outputs, self.inputs = weight.shape
        if missing := -self.outputs % PANEL:
            weight = torch.nn.functional.pad(weight, (0, 0, 0, missing))
        source = weight.reshape(-1, 2, LANES, self.inputs)
        count = len(source)
        if weight.dtype == torch.bfloat16:  # word j holds columns j and LANES + j of its panel
            packed = huge_pages.empty(count, self.inputs, LANES, 2, dtype=torch.bfloat16)
            self.weight = packed.permute(0, 3, 2, 1)
            self.panels = packed.flatten(2).view(torch.int32).numpy().view(np.uint32)
        else:
            packed = huge_pages.empty(count, self.inputs, 2, LANES, dtype=torch.float32)
            self.weight = packed.permute(0, 2, 3, 1)
            self.panels = packed.flatten(2).numpy()
        self.weight.copy_(source)
        self.columns = count * PANEL
        self(torch.empty(0, self.inputs))  # compile now, not in the first step

    def __call__(self, x: Tensor) -> Tensor:
        rows, inputs = x.shape
        if inputs != self.inputs or x.dtype != torch.float32:
            raise ValueError(f"expected float32 rows of {self.inputs}, not {x.dtype} of {inputs}")
        out = np.empty((rows, self.columns), np.float32)
        _matmul(out, x.contiguous().numpy(), self.panels)
        return torch.from_numpy(np.ascontiguousarray(out[:, : self.outputs]))

    def rows(self, ids: Tensor) -> Tensor:
        """weight[ids], so that a tied embedding needs no second copy."""
        return self.weight[ids // PANEL, ids // LANES % 2, ids % LANES].float()
