"""Pointers and single instructions, for code that Numba compiles. Nothing here checks an index.

Numba translates Python into the instructions of LLVM, the compiler that makes the machine code.
An *intrinsic* is a function that writes LLVM instructions itself. It runs at compile time: each
`ir.Value` stands for a value that will exist at run time, and each `builder.add(...)` or the like
appends one instruction. The less obvious names are:

    gep              pointer arithmetic: gep(p, [n]) is C's p + n
    bitcast          the same bits as another type
    zext, trunc      an integer made wider with zeros, or narrower
    sitofp, fptosi   a signed integer to a float, and back
    alloca           a local variable
    INT64(3)         a constant; a vector type called with None is all zeros

A *lane* is one element of a vector. jit.py explains the decorators.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.extending import intrinsic

from paged_llama.kernels.cpu.jit import Compiled, call, helper, instructions

INT8 = ir.IntType(8)
INT16 = ir.IntType(16)
INT32 = ir.IntType(32)
INT64 = ir.IntType(64)
FLOAT = ir.FloatType()
VOID = ir.VoidType()


class Pointer(Protocol):
    """The address of an array's element. As in C, pointer[i] is the element i places on."""

    def __getitem__(self, index: int) -> np.float32: ...

    def __setitem__(self, index: int, value: np.float32 | float) -> None: ...


class Matrix(NamedTuple):
    """A matrix without a shape: element [r, c] is start[r * stride + c]."""

    start: Pointer
    stride: int  # elements from one row to the next


# The result types of `address_of` and `shift` depend on their arguments, which @instructions cannot
# express. So they use Numba's own protocol: given the arguments' types, return a signature and a
# function that emits the instructions.


def _address_of(_: object, array: types.Array, index: types.BaseTuple) -> object:
    def generate(
        context: BaseContext, builder: ir.IRBuilder, _: object, values: list[ir.Value]
    ) -> ir.Value:
        view = context.make_array(array)(context, builder, values[0])
        indices = [
            context.cast(builder, value, kind, types.intp)
            for value, kind in zip(cgutils.unpack_tuple(builder, values[1]), index, strict=True)
        ]
        return cgutils.get_item_pointer(context, builder, array, view, indices)

    return types.CPointer(array.dtype)(array, index), generate


def _shift(_: object, pointer: types.CPointer, count: types.Integer) -> object:
    def generate(_: object, builder: ir.IRBuilder, __: object, values: list[ir.Value]) -> ir.Value:
        return builder.gep(values[0], [values[1]])

    return pointer(pointer, types.intp), generate


# address_of(array, (i, j)) is a pointer to array[i, j].
address_of: Compiled = intrinsic(_address_of)
# shift(pointer, n) is the pointer n elements further on.
shift: Compiled = intrinsic(_shift)


@instructions(returns=types.int64)
def atomic_increment(builder: ir.IRBuilder, counter: ir.Value) -> ir.Value:
    """counter[0] += 1, safely between threads. Returns the previous value."""
    return builder.atomic_rmw("add", counter, INT64(1), "monotonic")


@instructions()
def prefetch(builder: ir.IRBuilder, pointer: ir.Value) -> None:
    """Ask for a cache line ahead of its use. Harmless at any address."""
    emit_prefetch(builder, pointer)


@instructions(returns=types.float32)
def widen(builder: ir.IRBuilder, number: ir.Value) -> ir.Value:
    """An element of the KV cache as a float32."""
    return emit_widen(builder, number)


