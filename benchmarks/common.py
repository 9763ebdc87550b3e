"""What the CPU benchmarks have in common: the workload, timed runs, and a Markdown table."""

import argparse
import json
import platform
import random
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from paged_llama import cli, paged
from paged_llama.cli import driver, signals, values
from paged_llama.model.checkpoint import parameters
from paged_llama.options import DATA, SMALL_MODEL, Options
from paged_llama.prompts.traces import read_lengths
from paged_llama.request import Request
from paged_llama.run import Run, prepare

ROOT = Path(__file__).parents[1]
Key = TypeVar("Key")
Answers = list[list[int]]  # each request's new tokens
Part = Callable[[argparse.Namespace], None]  # prints a table, and its docstring is the title

# ---- The command line --------------------------------------------------------------------------


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--prompts", help="real text (default: random tokens of real lengths)")
    parser.add_argument(
        "--rounds", type=values.whole(), default=3, help="timings to take the median of"
    )
    return parser


@contextmanager
def guard() -> Iterator[None]:
    """An error becomes one line, and Ctrl-C still removes temporary files and ends children."""
    with cli.guard():
        signals.raise_keyboard_interrupts()
        yield


def run_parts(parser: argparse.ArgumentParser, *parts: Part) -> None:
    """Run a benchmark's parts in turn, or the one that --only names."""
    parser.add_argument("--only", choices=[part.__name__ for part in parts])
    args = parser.parse_args()
    print(machine())
    with guard():
        for part in parts:
            if args.only in (None, part.__name__):
                print(f"\n{part.__doc__}\n", flush=True)
                part(args)


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    name = match[1] if match else platform.machine()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"


def print_table(header: list[str], rows: Iterable[Iterable[object]]) -> None:
    for line in [header, ["---"] * len(header), *rows]:
        print(f"| {' | '.join(map(str, line))} |", flush=True)


# ---- The workload ------------------------------------------------------------------------------


def random_tokens(count: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(20, 250), k=count)  # ids that any model has


@contextmanager
def prompt_file(requests: Iterable[Request]) -> Iterator[str]:
    """The path of a file for --prompts that holds these requests."""
    records = [{"prompt_token_ids": r.prompt, "max_tokens": r.max_tokens} for r in requests]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "prompts.json")
        file.write_text(json.dumps(records))
        yield str(file)


def workload(args: argparse.Namespace, count: int, **options: Any) -> Run:
    """The first `count` requests, on the CPU, each to its full length. `options` go to Options."""
    lengths = read_lengths(str(DATA / "workload-lengths.csv"))
    made_up = [
        Request(random_tokens(prompt, seed), answer)
        for seed, (prompt, answer) in enumerate(lengths)
    ]
    with prompt_file(made_up) as file:
        fixed = Options(model=args.model, device="cpu", ignore_eos=True)
        run = prepare(replace(fixed, count=count, prompts=args.prompts or file, **options))
    return with_requests(run, [request for request in run.requests if not request.error])


def with_requests(run: Run, requests: Iterable[Request]) -> Run:
    return replace(run, requests=list(requests))


def multiplications(run: Run, requests: list[Request]) -> int:
    """The layers for each token, attention for each pair, and the head for each new token."""
    config = run.config
    head = config.vocab * config.dim
    embedding = 0 if config.tied else head
    layers = parameters(config) - head - embedding
    total = 0
    for request in requests:
        tokens = len(request.prompt) + request.max_tokens - 1
        attention = tokens * tokens * config.layers * config.heads * config.head_dim
        total += tokens * layers + attention + request.max_tokens * head
    return total


# ---- Running and timing ------------------------------------------------------------------------


def finish(run: Run, generate: driver.Generate = paged.generate) -> Run:
    """A fresh copy of the run, answered."""
    run = run.again()
    driver.drive(run, generate, progress=False)
    return run


def seconds_to_finish(run: Run, generate: driver.Generate = paged.generate) -> float:
    return finish(run, generate).stats.seconds


def seconds_of(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def medians(rounds: int, timers: Mapping[Key, Callable[[], float]]) -> dict[Key, float]:
    """The contenders take turns, so that a machine whose speed drifts treats them alike."""
    times: dict[Key, list[float]] = {name: [] for name in timers}
    for _ in range(rounds):
        for name, timer in timers.items():
            times[name].append(timer())
    return {name: statistics.median(each) for name, each in times.items()}


def answers(run: Run) -> Answers:
    return [request.outputs[0].token_ids for request in run.requests]


def how_many_equal(ours: list[Key], theirs: list[Key]) -> str:
    same = sum(1 for a, b in zip(ours, theirs, strict=True) if a == b)
    return f"{same} of {len(ours)}"
