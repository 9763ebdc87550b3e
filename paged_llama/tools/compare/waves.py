"""The naive decoder for more requests than its slab has rows: one static batch after another.

This is what a server without paging does, and so the fair baseline for any number of requests.
A wave lasts as long as its longest answer, and the next one waits for it.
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
