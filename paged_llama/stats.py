"""A run's statistics. The scripts record them at each step, and cli/report.py prints them.

Memory is counted in slots. A slot holds one token's keys and values, in every layer.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Protocol

import numpy as np

from paged_llama.request import Request

HOLE = -1  # a block table entry whose block the sliding window (extras/window.py) has freed


class SequenceState(Protocol):
    """The fields of the paged script's `Sequence` that the statistics use."""

    request: Request
    block_table: list[int]
    num_computed: int
    num_lost: int


def spared(seqs: Iterable[SequenceState], block_size: int, held: int) -> int:
    """The slots that sharing saves: the slots in all tables, minus the `held` physical slots."""
    entries = sum(len(seq.block_table) - seq.block_table.count(HOLE) for seq in seqs)
    return entries * block_size - held


@dataclass
class Stats:
    steps: int = 0
    seconds: float = 0.0  # spent generating, which leaves out loading and compiling
    preemptions: int = 0
    computed: int = 0  # tokens that went through the model
    recomputed: int = 0  # the part of `computed` that repeats work lost in a preemption

    # In the latest step.
    running: int = 0  # sequences
    held: int = 0  # allocated slots
    empty: int = 0  # allocated slots that no token needs

    # The maximum over the steps.
    peak_running: int = 0
    peak_held: int = 0

    # Summed over the steps.
    total_held: int = 0
    total_empty: int = 0
    total_saved: int = 0

    # Added by the lessons in extras/: fields for the JSON's "stats", and lines for the summary.
    extra: dict[str, Any] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)

    def record(self, running: int, held: int, empty: int, saved: int = 0) -> None:
        """Count one step. `saved` is the slots that sharing made unnecessary."""
        self.steps += 1
        self.running = running
        self.held = held
        self.empty = empty
        self.peak_running = max(self.peak_running, running)
        self.peak_held = max(self.peak_held, held)
        self.total_held += held
        self.total_empty += empty
        self.total_saved += saved

    def count(self, tokens: int, lost: int) -> None:
        """Count a sequence's computed tokens, of which the first `lost` are recomputed."""
        self.computed += tokens
        self.recomputed += min(tokens, max(lost, 0))

    def count_work(self, work: Iterable[tuple[SequenceState, int]]) -> None:
        """Count a step's tokens. Call this before the sequences' `num_computed` is increased."""
        for seq, tokens in work:
            self.count(tokens, lost=seq.num_lost - seq.num_computed)

    def count_start(self, seq: SequenceState) -> None:
        """Record a request's prefix cache hits when it is first admitted.

        Hits after a preemption do not count, as those blocks are mostly the sequence's own.
        """
        if seq.request.cached_tokens is None:
            seq.request.cached_tokens = seq.num_computed

    def count_preemption(self, seq: SequenceState) -> None:
        """Call before the sequence's blocks are released."""
        self.preemptions += 1
        seq.num_lost = max(seq.num_lost, seq.num_computed)

    @contextmanager
    def untimed(self) -> Iterator[None]:
        """Leave a part of a step, such as compiling, out of `seconds`.

        cli/driver.py adds the whole step's time, so this part's time is subtracted here.
        """
        began = time.perf_counter()
        try:
            yield
        finally:
            self.seconds -= time.perf_counter() - began

    @property
    def computed_ratio(self) -> float:
        """Tokens computed over tokens needed. Preemption raises it above 1."""
        needed = self.computed - self.recomputed
        return self.computed / needed if needed else 1.0

    @property
    def fragmented_fraction(self) -> float:
        return self.total_empty / max(self.total_held, 1)

    @property
    def saved_fraction(self) -> float:
        """Memory that sharing saved, as a share of what would be needed without it."""
        return self.total_saved / max(self.total_held + self.total_saved, 1)


def percentile(values: list[float], percent: int) -> float:
    return float(np.percentile(values, percent)) if values else 0.0


def latency_figures(
    arrived: list[float], first_token: list[float], last_token: list[float], tokens: list[int]
) -> dict[str, float]:
    """Latency metrics, in seconds. The arguments hold each request's three times and output length.

    Normalized latency, from the PagedAttention paper, is the mean over the requests of total time
    divided by output tokens. TTFT is the time from a request's arrival to its first token.
    """
    seconds_per_token = np.subtract(last_token, arrived) / tokens
    ttfts = np.subtract(first_token, arrived).tolist()
    return {
        "normalized_latency": fmean(seconds_per_token) if tokens else 0.0,
        "ttft_p50": percentile(ttfts, 50),
        "ttft_p99": percentile(ttfts, 99),
    }
