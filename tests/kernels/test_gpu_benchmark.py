"""benchmarks/gpu.py, at a toy size."""

import re
from dataclasses import replace
from functools import partial

import pytest
import torch
from support import pretend

from benchmarks import gpu
from paged_llama import paged
from paged_llama.base.errors import BadInput
from paged_llama.model.checkpoint import parameters
from paged_llama.options import Options
from paged_llama.request import Request


def toy_run():
    return gpu.prepare(gpu.TOY, Options(device="cpu", kv_memory=300_000))


def test_there_are_just_enough_requests_to_fill_the_cache_twice():
    requests = gpu.make_requests(gpu.LLAMA_3_8B, slots=1000)
    lengths = [(len(request.prompt), request.max_tokens) for request in requests]
    assert lengths == gpu.read_lengths()[: len(lengths)]
    assert sum(map(sum, lengths[:-1])) < 2000 <= sum(map(sum, lengths))


def test_the_shape_is_llama_3_8b():
    assert parameters(gpu.LLAMA_3_8B) == 8_030_261_248


@pytest.mark.slow
def test_tiny_mode_gives_every_decoder_the_same_work(capsys, monkeypatch):
    monkeypatch.setattr(gpu, "read_lengths", partial(list, gpu.read_lengths()[:12]))
    assert gpu.main(["--tiny", "--no-tests"]) == 0
    out = capsys.readouterr().out
    assert "Naive: 3 requests of 131.07 kB fit" in out
    rows = [re.split(r"\s{2,}", line) for line in out.splitlines()[-4:]]
    names = ["naive, cpu", "paged, cpu, 16", "graphs, cpu, 16", "transformers"]
    assert [row[0] for row in rows] == names
    assert {row[3] for row in rows} == {re.search(r"for (\S+) tokens", out)[1]}
    slab, pool, _, _ = rows
    assert int(slab[1]) == 3 < int(pool[1]) and float(slab[2][:-1]) > float(pool[2][:-1])


def test_a_run_that_is_cut_short_counts_its_unfinished_tokens():
    run = replace(toy_run(), requests=[Request(prompt=[1, 2, 3], max_tokens=9)])
    result = gpu.time_script(run, paged.generate, seconds=0, speed=1)
    assert (result.tokens, result.finished) == (1, False)
    weights = parameters(gpu.TOY) - gpu.TOY.vocab * gpu.TOY.dim
    assert result.least_seconds == 4 * weights + 3 * 512


def test_transformers_gets_a_smaller_batch_if_it_runs_out_of_memory(monkeypatch):
    def generate(self, ids, max_new_tokens, **settings):
        if len(ids) > 2:
            raise torch.OutOfMemoryError
        return torch.zeros(len(ids), ids.shape[1] + max_new_tokens)

    monkeypatch.setattr("transformers.LlamaForCausalLM.generate", generate)
    run = replace(
        toy_run(), requests=[Request(prompt=[1], max_tokens=count) for count in range(1, 6)]
    )
    result = gpu.time_transformers(run, seconds=60)
    assert (result.batch, result.tokens, result.finished) == (2, 15, True)


@pytest.mark.parametrize(("verdict", "passed"), [("True", True), ("False", False)])
def test_the_gpu_tests_alone_run_offline_and_decide(monkeypatch, tmp_path, verdict, passed):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # which saves seconds
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests" / "test_unrelated.py").write_text("import a_package_that_is_missing")
    (tmp_path / "tests" / "test_gpu.py").write_text(
        "import os, pytest\n"
        "def test_for_a_cpu(): assert False\n"
        f"@pytest.mark.{'cuda'}\n"
        f"def test_it(): assert os.environ['HF_HUB_OFFLINE'] == '1' and {verdict}\n"
    )
    monkeypatch.setattr(gpu, "ROOT", tmp_path)
    assert gpu.run_tests() is passed


@pytest.mark.slow
def test_tests_that_outlast_their_limit_fail_the_command(monkeypatch, capsys):
    monkeypatch.setattr(gpu, "TEST_SECONDS", 0)
    assert gpu.main(["--tiny", "--seconds", "1e-9"]) == 1
    out = capsys.readouterr().out
    assert "Tests: stopped" in out and "cut short" in out


def test_without_a_gpu_it_points_to_tiny_mode(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(BadInput, match="--tiny"):
        gpu.main([])


@pytest.mark.parametrize(("gb", "billions"), [(24, 8.03), (16, 1.24), (12, 1.24)])
def test_a_small_card_gets_a_small_model(gb, billions):
    with pretend.gpu(gb * 10**9):
        assert round(gpu.parameters(gpu.largest_that_fits()) / 1e9, 2) == billions
