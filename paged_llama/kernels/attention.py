"""Adapts the chosen attention kernel to the call that each script makes.

Each script defines two attention functions, for `--attention torch` and `--attention flash`.
Every other kernel is a module in this folder whose function `attention` is a `Kernel`.
llama3-paged.py calls `paged_attention`. llama3-naive.py, whose KV cache is one slab with a row for
each request, calls `slab_attention`.

Shapes: T new tokens in a step, S sequences, H query heads, G key/value heads, D head size.
"""

import importlib
from collections.abc import Callable
from contextlib import nullcontext
from typing import ParamSpec, Protocol, TypeVar

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from paged_llama.base.errors import BadInput, first_line
from paged_llama.kernels.backends import BACKENDS

# On an H100 torch prefers cuDNN's attention, which builds an execution plan for each new sequence
# length. That is slow in decoding, where the length changes at every step.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Kernel(Protocol):
    """Attention for a whole step. Returns (T, H, D)."""

    def __call__(
        self,
        q: Tensor,  # (T, H, D): the new tokens of all sequences, end to end
        k_pool: Tensor,  # (blocks, block size, G, D)
        v_pool: Tensor,
        tables: Tensor,  # (S, longest table): the block tables, padded with 0
        q_starts: Tensor,  # (S + 1,): cumulative counts of new tokens; 6 and 1 give 0, 6, 7
        k_starts: Tensor,  # (S + 1,): cumulative counts of all tokens, cached and new
    ) -> Tensor: ...


class BatchTables(Protocol):
    """The fields of the paged script's `Batch` that a kernel reads."""

    block_tables: Tensor
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor


Batch = TypeVar("Batch", bound=BatchTables)
Arguments = ParamSpec("Arguments")

# The scripts' own functions take (q, k_pool, v_pool, batch) and (q, k, v, rows, lengths).
PagedAttention = Callable[[Tensor, Tensor, Tensor, Batch], Tensor]
SlabAttention = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Ordinary attention for one sequence: q is (new, H, D), and k and v are (all, G, D)."""
    # The queries are the sequence's last tokens, so each query also sees every cached token.
    num_cached = len(k) - len(q)
    mask = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).tril(num_cached)

    # Each key/value head becomes a batch entry, and `expand` shares it among its query heads
    # without a copy. torch's `enable_gqa` would be shorter, but with a mask on CUDA it selects a
    # kernel that holds all the scores in memory at once.
    kv_heads = k.shape[1]
    group = q.shape[1] // kv_heads
    q = q.unflatten(1, (kv_heads, group)).movedim(0, 2)  # (G, group, new, D)
    k = k.transpose(0, 1)[:, None].expand(-1, group, -1, -1)  # (G, group, all, D)
    v = v.transpose(0, 1)[:, None].expand(-1, group, -1, -1)
    with sdpa_kernel(WITHOUT_CUDNN) if q.is_cuda else nullcontext():
        out = functional.scaled_dot_product_attention(q, k, v, attn_mask=mask)
    return out.movedim(2, 0).flatten(1, 2)  # (new, H, D)


def paged_attention(
    name: str, plain: PagedAttention[Batch], flash: PagedAttention[Batch]
) -> PagedAttention[Batch]:
    """The attention function for kernel `name`. `plain` and `flash` are the script's own two."""
    if name == "torch":
        return plain
    if name == "flash":
        return _with_short_errors(name, flash)
    kernel = _import_kernel(name)

    def attend(q: Tensor, k_pool: Tensor, v_pool: Tensor, batch: Batch) -> Tensor:
        return kernel(q, k_pool, v_pool, batch.block_tables, batch.cu_seqlens_q, batch.cu_seqlens_k)

    return attend


def slab_attention(
    name: str,
    plain: SlabAttention,
    flash: SlabAttention,
    rows: Tensor,  # (S,): each sequence's row of the slab
    lengths: Tensor,  # (S,): each sequence's number of tokens, cached and new
    new: int,  # the number of new tokens, which is the same for every sequence
) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """The naive script's attention function for one step.

    Each layer calls the function with q, which is (S, new, H, D), and with the layer's keys and
    values, which are (all rows, slots, G, D).
    """
    if name == "torch":
        # `plain` turns these tensors into lists. On a GPU, that would synchronize in every layer.
        cpu_rows = rows.cpu()
        cpu_lengths = lengths.cpu()
        return lambda q, k, v: plain(q, k, v, cpu_rows, cpu_lengths)
    if name == "flash":
        return lambda q, k, v: _with_short_errors(name, flash)(q, k, v, rows, lengths)
    kernel = _import_kernel(name)

    # To a paged kernel, a row of the slab is one large block, so each table has one entry.
    tables = rows[:, None]
    q_starts = new * torch.arange(len(rows) + 1, dtype=torch.int32, device=rows.device)
    k_starts = functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return kernel(q.flatten(0, 1), k, v, tables, q_starts, k_starts).view(q.shape)

    return attend


def _import_kernel(name: str) -> Kernel:
    """Only the chosen kernel is imported, as Triton or Numba may be missing."""
    backend = BACKENDS[name]
    kernel: Kernel = importlib.import_module(backend.module).attention
    if backend.device == "cuda":
        return _with_short_errors(name, kernel)
    return kernel


def _with_short_errors(
    name: str, kernel: Callable[Arguments, Tensor]
) -> Callable[Arguments, Tensor]:
    """Wrap a GPU kernel so that its errors reach the user as one line, not as a traceback."""

    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Tensor:
        try:
            return kernel(*args, **kwargs)
        except torch.OutOfMemoryError:  # cli/driver.py reports this error
            raise
        except Exception as error:
            reason = f"the {name} attention kernel refused ({first_line(error)})"
            raise BadInput(f"{reason}; --attention torch works everywhere") from error

    return call
