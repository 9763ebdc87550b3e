"""--quantization int8: its matmul on every kind of processor, and the models that use it."""

import os
import platform
import sys

import pytest
import torch
from support import assert_one_message, command, outside_model, process, save_tiny_llama, tokens

from paged_llama import LLM, SamplingParams, kernels, paged
from paged_llama.kernels.cpu import processor, team
from paged_llama.kernels.cpu.int8_matmul import Int8Linear
from paged_llama.kernels.cpu.panels import BAND
from paged_llama.options import Options
from paged_llama.run import prepare

INT8 = ("--quantization", "int8")
# Sylvester's Hadamard matrix, by its definition.
MIX = torch.tensor([[(-1) ** (i & j).bit_count() / 8 for j in range(64)] for i in range(64)])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def on_the_grid(rows, groups):
    """A matrix that 8 bits hold exactly. Its first two rows are all 127s and all -127s."""
    integers = torch.randint(-127, 128, (rows, groups, 64))
    integers[:, :, 5] = 127
    integers[0] = 127
    integers[1] = -127
    scales = 2.0 ** torch.randint(-9, -5, (rows, groups, 1))
    return ((integers * scales) @ MIX).flatten(1)


def assert_exact(got, x, weight):
    torch.testing.assert_close(got.double(), x.double() @ weight.double().T, atol=1e-4, rtol=1e-6)


def error(got, right):
    return float((got.float() - right).norm() / right.norm())


@pytest.mark.parametrize("threads", [1, 3, 7])
def test_numbers_that_8_bits_hold_are_multiplied_exactly(monkeypatch, threads):
    monkeypatch.setattr(team, "size", lambda: threads)
    weight, x = on_the_grid(1100, 3), on_the_grid(BAND + 3 + threads, 3)
    linear = Int8Linear(weight)
    assert_exact(linear(x), x, weight)
    assert torch.equal(linear.rows(torch.arange(1100)), weight)


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (64, 64), (77, 35), (200, 130)])
def test_any_shape_is_within_a_percent_whatever_else_is_in_the_batch(stored, outputs, inputs):
    weight, x = torch.randn(outputs, inputs).to(stored), torch.randn(40, 2 * inputs)[:, ::2]
    linear = Int8Linear(weight)
    whole = linear(x)
    assert error(whole, x @ weight.float().T) < 0.01
    assert error(linear.rows(torch.arange(outputs)), weight.float()) < 0.007
    assert torch.equal(Int8Linear(weight, torch.bfloat16)(x), whole.bfloat16())
    for rows in range(1, 18):
        assert torch.equal(linear(x[:rows]), whole[:rows])


def test_an_outlier_does_not_drown_its_group():
    weight, x = torch.randn(64, 64), torch.randn(64, 64)
    weight[:, 3] = 0
    x[:, 3] = 30
    # Unmixed, x would be rounded to steps of 30 / 127, which is an error of 7%.
    assert error(Int8Linear(weight)(x), x @ weight.T) < 0.035


def test_zeros_stay_zero_and_nan_stays_nan():
    weight, x = torch.randn(8, 128), torch.randn(3, 128)
    weight[2] = x[0] = 0
    x[1, 70] = torch.nan
    out = Int8Linear(weight)(x)
    assert not out[0].any() and out[1].isnan().all() and out[2, 2] == 0 and out[2].isfinite().all()
    with pytest.raises(ValueError, match="rows of 128"):
        Int8Linear(weight)(x[:, :100])


ELSEWHERE = """
import sys, torch
from paged_llama.kernels.cpu.int8_matmul import DOT, Int8Linear
from paged_llama.kernels.cpu.matmul import PackedLinear

weight, x = torch.load(sys.argv[1])
linear = Int8Linear(weight)
results = [linear(x[:rows]) for rows in (*range(1, 9), len(x))]
results += [linear.rows(torch.arange(len(weight))), PackedLinear(weight.bfloat16())(x)]
torch.save(results, sys.argv[1])
print(DOT.emit.__name__)
"""
AVX2 = "+avx,+avx2,+fma"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("features", "way"),
    [
        ("", "portable"),
        (AVX2, "avx2"),  # most laptops before 2022
        (f"{AVX2},+avxvnni", "vnni"),  # Intel's since then
        (f"{AVX2},+avx512f,+avx512bw,+avx512vl", "avx2"),
    ],
)
def test_other_processors(tmp_path, features, way):
    if not set(features.replace("+", "").split(",")) <= processor.FEATURES | {""}:
        pytest.skip(f"this {platform.machine()} cannot run that code")
    weight, x = on_the_grid(77, 2), on_the_grid(BAND + 3, 2)
    torch.save((weight, x), tmp_path / "data.pt")
    target = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features}
    result = process("-c", ELSEWHERE, tmp_path / "data.pt", env=os.environ | target)
    assert result.out.strip() == f"_dot_{way}", result.err
    *products, rows, in_16_bits = torch.load(tmp_path / "data.pt")
    for product in products:
        assert_exact(product, x[: len(product)], weight)
    assert torch.equal(rows, weight)
    assert_exact(in_16_bits, x, weight.bfloat16())


