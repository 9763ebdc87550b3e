"""Tensor parallelism on one machine: each worker's memory, the requests that fit, and the cost."""

import json
import math
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from contextlib import suppress
from dataclasses import dataclass
from statistics import median
from typing import Any

import psutil

from benchmarks import common
from paged_llama.request import Request

REQUESTS = 24
PROMPT_TOKENS = 96
NEW_TOKENS = 32
KV_MEMORY = "48MB"
WORKERS = (1, 2, 3)


@dataclass
class Result:
    stats: dict[str, Any]  # these two are from the command's JSON
    config: dict[str, Any]
    peak_resident: list[int]  # bytes, for each process, the oldest first


def watch_memory(leader: psutil.Popen) -> list[int]:
    """Wait for the process to end. Returns the most memory that it and each child held."""
    peaks: dict[int, int] = {}
    while leader.poll() is None:
        with suppress(psutil.NoSuchProcess):
            children = sorted(leader.children(), key=psutil.Process.create_time)
            for process in [leader, *children]:
                peaks[process.pid] = max(peaks.get(process.pid, 0), process.memory_info().rss)
        time.sleep(0.25)
    return list(peaks.values())


def run_command(model: str, prompts: str, count: int) -> Result:
    command = [sys.executable, "-m", "paged_llama", "parallel", str(REQUESTS), f"--workers={count}"]
    command += ["--model", model, "--prompts", prompts, "--max-new-tokens", str(NEW_TOKENS)]
    command += ["--kv-memory", KV_MEMORY, "--device", "cpu", "--ignore-eos", "--json"]
    with tempfile.TemporaryFile() as out:
        leader = psutil.Popen(command, stdout=out, stdin=subprocess.DEVNULL)
        peaks = watch_memory(leader)
        if leader.returncode:
            sys.exit(leader.returncode)
        out.seek(0)
        printed = json.load(out)
    # Python's multiprocessing starts a small helper process too.
    of_workers = sorted(peaks, reverse=True)[:count]
    return Result(printed["stats"], printed["config"], [p for p in peaks if p in of_workers])


def megabytes(sizes: list[int]) -> str:
    return " + ".join(f"{size / 1e6:,.0f}" for size in sizes)


def summarize(results: list[Result]) -> dict[str, object]:
    first = results[0]
    all_stats = [result.stats for result in results]
    rate = median(stats["output_tokens"] / stats["generate_seconds"] for stats in all_stats)
    share = median(stats["all_reduce_seconds"] / stats["generate_seconds"] for stats in all_stats)
    blocks_each = math.ceil((PROMPT_TOKENS + NEW_TOKENS) / first.config["block_size"])
    return {
        "Workers": first.config["workers"],
        "Weights, MB": megabytes(first.stats["worker_weight_bytes"]),
        "KV cache, MB": megabytes(first.stats["worker_kv_bytes"]),
        "Peak resident, MB": megabytes(first.peak_resident),
        "Requests that fit": first.config["num_blocks"] // blocks_each,
        "Tokens/s": f"{rate:,.0f}",
        "Time in all-reduce": f"{share:.0%}",
    }


def workers(args: Namespace) -> None:
    """24 requests of 96 + 32 tokens, with 48 MB of KV cache for each worker"""
    requests = [
        Request(common.random_tokens(PROMPT_TOKENS, seed), NEW_TOKENS) for seed in range(REQUESTS)
    ]
    results: dict[int, list[Result]] = {count: [] for count in WORKERS}
    with common.prompt_file(requests) as file:
        for _ in range(args.rounds):
            for count in WORKERS:
                results[count].append(run_command(args.model, args.prompts or file, count))
    rows = [summarize(each) for each in results.values()]
    common.print_table(list(rows[0]), [row.values() for row in rows])


if __name__ == "__main__":
    common.run_parts(common.make_parser(__doc__), workers)
