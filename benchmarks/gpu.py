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
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from paged_llama import cli, naive, paged
from paged_llama.base.errors import BadInput, OutOfMemory, first_line
from paged_llama.base.units import format_size
from paged_llama.budget import kv_bytes_per_token, left_for_cache
from paged_llama.cli import driver
from paged_llama.kernels import BACKENDS, choice
from paged_llama.model import machine
from paged_llama.model.checkpoint import parameters, shapes
from paged_llama.model.config import Config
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
# The tests and four decoders at these limits leave two of the ten minutes for setting up.
TEST_SECONDS, DECODE_SECONDS = 180, 75


# ---- The tests ---------------------------------------------------------------------------------


def run_tests() -> bool:
    """In a process of their own, which gives all the GPU's memory back when it ends."""
    if missing := [name for name in ("pytest", "transformers") if not find_spec(name)]:
        print(f"Tests: not run; pip install {' '.join(missing)}")
        return False
    # Only these files, as the others may import packages that nothing here needs.
    files = [p for p in sorted(ROOT.glob("tests/**/test_*.py")) if b"mark.cuda" in p.read_bytes()]
    command = [sys.executable, "-m", "pytest", "-q", "-rs", "-m", "cuda", *map(str, files)]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    try:
        return subprocess.run(command, cwd=ROOT, env=offline, timeout=TEST_SECONDS).returncode == 0
    except subprocess.TimeoutExpired:
        print(f"\nTests: stopped after {TEST_SECONDS} s")
        return False


# ---- The model and the requests ----------------------------------------------------------------


@dataclass(eq=False)
class CountedRequest(Request):
    """Counts its tokens as they come, so that a run which is cut short has a speed too."""

    produced: int = 0

    def finish_if_done(self, *args: Any, **kwargs: Any) -> bool:
        self.produced += 1
        return super().finish_if_done(*args, **kwargs)


def largest_that_fits() -> Config:
    """Llama 3 8B needs 16 GB, and some more for a cache worth measuring."""
    roomy = machine.memory(torch.device("cuda"))[0] > 20 * 10**9
    print(f"Model: {'Llama 3 8B' if roomy else 'Llama 3.2 1B'}'s shape, with random weights")
    return LLAMA_3_8B if roomy else LLAMA_3_2_1B


def make_requests(config: Config, slots: int) -> list[Request]:
    """Enough to fill the cache twice, so that the memory is what limits the batch."""
    shrink, stream = LLAMA_3_8B.context / config.context, random.Random(0)
    requests: list[Request] = []
    tokens = 0
    for lengths in read_lengths():
        prompt, answer = (max(1, round(length / shrink)) for length in lengths)
        requests.append(CountedRequest(stream.choices(range(config.vocab), k=prompt), answer))
        if (tokens := tokens + prompt + answer) >= 2 * slots:
            break
    return requests


