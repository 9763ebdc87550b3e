"""What paging costs, how soon the first token comes, and how the cost grows with the work."""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from contextlib import suppress
from functools import partial
from statistics import median
from typing import NamedTuple
from unittest import mock

import psutil
import torch
from torch import Tensor

from benchmarks import common
from paged_llama import paged
from paged_llama.api.engine import Engine
from paged_llama.base.units import counted, format_size
from paged_llama.extras import beam
from paged_llama.kernels.cpu import attention as cpu_attention
from paged_llama.model import Attend, Model
from paged_llama.request import Request
from paged_llama.run import Run
from paged_llama.sampling_params import SamplingParams

BLOCK_SIZE = 16


def share_outside_the_model(run: Run) -> float:
    """Everything but the forward pass: scheduling, blocks, the batch, and choosing tokens too."""
    forward = paged.forward
    inside = 0.0

    def timed(model: Model, ids: Tensor, positions: Tensor, last: Tensor, attend: Attend) -> Tensor:
        nonlocal inside
        began = time.perf_counter()
        logits = forward(model, ids, positions, last, attend)
        inside += time.perf_counter() - began
        return logits

    with mock.patch.object(paged, "forward", timed):
        seconds = common.seconds_to_finish(run)
    return 1 - inside / seconds


def seconds_per_sequence(running: int) -> float:
    """Bookkeeping for one sequence in one decoding step, with no model."""
    scheduler = paged.Scheduler(paged.BlockManager(20 * running, BLOCK_SIZE), 10**9, running)
    for seed in range(running):
        scheduler.add(Request(common.random_tokens(100, seed), 201))

    def compute(work: paged.Work) -> Tensor:
        paged.Batch(work, BLOCK_SIZE, torch.device("cpu"))
        return torch.zeros(len(work), 1)

    steps = paged.decode(scheduler, compute)
    next(steps)  # the prefill
    began = time.perf_counter()
    decoded = sum(len(work) for work in steps)
    return (time.perf_counter() - began) / decoded


def bookkeeping(args: Namespace) -> None:
    """Scheduler, block manager, batch building and token choice"""
    rows = []
    for count in (1, 32):
        share = share_outside_the_model(common.workload(args, count))
        rows.append([f"share of the time, {counted(count, 'request')}", f"{share:.1%}"])
    timers = {running: partial(seconds_per_sequence, running) for running in (100, 1000)}
    for running, seconds in common.medians(3 * args.rounds, timers).items():
        rows.append([f"a sequence a step, {running:,} running", f"{seconds * 1e6:.1f} µs"])
    common.print_table(["Measure", "Result"], rows)


def attention(args: Namespace) -> None:
    """The CPU kernel through all layers, for one new token in each of 32 sequences of 256"""
    sequences = 32
    length = 256
    num_blocks = sequences * length // BLOCK_SIZE
    run = common.workload(args, 1, num_blocks=num_blocks)
    cache = paged.KVCache(run)
    usual = cache.keys.normal_(), cache.values.normal_()
    # The best case has the heads outside the blocks, so that each reads one unbroken run of memory.
    shape = cache.keys.shape  # (layers, blocks, slots, G, D)
    unbroken = (
        torch.empty_permuted(shape, (0, 3, 1, 4, 2)).normal_(),
        torch.empty_permuted(shape, (0, 3, 1, 2, 4)).normal_(),
    )
    q = torch.randn(sequences, run.config.heads, run.config.head_dim)
    q_starts = torch.arange(sequences + 1).int()
    k_starts = q_starts * length

    def seconds(pools: tuple[Tensor, Tensor], blocks: Tensor) -> float:
        tables = blocks.int().view(sequences, -1)
        began = time.perf_counter()
        for k_pool, v_pool in zip(*pools, strict=True):
            cpu_attention.attention(q, k_pool, v_pool, tables, q_starts, k_starts)
        return time.perf_counter() - began

    timers = {
        "consecutive in the pool": partial(seconds, usual, torch.arange(num_blocks)),
        "scattered over the pool": partial(seconds, usual, torch.randperm(num_blocks)),
        "unbroken for each head": partial(seconds, unbroken, torch.arange(num_blocks)),
    }
    times = common.medians(40 * args.rounds, timers)
    scattered = times["scattered over the pool"]
    rows = [
        [name, f"{each * 1e3:.1f} ms", f"{scattered / each:.2f}x"] for name, each in times.items()
    ]
    common.print_table(["Blocks", "Time", "Scattered takes"], rows)


