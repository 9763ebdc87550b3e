"""One job of the CPU attention: a few queries of one sequence, against all its keys and values.

`run_job`, at the end, has the three steps: scores, softmax, and the weighted sum of the values.
The first and the last walk the block table, and multiply up to SPAN slots at a time. All of it is
compiled by Numba (see jit.py). Shapes: G key/value heads, of size D. A slot is one token's place
in a block, and a Matrix is a pointer with a row stride (see intrinsics.py).

- In memory, keys have the slot as their innermost axis (see kernels/backends.py). One vector then
  holds the scores of many tokens, and no sum has to run across a vector.
- While one block is used, the next is prefetched. The processor cannot predict where that lies,
  so we look it up in the block table and tell it.
"""

from typing import NamedTuple

import numpy as np

from paged_llama.kernels.cpu.intrinsics import (
    Matrix,
    Pointer,
    address_of,
    exp,
    maximum,
    prefetch,
    shift,
    widen,
)
from paged_llama.kernels.cpu.jit import Array, helper
from paged_llama.kernels.cpu.processor import LANES
from paged_llama.kernels.cpu.tile import ROWS, narrow_tile, wide_tile

SPAN = 16  # most slots read in one go; a larger block is read in several


class Job(NamedTuple):
    """Either several tokens with one key head, or one token with several key heads.

    A job's matrices have one row for each query head of each of its tokens. With two query heads
    (a and b) to a key head, the rows are:

        3 tokens, 1 key head     token 0 a, token 0 b, token 1 a, token 1 b, token 2 a, token 2 b
        1 token, 3 key heads     head 0 a,  head 0 b,  head 1 a,  head 1 b,  head 2 a,  head 2 b

    As `tokens` or `heads` is 1, the rows are in order by token and by key head at once.
    """

    table: Pointer  # the sequence's block table
    first_token: int  # a row of q
    tokens: int
    first_head: int  # a key head
    heads: int
    length: int  # how many keys its last token sees


class Pools(NamedTuple):
    # Both have the shape (blocks, block_size, G, D). The order of the axes in memory differs.
    keys: Array
    values: Array


class Scratch(NamedTuple):
    """A thread's working memory."""

    scores: Array  # (rows, keys)
    rows: Array  # (rows, D): the queries, and later the results
    totals: Array  # (rows,): softmax's denominators
    keys: Array  # (D, SPAN): keys that had to be transposed


@helper
def _submatrix(matrix: Matrix, row: int, column: int) -> Matrix:
    """matrix[row:, column:]"""
    return Matrix(shift(matrix.start, row * matrix.stride + column), matrix.stride)


@helper
def _multiply_column(c: Matrix, a: Matrix, b: Matrix, rows: int, depth: int, add: bool) -> None:
    """For an odd block size or head size, which leaves too few columns for a vector."""
    for r in range(rows):
        total = c.start[r * c.stride] if add else np.float32(0)
        for k in range(depth):
            total += a.start[r * a.stride + k] * widen(b.start[k * b.stride])
        c.start[r * c.stride] = total


@helper
def _multiply(
    c: Matrix, a: Matrix, b: Matrix, next_b: Pointer, shape: tuple[int, int, int], add: bool
) -> None:
    """c = a @ b, or c += a @ b, of any shape. `next_b`, the next call's b, is prefetched."""
    rows, depth, columns = shape
    for row in range(0, rows, ROWS):
        height = min(ROWS, rows - row)
        left = _submatrix(a, row, 0)
        column = 0
        while column < columns:  # take two vectors of columns, or one vector, or one column
            out = _submatrix(c, row, column)
            right = _submatrix(b, 0, column)
            width = 2 * LANES if columns - column >= 2 * LANES else LANES
            if b.stride == columns:  # b is contiguous, so prefetch it in the order of addresses
                ahead = Matrix(shift(next_b, column * depth), width)
            else:
                ahead = Matrix(shift(next_b, column), b.stride)
            if width > LANES:
                wide_tile(out, left, right, ahead, height, depth, add)
            elif width <= columns - column:
                narrow_tile(out, left, right, ahead, height, depth, add)
            else:
                width = 1
                _multiply_column(out, left, right, height, depth, add)
            column += width


