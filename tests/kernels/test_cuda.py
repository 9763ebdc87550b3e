"""The CUDA paths around the kernels: on a pretend GPU, on `meta`, and on a real GPU."""

import re
import sys
import time
import warnings
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support import assert_one_message, command, flash_stand_in, pretend, save_tiny_llama, tokens
from support.attention_cases import CASES, Case, assert_nearly_greedy
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.gpu import LLAMA_3_8B, TOY
from paged_llama import LLM, naive, paged
from paged_llama.base.errors import OutOfMemory
from paged_llama.budget import MemoryNeeds, activation_bytes, left_for_cache
from paged_llama.device import memory
from paged_llama.kernels import blockwise, choice, slab_attention
from paged_llama.model.checkpoint import Checkpoint, parameters
from paged_llama.model.hub import find_model
from paged_llama.model.loader import ModelLoader
from paged_llama.model.weights import build_model
from paged_llama.options import Options
from paged_llama.run import prepare

CUDA, META = torch.device("cuda"), torch.device("meta")
TRITON = "paged_llama.kernels.triton_attention"


@pytest.fixture
def triton(monkeypatch):
    """In place of our Triton kernel, the same algorithm in plain torch."""
    kernel = mock.Mock(side_effect=blockwise.attention)
    monkeypatch.setitem(sys.modules, TRITON, SimpleNamespace(attention=kernel))
    return kernel


@pytest.fixture
def flash(monkeypatch):
    return pretend.install_flash(monkeypatch)


@pytest.fixture
def inside_torch(monkeypatch):
    """No flash-attn package, but the copy of its kernel in torch."""
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    return pretend.install_varlen(monkeypatch)


@pytest.fixture
def no_flash(inside_torch):
    inside_torch.side_effect = RuntimeError("USE_FLASH_ATTENTION was not enabled for build.")


def on_gpu(script, model, count, *flags):
    fixed = "--prompt", "Hello", "--max-new-tokens", 3, "--ignore-eos"
    return command(script, count, "--model", model, *fixed, *flags)


# ---- What `auto` chooses -----------------------------------------------------------------------


def auto(capability=(8, 0), dtype=torch.bfloat16, block_size=None, head_dim=128):
    with pretend.gpu(capability=capability):
        return choice.choose("auto", CUDA, dtype, block_size, replace(TOY, head_dim=head_dim))


@pytest.mark.parametrize(
    ("situation", "chosen", "reason"),
    [
        ({}, "flash", None),
        ({"block_size": 512, "head_dim": 256}, "flash", None),
        ({"block_size": 16}, "triton", "multiple of 256"),
        ({"dtype": torch.float32}, "triton", "float16 or bfloat16"),
        ({"head_dim": 264}, "triton", "head size"),
        ({"head_dim": 100}, "triton", "head size"),
        ({"capability": (7, 5), "dtype": torch.float16}, "triton", "Ampere"),
        ({"capability": (7, 5)}, "torch", "Triton needs an Ampere"),
    ],
)
def test_auto_with_both_installed(flash, triton, capsys, situation, chosen, reason):
    assert auto(**situation) == chosen
    err = capsys.readouterr().err
    assert (reason in err and err.count("\n") == 1) if reason else not err


def test_with_nothing_installed_auto_takes_torchs_flash_attn(inside_torch, triton, capsys):
    assert (auto(), capsys.readouterr().err) == ("varlen", "")
    assert [call.args[-1] for call in inside_torch.call_args_list] == [1, 1, 1]  # num_splits
    assert auto(block_size=16) == auto((7, 5), torch.float16) == "triton"
    with mock.patch.object(torch, "__version__", type(torch.__version__)("2.12.1+cu130")):
        assert auto() == "triton" and "2.13 or newer" in capsys.readouterr().err


def without_last_key(cu_q, cu_k, *rest):
    lengths = rest[6] - (rest[6] > 100).int()
    if rest[7] is not None:
        cu_k = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    return cu_q, cu_k, *rest[:6], lengths, *rest[7:]


