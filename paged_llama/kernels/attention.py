"""The attention function that a script calls, for the kernel that was chosen."""

import importlib
from collections.abc import Callable
from functools import lru_cache
from typing import Any, ParamSpec

import torch
from torch import Tensor
from torch.nn import functional

from paged_llama.base.errors import BadInput, first_line
from paged_llama.kernels import cpu
from paged_llama.kernels.backends import BACKENDS

P = ParamSpec("P")
PagedAttention = Callable[[Tensor, Tensor, Tensor, Any], Tensor]  # q, k_pool, v_pool, batch
SlabAttention = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]  # q, k, v, rows, lengths


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Ordinary attention for one sequence: q is (new, H, D), and k and v are (all, G, D)."""
    # The queries are the last tokens, so the mask lines up with the last key, not the first.
    mask = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).tril(len(k) - len(q))
    # Each key head is a batch entry, seen by its H/G query heads through a view. With a mask,
    # `enable_gqa` would send CUDA to a kernel that holds all the scores in memory at once.
    q = q.unflatten(1, (k.shape[1], -1)).movedim(0, 2)  # (G, H/G, new, D)
    k, v = (x.transpose(0, 1)[:, None].expand(-1, q.shape[1], -1, -1) for x in (k, v))
    out = functional.scaled_dot_product_attention(q, k, v, attn_mask=mask)
    return out.movedim(2, 0).flatten(1, 2)


def _reporting(name: str, kernel: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Turn a GPU kernel's refusal into one line."""

    def call(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        try:
            return kernel(*args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            reason = f"the {name} attention kernel refused ({first_line(error)})"
            raise BadInput(f"{reason}; --attention torch works everywhere") from error

    return call


def paged_attention(name: str, plain: PagedAttention, flash: PagedAttention) -> PagedAttention:
    """The paged script's kernel: one of the two that it brings itself, or one of ours."""
    own = {"torch": plain, "flash": _reporting(name, flash)}
    if name in own:
        return own[name]
    kernel, advised = _ours(name), name != "cpu"

    def attend(q: Tensor, k: Tensor, v: Tensor, batch: Any) -> Tensor:
        nonlocal advised
        if not advised:
            cpu.use_huge_pages(k, v)
            advised = True
        return kernel(q, k, v, batch.block_tables, batch.cu_seqlens_q, batch.cu_seqlens_k)

    return attend


def slab_attention(name: str, plain: SlabAttention, flash: SlabAttention) -> SlabAttention:
    """The naive script's kernel. q is (S, new, H, D), and k and v are (rows, slots, G, D)."""
    if own := {"torch": plain, "flash": _reporting(name, flash)}.get(name):
        return own
    kernel = _ours(name)

    @lru_cache(1)  # a step's layers all pass the same tensors
    def as_tables(rows: Tensor, lengths: Tensor, new: int) -> tuple[Tensor, Tensor, Tensor]:
        """To a paged kernel, a row of the slab is one enormous block."""
        q_starts = torch.arange(0, len(rows) * new + 1, new, dtype=torch.int32, device=rows.device)
        return rows[:, None], q_starts, functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))

    def attend(q: Tensor, k: Tensor, v: Tensor, rows: Tensor, lengths: Tensor) -> Tensor:
        return kernel(q.flatten(0, 1), k, v, *as_tables(rows, lengths, q.shape[1])).view(q.shape)

    return attend


def _ours(name: str) -> Callable[..., Tensor]:
    """attention(q, k_pool, v_pool, tables, cu_seqlens_q, cu_seqlens_k)"""
    backend = BACKENDS[name]
    kernel: Callable[..., Tensor] = importlib.import_module(backend.module).attention
    return _reporting(name, kernel) if backend.device == "cuda" else kernel
