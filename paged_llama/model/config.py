"""A model's shape, read from Hugging Face's config.json or from Meta's params.json."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from paged_llama.base.errors import BadInput, first_line
from paged_llama.base.terminal import note

QUANTISATION_FILES = ("hf_quant_config.json", "quantize_config.json")
_QWEN = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
_QWEN |= {"num_key_value_heads": 32, "max_position_embeddings": 32_768}
RUNNABLE: dict[str, dict[str, Any]] = {  # with transformers' defaults, where they are not Llama's
    "llama": {},
    "mistral": {"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 2**17},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}


@dataclass(frozen=True)
class RopeScaling:
    """How Llama 3.1 slows the low frequencies of RoPE to reach a longer context."""

    factor: float
    low: float = 1.0
    high: float = 4.0
    original_context: int = 8192


@dataclass(frozen=True)
class Config:
    dim: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    hidden: int
    vocab: int
    context: int = 8192
    eps: float = 1e-5
    rope_theta: float = 500_000.0
    rope_scaling: RopeScaling | None = None
    tied: bool = False  # whether the embedding serves as the output layer too
    stop_tokens: frozenset[int] = frozenset()
    stored_dtype: str | None = None  # of the checkpoint's weights, where the config says
    qkv_bias: bool = False  # Qwen2
    qk_norm: bool = False  # Qwen3
    window: int = 0  # the latest tokens, which are all that `windowed_layers` layers attend to
    windowed_layers: int = 0
    # The sampling settings that the model's makers recommend, under vLLM's names.
    sampling_defaults: Mapping[str, float] = field(default_factory=dict, hash=False)
    # Of models that can be sized but not run.
    quantised: bool = False
    latent: int = 0  # the numbers that a layer caches for a token, in place of keys and values
    unlike_llama: str = ""  # why `hidden` and `vocab` say nothing of its weights

    def __post_init__(self) -> None:
        sizes = ("dim", "layers", "heads", "kv_heads", "head_dim", "hidden", "vocab", "context")
        for name in (*sizes, "window") if self.windowed_layers else sizes:
            if type(value := getattr(self, name)) is not int or value < 1:
                raise ValueError(f"{name} is {value!r}")
        numbers = {"rope_theta": self.rope_theta}
        numbers |= vars(self.rope_scaling) if self.rope_scaling else {}
        for name, value in numbers.items():
            if not 0 < value < math.inf:
                raise ValueError(f"{name} is {value!r}")
        if not 0 < self.eps < 1:
            raise ValueError(f"the norm's eps is {self.eps!r}")
        if self.heads % self.kv_heads or self.head_dim % 2:
            raise ValueError("heads must be a multiple of KV heads, and the head size even")


def read_json(path: Path) -> dict[str, Any]:
    """One of a model's JSON files, or {} if the model has none."""
    try:
        data = json.loads(path.read_bytes()) if path.exists() else {}
    except (OSError, ValueError, RecursionError) as error:
        raise BadInput(f"{path} cannot be read as JSON ({first_line(error)})") from error
    if not isinstance(data, dict):
        raise BadInput(f"{path} should hold a JSON object")
    return data


def is_meta(folder: Path) -> bool:
    return not (folder / "config.json").exists()


def read_config(folder: Path, parse: Callable[[Path], Config] | None = None) -> Config:
    """A model that we can run, unless `parse` is given to read a config.json with."""
    path = folder / ("params.json" if is_meta(folder) else "config.json")
    try:
        return _from_meta(read_json(path)) if is_meta(folder) else (parse or _runnable)(path)
    except BadInput:
        raise
    except KeyError as error:
        raise BadInput(f"{path} lacks {error}") from error
    except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
        cause = first_line(error)
        raise BadInput(f"{path} does not describe a Llama or its like: {cause}") from error


def _unsupported(what: str) -> BadInput:
    return BadInput(f"{what} is not supported: use a plain Llama, Mistral, Qwen2 or Qwen3")


