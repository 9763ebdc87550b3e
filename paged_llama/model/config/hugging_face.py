"""Reading Hugging Face's config.json and generation_config.json into a `Config`.

A missing key gets the default that transformers would give it. `read_config_json` refuses a model
that the scripts cannot run. `shape_of` reads only the sizes, of any architecture, so the simulator
uses it too.
"""

from dataclasses import replace
from pathlib import Path

from paged_llama.base.terminal import note
from paged_llama.model.config.shape import Config, RopeScaling, unsupported
from paged_llama.model.folder import JsonObject, read_json

QUANTISATION_KEYS = ("quantization_config", "quantization", "compression_config")
QUANTISATION_FILES = ("hf_quant_config.json", "quantize_config.json")

_QWEN_DEFAULTS = {
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32_768,
}
# Each model_type that we can run, with transformers' defaults where they differ from Llama's.
RUNNABLE: dict[str, JsonObject] = {
    "llama": {},
    "mistral": {
        "sliding_window": 4096,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
    },
    "qwen2": _QWEN_DEFAULTS,
    "qwen3": _QWEN_DEFAULTS | {"head_dim": 128},
}

# A key of generation_config.json -> its name in vLLM. Like vLLM, we read these and not do_sample.
SAMPLING_SETTINGS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}


def read_config_json(path: Path) -> Config:
    """Read the config. Raises BadInput if the scripts cannot run the model."""
    settings = read_json(path)
    model_type = settings["model_type"]
    if model_type not in RUNNABLE:
        raise unsupported(f"the architecture {model_type!r}")
    settings = RUNNABLE[model_type] | settings
    shape = shape_of(settings, path.parent)
    _refuse_variants(shape, settings)

    generation = read_json(path.with_name("generation_config.json"))
    # transformers 5 writes rope_parameters. If the older rope_scaling is there too, that wins.
    rope: JsonObject = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    dtype = settings.get("dtype") or settings.get("torch_dtype")
    return replace(
        shape,
        context=_context_within_window(shape),
        eps=float(settings.get("rms_norm_eps", 1e-6)),
        rope_theta=float((settings | rope).get("rope_theta", 10_000)),
        rope_scaling=_rope_scaling(rope),
        stop_tokens=_end_tokens(settings) | _end_tokens(generation),
        stored_dtype=dtype if dtype in ("float32", "float16", "bfloat16") else None,
        sampling_defaults=_sampling_defaults(generation),
    )


def shape_of(settings: JsonObject, folder: Path) -> Config:
    """The sizes in a config.json, whatever its architecture."""
    model_type = settings["model_type"]
    heads = settings["num_attention_heads"]
    window = _sliding_window(settings)
    tied_by_default = model_type not in RUNNABLE  # transformers ties most other architectures
    return Config(
        dim=settings["hidden_size"],
        layers=settings["num_hidden_layers"],
        heads=heads,
        kv_heads=settings.get("num_key_value_heads") or heads,
        head_dim=settings.get("head_dim") or settings["hidden_size"] // heads,
        hidden=settings["intermediate_size"],
        vocab=settings["vocab_size"],
        context=settings.get("max_position_embeddings", 2048),
        tied=bool(settings.get("tie_word_embeddings", tied_by_default)),
        qkv_bias=model_type == "qwen2",
        qk_norm=model_type == "qwen3",
        window=window,
        windowed_layers=_windowed_layers(settings) if window else 0,
        quantised=_is_quantised(settings, folder),
    )


def _sliding_window(settings: JsonObject) -> int:
    """The window's length, or 0 for none, which configs spell as null, 0 or -1."""
    if not settings.get("use_sliding_window", True):
        return 0
    window = settings.get("sliding_window") or 0
    if not isinstance(window, int):
        raise ValueError(f"window is {window!r}")
    return max(window, 0)


def _windowed_layers(settings: JsonObject) -> int:
    """How many layers use the sliding window. The others have full attention."""
    layers: int = settings["num_hidden_layers"]
    if settings.get("layer_types"):
        return list(settings["layer_types"]).count("sliding_attention")
    if settings.get("sliding_window_pattern"):  # Gemma: every nth layer has full attention
        return layers - int(layers // settings["sliding_window_pattern"])
    full_layers: int = settings.get("max_window_layers", 0)  # Qwen: the first n layers are full
    return max(0, layers - full_layers)


def _is_quantised(settings: JsonObject, folder: Path) -> bool:
    declared = any(settings.get(key) for key in QUANTISATION_KEYS)
    return declared or any((folder / file).exists() for file in QUANTISATION_FILES)


def _refuse_variants(shape: Config, settings: JsonObject) -> None:
    """Refuse variants of Llama that the scripts would run without an error, but wrongly."""
    if shape.quantised:
        raise unsupported("a quantised model")
    if (settings.get("attention_bias") and not shape.qkv_bias) or settings.get("mlp_bias"):
        raise unsupported("a model with biases other than Qwen2's")
    if settings.get("hidden_act", "silu") != "silu":
        raise unsupported(f"the activation {settings['hidden_act']!r}")


def _context_within_window(shape: Config) -> int:
    """The context length, cut to the model's sliding window if it has one.

    The scripts attend to every earlier token, which is correct only while all fit in the window.
    """
    if shape.windowed_layers and shape.window < shape.context:
        note(f"the context is cut to the model's sliding window of {shape.window:,} tokens")
        return shape.window
    return shape.context


def _rope_scaling(rope: JsonObject) -> RopeScaling | None:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return None
    if kind != "llama3":
        raise unsupported(f"RoPE scaling of the kind {kind!r}")
    return RopeScaling(
        factor=float(rope["factor"]),
        low=float(rope["low_freq_factor"]),
        high=float(rope["high_freq_factor"]),
        original_context=int(rope["original_max_position_embeddings"]),
    )


def _end_tokens(settings: JsonObject) -> frozenset[int]:
    """eos_token_id may be one id, a list of them, or null."""
    ids = settings.get("eos_token_id")
    return frozenset([ids] if isinstance(ids, int) else ids or [])


def _sampling_defaults(generation: JsonObject) -> dict[str, float]:
    return {
        our_name: generation[name]
        for name, our_name in SAMPLING_SETTINGS.items()
        if generation.get(name) is not None
    }
