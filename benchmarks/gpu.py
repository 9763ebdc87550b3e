"""Check and measure the project on a CUDA GPU, with no network and no weights.

    python -m benchmarks.gpu           the `cuda` tests, then Llama 3 8B's shape, or 3.2 1B's
    python -m benchmarks.gpu --tiny    the same steps on a CPU, with a toy model

Memory and speed depend on a model's shape and on the requests' lengths, not on what either says.
So the weights and tokens are random, and the lengths are those of real ShareGPT conversations.
"""

import argparse
import gc
import math
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from paged_llama import budget, paged
from paged_llama.base.errors import BadInput, OutOfMemory, first_line
from paged_llama.base.units import format_size
from paged_llama.cli import driver
from paged_llama.cli.exits import guard
from paged_llama.device import memory, pick_device, pick_dtype
from paged_llama.extras import graphs
from paged_llama.kernels import BACKENDS, choice
from paged_llama.kernels.backends import DEFAULT_BLOCK_SIZE
from paged_llama.model.checkpoint import parameters, shapes
from paged_llama.model.config import Config
from paged_llama.model.loader import ModelLoader
from paged_llama.model.tokenizer import Tokenizer
from paged_llama.model.weights import build_model
from paged_llama.options import Options
from paged_llama.prompts.traces import read_lengths
from paged_llama.request import Request
from paged_llama.run import Run
from paged_llama.tools.compare import waves

ROOT = Path(__file__).parents[1]
LLAMA_3_8B = Config(
    dim=4096, layers=32, heads=32, kv_heads=8, head_dim=128, hidden=14_336, vocab=128_256
)
LLAMA_3_2_1B = replace(LLAMA_3_8B, dim=2048, layers=16, head_dim=64, hidden=8192, tied=True)
TOY = Config(dim=64, layers=2, heads=4, kv_heads=2, head_dim=16, hidden=128, vocab=256, context=256)
# At these limits, the tests and five decoders leave two of ten minutes for setting up.
TEST_SECONDS = 180
DECODE_SECONDS = 60


# ---- The tests ---------------------------------------------------------------------------------


def run_tests() -> bool:
    """In a process of their own, which gives all the GPU's memory back when it ends."""
    missing = [name for name in ("pytest", "transformers") if not find_spec(name)]
    if missing:
        print(f"Tests: not run; pip install {' '.join(missing)}")
        return False
    # Only these files, as the others may import packages that nothing here needs.
    test_files = sorted(ROOT.glob("tests/**/test_*.py"))
    files = [path for path in test_files if b"mark.cuda" in path.read_bytes()]
    command = [sys.executable, "-m", "pytest", "-q", "-rs", "-m", "cuda", *map(str, files)]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    try:
        return subprocess.run(command, cwd=ROOT, env=offline, timeout=TEST_SECONDS).returncode == 0
    except subprocess.TimeoutExpired:
        print(f"\nTests: stopped after {TEST_SECONDS} s")
        return False


# ---- The model and the requests ----------------------------------------------------------------


def largest_that_fits() -> Config:
    """Llama 3 8B needs 16 GB, and some more for a cache worth measuring."""
    free, _ = memory(torch.device("cuda"))
    roomy = free > 20 * 10**9
    print(f"Model: {'Llama 3 8B' if roomy else 'Llama 3.2 1B'}'s shape, with random weights")
    return LLAMA_3_8B if roomy else LLAMA_3_2_1B


def make_requests(config: Config, slots: int) -> list[Request]:
    """Enough to fill the cache twice, so that the memory is what limits the batch."""
    scale = config.context / LLAMA_3_8B.context  # a toy model gets shorter requests
    stream = random.Random(0)
    requests = []
    tokens = 0
    for lengths in read_lengths():
        prompt_length, answer_length = (max(1, round(length * scale)) for length in lengths)
        prompt = stream.choices(range(config.vocab), k=prompt_length)
        requests.append(Request(prompt=prompt, max_tokens=answer_length))
        tokens += prompt_length + answer_length
        if tokens >= 2 * slots:
            break
    return requests


def random_weights(config: Config, device: torch.device, dtype: torch.dtype) -> ModelLoader:
    """Every weight is cut from the same noise, which is kept on the host as a checkpoint is."""
    sizes = shapes(config)
    largest = max(math.prod(size) for size in sizes.values())
    noise = torch.empty(largest, dtype=dtype, device=device).normal_(0, 0.02).cpu()
    tidy()

    def read(name: str) -> Tensor:
        values = noise[: math.prod(sizes[name])].view(sizes[name])
        return values + 1 if name.endswith("norm") else values

    return ModelLoader(partial(build_model, config, lambda: read, device, dtype))


