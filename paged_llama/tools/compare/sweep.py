"""For `compare --sweep`: the number of requests at which each decoder's memory runs out."""

import math
from dataclasses import dataclass

from paged_llama.run import Run
from paged_llama.tools.compare import waves
from paged_llama.tools.compare.reserving import tight_slots
from paged_llama.tools.compare.traces import Metrics

Sweep = dict[int, dict[str, Metrics]]  # by the number of requests, and then by decoder


@dataclass(frozen=True)
class MemoryLimit:
    num_requests: int
    label: str  # for the printout and the plot


def limits(run: Run, sweep: Sweep) -> dict[str, MemoryLimit]:
    """The limit of each decoder that runs out of memory within this sweep.

    The limits of `naive` and `tight` follow from the size of their reservations. The limit of
    `paged` depends on the answers' lengths, so it is the first point at which `paged` preempted.
    """
    found = {}
    rows = waves.rows_that_fit(run)
    if rows < max(sweep):
        found["naive"] = MemoryLimit(rows, f"naive runs out after {rows:,}")
    reservations = _tight_reservations_that_fit(run)
    if reservations < max(sweep):
        found["tight"] = MemoryLimit(reservations, f"tight runs out after {reservations:,}")
    for count, decoders in sweep.items():
        if "paged" in decoders and decoders["paged"]["preemptions"]:
            found["paged"] = MemoryLimit(count, f"paged preempts at {count:,}")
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
