"""Paged attention on a CPU, reading each block where it lies.

The reference implementation (`torch_attention` in llama3-paged.py), for one head of one token:

    k, v = k_pool[block_table].flatten(0, 1), v_pool[block_table].flatten(0, 1)    # two copies
    out = softmax(k[:length] @ q / sqrt(D)) @ v[:length]

Decoding does little arithmetic for each byte of cache, so those copies cost more than the rest.
This kernel walks the block table instead. This file checks a call and cuts it into jobs, and
attention_job.py computes one job.

- A job has all the query heads that share a key head, and a few neighbouring tokens of a prompt,
  so that one reading of a block serves them all.
- When decoding, one job takes all the heads of a block, unless that would leave threads idle.
  Memory is slow to start on each new place, and this way there are fewer of them.
- Threads draw their jobs from a common counter, as sequences differ widely in length.
"""

from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor

from paged_llama.kernels.cpu import team
from paged_llama.kernels.cpu.attention_job import SPAN, Job, Pools, Scratch, run_job
from paged_llama.kernels.cpu.intrinsics import at, take_ticket
from paged_llama.kernels.cpu.jit import Array, helper, kernel

TOKENS = 8  # most query tokens in one job
JOB_FIELDS = 6


@helper
def _tables_are_sound(
    q: Array, pool: Array, tables: Array, q_starts: Array, k_starts: Array
) -> bool:
    """Whether every address that the tables and lengths lead to is inside the arrays."""
    num_blocks, block_size, _, _ = pool.shape
    if not len(tables) + 1 == len(q_starts) == len(k_starts):
        return False
    if q_starts[0] != 0 or q_starts[-1] != len(q):
        return False
    for seq in range(len(tables)):
        new = q_starts[seq + 1] - q_starts[seq]
        length = k_starts[seq + 1] - k_starts[seq]
        if not 0 <= new <= length <= tables.shape[1] * block_size:
            return False
        for logical in range((length + block_size - 1) // block_size):
            if not 0 <= tables[seq, logical] < num_blocks:
                return False
    return True


@helper
def _list_jobs(jobs: Array, q_starts: Array, k_starts: Array, kv_heads: int, threads: int) -> int:
    """Write a row of `jobs` for each Job, with its sequence for its table. Returns how many."""
    count = 0
    for seq in range(len(q_starts) - 1):
        seq_length = k_starts[seq + 1] - k_starts[seq]
        later_keys = k_starts[-1] - k_starts[seq + 1]  # the work that later sequences bring
        for first in range(q_starts[seq], q_starts[seq + 1], TOKENS):
            end = min(first + TOKENS, q_starts[seq + 1])
            length = seq_length - (q_starts[seq + 1] - end)
            others_have_work = length * (threads - 1) <= later_keys
            heads = kv_heads if end - first == 1 and others_have_work else 1
            for head in range(0, kv_heads, heads):
                jobs[count, 0] = seq
                jobs[count, 1] = first
                jobs[count, 2] = end - first
                jobs[count, 3] = head
                jobs[count, 4] = heads
                jobs[count, 5] = length
                count += 1
    return count


@team.on_threads
@helper
def _run_jobs(
    thread: int,
    out: Array,
    q: Array,
    pools: Pools,
    scales: Array | None,
    tables: Array,
    jobs: Array,
    counter: Array,
    scratch: Scratch,
) -> None:
    """One thread's part of the work: a job at a time, until none is left."""
    own = Scratch(
        scratch.scores[thread], scratch.rows[thread], scratch.totals[thread], scratch.keys[thread]
    )
    index = take_ticket(at(counter, (0,)))
    while index < len(jobs):
        row = jobs[index]
        job = Job(at(tables, (row[0], 0)), row[1], row[2], row[3], row[4], row[5])
        run_job(out, q, pools, scales, job, own)
        index = take_ticket(at(counter, (0,)))


def _attend(
    out: Array,
    q: Array,
    k_pool: Array,
    v_pool: Array,
    scales: Array | None,
    tables: Array,
    q_starts: Array,
    k_starts: Array,
    threads: int,
) -> None:
    if not _tables_are_sound(q, k_pool, tables, q_starts, k_starts):
        raise ValueError("a block table is too short for its length, or points outside the pool")
    _, _, kv_heads, dim = k_pool.shape
    jobs = np.empty((len(q) * kv_heads, JOB_FIELDS), np.int64)
    jobs = jobs[: _list_jobs(jobs, q_starts, k_starts, kv_heads, threads)]

    longest = 0
    for seq in range(len(tables)):
        longest = max(longest, k_starts[seq + 1] - k_starts[seq])
    # An odd number of cache lines to a row keeps the rows from competing for one cache set.
    lines = (longest // SPAN + 2) | 1
    most_rows = max(TOKENS, kv_heads) * (q.shape[1] // kv_heads)
    scratch = Scratch(
        scores=np.empty((threads, most_rows, lines * SPAN), np.float32),
        rows=np.empty((threads, most_rows, dim), np.float32),
        totals=np.empty((threads, most_rows + SPAN), np.float32),  # threads share no cache line
        keys=np.empty((threads, dim, SPAN), k_pool.dtype),
    )
    counter = np.zeros(1, np.int64)
    _run_jobs(threads, (out, q, Pools(k_pool, v_pool), scales, tables, jobs, counter, scratch))


@cache
def compiled(dtype: torch.dtype) -> Callable[..., None]:
    """`_attend` for pools of this dtype, with any strides."""
    element = {torch.float32: "float32", torch.bfloat16: "int16", torch.int8: "int8"}[dtype]
    pool = f"{element}[:, :, :, :]"
    scales = "float32[:, :, :, :, :]" if dtype == torch.int8 else "none"
    heads = "float32[:, :, ::1]"
    batch = "int32[:, ::1], int32[::1], int32[::1]"
    return kernel(_attend, f"void({heads}, {heads}, {pool}, {pool}, {scales}, {batch}, int64)")


@lru_cache(1)  # a step's layers all pass the same tensors
def _as_arrays(*tensors: Tensor) -> list[Array]:
    return [tensor.numpy() for tensor in tensors]


def _pool_as_array(pool: Tensor) -> Array:
    """NumPy has no bfloat16, so int16 stands for it."""
    return (pool.view(torch.int16) if pool.dtype is torch.bfloat16 else pool).numpy()


def _check_layout(queries: Array, keys: Array, values: Array) -> None:
    _, slot_stride, _, dim_stride = keys.strides
    if values.strides[3] != values.itemsize or keys.itemsize not in (slot_stride, dim_stride):
        raise ValueError("each value must lie in one piece, and keys by slot or in one piece")
    _, heads, dim = queries.shape
    _, _, kv_heads, key_dim = keys.shape
    if keys.shape != values.shape or key_dim != dim or heads % kv_heads:
        raise ValueError(f"q is {queries.shape}, and the pools {keys.shape} and {values.shape}")


def attention(
    q: Tensor,
    k_pool: Tensor,
    v_pool: Tensor,
    tables: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    scales: Tensor | None = None,
) -> Tensor:
    """q is (T, H, D) and a pool is (blocks, block_size, G, D).

    int8 pools come with `scales`, (2, blocks, block_size, G, 1), a block's slots side by side.
    """
    queries = np.ascontiguousarray(q.float().numpy())
    keys = _pool_as_array(k_pool)
    values = _pool_as_array(v_pool)
    _check_layout(queries, keys, values)
    factors = None if scales is None else scales.numpy()
    batch = _as_arrays(tables, cu_seqlens_q, cu_seqlens_k)
    out = np.empty_like(queries)
    compiled(k_pool.dtype)(out, queries, keys, values, factors, *batch, team.size())
    return torch.from_numpy(out).type_as(q)
