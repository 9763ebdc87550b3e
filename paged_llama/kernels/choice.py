"""Which attention kernel a run uses, and why not the others."""

import importlib

import torch

from paged_llama.errors import BadInput, first_line, note
from paged_llama.kernels import cpu

FLASH_BLOCK = 256  # flash-attn works in tiles of up to 256 keys, and no tile may span two blocks
_MODULES = {"flash": "flash_attn", "triton": "paged_llama.kernels.triton_attention"}


def choose(wanted: str, device: torch.device, dtype: torch.dtype, block_size: int | None) -> str:
    """Resolve --attention. A kernel named outright is never swapped for another."""
    if wanted != "auto":
        if reason := _cannot_run(wanted, device, dtype, block_size):
            raise BadInput(f"--attention {wanted}: {reason}")
        return wanted
    if device.type == "cpu" and dtype == torch.float32:
        return "cpu" if cpu.ready() else "torch"
    reasons = []
    for name in ("flash", "triton") if device.type == "cuda" else ("cpu",):
        reason = _unsuited(name, device, dtype) or _cannot_run(name, device, dtype, block_size)
        if reason is None:
            return name
        reasons.append(reason)
    note(f"using plain torch attention, which is slower: {'; '.join(reasons)}")
    return "torch"


def _cannot_run(
    name: str, device: torch.device, dtype: torch.dtype, block_size: int | None
) -> str | None:
    if name == "cpu":
        if device.type != "cpu" or dtype != torch.float32:
            return "the CPU kernel needs --device cpu and --dtype float32"
        return cpu.problem()
    if name == "flash" and block_size and block_size % FLASH_BLOCK:
        return f"flash-attn needs a --block-size that is a multiple of 256, not {block_size}"
    if name in _MODULES:
        try:
            importlib.import_module(_MODULES[name])
        except Exception as error:  # a build for another torch raises more than ImportError
            package = "flash-attn" if name == "flash" else "Triton"
            return f"{package} cannot be imported ({first_line(error)})"
    return None


def _unsuited(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """What a kernel would refuse on this card, so that `auto` can pass it by."""
    if device.type != "cuda":
        return None
    before_ampere = torch.cuda.get_device_capability(device) < (8, 0)
    if name == "flash" and (before_ampere or dtype == torch.float32):
        return "flash-attn needs an Ampere card or newer, and float16 or bfloat16"
    if name == "triton" and before_ampere and dtype == torch.bfloat16:
        return "Triton needs an Ampere card or newer for bfloat16"
    return None
