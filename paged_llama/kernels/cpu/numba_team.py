"""OpenMP's GOMP_parallel, made from Numba's threads, for a torch that lacks it (see team.py)."""

import ctypes

import numba
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.core.dispatcher import Dispatcher

from paged_llama.kernels.cpu.intrinsics import VOID
from paged_llama.kernels.cpu.jit import instructions, kernel

# Two Python threads may be in the kernels at once. Numba's last resort, "workqueue", would abort.
numba.config.THREADING_LAYER = "threadsafe"


@instructions()
def _call(builder: ir.IRBuilder, function: ir.Value, data: ir.Value) -> None:
    """function(data), for a C function pointer."""
    function_type = ir.FunctionType(VOID, [cgutils.voidptr_t])
    builder.call(builder.bitcast(function, function_type.as_pointer()), [data])


def _start_team(function: ctypes.c_void_p, data: ctypes.c_void_p, threads: int, flags: int) -> None:
    """Run function(data) `threads` times in parallel. The arguments are GOMP_parallel's."""
    for _ in numba.prange(threads):
        _call(function, data)


def size() -> int:
    """torch's number of threads, which Numba is told to use as well."""
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    return threads


_threads_before = torch.get_num_threads()
_compiled: Dispatcher = kernel(_start_team, "void(voidptr, voidptr, int32, int32)", parallel=True)
ADDRESS: int = numba.types.CompileResultWAP(_compiled.overloads[_compiled.signatures[0]]).address
torch.set_num_threads(_threads_before)  # starting Numba's threads can reset torch's count
