"""The innermost loop of matmul.py on AMX (Advanced Matrix Extensions, in Intel's Xeons).

AMX has eight registers, each a matrix of up to 16 rows of 64 bytes, and one instruction multiplies
two of them. Intel calls one register a tile. In this package a *tile* is the patch of the output
that one call computes: here, up to 2 x 2 registers.

A *word* is 32 bits. In c it is one float32. In a and b it holds the bfloat16s of two successive
inputs, and k counts words along that axis. Each step of k loads a 16-word slice of a and of b:

        c (rows, 32)        a (rows, depth)       b (depth, 32)
    | C[0][0] C[0][1] |  +=    | A[0] |     @    | B[0] B[1] |      each register is 16 x 16 words
    | C[1][0] C[1][1] |        | A[1] |

These functions run at compile time, and emit LLVM instructions through `builder` (see jit.py).
tile.py has the same loop for processors without AMX.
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
WORDS = 16  # 32-bit words in one row of a register
ROWS = 2 * HEIGHT  # most rows in a tile

# Which of the eight registers hold the parts of c, a and b.
_C = ((0, 1), (2, 3))
_A = (4, 5)
_B = (6, 7)
_HEIGHTS_AT = 48  # byte offset of the registers' heights in the configuration (see _configure)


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
    """c = a @ b. c, a, b and `ahead` are each an intrinsics.Matrix: a pointer and a row stride.

    `ahead` has b's shape. It is the weights that are needed soon, and is only prefetched.
    1 <= rows <= ROWS. `depth` is the length of a row of a in words, a multiple of WORDS.
    """
    registers_high = builder.udiv(builder.add(rows, INT64(HEIGHT - 1)), INT64(HEIGHT))
    # Not a loop at run time: this emits a switch, with a case for tiles 1 and 2 registers high.
    for high in for_each_count(builder, registers_high, 2):
        _configure(builder, high, rows)  # this also sets the sums in C to 0
        # The only run-time loop: for k in range(0, depth, WORDS). Each `for` below is unrolled.
        with cgutils.for_range_slice(builder, INT64(0), depth, INT64(WORDS)) as (k, _):
            for line in range(2 * HEIGHT):  # one step of k reads this many cache lines of b
                emit_prefetch(builder, element_of(builder, ahead, k, line * WORDS))
            for j in range(2):
                _load_or_store(builder, "tileloadd64", _B[j], b, row=k, column=j * WORDS)
            for i in range(high):
                _load_or_store(builder, "tileloadd64", _A[i], a, row=i * HEIGHT, column=k)
                for j in range(2):
                    registers = INT8(_C[i][j]), INT8(_A[i]), INT8(_B[j])
                    call(builder, "llvm.x86.tdpbf16ps", VOID, *registers)  # C[i][j] += A[i] @ B[j]
        for i in range(high):
            for j in range(2):
                _load_or_store(
                    builder, "tilestored64", _C[i][j], c, row=i * HEIGHT, column=j * WORDS
                )


def _configure(builder: ir.IRBuilder, high: int, rows: ir.Value) -> None:
    """Give the registers their shapes, so that a and c are not touched beyond their last row."""
    version = 1
    row_bytes = [4 * WORDS] * 8
    heights = [HEIGHT] * 8
    # The 64 bytes that ldtilecfg reads. All the others are 0:
    #   0       the version of the format (Intel's "palette")
    #   16-31   bytes per row, as a uint16 for each register
    #   48-55   rows, as a uint8 for each register
    layout = struct.pack("<B15x8H16x8B8x", version, *row_bytes, *heights)
    config = cgutils.alloca_once_value(builder, cgutils.make_bytearray(layout))
    config = builder.bitcast(config, cgutils.voidptr_t)
    # The bottom registers of c and a may be partly filled. Their height is set at run time.
    last = high - 1
    rows_in_last = builder.trunc(builder.sub(rows, INT64(last * HEIGHT)), INT8)
    for register in (*_C[last], _A[last]):
        builder.store(rows_in_last, builder.gep(config, [INT64(_HEIGHTS_AT + register)]))
    call(builder, "llvm.x86.ldtilecfg", VOID, config)


def _load_or_store(
    builder: ir.IRBuilder,
    instruction: str,
    register: int,
    matrix: ir.Value,
    row: ir.Value | int,
    column: ir.Value | int,
) -> None:
    """Emit a load or a store of one register, whose top left corner is matrix[row, column]."""
    address = builder.bitcast(element_of(builder, matrix, row, column), cgutils.voidptr_t)
    # Field 1 of an intrinsics.Matrix is its stride, here in 4-byte words.
    stride_bytes = builder.mul(builder.extract_value(matrix, 1), INT64(4))
    call(builder, f"llvm.x86.{instruction}", VOID, INT8(register), address, stride_bytes)
