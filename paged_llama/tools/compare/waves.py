"""The `naive` decoder of `compare`: llama3-naive.py, run on one static batch after another.

The script's cache (its slab) has one row for each request, and few rows fit. So the requests go
through in waves, as in a server without paging. A wave lasts as long as its longest answer, and
the next wave waits for it.
"""

from collections.abc import Iterator
from itertools import chain

from paged_llama import naive
from paged_llama.run import Run


def rows_that_fit(run: Run) -> int:
    return run.kv_memory // (run.max_seq_len * run.kv_bytes_per_token)


def generate(run: Run) -> Iterator[list[int]]:
    requests = [request for request in run.requests if not request.error]
    # At least one row, so that a budget too small for any gets the naive script's own message.
    rows = max(1, min(len(requests), rows_that_fit(run)))
    slab = naive.allocate(run, rows)
    waves = [requests[start : start + rows] for start in range(0, len(requests), rows)]
    return chain.from_iterable(naive.decode(run, slab, wave) for wave in waves)
