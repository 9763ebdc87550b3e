"""A model's weights, ready for use. The arithmetic on them is `forward`, in the two scripts."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paged_llama import kernels
from paged_llama.model.checkpoint import EMBEDDING, HEAD, NORM, Read
from paged_llama.model.config import Config

# attend(layer, q, k, v): store the new keys and values, and return attention's output for q.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
Copy = Callable[[int, int], None] | None  # copy(source, target): a block's keys and values
Matmul = Callable[[Tensor], Tensor]


@dataclass
class Layer:
    attention_norm: Tensor
    qkv: Matmul  # matrices with the same input are stacked: one matmul is cheaper than three
    out: Matmul
    mlp_norm: Tensor
    gate_up: Matmul
    down: Matmul


@dataclass
class Model:
    config: Config
    embed: Callable[[Tensor], Tensor]
    layers: list[Layer]
    norm: Tensor
    head: Matmul
    rope_frequencies: Tensor  # (D/2,) radians for each position, always in float32


@dataclass
class QwenQKV:
    """All that Qwen adds to Llama comes between the `qkv` matmul and RoPE."""

    matrix: Matmul
    dtype: torch.dtype
    eps: float
    bias: Tensor | None = None  # Qwen2's
    norms: Tensor | None = None  # Qwen3's: (H + G, D), a row for each head of q and of k

    def __call__(self, x: Tensor) -> Tensor:
        qkv = self.matrix(x).float()
        if self.bias is not None:
            qkv = qkv + self.bias
        if (norms := self.norms) is not None:
            qk, v = qkv.unflatten(1, (-1, norms.shape[1])).tensor_split([len(norms)], dim=1)
            qk = norms * torch.rms_norm(qk, norms.shape[1:], eps=self.eps)
            qkv = torch.cat([qk, v], dim=1).flatten(1)
        return qkv.to(self.dtype)


def rope_frequencies(config: Config) -> Tensor:
    exponents = torch.arange(0, config.head_dim, 2).float() / config.head_dim
    frequencies: Tensor = 1.0 / config.rope_theta**exponents
    if not (scaling := config.rope_scaling):
        return frequencies
    # Slow down the pairs that turn rarely within the original context, and blend in between.
    turns = scaling.original_context / (2 * math.pi / frequencies)
    kept = ((turns - scaling.low) / (scaling.high - scaling.low)).clamp(0, 1)
    scaled: Tensor = (1 - kept) * frequencies / scaling.factor + kept * frequencies
    return scaled


def build_model(
    config: Config,
    reader: Callable[[], Read],
    device: torch.device,
    dtype: torch.dtype,
    quantization: str | None = None,
) -> Model:
    """Each layer gets a `reader()` of its own, so only one at a time is in memory twice."""
    # The CPU matmul mixes precisions: in bfloat16 it rounds only its inputs, and q, k and v for the
    # cache. The rest stays float32, which is both more accurate and quicker than converting.
    vectors = torch.float32 if kernels.uses_cpu_matmul(device, dtype) else dtype

    def matrix(*parts: Tensor, wide: bool = True) -> Any:
        weight = parts[0] if len(parts) == 1 else torch.cat(parts)
        return kernels.make_linear(weight, device, dtype, wide, quantization)

    def vector(weight: Tensor) -> Tensor:
        return weight.to(device, vectors, copy=True)

    def qkv(read: Read, name: str) -> Any:
        parts = [read(f"{name}.{part}_proj") for part in "qkv"]
        if not (config.qkv_bias or config.qk_norm):
            return matrix(*parts, wide=False)
        qwen = QwenQKV(matrix(*parts), dtype, config.eps)
        if config.qkv_bias:
            qwen.bias = vector(torch.cat([read(f"{name}.{part}_proj.bias") for part in "qkv"]))
        if config.qk_norm:
            rows = "q" * config.heads + "k" * config.kv_heads
            qwen.norms = vector(torch.stack([read(f"{name}.{part}_norm") for part in rows]))
        return qwen

    def layer(name: str) -> Layer:
        read = reader()
        return Layer(
            attention_norm=vector(read(f"{name}.input_layernorm")),
            qkv=qkv(read, f"{name}.self_attn"),
            out=matrix(read(f"{name}.self_attn.o_proj")),
            mlp_norm=vector(read(f"{name}.post_attention_layernorm")),
            gate_up=matrix(read(f"{name}.mlp.gate_proj"), read(f"{name}.mlp.up_proj")),
            down=matrix(read(f"{name}.mlp.down_proj")),
        )

    embedding = matrix(reader()(EMBEDDING))  # the largest first, while there is most room
    return Model(
        config=config,
        embed=embedding.rows,
        head=embedding if config.tied else matrix(reader()(HEAD)),
        layers=[layer(f"model.layers.{index}") for index in range(config.layers)],
        norm=vector(reader()(NORM)),
        rope_frequencies=rope_frequencies(config).to(device),
    )
