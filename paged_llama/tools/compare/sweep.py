"""Where each decoder's memory runs out, as the number of requests grows."""

import math

from paged_llama.run import Run
from paged_llama.tools.compare import waves
from paged_llama.tools.compare.reserving import tight_slots
from paged_llama.tools.compare.traces import Figures

Sweep = dict[int, dict[str, Figures]]  # by the number of requests, and then by decoder


def limits(run: Run, sweep: Sweep) -> dict[str, tuple[int, str]]:
    """For each decoder that reaches its limit in this sweep: at how many requests, and a label.

    A reservation's limit is arithmetic. That of paging depends on how long the answers turn out
    to be, so it is the first number at which the sweep saw it.
    """
    found = {}
    rows = waves.rows_that_fit(run)
    if rows < max(sweep):
        found["naive"] = (rows, f"naive runs out after {rows:,}")
    reservations = _tight_reservations_that_fit(run)
    if reservations < max(sweep):
        found["tight"] = (reservations, f"tight runs out after {reservations:,}")
    for count, decoders in sweep.items():
        if "paged" in decoders and decoders["paged"]["preemptions"]:
            found["paged"] = (count, f"paged preempts at {count:,}")
            break
    return found


def _tight_reservations_that_fit(run: Run) -> int:
    """How many of the requests, from the first on, can start at once."""
    blocks = 0
    for count, request in enumerate(run.requests):
        if not request.error:
            blocks += math.ceil(tight_slots(request) / run.block_size)
        if blocks > run.num_blocks:
            return max(count, 1)  # the first always runs, with its answer cut to fit
    return len(run.requests)
