"""Reading Meta's params.json into a `Config`.

The file omits several values that config.json states: the MLP's width, the context length and
usually the RoPE scaling factor. Meta's own code computes or hard-codes them, and so does this file.
"""

import math
from pathlib import Path

from paged_llama.base.errors import BadInput
from paged_llama.model.config.shape import Config, RopeScaling, unsupported
from paged_llama.model.folder import MISTRAL_LAYOUT, MISTRAL_WEIGHTS, JsonObject, read_json

LLAMA_3_2_SHAPES = ((2048, 16), (3072, 28))  # (dim, n_layers) of the 1B and 3B models


def read_params_json(path: Path) -> Config:
    params = read_json(path)
    # Mistral's file has the same name, but other keys, and its weights are in another format.
    if "hidden_dim" in params or any(path.parent.glob(MISTRAL_WEIGHTS)):
        raise BadInput(f"{path.parent} {MISTRAL_LAYOUT}")
    if params.get("quantization_args"):
        raise unsupported("a quantised model")
    if params.get("moe_args") or params.get("vision_chunk_size", -1) > 0:
        raise unsupported("a vision or mixture-of-experts model")

    rope_scaling = _rope_scaling(params)
    return Config(
        dim=params["dim"],
        layers=params["n_layers"],
        heads=params["n_heads"],
        kv_heads=params.get("n_kv_heads") or params["n_heads"],
        head_dim=params["dim"] // params["n_heads"],
        hidden=_feed_forward_width(params),
        vocab=params["vocab_size"],
        context=131_072 if rope_scaling else 8192,  # scaled RoPE means Llama 3.1 or later
        eps=float(params.get("norm_eps", 1e-5)),
        rope_theta=float(params.get("rope_theta", 500_000)),
        rope_scaling=rope_scaling,
        stored_dtype="bfloat16",
    )


def _feed_forward_width(params: JsonObject) -> int:
    """Meta's formula: 8/3 of `dim`, times a multiplier, rounded up to a multiple of `multiple_of`.

    With 8/3, SwiGLU's three matrices have as many weights as a classic MLP's two of width 4 * dim.
    """
    multiplier = params.get("ffn_dim_multiplier") or 1
    width = int(multiplier * (8 * params["dim"] // 3))
    multiple: int = params.get("multiple_of", 256)
    return multiple * math.ceil(width / multiple)


def _rope_scaling(params: JsonObject) -> RopeScaling | None:
    """The file seldom gives the factor. Llama 3.2 (1B, 3B) was trained with 32, and 3.1 with 8."""
    if not params.get("use_scaled_rope"):
        return None
    is_llama_3_2 = (params["dim"], params["n_layers"]) in LLAMA_3_2_SHAPES
    default_factor = 32 if is_llama_3_2 else 8
    return RopeScaling(float(params.get("rope_scaling_factor") or default_factor))
