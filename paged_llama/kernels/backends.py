"""The table of attention kernels: where each can run, and the pool layout that it reads.

choice.py uses the table to resolve --attention, and the paged script to allocate its pools.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from paged_llama.kernels import cpu

# Returns the reason why a kernel cannot use this device and dtype, or None if it can.
Check = Callable[[torch.device, torch.dtype], str | None]

# A pool's axes are (layers, blocks, slots, KV heads, head size). An AxisOrder lists these axes by
# number as they are stored in memory, the outermost first.
AxisOrder = tuple[int, int, int, int, int]
ROW_MAJOR: AxisOrder = (0, 1, 2, 3, 4)

DEFAULT_BLOCK_SIZE = 16


def _no_problem(device: torch.device, dtype: torch.dtype) -> None:
    return None


@dataclass(frozen=True)
class Backend:
    """An attention kernel: its requirements, and the memory layout of the pool that it reads."""

    title: str  # its name in messages
    module: str  # the module to import
    device: str | None = None  # the kind of device on which `--attention auto` tries it

    # Requirements. Only `--attention auto` runs `check_hardware`. A kernel that the user names is
    # tried on any hardware, and reports its own error.
    check: Check = _no_problem
    check_hardware: Check = _no_problem
    head_sizes: range | None = None  # None means any
    block_multiple: int = 1  # the block size must be a multiple of this

    # The pool's layout.
    block_size: int = DEFAULT_BLOCK_SIZE  # unless --block-size is given
    key_order: AxisOrder = ROW_MAJOR
    value_order: AxisOrder = ROW_MAJOR
    huge_pages: bool = False  # whether to ask the operating system for huge memory pages
    reads_int8: bool = False  # whether it also takes 8-bit pools and their scales

    def empty_pools(
        self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        """The key pool and the value pool. Whatever the layout, each has the given `shape`."""
        keys = torch.empty_permuted(shape, self.key_order, dtype=dtype, device=device)
        values = torch.empty_permuted(shape, self.value_order, dtype=dtype, device=device)
        if self.huge_pages:
            cpu.use_huge_pages(keys, values)
        return keys, values


def _is_before_ampere(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) < (8, 0)


def _check_flash_hardware(device: torch.device, dtype: torch.dtype) -> str | None:
    if _is_before_ampere(device) or dtype == torch.float32:
        return "flash-attn needs an Ampere GPU or newer, and float16 or bfloat16"
    return None


def _check_varlen(device: torch.device, dtype: torch.dtype) -> str | None:
    # torch.__version__ is not a plain string: it compares as a version number.
    if device.type != "cuda" or torch.__version__ < "2.13":
        return "torch's flash-attn needs a GPU, and torch 2.13 or newer"
    return None


def _check_triton_hardware(device: torch.device, dtype: torch.dtype) -> str | None:
    if _is_before_ampere(device) and dtype == torch.bfloat16:
        return "Triton needs an Ampere GPU or newer for bfloat16"
    return None


def _check_cpu(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cpu" or dtype == torch.float16:
        return "the CPU kernel needs --device cpu and --dtype float32 or bfloat16"
    return cpu.problem(dtype)


_FLASH = Backend(
    title="flash-attn",
    module="flash_attn",
    device="cuda",
    check_hardware=_check_flash_hardware,
    # For any other head size, flash-attn would pad a copy of the whole pool at every call.
    head_sizes=range(8, 257, 8),
    # flash-attn loads keys in tiles of up to 256, and no tile may span two blocks.
    block_multiple=256,
    block_size=256,
)

# The keys are the values of --attention. `auto` chooses the first kernel that works on the device.
BACKENDS = {
    "flash": _FLASH,
    "varlen": replace(
        _FLASH,
        title="torch's flash-attn",
        module="paged_llama.kernels.varlen",
        check=_check_varlen,
    ),
    "triton": Backend(
        title="Triton",
        module="paged_llama.kernels.triton_attention",
        device="cuda",
        check_hardware=_check_triton_hardware,
    ),
    "cpu": Backend(
        title="the CPU kernel",
        module="paged_llama.kernels.cpu.attention",
        device="cpu",
        check=_check_cpu,
        # Blocks are the outermost axis, so a block's layers lie together. The operating system
        # then supplies no memory for blocks that are never used, even with huge pages.
        # Within a block and layer, keys are (KV heads, head size, slots) and values are
        # (KV heads, slots, head size).
        key_order=(1, 0, 3, 4, 2),
        value_order=(1, 0, 3, 2, 4),
        huge_pages=True,
        reads_int8=True,
    ),
    "torch": Backend(title="plain torch", module="torch"),
    "blockwise": Backend(title="blockwise", module="paged_llama.kernels.blockwise"),
}