def prepare(config: Config, options: Options) -> Run:
    """What `run.prepare` gives the scripts, with random weights in place of a checkpoint."""
    device = pick_device(options.device)
    dtype = pick_dtype(options.dtype, device)
    loader = random_weights(config, device, dtype)
    attention = choice.choose("auto", device, dtype, None, config)
    needs = budget.MemoryNeeds(
        device=device,
        weight_bytes=parameters(config) * dtype.itemsize,
        activation_bytes=budget.activation_bytes(config, device, dtype, options.max_batch_tokens),
        kv_bytes_asked=options.kv_memory,
    )
    kv_memory = budget.cache_budget(needs, most_written=None)
    token_bytes = budget.kv_bytes_per_token(config, dtype)
    return Run(
        options=options,
        requests=make_requests(config, kv_memory // token_bytes),
        config=config,
        tokenizer=cast(Tokenizer, None),  # no text goes in or comes out
        loader=loader,
        device=device,
        dtype=dtype,
        attention=attention,
        weight_bytes=needs.weight_bytes,
        kv_memory=kv_memory,
        kv_bytes_per_token=token_bytes,
        max_seq_len=config.context,
        paged=True,
        block_size=BACKENDS[attention].block_size,
    )


def tidy() -> None:
    """Give back the last decoder's cache, so that the next finds the memory in one piece."""
    gc.collect()
    torch.cuda.empty_cache()


def clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


# ---- The measurements --------------------------------------------------------------------------


@dataclass
class Result:
    batch: int
    tokens: int
    seconds: float
    finished: bool
    waste: float | None = None
    least_seconds: float | None = None  # if only the memory's bandwidth set the pace


def bandwidth(run: Run) -> float:
    """Bytes/s, read and written together, in the best of a few large copies."""
    size = min(run.kv_memory // 4, 10**9)
    source = torch.zeros(size, dtype=torch.uint8, device=run.device)
    target = torch.zeros_like(source)
    times = []
    for _ in range(10):
        began = clock(run.device)
        target.copy_(source)
        times.append(clock(run.device) - began)
    return 2 * size / min(times)


def time_script(run: Run, generate: driver.Generate, seconds: float, speed: float) -> Result:
    """`speed` is the memory's bandwidth."""
    run = run.again()
    produced = 0

    def count_token(sample: int, tokens: list[int]) -> None:
        nonlocal produced
        produced += 1  # as they come, so that a run which is cut short has a speed too

    for request in run.requests:
        request.on_token = count_token
    for _ in driver.timed_steps(run, generate):
        if run.stats.seconds > seconds:
            break
    stats = run.stats
    result = Result(
        batch=stats.peak_running,
        tokens=produced,
        seconds=stats.seconds,
        finished=all(request.finished for request in run.requests),
        waste=stats.fragmented_fraction,
    )
    if run.paged:  # each step reads every cached token, and every weight but the embedding
        weights = parameters(replace(run.config, tied=True)) * run.dtype.itemsize
        cached = (stats.total_held - stats.total_empty) * run.kv_bytes_per_token
        result.least_seconds = (stats.steps * weights + cached) / speed
    return result


class Transformers:
    """transformers' Llama of the run's shape, with random weights of its own."""

    def __init__(self, run: Run) -> None:
        from transformers import AutoModelForCausalLM, LlamaConfig

        config = LlamaConfig(
            vocab_size=run.config.vocab,
            hidden_size=run.config.dim,
            intermediate_size=run.config.hidden,
            num_hidden_layers=run.config.layers,
            num_attention_heads=run.config.heads,
            num_key_value_heads=run.config.kv_heads,
            max_position_embeddings=run.config.context,
            tie_word_embeddings=run.config.tied,
            eos_token_id=None,
        )
        with run.device:
            self.model = AutoModelForCausalLM.from_config(config, dtype=run.dtype).eval()

    def generate(self, requests: list[Request], seconds: float) -> int:
        """Answer one padded batch. Tokens beyond a request's own limit are made but not counted."""
        width = max(len(request.prompt) for request in requests)
        padded = [[-1] * (width - len(request.prompt)) + request.prompt for request in requests]
        ids = torch.tensor(padded, device=self.model.device)
        out = self.model.generate(
            ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            max_new_tokens=max(request.max_tokens for request in requests),
            max_time=seconds,
            do_sample=False,
            pad_token_id=0,
        )
        steps = out.shape[1] - width
        return sum(min(request.max_tokens, steps) for request in requests)


def largest_padded_batch(run: Run) -> int:
    """How many requests fit in the budget if each is padded to the longest prompt and answer."""
    longest_prompt = max(len(request.prompt) for request in run.requests)
    longest_answer = max(request.max_tokens for request in run.requests)
    fit = run.kv_memory // ((longest_prompt + longest_answer) * run.kv_bytes_per_token)
    return min(max(fit, 1), len(run.requests))


def time_transformers(run: Run, seconds: float) -> Result:
    """`generate` on padded batches, the largest whose cache fits in the same memory."""
    model = Transformers(run)
    model.generate([Request(prompt=[0] * 8, max_tokens=2)], seconds)  # its warm-up
    result = Result(batch=largest_padded_batch(run), tokens=0, seconds=0.0, finished=False)
    waiting = run.requests
    deadline = clock(run.device) + seconds
    while waiting and clock(run.device) < deadline:
        began = clock(run.device)
        try:
            result.tokens += model.generate(waiting[: result.batch], deadline - began)
        except torch.OutOfMemoryError:  # a padded prefill has large activations
            if result.batch == 1:
                raise
            result.batch = result.batch * 3 // 4  # try again, and do not count the lost time
            continue
        result.seconds += clock(run.device) - began
        waiting = waiting[result.batch :]
    result.finished = result.tokens == sum(request.max_tokens for request in run.requests)
    return result


# ---- The printout ------------------------------------------------------------------------------


def print_row(*cells: object) -> None:
    print("{:<24}{:>7}{:>8}{:>10}{:>9}{:>10}{:>10}  {}".format(*cells).rstrip(), flush=True)


def report(name: str, measure: Callable[[], Result]) -> bool:
    """One decoder's row. If it fails, the others are still worth having."""
    tidy()
    try:
        result = measure()
    except (BadInput, OutOfMemory, torch.OutOfMemoryError, ImportError) as error:
        print(f"{name:<24}failed: {first_line(error)}", flush=True)
        return False

    def rate(seconds: float | None) -> str:
        return f"{result.tokens / seconds:,.0f}" if seconds else "-"

    print_row(
        name,
        result.batch,
        "-" if result.waste is None else f"{result.waste:.1%}",
        f"{result.tokens:,}",
        f"{result.seconds:.1f}",
        rate(result.seconds),
        rate(result.least_seconds),
        "" if result.finished else "cut short",
    )
    return True


def print_setup(run: Run, speed: float, seconds: float) -> None:
    on_gpu = run.device.type == "cuda"
    name = torch.cuda.get_device_properties(run.device).name if on_gpu else "CPU"
    _, total = memory(run.device)
    dtype = str(run.dtype).removeprefix("torch.")
    print(f"{name}, {format_size(total)} | torch {torch.__version__} | {dtype}")
    print(
        f"Weights {format_size(run.weight_bytes)}, KV cache {format_size(run.kv_memory)}, "
        f"memory bandwidth {format_size(speed)}/s"
    )
    row_bytes = run.max_seq_len * run.kv_bytes_per_token
    print(f"Naive: {waves.rows_that_fit(run):,} requests of {format_size(row_bytes)} fit")
    asked = sum(request.max_tokens for request in run.requests)
    print(f"{len(run.requests):,} requests for {asked:,} tokens, at most {seconds:g} s a decoder\n")


def report_our_decoders(run: Run, speed: float, seconds: float) -> bool:
    pool = f"{run.attention}, {run.block_size}"
    decoders: list[tuple[str, Run, driver.Generate]] = [
        (f"naive, {run.attention}", replace(run, paged=False), waves.generate),
        (f"paged, {pool}", run, paged.generate),
    ]
    if run.attention != "torch":  # which cannot run from fixed buffers
        decoders.append((f"graphs, {pool}", run, graphs.generate))
    if run.block_size > DEFAULT_BLOCK_SIZE:  # the small blocks that flash-attn cannot have
        attention = choice.choose("auto", run.device, run.dtype, DEFAULT_BLOCK_SIZE, run.config)
        small = replace(run, attention=attention, block_size=DEFAULT_BLOCK_SIZE)
        decoders.append((f"paged, {attention}, {small.block_size}", small, paged.generate))
    succeeded = [
        report(name, partial(time_script, variant, generate, seconds, speed))
        for name, variant, generate in decoders
    ]
    return all(succeeded)


def compare(config: Config, options: Options, seconds: float) -> bool:
    """Print the table. Returns whether every decoder ran."""
    run = prepare(config, options)
    speed = bandwidth(run)
    print_setup(run, speed, seconds)
    print_row("decoder", "batch", "waste", "tokens", "seconds", "tokens/s", "ceiling", "")
    ours_ran = report_our_decoders(run, speed, seconds)
    # transformers needs the memory of our weights. A new loader holds none until it is used.
    run = replace(run, loader=random_weights(config, run.device, run.dtype))
    theirs_ran = report("transformers", partial(time_transformers, run, seconds))
    return ours_ran and theirs_ran


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tiny", action="store_true", help="a toy model on the CPU")
    parser.add_argument("--no-tests", action="store_true", help="only measure")
    parser.add_argument(
        "--seconds",
        type=float,
        default=DECODE_SECONDS,
        help=f"the time limit for each decoder (default: {DECODE_SECONDS})",
    )
    args = parser.parse_args(argv)
    if not args.seconds > 0:
        raise BadInput("--seconds must be above 0")
    if not (args.tiny or torch.cuda.is_available()):
        raise BadInput(f"torch {torch.__version__} finds no CUDA GPU; --tiny runs on a CPU")
    tests_passed = args.no_tests or run_tests()
    if args.tiny:
        all_ran = compare(TOY, Options(device="cpu", kv_memory=500_000), args.seconds)
    else:
        all_ran = compare(largest_that_fits(), Options(device="cuda"), args.seconds)
    return 0 if tests_passed and all_ran else 1


if __name__ == "__main__":
    with guard():
        sys.exit(main())