FAULTS = {
    "every sequence overwrites the first": lambda real, *a: real(*a[:-1], None),
    "the last key is left out": lambda real, *a: real(*a[:3], *without_last_key(*a[3:])),
    "NaN": lambda real, *a: (real(*a)[0] * torch.nan, None, None),
    "wrong only beside a prefill": lambda real, *a: (real(*a)[0] * (1 + (a[5] > 1) / 5), 0, 0),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_trial_catches_a_planted_fault(inside_torch, triton, tiny, capsys, fault):
    inside_torch.side_effect = partial(FAULTS[fault], inside_torch.side_effect)
    assert auto() == "triton" and "disagrees with plain attention" in capsys.readouterr().err
    with pretend.gpu():
        named = on_gpu("paged", tiny, 1, "--attention", "varlen")
    assert_one_message(named, 2, "--attention varlen", "disagrees")


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("naive", []),
        ("naive", ["--max-seq-len", 600]),
        ("paged", ["--num-blocks", 3, "--max-batch-tokens", 300]),
    ],
)
def test_the_scripts_through_varlen(inside_torch, decode, tiny, script, flags):
    prompts = [tokens(256) + tokens(count) for count in (250, 253, 9)]
    with pretend.gpu(), pretend.junk_in_new_caches():
        result = decode(script, prompts, 12, "--device", "cuda", "--dtype", "float16", *flags)
    assert result.json["config"]["attention"] == "varlen"
    assert_nearly_greedy(tiny, prompts, result, 0.06)


@pytest.mark.parametrize("script", ["naive", "paged"])
def test_decoding_takes_the_path_that_loads_each_key_once(inside_torch, decode, script):
    flash_stand_in.calls.clear()
    with pretend.gpu():
        assert decode(script, [tokens(3)], 5, "--device", "cuda").status == 0
    # The trial has two steps that only decode, and one that does not. The model has two layers.
    assert flash_stand_in.calls["packed"] == 2 + 4 * 2
    assert flash_stand_in.calls["unpacked"] == 1 + 1 * 2


def test_plain_attention_over_the_slab_reads_its_lengths_from_the_host():
    on_the_gpu = mock.Mock()
    plain = mock.Mock()
    attend = slab_attention("torch", plain, None, on_the_gpu, on_the_gpu, new=1)
    for _ in range(3):
        attend("q", "k", "v")
    assert on_the_gpu.cpu.call_count == 2
    plain.assert_called_with("q", "k", "v", on_the_gpu.cpu(), on_the_gpu.cpu())


def test_auto_passes_over_a_flash_attn_built_for_other_gpus(flash, triton, capsys):
    with mock.patch.object(flash, "fwd_kvcache", side_effect=RuntimeError("no kernel image")):
        assert auto() == "triton"
    assert "flash-attn cannot run here (no kernel image)" in capsys.readouterr().err


def test_auto_passes_over_a_triton_that_cannot_be_imported(no_flash, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, TRITON, None)
    assert auto() == "torch"
    assert "Triton cannot be imported" in capsys.readouterr().err


def test_a_triton_that_cannot_compile_is_passed_over_unless_named(no_flash, triton, tiny):
    triton.side_effect = RuntimeError("Failed to find C compiler.\nMore lines.")
    with pretend.gpu():
        chosen = on_gpu("paged", tiny, 1, "--kv-memory", "1MB")
        named = on_gpu("paged", tiny, 1, "--kv-memory", "1MB", "--attention", "triton")
    assert chosen.status == 0 and "| cuda | bfloat16 | torch attention |" in chosen.out
    assert "Triton cannot run here (Failed to find C compiler.)" in chosen.err
    assert_one_message(named, 2, "--attention triton", "C compiler")


@pytest.mark.parametrize("script", ["naive", "paged"])
def test_compiling_is_off_the_clock(decode, triton, monkeypatch, script):
    """The first call takes an hour, by the clock that the driver reads."""
    clock = SimpleNamespace(perf_counter=lambda: time.perf_counter() + 3600 * triton.called)
    monkeypatch.setattr("paged_llama.cli.driver.time", clock)
    with pretend.gpu():
        result = decode(script, [tokens(3)], 2, "--device", "cuda", "--attention", "triton")
    assert triton.called and result.stats["generate_seconds"] < 3600


