"""The attention function that a script calls, for the kernel that was chosen.

Each script has two attention functions of its own, for `--attention torch` and `--attention
flash`. Every other kernel is a module in this folder whose function `attention` is a `Kernel`.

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

# On an H100 torch would prefer cuDNN's attention, which builds a plan for each new length. In
# decoding, every step has a new length.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Kernel(Protocol):
    """Attention for a whole step. Returns (T, H, D)."""

    def __call__(
        self,
        q: Tensor,  # (T, H, D): the new tokens of all sequences, end to end
        k_pool: Tensor,  # (blocks, block size, G, D)
        v_pool: Tensor,
        tables: Tensor,  # (S, most blocks): the block tables, padded with 0
        q_starts: Tensor,  # (S + 1,): how many new tokens come before each sequence, and in all
        k_starts: Tensor,  # (S + 1,): the same for all tokens, cached and new
    ) -> Tensor: ...


class BatchTables(Protocol):
    """What a kernel needs of the paged script's `Batch`."""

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
    # The queries are the sequence's last tokens, so each also sees all the cached ones.
    num_cached = len(k) - len(q)
    mask = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).tril(num_cached)

    # Each key head becomes a batch entry, which its group of query heads shares through a view.
    # torch's `enable_gqa` would be shorter, but with a mask it sends CUDA to a kernel that holds
    # all the scores in memory at once.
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
    """The paged script's attention: one of its own two functions, or a kernel of this folder."""
    if name == "torch":
        return plain
    if name == "flash":
        return _with_short_errors(name, flash)
    kernel = _import_kernel(name)

    def attend(q: Tensor, k_pool: Tensor, v_pool: Tensor, batch: Batch) -> Tensor:
        return kernel(q, k_pool, v_pool, batch.block_tables, batch.cu_seqlens_q, batch.cu_seqlens_k)

    return attend


def slab_attention(
    name: str, plain: SlabAttention, flash: SlabAttention, rows: Tensor, lengths: Tensor, new: int
) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """The naive script's attention for one step, in which each of `rows` has `new` new tokens.

    Every layer calls the result with q, which is (S, new, H, D), and its keys and values, which
    are (all rows, slots, G, D).
    """
    if name == "torch":
        # `plain` reads these in Python. If they stayed on a GPU, it would wait in every layer.
        cpu_rows = rows.cpu()
        cpu_lengths = lengths.cpu()
        return lambda q, k, v: plain(q, k, v, cpu_rows, cpu_lengths)
    if name == "flash":
        return lambda q, k, v: _with_short_errors(name, flash)(q, k, v, rows, lengths)
    kernel = _import_kernel(name)

    # To a paged kernel, a row of the slab is one enormous block, and its table has one entry.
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
    """The same GPU kernel, but if it refuses its arguments, the user gets one line."""

    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Tensor:
        try:
            return kernel(*args, **kwargs)
        except torch.OutOfMemoryError:  # which has a message of its own
            raise
        except Exception as error:
            reason = f"the {name} attention kernel refused ({first_line(error)})"
            raise BadInput(f"{reason}; --attention torch works everywhere") from error

    return call
