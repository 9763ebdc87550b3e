# The lab. Search for "Stage N", and put your code in place of each `raise`.
#   Stage 1: one block, about 10 minutes
#   Stage 2: several blocks, about 20 minutes
#   Stage 3: causal, and part-filled, about 15 minutes
#   Stage 4: grouped queries, about 5 minutes
# All four stages are one function, `attend`, which grows. The guide has the arithmetic.
# Check it: python -m paged_llama lab DIR --kernel --check    (DIR is this folder)

"""PagedAttention itself, in plain torch: attention that holds one block of keys at a time.

    attention = sum(exp(score) * value) / sum(exp(score))        score = q . key / sqrt(D)

Both sums can be added up block by block, so the keys never have to lie side by side. But exp
overflows unless the largest score is subtracted first, and that is not known until the last block.
So subtract the largest so far, and rescale both sums when it grows. This is the online softmax.

This is written to be read. The fast kernels take the same steps, for many sequences at once.
Shapes: N new tokens of a sequence, H query heads, G key/value heads, D head size, B block size.
"""

import math

import torch
from torch import Tensor


def attend(q: Tensor, k_pool: Tensor, v_pool: Tensor, table: list[int], length: int) -> Tensor:
    """Stage 1. Attention for a sequence of `length` tokens, whose keys are in the pools.

    q is (N, H, D), and so is the result. A pool is (blocks, B, G, D). Change neither q
    nor the pools. The token at position p is in block `table[p // B]`, at offset `p % B`.
    To begin with, there is one query (N = 1), H = G, and the table is one full block.

    Scores can be in the hundreds, of either sign, and exp(89) is too much for float32.
    Two heads, or two queries, can have scores that are hundreds apart.

    Stage 2 adds: several full blocks. Hold one at a time: never put the keys, values
    or scores of all of them in one tensor, and never copy or convert a whole pool.
    You may carry the guide's `top`, `total` and `mixed` from block to block, or keep
    them for each block and combine them at the end.

    Stage 3 adds: row i of q is at position `length - N + i`, and sees only itself
    and those before it. The last block's empty slots may hold NaN, and 0 * NaN is
    NaN. The table may list more blocks than `length` needs.

    Stage 4 adds: H is a multiple of G, and query head h reads key/value head
    h // (H // G). Inputs may be in 16 bits: sum in float32, and return q's dtype.
    """
    raise NotImplementedError


def attention(
    q: Tensor, k_pool: Tensor, v_pool: Tensor, tables: Tensor, q_starts: Tensor, k_starts: Tensor
) -> Tensor:
    """Call `attend` for each sequence. `Kernel` in attention.py describes the arguments."""
    q_lens = q_starts.diff().tolist()
    k_lens = k_starts.diff().tolist()
    out = []
    for queries, table, length in zip(q.split(q_lens), tables.tolist(), k_lens, strict=True):
        out.append(attend(queries, k_pool, v_pool, table, length))
    return torch.cat(out)


if __name__ == "__main__":  # check the stages, then run as much as has passed
    from paged_llama.tools.lab import runner

    runner.kernel(__name__)
