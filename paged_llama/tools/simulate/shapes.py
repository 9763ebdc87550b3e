"""The shape of the model that `--model` names: a built-in one, or any decoder's config.json.

Sizing a cache needs only a few fields of a config, so this reads many models that the scripts
cannot run.
"""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from paged_llama.base.errors import BadInput
from paged_llama.model import config, hub
from paged_llama.model.config import Config

Fields = dict[str, Any]  # the contents of a config.json

# Built-in shapes need no download. The numbers are from Meta's llama-models and Qwen's config.json.
_LLAMA_8B = Config(
    dim=4096, layers=32, heads=32, kv_heads=8, head_dim=128, hidden=14_336, vocab=128_256
)
_LLAMA_70B = replace(_LLAMA_8B, dim=8192, layers=80, heads=64, hidden=28_672)
_LLAMA_3_1_8B = replace(_LLAMA_8B, context=131_072)
_LLAMA_3_1_70B = replace(_LLAMA_70B, context=131_072)
BUILT_IN = {
    "llama3-8b": _LLAMA_8B,
    "llama3-70b": _LLAMA_70B,
    "llama3.1-8b": _LLAMA_3_1_8B,
    "llama3.1-70b": _LLAMA_3_1_70B,
    "llama3.1-405b": replace(_LLAMA_3_1_8B, dim=16_384, layers=126, heads=128, hidden=53_248),
    "llama3.2-1b": replace(_LLAMA_3_1_8B, dim=2048, layers=16, head_dim=64, hidden=8192, tied=True),
    "llama3.2-3b": replace(_LLAMA_3_1_8B, dim=3072, layers=28, heads=24, hidden=8192, tied=True),
    "llama3.3-70b": _LLAMA_3_1_70B,
    "qwen3-32b": Config(
        dim=5120,
        layers=64,
        heads=64,
        kv_heads=8,
        head_dim=128,
        hidden=25_600,
        vocab=151_936,
        context=40_960,
        qk_norm=True,
    ),
    "opt-13b": Config(
        dim=5120,
        layers=40,
        heads=40,
        kv_heads=40,
        head_dim=128,
        # OPT's MLP has two matrices, 20,480 wide. Config assumes three, so scale the width by 2/3.
        hidden=20_480 * 2 // 3,
        vocab=50_272,
        context=2048,
        tied=True,
    ),
}
# A Llama's name on Hugging Face, in lower case: meta-llama/meta-llama-3-8b-instruct.
_LLAMA_NAME = re.compile(
    r"(meta-llama/)?(meta-)?llama[- ]?(?P<version>[\d.]+)[- ](?P<size>\d+b)(-instruct)?"
)

# Published files leave these fields to transformers' defaults, which differ by model type.
_DEFAULTS = config.RUNNABLE | {
    "gemma2": {"sliding_window_pattern": 2},
    "gemma3_text": {
        "sliding_window_pattern": 6,
        "head_dim": 256,
        "max_position_embeddings": 131_072,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "vocab_size": 262_208,
    },
}
# Other architectures' names for Llama's fields.
_SYNONYMS = {
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_embd": "hidden_size",
    "n_positions": "max_position_embeddings",
    "num_kv_heads": "num_key_value_heads",
    "kv_channels": "head_dim",
}
# Our formulas assume that every layer caches one key and one value for each token. A config field
# whose name matches this pattern marks a model that does not, for the reason on the right.
_UNSIZABLE_FIELD = re.compile(
    r"""
      mamba | ssm_ | state_size | ^linear_ | conv_ | recurrent | hybrid | block_types  # RNN state
    | ^index | _chunk | window_size | ^swa_                        # attention to some tokens only
    | kv_shar | kv_source | cross_attention | encoder_decoder      # another layer's keys
    | per_layer | per_stack | block_configs                        # layers that differ
    | ^global_head | ^dim_head | ^v_head                           # heads that differ
    """,
    re.VERBOSE,
)


