"""What the CPU benchmarks have in common: the workload, a timed run, and a Markdown table."""

import argparse
import json
import math
import platform
import random
import re
import statistics
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from paged_llama import cli, paged
from paged_llama.cli import driver
from paged_llama.model.checkpoint import parameters
from paged_llama.options import DATA, SMALL_MODEL, Options
from paged_llama.prompts.traces import read_lengths
from paged_llama.request import Request
from paged_llama.run import Run, prepare

Key = TypeVar("Key")


def parser(description: str | None) -> argparse.ArgumentParser:
    found = argparse.ArgumentParser(description=description)
    found.add_argument("--model", default=SMALL_MODEL)
    found.add_argument("--prompts", help="real text (default: random tokens of real lengths)")
    found.add_argument("--rounds", type=int, default=3, help="timings to take the median of")
    return found


def run_parts(description: str | None, *parts: Callable[[argparse.Namespace], None]) -> None:
    """The command line of a benchmark that has several parts."""
    arguments = parser(description)
    arguments.add_argument("--only", choices=[part.__name__ for part in parts])
    args = arguments.parse_args()
    print(machine())
    with cli.guard():
        for part in parts:
            if args.only in (None, part.__name__):
                print(f"\n{part.__doc__}\n", flush=True)
                part(args)


def random_tokens(count: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(20, 250), k=count)  # ids that any model has


def workload(args: argparse.Namespace, count: int, **options: Any) -> Run:
    """The first `count` requests, on the CPU in float32, each to its full length."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "prompts.json")
        lengths = enumerate(read_lengths(str(DATA / "workload-lengths.csv")))
        records = [
            {"prompt_token_ids": random_tokens(p, i), "max_tokens": n} for i, (p, n) in lengths
        ]
        file.write_text(json.dumps(records))
        how = {"model": args.model, "device": "cpu", "ignore_eos": True} | options
        run = prepare(Options(count=count, prompts=args.prompts or str(file), **how))
    run.requests = [request for request in run.requests if not request.error]
    run.warm_up()
    return run


def finish(run: Run, generate: driver.Generate = paged.generate, **options: Any) -> Run:
    """A fresh copy of the run, answered, with some options changed."""
    run = replace(run.again(), options=replace(run.options, **options))
    driver.drive(run, generate, progress=False)
    return run


def answers(run: Run) -> list[list[int]]:
    return [request.outputs[0].token_ids for request in run.requests]


def follow(cache: paged.KVCache, answers: list[list[int]]) -> tuple[float, float]:
    """Feed a cache these answers. Returns how often it would have chosen alike, and perplexity."""
    run, agreed, losses = cache.run, [], []
    given = dict(zip(run.requests, answers, strict=True))

    def compute(work: paged.Work) -> Tensor:
        logits = cache.compute(work)
        for row, (seq, count) in zip(logits, work, strict=True):
            if seq.num_computed + count == len(seq.tokens):
                token = given[seq.request][len(seq.tokens) - len(seq.request.prompt)]
                agreed.append(int(row.argmax()) == token)
                losses.append(-float(row.log_softmax(0)[token]))
                row[token] = row.max() + 1
        return logits

    for _ in paged.decode(paged.start(run, cache), compute):
        pass
    return sum(agreed) / len(agreed), math.exp(sum(losses) / len(losses))


def with_requests(run: Run, requests: Iterable[Request]) -> Run:
    return replace(run, requests=list(requests))


def multiplications(run: Run, requests: list[Request]) -> int:
    """The layers for each token, attention for each pair, and the head for each new token."""
    c, total = run.config, 0
    head = c.vocab * c.dim
    layers = parameters(c) - head * (1 if c.tied else 2)
    for request in requests:
        n = len(request.prompt) + request.max_tokens - 1
        total += n * layers + n * n * c.layers * c.heads * c.head_dim + request.max_tokens * head
    return total


def medians(rounds: int, timers: Mapping[Key, Callable[[], float]]) -> dict[Key, float]:
    """The contenders take turns, so that a machine whose speed drifts treats them alike."""
    times = [{name: timer() for name, timer in timers.items()} for _ in range(rounds)]
    return {name: statistics.median(each[name] for each in times) for name in timers}


def table(header: list[str], rows: Iterable[Iterable[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def machine() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    vectors, threads = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    return f"{name[1] if name else platform.machine()} ({vectors}), {threads} threads"
