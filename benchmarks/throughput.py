"""Output tokens a second on a CPU: both scripts beside whichever other engines are installed."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median

import torch

from benchmarks import common
from paged_llama import cli, paged
from paged_llama.base.terminal import note
from paged_llama.model import hub
from paged_llama.options import Options
from paged_llama.run import Run
from paged_llama.tools.compare import waves

OURS, NAIVE, CEILING = "llama3-paged.py", "llama3-naive.py, in waves", "float32 arithmetic ceiling"
SAMPLING = "--temperature 0.8 --top-p 0.95"
VARIANTS = ["", "--compile", "--dtype bfloat16", "--dtype bfloat16 --compile", SAMPLING]
_OPENVINO = ["256 tokens a step", "prefix cache, 1024 tokens a step"]
# Label: its name in peers.py, its package, and settings to try for a batch and for one request.
PEERS = {
    "OpenVINO GenAI, float32": ("openvino", "openvino_genai", _OPENVINO, [*_OPENVINO, "stateful"]),
    "OpenVINO GenAI, default": (
        "openvino-default",
        "openvino_genai",
        _OPENVINO,
        [*_OPENVINO, "stateful"],
    ),
    "llama.cpp": (
        "llama.cpp",
        "llama_cpp",
        ["f16", "bf16", "bf16, split cache"],
        ["f16", "bf16", "bf16, no flash"],
    ),
    "transformers": (
        "transformers",
        "transformers",
        ["one batch", "sorted batches of 8"],
        ["one batch"],
    ),
}
Timer = Callable[[], tuple[float, list[list[int]]]]  # seconds, and the answers


@dataclass
class Contender:
    settings: dict[str, Timer]
    seconds: list[float] = field(default_factory=list)
    answers: list[list[int]] = field(default_factory=list)

    def measure(self, label: str) -> None:
        """The first round tries every setting, and later rounds only the best."""
        tried = {setting: timer() for setting, timer in self.settings.items()}
        for setting, (seconds, _) in tried.items():
            print(f"{seconds:7.1f} s  {label}  {setting}", file=sys.stderr, flush=True)
        best = min(tried, key=lambda setting: tried[setting][0])
        self.settings, self.answers = {best: self.settings[best]}, tried[best][1]
        self.seconds.append(tried[best][0])


def in_waves(run: Run) -> tuple[float, list[list[int]]]:
    done = common.finish(run, waves.generate)
    return done.stats.seconds, common.answers(done)


def script(checkout: Path, flags: list[str]) -> tuple[float, list[list[int]]]:
    """Like a peer, the paged script gets a process for each measurement."""
    done = subprocess.run([sys.executable, checkout / OURS, *flags], capture_output=True, text=True)
    if done.returncode:
        return failed(OURS, done.stderr)
    result = json.loads(done.stdout)
    answers = [request["outputs"][0]["token_ids"] for request in result["requests"]]
    return result["stats"]["generate_seconds"], answers


def failed(name: str, errors: str) -> tuple[float, list[list[int]]]:
    note(f"{name} failed: {errors.strip().rpartition(chr(10))[2]}")
    return float("inf"), []


def peer(python: str, name: str, setting: str, job: Path) -> tuple[float, list[list[int]]]:
    command = [python, str(Path(__file__).with_name("peers.py")), name, setting, str(job)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        return failed(f"{name} ({setting})", done.stderr)
    result = json.loads(done.stdout.splitlines()[-1])
    return result["seconds"], result["answers"]


def ceiling(run: Run) -> tuple[float, list[list[int]]]:
    """The model's multiplications alone, at the best rate of ours, torch's and NumPy's matmul."""
    c, x = run.config, torch.randn(1024, run.config.dim)
    weight, rate = torch.randn(c.dim, 2 * c.hidden), 0.0
    products: list[Callable[[], object]] = [
        lambda: run.model.layers[0].gate_up(x),
        lambda: x @ weight,
        lambda: x.numpy() @ weight.numpy(),
    ]
    for product in products:
        began = time.perf_counter()
        for _ in range(50):
            product()
        rate = max(rate, 50 * len(x) * weight.numel() / (time.perf_counter() - began))
    return common.multiplications(run, run.requests) / rate, []


