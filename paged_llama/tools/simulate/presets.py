"""The models and machines that `simulate` knows, and what others have published about them."""

import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from paged_llama.base.errors import BadInput
from paged_llama.model import config, hub
from paged_llama.model.config import Config

_VOCAB, _LONG = 128_256, 131_072
# These need no account and no download. Width, layers, heads, KV heads, head size, MLP width,
# vocabulary and context, as in Meta's llama-models and Qwen's config.json.
BUILT_IN = {
    "llama3-8b": Config(4096, 32, 32, 8, 128, 14_336, _VOCAB, 8192),
    "llama3-70b": Config(8192, 80, 64, 8, 128, 28_672, _VOCAB, 8192),
    "llama3.1-8b": Config(4096, 32, 32, 8, 128, 14_336, _VOCAB, _LONG),
    "llama3.1-70b": Config(8192, 80, 64, 8, 128, 28_672, _VOCAB, _LONG),
    "llama3.1-405b": Config(16_384, 126, 128, 8, 128, 53_248, _VOCAB, _LONG),
    "llama3.2-1b": Config(2048, 16, 32, 8, 64, 8192, _VOCAB, _LONG, tied=True),
    "llama3.2-3b": Config(3072, 28, 24, 8, 128, 8192, _VOCAB, _LONG, tied=True),
    "llama3.3-70b": Config(8192, 80, 64, 8, 128, 28_672, _VOCAB, _LONG),
    "qwen3-32b": Config(5120, 64, 64, 8, 128, 25_600, 151_936, 40_960, qk_norm=True),
    # Not a Llama. The two matrices of its MLP, 20,480 wide, count as three of two thirds that.
    "opt-13b": Config(5120, 40, 40, 40, 128, 20_480 * 2 // 3, 50_272, 2048, tied=True),
}
_LLAMA = re.compile(r"(?:meta-llama/)?(?:meta-)?llama[- ]?([\d.]+)[- ](\d+b)(?:-instruct)?")


def find(name: str) -> Config:
    """A folder or file of that name comes first, then a built-in shape, then Hugging Face."""
    if not os.path.exists(name):
        short = name.lower().removeprefix("facebook/").removeprefix("qwen/")
        if llama := _LLAMA.fullmatch(short):
            short = f"llama{llama[1]}-{llama[2]}"
        if short in BUILT_IN:
            return BUILT_IN[short]
        if re.fullmatch(r"\w[\w. -]*", name):  # no owner, so it is not on Hugging Face
            known = ", ".join(BUILT_IN)
            raise BadInput(f"--model {name} is neither a file, a folder nor one of {known}")
    folder = hub.find_config(name)
    hub.fetch_extras(name, [folder / file for file in config.QUANTISATION_FILES], insist=False)
    return config.read_config(folder, read_shape)


_GEMMA_3 = {"sliding_window_pattern": 6, "head_dim": 256, "max_position_embeddings": 2**17}
_GEMMA_3 |= {"num_attention_heads": 8, "num_key_value_heads": 4}
# Published files leave these to transformers' defaults.
_DEFAULTS = config.RUNNABLE | {"gemma2": {"sliding_window_pattern": 2}, "gemma3_text": _GEMMA_3}
_SYNONYMS = {"n_layer": "num_hidden_layers", "n_head": "num_attention_heads"}
_SYNONYMS |= {"n_embd": "hidden_size", "n_positions": "max_position_embeddings"}
_SYNONYMS |= {"num_kv_heads": "num_key_value_heads", "kv_channels": "head_dim"}
# Settings of layers that keep a state, an index or another layer's cache, or that differ in shape.
_OTHER_LAYERS = re.compile(
    "mamba|ssm_|state_size|^linear_|conv_|recurrent|hybrid|block_types|^index|kv_shar|kv_source"
    "|_chunk|cross_attention|encoder_decoder|window_size|^swa_|per_layer|per_stack|block_configs"
    "|^global_head|^dim_head|^v_head"
)


def read_shape(path: Path) -> Config:
    """What any decoder's config.json says of its cache and its weights, if we run it or not."""
    raw = config.read_json(path)
    raw = {_SYNONYMS.get(key, key): x for key, x in (raw | (raw.get("text_config") or {})).items()}
    raw = _DEFAULTS.get(raw["model_type"], {}) | raw
    latent = raw["kv_lora_rank"] + raw["qk_rope_head_dim"] if raw.get("kv_lora_rank") else 0
    settings = [key for key, value in raw.items() if value and not (latent and key == "v_head_dim")]
    kinds = set(raw.get("layer_types") or []) - {"full_attention", "sliding_attention"}
    if other := sorted(kinds) or list(filter(_OTHER_LAYERS.search, settings)):
        model = f"{raw['model_type']} has layers other than plain attention"
        raise BadInput(f"{model} ({other[0]}), and their cache cannot be sized")
    if raw.get("multi_query") and not raw.get("new_decoder_architecture"):  # Falcon, StarCoder
        raw["num_key_value_heads"] = 1

    activation = raw.get("hidden_activation") or raw.get("hidden_act") or "silu"
    gated = activation in ("silu", "swish") or ("gelu" in activation and "rms_norm_eps" in raw)
    differences = {
        "experts": any("expert" in key for key in settings),
        "latent attention": latent,
        "more than a text model": "text_config" in settings or "vision_config" in settings,
        "layers unlike Llama's": not (gated and {"intermediate_size", "vocab_size"} <= {*settings}),
    }
    if unlike := next((name for name, found in differences.items() if found), ""):
        raw |= {"intermediate_size": 1, "vocab_size": 1}  # the cache depends on neither
    return replace(config.shape_of(raw, path.parent), latent=latent, unlike_llama=unlike)


@dataclass(frozen=True)
class Preset:
    title: str
    model: str  # one of BUILT_IN
    kv_memory: int
    # Printed beside the simulation, which never reads it: policy -> field of Usage -> value.
    published: dict[str, dict[str, float]]
    source: str
    block_size: int  # the source's
    mean_answer: int | None = None  # tokens, in the source's workload
    # The rate that paging sustains over each policy's: policy -> (least, most).
    rate_ratios: dict[str, tuple[float, float]] = field(default_factory=dict)


PRESETS = {
    "opt-13b": Preset(
        title="OPT-13B with 12 GiB of KV cache",
        model="opt-13b",
        kv_memory=12 * 2**30,
        published={
            "max": {
                "mean_running": 7.00,
                "token_fraction": 0.204,
                "reserved_fraction": 0.133,
                "never_used_fraction": 0.573,
                "external_fraction": 0.089,
            },
            "pow2": {"mean_running": 9.81, "token_fraction": 0.268},
            "oracle": {"mean_running": 13.62, "token_fraction": 0.382},
            "paged": {"mean_running": 30.42, "token_fraction": 0.963},
        },
        source="Kwon et al., SOSP 2023, Figures 2 (shares) and 13 (batch)",
        block_size=16,
        mean_answer=338,
        rate_ratios={"max": (2.7, 8.0), "oracle": (1.7, 2.7)},
    ),
    "llama3-8b-24gb": Preset(
        title="Llama 3 8B on a 24 GB GPU, with 8 GB of KV cache",
        model="llama3-8b",
        kv_memory=8 * 10**9,
        published={"max": {"mean_running": 7}, "paged": {"mean_running": 49}},
        source="tspeterkim/paged-attention-minimal, requests run at once",
        block_size=256,
    ),
}