# ---- Memory ------------------------------------------------------------------------------------


def budget(memory, used=0, kv_memory=None, max_batch_tokens=1024):
    activations = activation_bytes(LLAMA_3_8B, CUDA, torch.bfloat16, max_batch_tokens)
    with pretend.gpu(memory) as gpu:
        gpu.take(used)
        return left_for_cache(MemoryNeeds(CUDA, 2 * parameters(LLAMA_3_8B), activations, kv_memory))


def test_llama_3_8b_gets_what_a_24_gb_gpu_has_left():
    gpu, slab_row = 24_217 * 2**20, 2**30
    assert [budget(gpu, used=taken * 2**20) // slab_row for taken in (400, 900)] == [7, 7]
    assert budget(gpu) - budget(gpu, used=10**9) == 10**9
    logits = 1024 * LLAMA_3_8B.vocab * 2
    assert budget(gpu) - budget(gpu, max_batch_tokens=2048) > logits


@pytest.mark.parametrize(
    "gpu", [{"memory": 16 * 10**9}, {"memory": 24 * 10**9, "kv_memory": 9 * 10**9}]
)
def test_a_gpu_that_is_too_small_is_told_so(gpu):
    with pytest.raises(OutOfMemory, match=r"the weights take 16\.06 GB"):
        budget(**gpu)


ROW = 1024 * 256  # bytes of the tiny Llama's slab for one request, in bfloat16
ROWS = 2200  # that fit on a GPU with nothing else on it


@pytest.mark.parametrize("flags", [[], ["--kv-memory", 3 * ROW]])
def test_as_many_as_the_message_says_run_and_one_more_does_not(no_flash, triton, tiny, flags):
    def run(count):
        with pretend.gpu(ROWS * ROW), mock.patch("paged_llama.naive.decode", return_value=[]):
            return on_gpu("naive", tiny, count, *flags)

    refused = run(ROWS)
    assert_one_message(refused, 1, "out of memory", f"{ROWS:,} x 1,024 tokens x 256 bytes")
    fit = int(re.search(r"so (\d+) requests fit", refused.err)[1])
    assert run(fit).status == 0
    assert_one_message(run(fit + 1), 1, f"so {fit} requests fit")


def test_memory_that_another_program_takes_meanwhile_gets_one_line(no_flash, triton, tiny):
    with pretend.gpu(ROWS * ROW) as gpu:

        def allocate(run, rows, real=naive.allocate):
            gpu.take(gpu.memory - gpu.used)
            return real(run, rows)

        with mock.patch("paged_llama.naive.allocate", allocate):
            assert_one_message(on_gpu("naive", tiny, 4), 1, "smaller --kv-memory")


def test_gaps_between_torchs_tensors_do_not_count_as_free():
    with pretend.gpu(10**9) as gpu, mock.patch.object(torch.cuda, "memory_allocated", lambda _: 0):
        gpu.take(4 * 10**8)  # reserved by torch, which cannot hand it back
        assert memory(CUDA) == (6 * 10**8, 10**9)


def test_a_small_run_takes_no_more_than_it_can_use(no_flash, triton, tiny):
    with pretend.gpu():
        result = on_gpu("paged", tiny, 3, "--block-size", 4)
    blocks = int(re.search(r"KV cache \((\d+) blocks of 4", result.out)[1])
    assert 3 * 7 <= blocks <= 3 * 8  # 23 tokens of prompt and 3 of answer, for each


def test_a_budget_must_fit_in_what_is_free(no_flash, triton, tiny):
    with pretend.gpu(2 * 10**9) as gpu:
        gpu.take(10**9)
        with pytest.raises(OutOfMemory, match=r"KV cache 1\.50 GB, and 99\d\.\d\d MB is free"):
            LLM(tiny, kv_memory="1.5GB")


def test_an_old_driver_is_named_with_its_cure(tiny, monkeypatch):
    def is_available():
        warnings.warn(
            "CUDA initialization: The NVIDIA driver on your system is too old", stacklevel=1
        )
        return False

    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    result = on_gpu("paged", tiny, 1)
    assert (
        "| cpu |" in result.out and "using the CPU, as the NVIDIA driver is too old" in result.err
    )
    assert_one_message(on_gpu("paged", tiny, 1, "--device", "cuda"), 2, "update the driver")


def test_the_printout_gives_the_share_of_the_gpu(no_flash, triton, tiny):
    with pretend.gpu(10 * ROW):
        result = on_gpu("naive", tiny, 4, "--kv-memory", 4 * ROW)
    last = result.out.splitlines()[-1]
    waste, share = re.fullmatch(r"Fragmented .*\((.*)%\).*, (.*)% of the GPU", last).groups()
    assert float(share) == pytest.approx(float(waste) * 4 / 10, abs=0.05)


def test_the_printout_blames_flash_attns_blocks_and_says_what_16_give(inside_torch, triton, tiny):
    with pretend.gpu():
        large = on_gpu("paged", tiny, 1).out.splitlines()[-1]
        small = on_gpu("paged", tiny, 1, "--block-size", 16).out.splitlines()[-1]
    promised = re.search(r"flash-attn .* 256 tokens.*--block-size 16 .* (\d+)%", large)[1]
    assert int(promised) == round(float(re.match(r"Fragmented .*\((.*)%\)", small)[1])) > 0


# ---- Devices -----------------------------------------------------------------------------------


class OneDevice(TorchDispatchMode):
    """Stricter than CUDA, which takes CPU indices at the price of a copy and a wait."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        assert len({x.device for x in tensors if x.dim()}) <= 1, function
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("script", "attention"),
    [
        ("naive", "flash"),
        ("naive", "triton"),
        ("paged", "flash"),
        ("paged", "triton"),
        ("paged", "torch"),
    ],
)
def test_a_forward_pass_stays_on_its_device(tiny, monkeypatch, script, attention):
    """`meta` has no values, so this also shows that the host never waits to read one."""

    def launch(first, *args, **constants):
        assert all(x.is_meta for x in (first, *args) if isinstance(x, torch.Tensor))
        return first, None

    if attention == "flash":
        monkeypatch.setattr(pretend.install_flash(monkeypatch), "fwd_kvcache", launch)
    if attention == "triton":
        monkeypatch.setattr(pytest.importorskip(TRITON)._attend, "run", launch)
        monkeypatch.setattr(f"{TRITON}.INTERPRETED", True)  # there is no driver to ask
    settings = {"device": "cpu", "dtype": "float16", "attention": attention, "kv_memory": 10**6}
    run = prepare(Options(model=tiny, prompt=["Hello", "there"], **settings))
    reader = Checkpoint(find_model(tiny), run.config).reader
    loader = ModelLoader(partial(build_model, run.config, reader, META, run.dtype))
    run = replace(run, device=META, loader=loader)
    with OneDevice():
        if script == "naive":
            logits = naive.compute(run, naive.allocate(run, 3), {0: [1, 2], 2: [3, 4]}, [0, 0, 5])
        else:
            cache = paged.KVCache(run)
            cache.copy(0, 1)
            logits = cache.compute(paged.start(run, cache).schedule())
    assert logits.is_meta and logits.shape == (2, run.config.vocab)


# ---- The real things ---------------------------------------------------------------------------

LONG = ((1, 4000), (300, 300), (1, 256), (130, 700), (1, 1))


def need(attention, dtype):
    if attention == "varlen" and torch.__version__ < "2.13":
        pytest.skip("needs torch 2.13")
    if attention in ("flash", "triton"):
        pytest.importorskip("flash_attn_2_cuda" if attention == "flash" else "triton")
    if (
        attention in ("flash", "varlen") or dtype == "bfloat16"
    ) and torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("needs an Ampere GPU or newer")


@pytest.mark.cuda
@pytest.mark.parametrize("name", [*CASES, "Llama 3"])
def test_triton_kernel_on_a_gpu(name):
    case = CASES.get(name, Case(LONG, 32, 8, 128, dtype=torch.bfloat16))
    need("triton", str(case.dtype).removeprefix("torch."))
    if case.first_block and torch.cuda.mem_get_info()[0] < 9 * 10**9:
        pytest.skip("needs 9 GB free")
    case.check(pytest.importorskip(TRITON).attention, CUDA)


@pytest.mark.cuda
@pytest.mark.parametrize("lengths", [LONG, ((1, 4000), (1, 257), (1, 1))], ids=["mixed", "decodes"])
def test_varlen_call_on_a_gpu(lengths):
    need("varlen", "bfloat16")
    from paged_llama.kernels import varlen

    for size in 256, 4100:
        Case(lengths, 32, 8, 128, size, torch.bfloat16).check(varlen.attention, CUDA)


@pytest.mark.cuda
@pytest.mark.parametrize("lengths", [LONG, ((1, 4000), (1, 257), (1, 1))], ids=["mixed", "decodes"])
def test_flash_call_on_a_gpu(lengths):
    """Decodes alone take another path through flash-attn, which splits the keys."""
    need("flash", "bfloat16")
    max_q, max_k = map(max, zip(*lengths, strict=True))

    def kernel(q, k, v, tables, cu_seqlens_q, cu_seqlens_k):
        batch = SimpleNamespace(block_tables=tables, max_q=max_q, max_k=max_k)
        batch.cu_seqlens_q, batch.cu_seqlens_k = cu_seqlens_q, cu_seqlens_k
        return paged.flash_attention(q, k, v, batch)

    Case(lengths, 32, 8, 128, 256, torch.bfloat16).check(kernel, CUDA)


@pytest.mark.cuda
@pytest.mark.parametrize("script", ["naive", "paged"])
@pytest.mark.parametrize(
    ("attention", "dtype", "slack"),
    [
        ("torch", "float32", 1e-3),
        ("triton", "float32", 1e-3),
        ("triton", "bfloat16", 0.5),
        ("flash", "float16", 0.06),
        ("flash", "bfloat16", 0.5),
        ("varlen", "float16", 0.06),
        ("varlen", "bfloat16", 0.5),
    ],
)
def test_scripts_on_a_gpu(decode, tiny, script, attention, dtype, slack):
    need(attention, dtype)
    prompts = [tokens(256) + tokens(count) for count in (250, 253, 9)]
    flags = ["--device", "cuda", "--attention", attention, "--dtype", dtype]
    if script == "paged":  # room for the first two prompts, but not for their answers
        flags += [
            "--num-blocks",
            3 if attention in ("flash", "varlen") else 48,
            "--max-batch-tokens",
            300,
        ]
    with pretend.junk_in_new_caches():
        result = decode(script, prompts, 12, *flags)
    assert_nearly_greedy(tiny, prompts, result, slack)
    assert script == "naive" or result.stats["preemptions"] * result.stats["cached_prompt_tokens"]


@pytest.mark.cuda
def test_auto_finds_a_fast_kernel_on_a_gpu(tiny):
    need("triton", "float16")
    result = on_gpu("paged", tiny, 2, "--kv-memory", "8MB")
    assert re.search(r"\| cuda \| b?float16 \| (flash|varlen|triton) attention", result.out), (
        result.err
    )
    assert "% of the GPU\n" in result.out


@pytest.mark.cuda
def test_the_largest_slab_that_is_said_to_fit_does(tmp_path):
    model = save_tiny_llama(tmp_path, max_position_embeddings=2**22)  # a row takes 1 GiB
    rows = torch.cuda.mem_get_info()[1] // 2**30 + 1
    result = on_gpu("naive", model, rows, "--max-seq-len", 2**22)
    assert_one_message(result, 1, "out of memory", "requests fit")
    fit = re.search(r"so (\d+) requests fit", result.err)[1]
    assert on_gpu("naive", model, fit, "--max-seq-len", 2**22).status == 0
