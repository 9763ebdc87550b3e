"""A tile of bfloat16 on AMX, the matrix unit of Intel's Xeons.

AMX has eight registers, each a matrix of up to 16 rows of 64 bytes, and one instruction multiplies
two of them. Its layout is the last one in tile.py: a word holds the numbers of two successive k.
A tile is two registers wide, and one or two high.
"""

import struct

from llvmlite import ir
from numba.core import cgutils

from paged_llama.kernels.cpu.intrinsics import (
    INT8,
    INT64,
    VOID,
    element_of,
    emit_prefetch,
    for_each_count,
)
from paged_llama.kernels.cpu.jit import call, instructions

HEIGHT = 16  # rows in a register
WORDS = 16  # in a register's row
ROWS = 2 * HEIGHT  # most rows in a tile

# The registers' numbers.
_C = ((0, 1), (2, 3))
_A = (4, 5)
_B = (6, 7)
_HEIGHTS_AT = 48  # the place in the configuration of a byte for each register


@instructions()
def amx_tile(
    builder: ir.IRBuilder,
    c: ir.Value,
    a: ir.Value,
    b: ir.Value,
    ahead: ir.Value,
    rows: ir.Value,
    depth: ir.Value,
) -> None:
    """c = a @ b, as `wide_tile` does it. 1 <= rows <= ROWS, and depth is a multiple of WORDS."""
    registers_high = builder.udiv(builder.add(rows, INT64(HEIGHT - 1)), INT64(HEIGHT))
    for high in for_each_count(builder, registers_high, 2):
        _configure(builder, high, rows)  # which also fills the registers with 0
        with cgutils.for_range_slice(builder, INT64(0), depth, INT64(WORDS)) as (k, _):
            for line in range(2 * HEIGHT):  # as many cache lines as this pass reads of b
                emit_prefetch(builder, element_of(builder, ahead, k, line * WORDS))
            for j in range(2):
                _move(builder, "tileloadd64", _B[j], b, row=k, column=j * WORDS)
            for i in range(high):
                _move(builder, "tileloadd64", _A[i], a, row=i * HEIGHT, column=k)
                for j in range(2):
                    registers = INT8(_C[i][j]), INT8(_A[i]), INT8(_B[j])
                    call(builder, "llvm.x86.tdpbf16ps", VOID, *registers)
        for i in range(high):
            for j in range(2):
                _move(builder, "tilestored64", _C[i][j], c, row=i * HEIGHT, column=j * WORDS)


def _configure(builder: ir.IRBuilder, high: int, rows: ir.Value) -> None:
    """Give the registers their shapes, so that a and c are not touched beyond their last row."""
    version = 1
    row_bytes = [4 * WORDS] * 8
    heights = [HEIGHT] * 8
    layout = struct.pack("<B15x8H16x8B8x", version, *row_bytes, *heights)
    config = cgutils.alloca_once_value(builder, cgutils.make_bytearray(layout))
    config = builder.bitcast(config, cgutils.voidptr_t)
    last = high - 1
    rows_in_last = builder.trunc(builder.sub(rows, INT64(last * HEIGHT)), INT8)
    for register in (*_C[last], _A[last]):
        builder.store(rows_in_last, builder.gep(config, [INT64(_HEIGHTS_AT + register)]))
    call(builder, "llvm.x86.ldtilecfg", VOID, config)


def _move(
    builder: ir.IRBuilder,
    instruction: str,
    register: int,
    matrix: ir.Value,
    row: ir.Value | int,
    column: ir.Value | int,
) -> None:
    """Load or store a register, at that place in a Matrix of 4-byte elements."""
    address = builder.bitcast(element_of(builder, matrix, row, column), cgutils.voidptr_t)
    stride_bytes = builder.mul(builder.extract_value(matrix, 1), INT64(4))
    call(builder, f"llvm.x86.{instruction}", VOID, INT8(register), address, stride_bytes)
