"""A strict stand-in for flash-attn's compiled module, to put under its real Python package.

It raises wherever flash-attn 2.8.3's C++ does, and also where the real kernel would read the wrong
memory without a word. That checks our side of the call. It says nothing about the kernel.
"""

from collections import Counter

import torch

from support.attention_cases import plain_attention

calls = Counter()


def require(condition, message):
    if not condition:
        raise RuntimeError(message)


def _check_operands(q, k, v):
    require(
        q.dtype in (torch.float16, torch.bfloat16),
        "FlashAttention only support fp16 and bf16 data type",
    )
    require(q.dtype == k.dtype == v.dtype, "query, key and value must have the same dtype")
    require(q.device == k.device == v.device, "query, key and value must be on one device")
    require(q.stride(-1) == k.stride(-1) == v.stride(-1) == 1, "last dimension must be contiguous")
    require(k.dim() == 4 and k.shape == v.shape, "caches must be (blocks, slots, heads, size)")
    require(q.shape[-1] == k.shape[-1] <= 256, "head dimension must be at most 256")
    require(q.shape[-2] % k.shape[-2] == 0, "key/value heads must divide the query heads")


def _integers(name, tensor, shape, device):
    require(tensor.dtype == torch.int32, f"{name} must have dtype int32")
    require(tensor.device == device, f"{name} must be on the queries' device")
    require(tensor.shape == shape, f"{name} must have shape {shape}")
    require(tensor.stride(-1) == 1, f"{name} must be contiguous")
    return tensor.tolist()


def _attend(q, k, v, causal, scale):
    require(0 < len(q) <= len(k), "a sequence needs a query, and a key for each of its queries")
    require(not (k.isnan().any() or v.isnan().any()), "an unwritten slot was read")
    return plain_attention(q, k, v, causal, scale).to(q.dtype)


def varlen_fwd(
    q, k, v, out, cu_seqlens_q, cu_seqlens_k, seqused_k, leftpad_k, block_table, alibi_slopes,
    max_q, max_k, dropout, scale, zero_tensors, causal, left, right, softcap, softmax, generator,
):  # fmt: skip
    calls["varlen_fwd"] += 1
    unused = (out, seqused_k, leftpad_k, alibi_slopes, generator)
    require(all(x is None for x in unused), "not imitated")
    require((dropout, left, right, softcap, softmax) == (0, -1, -1, 0, False), "not imitated")
    require(block_table is not None, "a 4-dimensional cache needs a block table")
    _check_operands(q, k, v)
    require(q.dim() == 3 and q.shape[2] % 8 == 0, "q must be (tokens, heads, a multiple of 8)")
    require(k.shape[1] % 256 == 0, "Paged KV cache block size must be divisible by 256")
    count = cu_seqlens_q.numel() - 1
    require(count > 0, "batch size must be positive")
    q_starts = _integers("cu_seqlens_q", cu_seqlens_q, (count + 1,), q.device)
    k_starts = _integers("cu_seqlens_k", cu_seqlens_k, (count + 1,), q.device)
    tables = _integers("block_table", block_table, (count, block_table.shape[-1]), q.device)
    require(q_starts[0] == k_starts[0] == 0, "running totals must start at 0")
    require(q_starts[-1] == len(q), "cu_seqlens_q must cover q")

    answers = []
    for index, table in enumerate(tables):
        queries = q[q_starts[index] : q_starts[index + 1]]
        length = k_starts[index + 1] - k_starts[index]
        require(len(queries) <= max_q and length <= max_k, "a max_seqlen is too small")
        require(length <= len(table) * k.shape[1], "a length is beyond its table")
        table = table[: -(-length // k.shape[1])]
        require(all(0 <= block < len(k) for block in table), "a block id is out of range")
        keys, values = (torch.cat([pool[block] for block in table])[:length] for pool in (k, v))
        answers.append(_attend(queries, keys, values, causal, scale))
    return torch.cat(answers), torch.empty(q.shape[1], len(q)), torch.empty(0), torch.empty(2)


def fwd_kvcache(
    q, k, v, new_k, new_v, seqlens, cos, sin, batch_idx, leftpad, block_table, alibi_slopes,
    out, scale, causal, left, right, softcap, interleaved, num_splits,
):  # fmt: skip
    calls["fwd_kvcache"] += 1
    unused = (new_k, new_v, cos, sin, leftpad, block_table, alibi_slopes, out)
    require(all(x is None for x in unused), "not imitated")
    require((left, right, softcap) == (-1, -1, 0), "not imitated")
    _check_operands(q, k, v)
    require(q.dim() == 4 and len(q) > 0, "q must be (batch, tokens, heads, size), and not empty")
    rows, lengths = range(len(q)), [k.shape[1]] * len(q)
    if batch_idx is not None:
        rows = _integers("cache_batch_idx", batch_idx, (len(q),), q.device)
    if seqlens is not None:
        lengths = _integers("cache_seqlens", seqlens, (len(q),), q.device)
    require(all(0 <= row < len(k) for row in rows), "a row is out of range")
    require(max(lengths) <= k.shape[1], "a length is beyond its row")
    each = zip(q, rows, lengths, strict=True)
    answers = [_attend(query, k[row, :n], v[row, :n], causal, scale) for query, row, n in each]
    return torch.stack(answers), torch.empty(len(q), q.shape[2], q.shape[1])


def torch_varlen(
    q, k, v, cu_q, cu_k, max_q, max_k, causal, scale, window, gqa, seqused_k, table, num_splits,
):  # fmt: skip
    """torch 2.13's operator over the same kernel, with its fault (pytorch#194167)."""
    require((causal, list(window)) in [(True, [-1, 0]), (False, [-1, -1])] and gqa, "not imitated")
    calls["packed" if max_q == 1 and not causal else "unpacked"] += 1
    lengths = _integers("seqused_k", seqused_k, (len(cu_q) - 1,), q.device)
    if table is None:
        _check_operands(q, k[None], v[None])
        starts = _integers("cu_seq_k", cu_k, cu_q.shape, q.device)
        each = zip(q.split(cu_q.diff().tolist()), starts, lengths, strict=False)
        rows = [_attend(new, k[at:][:n], v[at:][:n], causal, scale) for new, at, n in each]
        out = torch.cat(rows)
    else:
        require(cu_k.diff().tolist() == lengths, "cu_seq_k and seqused_k disagree")
        middle = None, None, table, None, max_q, max_k, 0, scale, False, causal, -1, -1, 0
        out = varlen_fwd(q, k, v, None, cu_q, cu_k, *middle, False, None)[0]
    if num_splits != 1 and max_q == 1:  # every sequence overwrites the first
        out[0] = out[-1]
    return out, None, None
