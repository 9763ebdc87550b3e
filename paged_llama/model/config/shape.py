"""What we need to know of a model before its weights are read, whatever format it came in."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from paged_llama.base.errors import BadInput


@dataclass(frozen=True)
class RopeScaling:
    """How Llama 3.1 slows the low frequencies of RoPE to reach a longer context."""

    factor: float
    low: float = 1.0  # low_freq_factor in config.json
    high: float = 4.0  # high_freq_factor
    original_context: int = 8192

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            _check_positive(name, value)


@dataclass(frozen=True)
class Config:
    dim: int  # the width of a token's vector between layers
    layers: int
    heads: int  # of queries
    kv_heads: int  # of keys and values, each shared by heads / kv_heads query heads
    head_dim: int
    hidden: int  # the width inside the feed-forward network
    vocab: int
    context: int = 8192  # the most tokens in a sequence
    eps: float = 1e-5  # of the RMS norms
    rope_theta: float = 500_000.0
    rope_scaling: RopeScaling | None = None
    tied: bool = False  # whether the embedding serves as the output layer too
    stop_tokens: frozenset[int] = frozenset()
    stored_dtype: str | None = None  # of the checkpoint's weights, where the config says
    qkv_bias: bool = False  # as in Qwen2
    qk_norm: bool = False  # as in Qwen3
    window: int = 0  # a layer with a sliding window attends to only this many of the latest tokens
    windowed_layers: int = 0
    # The sampling settings that the model's makers recommend, under vLLM's names.
    sampling_defaults: Mapping[str, float] = field(default_factory=dict, hash=False)

    # The rest describes models that the simulator can size but that we cannot run.
    quantised: bool = False
    latent: int = 0  # the numbers that a layer caches for a token, in place of keys and values
    unlike_llama: str = ""  # why its weights cannot be counted from `hidden` and `vocab`

    def __post_init__(self) -> None:
        sizes = ["dim", "layers", "heads", "kv_heads", "head_dim", "hidden", "vocab", "context"]
        if self.windowed_layers:
            sizes.append("window")
        for name in sizes:
            value = getattr(self, name)
            if type(value) is not int or value < 1:
                raise ValueError(f"{name} is {value!r}")
        _check_positive("rope_theta", self.rope_theta)
        if not 0 < self.eps < 1:
            raise ValueError(f"the norm's eps is {self.eps!r}")
        if self.heads % self.kv_heads or self.head_dim % 2:
            raise ValueError("heads must be a multiple of KV heads, and the head size even")


def _check_positive(name: str, value: float) -> None:
    if not 0 < value < math.inf:
        raise ValueError(f"{name} is {value!r}")


def unsupported(what: str) -> BadInput:
    return BadInput(f"{what} is not supported: use a plain Llama, Mistral, Qwen2 or Qwen3")