@instructions(returns=types.float32)
def maximum(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    """Like max, but a loop over it vectorises."""
    larger = call(builder, "llvm.maxnum.f32", FLOAT, a, b)
    larger.fastmath.add("fast")
    return larger


@instructions(returns=types.float32)
def float_from_bits(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    return builder.bitcast(bits, FLOAT)


_LN_2 = np.float32(math.log(2))
_LOG2_E = np.float32(1 / math.log(2))
_TAYLOR = tuple(np.float32(1 / math.factorial(power)) for power in range(7, -1, -1))


@helper
def exp(x: np.float32) -> np.float32:
    """e**x for x <= 0, as 2**n times a short series. Unlike np.exp, a loop over it vectorises."""
    x = max(x, np.float32(-87))  # the end of float32's range
    n = np.floor(x * _LOG2_E + np.float32(0.5))
    rest = x - n * _LN_2
    # e**rest, from its Taylor series by Horner's rule. |rest| <= ln(2) / 2.
    series = _TAYLOR[0] * rest + _TAYLOR[1]
    series = series * rest + _TAYLOR[2]
    series = series * rest + _TAYLOR[3]
    series = series * rest + _TAYLOR[4]
    series = series * rest + _TAYLOR[5]
    series = series * rest + _TAYLOR[6]
    series = series * rest + _TAYLOR[7]
    # A float32 has its exponent, plus 127, above its 23 bits of fraction.
    two_to_the_n: np.float32 = float_from_bits(np.int32((np.int32(n) + 127) << 23))
    return np.float32(series * two_to_the_n)


# ---- For functions that write LLVM's instructions ----------------------------------------------


def emit_prefetch(builder: ir.IRBuilder, pointer: ir.Value) -> None:
    address = builder.bitcast(pointer, cgutils.voidptr_t)
    for_reading = INT32(0)
    into_level_2 = INT32(2)
    as_data = INT32(1)
    call(builder, "llvm.prefetch.p0", VOID, address, for_reading, into_level_2, as_data)


def emit_widen(builder: ir.IRBuilder, stored: ir.Value) -> ir.Value:
    """Convert a number or a vector to float32. An int16 holds a bfloat16, which NumPy lacks."""
    if isinstance(stored.type, ir.VectorType):
        element = stored.type.element
        floats = ir.VectorType(FLOAT, stored.type.count)
        words = ir.VectorType(INT32, stored.type.count)
    else:
        element = stored.type
        floats = FLOAT
        words = INT32
    if element == INT16:  # a bfloat16 is the upper half of a float32
        return builder.bitcast(builder.shl(builder.zext(stored, words), words(16)), floats)
    if element == INT8:
        return builder.sitofp(stored, floats)
    return stored


def element_of(
    builder: ir.IRBuilder, matrix: ir.Value, row: ir.Value | int, column: ir.Value | int = 0
) -> ir.Value:
    """A pointer to an element of a Matrix."""
    start, stride = cgutils.unpack_tuple(builder, matrix)
    row = INT64(row) if isinstance(row, int) else row
    column = INT64(column) if isinstance(column, int) else column
    return builder.gep(start, [builder.add(builder.mul(stride, row), column)])


def load_vector(builder: ir.IRBuilder, pointer: ir.Value, lanes: int) -> ir.Value:
    vector = ir.VectorType(pointer.type.pointee, lanes)
    return builder.load(builder.bitcast(pointer, vector.as_pointer()), align=1)


def store_vector(builder: ir.IRBuilder, pointer: ir.Value, vector: ir.Value) -> None:
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=1)


def broadcast(builder: ir.IRBuilder, number: ir.Value, lanes: int) -> ir.Value:
    """A vector that has the number in every lane."""
    vector = builder.insert_element(ir.VectorType(number.type, lanes)(None), number, INT32(0))
    return pick_lanes(builder, vector, [0] * lanes)


def pick_lanes(builder: ir.IRBuilder, vector: ir.Value, lanes: list[int]) -> ir.Value:
    """vector[lanes]"""
    return builder.shuffle_vector(vector, vector, ir.VectorType(INT32, len(lanes))(lanes))


def for_each_count(builder: ir.IRBuilder, count: ir.Value, most: int) -> Iterator[int]:
    """Emit a `switch` on the run-time value `count`, with a case for each of 1 to `most`.

    Use it as `for n in for_each_count(...)`. The body runs at compile time, once for each case,
    with n as a Python int. At run time only the case with n == count is executed.

    Registers cannot be indexed, so a tile that keeps each row in registers needs its own code for
    each number of rows.
    """
    done = builder.append_basic_block()
    switch = builder.switch(count, done)
    for constant in range(1, most + 1):
        case = builder.append_basic_block()
        switch.add_case(count.type(constant), case)
        builder.position_at_end(case)
        yield constant
        builder.branch(done)
    builder.position_at_end(done)
