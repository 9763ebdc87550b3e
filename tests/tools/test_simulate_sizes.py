"""`simulate` on other models than Llama: their caches, their weights, and the cards they need."""

import json

import pytest
import torch
from support import assert_one_message, command

from paged_llama.model.checkpoint import parameters
from paged_llama.tools.simulate.shapes import BUILT_IN, find

SIZES = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"


def config(kind, *sizes, **others):
    fields = dict(zip([*SIZES.split(), "vocab_size"], sizes, strict=True))
    return {"model_type": kind, "max_position_embeddings": 32_768} | fields | others


LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "v_head_dim": 128, "n_routed_experts": 256}
ALTERNATING = {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"] * 12}
PUBLIC = {  # the published shapes
    "qwen2.5-7b": config("qwen2", 3584, 18_944, 28, 28, 4, 152_064, sliding_window=4096),
    "qwen3-0.6b": config("qwen3", 1024, 3072, 28, 16, 8, 151_936, tie_word_embeddings=True),
    "qwen3-8b": config("qwen3", 4096, 12_288, 36, 32, 8, 151_936, head_dim=128),
    "qwen3-32b": config("qwen3", 5120, 25_600, 64, 64, 8, 151_936, head_dim=128),
    "mistral-7b": config("mistral", 4096, 14_336, 32, 32, 8, 32_768, sliding_window=None),
    "mixtral": config("mixtral", 4096, 14_336, 32, 32, 8, 32_000, num_local_experts=8),
    "gpt-oss": config("gpt_oss", 2880, 2880, 24, 64, 8, 201_088, head_dim=64, num_local_experts=32)
    | ALTERNATING,
    "deepseek-v3": config("deepseek_v3", 7168, 18_432, 61, 128, 128, 129_280, **LATENT),
    "llama-70b": config("llama", 8192, 28_672, 80, 64, 8, 128_256),
}


@pytest.fixture
def simulate(tmp_path):
    def run(fields, flags):
        (tmp_path / "config.json").write_text(json.dumps(fields))
        return command("simulate", "--model", tmp_path, *flags.split())

    return run


@pytest.mark.parametrize(
    ("name", "count", "token"),
    [
        ("qwen2.5-7b", 7_615_616_512, 57_344),
        ("qwen3-0.6b", 596_049_920, 114_688),
        ("qwen3-8b", 8_190_735_360, 147_456),
        ("mistral-7b", 7_248_023_552, 131_072),
        ("mixtral", None, 131_072),
        ("gpt-oss", None, 49_152),
        ("deepseek-v3", None, 70_272),
    ],
)
def test_public_models(simulate, name, count, token):
    flags = "--kv-memory 10GB --chat-tokens 100 --json"
    result = simulate(PUBLIC[name], flags).json
    assert (result["weight_bytes"], result["kv_bytes_per_token"]) == (count and 2 * count, token)
    halved = simulate(PUBLIC[name], f"{flags} --kv-dtype fp8").json
    assert (halved["weight_bytes"], halved["slots"]) == (count and 2 * count, 2 * 10**10 // token)


COUNTED = [
    "qwen2",
    "qwen3",
    "mistral",
    "gemma",
    "gemma2",
    "gemma3_text",
    "phi3",
    "olmo2",
    "granite",
]
UNCOUNTED = ["gpt2", "gpt_bigcode", "falcon", "starcoder2", "phi", "gemma3", "mistral3"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", COUNTED + UNCOUNTED)
def test_the_cache_and_the_count_are_those_of_transformers_model(tmp_path, kind):
    from transformers import AutoConfig, AutoModelForCausalLM

    AutoConfig.for_model(kind).save_pretrained(tmp_path)
    ours, text = find(str(tmp_path)), AutoConfig.for_model(kind).get_text_config()
    with torch.device("meta"), torch.no_grad():
        model = AutoModelForCausalLM.from_config(text)
        cache = model(torch.zeros(1, 1, dtype=torch.long), use_cache=True).past_key_values
    numbers = sum(layer.keys.numel() + layer.values.numel() for layer in cache.layers)
    assert 2 * ours.layers * ours.kv_heads * ours.head_dim == numbers
    assert ours.windowed_layers == sum(cache.is_sliding)
    assert bool(ours.unlike_llama) == (kind in UNCOUNTED)
    if kind in COUNTED:  # some have norms that Llama has not
        assert parameters(ours) == pytest.approx(model.num_parameters(), rel=1e-3)


def test_a_nested_config_that_leaves_much_to_defaults(simulate):
    text = {"model_type": "gemma3_text", "hidden_size": 3840, "num_hidden_layers": 48}
    text |= {"num_attention_heads": 16, "num_key_value_heads": 8, "sliding_window": 1024}
    out = simulate({"model_type": "gemma3", "text_config": text}, "--chat-tokens 8000").out
    assert "2 x 48 layers x 8 KV heads x 256 x 2 bytes" in out and "40 layers keep 1,024" in out


@pytest.mark.parametrize(("tokens", "blocks"), [(8000, 255), (100, 7)])
def test_a_windowed_layer_holds_only_the_blocks_that_its_window_touches(simulate, tokens, blocks):
    # 128 tokens touch at most 9 blocks, and the other half of the layers take all 500.
    result = simulate(PUBLIC["gpt-oss"], f"--kv-memory 10GB --chat-tokens {tokens} --json").json
    reserved = 203_450 // ((8192 + 128) // 2)
    assert list(result["capacity"].values()) == [tokens, 12_715, blocks, reserved, 12_715 // blocks]


def test_a_simulation_refuses_what_it_would_get_wrong(simulate):
    wide = PUBLIC["mistral-7b"] | {"sliding_window": 4096}
    assert simulate(wide, "10 --json").json["context"] == 4096  # as in the scripts
    assert_one_message(simulate(wide, "10 --max-seq-len 5000"), 2, "sliding window")
    narrow = PUBLIC["mistral-7b"] | {"sliding_window": 128}
    assert_one_message(simulate(narrow, "10"), 2, "--chat-tokens", "--max-seq-len 128")
    assert simulate(PUBLIC["qwen2.5-7b"], "10 --json").json["context"] == 8192  # its window is off
    experts = simulate(PUBLIC["mixtral"], "10 --weight-memory 93GB")
    assert_one_message(experts, 2, "experts", "--chat-tokens")


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"model_type": "mamba", "state_size": 16}, "state_size"),
        (PUBLIC["llama-70b"] | {"mamba_d_state": 16}, "mamba_d_state"),
        (PUBLIC["qwen3-8b"] | {"layer_types": ["linear_attention"] * 36}, "linear_attention"),
        (PUBLIC["deepseek-v3"] | {"index_head_dim": 128}, "index_head_dim"),
        (PUBLIC["mixtral"] | {"v_head_dim": 64}, "v_head_dim"),
        ({"model_type": "other"}, "lacks 'hidden_size'"),
        (PUBLIC["gpt-oss"] | {"head_dim": "wide"}, "head_dim is 'wide'"),
    ],
)
def test_what_cannot_be_sized_is_refused_by_name(simulate, fields, name):
    assert_one_message(simulate(fields, "--chat-tokens 100"), 2, name)


