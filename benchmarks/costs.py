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
from pathlib import Path
from timeit import timeit
from unittest import mock

import psutil
import torch
from torch import Tensor

from benchmarks import common
from paged_llama import paged
from paged_llama.api.engine import Engine
from paged_llama.base.units import format_size
from paged_llama.extras import beam
from paged_llama.kernels.cpu import attention as cpu_attention
from paged_llama.model.checkpoint import parameters
from paged_llama.request import Request
from paged_llama.run import Run
from paged_llama.sampling_params import SamplingParams


def _share_outside_the_model(run: Run) -> float:
    """Everything but the forward pass: scheduling, blocks, the batch, and choosing tokens too."""
    forward, inside = paged.forward, [0.0]

    def timed(*args: object) -> Tensor:
        began = time.perf_counter()
        logits = forward(*args)  # type: ignore[arg-type]
        inside[0] += time.perf_counter() - began
        return logits

    with mock.patch.object(paged, "forward", timed):
        seconds = common.finish(run).stats.seconds
    return 1 - inside[0] / seconds


def _seconds_a_sequence(running: int) -> float:
    """Bookkeeping for one sequence in one decoding step, with no model."""
    scheduler = paged.Scheduler(paged.BlockManager(20 * running, 16), 10**9, running)
    for seed in range(running):
        scheduler.add(Request(common.random_tokens(100, seed), 201))

    def compute(work: paged.Work) -> Tensor:
        paged.Batch(work, 16, torch.device("cpu"))
        return torch.zeros(len(work), 1)

    steps = paged.decode(scheduler, compute)
    next(steps)  # the prefill
    began = time.perf_counter()
    count = sum(map(len, steps))
    return (time.perf_counter() - began) / count


def bookkeeping(args: Namespace) -> None:
    """Scheduler, block manager, batch building and token choice"""
    rows = [
        [
            f"share of the time, {n} request(s)",
            f"{_share_outside_the_model(common.workload(args, n)):.1%}",
        ]
        for n in (1, 32)
    ]
    timers = {running: partial(_seconds_a_sequence, running) for running in (100, 1000)}
    for running, seconds in common.medians(3 * args.rounds, timers).items():
        rows.append([f"a sequence a step, {running:,} running", f"{seconds * 1e6:.1f} µs"])
    print(common.table(["Measure", "Result"], rows))


def attention(args: Namespace) -> None:
    """The CPU kernel through all layers, for one new token in each of 32 sequences of 256"""
    run = common.workload(args, 1, num_blocks=32 * 16)
    c, pools = run.config, [pool.normal_() for pool in run.empty_pools()]
    q, starts = torch.randn(32, c.heads, c.head_dim), torch.arange(33).int()
    # The best case: all that one head reads of a sequence is one unbroken run of memory.
    unbroken = [
        run.empty(c.layers, c.kv_heads, 512, c.head_dim, 16).normal_().permute(0, 2, 4, 1, 3),
        run.empty(c.layers, c.kv_heads, 512, 16, c.head_dim).normal_().permute(0, 2, 3, 1, 4),
    ]

    def seconds(pools: list[Tensor], order: Tensor) -> float:
        tables, began = order.int().view(32, 16), time.perf_counter()
        for k_pool, v_pool in zip(*pools, strict=True):
            cpu_attention.attention(q, k_pool, v_pool, tables, starts, starts * 256)
        return time.perf_counter() - began

    timers = {
        "consecutive in the pool": partial(seconds, pools, torch.arange(512)),
        "scattered over the pool": partial(seconds, pools, torch.randperm(512)),
        "unbroken for each head": partial(seconds, unbroken, torch.arange(512)),
    }
    times = common.medians(40 * args.rounds, timers)
    scattered = times["scattered over the pool"]
    rows = [[k, f"{v * 1e3:.1f} ms", f"{scattered / v:.2f}x"] for k, v in times.items()]
    print(common.table(["Blocks", "Time", "Scattered takes"], rows))


