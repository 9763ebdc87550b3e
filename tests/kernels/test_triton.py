"""The Triton kernel with no GPU: its answers in the interpreter, and its code from the compiler."""

import multiprocessing
import os
import re
import subprocess
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec

import pytest
import torch
from support import assert_one_message, command, greedy, pretend, tokens
from support.attention_cases import CASES, SHORT, Case

pytestmark = [
    pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed"),
    pytest.mark.slow,
]


def attention(*args):
    from paged_llama.kernels import triton_attention

    return triton_attention.attention(*args)


def command_over_junk(*args):
    with pretend.junk_in_new_caches():
        return command(*args)


def start_interpreting():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="module")
def interpret():
    """Call a function in a second process: Triton decides at import whether it interprets."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start_interpreting) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()


@pytest.fixture
def interpreted(decode, interpret, monkeypatch):
    monkeypatch.setitem(decode.__globals__, "command", lambda *a: interpret(command_over_junk, *a))
    return lambda *args, **how: decode(*args, "--attention", "triton", **how)


@pytest.mark.parametrize("name", CASES)
def test_kernel_matches_plain_attention(interpret, name):
    interpret(CASES[name].check, attention)


def test_naive_script_matches_transformers(interpreted, tiny):
    prompts, counts = [tokens(3), tokens(21), tokens(9)], [2, 4, 3]
    result = interpreted("naive", prompts, counts)
    assert result.json["config"]["attention"] == "triton"
    assert result.answers == [[greedy(tiny, p, n)] for p, n in zip(prompts, counts, strict=True)]


def test_paged_script_matches_transformers_through_sharing_and_preemption(interpreted, tiny):
    prompts = [tokens(10) + tokens(count) for count in (4, 3, 5)]
    flags = "--block-size", 5, "--num-blocks", 6, "--max-batch-tokens", 12
    result = interpreted("paged", prompts, 5, *flags)
    assert result.stats["preemptions"] and result.stats["cached_prompt_tokens"]
    assert result.answers == [[greedy(tiny, prompt, 5)] for prompt in prompts]


def test_smollm2s_shape(interpret):
    interpret(Case(SHORT, heads=9, kv_heads=3, dim=64).check, attention)


@pytest.mark.parametrize("architecture", [80, 90])
def test_llama_3_compiles_to_tensor_cores_and_wide_loads(architecture):
    with pretend.triton_compiling_for(architecture) as kernels:
        attention(*Case(SHORT, 32, 8, 128, dtype=torch.bfloat16).build()[0])
    assert kernels[0].asm["cubin"]
    assert f".target sm_{architecture}" in (ptx := kernels[0].asm["ptx"])
    assert "mma." in ptx and "ld.global.v4" in ptx and "ld.global.b16" not in ptx
    assert kernels[0].metadata.shared <= 48 * 1024  # what every GPU has


@pytest.mark.parametrize("shape", [(9, 3, 64), (32, 8, 128)], ids=["SmolLM2", "Llama 3"])
def test_no_register_spills_on_a_t4(tmp_path, shape):
    import triton

    with pretend.triton_compiling_for(75) as kernels:
        attention(*Case(SHORT, *shape, dtype=torch.float16).build()[0])
    (tmp_path / "k.ptx").write_text(kernels[0].asm["ptx"])
    ptxas = [triton.knobs.nvidia.ptxas.path, "-v", "-arch=sm_75", "k.ptx"]
    report = subprocess.run(ptxas, cwd=tmp_path, capture_output=True, text=True).stderr
    assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}


def test_odd_sizes_compile_in_float32_without_tf32():
    with pretend.triton_compiling_for(80) as kernels:
        attention(*Case(SHORT, heads=3, kv_heads=1, dim=6, block_size=7).build()[0])
    assert "fma.rn.f32" in kernels[0].asm["ptx"] and "tf32" not in kernels[0].asm["ptx"]


def test_the_trial_compiles_all_that_either_script_needs(decode, monkeypatch):
    """Batches of 17 down to 1, and tables of 1 to 17 blocks, cross each of Triton's thresholds."""
    monkeypatch.setattr("paged_llama.kernels.trial.TOLERANCE", 99)  # nothing is computed
    pretend_flags = "--device", "cuda", "--kv-memory", "8MB"
    prompts, counts = [tokens(1, seed) for seed in range(17)], list(range(1, 18))
    with pretend.gpu(), pretend.triton_compiling_for(80) as kernels:
        paged = decode("paged", prompts, counts, *pretend_flags, "--block-size", 1)
        naive = decode("naive", prompts, counts, *pretend_flags, "--attention", "triton")
    assert paged.json["config"]["attention"] == naive.json["config"]["attention"] == "triton"
    assert len(kernels) > 2 * (paged.stats["steps"] + naive.stats["steps"])
    assert len({id(kernel) for kernel in kernels}) == 1


@pytest.mark.parametrize("script", ["naive", "paged"])
def test_on_a_cpu_without_the_interpreter_it_refuses_in_one_line(decode, script):
    result = decode(script, [tokens(3)], 2, "--attention", "triton")
    assert_one_message(result, 2, "triton attention kernel refused")
