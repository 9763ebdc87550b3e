"""`Config`: a model's sizes and settings, which are known before any weight is read.

hugging_face.py and meta.py each build one from their format. An invalid value raises ValueError,
which reader.py turns into a message that names the file.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from paged_llama.base.errors import BadInput


@dataclass(frozen=True)
class RopeScaling:
    """How Llama 3.1 slows the low frequencies of RoPE to reach a longer context.

    A frequency that makes fewer than `low` full turns within the original context is divided by
    `factor`. One that makes more than `high` is kept. See `rope_frequencies` in weights.py.
    """

    factor: float
    low: float = 1.0  # low_freq_factor in config.json
    high: float = 4.0  # high_freq_factor in config.json
    original_context: int = 8192  # the context length before it was extended

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            _check_positive(name, value)


@dataclass(frozen=True)
class Config:
    dim: int  # the width of a token's vector between layers
    layers: int
    heads: int  # query heads
    kv_heads: int  # key/value heads, each shared by heads / kv_heads query heads
    head_dim: int
    hidden: int  # the width inside the feed-forward network
    vocab: int
    context: int = 8192  # the most tokens in a sequence
    eps: float = 1e-5  # the epsilon of the RMS norms
    rope_theta: float = 500_000.0  # the base of RoPE's frequencies
    rope_scaling: RopeScaling | None = None
    tied: bool = False  # whether the embedding serves as the output layer too
    stop_tokens: frozenset[int] = frozenset()
    stored_dtype: str | None = None  # the dtype of the checkpoint's weights, if the config says
    qkv_bias: bool = False  # whether the query, key and value projections have a bias (Qwen2)
    qk_norm: bool = False  # whether queries and keys pass through an RMS norm (Qwen3)
    window: int = 0  # a layer with a sliding window attends to only this many of the latest tokens
    windowed_layers: int = 0  # how many layers have that window
    # The sampling settings that the model's makers recommend, under vLLM's names.
    sampling_defaults: Mapping[str, float] = field(default_factory=dict, hash=False)

    # The rest describes models that the simulator can size but that we cannot run.
    quantised: bool = False
    latent: int = 0  # with latent attention (MLA): the numbers cached per token and layer
    unlike_llama: str = ""  # if Llama's formula cannot count the model's weights, the reason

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
    """The error for a model that the scripts cannot run."""
    return BadInput(f"{what} is not supported: use a plain Llama, Mistral, Qwen2 or Qwen3")
