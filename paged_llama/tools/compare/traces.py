"""Runs one decoder on requests that all arrive at once, records each step, and derives metrics.

experiments.py calls `record` for each decoder, and then `summarize`.
"""

from dataclasses import asdict, dataclass, field
from itertools import pairwise
from typing import Any

from paged_llama.cli import driver
from paged_llama.request import Request
from paged_llama.run import Run
from paged_llama.stats import percentile
from paged_llama.tools.compare.decoders import Decoder, free_cache

Metrics = dict[str, Any]  # one decoder's results by name, as they appear in the JSON


@dataclass
class Trace:
    """What was measured in one run. Times count from the moment the requests are submitted."""

    # One entry for each step.
    seconds: list[float] = field(default_factory=list)  # when the step ended
    held_bytes: list[int] = field(default_factory=list)  # KV cache that is set aside
    used_bytes: list[int] = field(default_factory=list)  # the part of that which tokens need
    batch: list[int] = field(default_factory=list)  # see _batch_size
    # One entry for each request, which is None if it was refused.
    first_token_seconds: list[float | None] = field(default_factory=list)
    token_ids: list[list[int] | None] = field(default_factory=list)

    @property
    def step_seconds(self) -> list[float]:
        return [end - start for start, end in pairwise([0.0, *self.seconds])]

    @property
    def waits(self) -> list[float]:
        """The times to first token, shortest first."""
        return sorted(wait for wait in self.first_token_seconds if wait is not None)

    @property
    def output_tokens(self) -> int:
        return sum(len(ids) for ids in self.token_ids if ids)

    @property
    def tokens_per_second(self) -> float:
        return self.output_tokens / self.seconds[-1] if self.seconds else 0.0


@dataclass(frozen=True)
class Recording:
    run: Run  # with its answers and its stats
    trace: Trace


def record(name: str, decoder: Decoder, count: int | None = None) -> Recording:
    """Have the decoder answer its requests, or the first `count`. Only its steps are timed."""
    run = decoder.fresh_run(count)
    trace = Trace()
    unfinished = [request for request in run.requests if not request.error]
    for _ in driver.with_progress(run, decoder.generate, name):
        stats = run.stats
        trace.seconds.append(stats.seconds)
        trace.held_bytes.append(stats.held * run.kv_bytes_per_token)
        trace.used_bytes.append((stats.held - stats.empty) * run.kv_bytes_per_token)
        trace.batch.append(_batch_size(unfinished, holding_cache=stats.running))
        unfinished = [request for request in unfinished if not request.outputs]
    free_cache(run)

    for request in run.requests:
        step = request.first_token_step
        trace.first_token_seconds.append(None if step is None else trace.seconds[step - 1])
        trace.token_ids.append(request.outputs[0].token_ids if request.outputs else None)
    return Recording(run, trace)


def _batch_size(unfinished: list[Request], holding_cache: int) -> int:
    """How many requests both hold KV cache and are between their first token and their last.

    Either count alone can be too high. In the naive decoder a finished request keeps its cache,
    and in the paged decoder a preempted request is in mid-answer with no cache.
    """
    in_mid_answer = sum(1 for request in unfinished if request.first_token_step is not None)
    return max(1, min(holding_cache, in_mid_answer))


def summarize(recordings: dict[str, Recording]) -> dict[str, Metrics]:
    """Each decoder's metrics. `naive` always runs first, and its answers are the reference."""
    return {
        name: _metrics(recording, naive=recordings["naive"].trace)
        for name, recording in recordings.items()
    }


def _metrics(recording: Recording, naive: Trace) -> Metrics:
    run = recording.run
    trace = recording.trace
    steps = max(len(trace.seconds), 1)
    answers = zip(trace.token_ids, naive.token_ids, strict=True)
    return {
        "answered": len(trace.waits),
        "same_as_naive": sum(1 for ours, theirs in answers if ours and ours == theirs),
        "kv_bytes_per_token": run.kv_bytes_per_token,
        "mean_held_bytes": sum(trace.held_bytes) / steps,
        "peak_held_bytes": max(trace.held_bytes, default=0),
        "mean_used_bytes": sum(trace.used_bytes) / steps,
        "fragmented_fraction": run.stats.fragmented_fraction,
        "mean_batch": sum(trace.batch) / steps,
        "peak_running": run.stats.peak_running,
        "preemptions": run.stats.preemptions,
        "recomputed_tokens": run.stats.recomputed,
        "cached_prompt_tokens": sum(request.cached_tokens or 0 for request in run.requests),
        "steps": run.stats.steps,
        "median_step_seconds": percentile(trace.step_seconds, 50),
        "p99_step_seconds": percentile(trace.step_seconds, 99),
        "median_first_token_seconds": percentile(trace.waits, 50),
        "max_first_token_seconds": percentile(trace.waits, 100),
        "output_tokens": trace.output_tokens,
        "generate_seconds": run.stats.seconds,
        "tokens_per_second": trace.tokens_per_second,
        "errors": [request.error for request in run.requests],
        "trace": asdict(trace),
    }
