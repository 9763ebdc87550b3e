"""The paper's Figure 12: requests arrive at random, and we watch latency as their rate grows.

Both decoders batch continuously. `reserved` sets a whole context aside for each request, so few run
at once and its queue starts to grow at a rate that `paged` still keeps up with.

The clock advances by the measured time of each step, and jumps over the gaps in which nothing runs.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from time import perf_counter
from typing import Any

from paged_llama import paged
from paged_llama.cli import driver
from paged_llama.prompts.traces import poisson
from paged_llama.request import Request
from paged_llama.run import Run
from paged_llama.stats import latency_figures
from paged_llama.tools.compare.waves import rows_that_fit

Figures = dict[str, Any]
Results = dict[float, dict[str, Figures]]  # by rate, and then by decoder
Times = dict[str, float]  # a request's, by the names in MOMENTS
MOMENTS = "arrival", "first_token", "last_token"


def reserving(run: Run) -> Run:
    """The paged decoder, with as many requests at once as there are whole contexts in the budget.

    It schedules exactly as it would with one block as long as the context. The blocks stay small
    all the same, so that the attention kernel is equally fast for both decoders.
    """
    if not (rows := rows_that_fit(run)):
        raise run.no_room_for(1)
    slots = rows * run.block_size * -(-run.max_seq_len // run.block_size)
    most = min(rows, run.options.max_running)
    options = replace(run.options, max_running=most, prefix_cache=False)
    return replace(run, options=options, kv_memory=slots * run.kv_bytes_per_token)


def arriving(run: Run, times: dict[Request, Times]) -> Iterator[paged.Work]:
    """The script's loop, but each request joins at the first step after its arrival."""
    cache = paged.KVCache(run)
    scheduler = paged.start(replace(run, requests=[]), cache)
    run.stats, to_come, now = scheduler.stats, deque(times), 0.0
    while (busy := scheduler.waiting or scheduler.running) or to_come:
        if not busy:
            now = max(now, times[to_come[0]]["arrival"])
        while to_come and times[to_come[0]]["arrival"] <= now:
            scheduler.add(to_come.popleft())
        began = perf_counter()
        work = next(paged.decode(scheduler, cache.compute), [])
        now += perf_counter() - began
        for seq, _ in work:
            if seq.request.first_token_step == run.stats.steps:
                times[seq.request]["first_token"] = now
            if seq.request.finished:
                times[seq.request]["last_token"] = now
        yield work


def measure(run: Run, rate: float) -> Figures:
    """Answer the run's requests as they arrive at this rate. Times are in seconds."""
    arrivals = zip(run.requests, poisson(len(run.requests), rate, run.options.seed), strict=True)
    times = {r: {"arrival": at} for r, at in arrivals if not r.error}
    driver.drive(run, lambda run: arriving(run, times))
    ids = {request: request.outputs[0].token_ids for request in times if request.outputs}
    arrived, first, last = ([times[r][moment] for r in ids] for moment in MOMENTS)
    answers = [len(each) for each in ids.values()]
    tokens, end = sum(answers), max(last, default=0.0)
    return {
        **latency_figures(arrived, first, last, answers),
        "tokens_per_second": tokens / end if end else 0.0,
        "peak_running": run.stats.peak_running,
        "preemptions": run.stats.preemptions,
        "answered": len(ids),
        "output_tokens": tokens,
        "errors": [request.error for request in run.requests],
        "requests": [times[r] | {"token_ids": ids[r]} if r in ids else None for r in run.requests],
    }
