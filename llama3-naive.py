"""Llama 3 batch decoding with a preallocated KV cache.      7 requests: python llama3-naive.py 7

To choose the next token, attention reads a key and a value for every earlier token. They are
kept in the KV cache, and nobody knows beforehand how long an answer will be. So each request
gets a row of one big slab, long enough for the longest sequence allowed:

    request 0   | The sky is blue _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ ... 8,192 slots |
    request 1   | Hello _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ ... 8,192 slots |

An eighth row does not fit in 3 GB, though the seven are nearly empty. llama3-paged.py is the cure.

A `Run` holds the model, the options and the requests.
Shapes: T tokens in this step, S sequences, H query heads, G key/value heads, D head size.
"""

from paged_llama import cli

if __name__ == "__main__":
    cli.check_arguments("naive")  # answers --help before the slow import of torch

from collections.abc import Iterator

import torch
from torch import Tensor

from paged_llama import kernels, sampling
from paged_llama.errors import OutOfMemory
from paged_llama.model import Attend, Model
from paged_llama.request import Request
from paged_llama.run import Run
from paged_llama.sizes import format_size

# ---- Llama 3: the same in both scripts. On a CPU, @fusable swaps in a faster version. ----------


@kernels.fusable
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


@kernels.fusable
def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, dim=-1)  # each pair (a, b) turns by an angle that tells its position
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)


@kernels.fusable
def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


def forward(model: Model, ids: Tensor, positions: Tensor, last: Tensor, attend: Attend) -> Tensor:
    """Logits for the tokens at the indices `last`. Only `attend` looks at other tokens."""
    c = model.config
    x = model.embed(ids)  # (T, dim)
    angles = positions[:, None, None] * model.rope_frequencies  # (T, 1, D/2)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    for index, layer in enumerate(model.layers):
        qkv = layer.qkv(rms_norm(x, layer.attention_norm, c.eps)).view(len(ids), -1, c.head_dim)
        q, k, v = qkv.split_with_sizes([c.heads, c.kv_heads, c.kv_heads], dim=1)
        x = x + layer.out(attend(index, rope(q, cos, sin), rope(k, cos, sin), v).flatten(1))
        x = x + layer.down(swiglu(layer.gate_up(rms_norm(x, layer.mlp_norm, c.eps))))
    return model.head(rms_norm(x[last], model.norm, c.eps))


# ---- The slab ----------------------------------------------------------------------------------

PREFILL_CHUNK = 1024  # a long prompt goes through the model in pieces, to bound the activations


def allocate(run: Run, rows: int) -> Tensor:
    """Keys and values for whole-length sequences: (2, layers, rows, max_seq_len, G, D)."""
    c, each = run.config, run.max_seq_len * run.kv_bytes_per_token
    if rows * each <= run.kv_memory or not run.kv_memory_binds:  # a GPU with no budget just tries
        try:
            return run.empty(2, c.layers, rows, run.max_seq_len, c.kv_heads, c.head_dim)
        except torch.OutOfMemoryError:
            pass  # the card itself has said no
    raise OutOfMemory(
        f"{rows} x {run.max_seq_len:,} tokens x {run.kv_bytes_per_token:,} bytes = "
        f"{format_size(rows * each)} of KV cache, but there is {format_size(run.kv_memory)}, "
        f"so {run.kv_memory // each} requests fit. llama3-paged.py takes memory as it is needed."
    )


def flash_attention(q: Tensor, k: Tensor, v: Tensor, rows: Tensor, lengths: Tensor) -> Tensor:
    """q[i], which is (new tokens, H, D), reads the first lengths[i] slots of row rows[i]."""
    from flash_attn import flash_attn_with_kvcache

    out: Tensor = flash_attn_with_kvcache(
        q, k, v, cache_seqlens=lengths, cache_batch_idx=rows, causal=True
    )
    return out


def compute(run: Run, slab: Tensor, new: dict[int, list[int]], cached: list[int]) -> Tensor:
    """One forward pass over each row's new tokens, equally many in each. Returns (S, vocab)."""
    attention = kernels.slab_attention(run.attention, flash_attention)
    ids = kernels.padded(list(new.values()), slab.device)  # (S, new tokens)
    rows = kernels.int32(list(new), slab.device)
    starts = kernels.int32([cached[row] for row in new], slab.device)
    positions = starts[:, None] + torch.arange(ids.shape[1], device=slab.device)
    slots, lengths = (rows[:, None], positions), starts + ids.shape[1]

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = slab[:, layer]  # (rows, max_seq_len, G, D); k and v are (S * new, G, D)
        keys[slots] = k.unflatten(0, ids.shape)  # no table: a token's position is its address
        values[slots] = v.unflatten(0, ids.shape)
        return attention(q.unflatten(0, ids.shape), keys, values, rows, lengths).flatten(0, 1)

    last = torch.arange(ids.numel(), device=slab.device).view_as(ids)[:, -1]
    return forward(run.model, ids.flatten(), positions.flatten(), last, attend)


# ---- The decoding loop -------------------------------------------------------------------------


def decode(run: Run, slab: Tensor, requests: list[Request]) -> Iterator[list[int]]:
    """A static batch: none joins, and every row stays reserved until the last answer is done.

    Pauses after each step, and tells whoever is watching how many tokens each row holds.
    """
    tokens = {row: list(request.prompt) for row, request in enumerate(requests)}  # unfinished
    streams = [request.random_stream(0) for request in requests]
    cached = [0] * len(requests)
    while tokens:
        prefill = [row for row in tokens if cached[row] < len(requests[row].prompt)]
        rows = prefill[:1] or list(tokens)  # prefill one prompt, or else decode every live row
        new = {row: tokens[row][cached[row] :][:PREFILL_CHUNK] for row in rows}
        logits = compute(run, slab, new, cached)
        for row in new:
            cached[row] += len(new[row])
        held = len(requests) * run.max_seq_len
        run.stats.record(len(requests), held, empty=held - sum(cached))

        # Each row that is through its prompt, and its index in the logits.
        ready = {row: i for i, row in enumerate(new) if cached[row] == len(tokens[row])}
        askers = [(i, requests[row], streams[row]) for row, i in ready.items()]
        for row, token in zip(ready, sampling.choose(logits, askers), strict=True):
            tokens[row].append(token)
            if requests[row].finish_if_done(0, tokens[row], run.stats.steps):
                del tokens[row]
        yield cached


def generate(run: Run) -> Iterator[list[int]]:
    requests = [request for request in run.requests if not request.error]
    return decode(run, allocate(run, len(requests)), requests)


if __name__ == "__main__":
    cli.main("naive", generate)
