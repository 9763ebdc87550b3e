"""The HTTP server on loopback: its speed beside the script's and llama.cpp's, and a soak."""

import argparse
import asyncio
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import torch

from benchmarks import client, common
from benchmarks.client import COMPLETIONS, Reply
from benchmarks.soak import soak
from paged_llama.base.errors import BadInput
from paged_llama.base.terminal import tell
from paged_llama.cli import values
from paged_llama.model import hub
from paged_llama.request import Request
from paged_llama.run import Run

SCRIPT = "llama3-paged.py"
OURS = "paged_llama serve"
PEER = "llama-server"
PEER_BINARY = f"build/bin/{PEER}"
PEER_SETTINGS = [  # its weights' type, and its flags
    "bf16 --no-kv-unified",
    "bf16 --kv-unified",
    "f16 --no-kv-unified",
    "bf16 --no-kv-unified --flash-attn off",
]
GREEDY_STREAM = {
    "temperature": 0,
    "ignore_eos": True,
    "stream": True,
    "stream_options": {"include_usage": True},
}


@dataclass
class Timing:
    seconds: float
    first_tokens: list[float]  # seconds from the start, for each request
    texts: list[str]


Timers = dict[str, Callable[[], Timing]]  # one engine's, by setting


def time_script(run: Run) -> Timing:
    done = common.finish(run)
    return Timing(done.stats.seconds, [], [done.text_of(r.outputs[0]) for r in done.requests])


def streamed_text(request: Request, reply: Reply) -> str:
    lines = re.findall(rb"^data: (\{.*)", reply.data, re.MULTILINE)
    events = [json.loads(line) for line in lines]
    if events[-1].get("usage", {}).get("completion_tokens") != request.max_tokens:
        raise BadInput(f"the server cut an answer short: {events[-1]}")
    return "".join(choice["text"] for event in events for choice in event["choices"])


def time_server(run: Run, command: Sequence[object]) -> Timing:
    """A new server each time, so that no prompt is in its prefix cache."""
    bodies = [
        GREEDY_STREAM | {"prompt": request.prompt, "max_tokens": request.max_tokens}
        for request in run.requests
    ]
    messages = [client.http_request(COMPLETIONS, body) for body in bodies]

    async def all_at_once(port: int) -> list[Reply]:
        return await asyncio.gather(*(client.send(port, each, b"data: ") for each in messages))

    with client.started(command) as server:
        warm_up = GREEDY_STREAM | {"prompt": [7] * 8, "max_tokens": 4}
        client.fetch(server.port, COMPLETIONS, warm_up)
        began = time.perf_counter()
        replies = asyncio.run(all_at_once(server.port))
        seconds = time.perf_counter() - began
    first_tokens = [reply.marker_time - began for reply in replies]
    return Timing(seconds, first_tokens, list(map(streamed_text, run.requests, replies)))


def convert_to_gguf(args: argparse.Namespace, weight_type: str, path: Path) -> None:
    converter = Path(args.llama_cpp, "convert_hf_to_gguf.py")
    command = [args.python, converter, hub.find_model(args.model)]
    command += ["--outtype", weight_type, "--outfile", path]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise BadInput(f"llama.cpp's converter failed: {last_line}")


def time_llama_server(args: argparse.Namespace, run: Run, scratch: str, setting: str) -> Timing:
    weight_type, *flags = setting.split()
    weights = Path(scratch, f"{weight_type}.gguf")
    if not weights.exists():
        convert_to_gguf(args, weight_type, weights)
    lengths = [len(request.prompt) + request.max_tokens + 1 for request in run.requests]
    context = sum(lengths) + 256 if "--kv-unified" in flags else len(lengths) * max(lengths)
    command = [Path(args.llama_cpp, PEER_BINARY), "--model", weights, "--ctx-size", context]
    command += ["--parallel", len(lengths), "--threads", torch.get_num_threads()]
    command += ["--threads-http", len(lengths) + 2, "--cache-ram", 0]  # no copies of old prompts
    return time_server(run, [*command, "--samplers", "top_k", "--top-k", 1, *flags])


def take_turns(engines: dict[str, Timers], rounds: int) -> dict[str, list[Timing]]:
    """The first round tries every setting. Only each engine's best is then left in `engines`."""
    results: dict[str, list[Timing]] = {name: [] for name in engines}
    for _ in range(rounds):
        for name, timers in engines.items():
            tried = {}
            for setting, timer in timers.items():
                tried[setting] = timer()
                tell(f"{tried[setting].seconds:7.1f} s  {name}  {setting}")
            best = min(tried, key=lambda setting: tried[setting].seconds)
            engines[name] = {best: timers[best]}
            results[name].append(tried[best])
    return results


def summarize(timings: list[Timing], script: list[Timing], tokens: int) -> dict[str, str]:
    rates = [tokens / timing.seconds for timing in timings]
    script_rate = median(tokens / timing.seconds for timing in script)
    waits = [timing.first_tokens for timing in timings if timing.first_tokens]
    return {
        "Tokens/s": f"{median(rates):.0f}",
        "Range": f"{min(rates):.0f}-{max(rates):.0f}",
        "Of the script's": f"{median(rates) / script_rate:.0%}",
        "First token, median": f"{median(median(each) for each in waits):.2f} s" if waits else "",
        "Slowest": f"{median(max(each) for each in waits):.2f} s" if waits else "",
        "Same answers": common.how_many_equal(timings[0].texts, script[0].texts),
    }


def speed(args: argparse.Namespace) -> None:
    """All the requests at once, each on a stream of its own"""
    if args.llama_cpp and not Path(args.llama_cpp, PEER_BINARY).is_file():
        raise BadInput(f"--llama-cpp: {args.llama_cpp} has no {PEER_BINARY}")
    run = common.workload(args, args.requests, dtype=args.dtype)
    engines: dict[str, Timers] = {
        SCRIPT: {args.dtype: partial(time_script, run)},
        OURS: {args.dtype: partial(time_server, run, client.our_server(args))},
    }
    with tempfile.TemporaryDirectory() as scratch:
        if args.llama_cpp:
            time_peer = partial(time_llama_server, args, run, scratch)
            engines[PEER] = {setting: partial(time_peer, setting) for setting in PEER_SETTINGS}
        results = take_turns(engines, args.rounds)

    tokens = sum(request.max_tokens for request in run.requests)
    rows = []
    for name, timings in results.items():
        (setting,) = engines[name]
        figures = summarize(timings, results[SCRIPT], tokens)
        rows.append({"Engine": name, "Setting": setting, **figures})
    common.print_table(list(rows[0]), [row.values() for row in rows])


def main() -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--requests", type=values.whole(), default=32, help="streams, for speed")
    parser.add_argument(
        "--visits", type=values.whole(), default=2000, help="requests, for the soak"
    )
    parser.add_argument(
        "--llama-cpp",
        metavar="DIR",
        help="its source, after: cmake -B build && cmake --build build --target llama-server",
    )
    parser.add_argument(
        "--python",
        default=sys.executable,
        help="for its converter, which needs torch, transformers and sentencepiece",
    )
    common.run_parts(parser, speed, soak)


if __name__ == "__main__":
    main()
