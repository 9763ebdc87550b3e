"""The one piece of vector code that the CPU matmul and the CPU attention are both built on.

The reference implementation of `tile`, for a few rows and one or two vectors' worth of columns:

    for k in range(depth):
        for r in range(rows):
            c[r, :] += a[r, k] * b[k, :]

Written like that, every multiplication loads and stores a sum. Here all the sums stay in
registers until the end, and each row of b is loaded once for all the rows of a. Numba cannot be
told to do so in Python, so the loop is written in LLVM's portable vector types, which become
AVX-512, AVX2 or NEON as the machine has them.

Each sum is added up in the order of k, however many rows there are. A token's result therefore
does not depend, to the last bit, on which other tokens share its batch.
"""

import math
import sys
import threading
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import caching, cgutils, codegen
from numba.extending import intrinsic as _intrinsic

from paged_llama.base.terminal import note_once

Array: TypeAlias = np.ndarray[Any, Any]
Pointer: TypeAlias = Any  # to an array's element; unlike a slice, it needs no reference counting
Matrix: TypeAlias = tuple[Pointer, int]  # its first element, and the step from row to row
Decorator: TypeAlias = Callable[[Callable[..., Any]], Any]

if sys.platform == "darwin":  # Numba's OpenMP and torch's own crash when both are loaded there
    numba.config.THREADING_LAYER = "workqueue"
TURN = threading.Lock()  # one kernel at a time: under "workqueue", two would abort the process

_FEATURES = numba.config.CPU_FEATURES  # None unless the user has named a processor
_FEATURES = codegen.get_host_cpu_features() if _FEATURES is None else _FEATURES
_WIDE = "+avx512f" in _FEATURES
PAIRS = _WIDE and "+avx512bf16" in _FEATURES  # one instruction multiplies two bfloat16s a lane
LANES = 16 if _WIDE else 8  # float32s in a vector
ROWS = 8 if _WIDE else 6  # so that 2 * ROWS vectors of sums, and the inputs, fit in the registers

intrinsic: Decorator = _intrinsic
_I32, _F32 = ir.IntType(32), ir.FloatType()
_VECTOR, _WORDS = ir.VectorType(_F32, LANES), ir.VectorType(_I32, LANES)
# NumPy has no bfloat16, so an integer type says how such numbers are stored: one to an element,
# two that belong to different columns of b, or two from successive rows of b (and columns of a).
BFLOAT16, TWO_COLUMNS, TWO_ROWS = types.int16, types.uint32, types.int32
_EDITION = zlib.crc32(Path(__file__).read_bytes())


class _Cache(caching.FunctionCache):  # type: ignore[misc]
    def load_overload(self, signature: Any, context: Any) -> Any:
        """A file that was cut short counts as missing. Numba's own cache would fail for ever."""
        try:
            return super().load_overload(signature, context)
        except Exception:
            self.flush()
            return None


def jit(signature: str | None = None, parallel: bool = False) -> Decorator:
    """Compile with Numba, and keep the machine code on disk for the next run."""
    # Without the Python-facing wrappers, a helper compiles in a fraction of the time.
    inner = not (signature or parallel)
    decorator: Decorator = numba.njit(
        parallel=parallel,
        error_model="numpy",
        fastmath=True,
        no_cpython_wrapper=inner,
        no_cfunc_wrapper=True,
        forceinline=inner,
    )

    def compile_under_edition(function: Callable[..., Any]) -> Any:
        # Numba notices a change in a kernel's own file only. The name covers this one.
        function.__qualname__ = f"{function.__name__}_{_EDITION:x}"
        kernel = decorator(function)
        if not inner:
            try:
                kernel._cache = _Cache(function)
            except RuntimeError:  # it has found no folder that it may write in
                note_once("there is nowhere to keep compiled kernels: set NUMBA_CACHE_DIR")
        if signature:
            kernel.compile(signature)
            kernel.disable_compile()
        return kernel

    return compile_under_edition


