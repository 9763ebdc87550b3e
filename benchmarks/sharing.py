"""What sharing saves, and swapping against recomputing."""

import time
from argparse import Namespace
from contextlib import closing
from dataclasses import replace
from functools import partial

import torch

from benchmarks import common
from paged_llama import paged
from paged_llama.extras import beam
from paged_llama.extras.swap import SwapScheduler, SwapSpace
from paged_llama.request import Request
from paged_llama.run import Run


def forks(args: Namespace) -> None:
    """Blocks saved by forks, of those needed without sharing (32 requests, no prefix cache)"""
    run = common.workload(args, 32, prefix_cache=False)
    rows = []
    for width in (2, 4, 6):
        sampled = [replace(request, samples=width, temperature=1) for request in run.requests]
        samples = common.finish(common.with_requests(run, sampled)).stats
        beams = common.finish(run, partial(beam.generate, width=width)).stats
        rows.append([width, f"{samples.saved_fraction:.1%}", f"{beams.saved_fraction:.1%}"])
    common.print_table(["Width", "Parallel sampling", "Beam search"], rows)


def prefix(args: Namespace) -> None:
    """32 requests behind one 500-token system prompt, 32 new tokens each"""
    run = common.workload(args, 32)
    system = common.random_tokens(500, seed=-99)
    cached = common.with_requests(run, [Request(system + r.prompt, 32) for r in run.requests])
    uncached = replace(cached, options=replace(run.options, prefix_cache=False))
    timers = {
        "on": partial(common.seconds_to_finish, cached),
        "off": partial(common.seconds_to_finish, uncached),
    }
    on, off = common.medians(args.rounds, timers).values()
    row = [f"{on:.1f} s", f"{off:.1f} s", f"{off / on:.1f}x"]
    common.print_table(["Prefix cache", "--no-prefix-cache", "Speed-up"], [row])


@torch.inference_mode()
def recovery_seconds(run: Run, where: str) -> float:
    """From preempting a sequence until it has its next token."""
    cache = paged.KVCache(run)
    with closing(SwapSpace(cache, run.num_blocks, on_disk=where == "disk")) as space:
        if where == "recompute":
            scheduler = paged.start(run.again(), cache)
        else:
            scheduler = paged.start(run.again(), cache, partial(SwapScheduler, space=space))
        steps = paged.decode(scheduler, cache.compute)
        next(steps)  # the prefill
        began = time.perf_counter()
        scheduler.preempt(scheduler.running.pop())
        next(steps)
        return time.perf_counter() - began


def swap(args: Namespace) -> None:
    """Milliseconds from preempting a 512-token sequence to its next token"""
    run = common.workload(args, 1, prefix_cache=False, kv_memory=2 * 10**8)
    run = common.with_requests(run, [Request(common.random_tokens(512, seed=0), 2)])
    rows = []
    for block_size in (1, 4, 16, 64, 256):
        timers = {
            where: partial(recovery_seconds, replace(run, block_size=block_size), where)
            for where in ("recompute", "ram", "disk")
        }
        times = common.medians(args.rounds, timers).values()
        rows.append([block_size, *(f"{seconds * 1e3:,.0f}" for seconds in times)])
    common.print_table(["Block size", "Recompute", "Swap to RAM", "Swap to a file"], rows)


if __name__ == "__main__":
    common.run_parts(common.make_parser(__doc__), forks, prefix, swap)
