"""Llama 3 batch decoding with a preallocated KV cache.  Try it: python llama3-naive.py 7

To choose the next token, attention reads a key and a value for every earlier token.
They are kept in the KV cache, one slot to a token. Nobody knows how long an answer will
be, so each request gets a row of one big slab, with slots for the longest allowed:

    request 0   | The sky is blue _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ ... 8,192 slots |
    request 1   | Hello _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ ... 8,192 slots |

Seven rows fill 3 GB, though they are nearly empty. One reading of the weights serves
the whole batch, so a batch of only seven means low throughput. llama3-paged.py is the
cure: it takes slots a block at a time, so a sequence wastes less than one block.
Shapes: T new tokens in a step, H query heads, G key/value heads, D head size.
"""

if __name__ == "__main__":  # answer --help before the slow import of torch
    from paged_llama import cli

    cli.check_arguments("naive")

from collections.abc import Iterator

import torch
from torch import Tensor

from paged_llama import kernels, sampling
from paged_llama.model import Attend, Model
from paged_llama.request import Request  # a prompt, how to answer it, and its answers
from paged_llama.run import Run  # a model, a memory budget and the requests

# ---- Llama 3: the same in both scripts -----------------------------------------------


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Divide each token's vector by its root mean square, computed in float32."""
    mean_square = x.float().square().mean(-1, keepdim=True)
    return weight * (x * torch.rsqrt(mean_square + eps)).type_as(x)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate each pair (a, b) of a head's numbers by an angle set by the token's position."""
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


def forward(model: Model, ids: Tensor, positions: Tensor, last: Tensor, attend: Attend) -> Tensor:
    """Run T new tokens through the model. Returns logits for the tokens at indices `last`.

    Each weight matrix is read once for all T tokens. Only `attend` uses the KV cache.
    """
    config = model.config
    qk_heads = config.heads + config.kv_heads
    angles = positions[:, None, None] * model.rope_frequencies  # (T, 1, D/2)
    x = model.embed(ids)  # (T, dim)
    cos = angles.cos().to(x.dtype)
    sin = angles.sin().to(x.dtype)
    for index, layer in enumerate(model.layers):
        # One matmul gives the queries, keys and values. RoPE rotates queries and keys.
        qkv = layer.qkv(rms_norm(x, layer.attention_norm, config.eps))
        qkv = qkv.view(-1, qk_heads + config.kv_heads, config.head_dim)  # (T, H + G + G, D)
        qk, v = qkv.split_with_sizes([qk_heads, config.kv_heads], dim=1)
        qk = rope(qk, cos, sin)
        q, k = qk.split_with_sizes([config.heads, config.kv_heads], dim=1)
        x = x + layer.out(attend(index, q, k, v).flatten(1))

        gate_up = layer.gate_up(rms_norm(x, layer.mlp_norm, config.eps))
        x = x + layer.down(swiglu(gate_up))
    return model.head(rms_norm(x[last], model.norm, config.eps))


# ---- 1. The slab: where a token's key and value are kept -----------------------------

# What one step computes: row -> its new tokens. Every row has the same number of them.
Work = dict[int, list[int]]


def allocate(run: Run, rows: int) -> Tensor:
    """The keys and the values, with a whole row for each request in each layer."""
    config = run.config
    needed = rows * run.max_seq_len * run.kv_bytes_per_token
    if needed > run.kv_memory:
        raise run.no_room_for(rows)
    shape = (2, config.layers, rows, run.max_seq_len, config.kv_heads, config.head_dim)
    return torch.empty(shape, dtype=run.dtype, device=run.device)


def torch_attention(q: Tensor, k: Tensor, v: Tensor, rows: Tensor, lengths: Tensor) -> Tensor:
    """q[i], which is (new tokens, H, D), reads the first lengths[i] slots of rows[i]."""
    out = []
    for query, row, length in zip(q, rows.tolist(), lengths.tolist(), strict=True):
        out.append(kernels.causal_attention(query, k[row, :length], v[row, :length]))
    return torch.stack(out)


def flash_attention(q: Tensor, k: Tensor, v: Tensor, rows: Tensor, lengths: Tensor) -> Tensor:
    """The same attention, computed by flash-attn on a GPU."""
    from flash_attn import flash_attn_with_kvcache

    out: Tensor = flash_attn_with_kvcache(
        q, k, v, cache_seqlens=lengths, cache_batch_idx=rows, causal=True
    )
    return out


def compute(run: Run, slab: Tensor, work: Work, cached: list[int]) -> Tensor:
    """One forward pass. Returns the logits after each row's last new token."""
    device = slab.device
    ids = kernels.padded(list(work.values()), device)  # (rows, new tokens)
    count = ids.shape[1]
    rows = kernels.int32(list(work), device)
    starts = kernels.int32([cached[row] for row in work], device)
    lengths = starts + count
    positions = (starts[:, None] + torch.arange(count, device=device)).flatten()  # (T,)
    last = torch.arange(count - 1, ids.numel(), count, device=device)
    # A token's slot is just its row and its position. There is no table to look in.
    slots = (rows.repeat_interleave(count).long(), positions)
    # --attention torch or flash runs a function above. The default is an equivalent
    # kernel: kernels/cpu/attention.py on a CPU, and flash-attn's on a GPU.
    attention = kernels.slab_attention(
        run.attention, torch_attention, flash_attention, rows, lengths, count
    )

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Write all the new keys and values. Then each query attends to its own row."""
        keys = slab[0, layer]
        values = slab[1, layer]
        keys[slots] = k
        values[slots] = v
        queries_by_row = q.unflatten(0, ids.shape)
        return attention(queries_by_row, keys, values).view_as(q)

    return forward(run.model, ids.flatten(), positions, last, attend)


# ---- 2. Scheduling: a static batch, whose rows stay reserved until all are done ------

PREFILL_CHUNK = 1024  # a long prompt is computed in pieces, to bound the activations


def schedule(requests: list[Request], tokens: list[list[int]], cached: list[int]) -> Work:
    """First prefill the prompts, one at a time. Then decode all unfinished rows at once."""
    for row, request in enumerate(requests):
        if cached[row] < len(request.prompt):
            return {row: request.prompt[cached[row] : cached[row] + PREFILL_CHUNK]}
    unfinished = [row for row, request in enumerate(requests) if not request.finished]
    return {row: tokens[row][-1:] for row in unfinished}


def decode(run: Run, slab: Tensor, requests: list[Request]) -> Iterator[list[int]]:
    """Run until every request is answered. It yields after each step, to show progress."""
    tokens = [list(request.prompt) for request in requests]  # prompt and answer, by row
    cached = [0] * len(requests)  # how many of each row's tokens are in the cache
    streams = [request.random_stream(0) for request in requests]
    held = len(requests) * run.max_seq_len  # slots reserved
    while not all(request.finished for request in requests):
        work = schedule(requests, tokens, cached)  # 1. choose the batch
        logits = compute(run, slab, work, cached)  # 2. run the model, which fills slots
        for row, new_tokens in work.items():
            cached[row] += len(new_tokens)

        # For the `Fragmented Memory` line: a slot is empty unless a known token needs it.
        used = sum(max(cached[row], len(request.prompt)) for row, request in enumerate(requests))
        run.stats.record(len(requests), held, empty=held - used)

        # 3. Choose the next token of each row, unless it is in mid-prefill.
        ready = {}  # row that needs a next token -> its index in the logits
        for index, row in enumerate(work):
            if cached[row] == len(tokens[row]):
                ready[row] = index
        draws = [(index, requests[row], streams[row]) for row, index in ready.items()]
        for row, token in zip(ready, sampling.choose(logits, draws), strict=True):
            tokens[row].append(token)
            requests[row].finish_if_done(0, tokens[row], run.stats.steps)
        yield cached


# ---- Running it ----------------------------------------------------------------------


def generate(run: Run) -> Iterator[list[int]]:
    requests = [request for request in run.requests if not request.error]
    slab = allocate(run, len(requests))
    return decode(run, slab, requests)


if __name__ == "__main__":
    # paged_llama/cli/scripts.py parses the flags, builds a Run, steps through
    # `generate`, and prints the results.
    cli.main("naive", generate)