@pytest.mark.parametrize("why", ["experts", "quantization_config", "hf_quant_config.json"])
def test_weights_that_cannot_be_counted_are_measured_or_asked_for(simulate, tmp_path, why):
    fields = PUBLIC["llama-70b"] | {why: {"bits": 8}}
    if why.endswith(".json"):
        (tmp_path / why).write_text('{"quantization": {"quant_algo": "FP8"}}')
    flags = "--gpu h100 --chat-tokens 2000 --json"
    assert_one_message(simulate(fields, flags), 2, "--weight-memory")
    assert simulate(fields, f"{flags} --weight-memory 70GB").json["weight_bytes"] == 70 * 10**9

    index = {"metadata": {"total_size": 1}, "weight_map": {"a": "1.st", "b": "2.st"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    (tmp_path / "1.st").write_bytes(bytes(3000))
    assert_one_message(simulate(fields, flags), 2, "--weight-memory")  # one is missing
    (tmp_path / "2.st").write_text("version https://git-lfs.github.com/spec/v1")
    assert_one_message(simulate(fields, flags), 2, "--weight-memory")
    (tmp_path / "2.st").write_bytes(bytes(4000))
    assert simulate(fields, flags).json["weight_bytes"] == 7000


def test_half_the_bytes_are_read_in_half_the_time(simulate):
    def rate(flags):
        flags = f"1 --max-seq-len 2048 --peak 1000000 --json {flags}"
        return simulate(PUBLIC["qwen3-8b"], flags).json["policies"]["paged"]["requests_per_second"]

    assert rate("--weight-memory 8190735360 --kv-dtype fp8") == pytest.approx(2 * rate(""))


@pytest.mark.parametrize(
    ("name", "gpus", "slot"),
    [
        ("llama-70b", 4, 327_680),
        ("llama-70b", 3, 327_680 * 9 // 8),
        ("llama-70b", 16, 327_680 * 2),
        ("deepseek-v3", 8, 70_272 * 8),
    ],
)
def test_the_gpu_with_the_most_heads_is_full_first(simulate, name, gpus, slot):
    result = simulate(PUBLIC[name], f"--gpus {gpus} --kv-memory 90GB --chat-tokens 100 --json")
    assert result.json["slots"] == 90 * 10**9 // slot


@pytest.mark.parametrize(
    ("flags", "vllms_slots"),
    [
        # From LMCache's FAQ.
        ("Qwen/Qwen3-32B --gpus 2 --gpu h100", 275_760),
        ("qwen3-32b --gpus 2 --gpu-memory 80GB", 275_760),
        ("llama3.1-70b --gpus 4 --gpu h100", 420_208),
        ("llama3.1-70b --gpus 4 --gpu-memory 80GB", 420_208),
        # From public logs. The second leaves 54.93 GiB for the cache.
        ("llama3-8b --gpu-memory 47.54GiB --gpu-memory-utilization 0.4", 1423 * 16),
        ("llama3-8b --gpu a100-80gb", 54.93 * 2**30 / 131_072),
    ],
)
def test_the_slots_are_those_that_vllm_finds(monkeypatch, flags, vllms_slots):
    monkeypatch.setattr("paged_llama.model.hub.find_config", None)  # nothing is downloaded
    result = command("simulate", "--model", *flags.split(), "--chat-tokens", 8000, "--json").json
    assert result["slots"] == pytest.approx(vllms_slots, rel=0.03)


def test_what_is_kept_back_follows_the_models_shape(simulate):
    def kept_back(fields):
        flags = "--gpu l40s --weight-memory 1GB --chat-tokens 100 --json"
        return simulate(fields, flags).json["kept_back_bytes"]

    assert kept_back(PUBLIC["gpt-oss"]) == 256 * 201_088 * 40  # in sampling
    small_vocabulary = PUBLIC["llama-70b"] | {"vocab_size": 32_000}
    assert kept_back(small_vocabulary) == 2048 * (3 * 28_672 + 4 * 8192) * 2  # in the MLP


@pytest.mark.slow
def test_the_built_in_qwen_has_as_many_weights_as_transformers_gives_it():
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**PUBLIC["qwen3-32b"]))
    assert parameters(BUILT_IN["qwen3-32b"]) == model.num_parameters()


def test_a_flag_overrides_the_card():
    def machine(flags):
        result = command("simulate", 1, "--gpu", "h100", "--json", *flags.split()).json
        return [result[key] for key in ("kv_memory", "bytes_per_second", "operations_per_second")]

    assert machine("--kv-memory 2GB --gpus 2") == [2e9, 2 * 3350e9, 2 * 989e12]
    assert machine("--peak 5")[1:] == [3350e9, 5e12]
    assert machine("--gpu-memory 40GB")[0] < machine("")[0] / 2


def test_a_preset_is_timed_as_its_own_card():
    def speeds(*flags):
        result = command("simulate", 1, *flags, "--json").json
        return result["bytes_per_second"], result["operations_per_second"]

    assert speeds("--preset", "llama3-8b-24gb") == speeds("--model=llama3-8b", "--gpu=rtx4090")
    assert speeds("--preset", "llama3-8b-24gb") == (1008e9, 165e12)
    assert speeds() == (1555e9, 312e12)
