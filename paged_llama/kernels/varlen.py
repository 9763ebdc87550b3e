"""`--attention varlen`: the copy of flash-attn's paged kernel that is part of torch 2.13 and later.

It needs no build of the flash-attn package. "varlen" is short for variable-length sequences.
"""

from torch import Tensor
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn

# A window is how many keys a query sees before and after its own position. -1 means all of them.
CAUSAL = (-1, 0)
UNMASKED = (-1, -1)
BLOCK_MULTIPLE = 256  # the paged kernel takes only block sizes that are multiples of this


def attention(
    q: Tensor, k_pool: Tensor, v_pool: Tensor, tables: Tensor, q_starts: Tensor, k_starts: Tensor
) -> Tensor:
    """`Kernel` in attention.py describes the arguments and their shapes."""
    num_seqs, table_width = tables.shape
    block_size = k_pool.shape[1]
    k_lens = k_starts.diff()

    # The kernel takes the longest query and key lengths as Python ints. Reading the true values
    # would synchronize with the GPU, so pass upper bounds that follow from the shapes.
    max_q = len(q) - (num_seqs - 1)  # every other sequence has at least one new token
    max_k = table_width * block_size

    # With one new token for each sequence, a causal mask would hide nothing. Without a mask, torch
    # packs the query heads that share a key head into one tile, and loads each key only once.
    window = UNMASKED if max_q == 1 else CAUSAL

    block_table: Tensor | None = tables
    if block_size % BLOCK_MULTIPLE != 0:
        # Only the naive script gets here. Its "blocks" are the rows of its slab, which the paged
        # kernel would refuse. A row is contiguous, so pass each row's first slot and no table.
        block_table = None
        k_pool = k_pool.flatten(0, 1)
        v_pool = v_pool.flatten(0, 1)
        k_starts = functional.pad(tables[:, 0] * block_size, (0, 1), value=len(k_pool))

    out = varlen_attn(
        q,
        k_pool,
        v_pool,
        q_starts,
        k_starts,
        max_q,
        max_k,
        window_size=window,
        enable_gqa=True,  # there may be fewer key heads than query heads
        seqused_k=k_lens,
        block_table=block_table,
        # With more splits, the sequences of a small batch overwrite one another's results:
        # https://github.com/pytorch/pytorch/issues/194167
        num_splits=1,
    )
    assert isinstance(out, Tensor)
    return out
