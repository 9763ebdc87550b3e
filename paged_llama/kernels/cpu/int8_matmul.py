"""--quantization int8: a weight matrix in 8 bits, and its matmul on a CPU.

One request spends most of a step waiting for the weights, so half the bytes take half the wait.
The memory saved goes to the KV cache.

The inputs are cut into groups of 64. Each group of a row of the weights is rounded to integers
from -127 to 127, with one float32 scale. At every call x is rounded in the same way, because
processors multiply bytes up to four times as fast as floats. The reference implementation is:

    def quantize(matrix):
        groups = matrix.unflatten(1, (-1, 64)) @ MIX
        scales = groups.abs().amax(-1, keepdim=True) / 127
        return ((groups / scales).round() * scales).flatten(1)

    quantize(x) @ quantize(weight).T

MIX is there for the few inputs that are far larger than the rest. Such an outlier would set its
group's scale, and leave the others only a few integers to choose from. MIX, a Hadamard matrix,
spreads it evenly over the group. It is a rotation, so the dot product of two mixed groups is
that of the groups themselves.

A row of x is rounded by itself, so its result does not depend on what else is in the batch.

Start at Int8Linear, at the end. panels.py defines panels and bands, and int8_tile.py the layout.
Numba compiles the functions marked @kernel and @helper to machine code (see jit.py).
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from paged_llama.kernels.cpu import panels, team
from paged_llama.kernels.cpu.int8_tile import (
    DOT,
    GROUP,
    PANEL_GROUP,
    ROWS,
    SCALE,
    WORDS,
    X_GROUP,
    int8_tile,
    quantize_group,
)
from paged_llama.kernels.cpu.intrinsics import Matrix, address_of
from paged_llama.kernels.cpu.jit import Array, helper, kernel
from paged_llama.kernels.cpu.panels import BAND, PANEL

PANELS_AT_ONCE = 16  # while loading, so that no large matrix is ever held in float32
FEW_ROWS = 8  # for fewer rows than this, starting the threads costs more than it saves


def _hadamard_matrix() -> Tensor:
    """Its entries are 1 and -1. MIX is this over the square root of GROUP, and its own inverse."""
    matrix = torch.ones(1, 1)
    while len(matrix) < GROUP:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix


HADAMARD = _hadamard_matrix()


@team.on_threads  # so a caller gives the number of threads in place of `thread`
@helper
def _quantize_rows(thread: int, target: Array, source: Array, threads: int) -> None:
    """Quantize this thread's share of the rows of `source` into `target`."""
    rows, groups, _ = target.shape
    for row in range(rows * thread // threads, rows * (thread + 1) // threads):
        for group in range(groups):
            quantize_group(
                address_of(target, (row, group, 0)), address_of(source, (row, group * GROUP))
            )


@kernel
def _quantize(matrix: Array, threads: int) -> Array:
    """(rows, groups * GROUP) float32s as (rows, groups, X_GROUP) words: see int8_tile.py."""
    rows, inputs = matrix.shape
    words = np.empty((rows, inputs // GROUP, X_GROUP), np.int32)
    if rows < FEW_ROWS:
        threads = 1
    _quantize_rows(threads, words, matrix, threads)
    return words


@helper
def _multiply_panel(out: Array, x: Array, weights: Array, panel: int) -> None:
    """Compute one panel's columns of `out`, a tile at a time."""
    groups = x.shape[1]
    b = Matrix(address_of(weights, (panel, 0, 0, 0)), PANEL)
    row = 0
    while row < len(x):
        c = Matrix(address_of(out, (row, panel * PANEL)), out.shape[1])
        a = Matrix(address_of(x, (row, 0, 0)), groups * X_GROUP)
        height = panels.tile_height(len(x) - row, ROWS)
        int8_tile(c, a, b, height, groups)
        row += height


@team.on_threads  # so a caller gives the number of threads in place of `thread`
@helper
def _multiply(thread: int, out: Array, x: Array, weights: Array, counters: Array) -> None:
    """One thread's part of the work: for each band of rows, panels until none is left."""
    for band in range(len(counters)):
        rows = slice(band * BAND, (band + 1) * BAND)
        panel = panels.take_panel(counters, band, thread, len(weights))
        while panel < len(weights):
            _multiply_panel(out[rows], x[rows], weights, panel)
            panel = panels.take_panel(counters, band, thread, len(weights))


@kernel
def _matmul(out: Array, x: Array, weights: Array, threads: int) -> None:
    counters = np.zeros(panels.counters_shape(len(x), threads), np.int64)
    _multiply(threads, out, _quantize(x, threads), weights, counters)


def _in_whole_groups(matrix: Tensor) -> Array:
    """As contiguous float32, with zeros to fill up the last group."""
    if matrix.dtype is not torch.float32:
        matrix = matrix.float()
    missing = -matrix.shape[1] % GROUP
    if missing:
        matrix = functional.pad(matrix, (0, missing))
    return np.ascontiguousarray(matrix.numpy())


def matrix_bytes(outputs: int, inputs: int) -> int:
    """The memory that an Int8Linear of this shape takes: 8.5 bits a weight, and any padding."""
    words = math.ceil(outputs / PANEL) * math.ceil(inputs / GROUP) * PANEL_GROUP * PANEL
    return words * torch.int32.itemsize


class Int8Linear:
    """x -> approximately x @ weight.T, for a weight of shape (outputs, inputs).

    The result is in `dtype` or, with `wide`, in float32.
    """

    def __init__(
        self, weight: Tensor, dtype: torch.dtype = torch.float32, wide: bool = False
    ) -> None:
        self.outputs, self.inputs = weight.shape
        self.dtype = dtype
        self.result = torch.float32 if wide else dtype
        count = math.ceil(self.outputs / PANEL)
        groups = math.ceil(self.inputs / GROUP)
        self.words = panels.arena.empty(count, groups, PANEL_GROUP, PANEL, dtype=torch.int32)
        self.panels = self.words.numpy()  # the same memory
        pieces = weight.split(PANELS_AT_ONCE * PANEL)
        for target, piece in zip(self.words.split(PANELS_AT_ONCE), pieces, strict=True):
            self._pack(target, piece)
        self(torch.empty(0, self.inputs))  # compile now, not in the first step

    @staticmethod
    def _pack(target: Tensor, weight: Tensor) -> None:
        """Round some rows of the weights as if they were x, and turn them into panels."""
        weight = functional.pad(weight, (0, 0, 0, len(target) * PANEL - len(weight)))
        words = torch.from_numpy(_quantize(_in_whole_groups(weight), team.size()))
        words[:, :, :WORDS].view(torch.uint8).add_(DOT.weight_offset)
        by_panel = words[:, :, :PANEL_GROUP].unflatten(0, (-1, PANEL))
        target.copy_(by_panel.permute(0, 2, 3, 1))

    def __call__(self, x: Tensor) -> Tensor:
        panels.check_input(x, self.inputs)
        array = _in_whole_groups(x)
        sums = np.empty((len(array), len(self.panels) * PANEL), np.float32)
        _matmul(sums, array, self.panels, team.size())
        return panels.as_result(sums, self.outputs, self.result)

    def rows(self, ids: Tensor) -> Tensor:
        """About weight[ids], so that a tied embedding needs no second copy."""
        words = self.words[ids // PANEL, :, :, ids % PANEL]  # (tokens, groups, PANEL_GROUP)
        stored = words[:, :, :WORDS].contiguous().view(torch.uint8)
        integers = (stored - DOT.weight_offset).view(torch.int8)
        scales = words[:, :, SCALE:].view(torch.float32)
        # Sums of small integers are exact, so these do not depend on the batch either.
        unmixed = (integers.float() @ HADAMARD) * (scales / math.sqrt(GROUP))
        return unmixed.flatten(1)[:, : self.inputs].to(self.dtype)
