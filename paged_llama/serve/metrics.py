"""The Prometheus metrics that GET /metrics reports.

They have vLLM's names, so that dashboards made for vLLM work. worker.py calls `track` when a
request joins the engine, `record_step` after each step, and `forget` when the request leaves.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from paged_llama.api.engine import Engine
from paged_llama.api.gains import Gain
from paged_llama.request import Request

# The histograms' bounds: 1, 2.5 and 5 milliseconds, and so on up to 500 seconds.
BUCKETS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]


@dataclass
class Timing:
    """A request's timestamps, from time.monotonic()."""

    arrived: float
    last_token: dict[int, float] = field(default_factory=dict)  # by sample


class Metrics:
    """Only the engine's thread updates the metrics. Any thread may read `registry`."""

    def __init__(self, engine: Engine, model_name: str, num_waiting: Callable[[], int]) -> None:
        self.registry = CollectorRegistry()
        self.engine = engine
        self.model_name = model_name
        self._timings: dict[Request, Timing] = {}
        self._queued: dict[Request, float] = {}  # arrival times of the requests not yet admitted
        self._preemptions_counted = 0

        self._gauge("vllm:num_requests_running", "Sequences running", self._num_running)
        self._gauge("vllm:num_requests_waiting", "Sequences queued or preempted", num_waiting)
        self._gauge("vllm:kv_cache_usage_perc", "Blocks held, from 0 to 1", self._cache_usage)
        self._gauge(
            "paged_llama:fragmented_fraction",
            "Slots held but empty, as a share of those held, over all steps",
            lambda: engine.scheduler.stats.fragmented_fraction,
        )

        self.prompt_tokens = self._counter("vllm:prompt_tokens", "Prompt tokens admitted")
        self.new_tokens = self._counter("vllm:generation_tokens", "Tokens generated")
        self.queries = self._counter("vllm:prefix_cache_queries", "Prompt tokens looked up")
        self.hits = self._counter("vllm:prefix_cache_hits", "Prompt tokens found in the cache")
        self.preemptions = self._counter("vllm:num_preemptions", "Sequences preempted")
        labels = ["model_name", "finished_reason"]
        ended = Counter("vllm:request_success", "Answers finished", labels, registry=self.registry)
        self.finished = {reason: ended.labels(model_name, reason) for reason in ("stop", "length")}

        self.queue_time = self._histogram(
            "vllm:request_queue_time_seconds", "From arrival to the first step"
        )
        self.time_to_first_token = self._histogram(
            "vllm:time_to_first_token_seconds", "From arrival to the first token"
        )
        self.inter_token_latency = self._histogram(
            "vllm:inter_token_latency_seconds", "From one token to the next"
        )
        self.latency = self._histogram(
            "vllm:e2e_request_latency_seconds", "From arrival to the last token"
        )

    def track(self, request: Request, arrived: float) -> None:
        self._timings[request] = Timing(arrived)
        self._queued[request] = arrived

    def forget(self, request: Request) -> None:
        self._timings.pop(request, None)
        self._queued.pop(request, None)

    def record_step(self, began: float, gains: list[Gain]) -> None:
        """Record a step that started at the time `began`. Each gain is one new token."""
        now = time.monotonic()
        preemptions = self.engine.scheduler.stats.preemptions
        self.preemptions.inc(preemptions - self._preemptions_counted)
        self._preemptions_counted = preemptions

        self._record_admissions(began)
        self.new_tokens.inc(len(gains))
        for gain in gains:
            self._record_token(gain, now)

    def _record_admissions(self, step_began: float) -> None:
        # The scheduler sets `cached_tokens` when it first admits a request.
        admitted = [request for request in self._queued if request.cached_tokens is not None]
        for request in admitted:
            arrived = self._queued.pop(request)
            self.queue_time.observe(step_began - arrived)
            self.prompt_tokens.inc(len(request.prompt))
            self.queries.inc(len(request.prompt))
            self.hits.inc(request.cached_tokens or 0)

    def _record_token(self, gain: Gain, now: float) -> None:
        timing = self._timings[gain.request]
        if gain.sample in timing.last_token:
            self.inter_token_latency.observe(now - timing.last_token[gain.sample])
        else:
            self.time_to_first_token.observe(now - timing.arrived)
        timing.last_token[gain.sample] = now
        if gain.finish_reason:
            self.latency.observe(now - timing.arrived)
            self.finished[gain.finish_reason].inc()

    def _num_running(self) -> int:
        return len(self.engine.scheduler.running)

    def _cache_usage(self) -> float:
        blocks = self.engine.blocks
        return 1 - len(blocks.free) / blocks.num_blocks

    def _gauge(self, name: str, description: str, read: Callable[[], float]) -> None:
        gauge = Gauge(name, description, ["model_name"], registry=self.registry)
        gauge.labels(self.model_name).set_function(read)

    def _counter(self, name: str, description: str) -> Counter:
        counter = Counter(name, description, ["model_name"], registry=self.registry)
        return counter.labels(self.model_name)

    def _histogram(self, name: str, description: str) -> Histogram:
        labels = ["model_name"]
        histogram = Histogram(name, description, labels, registry=self.registry, buckets=BUCKETS)
        return histogram.labels(self.model_name)
