"""A tile of bfloat16 on AMX, the matrix unit of Intel's Xeons.

AMX has eight registers, each a matrix of up to 16 rows of 64 bytes, and one instruction multiplies
two of them. Its layout is the last one in tile.py: a word holds the numbers of two successive k.
"""

import struct

from llvmlite import ir
from numba.core import cgutils

from paged_llama.kernels.cpu.intrinsics import INT8, INT64, VOID, element_of, emit_prefetch
from paged_llama.kernels.cpu.jit import call, instructions

ROWS = 16  # of a register
WORDS = 16  # in a register's row

# The registers' numbers. The tile is two registers wide, so c and b have two each.
_C = (0, 1)
_A = 2
_B = (3, 4)
_ROW_COUNTS_AT = 48  # the place in the configuration of a byte for each register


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
    _configure(builder, rows)
    for register in _C:
        call(builder, "llvm.x86.tilezero", VOID, INT8(register))
    with cgutils.for_range_slice(builder, INT64(0), depth, INT64(WORDS)) as (k, _):
        for line in range(2 * ROWS):
            emit_prefetch(builder, element_of(builder, ahead, k, line * WORDS))
        _move(builder, "tileloadd64", _A, a, row=0, column=k)
        for half in range(2):
            _move(builder, "tileloadd64", _B[half], b, row=k, column=half * WORDS)
            call(builder, "llvm.x86.tdpbf16ps", VOID, INT8(_C[half]), INT8(_A), INT8(_B[half]))
    for half in range(2):
        _move(builder, "tilestored64", _C[half], c, row=0, column=half * WORDS)


def _configure(builder: ir.IRBuilder, rows: ir.Value) -> None:
    """Give the registers their shapes, so that a and c are not touched beyond their last row."""
    used = len([*_C, _A, *_B])
    row_bytes = [4 * WORDS] * used
    row_counts = [ROWS] * used
    version = 1
    layout = struct.pack("<B15x5H22x5B11x", version, *row_bytes, *row_counts)
    config = cgutils.alloca_once_value(builder, cgutils.make_bytearray(layout))
    config = builder.bitcast(config, cgutils.voidptr_t)
    for register in (*_C, _A):
        place = builder.gep(config, [INT64(_ROW_COUNTS_AT + register)])
        builder.store(builder.trunc(rows, INT8), place)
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
