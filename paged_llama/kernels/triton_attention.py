"""Paged attention in Triton, for a CUDA GPU and blocks of any size.

The algorithm is the online softmax that blockwise.py explains. Here one launch serves the whole
batch, prefills and decodes alike, and the scores are never written to GPU memory. In addition:

- Each key's address is looked up in the block table as the key is loaded. A tile of keys may
  therefore span several blocks, so the blocks can be small. flash-attn does not allow that.
- One program (a thread block) takes ROWS queries that share a key head, and loads each key once for
  all of them. A row is one query head of one token. With 4 query heads to a key head:

      row      0 1 2 3 4 5 6 7 8 9 ...
      token    0 0 0 0 1 1 1 1 2 2
      head     0 1 2 3 0 1 2 3 0 1

These rows are cut into tiles of ROWS. The launch has a program for each tile and key head.
Read `attention` first, at the end of the file.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

ROWS = 16  # the fewest that a tensor core multiplies; a decoding sequence fills only a few
TILE_BYTES = 16_384  # a tile of keys and one of values must fit in any GPU's shared memory
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # TRITON_INTERPRET=1, for the tests


@triton.jit  # type: ignore[untyped-decorator]
def _dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # the interpreter multiplies bfloat16's bits as if they were integers
        a = a.to(tl.float32)
        b = b.to(tl.float32)
    return tl.dot(a, b, input_precision="ieee")  # the default, TF32, drops 13 of float32's bits


@triton.jit  # type: ignore[untyped-decorator]
def _first_tile(
    cu_seqlens_q: tl.tensor, seq: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    """The index of a sequence's first tile.

    No tile serves two sequences, so a sequence with r rows needs up to r // ROWS + 1 tiles. The
    `+ seq` below provides that one spare tile for each earlier sequence.
    """
    rows_before = tl.load(cu_seqlens_q + seq) * GROUP
    return rows_before // ROWS + seq


@triton.jit  # type: ignore[untyped-decorator]
def _find_sequence(
    cu_seqlens_q: tl.tensor,
    num_seqs: tl.tensor,
    tile: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """The sequence that owns a tile, by binary search.

    The search runs on the GPU, because the CPU would have to synchronize to read the lengths.
    """
    low = tl.zeros_like(num_seqs)
    high = num_seqs
    while high - low > 1:
        middle = (low + high) // 2
        is_at_or_before = _first_tile(cu_seqlens_q, middle, GROUP, ROWS) <= tile
        low = tl.where(is_at_or_before, middle, low)
        high = tl.where(is_at_or_before, high, middle)
    return low


# Triton compiles a kernel anew when an integer argument becomes 1 or a multiple of 16, or when a
# pointer's alignment changes. That is switched off for the arguments that differ between steps.
@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["num_seqs", "table_width", "block_size"],
    do_not_specialize_on_alignment=["tables", "cu_seqlens_q", "cu_seqlens_k"],
)
def _attend(
    out: tl.tensor,
    q: tl.tensor,
    k_pool: tl.tensor,
    v_pool: tl.tensor,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    tables: tl.tensor,
    cu_seqlens_q: tl.tensor,
    cu_seqlens_k: tl.tensor,
    num_seqs: tl.tensor,
    table_width: tl.tensor,
    block_size: tl.tensor,
    HEADS: tl.constexpr,  # query heads
    GROUP: tl.constexpr,  # query heads to a key head
    DIM: tl.constexpr,  # the head size
    WIDTH: tl.constexpr,  # DIM, rounded up to a power of two, as Triton's tensors require
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,  # how many keys one iteration of the loop loads
) -> None:
    # Offsets are computed in 64 bits, as a pool can hold more than 2**31 numbers.
    tile = tl.program_id(0)
    kv_head = tl.program_id(1).to(tl.int64)

    # 1. Find this tile's sequence.
    seq = _find_sequence(cu_seqlens_q, num_seqs, tile, GROUP, ROWS)
    q_start = tl.load(cu_seqlens_q + seq)
    q_len = tl.load(cu_seqlens_q + seq + 1) - q_start
    k_len = tl.load(cu_seqlens_k + seq + 1) - tl.load(cu_seqlens_k + seq)
    first_row = (tile - _first_tile(cu_seqlens_q, seq, GROUP, ROWS)) * ROWS
    if first_row >= q_len * GROUP:
        return  # a spare tile that was not needed

    # 2. Load its queries. The rows after the last token and the columns after DIM are padding.
    row = first_row + tl.arange(0, ROWS)
    column = tl.arange(0, WIDTH).to(tl.int64)
    token = row // GROUP
    head = kv_head * GROUP + row % GROUP
    row_offsets = ((q_start + token).to(tl.int64) * HEADS + head) * DIM
    q_offsets = row_offsets[:, None] + column[None, :]
    q_mask = (token < q_len)[:, None] & (column < DIM)[None, :]
    queries = tl.load(q + q_offsets, mask=q_mask, other=0.0)  # (ROWS, WIDTH)
    q_position = k_len - q_len + token  # the queries are the sequence's last tokens
    end = tl.minimum(tl.max(q_position) + 1, k_len)  # no row of this tile sees a later key

    # 3. Loop over the keys, with the online softmax of blockwise.py.
    table = tables + seq.to(tl.int64) * table_width
    k_head = k_pool + kv_head * k_strides[2] + column[None, :] * k_strides[3]
    v_head = v_pool + kv_head * v_strides[2] + column[None, :] * v_strides[3]
    top = tl.full([ROWS], float("-inf"), tl.float32)  # the largest score so far
    total = tl.zeros([ROWS], tl.float32)  # the sum of exp(score - top)
    mixed = tl.zeros([ROWS, WIDTH], tl.float32)  # the sum of exp(score - top) * value
    start = 0
    while start < end:  # not `for`, which Triton 3.6 cannot interpret under NumPy 2.4
        # Translate each key's position to its slot, as the paged script's `translate` does.
        k_position = start + tl.arange(0, KEYS)
        in_range = k_position < end
        block = tl.load(table + k_position // block_size, mask=in_range, other=0).to(tl.int64)
        offset = (k_position % block_size).to(tl.int64)
        k_offsets = block * k_strides[0] + offset * k_strides[1]
        v_offsets = block * v_strides[0] + offset * v_strides[1]

        # Unwritten slots are never loaded. They may hold NaN, and 0 * NaN is NaN.
        kv_mask = in_range[:, None] & (column < DIM)[None, :]
        k = tl.load(k_head + k_offsets[:, None], mask=kv_mask, other=0.0)  # (KEYS, WIDTH)
        v = tl.load(v_head + v_offsets[:, None], mask=kv_mask, other=0.0)

        scores = _dot(queries, tl.trans(k)) * DIM**-0.5  # (ROWS, KEYS)
        scores = tl.where(k_position[None, :] <= q_position[:, None], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))  # finite, as every query sees key 0
        weights = tl.exp(scores - new_top[:, None])
        shrink = tl.exp(top - new_top)
        total = total * shrink + tl.sum(weights, 1)
        mixed = mixed * shrink[:, None] + _dot(weights.to(v.dtype), v)
        top = new_top
        start += KEYS

    tl.store(out + q_offsets, (mixed / total[:, None]).to(queries.dtype), mask=q_mask)


def _is_before_ampere() -> bool:
    if INTERPRETED:
        return False
    return triton.runtime.driver.active.get_current_target().arch in (70, 75)


def attention(
    q: Tensor, k_pool: Tensor, v_pool: Tensor, tables: Tensor, q_starts: Tensor, k_starts: Tensor
) -> Tensor:
    """Launch the kernel. `Kernel` in attention.py describes the arguments and their shapes.

    This function reads only shapes, never values, so the CPU does not wait for the GPU.
    """
    tokens, heads, dim = q.shape
    _, block_size, kv_heads, _ = k_pool.shape
    num_seqs, table_width = tables.shape
    group = heads // kv_heads
    width = max(16, triton.next_power_of_2(dim))
    num_tiles = tokens * group // ROWS + num_seqs  # with a spare one for each sequence

    if _is_before_ampere():
        # Triton uses no tensor cores on these GPUs. Smaller tiles and more warps give each thread
        # fewer values to hold, so that its registers do not spill to memory.
        keys_per_tile = 16
        num_warps = 8
    else:
        keys_that_fit = TILE_BYTES // (width * q.itemsize)
        keys_per_tile = min(max(keys_that_fit, 16), 64)
        num_warps = 4

    out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
    _attend[num_tiles, kv_heads](
        out,
        q.contiguous(),
        k_pool,
        v_pool,
        k_pool.stride(),
        v_pool.stride(),
        tables.contiguous(),
        q_starts.contiguous(),
        k_starts.contiguous(),
        num_seqs,
        table_width,
        block_size,
        HEADS=heads,
        GROUP=group,
        DIM=dim,
        WIDTH=width,
        ROWS=ROWS,
        KEYS=keys_per_tile,
        num_warps=num_warps,
        enable_fp_fusion=True,  # the default so far; Triton 3.9 warns unless it is stated
    )
    return out