def _script(args: Namespace, *flags: str, **environment: str) -> tuple[float, int]:
    """Seconds and peak resident bytes of llama3-paged.py in a process of its own."""
    script = Path(__file__).parents[1] / "llama3-paged.py"
    command = [sys.executable, str(script), "--model", args.model, "--device", "cpu", *flags]
    began, peak = time.perf_counter(), 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | environment) as child:
        while child.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, child.memory_info().rss)
            time.sleep(0.02)
        if child.returncode:
            raise OSError(f"llama3-paged.py ended with status {child.returncode}")
    return time.perf_counter() - began, peak


def startup(args: Namespace) -> None:
    """The whole process, exit included: one token, and peak memory with a full 500 MB pool"""
    config, one = common.workload(args, 1).config, ("1", "--max-new-tokens", "1")
    with tempfile.TemporaryDirectory() as folder:
        cold, _ = _script(args, *one, NUMBA_CACHE_DIR=folder)
    warm = common.medians(args.rounds, {"": lambda: _script(args, *one)[0]})[""]
    _, peak = _script(args, "128", "--max-new-tokens", "16", "--kv-memory", "500MB")
    rows = [
        ["first token, warm start", f"{warm:.1f} s"],
        ["compiling, on the first run", f"{cold - warm:.1f} s"],
        [
            "memory beyond 16-bit weights and the cache",
            format_size(peak - 2 * parameters(config) - 5e8),
        ],
    ]
    print(common.table(["Measure", "Result"], rows))


def scaling(args: Namespace) -> None:
    """Ten times the work, with no prefix cache"""
    run, rows = common.workload(args, 49, prefix_cache=False), []
    short = [Request(request.prompt[-32:], 16) for request in run.requests]
    cases = {
        "49 and 490 requests of up to 32 + 16 tokens": (short, short * 10),
        "one prompt of 800 and of 8,000 tokens": tuple(
            [Request(common.random_tokens(count, 0), 1)] for count in (800, 8000)
        ),
    }

    def seconds(requests: list[Request]) -> float:
        return common.finish(common.with_requests(run, requests)).stats.seconds

    for name, pair in cases.items():
        timers = {index: partial(seconds, requests) for index, requests in enumerate(pair)}
        small, large = common.medians(args.rounds, timers).values()
        work = common.multiplications(run, pair[1]) / common.multiplications(run, pair[0])
        rows.append(
            [name, f"{small:.1f} s", f"{large:.1f} s", f"{large / small:.1f}x", f"{work:.1f}x"]
        )
    print(common.table(["Work", "Small", "Large", "Time", "Arithmetic"], rows))


def growth(args: Namespace) -> None:
    """Ten times the work outside the model, whose forward pass is replaced by fixed logits"""
    run = common.workload(args, 1, max_seq_len=8192)
    engine, logits = Engine(run), torch.randn(1024, run.config.vocab)
    turn = itertools.count()

    def forward(model: object, ids: Tensor, positions: Tensor, last: Tensor, _: object) -> Tensor:
        return logits[next(turn) % (1025 - len(last)) :][: len(last)]

    def stream(tokens: int) -> None:
        engine.add("Hello", SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True))
        while engine.busy:
            engine.step()

    def beams(width: int) -> None:
        common.finish(
            common.with_requests(run, [Request([20] * 16, 8)]), beam.generate, width=width
        )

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
            timers = {n: partial(timeit, partial(work, n), number=1) for n in (size, 10 * size)}
            small, large = common.medians(args.rounds, timers).values()
            rows.append([name, f"{small:.2f} s", f"{large:.2f} s", f"{large / small:.1f}x"])
    print(common.table(["Work", "Small", "Large", "Time"], rows))


if __name__ == "__main__":
    common.run_parts(__doc__, bookkeeping, attention, startup, scaling, growth)
