"""Running a compiled function on the threads that torch already has.

torch's threads are an OpenMP *team*. They wait for work by spinning, so starting them costs about a
microsecond. Numba's `prange` cannot use them everywhere. On macOS it has a pool of its own, and
wakes every core for each of a step's 150 calls, which takes as long as the step. So the kernels
call OpenMP themselves, as a C compiler would for `#pragma omp parallel`:

    GOMP_parallel(function, data, threads, flags)    # runs function(data) on every thread

torch's OpenMP for Windows lacks that function. There, numba_team.py stands in for it.
"""

import ctypes
from collections.abc import Callable
from typing import cast

import llvmlite.binding
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.compiler import CompileResult
from numba.core.dispatcher import Dispatcher
from numba.extending import intrinsic

from paged_llama.kernels.cpu.intrinsics import INT32, INT64, VOID
from paged_llama.kernels.cpu.jit import Compiled, call

_START_TEAM = "paged_llama_start_team"  # the name under which compiled code finds GOMP_parallel


def _address_of_gomp_parallel() -> int | None:
    """Search torch's C extension: the lookup also covers the libraries that torch loads."""
    try:
        function = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (AttributeError, OSError):
        return None
    return ctypes.cast(function, ctypes.c_void_p).value


size: Callable[[], int] = torch.get_num_threads  # how many threads the next kernel should use
_address = _address_of_gomp_parallel()
if _address is None:
    from paged_llama.kernels.cpu import numba_team

    size = numba_team.size
    _address = numba_team.ADDRESS
llvmlite.binding.add_symbol(_START_TEAM, _address)


def on_threads(work: Dispatcher) -> Compiled:
    """A decorator for a @helper `work(thread, *arguments)`, which must not raise.

    Compiled code calls the result with the number of threads first: `work(threads, *arguments)`.
    That means:

        for thread in range(threads):    # in parallel
            work(thread, *arguments)
    """

    # Numba calls `declare` with the arguments' types, then `generate` to emit the LLVM code.
    def declare(_: object, threads: types.Integer, *arguments: types.Type) -> object:
        work_types = (types.int64, *(types.unliteral(kind) for kind in arguments))
        work.compile(work_types)

        def generate(
            context: BaseContext, builder: ir.IRBuilder, _: object, values: list[ir.Value]
        ) -> None:
            threads, arguments = values
            # Put a struct on the stack for the threads to share, and pass it to GOMP_parallel.
            next_thread = INT64(0)
            record = cgutils.make_anonymous_struct(builder, [next_thread, threads, arguments])
            shared = cgutils.alloca_once_value(builder, record)
            member = _team_member(context, builder.module, shared.type, work.overloads[work_types])
            pointers = [builder.bitcast(each, cgutils.voidptr_t) for each in (member, shared)]
            call(builder, _START_TEAM, VOID, *pointers, builder.trunc(threads, INT32), INT32(0))

        return types.void(types.int64, types.StarArgTuple.from_types(arguments)), generate

    return cast(Compiled, intrinsic(declare))


def _team_member(
    context: BaseContext, module: ir.Module, shared_type: ir.Type, work: CompileResult
) -> ir.Function:
    """Emit the C function that each thread runs. OpenMP may start fewer than we ask for, so:

    while (thread = shared->next_thread++) < shared->threads:
        work(thread, *shared->arguments)
    """
    name = module.get_unique_name("team_member")
    function = ir.Function(module, ir.FunctionType(VOID, [shared_type]), name)
    function.linkage = "internal"
    entry, test, body, done = (function.append_basic_block() for _ in range(4))

    builder = ir.IRBuilder(entry)
    next_thread, threads, arguments = (
        cgutils.gep_inbounds(builder, function.args[0], 0, field) for field in range(3)
    )
    builder.branch(test)

    builder.position_at_end(test)
    thread = builder.atomic_rmw("add", next_thread, INT64(1), "monotonic")
    builder.cbranch(builder.icmp_signed("<", thread, builder.load(threads)), body, done)

    builder.position_at_end(body)
    values = [thread, *cgutils.unpack_tuple(builder, builder.load(arguments))]
    context.add_linking_libs([work.library])
    context.call_internal_no_propagate(builder, work.fndesc, work.signature, values)
    builder.branch(test)

    builder.position_at_end(done)
    builder.ret_void()
    return function
