"""Llama 3 batch decoding with a preallocated KV cache.  Try it: python llama3-naive.py 7

To choose the next token, attention reads a key and a value for every earlier token.
They are kept in the KV cache, one slot to a token. Nobody knows how long an answer will
be, so each request gets a row of one big slab, with slots for the longest allowed:

    request 0   | The sky is blue _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ ... 8,192 slots |
    request 1   | Hello _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ ... 8,192 slots |

Seven rows fill 3 GB, though they are nearly empty. llama3-paged.py is the cure.
Shapes: T new tokens in a step, H query heads, G key/value heads, D head size.
"""

if __name__ == "__main__":  # answer --help before the slow import of torch
    from paged_llama import cli

    cli.check_arguments("naive")

from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor

from paged_llama import kernels, sampling
from paged_llama.model import Attend, Model
from paged_llama.request import Request  # a prompt, how to answer it, and its answers
from paged_llama.run import Run  # a loaded model, a memory budget and the requests

# ---- Llama 3: the same in both scripts -----------------------------------------------


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return weight * torch.rms_norm(x, weight.shape, eps=eps)  # x / sqrt(mean(x^2) + eps)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, dim=-1)  # each pair (a, b) rotates by an angle set by its position
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


def forward(model: Model, ids: Tensor, positions: Tensor, last: Tensor, attend: Attend) -> Tensor:
    """Logits for the tokens at the indices `last`. Only `attend` uses the KV cache."""
    c = model.config
    x = model.embed(ids)  # (T, dim)
    angles = positions[:, None, None] * model.rope_frequencies  # (T, 1, D/2)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    for index, layer in enumerate(model.layers):
        qkv = layer.qkv(rms_norm(x, layer.attention_norm, c.eps))  # wq, wk, wv stacked
        heads = qkv.view(-1, c.heads + 2 * c.kv_heads, c.head_dim)  # (T, H + G + G, D)
        qk, v = heads.split_with_sizes([c.heads + c.kv_heads, c.kv_heads], dim=1)
        q, k = rope(qk, cos, sin).split_with_sizes([c.heads, c.kv_heads], dim=1)
        x = x + layer.out(attend(index, q, k, v).flatten(1))
        x = x + layer.down(swiglu(layer.gate_up(rms_norm(x, layer.mlp_norm, c.eps))))
    return model.head(rms_norm(x[last], model.norm, c.eps))


# ---- 1. The slab: where a token's key and value are kept -----------------------------


def torch_attention(q: Tensor, k: Tensor, v: Tensor, rows: Tensor, lengths: Tensor) -> Tensor:
    """q[i], which is (new tokens, H, D), reads the first lengths[i] slots of rows[i]."""
    out = []
    for query, row, length in zip(q, rows.tolist(), lengths.tolist(), strict=True):
        out.append(kernels.causal_attention(query, k[row, :length], v[row, :length]))
    return torch.stack(out)


def flash_attention(q: Tensor, k: Tensor, v: Tensor, rows: Tensor, lengths: Tensor) -> Tensor:
    """The same on a GPU."""
    from flash_attn import flash_attn_with_kvcache

    out: Tensor = flash_attn_with_kvcache(
        q, k, v, cache_seqlens=lengths, cache_batch_idx=rows, causal=True
    )
    return out


def allocate(run: Run, rows: int) -> Tensor:
    """The keys and the values, with a whole row for each request in each layer."""
    c = run.config
    shape = 2, c.layers, rows, run.max_seq_len, c.kv_heads, c.head_dim
    needed = rows * run.max_seq_len * run.kv_bytes_per_token
    if needed <= run.kv_memory or run.kv_memory_is_estimate:  # with no budget, a GPU tries
        with suppress(torch.OutOfMemoryError):
            return torch.empty(shape, dtype=run.dtype, device=run.device)
    raise run.no_room_for(rows)


def compute(run: Run, slab: Tensor, new: dict[int, list[int]], cached: list[int]) -> Tensor:
    """One forward pass over equally many new tokens in each row. Returns the logits."""
    # --attention torch or flash runs a function above. The default on a CPU is ours.
    attention = kernels.slab_attention(run.attention, torch_attention, flash_attention)
    ids = kernels.padded(list(new.values()), slab.device)  # (rows, new tokens)
    rows = kernels.int32(list(new), slab.device)
    starts = kernels.int32([cached[row] for row in new], slab.device)
    count, lengths = ids.shape[1], starts + ids.shape[1]
    positions = (starts[:, None] + torch.arange(count, device=slab.device)).flatten()
    slots = rows.repeat_interleave(count).long(), positions  # no table to look in

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = slab[0, layer], slab[1, layer]
        keys[slots] = k
        values[slots] = v
        return attention(q.unflatten(0, ids.shape), keys, values, rows, lengths).view_as(q)

    last = torch.arange(count - 1, ids.numel(), count, device=slab.device)
    return forward(run.model, ids.flatten(), positions, last, attend)


# ---- 2. Scheduling: a static batch, whose rows stay reserved until all are done ------

PREFILL_CHUNK = 1024  # a long prompt is computed in pieces, to bound the activations


def decode(run: Run, slab: Tensor, requests: list[Request]) -> Iterator[list[int]]:
    """Run until every request is answered, pausing after each step for any onlooker."""
    tokens = {row: list(request.prompt) for row, request in enumerate(requests)}
    streams = [request.random_stream(0) for request in requests]
    cached = [0] * len(requests)  # how many of each row's tokens are in the cache
    while tokens:
        # 1. Choose the batch: prefill one prompt, or else decode every unfinished row.
        prefill = [row for row in tokens if cached[row] < len(requests[row].prompt)]
        new = {row: tokens[row][cached[row] :][:PREFILL_CHUNK] for row in prefill[:1] or tokens}
        logits = compute(run, slab, new, cached)  # 2. run the model, which fills slots
        for row in new:
            cached[row] += len(new[row])
        held = len(requests) * run.max_seq_len
        run.stats.record(len(requests), held, empty=held - sum(cached))
        # 3. Choose the next token of each row that is through its prompt.
        ready = {row: i for i, row in enumerate(new) if cached[row] == len(tokens[row])}
        draws = [(i, requests[row], streams[row]) for row, i in ready.items()]
        for row, token in zip(ready, sampling.choose(logits, draws), strict=True):
            tokens[row].append(token)
            if requests[row].finish_if_done(0, tokens[row], run.stats.steps):
                del tokens[row]
        yield cached


# ---- Running it ----------------------------------------------------------------------


def generate(run: Run) -> Iterator[list[int]]:
    requests = [request for request in run.requests if not request.error]
    return decode(run, allocate(run, len(requests)), requests)


if __name__ == "__main__":
    cli.main("naive", generate)