def contenders(args: argparse.Namespace, run: Run, scratch: Path) -> dict[str, Contender]:
    job, prompts, count = scratch / "job.json", scratch / "prompts.json", len(run.requests)
    requests = [(request.prompt, request.max_tokens) for request in run.requests]
    how = {"model": str(hub.find_model(args.model)), "threads": torch.get_num_threads()}
    job.write_text(json.dumps(how | {"scratch": str(scratch), "requests": requests}))
    prompts.write_text(json.dumps([{"prompt_token_ids": p, "max_tokens": n} for p, n in requests]))
    flags = [str(count), "--model", args.model, "--prompts", str(prompts), "--device", "cpu"]
    flags += ["--ignore-eos", "--json"]
    timers: dict[str, Timer] = {
        f"{OURS} {more}".strip(): partial(script, Path(__file__).parents[1], flags + more.split())
        for more in VARIANTS
    }
    if args.baseline:
        timers["baseline"] = partial(script, Path(args.baseline), flags)
    if count > 1:
        timers |= {NAIVE: partial(in_waves, run), CEILING: partial(ceiling, run)}
    entries = {label: Contender({"": timer}) for label, timer in timers.items()}
    for label, (name, package, for_batch, for_one) in PEERS.items():
        if subprocess.run([args.python, "-c", f"import {package}"], capture_output=True).returncode:
            note(f"{label} is left out: {args.python} cannot import {package}")
            continue
        settings = for_batch if count > 1 else for_one
        entries[label] = Contender({s: partial(peer, args.python, name, s, job) for s in settings})
    return entries


def race(args: argparse.Namespace, count: int, scratch: Path) -> dict[str, float]:
    """Print one table, and return the tokens a second to plot."""
    run = common.workload(args, count)
    entries = contenders(args, run, scratch)
    for _ in range(args.rounds):
        for label, each in entries.items():
            if not each.seconds or each.seconds[0] < 5 * entries[OURS].seconds[0]:
                each.measure(label)  # one round places an engine that is far behind

    tokens, rows = sum(request.max_tokens for request in run.requests), []
    rates = {label: tokens / median(contender.seconds) for label, contender in entries.items()}
    rates = {label: rate for label, rate in sorted(rates.items(), key=lambda x: -x[1]) if rate}
    agreement = {repr(entries[OURS].answers): 1.0}  # how often float32 would choose alike
    for label, rate in rates.items():
        each, quality = entries[label], ["", ""]
        if each.answers and SAMPLING not in label:
            if (key := repr(each.answers)) not in agreement:
                agreement[key], _ = common.follow(paged.KVCache(run.again()), each.answers)
            same = sum(a == b for a, b in zip(each.answers, entries[OURS].answers, strict=True))
            quality = [f"{same} of {len(each.answers)}", f"{agreement[key]:.1%}"]
        spread = f"{tokens / max(each.seconds):.0f}-{tokens / min(each.seconds):.0f}"
        ratio = f"{rate / rates[OURS]:.2f}x"
        rows.append([label, *each.settings, f"{rate:.0f}", spread, ratio, *quality])
    prompts = sum(len(request.prompt) for request in run.requests)
    print(f"\n{count} request(s): {prompts:,} prompt tokens, {tokens:,} output tokens\n")
    header = ["Engine", "Best setting", "Tokens/s", "Range", "Ratio"]
    header += ["Same answers", "Same next token"]
    print(common.table(header, rows), flush=True)
    return {label: rate for label, rate in rates.items() if label != "baseline"}


def plot(results: dict[int, dict[str, float]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 4.2), layout="constrained")
    for axes, (count, rates) in zip(
        figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True
    ):
        colors = [
            {OURS: "#0072B2", CEILING: "white"}.get(k.split(" --")[0], "#BBBBBB") for k in rates
        ]
        bars = axes.barh(list(rates), list(rates.values()), color=colors, edgecolor="#333333")
        axes.bar_label(bars, fmt="%.0f", padding=3)
        axes.set(xlabel="output tokens a second", title=f"{count} request{'s' * (count > 1)}")
        axes.invert_yaxis()
        axes.margins(x=0.12)
    figure.suptitle(common.machine(), fontsize="small")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--requests", type=int, default=32)
    parser.add_argument("--python", default=sys.executable, help="the one that has the peers")
    parser.add_argument("--baseline", metavar="DIR", help="another checkout, to compare with")
    parser.add_argument("--plot", metavar="FILE.png")
    args = parser.parse_args()
    with cli.guard(), tempfile.TemporaryDirectory() as scratch:
        Options(count=args.requests, plot=args.plot)  # refuses a path that cannot be written
        print(common.machine())
        counts = sorted({args.requests, 1}, reverse=True)
        results = {count: race(args, count, Path(scratch)) for count in counts}
        if args.plot:
            plot(results, args.plot)


if __name__ == "__main__":
    main()
