"""The innermost loops of int8_matmul.py, which explains the quantization.

Both x and the weights are arrays of 32-bit *words*, and a word holds the int8s of four successive
inputs. A *panel* is the weights for PANEL outputs (see panels.py), and a *tile* is the product of
a few rows of x with one panel. One group of inputs, which share a scale, is stored as:

    a row of x   | WORDS words | scale | start |     `start` is the integer sum's initial value
    a panel      WORDS rows of PANEL words, a column for each output, then a row of scales

These functions run at compile time, and emit LLVM instructions through `builder` (intrinsics.py
explains their names). A Python `for` is unrolled; only `cgutils.for_range` loops at run time.
"""

from collections.abc import Callable
from dataclasses import dataclass

from llvmlite import ir
from numba.core import cgutils

from paged_llama.kernels.cpu import processor
from paged_llama.kernels.cpu.intrinsics import (
    FLOAT,
    INT8,
    INT16,
    INT32,
    INT64,
    broadcast,
    element_of,
    emit_prefetch,
    for_each_count,
    load_vector,
    pick_lanes,
    store_vector,
)
from paged_llama.kernels.cpu.jit import call, instructions
from paged_llama.kernels.cpu.panels import AHEAD, PANEL

GROUP = 64  # inputs that share a scale
WORDS = GROUP // 4
SCALE = WORDS  # the index of the scale within a group
START = WORDS + 1  # the index of `start`
X_GROUP = WORDS + 2  # words that a group takes in a row of x
PANEL_GROUP = WORDS + 1  # rows that a group takes in a panel
WORDS_IN_A_LINE = 16  # words in a 64-byte cache line

# ---- total + x . w over the four bytes in each lane. All four ways give the same integers. -----


def _as_bytes(builder: ir.IRBuilder, words: ir.Value) -> ir.Value:
    return builder.bitcast(words, ir.VectorType(INT8, 4 * words.type.count))


def _dot_vnni(builder: ir.IRBuilder, total: ir.Value, x: ir.Value, w: ir.Value) -> ir.Value:
    """x86's VNNI does it in one instruction, but takes w as unsigned: see `weight_offset`."""
    bits = 32 * total.type.count
    return call(builder, f"llvm.x86.avx512.vpdpbusd.{bits}", total.type, total, w, x)


def _dot_avx2(builder: ir.IRBuilder, total: ir.Value, x: ir.Value, w: ir.Value) -> ir.Value:
    """AVX2 needs one unsigned factor, and an offset would overflow. So use |w| * (x * sign(w))."""
    x = _as_bytes(builder, x)
    w = _as_bytes(builder, w)
    halves = ir.VectorType(INT16, 16)
    signed_x = call(builder, "llvm.x86.avx2.psign.b", x.type, x, w)
    unsigned_w = call(builder, "llvm.x86.avx2.psign.b", w.type, w, w)
    pair_sums = call(builder, "llvm.x86.avx2.pmadd.ub.sw", halves, unsigned_w, signed_x)
    quad_sums = call(builder, "llvm.x86.avx2.pmadd.wd", total.type, pair_sums, halves(1))
    return builder.add(total, quad_sums)


def _dot_arm(builder: ir.IRBuilder, total: ir.Value, x: ir.Value, w: ir.Value) -> ir.Value:
    factors = _as_bytes(builder, w), _as_bytes(builder, x)
    return call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, *factors)


def _dot_portable(builder: ir.IRBuilder, total: ir.Value, x: ir.Value, w: ir.Value) -> ir.Value:
    """The even bytes, then the odd ones, as 16-bit numbers. Two products still fit in 16 bits."""
    halves = ir.VectorType(INT16, 2 * total.type.count)

    def signed_bytes(words: ir.Value, shift: int) -> ir.Value:
        return builder.ashr(builder.shl(builder.bitcast(words, halves), halves(shift)), halves(8))

    even = builder.mul(signed_bytes(x, 8), signed_bytes(w, 8))
    odd = builder.mul(signed_bytes(x, 0), signed_bytes(w, 0))
    pair_sums = builder.bitcast(builder.add(even, odd), total.type)
    lower = builder.ashr(builder.shl(pair_sums, total.type(16)), total.type(16))
    upper = builder.ashr(pair_sums, total.type(16))
    return builder.add(total, builder.add(lower, upper))


