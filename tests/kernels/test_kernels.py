"""The CPU kernels against reference implementations, computed in float64."""

import importlib.util
import os
import random
import shutil
import sys
from pathlib import Path

import pytest
import torch
from support import ROOT, greedy, process, tokens

from paged_llama.kernels import BACKENDS, cpu
from paged_llama.kernels.cpu import attention as cpu_attention
from paged_llama.kernels.cpu import jit, processor, team
from paged_llama.kernels.cpu import matmul as cpu_matmul
from paged_llama.kernels.cpu.panels import BAND, PANEL


@pytest.fixture(autouse=True)
def seeded():
    assert cpu.problem() is None
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (64, 64), (77, 35), (200, 129)])
def test_matmul_of_any_shape_rounds_no_weight(dtype, outputs, inputs):
    weight = torch.randn(outputs, inputs).to(dtype)
    linear = cpu_matmul.PackedLinear(weight)
    assert torch.equal(linear(torch.eye(inputs)), weight.float().T)
    assert torch.equal(linear.rows(torch.arange(outputs)), weight.float())
    x = torch.randn(BAND + 3, inputs)
    whole = linear(x)
    torch.testing.assert_close(whole.double(), x.double() @ weight.double().T, atol=1e-4, rtol=0)
    for rows in range(1, 18):  # to the last bit, whatever else is in the batch
        assert torch.equal(linear(x[:rows]), whole[:rows])


@pytest.mark.parametrize("without", ["nothing", "AMX", "AVX512_BFLOAT16"])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 2), (77, 35), (200, 130), (70, 96)])
def test_bfloat16_rounds_the_inputs_and_sums_in_float32(
    monkeypatch, without, stored, outputs, inputs
):
    if without != "nothing":
        cpu_matmul.PackedLinear(torch.ones(1, 2), torch.bfloat16)  # compiled for the real processor
        cpu_matmul.PackedLinear(torch.ones(1, 1), torch.bfloat16)
        monkeypatch.setattr(cpu_matmul, without, False)
    weight, x = torch.randn(outputs, inputs).to(stored), torch.randn(131, 2 * inputs)[:, ::2]
    linear = cpu_matmul.PackedLinear(weight, torch.bfloat16, wide=True)
    assert linear.on_amx == (processor.AMX and without == "nothing" and inputs == 96)
    assert linear.panels.nbytes == 2 * len(linear.panels) * PANEL * inputs
    assert torch.equal(linear.rows(torch.arange(outputs)), weight.bfloat16())
    whole, exact = linear(x), x.bfloat16().double() @ weight.bfloat16().double().T
    torch.testing.assert_close(whole.double(), exact, atol=1e-4, rtol=0)
    assert torch.equal(cpu_matmul.PackedLinear(weight, torch.bfloat16)(x), whole.bfloat16())
    for rows in range(1, 35):
        assert torch.equal(linear(x[:rows].bfloat16()), whole[:rows])