@helper
def _locate(pool: Array, job: Job, head: int, position: int) -> Pointer:
    """Translate a position through the block table, for one of the job's key heads."""
    block_size = pool.shape[1]
    block = job.table[position // block_size]
    slot: Pointer = address_of(pool, (block, position % block_size, job.first_head + head, 0))
    return slot


@helper
def _span(pool: Array, position: int) -> int:
    """How many slots can be read in one go from this position on."""
    block_size: int = pool.shape[1]
    return min(SPAN, block_size - position % block_size)


@helper
def _transpose_keys(target: Array, keys: Matrix, next_keys: Pointer, slots: int) -> None:
    """The naive script's slab stores keys as (slots, D). Copy a few as (D, slots), like a pool."""
    for slot in range(slots):
        for d in range(0, len(target), 16):  # 16 float32s are a cache line
            prefetch(shift(next_keys, slot * keys.stride + d))
        for d in range(len(target)):
            target[d, slot] = keys.start[slot * keys.stride + d]


@helper
def _score(scores: Array, q: Array, pools: Pools, job: Job, spare: Array) -> None:
    """scores = q @ keys.T. Columns past the job's length get garbage, which is never used.

    `spare` is working memory for keys that have to be transposed first.
    """
    rows = len(q) // job.heads
    dim = q.shape[1]
    slot_stride = pools.keys.strides[1] // pools.keys.itemsize
    dim_stride = pools.keys.strides[3] // pools.keys.itemsize
    is_naive_slab = slot_stride != 1
    position = 0
    while position < job.length:
        span = _span(pools.keys, position)
        later = position + SPAN  # about where the next pass reads, which is prefetched
        for head in range(job.heads):
            keys = Matrix(_locate(pools.keys, job, head, position), dim_stride)
            if later < job.length:
                ahead = _locate(pools.keys, job, head, later - later % SPAN)
            else:  # once the keys run out, the first values are needed next
                ahead = _locate(pools.values, job, head, 0)
            if is_naive_slab:
                slots = min(span, job.length - position)
                _transpose_keys(spare, Matrix(keys.start, slot_stride), ahead, slots)
                keys = Matrix(address_of(spare, (0, 0)), spare.shape[1])
                ahead = keys.start
            target = Matrix(address_of(scores, (head * rows, position)), scores.shape[1])
            queries = Matrix(address_of(q, (head * rows, 0)), dim)
            _multiply(target, queries, keys, ahead, (rows, dim, span), False)
        position += span


@helper
def _softmax(scores: Pointer, visible: int, length: int) -> np.float32:
    """Softmax over the first `visible` scores, in place, and 0 for the rest up to `length`.

    It leaves out the division, and returns the sum to divide by.
    """
    padded = (visible + SPAN - 1) // SPAN * SPAN  # so that each loop runs on whole vectors
    for i in range(visible, padded):
        scores[i] = np.float32(-1e30)
    top = scores[0]
    for i in range(padded):
        top = maximum(top, scores[i])
    total = np.float32(0)
    for i in range(padded):
        scores[i] = exp(scores[i] - top)
        total += scores[i]
    for i in range(visible, length):
        scores[i] = 0
    return total


@helper
def _sum_values(out: Array, weights: Array, pool: Array, job: Job) -> None:
    """out = weights @ values. No slot past the job's length is read, as it may hold NaN."""
    rows = len(out) // job.heads
    dim = out.shape[1]
    slot_stride = pool.strides[1] // pool.itemsize
    position = 0
    while position < job.length:
        span = min(_span(pool, position), job.length - position)
        # Where the next pass reads. The last pass has nothing more to prefetch.
        later = position + SPAN if position + SPAN < job.length else position
        for head in range(job.heads):
            target = Matrix(address_of(out, (head * rows, 0)), dim)
            left = Matrix(address_of(weights, (head * rows, position)), weights.shape[1])
            values = Matrix(_locate(pool, job, head, position), slot_stride)
            ahead = _locate(pool, job, head, later)
            _multiply(target, left, values, ahead, (rows, span, dim), position > 0)
        position += span


@helper
def _rescale(scores: Array, scales: Array, job: Job) -> None:
    """Multiply each token's column of `scores` by that token's scale, for an int8 pool.

    This is cheaper than scaling the token's key or value.
    """
    rows = len(scores) // job.heads
    position = 0
    while position < job.length:
        span = _span(scales, position)
        for head in range(job.heads):
            scale = _locate(scales, job, head, position)
            for row in range(head * rows, (head + 1) * rows):
                target = address_of(scores, (row, position))
                for slot in range(span):
                    target[slot] *= scale[slot]
        position += span


@helper
def _head_of_row(heads: Array, job: Job, group: int, row: int) -> Pointer:
    """Where a row of the job lies in q, or in the output. `group` query heads share a key head."""
    width = job.heads * group
    token = job.first_token + row // width
    head: Pointer = address_of(heads, (token, job.first_head * group + row % width, 0))
    return head


@helper
def run_job(
    out: Array, q: Array, pools: Pools, scales: Array | None, job: Job, scratch: Scratch
) -> None:
    """Write the job's rows of `out`. `scales` is for 8-bit pools: the keys', then the values'."""
    _, _, kv_heads, dim = pools.keys.shape
    group = q.shape[1] // kv_heads
    count = job.tokens * job.heads * group
    scores = scratch.scores[:count]
    rows = scratch.rows[:count]

    factor = np.float32(1 / np.sqrt(dim))
    for row in range(count):
        query = _head_of_row(q, job, group, row)
        for d in range(dim):
            rows[row, d] = query[d] * factor
    _score(scores, rows, pools, job, scratch.keys)
    if scales is not None:
        _rescale(scores, scales[0], job)

    for row in range(count):
        later_tokens = job.tokens - 1 - row // (job.heads * group)  # which this one must not see
        scratch.totals[row] = _softmax(
            address_of(scores, (row, 0)), job.length - later_tokens, job.length
        )

    if scales is not None:
        _rescale(scores, scales[1], job)
    _sum_values(rows, scores, pools.values, job)
    for row in range(count):
        result = _head_of_row(out, job, group, row)
        total = scratch.totals[row]
        for d in range(dim):
            result[d] = rows[row, d] / total
