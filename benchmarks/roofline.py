"""The roofline model of `simulate` beside real steps of llama3-paged.py on this CPU.

The model gets two figures, both measured here without the decoder: how fast memory is read, and
how fast large matrices are multiplied. Nothing is fitted to the steps that it is compared with.
"""

import statistics
import timeit
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice

import torch

from benchmarks import common
from paged_llama import cli, kernels, paged
from paged_llama.cli import driver
from paged_llama.request import Request
from paged_llama.run import Run
from paged_llama.tools.simulate.roofline import Load, Roofline, load_of

CACHED, DECODES = 256, 10


def measure_machine(run: Run, rounds: int) -> Roofline:
    def fastest(*ways: Callable[[], object]) -> float:
        """Which library wins depends on the processor."""
        return min(min(timeit.repeat(way, number=1, repeat=2 * rounds)) for way in ways)

    memory, square = torch.ones(2**17, 2048), torch.rand(2048, 2048)  # 1 GiB fits no CPU's caches
    linear, array = kernels.make_linear(square, run.device, run.dtype), square.numpy()
    read = fastest(memory.sum, lambda: memory @ square[0], lambda: memory.numpy() @ array[0])
    multiply = fastest(lambda: square @ square, lambda: array @ array, lambda: linear(square))
    # The CPU matmul keeps a bfloat16 checkpoint's weights in 16 bits.
    compact = (
        kernels.uses_cpu_matmul(run.device, run.dtype) and run.config.stored_dtype == "bfloat16"
    )
    speeds = memory.nbytes / read, 2 * len(square) ** 3 / multiply
    return Roofline(run.config, 2 if compact else 4, run.kv_bytes_per_token, *speeds)


def timed_steps(run: Run) -> Iterator[tuple[Load, float]]:
    """What each step asked for, and the seconds that all of it took, scheduling included."""
    run = run.again()  # with a clock of its own
    cache, loads = paged.KVCache(run), []

    def compute(work: paged.Work) -> torch.Tensor:
        loads.append(load_of(work))
        return cache.compute(work)

    before = 0.0
    for _ in driver.timed_steps(run, lambda run: paged.decode(paged.start(run, cache), compute)):
        yield loads[-1], run.stats.seconds - before
        before = run.stats.seconds


def row(name: str, model: Roofline, loads: list[Load], seconds: float) -> list[str]:
    modelled = sum(map(model.seconds, loads))
    reading, arithmetic = (
        sum(map(part, loads)) for part in (model.reading_seconds, model.arithmetic_seconds)
    )
    times = [f"{1000 * each:,.1f}" for each in (reading, arithmetic, modelled, seconds)]
    return [name, *times, f"{seconds / modelled:.2f}x"]


def compare(args: Namespace) -> str:
    run = common.workload(args, args.requests, prefix_cache=False, kv_memory=10**9)
    model = measure_machine(run, args.rounds)

    def one_step(name: str, count: int, prompt: int, new: int, block_size: int = 16) -> list[str]:
        """The median decoding step after a prefill, or the prefill if there is nothing else."""
        requests = [Request(common.random_tokens(prompt, seed), new) for seed in range(count)]
        options = replace(run.options, max_batch_tokens=count * prompt)
        own = replace(run, requests=requests, block_size=block_size, options=options)
        if new > 1:
            steps = list(islice(timed_steps(own), 1, None))
        else:
            steps = [next(timed_steps(own)) for _ in range(args.rounds)]
        seconds = statistics.median(seconds for _, seconds in steps)
        return row(name, model, [steps[len(steps) // 2][0]], seconds)

    decode = CACHED, 1 + DECODES * args.rounds
    rows = [
        one_step(f"decode, {n} x {CACHED} cached", n, *decode)
        for n in sorted({1, 8, args.requests})
    ]
    rows.append(one_step("the same in blocks of 1", max(8, args.requests), *decode, block_size=1))
    rows.append(one_step("prefill, 512 tokens", 1, 512, 1))
    loads, seconds = zip(*timed_steps(run), strict=True)
    rows.append(row(f"all of {args.requests} requests", model, list(loads), sum(seconds)))
    heading = ["Step (ms)", "Reading", "Arithmetic", "Modelled", "Measured", "Measured / modelled"]
    speeds = f"--bandwidth {model.bandwidth / 1e9:.1f} --peak {model.peak / 1e12:.3f}"
    return f"{common.machine()}: {speeds}\n\n{common.table(heading, rows)}"


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("--requests", type=int, default=32, help="in the largest batch")
    with cli.guard():
        print(compare(parser.parse_args()))
