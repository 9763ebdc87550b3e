"""Decoding steps from fixed buffers: on a CPU, in a pretend CUDA graph, and in a real one."""

import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from support import assert_one_message, command, greedy, pretend, tokens
from support.attention_cases import assert_nearly_greedy
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from paged_llama.extras import graphs
from paged_llama.kernels import blockwise

PROMPTS = [tokens(8) + tokens(count) for count in (7, 8, 9, 22, 1)]
COUNTS = [14, 3, 9, 12, 6]
TIGHT = "--block-size", 4, "--num-blocks", 17, "--max-batch-tokens", 24


def right_answers(tiny):
    return [[greedy(tiny, prompt, count)] for prompt, count in zip(PROMPTS, COUNTS, strict=True)]


@pytest.fixture(autouse=True)
def junk():
    with pretend.junk_in_new_caches():
        yield


@pytest.mark.parametrize("attention", ["cpu", "blockwise"])
def test_its_tokens_are_transformers_through_preemption(decode, tiny, attention):
    result = decode("graphs", PROMPTS, COUNTS, *TIGHT, "--attention", attention)
    assert result.answers == right_answers(tiny)
    assert result.stats["preemptions"] and "disagrees" not in result.err
    assert 0 < result.stats["replayed_steps"] < result.stats["steps"]


def test_it_schedules_and_samples_as_the_paged_script_does(decode):
    flags = *TIGHT, "--samples", 3, "--temperature", 0.8
    ours, theirs = (decode(name, PROMPTS, COUNTS, *flags) for name in ("graphs", "paged"))
    assert ours.answers == theirs.answers and ours.json["config"] == theirs.json["config"]
    assert ours.stats["copied_blocks"] == theirs.stats["copied_blocks"] > 0


def test_every_step_is_replayed_but_prefills_and_the_largest_batches(decode, tiny, monkeypatch):
    assert decode("graphs", PROMPTS, COUNTS).stats["replayed_steps"] == max(COUNTS) - 1
    monkeypatch.setattr(graphs, "BATCH_SIZES", (1, 2))
    result = decode("graphs", PROMPTS, COUNTS)
    assert result.answers == right_answers(tiny)
    assert result.stats["replayed_steps"] == 14 - 9  # once only two are left


def test_a_sequence_as_long_as_the_context(decode, tiny):
    result = decode("graphs", [tokens(20)], 99, "--max-seq-len", 32)
    [[answer]] = result.answers
    assert len(answer) >= 12 and answer == greedy(tiny, tokens(20), len(answer))


def test_the_printout_counts_the_replays(tiny):
    flags = "--model", tiny, "--kv-memory", "1MB", "--max-new-tokens", 5, "--ignore-eos"
    assert "Steps replayed from fixed buffers: 4\n" in command("graphs", 3, *flags).out


def test_attention_that_loops_in_python_is_refused_or_replaced(decode):
    assert_one_message(decode("graphs", PROMPTS, 2, "--attention", "torch"), 2, "fixed buffers")
    no_cpu_kernel = decode("graphs", PROMPTS, 2, "--dtype", "float16")
    assert no_cpu_kernel.json["config"]["attention"] == "blockwise"
    with pretend.gpu():
        result = decode("graphs", PROMPTS, 2, "--device", "cuda", "--attention", "blockwise")
    assert_one_message(result, 2, "cannot be recorded")


class PretendGraph(TorchDispatchMode):
    """Like a CUDA graph, it repeats the same operations on the same tensors, and runs no Python."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        self.operations.append((function, args, kwargs or {}, out))
        return out

    def replay(self):
        for function, args, kwargs, out in self.operations:
            again = function(*args, **kwargs)
            for old, new in zip(tree_leaves(out), tree_leaves(again), strict=True):
                if isinstance(old, Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@torch.library.custom_op("tests::attention", mutates_args=())
def one_launch(q: Tensor, k: Tensor, v: Tensor, tables: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """A single operation, which reads the tables when it runs, as a GPU kernel does."""
    return blockwise.attention(q, k, v, tables, a, b)


@contextmanager
def pretend_graphs(monkeypatch, kernel):
    module = SimpleNamespace(attention=kernel)
    monkeypatch.setitem(sys.modules, "paged_llama.kernels.triton_attention", module)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", PretendGraph)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph: graph)
    with pretend.gpu():
        yield "--device", "cuda", "--dtype", "float32", "--attention", "triton"


def test_a_recorded_step_follows_the_buffers(decode, tiny, monkeypatch):
    with pretend_graphs(monkeypatch, one_launch) as flags:
        result = decode("graphs", PROMPTS, COUNTS, *TIGHT, *flags)
    assert result.answers == right_answers(tiny)
    assert result.stats["replayed_steps"] > 9 and "disagrees" not in result.err


def test_a_graph_with_stale_lengths_is_caught_and_never_used(decode, tiny, monkeypatch):
    with pretend_graphs(monkeypatch, blockwise.attention) as flags:
        result = decode("graphs", PROMPTS, COUNTS, *TIGHT, *flags)
    assert result.answers == right_answers(tiny)
    assert result.stats["replayed_steps"] == 0 and "disagrees with an eager one" in result.err


@pytest.mark.cuda
@pytest.mark.parametrize("flags", [TIGHT, ()], ids=["blocks of 4", "default"])
def test_graphs_on_a_gpu(decode, tiny, flags):
    result = decode("graphs", PROMPTS, COUNTS, "--device", "cuda", "--dtype", "float16", *flags)
    assert_nearly_greedy(tiny, PROMPTS, result, 0.06)
    assert result.stats["replayed_steps"] and "disagrees" not in result.err
