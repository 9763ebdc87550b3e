"""The innermost loop of both the CPU matmul and the CPU attention.

A tile is a few rows of c = a @ b, one or two vectors wide. Its reference implementation is:

    for k in range(depth):
        for r in range(rows):
            c[r, :] += a[r, k] * b[k, :]

Written like that, every multiplication loads and stores a sum. Here all the sums stay in
registers until the end, and each row of b is loaded once for all the rows of a. Numba cannot be
told to do so in Python, so the loop is written in LLVM's portable vector types, which become
AVX-512, AVX2 or NEON as the machine has them. The functions below run at compile time, and
emit instructions through `builder` (see jit.py). So a Python `for` is unrolled, and only
`cgutils.for_range` becomes a loop at run time.

Each sum is added up in the order of k, however many rows there are. A token's result therefore
does not depend, to the last bit, on which other tokens share its batch.

The shapes are c (rows, columns), a (rows, depth) and b (depth, columns). A vector has LANES
columns, and a *word* is 32 bits. The element types of a and b select one of three layouts:

    a        b
    float32  float32, int8, or int16 that holds a bfloat16
    float32  int32 that holds two bfloat16s: one for each of the tile's two vectors
    int32    int32, each holding the bfloat16s of two successive k (needs AVX-512's bfloat16)
"""

from llvmlite import ir
from numba.core import cgutils

from paged_llama.kernels.cpu.intrinsics import (
    FLOAT,
    INT32,
    broadcast,
    element_of,
    emit_prefetch,
    emit_widen,
    for_each_count,
    load_vector,
    store_vector,
)
from paged_llama.kernels.cpu.jit import Compiled, call, instructions
from paged_llama.kernels.cpu.processor import AVX512, LANES

ROWS = 8 if AVX512 else 6  # so that 2 * ROWS vectors of sums, and the inputs, fit in the registers

_FLOATS = ir.VectorType(FLOAT, LANES)
_WORDS = ir.VectorType(INT32, LANES)


def _make_tile(vectors: int) -> Compiled:
    @instructions()
    def tile(
        builder: ir.IRBuilder,
        c: ir.Value,
        a: ir.Value,
        b: ir.Value,
        ahead: ir.Value,
        rows: ir.Value,
        depth: ir.Value,
        add: ir.Value,
    ) -> None:
        """c = a @ b or, with `add`, c += a @ b, for 1 <= rows <= ROWS.

        c, a, b and `ahead` are each an intrinsics.Matrix. `depth` is the number of rows of b.
        `ahead` is data that the caller needs soon. One row of it is prefetched with each row of b,
        so that memory access and arithmetic overlap.
        """
        # Not a loop at run time: this emits a switch, with a case for each number of rows.
        for count in for_each_count(builder, rows, ROWS):
            addresses = [
                [element_of(builder, c, r, v * LANES) for v in range(vectors)] for r in range(count)
            ]
            sums = [[_start_sum(builder, address, add) for address in row] for row in addresses]
            with cgutils.for_range(builder, depth) as loop:  # at run time: for k in range(depth)
                _add_products(builder, sums, a, b, ahead, loop.index)
            for r in range(count):
                for v in range(vectors):
                    store_vector(builder, addresses[r][v], builder.load(sums[r][v]))

    return tile


def _start_sum(builder: ir.IRBuilder, address: ir.Value, add: ir.Value) -> ir.Value:
    """A variable for one vector of sums: c's values with `add`, or 0. It stays in a register."""
    first = builder.select(add, load_vector(builder, address, LANES), _FLOATS(None))
    return cgutils.alloca_once_value(builder, first)


def _add_products(
    builder: ir.IRBuilder,
    sums: list[list[ir.Value]],
    a: ir.Value,
    b: ir.Value,
    ahead: ir.Value,
    k: ir.Value,
) -> None:
    """sums[r] += a[r, k] * b[k, :], for every row r."""
    numbers = [builder.load(element_of(builder, a, r, k)) for r in range(len(sums))]
    if numbers[0].type == FLOAT and element_of(builder, b, k).type.pointee == INT32:
        # Each word of b holds a bfloat16 for each of the two vectors, so one load serves both.
        b_row = _split_words(builder, _load_row(builder, b, ahead, k, vectors=1)[0])
    else:
        stored = _load_row(builder, b, ahead, k, vectors=len(sums[0]))
        b_row = [emit_widen(builder, vector) for vector in stored]
    for number, totals in zip(numbers, sums, strict=True):
        factor = broadcast(builder, number, LANES)
        for vector, total in zip(b_row, totals, strict=True):
            builder.store(_multiply_add(builder, factor, vector, builder.load(total)), total)


def _load_row(
    builder: ir.IRBuilder, b: ir.Value, ahead: ir.Value, k: ir.Value, vectors: int
) -> list[ir.Value]:
    """Load row k of b as vectors, and prefetch row k of `ahead`."""
    loaded = []
    for v in range(vectors):
        emit_prefetch(builder, element_of(builder, ahead, k, v * LANES))
        loaded.append(load_vector(builder, element_of(builder, b, k, v * LANES), LANES))
    return loaded


def _split_words(builder: ir.IRBuilder, words: ir.Value) -> list[ir.Value]:
    """Two vectors of float32, from the lower and the upper bfloat16 of each word."""
    lower = builder.shl(words, _WORDS(16))
    upper = builder.and_(words, _WORDS(0xFFFF0000))
    return [builder.bitcast(lower, _FLOATS), builder.bitcast(upper, _FLOATS)]


def _multiply_add(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
    """total + a * b in each lane. For pairs of bfloat16, both products are added."""
    if a.type == _FLOATS:
        return call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, a, b, total)
    # Pairs of bfloat16. Newer LLVMs want other operand types, but all of them accept these.
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", _FLOATS, total, a, b)


narrow_tile = _make_tile(vectors=1)  # LANES columns
wide_tile = _make_tile(vectors=2)  # 2 * LANES columns
