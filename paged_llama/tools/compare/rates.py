"""The paper's Figure 12: requests arrive at random, and latency is measured as their rate grows.

Time is simulated. It advances by the measured duration of each step, and jumps over the gaps in
which nothing runs, so that a low rate costs no waiting.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from time import perf_counter

from paged_llama import paged
from paged_llama.api.rules import checked
from paged_llama.cli import driver
from paged_llama.prompts.traces import poisson
from paged_llama.request import Request
from paged_llama.run import Run
from paged_llama.stats import latency_figures
from paged_llama.tools.compare.decoders import Decoder, free_cache
from paged_llama.tools.compare.traces import Figures


@dataclass
class Times:
    """One request's, in seconds."""

    arrival: float
    first_token: float = 0.0
    last_token: float = 0.0


def measure(decoder: Decoder, rate: float) -> Figures:
    """Have the decoder answer its requests as they arrive, at `rate` requests/s on average."""
    run = decoder.fresh_run()
    arrivals = poisson(len(run.requests), rate, run.options.seed)
    times = {
        request: Times(arrival)
        for request, arrival in zip(run.requests, arrivals, strict=True)
        if not request.error
    }
    driver.drive(run, lambda run: _serve(run, decoder, times))
    free_cache(run)
    return _figures(run, times)


def _serve(run: Run, decoder: Decoder, times: dict[Request, Times]) -> Iterator[paged.Work]:
    """The script's loop, but each request joins at the first step after its arrival."""
    cache = paged.KVCache(run)
    scheduler = paged.start(replace(run, requests=[]), cache, decoder.scheduler_cls)
    run.stats = scheduler.stats
    to_come = deque(times)
    now = 0.0
    while to_come or scheduler.waiting or scheduler.running:
        if not scheduler.waiting and not scheduler.running:
            now = max(now, times[to_come[0]].arrival)
        while to_come and times[to_come[0]].arrival <= now:
            scheduler.add(to_come.popleft())

        began = perf_counter()
        work = next(checked(scheduler, cache.compute), [])  # none, if `add` refused the request
        now += perf_counter() - began

        for seq, _ in work:
            if seq.request.first_token_step == run.stats.steps:
                times[seq.request].first_token = now
            if seq.request.finished:
                times[seq.request].last_token = now
        yield work


def _figures(run: Run, times: dict[Request, Times]) -> Figures:
    answered = [request for request in run.requests if request.finished]
    lengths = [len(request.outputs[0].token_ids) for request in answered]
    arrived = [times[request].arrival for request in answered]
    first_token = [times[request].first_token for request in answered]
    last_token = [times[request].last_token for request in answered]

    each_request: list[Figures | None] = []
    for request in run.requests:
        if request.finished:
            token_ids = request.outputs[0].token_ids
            each_request.append({**asdict(times[request]), "token_ids": token_ids})
        else:
            each_request.append(None)
    return {
        **latency_figures(arrived, first_token, last_token, lengths),
        "tokens_per_second": sum(lengths) / max(last_token) if answered else 0.0,
        "peak_running": run.stats.peak_running,
        "preemptions": run.stats.preemptions,
        "answered": len(answered),
        "output_tokens": sum(lengths),
        "errors": [request.error for request in run.requests],
        "requests": each_request,
    }