class ProcessCost(NamedTuple):
    seconds: float
    peak_bytes: int


def run_script(args: Namespace, *flags: str, **environment: str) -> ProcessCost:
    """llama3-paged.py in a process of its own."""
    script = common.ROOT / "llama3-paged.py"
    command = [sys.executable, str(script), "--model", args.model, "--device", "cpu", *flags]
    began = time.perf_counter()
    peak = 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | environment) as child:
        while child.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, child.memory_info().rss)
            time.sleep(0.02)
        if child.returncode:
            raise OSError(f"llama3-paged.py ended with status {child.returncode}")
    return ProcessCost(time.perf_counter() - began, peak)


def startup(args: Namespace) -> None:
    """The whole process, exit included: one token, and peak memory with a full 500 MB pool"""
    weight_bytes = common.workload(args, 1).weight_bytes
    one_token = partial(run_script, args, "1", "--max-new-tokens", "1")
    with tempfile.TemporaryDirectory() as empty_folder:
        cold = one_token(NUMBA_CACHE_DIR=empty_folder).seconds
    warm = median(one_token().seconds for _ in range(args.rounds))
    peak = run_script(args, "128", "--max-new-tokens", "16", "--kv-memory", "500MB").peak_bytes
    rows = [
        ["first token, warm start", f"{warm:.1f} s"],
        ["compiling, on the first run", f"{cold - warm:.1f} s"],
        ["memory beyond the weights and the cache", format_size(peak - weight_bytes - 5 * 10**8)],
    ]
    common.print_table(["Measure", "Result"], rows)


def scaling(args: Namespace) -> None:
    """Ten times the work, with no prefix cache"""
    run = common.workload(args, 49, prefix_cache=False)
    short = [Request(request.prompt[-32:], 16) for request in run.requests]
    cases = {
        "49 and 490 requests of up to 32 + 16 tokens": (short, short * 10),
        "one prompt of 800 and of 8,000 tokens": (
            [Request(common.random_tokens(800, 0), 1)],
            [Request(common.random_tokens(8000, 0), 1)],
        ),
    }
    rows = []
    for name, (less, more) in cases.items():
        timers = {
            "less": partial(common.seconds_to_finish, common.with_requests(run, less)),
            "more": partial(common.seconds_to_finish, common.with_requests(run, more)),
        }
        small, large = common.medians(args.rounds, timers).values()
        arithmetic = common.multiplications(run, more) / common.multiplications(run, less)
        growth = [f"{large / small:.1f}x", f"{arithmetic:.1f}x"]
        rows.append([name, f"{small:.1f} s", f"{large:.1f} s", *growth])
    common.print_table(["Work", "Small", "Large", "Time", "Arithmetic"], rows)


def growth(args: Namespace) -> None:
    """Ten times the work outside the model, whose forward pass is replaced by fixed logits"""
    run = common.workload(args, 1, max_seq_len=8192)
    engine = Engine(run)
    logits = torch.randn(1024, run.config.vocab)
    calls = itertools.count()

    def forward(model: Model, ids: Tensor, positions: Tensor, last: Tensor, _: Attend) -> Tensor:
        start = next(calls) % (len(logits) - len(last) + 1)  # so that the tokens vary
        return logits[start : start + len(last)]

    def stream(tokens: int) -> None:
        engine.add("Hello", SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True))
        while engine.busy:
            engine.step()

    def beams(width: int) -> None:
        one_request = common.with_requests(run, [Request([20] * 16, 8)])
        common.finish(one_request, partial(beam.generate, width=width))

    def samples(count: int) -> None:
        requests = [Request([20 + i] * 16, 2, samples=1000) for i in range(count)]
        common.finish(common.with_requests(run, requests))

    cases = {
        "a streamed answer of 800 and of 8,000 tokens": (stream, 800),
        "beam width 100 and 1,000": (beams, 100),
        "10 and 100 requests of 1,000 samples": (samples, 10),
    }
    rows = []
    with mock.patch.object(paged, "forward", forward):
        for name, (work, size) in cases.items():
            timers = {n: partial(common.seconds_of, partial(work, n)) for n in (size, 10 * size)}
            small, large = common.medians(args.rounds, timers).values()
            rows.append([name, f"{small:.2f} s", f"{large:.2f} s", f"{large / small:.1f}x"])
    common.print_table(["Work", "Small", "Large", "Time"], rows)


if __name__ == "__main__":
    common.run_parts(common.make_parser(__doc__), bookkeeping, attention, startup, scaling, growth)
