"""Compressed pages: about a quarter of float32's bytes.           python -m paged_llama int8 49

The block manager deals in block numbers and never looks inside, so what a block holds can change
without it knowing. Here each key and each value (D numbers of one head, for one token) is stored
as D bytes and one float32 scale:

    scale = max(abs(x)) / 127        stored = round(x / scale)        x is about stored * scale

Each token has its own scales, so writing a new token never changes the stored ones, and sharing and
copy-on-write work as before. The rounding, however, can change an answer.

Shapes: G key/value heads, D head size. "The script" is llama3-paged.py.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from paged_llama import kernels, paged
from paged_llama.base.errors import BadInput
from paged_llama.base.terminal import note
from paged_llama.budget import Footprint
from paged_llama.cli import driver
from paged_llama.cli.flags import options_from
from paged_llama.kernels import cpu
from paged_llama.model.config import Config
from paged_llama.paged import Batch, Work
from paged_llama.run import Run, prepare


def token_bytes(config: Config, dtype: torch.dtype) -> int:
    """A token's bytes in the cache: a key and a value per KV head and layer, for any `dtype`."""
    vector_bytes = config.head_dim + torch.float32.itemsize  # D bytes and their scale
    return 2 * config.layers * config.kv_heads * vector_bytes


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Turn (..., D) into int8 of the same shape, and scales of the shape (..., 1)."""
    x = x.float()
    largest = x.abs().amax(-1, keepdim=True)
    scale = largest.clamp_min(1e-30) / 127  # never 0, even for a vector of zeros
    return (x / scale).round().to(torch.int8), scale


class Int8Cache(paged.KVCache):
    """The script's pools with int8 in them, and beside them a scale for each key and value."""

    def __init__(self, run: Run) -> None:
        super().__init__(replace(run, dtype=torch.int8))
        layers, num_blocks, block_size, kv_heads, _ = self.keys.shape
        # The memory is laid out in the order in which the CPU kernel reads it. `permute` then gives
        # a view that is indexed like the pools. The axis of size 2 selects keys or values.
        stored = torch.empty(num_blocks, layers, 2, kv_heads, block_size, 1, device=run.device)
        self.scales = stored.permute(1, 2, 0, 4, 3, 5)  # (layers, 2, blocks, block_size, G, 1)

    def copy(self, source: int, target: int) -> None:
        super().copy(source, target)
        self.scales[:, :, target] = self.scales[:, :, source]

    def attend(self, batch: Batch, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """As in the script: write all the new keys and values, and then read."""
        stored, scales = quantize(torch.stack([k, v]))
        self.keys[layer][batch.blocks, batch.offsets] = stored[0]
        self.values[layer][batch.blocks, batch.offsets] = stored[1]
        self.scales[layer][:, batch.blocks, batch.offsets] = scales
        if self.run.kernel.reads_int8:
            return self.kernel_attention(batch, layer, q)
        return self.torch_attention(batch, layer, q)

    def torch_attention(self, batch: Batch, layer: int, q: Tensor) -> Tensor:
        """Turn a copy of each sequence's blocks back into floats, and attend as usual."""
        key_scales, value_scales = self.scales[layer]
        out = []
        for index, query in enumerate(q.split(batch.q_lens)):
            table = batch.block_tables[index]
            length = batch.k_lens[index]
            k = self.keys[layer][table] * key_scales[table]
            v = self.values[layer][table] * value_scales[table]
            k = k.flatten(0, 1)[:length].to(q.dtype)  # (length, G, D)
            v = v.flatten(0, 1)[:length].to(q.dtype)
            out.append(kernels.causal_attention(query, k, v))
        return torch.cat(out)

    def kernel_attention(self, batch: Batch, layer: int, q: Tensor) -> Tensor:
        """Attend without a copy: the CPU kernel scales each number as it reads it."""
        from paged_llama.kernels.cpu.attention import attention  # imported late: it needs Numba

        return attention(
            q,
            self.keys[layer],
            self.values[layer],
            batch.block_tables,
            batch.cu_seqlens_q,
            batch.cu_seqlens_k,
            self.scales[layer],
        )


def adapt(run: Run) -> Run:
    """A copy of `run` for the int8 cache. The same budget in bytes now holds more blocks."""
    return replace(
        run.again(),
        kv_bytes_per_token=token_bytes(run.config, run.dtype),
        attention=prepare_attention(run),
    )


def prepare_attention(run: Run) -> str:
    """Choose an attention back end that reads int8, and compile it before the first step."""
    if run.kernel.reads_int8:
        from paged_llama.kernels.cpu import attention as cpu_attention

        with cpu.compiling():
            cpu_attention.compiled(torch.int8)
        return run.attention
    if run.attention != "torch":
        if run.options.attention != "auto":
            message = f"--attention {run.attention} cannot read int8 pages; use cpu or torch"
            raise BadInput(message, field="attention")
        note(f"using plain torch attention, as {run.attention} cannot read int8 pages")
    return "torch"


def generate(run: Run) -> Iterator[Work]:
    cache = Int8Cache(run)
    return paged.decode(paged.start(run, cache), cache.compute)


def main(args: argparse.Namespace) -> int:
    run = prepare(options_from(args), footprint=Footprint(kv_bytes_per_token=token_bytes))
    return driver.answer(adapt(run), generate)
