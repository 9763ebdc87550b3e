"""Measures one decoder's latency when requests arrive at random, for `compare --rate`.

This is the experiment of Figure 12 in the PagedAttention paper. The clock is simulated: it advances
by the measured duration of each step, and skips the idle gaps, so that a low rate costs no waiting.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from time import perf_counter

from paged_llama import paged
from paged_llama.api.rules import checked
from paged_llama.cli import driver
from paged_llama.prompts.traces import poisson
from paged_llama.request import Request
from paged_llama.run import Run
from paged_llama.stats import latency_figures
from paged_llama.tools.compare.decoders import Decoder, free_cache
from paged_llama.tools.compare.traces import Metrics


@dataclass
class Times:
    """When things happened to one request, in simulated seconds."""

    arrival: float
    first_token: float = 0.0
    last_token: float = 0.0


def measure(decoder: Decoder, rate: float) -> Metrics:
    """Have the decoder answer its requests as they arrive, at `rate` requests/s on average."""
    run = decoder.fresh_run()
    arrivals = poisson(len(run.requests), rate, run.options.seed)
    times = {
        request: Times(arrival)
        for request, arrival in zip(run.requests, arrivals, strict=True)
        if not request.error
    }
    driver.drive(run, partial(_serve, decoder=decoder, times=times))
    free_cache(run)
    return _metrics(run, times)


def _serve(run: Run, decoder: Decoder, times: dict[Request, Times]) -> Iterator[paged.Work]:
    """The paged loop, but a request joins at the first step after it arrives. Fills in `times`."""
    cache = paged.KVCache(run)
    scheduler = paged.start(replace(run, requests=[]), cache, decoder.scheduler_cls)
    run.stats = scheduler.stats
    not_arrived = deque(times)
    now = 0.0
    while not_arrived or scheduler.waiting or scheduler.running:
        if not scheduler.waiting and not scheduler.running:
            now = max(now, times[not_arrived[0]].arrival)
        while not_arrived and times[not_arrived[0]].arrival <= now:
            scheduler.add(not_arrived.popleft())

        began = perf_counter()
        # Run one step. There is no step to run if `add` has refused the only request.
        work = next(checked(scheduler, cache.compute), [])
        now += perf_counter() - began

        for seq, _ in work:
            if seq.request.first_token_step == run.stats.steps:
                times[seq.request].first_token = now
            if seq.request.finished:
                times[seq.request].last_token = now
        yield work


def _metrics(run: Run, times: dict[Request, Times]) -> Metrics:
    answered = [request for request in run.requests if request.finished]
    lengths = [len(request.outputs[0].token_ids) for request in answered]
    arrived = [times[request].arrival for request in answered]
    first_token = [times[request].first_token for request in answered]
    last_token = [times[request].last_token for request in answered]

    each_request: list[Metrics | None] = []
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
