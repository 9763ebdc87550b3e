"""`simulate --scripts`: what llama3-naive.py and llama3-paged.py would print, with no GPU.

The paged figures come from the script's own scheduler and statistics. The naive script has no
scheduler to reuse, so `run_naive` imitates its loop. A test checks that their figures agree.
"""

from dataclasses import dataclass

from paged_llama import naive
from paged_llama.base.units import counted, format_size
from paged_llama.options import Options
from paged_llama.stats import Stats
from paged_llama.tools.simulate import workload
from paged_llama.tools.simulate.meter import Lengths, Meter
from paged_llama.tools.simulate.paging import PagedOptions, run_paged
from paged_llama.tools.simulate.roofline import decode_load, prefill_load
from paged_llama.tools.simulate.settings import Settings
from paged_llama.tools.simulate.setup import Setup

FLASH_BLOCK_SIZE = 256  # the paged script's default on a GPU, as flash-attn takes no smaller


@dataclass(frozen=True)
class ScriptRun:
    """The figures that a script prints at the end of a run."""

    requests: int
    peak_running: int
    preemptions: int
    steps: int
    tokens_per_second: float  # modelled
    # Means over the steps.
    set_aside_bytes: int
    fragmented_bytes: int
    fragmented_fraction: float  # fragmented_bytes / set_aside_bytes
    fraction_of_gpu: float | None  # fragmented_bytes / all the GPUs' memory


@dataclass(frozen=True)
class Forecast:
    naive_fits: bool  # whether the naive script has room for all the requests
    naive_most_requests: int
    naive: ScriptRun | None  # on as many of the requests as fit; None if not even one does
    paged: dict[int, ScriptRun]  # by block size, the script's default first


def forecast(settings: Settings, setup: Setup, lengths: Lengths) -> Forecast:
    # The naive script's cache has one row of `context` slots for each request.
    rows_that_fit = setup.slots // setup.context
    naive_run = None
    if rows_that_fit:
        meter = Meter(lengths[:rows_that_fit], setup.roofline)
        naive_run = _summarise(run_naive(meter, setup.context), meter, setup)

    max_batch_tokens = settings.max_batch_tokens or Options.max_batch_tokens
    options = PagedOptions(max_batch_tokens=max_batch_tokens, prefix_cache=settings.prefix_cache)
    paged_runs = {}
    for block_size in _block_sizes(settings, setup, lengths):
        meter = Meter(lengths, setup.roofline)
        stats = run_paged(meter, setup.slots, block_size, options)
        paged_runs[block_size] = _summarise(stats, meter, setup)
    return Forecast(
        naive_fits=len(lengths) <= rows_that_fit,
        naive_most_requests=rows_that_fit,
        naive=naive_run,
        paged=paged_runs,
    )


def _block_sizes(settings: Settings, setup: Setup, lengths: Lengths) -> list[int]:
    """The block sizes to run. On a GPU, the script's default of 256 is compared with 16."""
    longest = max(prompt + answer for prompt, answer in lengths)
    flash_has_room = longest <= workload.pool_limit(setup.slots, FLASH_BLOCK_SIZE)
    if setup.gpu_memory and flash_has_room and not settings.block_size:
        return [FLASH_BLOCK_SIZE, setup.block_size]
    return [setup.block_size]


def run_naive(meter: Meter, context: int) -> Stats:
    """A static batch: prefill one prompt after another, then decode until the last answer ends."""
    stats = Stats()
    rows = len(meter.lengths)
    held = rows * context  # slots set aside; a finished request keeps its row
    prompts = [prompt for prompt, _ in meter.lengths]
    answers = [answer for _, answer in meter.lengths]

    for prompt in prompts:
        for start in range(0, prompt, naive.PREFILL_CHUNK):
            count = min(prompt - start, naive.PREFILL_CHUNK)
            meter.advance(prefill_load(computed=start, new=count))
            # As in the script, slots for prompts that are still to be computed count as full.
            stats.record(rows, held, empty=held - sum(prompts))

    cached = list(prompts)  # the tokens in each row
    for produced in range(1, max(answers)):  # the prefill has produced each first token
        unfinished = [row for row in range(rows) if produced < answers[row]]
        for row in unfinished:
            cached[row] += 1
        cached_tokens = sum(cached[row] for row in unfinished)
        meter.advance(decode_load(len(unfinished), cached_tokens))
        stats.record(rows, held, empty=held - sum(cached))
    return stats


def _summarise(stats: Stats, meter: Meter, setup: Setup) -> ScriptRun:
    fragmented_bytes = round(stats.total_empty * setup.slot_bytes / stats.steps)
    total_gpu_memory = setup.gpus * setup.gpu_memory if setup.gpu_memory else None
    return ScriptRun(
        requests=len(meter.lengths),
        peak_running=stats.peak_running,
        preemptions=stats.preemptions,
        steps=stats.steps,
        tokens_per_second=sum(answer for _, answer in meter.lengths) / meter.now,
        set_aside_bytes=round(stats.total_held * setup.slot_bytes / stats.steps),
        fragmented_bytes=fragmented_bytes,
        fragmented_fraction=stats.fragmented_fraction,
        fraction_of_gpu=fragmented_bytes / total_gpu_memory if total_gpu_memory else None,
    )


def show_forecast(result: Forecast, setup: Setup, requests: int) -> str:
    parts = []
    if not result.naive_fits:
        needed = format_size(requests * setup.context * setup.slot_bytes)
        parts.append(
            f"llama3-naive.py {requests}\n"
            f"  out of memory: {requests:,} x {setup.context:,} tokens x {setup.slot_bytes:,} "
            f"bytes = {needed} of KV cache, but there is {format_size(setup.kv_memory)}, "
            f"so {result.naive_most_requests:,} requests fit."
        )
    if result.naive:
        parts.append(_show_run(f"llama3-naive.py {result.naive.requests}", result.naive, setup))
    for block_size, run in result.paged.items():
        parts.append(_show_run(f"llama3-paged.py {requests} --block-size {block_size}", run, setup))
    return "\n".join(parts)


def _show_run(command: str, run: ScriptRun, setup: Setup) -> str:
    answered = f"{counted(run.requests, 'request')}, {run.peak_running:,} at once"
    if run.preemptions:
        answered += f", {counted(run.preemptions, 'preemption')}"
    fragmented = (
        f"{format_size(run.fragmented_bytes)} ({run.fragmented_fraction:.1%}) "
        f"of the {format_size(run.set_aside_bytes)} set aside, "
        f"{run.fragmented_bytes / setup.kv_memory:.1%} of the {format_size(setup.kv_memory)} budget"
    )
    if run.fraction_of_gpu is not None:
        fragmented += f", {run.fraction_of_gpu:.2%} of the GPU"
    return (
        f"{command}\n"
        f"  Answered: {answered}, {run.tokens_per_second:,.0f} tokens/s (modelled)\n"
        f"  Fragmented Memory: {fragmented}"
    )
