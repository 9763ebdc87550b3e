"""A model's weights, ready for use. The arithmetic on them is `forward`, in the two scripts.

Shapes: H query heads, G key/value heads, D head size.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from paged_llama import kernels
from paged_llama.kernels.linear import Linear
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


# A script's forward(model, ids, positions, last, attend), which returns logits.
Forward = Callable[[Model, Tensor, Tensor, Tensor, Attend], Tensor]


@dataclass
class QwenQKV:
    """All that Qwen adds to Llama comes between the `qkv` matmul and RoPE."""

    matrix: Matmul
    dtype: torch.dtype
    eps: float
    bias: Tensor | None  # Qwen2 adds this
    norms: Tensor | None  # Qwen3 normalizes each head of q and of k by its row of this (H + G, D)

    def __call__(self, x: Tensor) -> Tensor:
        qkv = self.matrix(x).float()
        if self.bias is not None:
            qkv = qkv + self.bias
        if self.norms is not None:
            qk_heads, head_dim = self.norms.shape
            heads = qkv.unflatten(1, (-1, head_dim))
            qk = self.norms * torch.rms_norm(heads[:, :qk_heads], (head_dim,), eps=self.eps)
            v = heads[:, qk_heads:]
            qkv = torch.cat([qk, v], dim=1).flatten(1)
        return qkv.to(self.dtype)


def rope_frequencies(config: Config) -> Tensor:
    """How many radians each of a head's D/2 pairs turns from one position to the next."""
    exponents = torch.arange(0, config.head_dim, 2).float() / config.head_dim
    frequencies: Tensor = 1.0 / config.rope_theta**exponents
    scaling = config.rope_scaling
    if not scaling:
        return frequencies
    # Llama 3.1 stretches its context. It slows down the pairs that make few full turns within
    # the original context, leaves those that make many, and blends the two in between.
    wavelengths = 2 * math.pi / frequencies
    turns = scaling.original_context / wavelengths
    kept = ((turns - scaling.low) / (scaling.high - scaling.low)).clamp(0, 1)
    scaled: Tensor = (1 - kept) * frequencies / scaling.factor + kept * frequencies
    return scaled


@dataclass
class Converter:
    """Copies a checkpoint's tensors into the form in which the model uses them.

    In bfloat16, the CPU matmul rounds only its inputs, and q, k and v for the cache. The rest of
    the model stays in float32, which is both more accurate and quicker than converting.
    """

    config: Config
    device: torch.device
    dtype: torch.dtype
    quantization: str | None

    def matrix(self, *parts: Tensor, wide: bool = True) -> Linear:
        """The parts, stacked. With `wide`, the CPU matmul returns float32 and not `dtype`."""
        weight = parts[0] if len(parts) == 1 else torch.cat(parts)
        return kernels.make_linear(weight, self.device, self.dtype, wide, self.quantization)

    def vector(self, weight: Tensor) -> Tensor:
        dtype = torch.float32 if kernels.uses_cpu_matmul(self.device, self.dtype) else self.dtype
        return weight.to(self.device, dtype, copy=True)

    def qkv(self, read: Read, name: str) -> Matmul:
        config = self.config
        projections = [f"{name}.q_proj", f"{name}.k_proj", f"{name}.v_proj"]
        parts = [read(projection) for projection in projections]
        if not (config.qkv_bias or config.qk_norm):
            return self.matrix(*parts, wide=False)
        bias = None
        if config.qkv_bias:
            biases = [read(f"{projection}.bias") for projection in projections]
            bias = self.vector(torch.cat(biases))
        norms = None
        if config.qk_norm:
            q_norms = read(f"{name}.q_norm").expand(config.heads, -1)
            k_norms = read(f"{name}.k_norm").expand(config.kv_heads, -1)
            norms = self.vector(torch.cat([q_norms, k_norms]))
        return QwenQKV(self.matrix(*parts), self.dtype, config.eps, bias, norms)

    def layer(self, read: Read, name: str) -> Layer:
        return Layer(
            attention_norm=self.vector(read(f"{name}.input_layernorm")),
            qkv=self.qkv(read, f"{name}.self_attn"),
            out=self.matrix(read(f"{name}.self_attn.o_proj")),
            mlp_norm=self.vector(read(f"{name}.post_attention_layernorm")),
            gate_up=self.matrix(read(f"{name}.mlp.gate_proj"), read(f"{name}.mlp.up_proj")),
            down=self.matrix(read(f"{name}.mlp.down_proj")),
        )


def build_model(
    config: Config,
    reader: Callable[[], Read],
    device: torch.device,
    dtype: torch.dtype,
    quantization: str | None = None,
) -> Model:
    """Load all the weights. `reader()` maps the checkpoint's files, and gives a function to read.

    The mapped pages stay in memory for as long as that function lives. So each layer calls
    `reader()` anew, and only one layer at a time is in memory both as read and as converted.
    """
    convert = Converter(config, device, dtype, quantization)

    def read_one(name: str) -> Tensor:
        read = reader()
        return read(name)

    embedding = convert.matrix(read_one(EMBEDDING))  # the largest first, while there is most room
    return Model(
        config=config,
        embed=embedding.rows,
        head=embedding if config.tied else convert.matrix(read_one(HEAD)),
        layers=[convert.layer(reader(), f"model.layers.{index}") for index in range(config.layers)],
        norm=convert.vector(read_one(NORM)),
        rope_frequencies=rope_frequencies(config).to(device),
    )
