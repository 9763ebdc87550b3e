"""The requests to simulate: a trace's rows, cut to the context and repeated as needed.

A row is one request's prompt length, answer length and optional time of arrival. The trace is
--lengths, or else the ShareGPT lengths that ship with the package.
"""

import math
from itertools import cycle, islice
from statistics import fmean

from paged_llama.base import limits
from paged_llama.base.errors import BadInput
from paged_llama.base.terminal import note
from paged_llama.base.units import counted
from paged_llama.prompts.traces import Arrival, read_trace
from paged_llama.tools.simulate.meter import Lengths
from paged_llama.tools.simulate.settings import Settings
from paged_llama.tools.simulate.setup import Setup

USUAL_REQUESTS = 2000  # as many as the shipped trace has
RATE_REQUESTS = 500  # fewer with --rate, because every rate needs its own run of each policy
MOST_REQUESTS = 20_000  # the limit unless N is given; a paged run of this size takes half a minute
# A short trace is repeated until its tokens would fill the pool this many times.
USUAL_POOL_FILLS = 10  # the aim, within USUAL_REQUESTS
LEAST_POOL_FILLS = 4  # the minimum, within MOST_REQUESTS
SLOW_TOKENS = 3_000_000  # a paged run with more answer tokens than this takes over ten seconds


def read_rows(settings: Settings, count: int | None) -> list[Arrival]:
    """The first `count` rows of the trace, or all of them. With --trace-times, earliest first."""
    rows = read_trace(
        settings.lengths,
        with_times=settings.trace_times,
        time_unit=settings.time_unit,
        sample=count or USUAL_REQUESTS,
    )
    if settings.lengths and count and count < len(rows):
        note(f"using the first {count:,} of {len(rows):,} rows")
    return sorted(rows[:count], key=lambda row: row.seconds or 0)


def longest_request(rows: list[Arrival]) -> int:
    return max(row.prompt + row.answer for row in rows)


def pool_limit(slots: int, block_size: int) -> int:
    """The longest request that a paged pool can finish. Its last token needs no slot."""
    return min(slots // block_size, limits.MAX_BLOCKS) * block_size + 1


def fit_rows(rows: list[Arrival], settings: Settings, setup: Setup) -> list[Arrival]:
    """As the scripts do, cut an answer at the end of the context and drop a prompt that fills it.

    A user's own trace is cut only if they have asked for that with --max-seq-len.
    """
    limit = min(setup.context, pool_limit(setup.slots, setup.block_size))
    longest = longest_request(rows)
    if longest > limit and settings.lengths and not settings.max_seq_len:
        raise BadInput(
            f"the longest request has {longest:,} tokens, and the pool {limit - 1:,} slots: give a "
            f"larger --kv-memory or --gpu, or --max-seq-len {limit} to cut it"
        )

    room = f"the {limit:,} tokens that the model, --max-seq-len and the pool allow"
    kept = [row for row in rows if row.prompt < limit]
    if not kept:
        source = settings.lengths or "the shipped lengths"
        raise BadInput(f"no prompt in {source} leaves room for an answer within {room}")
    if len(kept) < len(rows):
        note(f"{counted(len(rows) - len(kept), 'row')} left out: the prompt fills {room}")
    too_long = [row for row in kept if row.prompt + row.answer > limit]
    if too_long:
        note(f"{counted(len(too_long), 'answer')} cut short at the end of {room}")
    return [row._replace(answer=min(row.answer, limit - row.prompt)) for row in kept]


def first_requests(rows: list[Arrival], count: int) -> Lengths:
    """The lengths of `count` requests. The rows repeat if there are too few."""
    return [(row.prompt, row.answer) for row in islice(cycle(rows), count)]


def choose_requests(rows: list[Arrival], settings: Settings, slots: int) -> Lengths:
    """The user's N requests or, by default, enough requests to keep the pool full."""
    requests_per_pool = slots / fmean(row.prompt + row.answer for row in rows)
    minimum = min(math.ceil(LEAST_POOL_FILLS * requests_per_pool), MOST_REQUESTS)
    if settings.count:
        count = settings.count
    elif settings.rates:
        count = max(RATE_REQUESTS, minimum)
    else:
        wanted = max(minimum, min(USUAL_POOL_FILLS * requests_per_pool, USUAL_REQUESTS))
        count = len(rows) * math.ceil(wanted / len(rows))  # whole repeats of the trace
    if count > len(rows):
        note(f"repeating {counted(len(rows), 'row')} to make {count:,} requests")

    lengths = first_requests(rows, count)
    answer_tokens = sum(answer for _, answer in lengths)
    if answer_tokens > SLOW_TOKENS:
        note(f"{answer_tokens:,} tokens of answers take a while: `simulate N` runs only N requests")
    return lengths