def find(name: str) -> Config:
    """Look up a model's shape: first as a local path, then in BUILT_IN, then on Hugging Face."""
    if not os.path.exists(name):
        short_name = _short_name(name)
        if short_name in BUILT_IN:
            return BUILT_IN[short_name]
        if re.fullmatch(r"\w[\w. -]*", name):  # a name on Hugging Face has an owner and a slash
            known = ", ".join(BUILT_IN)
            raise BadInput(f"--model {name} is neither a file, a folder nor one of {known}")
    folder = hub.find_config(name)
    hub.fetch_extras(name, [folder / file for file in config.QUANTISATION_FILES], insist=False)
    return config.read_config(folder, _read_shape)


def _short_name(name: str) -> str:
    """Turn a name on Hugging Face into the form that BUILT_IN uses."""
    name = name.lower().removeprefix("facebook/").removeprefix("qwen/")
    llama = _LLAMA_NAME.fullmatch(name)
    return f"llama{llama['version']}-{llama['size']}" if llama else name


def _read_shape(path: Path) -> Config:
    fields = _normalise_fields(config.read_json(path))
    _refuse_unsizable_layers(fields)
    difference = _difference_from_llama(fields)
    if fields.get("multi_query") and not fields.get("new_decoder_architecture"):
        fields["num_key_value_heads"] = 1  # Falcon and StarCoder set multi_query instead
    if difference:
        # Such a model's weights are not counted. These two sizes then serve only to estimate its
        # activations, so usual values will do where the file has none.
        fields["intermediate_size"] = fields.get("intermediate_size") or 4 * fields["hidden_size"]
        fields["vocab_size"] = fields.get("vocab_size") or 32_000
    shape = config.shape_of(fields, path.parent)
    return replace(shape, latent=_latent_size(fields), unlike_llama=difference)


def _normalise_fields(raw: Fields) -> Fields:
    """Flatten a multimodal model's `text_config`, use Llama's field names, and add defaults."""
    flat = raw | (raw.get("text_config") or {})
    renamed = {_SYNONYMS.get(name, name): value for name, value in flat.items()}
    return _DEFAULTS.get(renamed["model_type"], {}) | renamed


def _enabled_fields(fields: Fields) -> list[str]:
    """The names of the fields that are set. Null, false or 0 switches a feature off."""
    return [name for name, value in fields.items() if value]


def _latent_size(fields: Fields) -> int:
    """With latent attention, the numbers that a layer caches for a token. Otherwise 0."""
    if not fields.get("kv_lora_rank"):
        return 0
    size: int = fields["kv_lora_rank"] + fields["qk_rope_head_dim"]
    return size


def _refuse_unsizable_layers(fields: Fields) -> None:
    layer_types = set(fields.get("layer_types") or [])
    causes = sorted(layer_types - {"full_attention", "sliding_attention"})
    for name in _enabled_fields(fields):
        if name == "v_head_dim" and _latent_size(fields):
            continue  # latent attention caches no values, so their size does not matter
        if _UNSIZABLE_FIELD.search(name):
            causes.append(name)
    if causes:
        raise BadInput(
            f"{fields['model_type']} has layers other than plain attention ({causes[0]}), "
            "and their cache cannot be sized"
        )


def _difference_from_llama(fields: Fields) -> str:
    """Why the weights cannot be counted as a Llama's are. Empty if they can."""
    names = _enabled_fields(fields)
    if any("expert" in name for name in names):
        return "experts"
    if _latent_size(fields):
        return "latent attention"
    if "text_config" in names or "vision_config" in names:
        return "more than a text model"
    if not (_has_gated_mlp(fields) and "intermediate_size" in names and "vocab_size" in names):
        return "layers unlike Llama's"
    return ""


def _has_gated_mlp(fields: Fields) -> bool:
    """Whether the MLP has three matrices, as Llama's has. No config says so outright."""
    activation = fields.get("hidden_activation") or fields.get("hidden_act") or "silu"
    like_gemma = "gelu" in activation and "rms_norm_eps" in fields
    return activation in ("silu", "swish") or like_gemma