# ---- Whole models ------------------------------------------------------------------------------


def logits(run, prompt):
    ids = torch.tensor(prompt)
    everywhere = torch.arange(len(prompt))

    def attend(layer, q, k, v):
        return kernels.causal_attention(q, k, v)

    return paged.forward(run.model, ids, everywhere, everywhere, attend)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_logits_are_close_to_transformers_but_the_default_is_exact(tiny, dtype):
    with torch.no_grad():
        right = outside_model(tiny)(torch.tensor([tokens(60)])).logits[0]
    exact = prepare(Options(model=tiny, device="cpu"), with_prompts=False)
    assert error(logits(exact, tokens(60)), right) < 1e-4
    options = Options(model=tiny, device="cpu", dtype=dtype, quantization="int8")
    assert 0.01 < error(logits(prepare(options, with_prompts=False), tokens(60)), right) < 0.08


def test_the_weights_take_the_bytes_that_the_budget_counts(tmp_path):
    folder = save_tiny_llama(tmp_path, num_key_value_heads=4, intermediate_size=128)
    run = prepare(Options(model=folder, device="cpu", quantization="int8"), with_prompts=False)
    model = run.model
    held = model.embed.__self__.panels.nbytes + model.head.panels.nbytes + model.norm.nbytes
    for layer in model.layers:
        held += layer.attention_norm.nbytes + layer.mlp_norm.nbytes
        held += sum(m.panels.nbytes for m in (layer.qkv, layer.out, layer.gate_up, layer.down))
    assert run.weight_bytes == held < 1.15 * outside_model(folder).num_parameters()


def test_both_scripts_and_the_python_api_agree_whatever_the_schedule(decode, tiny):
    prompts = [tokens(40), tokens(9), tokens(23)]
    together = decode("paged", prompts, 12, *INT8)
    assert together.json["config"]["quantization"] == "int8"
    tight = decode("paged", prompts, 12, *INT8, "--num-blocks", 5, "--max-batch-tokens", 7)
    assert tight.answers == together.answers == decode("naive", prompts, 12, *INT8).answers
    llm = LLM(tiny, device="cpu", num_blocks=20, quantization="int8")
    params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
    results = llm.generate(prompts, params)
    assert [[result.outputs[0].token_ids] for result in results] == together.answers


def test_a_dtype_that_cannot_take_it_gets_one_line(tiny):
    result = command("paged", 1, "--model", tiny, "--device", "cpu", "--dtype", "float16", *INT8)
    assert_one_message(result, 2, "--quantization", "bfloat16")


@pytest.mark.parametrize("kind", ["qwen2", "qwen3"])
def test_qwen_keeps_its_biases_and_norms(tmp_path, kind):
    from transformers import AutoConfig, AutoModelForCausalLM

    save_tiny_llama(tmp_path)  # for its tokenizer
    shape = {"vocab_size": 260, "hidden_size": 96, "intermediate_size": 104, "head_dim": 16}
    shape |= {"num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 3}
    config = AutoConfig.for_model(kind, **shape, initializer_range=0.1, tie_word_embeddings=True)
    model = AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            weight.normal_(0 if "bias" in name else 1, 0.5)
    model.save_pretrained(tmp_path)
    options = Options(model=str(tmp_path), device="cpu", quantization="int8")
    got = logits(prepare(options, with_prompts=False), tokens(30))
    assert 0.005 < error(got, model(torch.tensor([tokens(30)])).logits[0]) < 0.05


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="has run on Linux only")
def test_workers_whose_shares_are_whole_groups_give_the_scripts_tokens(tmp_path):
    model = save_tiny_llama(tmp_path, hidden_size=128, intermediate_size=128)
    flags = [2, "--model", model, "--device", "cpu", "--max-new-tokens", 12, "--num-blocks", 60]
    flags += ["--prompt", "One", "--prompt", "Two", "--ignore-eos", "--json"]
    shared = process("-m", "paged_llama", "parallel", *flags, "--workers", 2, *INT8)
    assert shared.answers == command("paged", *flags, *INT8).answers
    assert shared.answers != command("paged", *flags).answers
