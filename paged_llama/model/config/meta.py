"""Meta's params.json, which leaves to Meta's code much that config.json spells out."""

import math
from pathlib import Path

from paged_llama.base.errors import BadInput
from paged_llama.model.config.shape import Config, RopeScaling, unsupported
from paged_llama.model.folder import MISTRAL_LAYOUT, MISTRAL_WEIGHTS, JsonObject, read_json

LLAMA_3_2_SHAPES = ((2048, 16), (3072, 28))  # the width and layers of 1B and of 3B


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
        context=131_072 if rope_scaling else 8192,
        eps=float(params.get("norm_eps", 1e-5)),
        rope_theta=float(params.get("rope_theta", 500_000)),
        rope_scaling=rope_scaling,
        stored_dtype="bfloat16",
    )


def _feed_forward_width(params: JsonObject) -> int:
    """As Meta's code has it: 8/3 of the model's width, scaled, and rounded up to a multiple."""
    multiplier = params.get("ffn_dim_multiplier") or 1
    width = int(multiplier * (8 * params["dim"] // 3))
    multiple: int = params.get("multiple_of", 256)
    return multiple * math.ceil(width / multiple)


def _rope_scaling(params: JsonObject) -> RopeScaling | None:
    """The file says whether RoPE is scaled, but seldom how much. The model's shape tells."""
    if not params.get("use_scaled_rope"):
        return None
    is_llama_3_2 = (params["dim"], params["n_layers"]) in LLAMA_3_2_SHAPES
    trained_with = 32 if is_llama_3_2 else 8
    return RopeScaling(float(params.get("rope_scaling_factor") or trained_with))