@dataclass(frozen=True)
class DotProduct:
    """One processor's way to multiply bytes, and the tile shape that suits it."""

    emit: Callable[[ir.IRBuilder, ir.Value, ir.Value, ir.Value], ir.Value]
    lanes: int  # words in one of its vectors
    rows: int  # of a tile: as many as the registers have room for
    weight_offset: int = 0  # added to every stored weight, to make it unsigned


def _best_dot_product() -> DotProduct:
    if "avx512vnni" in processor.FEATURES:
        return DotProduct(_dot_vnni, lanes=16, rows=8, weight_offset=128)
    if "avxvnni" in processor.FEATURES:
        return DotProduct(_dot_vnni, lanes=8, rows=6, weight_offset=128)
    if "avx2" in processor.FEATURES:
        return DotProduct(_dot_avx2, lanes=8, rows=4)
    if processor.ARM_DOT_PRODUCT:
        return DotProduct(_dot_arm, lanes=4, rows=4)
    return DotProduct(_dot_portable, lanes=4, rows=4)


DOT = _best_dot_product()
ROWS = DOT.rows
_COLUMNS = range(0, PANEL, DOT.lanes)  # where each of a row's vectors begins
_FLOATS = ir.VectorType(FLOAT, DOT.lanes)

# ---- Multiplying -------------------------------------------------------------------------------

Variables = list[list[ir.Value]]  # one for each vector of each row. LLVM keeps them in registers.


@instructions()
def int8_tile(
    builder: ir.IRBuilder, c: ir.Value, a: ir.Value, b: ir.Value, rows: ir.Value, groups: ir.Value
) -> None:
    """c = a @ b, for 1 <= rows <= ROWS of x in `a`, and a panel in `b`. Each is a Matrix."""
    # Not a loop at run time: this emits a switch, with a case for each number of rows.
    for count in for_each_count(builder, rows, ROWS):
        totals = _variables(builder, [_FLOATS(None)] * count)
        with cgutils.for_range(builder, groups) as loop:
            x_groups = [
                element_of(builder, a, r, builder.mul(loop.index, INT64(X_GROUP)))
                for r in range(count)
            ]
            w_group = element_of(builder, b, builder.mul(loop.index, INT64(PANEL_GROUP)))
            sums = _integer_sums(builder, x_groups, w_group)
            _add_scaled(builder, totals, sums, x_groups, w_group)
        for r in range(count):
            for column, total in zip(_COLUMNS, totals[r], strict=True):
                store_vector(builder, element_of(builder, c, r, column), builder.load(total))


def _variables(builder: ir.IRBuilder, first_values: list[ir.Value]) -> Variables:
    return [[cgutils.alloca_once_value(builder, first) for _ in _COLUMNS] for first in first_values]


def _load_word(builder: ir.IRBuilder, x_group: ir.Value, place: ir.Value) -> ir.Value:
    """A vector that has x_group[place] in every lane."""
    return broadcast(builder, builder.load(builder.gep(x_group, [place])), DOT.lanes)


def _load_row(builder: ir.IRBuilder, w_group: ir.Value, row: ir.Value) -> list[ir.Value]:
    """Load one row of a panel's group as vectors, and prefetch the weights AHEAD words later."""
    start = builder.gep(w_group, [builder.mul(row, INT64(PANEL))])
    for column in range(0, PANEL, WORDS_IN_A_LINE):
        emit_prefetch(builder, builder.gep(start, [INT64(AHEAD + column)]))
    return [load_vector(builder, builder.gep(start, [INT64(at)]), DOT.lanes) for at in _COLUMNS]


