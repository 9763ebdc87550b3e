"""Where two threads meet. One steps the engine, and the other, an event loop, talks to clients.

Jobs go to the engine through a queue, which it empties between steps. Each step's gains come back
in one call on the event loop. So the scheduler needs no lock, and no client can hold up a step.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from paged_llama.api.engine import Engine, Gain
from paged_llama.base.errors import first_line
from paged_llama.base.terminal import tell
from paged_llama.request import Request
from paged_llama.serve.protocol import ApiError

MAX_UNREAD = 16_384  # tokens kept for a client that has stopped reading
_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]


class Job:
    """One HTTP request's prompts, and what they have gained. Its methods are the event loop's."""

    def __init__(self, requests: list[Request], arrived: float) -> None:
        self.requests, self.arrived = requests, arrived
        self.unread: list[Gain] = []
        self.error: ApiError | None = None
        self.news = asyncio.Event()
        self.sending = False  # whether it waits for its client to read
        # The engine thread's, for the metrics.
        self.queued = deque(requests)
        self.latest: dict[tuple[Request, int], float] = {}  # when each answer last gained

    async def gains(self) -> AsyncIterator[list[Gain]]:
        """Whatever is new, until every answer has ended."""
        unfinished = sum(request.samples for request in self.requests)
        while unfinished:
            await self.news.wait()
            if not self.unread and self.error:
                raise self.error
            new, self.unread = self.unread, []
            if not self.error:
                self.news.clear()
            unfinished -= sum(gain.finish_reason is not None for gain in new)
            yield new


class Metrics:
    """vLLM's metrics under vLLM's names, so that its dashboards work, and our figure for waste.

    The engine's thread records. Any thread may read the registry.
    """

    def __init__(self, engine: Engine, model: str, waiting: Callable[[], int]) -> None:
        self.registry, stats = CollectorRegistry(), engine.scheduler.stats

        def metric(kind: Any, name: str, text: str, **how: Any) -> Any:
            name = name if ":" in name else f"vllm:{name}"
            return kind(name, text, ["model_name"], registry=self.registry, **how).labels(model)

        def seconds(name: str, text: str) -> Any:
            return metric(Histogram, f"{name}_seconds", text, buckets=_SECONDS)

        def gauge(name: str, text: str, read: Callable[[], float]) -> None:
            metric(Gauge, name, text).set_function(read)

        gauge("num_requests_running", "Sequences running", lambda: len(engine.scheduler.running))
        gauge("num_requests_waiting", "Sequences queued or preempted", waiting)
        text, blocks = "Blocks held, from 0 to 1", engine.blocks.num_blocks
        gauge("kv_cache_usage_perc", text, lambda: 1 - len(engine.blocks.free) / blocks)
        text = "Slots held but empty, as a share of those held, over all steps"
        gauge("paged_llama:fragmented_fraction", text, lambda: stats.fragmented_fraction)
        self.prompt_tokens = metric(Counter, "prompt_tokens", "Prompt tokens admitted")
        self.new_tokens = metric(Counter, "generation_tokens", "Tokens generated")
        self.queries = metric(Counter, "prefix_cache_queries", "Prompt tokens looked up")
        self.hits = metric(Counter, "prefix_cache_hits", "Prompt tokens found in the cache")
        self.preemptions = metric(Counter, "num_preemptions", "Sequences preempted")
        labels = ["model_name", "finished_reason"]
        ends = Counter("vllm:request_success", "Answers finished", labels, registry=self.registry)
        self.finished = {reason: ends.labels(model, reason) for reason in ("stop", "length")}
        self.queue_time = seconds("request_queue_time", "From arrival to the first step")
        self.first_token = seconds("time_to_first_token", "From arrival to the first token")
        self.between_tokens = seconds("inter_token_latency", "From one token to the next")
        self.latency = seconds("e2e_request_latency", "From arrival to the last token")


class Worker:
    def __init__(self, engine: Engine, model: str, max_waiting: int) -> None:
        self.engine, self.max_waiting = engine, max_waiting
        self.metrics = Metrics(engine, model, self.waiting)
        self.inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.closed = False
        # The event loop's.
        self.loop: asyncio.AbstractEventLoop | None = None
        self.jobs: set[Job] = set()
        self.submitted = 0
        # The engine thread's.
        self.job_of: dict[Request, Job] = {}
        self.added = self.preempted = 0

    def waiting(self) -> int:
        return self.submitted - self.added + len(self.engine.scheduler.waiting)

    # ---- On the event loop ----

    def check_room(self) -> None:
        if self.closed:
            raise ApiError(503, "the server is shutting down")
        if self.waiting() >= self.max_waiting:
            raise ApiError(503, f"the queue is full (--max-waiting {self.max_waiting}); try again")

    @contextmanager
    def running(self, requests: list[Request], arrived: float) -> Iterator[Job]:
        """However the caller leaves, the requests leave the engine and free their blocks."""
        self.loop = asyncio.get_running_loop()
        self.check_room()
        job = Job(requests, arrived)
        self.jobs.add(job)
        self.submitted += len(requests)
        self.inbox.put(partial(self._add, job))
        try:
            yield job
        finally:
            self.jobs.remove(job)
            self.inbox.put(partial(self._drop, job))

    def end(self, job: Job, error: ApiError) -> None:
        job.error = job.error or error
        job.news.set()
        self.inbox.put(partial(self._drop, job))

    def _deliver(self, gains: list[tuple[Job, Gain]]) -> None:
        for job, gain in gains:
            if job.sending and len(job.unread) >= MAX_UNREAD:
                job.unread = []
                self.end(job, ApiError(408, f"the client fell {MAX_UNREAD:,} tokens behind"))
            if not job.error:
                job.unread.append(gain)
                job.news.set()

    def _end_all(self) -> None:
        for job in self.jobs:
            self.end(job, ApiError(503, "the server is shutting down"))

    # ---- On the engine's thread ----

    def turn(self, patience: float = 0.5) -> None:
        """Let requests join and leave, then take a step. With nothing to do, sleep."""
        with suppress(Empty):
            self.inbox.get(block=not self.engine.busy, timeout=patience)()
            while True:
                self.inbox.get_nowait()()
        if not self.engine.busy:
            return
        began = time.monotonic()
        try:
            gains = [(self.job_of[gain.request], gain) for gain in self.engine.step()]
        except Exception as error:
            self._fail(f"a step failed: {first_line(error)}")
            return
        self._record(began, gains)
        self._call(partial(self._deliver, gains))

    def close(self) -> None:
        """No more steps will come, so nobody may wait for one."""
        self.closed = True
        self._call(self._end_all)

    def _add(self, job: Job) -> None:
        for request in job.requests:
            self.job_of[request] = job
            self.engine.add(request)
            self.added += 1

    def _drop(self, job: Job) -> None:
        self.engine.abort(*job.requests)
        for request in job.requests:
            self.job_of.pop(request, None)

    def _record(self, began: float, gains: list[tuple[Job, Gain]]) -> None:
        metrics, now, stats = self.metrics, time.monotonic(), self.engine.scheduler.stats
        metrics.preemptions.inc(stats.preemptions - self.preempted)
        self.preempted = stats.preemptions
        for job in self.job_of.values():  # a request learns its prefix hits on being admitted
            while job.queued and (hits := job.queued[0].cached_tokens) is not None:
                length = len(job.queued.popleft().prompt)
                metrics.queue_time.observe(began - job.arrived)
                metrics.prompt_tokens.inc(length)
                metrics.queries.inc(length)
                metrics.hits.inc(hits)
        metrics.new_tokens.inc(len(gains))
        for job, gain in gains:
            answer = gain.request, gain.sample
            clock = metrics.between_tokens if answer in job.latest else metrics.first_token
            clock.observe(now - job.latest.get(answer, job.arrived))
            job.latest[answer] = now
            if gain.finish_reason:
                metrics.latency.observe(now - job.arrived)
                metrics.finished[gain.finish_reason].inc()

    def _fail(self, message: str) -> None:
        """Any request that had started may be the cause. Those still queued carry on."""
        tell(f"error: {message}")
        started = {job for request, job in self.job_of.items() if request.cached_tokens is not None}
        for job in started or set(self.job_of.values()):
            self._drop(job)
            self._call(partial(self.end, job, ApiError(500, message)))

    def _call(self, function: Callable[[], None]) -> None:
        if self.loop and not self.loop.is_closed():
            self.loop.call_soon_threadsafe(function)
