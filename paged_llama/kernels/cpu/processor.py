"""Which instruction sets the kernels may use, on the processor that Numba compiles for.

That is this machine's processor, unless NUMBA_CPU_NAME and NUMBA_CPU_FEATURES name another. The
tests use those variables to run the code for a laptop on a server.
"""

import ctypes
import sys

import llvmlite.binding
import numba
from numba.core import codegen

# LLVM seldom lists an Arm processor's features, but knows them from its name.
_ARM_WITH_DOT_PRODUCT = ("apple-m", "neoverse-", "oryon", "cortex-x", "cortex-a76", "cortex-a78")


def _features() -> set[str]:
    """The enabled features, from LLVM's list of the form "+avx2,-avx512f,+fma"."""
    listed = numba.config.CPU_FEATURES
    if listed is None:
        listed = codegen.get_host_cpu_features()
    return {feature[1:] for feature in listed.split(",") if feature.startswith("+")}


def _request_amx() -> bool:
    """Ask Linux to let this process use AMX from now on, and return whether it agreed.

    AMX's registers hold 8 kB, which Linux saves and restores only for a process that has asked.
    """
    # The names are those in Linux's headers.
    sys_arch_prctl = 158  # the system call's number on x86-64
    arch_req_xcomp_perm = 0x1023  # the request: permission to use a feature
    xfeature_xtiledata = 18  # the feature: AMX's registers
    if sys.platform != "linux":
        return False
    return bool(
        ctypes.CDLL(None).syscall(sys_arch_prctl, arch_req_xcomp_perm, xfeature_xtiledata) == 0
    )


NAME: str = numba.config.CPU_NAME or llvmlite.binding.get_host_cpu_name()
FEATURES = _features()

AVX512 = "avx512f" in FEATURES  # x86's 512-bit vectors
AVX512_BFLOAT16 = AVX512 and "avx512bf16" in FEATURES  # dot products of bfloat16 pairs
# Advanced Matrix Extensions: the matrix multiplier in Intel's Xeons (see amx_tile.py).
AMX = AVX512_BFLOAT16 and "amx-bf16" in FEATURES and _request_amx()
# Arm's instruction for dot products of bytes (see int8_tile.py).
ARM_DOT_PRODUCT = "dotprod" in FEATURES or NAME.startswith(_ARM_WITH_DOT_PRODUCT)

LANES = 16 if AVX512 else 8  # how many float32s a vector holds
