"""A self-test of a GPU attention kernel: a few sequences, compared with plain torch.

choice.py runs this trial before it accepts a kernel, because a successful import proves little.
Triton needs a C compiler, flash-attn needs a build for this GPU, and a kernel can be right for one
sequence and wrong for several. The trial also makes Triton compile before any step is timed.
"""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import Protocol

import torch
from torch import Tensor

from paged_llama.kernels.attention import causal_attention, paged_attention, slab_attention
from paged_llama.kernels.backends import BACKENDS
from paged_llama.kernels.tensors import int32

LENGTHS = [300, 40, 530, 257]  # the tokens in each of the four test sequences
# How many of those tokens are new. flash-attn has a separate code path for one new token each.
ALL_DECODING = [1, 1, 1, 1]
MIXED = [1, 40, 1, 5]
TOLERANCE = 0.05  # several times bfloat16's rounding, and far below the effect of a wrong key


class HeadShape(Protocol):
    """The fields of a model's config that attention depends on."""

    @property
    def heads(self) -> int: ...

    @property
    def kv_heads(self) -> int: ...

    @property
    def head_dim(self) -> int: ...


@dataclass
class Step:
    """Inputs and expected output of one attention call. It stands in for the script's `Batch`."""

    q: Tensor
    k_pool: Tensor
    v_pool: Tensor
    block_tables: Tensor
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_q: int
    expected: Tensor


def passes(name: str, shape: HeadShape, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the kernel is correct on the paged script's pool and on the naive script's slab."""
    # The kernel is never "torch" here, so the `plain` functions below are never called.
    attention = paged_attention(name, plain=_flash_paged, flash=_flash_paged)
    for q_lens in (ALL_DECODING, MIXED):
        step = _make_step(q_lens, BACKENDS[name].block_size, shape, device, dtype)
        out = attention(step.q, step.k_pool, step.v_pool, step)
        if _any_wrong(out, step.expected):
            return False

    # With blocks so large that each sequence has only one, the pool is a slab.
    step = _make_step(ALL_DECODING, max(LENGTHS), shape, device, dtype)
    rows = step.block_tables[:, 0]
    lengths = step.cu_seqlens_k.diff()
    attend = slab_attention(
        name, plain=_flash_slab, flash=_flash_slab, rows=rows, lengths=lengths, new=1
    )
    out = attend(step.q[:, None], step.k_pool, step.v_pool)[:, 0]
    return not _any_wrong(out, step.expected)


def _any_wrong(out: Tensor, expected: Tensor) -> bool:
    is_close = torch.isclose(out.float(), expected, atol=TOLERANCE)  # False for NaN
    return bool(is_close.logical_not().any())


def _make_step(
    q_lens: list[int], block_size: int, shape: HeadShape, device: torch.device, dtype: torch.dtype
) -> Step:
    """Random keys and values in scattered blocks, with NaN in every slot that is not to be read."""
    random = torch.Generator().manual_seed(0)

    def noise(tokens: int, heads: int) -> Tensor:
        return torch.randn(tokens, heads, shape.head_dim, generator=random).to(dtype)

    num_blocks = len(LENGTHS) * math.ceil(max(LENGTHS) / block_size)
    tables = torch.randperm(num_blocks, generator=random).int().view(len(LENGTHS), -1)
    pool_shape = (num_blocks, block_size, shape.kv_heads, shape.head_dim)
    k_pool = torch.full(pool_shape, torch.nan, dtype=dtype)
    v_pool = torch.full(pool_shape, torch.nan, dtype=dtype)
    # Large queries attend to a few keys each, so that one wrong key changes the result clearly.
    q = 3 * noise(sum(q_lens), shape.heads)

    expected = []
    for queries, table, length in zip(q.split(q_lens), tables, LENGTHS, strict=True):
        k = noise(length, shape.kv_heads)
        v = noise(length, shape.kv_heads)
        # One head attends mostly to the last key, which a kernel that is off by one would miss.
        k[-1, 0] = queries[-1, 0] / 4
        positions = torch.arange(length)
        slots = (table[positions // block_size], positions % block_size)
        k_pool[slots] = k
        v_pool[slots] = v
        expected.append(causal_attention(queries.float(), k.float(), v.float()))

    return Step(
        q=q.to(device),
        k_pool=k_pool.to(device),
        v_pool=v_pool.to(device),
        block_tables=tables.to(device),
        cu_seqlens_q=int32([0, *accumulate(q_lens)], device),
        cu_seqlens_k=int32([0, *accumulate(LENGTHS)], device),
        max_q=max(q_lens),
        expected=torch.cat(expected).to(device),
    )


# The next two functions repeat the scripts' calls to the flash-attn package. Importing them from
# the scripts would be circular, because the scripts import this folder.


def _flash_paged(q: Tensor, k_pool: Tensor, v_pool: Tensor, step: Step) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    out: Tensor = flash_attn_varlen_func(
        q,
        k_pool,
        v_pool,
        step.cu_seqlens_q,
        step.cu_seqlens_k,
        step.max_q,
        max(LENGTHS),
        causal=True,
        block_table=step.block_tables,
    )
    return out


def _flash_slab(q: Tensor, k: Tensor, v: Tensor, rows: Tensor, lengths: Tensor) -> Tensor:
    from flash_attn import flash_attn_with_kvcache

    out: Tensor = flash_attn_with_kvcache(
        q, k, v, cache_seqlens=lengths, cache_batch_idx=rows, causal=True
    )
    return out
