"""`Worker`: the link between the thread that steps the engine and the event loop that serves HTTP.

    event loop  ---- inbox: functions that add or drop a job ---->  engine's thread
                <--- after each step, one call with its gains ----

A job (job.py) is one HTTP request, and a gain (api/gains.py) is a new token of one answer.
routes.py calls `submit` on the event loop, and command.py calls `step` on the engine's thread.
That thread empties the inbox between steps, so the scheduler needs no lock and no client can delay
a step.
"""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue

from paged_llama.api.engine import Engine
from paged_llama.api.gains import Gain
from paged_llama.base.errors import first_line
from paged_llama.base.terminal import tell
from paged_llama.request import Request
from paged_llama.serve.errors import ApiError, shutting_down
from paged_llama.serve.job import Job
from paged_llama.serve.metrics import Metrics

MAX_UNREAD = 16_384  # a streaming client that falls this many tokens behind is dropped


class Worker:
    def __init__(self, engine: Engine, model_name: str, max_waiting: int) -> None:
        self.engine = engine
        self.max_waiting = max_waiting
        self.metrics = Metrics(engine, model_name, self.num_waiting)
        self.inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.closed = False

        # Only the event loop changes these.
        self.loop: asyncio.AbstractEventLoop | None = None
        self.jobs: set[Job] = set()
        self.num_submitted = 0  # requests ever put in the inbox

        # Only the engine's thread changes these.
        self.job_of: dict[Request, Job] = {}
        self.num_added = 0  # requests ever moved from the inbox to the engine

    def num_waiting(self) -> int:
        in_inbox = self.num_submitted - self.num_added
        return in_inbox + len(self.engine.scheduler.waiting)

    # ---- On the event loop ----

    def check_room(self) -> None:
        """Raise a 503 if the server cannot accept another job."""
        if self.closed:
            raise shutting_down()
        if self.num_waiting() >= self.max_waiting:
            raise ApiError(
                503, f"the queue is full (--max-waiting {self.max_waiting:,}); try again"
            )

    @contextmanager
    def submit(self, requests: list[Request], arrived: float) -> Iterator[Job]:
        """Queue the requests as a job. On exit, even by an exception, drop them from the engine."""
        self.loop = asyncio.get_running_loop()
        self.check_room()
        job = Job(requests, arrived)
        self.jobs.add(job)
        self.num_submitted += len(requests)
        self.inbox.put(partial(self._add, job))
        try:
            yield job
        finally:
            self.jobs.remove(job)
            self.inbox.put(partial(self._drop, job))

    def cancel(self, job: Job, error: ApiError) -> None:
        """End a job early. Its blocks are freed even if its route is stuck in a write."""
        job.fail(error)
        self.inbox.put(partial(self._drop, job))

    def _deliver(self, deliveries: list[tuple[Job, Gain]]) -> None:
        for job, gain in deliveries:
            if job.sending and len(job.unread) >= MAX_UNREAD:
                job.unread.clear()
                self.cancel(job, ApiError(408, f"the client fell {MAX_UNREAD:,} tokens behind"))
            job.put(gain)

    def _cancel_all(self) -> None:
        for job in self.jobs:
            self.cancel(job, shutting_down())

    # ---- On the engine's thread ----

    def step(self, idle_seconds: float = 0.5) -> None:
        """Let requests join and leave, and then step the engine if it has work."""
        self._empty_inbox(idle_seconds)
        if not self.engine.busy:
            return
        began = time.monotonic()
        try:
            gains = self.engine.step()
        except Exception as error:
            self._fail_started_jobs(f"a step failed: {first_line(error)}")
            return
        self.metrics.record_step(began, gains)
        deliveries = [(self.job_of[gain.request], gain) for gain in gains]
        self._call_on_loop(partial(self._deliver, deliveries))

    def close(self) -> None:
        """Refuse new jobs and fail the current ones. Call this after the last step."""
        self.closed = True
        self._call_on_loop(self._cancel_all)

    def _empty_inbox(self, idle_seconds: float) -> None:
        """Run every task in the inbox. If the engine is idle, wait up to `idle_seconds` for one."""
        with suppress(Empty):
            task = self.inbox.get(block=not self.engine.busy, timeout=idle_seconds)
            while True:
                task()
                task = self.inbox.get_nowait()

    def _add(self, job: Job) -> None:
        for request in job.requests:
            self.job_of[request] = job
            self.metrics.track(request, job.arrived)
            self.engine.add(request)
            self.num_added += 1

    def _drop(self, job: Job) -> None:
        self.engine.abort(*job.requests)
        for request in job.requests:
            self.job_of.pop(request, None)
            self.metrics.forget(request)

    def _fail_started_jobs(self, message: str) -> None:
        """After a failed step, fail every job that had started, as any of them may be the cause."""
        tell(f"error: {message}")
        # The scheduler sets `cached_tokens` when it first admits a request.
        failed = {job for request, job in self.job_of.items() if request.cached_tokens is not None}
        if not failed:  # admission itself failed, and would fail again at every step
            failed = set(self.job_of.values())
        for job in failed:
            self._drop(job)
            self._call_on_loop(partial(job.fail, ApiError(500, message)))

    def _call_on_loop(self, function: Callable[[], None]) -> None:
        if self.loop and not self.loop.is_closed():
            self.loop.call_soon_threadsafe(function)
