"""What a user of a laptop feels: a busy machine, sampling, speculation and the minimal script."""

import json
import math
import os
import re
import subprocess
import sys
from argparse import Namespace
from dataclasses import replace
from functools import partial

import torch

from benchmarks import common
from paged_llama import paged
from paged_llama.cli import driver
from paged_llama.extras import speculate
from paged_llama.options import Options
from paged_llama.run import Run, prepare

TYPOS = """Fix the spelling mistakes in this text, and change nothing else.

The old lighthouse stood at the end of a narow path, where the cliffs dropped straight into the sea.
Every evening the keeper climbed the stairs, cleaned the glas and lit the lamp. He wrote the weather
in a thick book, and counted the ships that passed. In winter the storms were so strong that the
hole tower shook, but the light never went out. When he retierd, the village gave him a boat."""
CODE = """Add a comment to each function of this code.

```python
def mean(values):
    total = 0
    for value in values:
        total += value
    return total / len(values)

def variance(values):
    centre = mean(values)
    return mean([(value - centre) ** 2 for value in values])

def standardize(values):
    centre, spread = mean(values), variance(values) ** 0.5
    return [(value - centre) / spread for value in values]
```"""


def rate(script: str, *flags: object, **environment: str) -> float:
    """Tokens/s of a script, in a process of its own."""
    command = [sys.executable, str(common.ROOT / script), *map(str, flags)]
    out = subprocess.check_output(command, env=os.environ | environment, encoding="utf-8")
    if "--json" in flags:
        stats = json.loads(out)["stats"]
        return float(stats["output_tokens"] / stats["generate_seconds"])
    printed = re.findall(r"Throughput: .*, ([\d,]+) tokens/s", out)[-1]
    return float(printed.replace(",", ""))


def print_ratios(header: list[str], rates: dict[str, dict[str, float]]) -> None:
    """Each row has two rates, and gets the ratio of its first to its second."""
    rows = []
    for name, pair in rates.items():
        first, second = pair.values()
        rows.append([name, f"{first:.0f}", f"{second:.0f}", f"{first / second:.2f}x"])
    common.print_table([*header, "Ratio"], rows)


def busy(args: Namespace) -> None:
    """Tokens/s for 4 requests of 128, by default and with the best fixed thread count"""
    flags = ["--model", args.model, "--device", "cpu", "--max-new-tokens", 128, "--ignore-eos"]
    default = partial(rate, "llama3-paged.py", 4, *flags, "--json")

    def against(threads: int) -> dict[str, float]:
        fixed = partial(default, OMP_NUM_THREADS=str(threads))
        return common.medians(args.rounds, {"default": default, "fixed": fixed})

    rates = {"idle": against(torch.get_num_threads())}
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as loop:
        try:
            rates["beside a busy loop"] = against(max(1, torch.get_num_threads() - 1))
        finally:
            loop.kill()
    print_ratios(["Machine", "Default", "Fixed"], rates)


class Runner:
    """A run that is taken one step at a time. Its first `untimed` steps are not on the clock."""

    def __init__(self, run: Run, generate: driver.Generate, untimed: int = 0) -> None:
        self.run = run.again()
        self.steps = driver.timed_steps(self.run, generate)
        self.untimed = untimed
        self.untimed_seconds = 0.0
        self.done = False

    def step(self) -> None:
        self.done = next(self.steps, None) is None
        if self.run.stats.steps <= self.untimed:
            self.untimed_seconds = self.run.stats.seconds

    def progress(self) -> int:
        """Tokens computed, without wrong guesses."""
        stats = self.run.stats
        wrong = stats.extra.get("drafted_tokens", 0) - stats.extra.get("accepted_tokens", 0)
        return int(stats.computed - wrong)

    def rate(self) -> float:
        tokens = sum(map(len, common.answers(self.run)))
        return tokens / (self.run.stats.seconds - self.untimed_seconds)


def taking_turns(**runners: Runner) -> dict[str, float]:
    """Tokens/s of each. Whichever is behind steps next, so all meet the same machine."""
    unfinished = list(runners.values())
    while unfinished:
        behind = min(unfinished, key=Runner.progress)
        behind.step()
        if behind.done:
            unfinished.remove(behind)
    return {name: runner.rate() for name, runner in runners.items()}


def sampling(args: Namespace) -> None:
    """Tokens/s in the decoding steps of 32 requests, with top-p 0.9 and greedy"""
    run = common.workload(args, 32)
    prompt_tokens = sum(len(request.prompt) for request in run.requests)
    prefill_steps = math.ceil(prompt_tokens / run.options.max_batch_tokens)
    rates = {}
    for temperature in (0.8, 1.0):
        sampled = [replace(r, temperature=temperature, top_p=0.9) for r in run.requests]
        rates[str(temperature)] = taking_turns(
            top_p=Runner(common.with_requests(run, sampled), paged.generate, prefill_steps),
            greedy=Runner(run, paged.generate, prefill_steps),
        )
    print_ratios(["Temperature", "Top-p", "Greedy"], rates)


def speculation(args: Namespace) -> None:
    """Tokens/s, with guesses and without"""
    options = partial(Options, model=args.model, device="cpu")
    cases = {
        "fixing typos": prepare(options(prompt=[TYPOS])),
        "commenting code": prepare(options(prompt=[CODE])),
        "open chat, four in turn": prepare(options(count=4, max_new_tokens=128, max_running=1)),
        "32 requests": common.workload(args, 32),
    }
    rates = {
        name: taking_turns(
            guessing=Runner(run, speculate.generate), plain=Runner(run, paged.generate)
        )
        for name, run in cases.items()
    }
    print_ratios(["Work", "speculate", "llama3-paged.py"], rates)


def minimal(args: Namespace) -> None:
    """Tokens/s on the shipped prompts"""
    timers = {
        script: partial(rate, script, 16, "--model", args.model, CUDA_VISIBLE_DEVICES="-1")
        for script in ("llama3-minimal.py", "llama3-paged.py")
    }
    print_ratios(["Requests", *timers], {"16": common.medians(args.rounds, timers)})


if __name__ == "__main__":
    common.run_parts(common.make_parser(__doc__), busy, sampling, speculation, minimal)
