"""Real and random checkpoints, in both formats, against other people's implementations."""

import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import (
    META_TOKENIZER,
    assert_one_message,
    command,
    edit_json,
    greedy,
    outside_model,
    pretend,
    save_tiny_llama,
    tokens,
    use_outside_packages,
)
from support.attention_cases import plain_attention

from paged_llama import paged
from paged_llama.base.errors import BadInput
from paged_llama.device import pick_device
from paged_llama.kernels import causal_attention
from paged_llama.model.config import read_config
from paged_llama.options import SMALL_MODEL, Options
from paged_llama.run import prepare

LLAMA_3_2_ROPE = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def our_logits(folder, ids):
    """At every tenth position, from the scripts' forward pass."""
    model = prepare(
        Options(model=str(folder), device="cpu", num_blocks=1), with_prompts=False
    ).model
    positions = torch.arange(len(ids))
    return paged.forward(
        model,
        torch.tensor(ids),
        positions,
        positions[9::10],
        lambda _, *qkv: causal_attention(*qkv),
    )


def assert_like_transformers(folder, ids):
    expected = outside_model(str(folder))(torch.tensor([ids])).logits[0, 9::10]
    torch.testing.assert_close(our_logits(folder, ids), expected, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("script", "kernel"), [("naive", "torch"), ("paged", "cpu")])
