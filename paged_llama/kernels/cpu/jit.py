"""Decorators for the three kinds of compiled function that the CPU kernels are made of.

Numba translates a Python function into the instructions of LLVM, which makes the machine code.

@kernel        is called from Python. It may allocate arrays, and is cached on disk.
@helper        is called from compiled code only, is inlined there, and allocates nothing.
@instructions  writes LLVM instructions itself, for what Numba cannot express, such as vectors.
"""

import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

import numba
from llvmlite import ir
from numba import types
from numba.core import caching, cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from paged_llama.base.terminal import note_once

Array: TypeAlias = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., object])
Compiled: TypeAlias = Callable[..., Any]  # Numba works out the types when it compiles a caller

_OPTIONS = {"error_model": "numpy", "fastmath": True}
_SOURCES = sorted(Path(__file__).parent.glob("*.py"))
_CHECKSUM = zlib.crc32(b"".join(path.read_bytes() for path in _SOURCES))


class _ForgivingCache(caching.FunctionCache):  # type: ignore[misc]
    def load_overload(self, signature: object, context: object) -> object:
        """Treat a damaged cache file as missing. Numba's own cache would raise on every run."""
        try:
            return super().load_overload(signature, context)
        except Exception:
            self.flush()
            return None


def kernel(function: Function, signature: str | None = None, parallel: bool = False) -> Function:
    """Compile at the first call or, given a signature, now and for that signature only."""
    # Numba recompiles when a kernel's own file changes, but not when a helper's does. The file
    # on disk is named after the function, so a checksum of this folder goes into the name.
    function.__qualname__ = f"{function.__name__}_{_CHECKSUM:x}"
    compiled = numba.njit(function, nogil=True, parallel=parallel, **_OPTIONS)
    try:
        compiled._cache = _ForgivingCache(function)
    except RuntimeError:  # Numba has found no folder that it may write in
        note_once("there is nowhere to keep compiled kernels: set NUMBA_CACHE_DIR")
    if signature:
        compiled.compile(signature)
        compiled.disable_compile()
    return cast(Function, compiled)


def helper(function: Function) -> Function:
    """Compile a function that only compiled code calls.

    `_nrt=False` turns off reference counting, so threads do not contend for the arrays' counts.
    """
    compiled = numba.njit(
        function,
        forceinline=True,
        no_cpython_wrapper=True,
        no_cfunc_wrapper=True,
        _nrt=False,
        **_OPTIONS,
    )
    return cast(Function, compiled)


def instructions(returns: types.Type = types.void) -> Callable[[Compiled], Compiled]:
    """Turn `emit(builder, a, b)` into a function `emit(a, b)` that compiled code can call.

    `emit` runs once, at compile time. Its arguments stand for the run-time values, and the
    instructions that it gives to `builder` take the place of the call.
    """

    def decorate(emit: Compiled) -> Compiled:
        def generate(
            _: object, builder: ir.IRBuilder, __: object, values: list[ir.Value]
        ) -> object:
            return emit(builder, *values)

        @functools.wraps(emit)
        def declare(_: object, *argument_types: types.Type) -> object:
            return returns(*argument_types), generate

        return cast(Compiled, intrinsic(declare))

    return decorate


def call(builder: ir.IRBuilder, name: str, returns: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Emit a call to a function by its name. LLVM offers special instructions as functions."""
    function_type = ir.FunctionType(returns, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, arguments)
