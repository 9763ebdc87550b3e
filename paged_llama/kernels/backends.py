"""The table of attention kernels: where each can run, and how it wants the pool laid out."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from paged_llama.kernels import cpu

# Why a kernel cannot take this device and dtype, or None.
Objection = Callable[[torch.device, torch.dtype], str | None]
Order = tuple[int, int, int, int, int]  # of (layers, blocks, slots, G, D), the outermost first


@dataclass(frozen=True)
class Backend:
    """An attention kernel: what it needs, and how it wants the pool laid out."""

    title: str
    module: str
    device: str | None = None  # where `auto` tries it
    cannot_run: Objection = lambda device, dtype: None  # checked also when it is asked for
    unsuited: Objection = lambda device, dtype: None  # only `auto` checks: it would say so itself
    head_sizes: range | None = None  # those that suit it
    block_size: int = 16
    block_multiple: int = 1
    key_order: Order = (0, 1, 2, 3, 4)
    value_order: Order = (0, 1, 2, 3, 4)
    reads_int8: bool = False  # whether it takes 8-bit pools and their scales


def _before_ampere(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) < (8, 0)


def _flash(device: torch.device, dtype: torch.dtype) -> str | None:
    if _before_ampere(device) or dtype == torch.float32:
        return "flash-attn needs an Ampere GPU or newer, and float16 or bfloat16"
    return None


def _varlen(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cuda" or torch.__version__ < "2.13":  # it compares as a version
        return "torch's flash-attn needs a GPU, and torch 2.13 or newer"
    return None


def _triton(device: torch.device, dtype: torch.dtype) -> str | None:
    if _before_ampere(device) and dtype == torch.bfloat16:
        return "Triton needs an Ampere GPU or newer for bfloat16"
    return None


def _cpu(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cpu" or dtype == torch.float16:
        return "the CPU kernel needs --device cpu and --dtype float32 or bfloat16"
    return cpu.problem(dtype)


_FLASH = Backend(
    "flash-attn",
    "flash_attn",
    "cuda",
    unsuited=_flash,
    head_sizes=range(8, 257, 8),  # for others it pads a copy of the whole pool at every call
    block_size=256,
    block_multiple=256,  # it works in tiles of up to 256 keys, and no tile may span two blocks
)
BACKENDS = {  # `auto` takes the first that works
    "flash": _FLASH,
    "varlen": replace(
        _FLASH, title="torch's flash-attn", module="paged_llama.kernels.varlen", cannot_run=_varlen
    ),
    "triton": Backend("Triton", "paged_llama.kernels.triton_attention", "cuda", unsuited=_triton),
    "cpu": Backend(
        "the CPU kernel",
        "paged_llama.kernels.cpu.attention",
        "cpu",
        cannot_run=_cpu,
        # A block's layers lie together, so the system supplies no page for blocks never used.
        key_order=(1, 0, 3, 4, 2),
        value_order=(1, 0, 3, 2, 4),
        reads_int8=True,
    ),
    "torch": Backend("plain torch", "torch"),
    "blockwise": Backend("blockwise", "paged_llama.kernels.blockwise"),
}
