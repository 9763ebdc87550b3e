"""Paged attention on a CPU, reading each block where it lies.

The reference implementation (`torch_attention` in llama3-paged.py), for one head of one token:

    k, v = k_pool[block_table].flatten(0, 1), v_pool[block_table].flatten(0, 1)    # two copies
    out = softmax(k[:length] @ q / sqrt(D)) @ v[:length]

Decoding does little arithmetic for each byte of cache, so those copies cost more than the rest.
This kernel walks the block table instead. Read it from the end:

    attention   is ordinary Python. It turns tensors into NumPy arrays, and calls
    _attend     which checks the block tables, cuts the work into jobs, and starts the threads.
    _run_jobs   is what each thread does. attention_job.py computes one job.

Numba compiles `_attend` and the functions marked @helper to machine code (see jit.py).
Shapes: T new tokens in the step, H query heads, G key/value heads, D head size.
"""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from paged_llama.kernels.cpu import team
from paged_llama.kernels.cpu.attention_job import SPAN, Job, Pools, Scratch, run_job
from paged_llama.kernels.cpu.intrinsics import address_of, atomic_increment
from paged_llama.kernels.cpu.jit import Array, helper, kernel

# A job takes up to this many neighbouring tokens of a prompt, with all the query heads that share
# a key head. One reading of a block then serves them all.
TOKENS_PER_JOB = 8
# A row of the list of jobs: the fields of `Job`, with the sequence's number in place of its table.
JOB_RECORD = np.dtype(
    [(name, np.int64) for name in ("seq", "first_token", "tokens", "first_head", "heads", "length")]
)


class Batch(NamedTuple):
    """The step's sequences. Sequence i has the rows cu_seqlens_q[i] to cu_seqlens_q[i + 1] of q."""

    tables: Array  # (sequences, most blocks): each one's block table
    cu_seqlens_q: Array  # the numbers of new tokens, summed: 6 and 1 give 0, 6, 7
    cu_seqlens_k: Array  # the whole lengths, summed


@helper
def _length(batch: Batch, seq: int) -> int:
    length: int = batch.cu_seqlens_k[seq + 1] - batch.cu_seqlens_k[seq]
    return length


