"""Compressed pages: a quarter of float32's bytes, near enough.     python -m paged_llama int8 49

The block manager deals in block numbers and never looks inside, so what a block holds can change
without it knowing. Here each key and each value (D numbers of one head, for one token) is stored
as D bytes and one float32 scale:

    scale = max(abs(x)) / 127        stored = round(x / scale)        x is about stored * scale

A scale for each token means that a new token never disturbs the old ones, so sharing and
copy-on-write work as before. Unlike those, the rounding can change an answer.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from paged_llama import kernels, paged
from paged_llama.base.errors import BadInput
from paged_llama.base.terminal import note
from paged_llama.cli import driver
from paged_llama.kernels import cpu
from paged_llama.model.config import Config
from paged_llama.options import Options
from paged_llama.paged import Batch, Work
from paged_llama.run import Run, prepare


def token_bytes(config: Config, _: torch.dtype) -> int:
    return 2 * config.layers * config.kv_heads * (config.head_dim + 4)


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """(..., D) -> int8 of the same shape, and scales (..., 1)."""
    x = x.float()
    scale = x.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
    return (x / scale).round().to(torch.int8), scale


class Int8Cache(paged.KVCache):
    def __init__(self, run: Run) -> None:
        super().__init__(replace(run, dtype=torch.int8))
        layers, blocks, slots, heads, _ = self.keys.shape
        # Laid out as the CPU kernel reads them, and then viewed like the pools.
        scales = torch.empty(blocks, layers, 2, heads, slots, 1, device=run.device)
        self.scales = scales.permute(1, 2, 0, 4, 3, 5)  # (layers, 2, blocks, block_size, G, 1)

    def copy(self, source: int, target: int) -> None:
        super().copy(source, target)
        self.scales[:, :, target] = self.scales[:, :, source]

    def attend(self, batch: Batch, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k_pool, v_pool, scales = self.keys[layer], self.values[layer], self.scales[layer]
        stored, scale = quantize(torch.stack([k, v]))
        k_pool[batch.blocks, batch.offsets], v_pool[batch.blocks, batch.offsets] = stored
        scales[:, batch.blocks, batch.offsets] = scale
        if self.run.kernel.reads_int8:  # reads the bytes where they lie
            from paged_llama.kernels.cpu.attention import attention

            lengths = batch.cu_seqlens_q, batch.cu_seqlens_k
            return attention(q, k_pool, v_pool, batch.block_tables, *lengths, scales)
        # The reference implementation: widen a sequence's blocks, then attend as usual.
        out, queries = [], q.split(batch.q_lens)
        for query, table, n in zip(queries, batch.block_tables, batch.k_lens, strict=True):
            wide = torch.stack([k_pool[table], v_pool[table]]) * scales[:, table]
            out.append(kernels.causal_attention(query, *wide.flatten(1, 2)[:, :n].to(q.dtype)))
        return torch.cat(out)


def adapt(run: Run) -> Run:
    """The same requests and the same budget in bytes, for 8-bit pages."""
    run = replace(run.again(), kv_bytes_per_token=token_bytes(run.config, run.dtype))
    if run.kernel.reads_int8:
        from paged_llama.kernels.cpu import attention as cpu_attention

        with cpu.compiling():
            cpu_attention.compiled(torch.int8)
    elif run.attention != "torch":
        if run.options.attention != "auto":
            raise BadInput(f"--attention {run.attention} cannot read int8 pages; use cpu or torch")
        note(f"using plain torch attention, as {run.attention} cannot read int8 pages")
        run.attention = "torch"
    return run


def generate(run: Run) -> Iterator[Work]:
    cache = Int8Cache(run)
    return paged.decode(paged.start(run, cache), cache.compute)


def main(options: Options) -> int:
    return driver.answer(adapt(prepare(options, token_bytes=token_bytes)), generate)
