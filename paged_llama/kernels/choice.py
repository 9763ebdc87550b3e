"""Which attention kernel a run uses, and why not the others.

A GPU kernel's first run is a trial: a few sequences in scattered blocks, against plain attention.
An import proves little. Triton needs a C compiler, flash-attn a build for this GPU, and a kernel
can be right for one sequence and wrong for several. This also compiles what every step will use.
"""

import importlib
import importlib.util
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from paged_llama import kernels
from paged_llama.base.errors import BadInput, first_line
from paged_llama.base.terminal import note
from paged_llama.kernels import BACKENDS, cpu

LENGTHS = [300, 40, 530, 257]
DECODES, MIXED = [1, 1, 1, 1], [1, 40, 1, 5]  # new tokens; flash-attn has a path for each
TOLERANCE = 0.05  # several times bfloat16's rounding, and far below a wrong key's effect


def choose(
    asked: str, device: torch.device, dtype: torch.dtype, block_size: int | None, config: Any = None
) -> str:
    """Resolve --attention. A kernel named outright is never swapped for another.

    Given the model's `config`, a GPU kernel must pass its trial first.
    """
    if asked != "auto":
        if reason := _objection(asked, device, dtype, block_size, config):
            raise BadInput(f"--attention {asked}: {reason}")
        return asked
    if device.type == "cpu" and dtype != torch.float16 and not cpu.ready(dtype):
        return "torch"  # `ready` has said why
    reasons = []
    for name, backend in BACKENDS.items():
        absent = name == "flash" and not importlib.util.find_spec(backend.module)  # is no news
        if backend.device != device.type or absent:
            continue
        reason = backend.unsuited(device, dtype)
        if reason := reason or _objection(name, device, dtype, block_size, config):
            reasons.append(reason)
            continue
        if reasons:
            note(f"using {backend.title} attention: {'; '.join(dict.fromkeys(reasons))}")
        return name
    note(f"using plain torch attention, which is slower: {'; '.join(dict.fromkeys(reasons))}")
    return "torch"


def _objection(
    name: str, device: torch.device, dtype: torch.dtype, block_size: int | None, config: Any
) -> str | None:
    backend = BACKENDS[name]
    if reason := backend.cannot_run(device, dtype):
        return reason
    if block_size and block_size % backend.block_multiple:
        wanted = f"a --block-size that is a multiple of {backend.block_multiple}"
        return f"{backend.title} needs {wanted}, not {block_size}"
    try:
        importlib.import_module(backend.module)
    except Exception as error:  # a build for another torch raises more than ImportError
        return f"{backend.title} cannot be imported ({first_line(error)})"
    if not (config and backend.device == device.type == "cuda"):
        return None
    if (sizes := backend.head_sizes) and config.head_dim not in sizes:
        wanted = f"{sizes[0]}, {sizes[1]} ... {sizes[-1]}"
        return f"{backend.title} needs a head size of {wanted}, not {config.head_dim}"
    try:
        wrong = disagrees(name, config, device, dtype)
    except Exception as error:
        return f"{backend.title} cannot run here ({first_line(error.__cause__ or error)})"
    return f"{backend.title} disagrees with plain attention in a trial" if wrong else None


def _flash_paged(q: Tensor, k: Tensor, v: Tensor, b: Any) -> Any:
    call = importlib.import_module("flash_attn").flash_attn_varlen_func
    lengths = b.cu_seqlens_q, b.cu_seqlens_k, b.max_q, max(LENGTHS)
    return call(q, k, v, *lengths, causal=True, block_table=b.block_tables)


def _flash_slab(q: Tensor, k: Tensor, v: Tensor, rows: Tensor, lengths: Tensor) -> Any:
    call = importlib.import_module("flash_attn").flash_attn_with_kvcache
    return call(q, k, v, cache_seqlens=lengths, cache_batch_idx=rows, causal=True)


def disagrees(name: str, config: Any, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the kernel gets anything wrong, over the paged pool or over the naive slab."""
    size, row, random = BACKENDS[name].block_size, max(LENGTHS), torch.Generator().manual_seed(0)
    for new, block_size in (DECODES, size), (MIXED, size), (DECODES, row):
        width = -(-row // block_size)
        tables = torch.randperm(len(new) * width, generator=random).int().view(-1, width)
        q = (3 * torch.randn(sum(new), config.heads, config.head_dim, generator=random)).to(dtype)
        shape = 2, tables.numel(), block_size, config.kv_heads, config.head_dim
        pools, right = torch.full(shape, torch.nan, dtype=dtype), []
        for query, table, length in zip(q.split(new), tables, LENGTHS, strict=True):
            kv, at = torch.randn(2, length, *shape[3:], generator=random), torch.arange(length)
            kv[0, -1, 0] = query[-1, 0] / 4  # so that one head cannot do without the last key
            pools[:, table[at // block_size], at % block_size] = kv.to(dtype)
            right.append(kernels.causal_attention(query.float(), *kv.to(dtype).float()))

        q, (k, v), tables = q.to(device), pools.to(device), tables.to(device)
        if block_size == row:
            slab = q[:, None], k, v, tables[:, 0], kernels.int32(LENGTHS, device)
            out = kernels.slab_attention(name, _flash_slab, _flash_slab)(*slab)[:, 0]
        else:
            batch = SimpleNamespace(block_tables=tables, max_q=max(new))
            batch.cu_seqlens_q = kernels.int32([0, *accumulate(new)], device)
            batch.cu_seqlens_k = kernels.int32([0, *accumulate(LENGTHS)], device)
            out = kernels.paged_attention(name, _flash_paged, _flash_paged)(q, k, v, batch)
        if (~torch.isclose(out.float(), torch.cat(right).to(device), atol=TOLERANCE)).any():
            return True
    return False
