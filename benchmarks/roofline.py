"""The roofline model of `simulate` beside real steps of llama3-paged.py on this CPU.

The model gets two figures, both measured here without the decoder: how fast memory is read, and
how fast large matrices are multiplied. Nothing is fitted to the steps that it is compared with.
"""

from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from benchmarks import common
from paged_llama import kernels, paged
from paged_llama.cli import driver, values
from paged_llama.model.checkpoint import parameters
from paged_llama.request import Request
from paged_llama.run import Run
from paged_llama.tools.simulate.roofline import Load, Roofline, load_of

CACHED_TOKENS = 256
PREFILL_TOKENS = 512
DECODES_A_ROUND = 10


class Step(NamedTuple):
    load: Load  # what it asked of the model
    seconds: float  # for all of it, scheduling included


def measure_machine(run: Run, rounds: int) -> Roofline:
    def fastest(*ways: Callable[[], object]) -> float:
        """Which library wins depends on the processor."""
        return min(common.seconds_of(way) for way in ways for _ in range(2 * rounds))

    memory = torch.ones(2**17, 2048)  # 1 GiB, which fits in no CPU's caches
    square = torch.rand(2048, 2048)
    array = square.numpy()
    linear = kernels.make_linear(square, run.device, run.dtype)
    reading = fastest(memory.sum, lambda: memory @ square[0], lambda: memory.numpy() @ array[0])
    multiplying = fastest(lambda: square @ square, lambda: array @ array, lambda: linear(square))
    return Roofline(
        run.config,
        bytes_per_weight=run.weight_bytes / parameters(run.config),
        bytes_per_token=run.kv_bytes_per_token,
        bandwidth=memory.nbytes / reading,
        peak=2 * len(square) ** 3 / multiplying,
    )


def timed_steps(run: Run) -> Iterator[Step]:
    """The steps of a fresh copy of the run."""
    run = run.again()
    cache = paged.KVCache(run)
    loads = []

    def compute(work: paged.Work) -> torch.Tensor:
        loads.append(load_of(work))
        return cache.compute(work)

    def generate(run: Run) -> Iterator[paged.Work]:
        return paged.decode(paged.start(run, cache), compute)

    before = 0.0
    for _ in driver.timed_steps(run, generate):
        yield Step(loads[-1], run.stats.seconds - before)
        before = run.stats.seconds


def with_equal_requests(run: Run, count: int, prompt: int, new: int) -> Run:
    """All of the prompts go into the first step."""
    requests = [Request(common.random_tokens(prompt, seed), new) for seed in range(count)]
    options = replace(run.options, max_batch_tokens=count * prompt)
    return replace(run, requests=requests, options=options)


def median_step(steps: list[Step]) -> Step:
    return sorted(steps, key=lambda step: step.seconds)[len(steps) // 2]


def typical_decode(run: Run, count: int, rounds: int) -> Step:
    run = with_equal_requests(run, count, CACHED_TOKENS, 1 + DECODES_A_ROUND * rounds)
    _prefill, *decodes = timed_steps(run)
    return median_step(decodes)


def typical_prefill(run: Run, rounds: int) -> Step:
    run = with_equal_requests(run, 1, PREFILL_TOKENS, 1)
    return median_step([next(timed_steps(run)) for _ in range(rounds)])


def row(name: str, model: Roofline, steps: list[Step]) -> list[str]:
    reading = sum(model.reading_seconds(step.load) for step in steps)
    arithmetic = sum(model.arithmetic_seconds(step.load) for step in steps)
    modelled = sum(model.seconds(step.load) for step in steps)
    measured = sum(step.seconds for step in steps)
    times = [f"{1000 * seconds:,.1f}" for seconds in (reading, arithmetic, modelled, measured)]
    return [name, *times, f"{measured / modelled:.2f}x"]


def compare(args: Namespace) -> None:
    run = common.workload(args, args.requests, prefix_cache=False, kv_memory=10**9)
    model = measure_machine(run, args.rounds)
    counts = sorted({1, 8, args.requests})
    cases = {
        f"decode, {count} x {CACHED_TOKENS} cached": [typical_decode(run, count, args.rounds)]
        for count in counts
    }
    small_blocks = replace(run, block_size=1)
    cases["the same in blocks of 1"] = [typical_decode(small_blocks, counts[-1], args.rounds)]
    cases[f"prefill, {PREFILL_TOKENS} tokens"] = [typical_prefill(run, args.rounds)]
    cases[f"all of {args.requests} requests"] = list(timed_steps(run))

    flags = f"--bandwidth {model.bandwidth / 1e9:.1f} --peak {model.peak / 1e12:.3f}"
    print(f"{common.machine()}: {flags}\n")
    header = ["Step (ms)", "Reading", "Arithmetic", "Modelled", "Measured", "Measured / modelled"]
    common.print_table(header, [row(name, model, steps) for name, steps in cases.items()])


def main() -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--requests", type=values.whole(), default=32, help="in the largest batch")
    with common.guard():
        compare(parser.parse_args())


if __name__ == "__main__":
    main()
