"""flash-attn's paged kernel as torch ships it, from torch 2.13 on, so there is nothing to build."""

from torch import Tensor
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn

# A window is how many keys a query sees before and after its own position. -1 means all of them.
CAUSAL = (-1, 0)
UNMASKED = (-1, -1)
BLOCK_MULTIPLE = 256


def attention(
    q: Tensor, k_pool: Tensor, v_pool: Tensor, tables: Tensor, q_starts: Tensor, k_starts: Tensor
) -> Tensor:
    """q is (T, H, D), a pool is (blocks, block_size, G, D), and `tables` has a row a sequence."""
    num_seqs, table_width = tables.shape
    block_size = k_pool.shape[1]
    k_lens = k_starts.diff()

    # The kernel wants the longest lengths. Reading them would mean waiting for the GPU, so it gets
    # upper bounds that follow from the shapes.
    max_q = len(q) - (num_seqs - 1)  # every other sequence has at least one new token
    max_k = table_width * block_size

    # A sequence's only new token has no later ones to hide. Without a mask, torch packs the query
    # heads that share a key head into one tile, and so loads each key once for all of them.
    window = UNMASKED if max_q == 1 else CAUSAL

    block_table: Tensor | None = tables
    if block_size % BLOCK_MULTIPLE != 0:
        # These "blocks" are the rows of the naive slab, of a size that the paged kernel refuses.
        # A row is contiguous, so the kernel needs no table, only the slot at which each starts.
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
