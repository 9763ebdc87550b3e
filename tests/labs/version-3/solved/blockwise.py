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
    """q is (N, H, D): the last N of a sequence's `length` tokens. A pool is (blocks, B, G, D)."""
    new, heads, dim = q.shape
    _, block_size, kv_heads, _ = k_pool.shape
    group = heads // kv_heads  # this many query heads share a key/value head
    q_positions = torch.arange(length - new, length, device=q.device)
    top = torch.full((new, heads, 1), -math.inf, device=q.device)  # the largest score so far
    total = torch.zeros(new, heads, 1, device=q.device)  # the sum of exp(score - top)
    mixed = torch.zeros(new, heads, dim, device=q.device)  # the sum of exp(score - top) * value

    for start in range(0, length, block_size):
        # 1. Find the block. Leave out its empty slots: they may hold NaN, and 0 * NaN is NaN.
        block = table[start // block_size]
        filled = min(block_size, length - start)
        k = k_pool[block, :filled].float().repeat_interleave(group, dim=1)  # (filled, H, D)
        v = v_pool[block, :filled].float().repeat_interleave(group, dim=1)

        # 2. Score the block's keys. The causal mask hides the keys that come after each query.
        scores = torch.einsum("nhd,bhd->nhb", q.float(), k) / math.sqrt(dim)  # (N, H, filled)
        k_positions = torch.arange(start, start + filled, device=q.device)
        scores = scores.masked_fill(k_positions > q_positions[:, None, None], -math.inf)

        # 3. Rescale both sums to the new maximum, and add this block's terms. The maximum is
        # finite from the first block on, as every query sees key 0.
        new_top = torch.maximum(top, scores.amax(-1, keepdim=True))
        shrink = torch.exp(top - new_top)
        weights = torch.exp(scores - new_top)
        total = total * shrink + weights.sum(-1, keepdim=True)
        mixed = mixed * shrink + torch.einsum("nhb,bhd->nhd", weights, v)
        top = new_top

    return (mixed / total).to(q.dtype)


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
