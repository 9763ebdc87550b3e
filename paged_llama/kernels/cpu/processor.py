"""What the processor that Numba compiles for can do.

That is this machine's, unless NUMBA_CPU_NAME and NUMBA_CPU_FEATURES name another. The tests use
those variables to run the code for a laptop on a server.
"""

import ctypes
import sys

import llvmlite.binding
import numba
from numba.core import codegen

# LLVM seldom lists an Arm processor's features, but knows them from its name.
_ARM_WITH_DOT_PRODUCT = ("apple-m", "neoverse-", "oryon", "cortex-x", "cortex-a76", "cortex-a78")


def _features() -> set[str]:
    listed = numba.config.CPU_FEATURES
    if listed is None:
        listed = codegen.get_host_cpu_features()
    return {feature[1:] for feature in listed.split(",") if feature.startswith("+")}


def _linux_allows_amx() -> bool:
    """AMX's registers hold 8 kB. Linux saves them only for a process that has asked first."""
    arch_prctl = 158
    request_permission = 0x1023
    tile_registers = 18
    if sys.platform != "linux":
        return False
    return bool(ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_registers) == 0)


NAME: str = numba.config.CPU_NAME or llvmlite.binding.get_host_cpu_name()
FEATURES = _features()

AVX512 = "avx512f" in FEATURES
AVX512_BFLOAT16 = AVX512 and "avx512bf16" in FEATURES
AMX = AVX512_BFLOAT16 and "amx-bf16" in FEATURES and _linux_allows_amx()
ARM_DOT_PRODUCT = "dotprod" in FEATURES or NAME.startswith(_ARM_WITH_DOT_PRODUCT)

LANES = 16 if AVX512 else 8  # how many float32s a vector holds
