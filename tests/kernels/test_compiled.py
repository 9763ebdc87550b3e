"""--compile gives the same answers, from as few compilations as it can."""

import shutil

import pytest
import torch
from support import assert_one_message, greedy, save_tiny_llama, tokens
from torch._dynamo.utils import counters

pytestmark = pytest.mark.slow
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")


@needs_compiler
def test_a_batch_gets_two_graphs_and_the_next_model_its_own(decode, tiny, tmp_path):
    prompts = [tokens(45), tokens(20)]
    counters.clear()
    result = decode("paged", prompts, [6, 3], "--compile")
    assert result.answers == [[greedy(tiny, prompts[0], 6)], [greedy(tiny, prompts[1], 3)]]
    assert counters["stats"]["unique_graphs"] == 2  # for several sequences, and for one
    assert result.stats["generate_seconds"] > 0

    other = save_tiny_llama(tmp_path / "other", num_hidden_layers=1)
    line = "paged", prompts[:1], 6, "--quantization", "int8"
    assert decode(*line, "--compile", model=other).answers == decode(*line, model=other).answers


def test_without_a_compiler_it_says_so(decode, tmp_path):
    absent = {"cpp.cxx": (str(tmp_path / "absent"),), "fx_graph_cache": False}
    with torch._inductor.config.patch(absent):
        result = decode("paged", [tokens(4)], 2, "--compile")
    assert_one_message(result, 2, "--compile failed: No working C++")