@helper
def _stays_inside(batch: Batch, q: Array, pool: Array) -> bool:
    """Whether every index that the batch leads to is in bounds. Compiled code checks none."""
    num_blocks, block_size, _, _ = pool.shape
    sequences, most_blocks = batch.tables.shape
    if not sequences + 1 == len(batch.cu_seqlens_q) == len(batch.cu_seqlens_k):
        return False
    if batch.cu_seqlens_q[0] != 0 or batch.cu_seqlens_q[-1] != len(q):
        return False
    for seq in range(sequences):
        new_tokens = batch.cu_seqlens_q[seq + 1] - batch.cu_seqlens_q[seq]
        length = _length(batch, seq)
        if not 0 <= new_tokens <= length <= most_blocks * block_size:
            return False
        for logical in range((length + block_size - 1) // block_size):
            if not 0 <= batch.tables[seq, logical] < num_blocks:
                return False
    return True


@helper
def _heads_per_job(batch: Batch, seq: int, tokens: int, kv_heads: int, threads: int) -> int:
    """For a single token, one job for all the heads is fastest, as a block's heads lie together.

    But while one thread reads this sequence, each of the others needs as much work. If the later
    sequences are too short for that, a job for each head lets the threads share this one.
    """
    keys_of_later_sequences = batch.cu_seqlens_k[-1] - batch.cu_seqlens_k[seq + 1]
    others_have_work = keys_of_later_sequences >= (threads - 1) * _length(batch, seq)
    return kv_heads if tokens == 1 and others_have_work else 1


@helper
def _list_jobs(jobs: Array, batch: Batch, kv_heads: int, threads: int) -> int:
    """Fill in the first rows of `jobs`, and return how many."""
    count = 0
    for seq in range(len(batch.tables)):
        end = batch.cu_seqlens_q[seq + 1]
        for first_token in range(batch.cu_seqlens_q[seq], end, TOKENS_PER_JOB):
            tokens = min(TOKENS_PER_JOB, end - first_token)
            later_tokens = end - (first_token + tokens)  # whose keys this job must not see
            heads = _heads_per_job(batch, seq, tokens, kv_heads, threads)
            for first_head in range(0, kv_heads, heads):
                job = jobs[count]
                job.seq = seq
                job.first_token = first_token
                job.tokens = tokens
                job.first_head = first_head
                job.heads = heads
                job.length = _length(batch, seq) - later_tokens
                count += 1
    return count


@helper
def _scores_per_row(batch: Batch) -> int:
    """Room for the longest sequence, in runs of SPAN scores, each of which is a cache line."""
    longest = 0
    for seq in range(len(batch.tables)):
        longest = max(longest, _length(batch, seq))
    lines = longest // SPAN + 2  # one to round up, and one as the last run may overshoot
    if lines % 2 == 0:
        lines += 1  # rows a power of two apart would all compete for one set of the cache
    return lines * SPAN


@team.on_threads  # so a caller gives the number of threads in place of `thread`
@helper
def _run_jobs(
    thread: int,
    out: Array,
    q: Array,
    pools: Pools,
    scales: Array | None,
    tables: Array,
    jobs: Array,
    next_job: Array,
    scratch: Scratch,
) -> None:
    """Sequences differ widely in length, so a thread takes the next job whenever it is free."""
    own_scratch = Scratch(
        scratch.scores[thread], scratch.rows[thread], scratch.totals[thread], scratch.keys[thread]
    )
    index: int = atomic_increment(address_of(next_job, (0,)))
    while index < len(jobs):
        row = jobs[index]
        table = address_of(tables, (row.seq, 0))
        job = Job(table, row.first_token, row.tokens, row.first_head, row.heads, row.length)
        run_job(out, q, pools, scales, job, own_scratch)
        index = atomic_increment(address_of(next_job, (0,)))


def _attend(
    out: Array,
    q: Array,
    k_pool: Array,
    v_pool: Array,
    scales: Array | None,
    tables: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    threads: int,
) -> None:
    """The kernel's entry point. Call it through `compiled`, never as plain Python."""
    batch = Batch(tables, cu_seqlens_q, cu_seqlens_k)
    if not _stays_inside(batch, q, k_pool):
        raise ValueError("a block table is too short for its length, or points outside the pool")
    tokens, heads, dim = q.shape
    kv_heads = k_pool.shape[2]
    jobs = np.empty(tokens * kv_heads, JOB_RECORD)  # the most that there can be
    jobs = jobs[: _list_jobs(jobs, batch, kv_heads, threads)]

    most_rows = max(TOKENS_PER_JOB, kv_heads) * (heads // kv_heads)
    scratch = Scratch(  # each array has a part for each thread
        scores=np.empty((threads, most_rows, _scores_per_row(batch)), np.float32),
        rows=np.empty((threads, most_rows, dim), np.float32),
        totals=np.empty((threads, most_rows + SPAN), np.float32),  # a cache line apart
        keys=np.empty((threads, dim, SPAN), k_pool.dtype),
    )
    next_job = np.zeros(1, np.int64)
    _run_jobs(threads, out, q, Pools(k_pool, v_pool), scales, tables, jobs, next_job, scratch)


@cache
def compiled(dtype: torch.dtype) -> Callable[..., None]:
    """`_attend` as machine code, for pools of this dtype.

    In Numba's signatures each ":" is an axis, and "::1" is an axis that must be contiguous.
    """
    element = {torch.float32: "float32", torch.bfloat16: "int16", torch.int8: "int8"}[dtype]
    pool = f"{element}[:, :, :, :]"
    scales = "float32[:, :, :, :, :]" if dtype == torch.int8 else "none"
    heads = "float32[:, :, ::1]"  # out and q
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
        raise ValueError("values must be contiguous along D, and keys along D or the slots")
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
    """q and the result are (T, H, D), and a pool is (blocks, block_size, G, D). See `Batch` too.

    int8 pools come with `scales`, (2, blocks, block_size, G, 1), contiguous along the slots.
    """
    queries = np.ascontiguousarray(q.float().numpy())
    keys = _pool_as_array(k_pool)
    values = _pool_as_array(v_pool)
    _check_layout(queries, keys, values)
    scales_array = None if scales is None else scales.numpy()
    batch = _as_arrays(tables, cu_seqlens_q, cu_seqlens_k)
    out = np.empty_like(queries)
    compiled(k_pool.dtype)(out, queries, keys, values, scales_array, *batch, team.size())
    return torch.from_numpy(out).type_as(q)