@pytest.mark.parametrize("threads", [1, 3, 7, 20])
def test_matmul_on_any_number_of_threads(monkeypatch, threads):
    monkeypatch.setattr(team, "size", lambda: threads)
    weight, x = torch.randn(700, 20), torch.randn(2 * BAND + 1, 20)
    x += threads  # so that memory left by another case cannot hold the answer
    got = cpu_matmul.PackedLinear(weight)(x)
    torch.testing.assert_close(got.double(), x.double() @ weight.double().T, atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", ["cpu", "torch"])
def test_attention_of_any_shape(monkeypatch, layout, dtype):
    for seed in range(60):
        monkeypatch.setattr(team, "size", lambda threads=1 + seed % 3: threads)
        rng = random.Random(seed)
        size, dim = rng.choice([1, 3, 8, 16, 24, 32, 256]), rng.choice([2, 16, 40, 64, 128])
        kv_heads, group = rng.choice([1, 2, 3, 10]), rng.choice([1, 3, 4, 9])
        lengths = [rng.randint(1, 70) for _ in range(rng.randint(1, 4))]
        counts = [rng.choice([1, rng.randint(1, length)]) for length in lengths]
        width = -(-max(lengths) // size)
        tables = torch.randperm(len(lengths) * width).view(-1, width).int()
        shape = (1, tables.numel(), size, kv_heads, dim)
        orders = BACKENDS[layout].key_order, BACKENDS[layout].value_order
        pools = (torch.empty_permuted(shape, order, dtype=dtype) for order in orders)
        k_pool, v_pool = (pool[0].fill_(torch.nan) for pool in pools)
        q, expected = torch.randn(sum(counts), kv_heads * group, dim) * 3, []
        for table, length, queries in zip(tables, lengths, q.split(counts), strict=True):
            k, v = torch.randn(2, length, kv_heads, dim).to(dtype)
            slots = table[torch.arange(length) // size], torch.arange(length) % size
            k_pool[slots], v_pool[slots] = k, v
            k, v = (x.double().repeat_interleave(group, 1) for x in (k, v))
            for seen, query in enumerate(queries.double(), length - len(queries) + 1):
                weights = ((k[:seen] * query).sum(-1, keepdim=True) / dim**0.5).softmax(0)
                expected.append((weights * v[:seen]).sum(0).float())
        starts = (torch.tensor([0, *ns]).cumsum(0).int() for ns in (counts, lengths))
        got = cpu_attention.attention(q, k_pool, v_pool, tables, *starts)
        torch.testing.assert_close(got, torch.stack(expected), atol=3e-5, rtol=0)


@pytest.mark.parametrize(
    ("table", "new", "length"),
    [([0, 3], 1, 5), ([-1, 0], 1, 5), ([0, 1], 1, 9), ([0, 1], 2, 1), ([0, 1], 3, 5)],
)
def test_a_wrong_table_or_length_is_an_error_and_not_a_crash(table, new, length):
    pool, q = torch.zeros(3, 4, 1, 16), torch.zeros(min(new, 2), 1, 16)
    tables, *starts = (torch.tensor(x).int() for x in ([table], [0, new], [0, length]))
    with pytest.raises(ValueError, match="block table"):
        cpu_attention.attention(q, pool, pool, tables, *starts)


def run_tiny(tiny, tmp_path, *more, **environment):
    file = tmp_path / "prompt.json"
    file.write_text(f'[{{"prompt_token_ids": {tokens(45)}}}]')
    flags = ["--prompts", file, "--max-new-tokens", 6, "--num-blocks", 9, "--ignore-eos", "--json"]
    how = ["--model", tiny, "--device", "cpu", *flags, *more]
    result = process(ROOT / "llama3-paged.py", 1, *how, env=os.environ | environment)
    assert result.answers == [[greedy(tiny, tokens(45), 6)]]
    return result


AS_ON_WINDOWS = """
import ctypes

def find(library, name, real=ctypes.CDLL.__getitem__):
    if name == "GOMP_parallel":
        raise AttributeError(name)
    return real(library, name)

ctypes.CDLL.__getitem__ = find
"""


@pytest.mark.slow
def test_a_processor_without_wide_vectors_and_a_torch_without_gomp(tiny, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(AS_ON_WINDOWS)
    plain = {
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CPU_FEATURES": "",
        "NUMBA_CACHE_DIR": str(tmp_path),
        "PYTHONPATH": str(tmp_path),
        "OMP_NUM_THREADS": "2",
    }
    result = run_tiny(tiny, tmp_path, **plain)
    assert result.json["config"]["attention"] == "cpu"
    assert result.err.count("compiling the CPU kernels") == 1
    assert list(tmp_path.rglob("numba_team*.nbc"))
    again = run_tiny(tiny, tmp_path, **plain)
    assert again.json["config"]["attention"] == "cpu" and "compiling" not in again.err


@pytest.mark.slow
def test_without_numba_torch_takes_over_with_a_note(tiny, tmp_path):
    (tmp_path / "numba.py").write_text("raise ImportError('no build for this Python')")
    result = run_tiny(tiny, tmp_path, PYTHONPATH=str(tmp_path))
    assert result.json["config"]["attention"] == "torch"
    assert result.err.count("no build for this Python") == 1


def load(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def scale(tmp_path, monkeypatch):
    """scale(factor) edits a helper, and loads a kernel that calls it, as a new process would."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    shutil.copy(jit.__file__, tmp_path / "own_jit.py")
    (tmp_path / "own_kernel.py").write_text(
        "from own_jit import kernel\nfrom own_helper import times\n"
        "@kernel\ndef scale(x): return times(x)\n"
    )

    def edit_and_load(factor):
        source = f"from own_jit import helper\n@helper\ndef times(x): return {factor} * x\n"
        (tmp_path / "own_helper.py").write_text(source)
        load(tmp_path / "own_jit.py")
        load(tmp_path / "own_helper.py")
        return load(tmp_path / "own_kernel.py").scale

    return edit_and_load


def test_a_kernel_is_kept_on_disk_until_one_of_its_helpers_changes(scale):
    assert scale(2)(5) == 10
    kept = scale(2)
    assert kept(5) == 10 and sum(kept.stats.cache_hits.values()) == 1
    assert scale(3)(5) == 15


def test_a_damaged_kernel_is_compiled_again(scale):
    first = scale(2)
    first(5)
    [file] = Path(first.stats.cache_path).glob("*.nbc")
    file.write_bytes(file.read_bytes()[:99])
    assert scale(2)(5) == 10 and file.stat().st_size > 99


def test_with_nowhere_to_keep_it_a_kernel_is_compiled_for_this_run(scale, monkeypatch, capsys):
    def refuse(self):
        raise PermissionError

    monkeypatch.setattr("numba.core.caching._CacheLocator.ensure_cache_path", refuse)
    assert scale(2)(5) == 10
    assert "nowhere to keep" in capsys.readouterr().err