def prepare(config: Config, options: Options) -> Run:
    """What `run.prepare` gives the scripts, with random weights in place of a checkpoint."""
    device = machine.pick_device(options.device)
    dtype = machine.pick_dtype(options.dtype, device)
    sizes, per_token = shapes(config), kv_bytes_per_token(config, dtype)

    # Kept on the host, as a checkpoint is. Temporaries on the GPU would leave holes between the
    # weights, and move the point at which it runs out.
    largest = max(map(math.prod, sizes.values()))
    noise = torch.empty(largest, dtype=dtype, device=device).normal_(0, 0.02).cpu()
    tidy()

    def weight(name: str) -> Tensor:
        values = noise[: math.prod(sizes[name])].view(sizes[name])
        return values + 1 if name.endswith("norm") else values

    attention = choice.choose("auto", device, dtype, None, config)
    weights, asked = parameters(config) * dtype.itemsize, options.kv_memory or 0
    left = left_for_cache(config, device, weights, asked, options.max_batch_tokens)
    memory = asked or left
    return Run(
        options=options,
        config=config,
        tokenizer=cast(Tokenizer, None),  # no text goes in or comes out
        load=cache(partial(build_model, config, lambda: weight, device, dtype)),
        device=device,
        dtype=dtype,
        attention=attention,
        paged=False,
        block_size=BACKENDS[attention].block_size,
        max_seq_len=config.context,
        kv_bytes_per_token=per_token,
        kv_memory=memory,
        requests=make_requests(config, memory // per_token),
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
    least_seconds: float | None = None


def bandwidth(run: Run) -> float:
    """Bytes a second, read and written together, in the best of a few large copies."""
    source, target = run.empty(2, min(run.kv_memory // 4, 10**9) // run.dtype.itemsize).zero_()
    times = []
    for _ in range(10):
        began = clock(run.device)
        target.copy_(source)
        times.append(clock(run.device) - began)
    return 2 * int(source.nbytes) / min(times)


def naive_limit(run: Run) -> int:
    """The most rows with which the naive script survives its largest step. Found by trying."""
    chunk = [0] * min(naive.PREFILL_CHUNK, run.max_seq_len - 2)

    def fits(rows: int) -> bool:
        tidy()
        requests = [Request(chunk, 2)] + [Request([0], 2) for _ in range(rows - 1)]
        try:
            driver.drive(replace(run.again(), requests=requests), naive.generate, progress=False)
        except OutOfMemory:
            return False
        return True

    rows = waves.rows_that_fit(run)  # the estimate, which can be off in either direction
    while rows and not fits(rows):
        rows -= 1
    while fits(rows + 1):
        rows += 1
    return rows


def time_script(run: Run, generate: driver.Generate, seconds: float, speed: float) -> Result:
    run = run.again()
    for _ in driver.timed_steps(run, generate):
        if run.stats.seconds > seconds:
            break
    c, stats = run.config, run.stats
    result = Result(
        batch=stats.peak_running,
        tokens=sum(cast(CountedRequest, request).produced for request in run.requests),
        seconds=stats.seconds,
        finished=all(request.outputs for request in run.requests),
        waste=stats.fragmented_fraction,
    )
    if run.paged:  # each step reads every cached token, and every weight but the embedding
        weights = parameters(replace(c, tied=True)) * run.dtype.itemsize
        cached = (stats.total_held - stats.total_empty) * run.kv_bytes_per_token
        result.least_seconds = (stats.steps * weights + cached) / speed
    return result


def time_transformers(run: Run, seconds: float) -> Result:
    """`generate` on padded batches, the largest whose cache fits in the same memory."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    c = run.config
    config = LlamaConfig(
        vocab_size=c.vocab,
        hidden_size=c.dim,
        intermediate_size=c.hidden,
        num_hidden_layers=c.layers,
        num_attention_heads=c.heads,
        num_key_value_heads=c.kv_heads,
        max_position_embeddings=c.context,
        tie_word_embeddings=c.tied,
        eos_token_id=None,
    )
    with run.device:
        model = AutoModelForCausalLM.from_config(config, dtype=run.dtype).eval()

    def generate(wave: list[Request], limit: float) -> int:
        """Tokens that were asked for. The rows that finish early go on making others."""
        width = max(len(request.prompt) for request in wave)
        padded = [[-1] * (width - len(request.prompt)) + request.prompt for request in wave]
        ids = torch.tensor(padded, device=run.device)
        out = model.generate(
            ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            max_new_tokens=max(request.max_tokens for request in wave),
            max_time=limit,
            do_sample=False,
            pad_token_id=0,
        )
        return sum(min(request.max_tokens, out.shape[1] - width) for request in wave)

    generate([Request([0] * 8, 2)], seconds)  # its warm-up
    requests, deadline = run.requests, clock(run.device) + seconds
    longest = max(len(r.prompt) for r in requests) + max(r.max_tokens for r in requests)
    batch = min(max(run.kv_memory // (longest * run.kv_bytes_per_token), 1), len(requests))
    start, tokens, spent = 0, 0, 0.0
    while start < len(requests) and (began := clock(run.device)) < deadline:
        try:
            tokens += generate(requests[start : start + batch], deadline - began)
        except torch.OutOfMemoryError:  # a padded prefill has large activations; no charge for it
            if batch == 1:
                raise
            batch = batch * 3 // 4
        else:
            start, spent = start + batch, spent + clock(run.device) - began
    return Result(batch, tokens, spent, tokens == sum(r.max_tokens for r in requests))


# ---- The printout ------------------------------------------------------------------------------


def print_row(*cells: object) -> None:
    print("{:<24}{:>7}{:>8}{:>10}{:>9}{:>10}{:>10}  {}".format(*cells).rstrip(), flush=True)


def report(name: str, measure: Callable[[], Result]) -> bool:
    """One decoder's row. If it fails, the others are still worth having."""
    tidy()
    try:
        r = measure()
    except (BadInput, OutOfMemory, torch.OutOfMemoryError, ImportError) as error:
        print(f"{name:<24}failed: {first_line(error)}", flush=True)
        return False
    waste = "-" if r.waste is None else f"{r.waste:.1%}"
    rates = (f"{r.tokens / s:,.0f}" if s else "-" for s in (r.seconds, r.least_seconds))
    remark = "" if r.finished else "cut short"
    print_row(name, r.batch, waste, f"{r.tokens:,}", f"{r.seconds:.1f}", *rates, remark)
    return True


def compare(config: Config, options: Options, seconds: float) -> bool:
    run = prepare(config, options)
    on_gpu = run.device.type == "cuda"
    name = torch.cuda.get_device_properties(run.device).name if on_gpu else "CPU"
    total = format_size(machine.memory(run.device)[1])
    print(f"{name}, {total} | torch {torch.__version__} | {str(run.dtype).removeprefix('torch.')}")
    run.warm_up(paged.forward)  # first, as the slab has only what the weights leave
    tidy()
    speed = bandwidth(run)
    weights = format_size(parameters(config) * run.dtype.itemsize)
    print(f"Weights {weights}, KV cache {format_size(run.kv_memory)}, ", end="")
    print(f"memory bandwidth {format_size(speed)}/s")
    rows, each = naive_limit(run), run.max_seq_len * run.kv_bytes_per_token
    print(f"Naive: {rows} requests of {format_size(each)} fit, and {rows + 1} run out of memory")
    asked = sum(request.max_tokens for request in run.requests)
    print(f"{len(run.requests):,} requests for {asked:,} tokens, at most {seconds:g} s a decoder\n")

    print_row("decoder", "batch", "waste", "tokens", "seconds", "tokens/s", "ceiling", "")
    slab_run = replace(run, kv_memory=rows * each)
    slab = partial(time_script, slab_run, waves.generate, seconds, speed)
    done = [report(f"naive, {run.attention}", slab)]
    pools = [(run.attention, run.block_size)]
    if run.kernel.block_multiple > 16:  # the small blocks that flash-attn cannot have
        pools.append((choice.choose("auto", run.device, run.dtype, 16, config), 16))
    for attention, size in pools:
        pool_run = replace(run, paged=True, attention=attention, block_size=size)
        pool = partial(time_script, pool_run, paged.generate, seconds, speed)
        done.append(report(f"paged, {attention}, {size}", pool))
    cast(Any, run.load).cache_clear()  # transformers brings weights of its own
    done.append(report("transformers", partial(time_transformers, run, seconds)))
    return all(done)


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
    passed = args.no_tests or run_tests()
    toy = TOY, Options(device="cpu", kv_memory=500_000)
    config, options = toy if args.tiny else (largest_that_fits(), Options(device="cuda"))
    return 0 if compare(config, options, args.seconds) and passed else 1


if __name__ == "__main__":
    with cli.guard():
        sys.exit(main())
