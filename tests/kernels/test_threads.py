"""How many threads a step takes. What that does for speed is in benchmarks.laptop."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from types import SimpleNamespace

import pytest
import torch
from support import greedy, process, tokens

from paged_llama import LLM, SamplingParams, paged
from paged_llama.kernels.cpu import threads


@pytest.fixture
def two(monkeypatch):
    """Two threads by default, and none of the user's choosing."""
    before = torch.get_num_threads()
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(threads, "_default", 2)
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("cores", "others", "idle"),
    [(2, 0, 2), (2, 0.2, 2), (2, 0.5, 1), (2, 1, 1), (2, 2, 1), (8, 1, 7), (8, 2.5, 5)],
)
def test_idle_cores_are_those_that_others_leave(monkeypatch, cores, others, idle):
    now = [0.0]
    ours = (cores - others) / 3
    clock = SimpleNamespace(monotonic=lambda: now[0], process_time=lambda: ours * now[0])
    monkeypatch.setattr(threads, "time", clock)
    load = threads.Load()
    load.cores = range(cores)
    monkeypatch.setattr(
        threads.psutil,
        "cpu_times",
        lambda percpu: [SimpleNamespace(idle=2 * ours / cores * now[0])] * (cores + 1),
    )
    load.spare, now[0] = 0, 1
    assert load.idle_cores() == idle


def counts_in_steps(monkeypatch, idle):
    seen, real, idle = [], paged.KVCache.compute, cycle(idle)
    monkeypatch.setattr(threads._load, "idle_cores", lambda: next(idle))
    monkeypatch.setattr(
        paged.KVCache, "compute", lambda *a: seen.append(torch.get_num_threads()) or real(*a)
    )
    return seen


def test_the_count_follows_the_load_and_no_token_changes(two, monkeypatch, decode, tiny):
    seen, right = counts_in_steps(monkeypatch, [8, 1, 1]), greedy(tiny, tokens(40), 6)
    assert decode("paged", [tokens(40)], 6).answers == [[right]]
    assert decode("naive", [tokens(40)], 6).answers == [[right]]
    params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
    [result] = LLM(tiny, device="cpu", num_blocks=9).generate(tokens(40), params)
    assert result.outputs[0].token_ids == right
    assert seen[:6] == [2, 1, 1] * 2 and set(seen[6:]) == {1, 2} and torch.get_num_threads() == 2


@pytest.mark.parametrize("how", ["variable", "call"])
def test_a_count_that_the_user_set_is_left_alone(two, monkeypatch, decode, how):
    monkeypatch.setenv("OMP_NUM_THREADS", "2") if how == "variable" else torch.set_num_threads(3)
    seen = counts_in_steps(monkeypatch, [1])
    decode("paged", [tokens(4)], 2)
    assert seen == [2 if how == "variable" else 3] * 2


def test_two_threads_with_an_llm_each(two, tiny):
    def answer(_):
        params = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True)
        llm = LLM(tiny, device="cpu", attention="cpu", num_blocks=999)
        return llm.generate([[7] * n for n in range(1, 20)], params)[0].outputs[0].token_ids[:9]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(answer, "ab")) == [greedy(tiny, [7], 9)] * 2


COUNT_THREADS = """
import psutil, torch
from paged_llama.kernels.cpu.matmul import PackedLinear

weight, x = torch.randn(2000, 64), torch.randn(200, 64)
right = x @ weight.T  # which starts torch's threads
before = psutil.Process().num_threads()
torch.testing.assert_close(PackedLinear(weight)(x), right, atol=1e-3, rtol=0)
print(psutil.Process().num_threads() - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="there the threads are Numba's")
def test_the_kernels_start_no_pool_beside_torchs_even_on_the_layer_of_macos():
    """Numba's "workqueue" layer wakes every thread of its pool at every call."""
    layer = {"NUMBA_THREADING_LAYER": "workqueue", "NUMBA_NUM_THREADS": "10"}
    result = process("-c", COUNT_THREADS, env=os.environ | layer | {"OMP_NUM_THREADS": "2"})
    assert (result.status, result.out.strip()) == (0, "0"), result.err