def test_smollm2_gives_transformers_tokens(script, kernel):
    from transformers import AutoTokenizer

    texts = ["Why is the sky blue?", "Write a Python function that reverses a list.", "Hola 🦙"]
    prompts = [word for text in texts for word in ("--prompt", text)]
    flags = [
        "--device",
        "cpu",
        "--max-new-tokens",
        20,
        "--ignore-eos",
        "--max-seq-len",
        99,
        "--json",
    ]
    result = command(script, "--model", SMALL_MODEL, *prompts, *flags, "--attention", kernel)
    tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL)
    for text, request, (answer,) in zip(
        texts, result.json["requests"], result.answers, strict=True
    ):
        chat = [{"role": "user", "content": text}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        assert request["prompt_token_ids"] == ids
        assert answer == greedy(SMALL_MODEL, ids, 20)


@pytest.mark.parametrize(
    "changes",
    [
        {"shard": "100KB"},
        {"dtype": torch.bfloat16, "tie_word_embeddings": True},
        {"dtype": torch.float16, "head_dim": 24, "num_key_value_heads": 4},
    ],
)
def test_hugging_face_format(tmp_path, changes):
    assert_like_transformers(save_tiny_llama(tmp_path, **changes), tokens(300))


@pytest.mark.parametrize("older_file", [False, True])
def test_llama_3_2_rope_on_a_long_prompt(tmp_path, older_file):
    rope = LLAMA_3_2_ROPE | {"rope_theta": 500_000.0}
    save_tiny_llama(tmp_path, rope_parameters=rope, max_position_embeddings=131_072, head_dim=64)
    outside_model(str(tmp_path))
    if older_file:
        older = {"rope_parameters": ..., "rope_theta": 500_000.0, "rope_scaling": LLAMA_3_2_ROPE}
        edit_json(tmp_path / "config.json", **older)
    assert_like_transformers(tmp_path, tokens(400))


@pytest.fixture(scope="module")
def meta_llama():
    """A tiny model from Meta's own code: its settings, weights, a prompt and the logits."""
    use_outside_packages("llama_models")
    from fairscale.nn.model_parallel import initialize
    from llama_models.llama3.args import ModelArgs
    from llama_models.llama3.model import Transformer
    from llama_models.llama3.tokenizer import Tokenizer

    params = {"dim": 32, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "vocab_size": 128_256}
    params |= {"multiple_of": 16, "ffn_dim_multiplier": 1.3, "norm_eps": 1e-5}
    params |= {"rope_theta": 500_000.0, "use_scaled_rope": True}
    text = " ".join(f"Line {n}: héllo,  世界 🦙 it's\n" for n in range(22))
    ids = Tokenizer(META_TOKENIZER).encode(text, bos=True, eos=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        initialize.initialize_model_parallel(1)
        model = Transformer(ModelArgs(max_batch_size=1, max_seq_len=512, **params))
        torch.manual_seed(0)
        for weight in model.parameters():
            weight.data.normal_(1.0 if weight.dim() == 1 else 0.0, 0.2)
        logits = model.forward(torch.tensor([ids]), 0)[0, 9::10].clone()
        initialize.destroy_model_parallel()
        torch.distributed.destroy_process_group()
    return params, model.state_dict(), text, ids, logits


def save_meta(folder, params, weights, shards=1):
    folder.mkdir(exist_ok=True)
    (folder / "params.json").write_text(json.dumps(params))
    shutil.copy(META_TOKENIZER, folder)
    for shard in range(shards):
        part = {}
        for name, weight in weights.items():
            axis = 1 if name.endswith(("wo.weight", "w2.weight")) else 0
            part[name] = weight if weight.dim() == 1 else weight.chunk(shards, axis)[shard].clone()
        torch.save(part, folder / f"consolidated.{shard:02}.pth")


@pytest.mark.slow
@pytest.mark.parametrize(("subfolder", "shards"), [(".", 1), ("original", 2)])
def test_metas_format(tmp_path, meta_llama, subfolder, shards):
    params, weights, text, ids, logits = meta_llama
    save_meta(tmp_path / subfolder, params, weights, shards)
    run = prepare(Options(model=str(tmp_path), device="cpu", num_blocks=1), with_prompts=False)
    assert run.tokenizer.encode(text) == ids and len(ids) > 300
    torch.testing.assert_close(our_logits(tmp_path, ids), logits, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_metas_format_with_a_shard_missing(tmp_path, meta_llama):
    save_meta(tmp_path, *meta_llama[:2], shards=2)
    (tmp_path / "consolidated.01.pth").unlink()
    assert_one_message(command("paged", 1, "--model", tmp_path), 2, "shard missing")


@pytest.mark.slow
def test_a_pickle_that_would_run_code(tmp_path, meta_llama):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    save_meta(tmp_path, meta_llama[0], {})
    torch.save({"norm.weight": Trap()}, tmp_path / "consolidated.00.pth")
    assert_one_message(command("paged", 1, "--model", tmp_path), 2, "could run code")
    assert not (tmp_path / "ran").exists()


@pytest.fixture(scope="module")
def llama3_hf(tmp_path_factory):
    """Hugging Face's format with Meta's real tokenizer, and a config that lists one stop token."""
    use_outside_packages("llama_models")
    folder = tmp_path_factory.mktemp("llama3")
    save_tiny_llama(folder, vocab_size=128_256, hidden_size=32, eos_token_id=128_001)
    (folder / "tokenizer.json").unlink()
    shutil.copy(META_TOKENIZER, folder)
    return folder


@pytest.mark.slow
def test_hugging_face_format_with_metas_tokenizer(llama3_hf, meta_llama):
    assert_like_transformers(llama3_hf, meta_llama[3])


@pytest.mark.parametrize("script", ["naive", "paged"])
def test_end_of_turn_stops_though_the_config_does_not_list_it(llama3_hf, monkeypatch, script):
    monkeypatch.setattr("paged_llama.sampling.likeliest", lambda logits: [128_009] * len(logits))
    result = command(script, "--model", llama3_hf, "--prompt", "Hi", "--kv-memory", "1MB", "--json")
    (request,) = result.json["requests"]
    assert request["outputs"] == [{"token_ids": [128_009], "text": "", "finish_reason": "stop"}]


@pytest.mark.parametrize(
    ("dim", "layers", "heads", "multiplier", "multiple", "hidden", "factor"),
    [
        (4096, 32, 32, 1.3, 1024, 14336, 8),
        (2048, 16, 32, 1.5, 256, 8192, 32),
        (3072, 28, 24, 1.0, 256, 8192, 32),
    ],
)
def test_real_shapes_from_params_json(
    tmp_path, dim, layers, heads, multiplier, multiple, hidden, factor
):
    params = {
        "dim": dim,
        "n_layers": layers,
        "n_heads": heads,
        "n_kv_heads": 8,
        "vocab_size": 128_256,
    }
    params |= {"ffn_dim_multiplier": multiplier, "multiple_of": multiple, "use_scaled_rope": True}
    (tmp_path / "params.json").write_text(json.dumps(params))
    config = read_config(tmp_path)
    assert (config.hidden, config.rope_scaling.factor) == (hidden, factor)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("script", ["naive", "paged"])
def test_each_dtype_and_a_tiny_temperature(decode, tiny, script, dtype):
    prompts = [tokens(30, seed) for seed in range(6)]
    result = decode(script, prompts, 2, "--dtype", dtype, "--temperature", 1e-4)
    assert result.json["config"]["dtype"] == dtype
    same = [
        [greedy(tiny, p, 2)] == answer for p, answer in zip(prompts, result.answers, strict=True)
    ]
    assert sum(same) >= (6 if dtype == "float32" else 4)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_loaded_model_keeps_no_file_mapped(tmp_path, dtype):
    options = Options(model=save_tiny_llama(tmp_path, torch.bfloat16), device="cpu", dtype=dtype)
    model = prepare(options, with_prompts=False).model
    assert model.layers and str(tmp_path) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize(
    ("new", "heads", "kv_heads"), [(1, 8, 2), (7, 9, 3), (20, 4, 4), (5, 4, 1)]
)
def test_plain_attention_asks_only_what_cudas_lean_kernel_offers(new, heads, kv_heads):
    """That kernel takes a mask, but only with four axes and as many key heads as query heads."""
    q, (k, v) = torch.randn(new, heads, 16), torch.randn(2, 20, kv_heads, 16)
    functional = torch.nn.functional
    with mock.patch.object(
        functional, "scaled_dot_product_attention", wraps=functional.scaled_dot_product_attention
    ) as call:
        out = causal_attention(q, k, v)
    torch.testing.assert_close(out, plain_attention(q, k, v).float())
    assert len({(x.shape[:-2], x.dim(), x.stride(-1)) for x in call.call_args.args}) == 1
    assert call.call_args.args[0].dim() == 4 and not call.call_args.kwargs.get("enable_gqa")


@pytest.mark.parametrize(
    ("capability", "built", "usable"),
    [
        ((6, 1), "sm_75 sm_80 sm_90 compute_90", False),
        ((7, 0), "sm_75 sm_80 sm_90 compute_90", False),
        ((7, 5), "sm_75 sm_80", True),
        ((8, 9), "sm_75 sm_86 sm_90a", True),
        ((12, 0), "sm_80 sm_90", False),
        ((12, 0), "sm_80 sm_90 compute_90", True),
        ((12, 1), "sm_100 sm_120", True),
        ((9, 4), "gfx90a gfx942", True),
    ],
)
def test_a_gpu_that_torch_has_no_code_for(monkeypatch, capsys, capability, built, usable):
    with pretend.gpu(capability=capability), monkeypatch.context() as patch:
        patch.setattr(torch.version, "cuda", "13.0")
        patch.setattr(torch.cuda, "get_arch_list", built.split)
        assert pick_device("auto").type == ("cuda" if usable else "cpu")
        assert ("using the CPU" in capsys.readouterr().err) != usable
        if not usable:
            with pytest.raises(BadInput, match="no code for this GPU .sm_{}{}".format(*capability)):
                pick_device("cuda")