def _integer_sums(builder: ir.IRBuilder, x_groups: list[ir.Value], w_group: ir.Value) -> Variables:
    """The dot products over one group, of each row of x with each output's weights."""
    sums = _variables(builder, [_load_word(builder, each, INT64(START)) for each in x_groups])
    with cgutils.for_range(builder, INT64(WORDS)) as loop:
        weights = _load_row(builder, w_group, loop.index)
        for x_group, row_sums in zip(x_groups, sums, strict=True):
            x = _load_word(builder, x_group, loop.index)
            for w, total in zip(weights, row_sums, strict=True):
                builder.store(DOT.emit(builder, builder.load(total), x, w), total)
    return sums


def _add_scaled(
    builder: ir.IRBuilder,
    totals: Variables,
    sums: Variables,
    x_groups: list[ir.Value],
    w_group: ir.Value,
) -> None:
    """totals += sums * the weights' scales * x's scale"""
    w_scales = _load_row(builder, w_group, INT64(SCALE))
    for r, x_group in enumerate(x_groups):
        x_scale = builder.bitcast(_load_word(builder, x_group, INT64(SCALE)), _FLOATS)
        for w_scale, integer, total in zip(w_scales, sums[r], totals[r], strict=True):
            term = builder.sitofp(builder.load(integer), _FLOATS)
            term = builder.fmul(term, builder.bitcast(w_scale, _FLOATS))
            fma = f"llvm.fmuladd.v{DOT.lanes}f32"
            builder.store(call(builder, fma, _FLOATS, term, x_scale, builder.load(total)), total)


# ---- Rounding ----------------------------------------------------------------------------------


@instructions()
def quantize_group(builder: ir.IRBuilder, target: ir.Value, source: ir.Value) -> None:
    """Mix and round the GROUP float32s at `source`, and write them as a group of a row of x."""
    mixed = _hadamard(builder, load_vector(builder, source, GROUP))
    step = builder.fdiv(_largest_magnitude(builder, mixed), FLOAT(127))
    steps = builder.fmul(mixed, broadcast(builder, builder.fdiv(FLOAT(1), step), GROUP))
    rounded = call(builder, f"llvm.rint.v{GROUP}f32", steps.type, steps)
    integers = builder.fptosi(rounded, ir.VectorType(INT32, GROUP))
    store_vector(builder, target, builder.trunc(integers, ir.VectorType(INT8, GROUP)))

    scale = builder.fmul(step, FLOAT(GROUP**-0.5))  # _hadamard scaled the group by sqrt(GROUP)
    builder.store(builder.bitcast(scale, INT32), builder.gep(target, [INT64(SCALE)]))
    # The weights' offset adds offset * sum(x) to each dot product. `start` cancels that.
    total = call(builder, f"llvm.vector.reduce.add.v{GROUP}i32", INT32, integers)
    start = builder.mul(total, INT32(-DOT.weight_offset))
    builder.store(start, builder.gep(target, [INT64(START)]))


def _hadamard(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    """vector @ HADAMARD, by the fast Walsh-Hadamard transform.

    For each bit of the lane index, two lanes that differ only in that bit go from (a, b) to
    (a + b, a - b).
    """
    bit = 1
    while bit < GROUP:
        partners = pick_lanes(builder, vector, [lane ^ bit for lane in range(GROUP)])
        signs = vector.type([-1.0 if lane & bit else 1.0 for lane in range(GROUP)])
        vector = call(builder, f"llvm.fmuladd.v{GROUP}f32", vector.type, vector, signs, partners)
        bit *= 2
    return vector


def _largest_magnitude(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    """max(abs(vector)), but at least 1e-30, because the caller divides by it.

    The bits are compared as integers, so that a NaN counts as largest and reaches the result.
    """
    magnitudes = call(builder, f"llvm.fabs.v{GROUP}f32", vector.type, vector)
    bits = builder.bitcast(magnitudes, ir.VectorType(INT32, GROUP))
    largest = call(builder, f"llvm.vector.reduce.smax.v{GROUP}i32", INT32, bits)
    tiny = builder.bitcast(FLOAT(1e-30), INT32)
    return builder.bitcast(call(builder, "llvm.smax.i32", INT32, largest, tiny), FLOAT)