@intrinsic
def at(_: Any, array: Any, index: Any) -> Any:
    """A pointer to array[index], with no check of the bounds."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        places = zip(cgutils.unpack_tuple(builder, args[1]), index, strict=True)
        indices = [context.cast(builder, value, kind, types.intp) for value, kind in places]
        view = context.make_array(array)(context, builder, args[0])
        return cgutils.get_item_pointer(context, builder, array, view, indices)

    return types.CPointer(array.dtype)(array, index), build


@intrinsic
def shift(_: Any, pointer: Any, count: Any) -> Any:
    """The pointer `count` elements further on."""
    return pointer(pointer, types.intp), lambda _, builder, __, args: builder.gep(args[0], args[1:])


@jit()
def counters(groups: int, threads: int) -> Array:
    """Each alone on its cache line. In a parallel function, np.zeros would start the threads."""
    return np.zeros((groups, threads, 16), np.int64)


@intrinsic
def take_ticket(_: Any, counter: Any) -> Any:
    """counter[0] += 1, safely between threads. Returns the number from before."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", args[0], ir.IntType(64)(1), "monotonic")

    return types.int64(counter), build


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    """Ask for a cache line ahead of its use. Harmless at any address."""
    return types.void(pointer), lambda _, builder, __, args: _prefetch(builder, args[0])


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    """Like max, but a loop over it vectorises."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(_F32, [_F32, _F32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.maxnum.f32")
        return builder.call(function, args, fastmath=("fast",))

    return types.float32(types.float32, types.float32), build


@intrinsic
def _float_from_bits(_: Any, bits: Any) -> Any:
    return types.float32(types.int32), lambda _, builder, __, args: builder.bitcast(args[0], _F32)


_LN2, _LOG2E = math.log(2), 1 / math.log(2)
_TAYLOR = tuple(np.float32(1 / math.factorial(n)) for n in range(7, -1, -1))


@jit()
def exp(x: np.float32) -> Any:
    """e**x for x <= 0, as 2**n times a short series. Unlike np.exp, a loop over it vectorises."""
    x = max(x, np.float32(-87))  # the end of float32's range
    n = np.floor(x * np.float32(_LOG2E) + np.float32(0.5))
    rest = x - n * np.float32(_LN2)
    t = _TAYLOR
    series = (((t[0] * rest + t[1]) * rest + t[2]) * rest + t[3]) * rest + t[4]
    series = ((series * rest + t[5]) * rest + t[6]) * rest + t[7]
    return series * _float_from_bits(np.int32((np.int32(n) + 127) << 23))


def _prefetch(builder: Any, pointer: Any) -> None:
    address = builder.bitcast(pointer, cgutils.voidptr_t)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [address, _I32(0), _I32(2), _I32(1)])  # to read, into level 2, as data


def _vector_at(builder: Any, pointer: Any, vector: int) -> Any:
    start = builder.gep(pointer, [_I32(vector * LANES)])
    return builder.bitcast(start, ir.VectorType(pointer.type.pointee, LANES).as_pointer())


def _widen(builder: Any, stored: Any, dtype: Any) -> Any:
    """A number or a vector as float32. A bfloat16 is the upper half of one."""
    many = isinstance(stored.type, ir.VectorType)
    floats, words = (_VECTOR, _WORDS) if many else (_F32, _I32)
    if dtype == BFLOAT16:
        return builder.bitcast(builder.shl(builder.zext(stored, words), words(16)), floats)
    return builder.sitofp(stored, floats) if dtype == types.int8 else stored


@intrinsic
def widen(_: Any, number: Any) -> Any:
    """An element of a pool as a float32."""
    return types.float32(number), lambda _, builder, __, args: _widen(builder, args[0], number)


def _load_row(builder: Any, b: Any, ahead: Any, dtype: Any, vectors: int) -> list[Any]:
    """A row of b as vectors, widened in registers from however it is stored."""
    loaded = []
    for vector in range(1 if dtype == TWO_COLUMNS else vectors):
        _prefetch(builder, _vector_at(builder, ahead, vector))
        loaded.append(builder.load(_vector_at(builder, b, vector), align=1))
    if dtype == TWO_COLUMNS:
        halves = builder.shl(loaded[0], _WORDS(16)), builder.and_(loaded[0], _WORDS(0xFFFF0000))
        return [builder.bitcast(half, _VECTOR) for half in halves]
    return [_widen(builder, row, dtype) for row in loaded]


def _multiply_add(builder: Any, a: Any, b: Any, total: Any) -> Any:
    if a.type == _VECTOR:
        name, args = f"llvm.fmuladd.v{LANES}f32", [a, b, total]
    else:  # TWO_ROWS. LLVM reads the operands of this older spelling in every version.
        name, args = "llvm.x86.avx512bf16.dpbf16ps.512", [total, a, b]
    kind = ir.FunctionType(_VECTOR, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def _build_tile(builder: Any, args: Any, dtype: Any, rows: int, vectors: int) -> None:
    c, a, b, ahead = (cgutils.unpack_tuple(builder, matrix) for matrix in args[:4])
    depth, add = args[5:]

    def row_of(matrix: Any, index: Any) -> Any:
        return builder.gep(matrix[0], [builder.mul(matrix[1], index)])

    sums = {}
    for r in range(rows):
        for v in range(vectors):
            place = _vector_at(builder, row_of(c, depth.type(r)), v)
            first = builder.select(add, builder.load(place, align=4), _VECTOR([0.0] * LANES))
            sums[r, v] = place, cgutils.alloca_once_value(builder, first)
    with cgutils.for_range(builder, depth) as k:
        row = _load_row(builder, row_of(b, k.index), row_of(ahead, k.index), dtype, vectors)
        for r in range(rows):
            number = builder.load(builder.gep(row_of(a, depth.type(r)), [k.index]))
            spread = builder.insert_element(row[0], number, _I32(0))
            spread = builder.shuffle_vector(spread, spread, _WORDS(0))
            for v in range(vectors):
                total = sums[r, v][1]
                builder.store(_multiply_add(builder, spread, row[v], builder.load(total)), total)
    for place, total in sums.values():
        builder.store(builder.load(total), place, align=4)


def _tile(vectors: int) -> Any:
    """tile(c, a, b, ahead, rows, depth, add), for 1 <= rows <= ROWS. `add` keeps what c held.

    With each row of b, a row of `ahead` is fetched into the cache for later, so that memory and
    arithmetic overlap.
    """

    @intrinsic
    def tile(_: Any, c: Any, a: Any, b: Any, ahead: Any, rows: Any, depth: Any, add: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
            done = builder.append_basic_block()
            switch = builder.switch(args[4], done)
            for count in range(1, ROWS + 1):  # registers cannot be indexed: one loop for each
                case = builder.append_basic_block()
                switch.add_case(args[4].type(count), case)
                builder.position_at_end(case)
                _build_tile(builder, args, b[0].dtype, count, vectors)
                builder.branch(done)
            builder.position_at_end(done)

        matrices = (types.Tuple([matrix[0], types.intp]) for matrix in (c, a, b, ahead))
        return types.void(*matrices, types.intp, types.intp, types.boolean), build

    return tile


narrow_tile, wide_tile = _tile(1), _tile(2)  # LANES columns, and 2 * LANES
