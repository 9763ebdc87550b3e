"""The matmul and the attention for a CPU, compiled by Numba.

    matmul, int8_matmul, attention   the three kernels; read these first
    panels                           how a weight matrix is cut up and shared between threads
    tile, int8_tile, amx_tile        their innermost loops, written for LLVM
    intrinsics                       pointers and single instructions that Numba does not offer
    team, threads                    running on torch's threads, and on how many of them
    jit, processor, loading          compiling for this processor, or finding that we cannot

Importing this package does not import Numba, which may be missing.
"""

from paged_llama.kernels.cpu.huge_pages import use_huge_pages
from paged_llama.kernels.cpu.loading import compiling, problem, ready

__all__ = ["compiling", "problem", "ready", "use_huge_pages"]