def shape_of(raw: dict[str, Any], folder: Path) -> Config:
    """The sizes in a config.json, whatever its architecture."""
    kind, layers, heads = raw["model_type"], raw["num_hidden_layers"], raw["num_attention_heads"]
    declared = map(raw.get, ("quantization_config", "quantization", "compression_config"))
    window = raw.get("use_sliding_window", True) and raw.get("sliding_window")
    if kinds := raw.get("layer_types"):
        windowed = kinds.count("sliding_attention")
    elif period := raw.get("sliding_window_pattern"):
        windowed = layers - layers // period
    else:
        windowed = max(0, layers - raw.get("max_window_layers", 0))
    return Config(
        dim=raw["hidden_size"],
        layers=layers,
        heads=heads,
        kv_heads=raw.get("num_key_value_heads") or heads,
        head_dim=raw.get("head_dim") or raw["hidden_size"] // heads,
        hidden=raw["intermediate_size"],
        vocab=raw["vocab_size"],
        context=raw.get("max_position_embeddings", 2048),
        tied=bool(raw.get("tie_word_embeddings", kind not in RUNNABLE)),  # transformers' default
        qkv_bias=kind == "qwen2",
        qk_norm=kind == "qwen3",
        window=window or 0,
        windowed_layers=windowed if window else 0,
        quantised=any(declared) or any((folder / file).exists() for file in QUANTISATION_FILES),
    )


def _runnable(path: Path) -> Config:
    raw = read_json(path)
    if raw["model_type"] not in RUNNABLE:
        raise _unsupported(f"the architecture {raw['model_type']!r}")
    shape = shape_of(raw := RUNNABLE[raw["model_type"]] | raw, path.parent)
    if shape.quantised:
        raise _unsupported("a quantised model")
    if (raw.get("attention_bias") and not shape.qkv_bias) or raw.get("mlp_bias"):
        raise _unsupported("a model with biases other than Qwen2's")
    if raw.get("hidden_act", "silu") != "silu":
        raise _unsupported(f"the activation {raw['hidden_act']!r}")

    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}  # in transformers' order
    kind, scaling = rope.get("rope_type", rope.get("type", "default")), None
    if kind == "llama3":
        factors = (float(rope[name]) for name in ("factor", "low_freq_factor", "high_freq_factor"))
        factor, low, high = factors
        scaling = RopeScaling(factor, low, high, int(rope["original_max_position_embeddings"]))
    elif kind != "default":
        raise _unsupported(f"RoPE scaling of the kind {kind!r}")

    stop: set[int] = set()
    for source in (raw, read_json(path.with_name("generation_config.json"))):
        ids = source.get("eos_token_id")
        stop.update([ids] if isinstance(ids, int) else ids or [])
    if shape.windowed_layers and shape.window < shape.context:  # within it, a window hides nothing
        note(f"the context is cut to the model's sliding window of {shape.window:,} tokens")
        shape = replace(shape, context=shape.window)
    dtype = raw.get("dtype") or raw.get("torch_dtype")
    return replace(
        shape,
        eps=float(raw.get("rms_norm_eps", 1e-6)),
        rope_theta=float(rope.get("rope_theta", raw.get("rope_theta", 10_000))),
        rope_scaling=scaling,
        stop_tokens=frozenset(stop),
        sampling_defaults=_sampling_defaults(path.with_name("generation_config.json")),
        stored_dtype=dtype if dtype in ("float32", "float16", "bfloat16") else None,
    )


def _sampling_defaults(path: Path) -> dict[str, float]:
    """The settings that vLLM takes from generation_config.json. It ignores `do_sample`."""
    generation = read_json(path)
    generation["max_tokens"] = generation.get("max_new_tokens")
    names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_tokens")
    return {name: generation[name] for name in names if generation.get(name) is not None}


def _from_meta(raw: dict[str, Any]) -> Config:
    if raw.get("quantization_args"):
        raise _unsupported("a quantised model")
    if raw.get("moe_args") or raw.get("vision_chunk_size", -1) > 0:
        raise _unsupported("a vision or mixture-of-experts model")
    dim, heads, multiple = raw["dim"], raw["n_heads"], raw.get("multiple_of", 256)
    hidden = int((raw.get("ffn_dim_multiplier") or 1) * (8 * dim // 3))
    scaling = None
    if raw.get("use_scaled_rope"):
        # The file says only whether, not how much. Llama 3.2 1B and 3B were trained with 32.
        small = (dim, raw["n_layers"]) in ((2048, 16), (3072, 28))
        scaling = RopeScaling(float(raw.get("rope_scaling_factor") or (32 if small else 8)))
    return Config(
        dim=dim,
        layers=raw["n_layers"],
        heads=heads,
        kv_heads=raw.get("n_kv_heads") or heads,
        head_dim=dim // heads,
        hidden=multiple * math.ceil(hidden / multiple),
        vocab=raw["vocab_size"],
        context=131_072 if scaling else 8192,
        eps=float(raw.get("norm_eps", 1e-5)),
        rope_theta=float(raw.get("rope_theta", 500_000)),
        rope_scaling=scaling,
        stored_dtype="bfloat16",
    )
