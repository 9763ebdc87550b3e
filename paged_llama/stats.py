"""The figures of a run, gathered one step at a time.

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

HOLE = -1  # in a block table, where a sliding window has given a block back


class SequenceState(Protocol):
    """What is read here of the paged script's `Sequence`."""

    request: Request
    block_table: list[int]
    num_computed: int
    num_lost: int


def spared(seqs: Iterable[SequenceState], block_size: int, held: int) -> int:
    """The slots that sharing saves: those that the tables point to, less the `held` that exist."""
    entries = sum(len(seq.block_table) - seq.block_table.count(HOLE) for seq in seqs)
    return entries * block_size - held


@dataclass
class Stats:
    steps: int = 0
    seconds: float = 0.0  # spent generating, which leaves out loading and compiling
    preemptions: int = 0
    computed: int = 0  # tokens that went through the model
    recomputed: int = 0  # those of them that were computed before, and lost in a preemption

    # In the latest step: sequences, slots set aside, and those of the slots that no token needs.
    running: int = 0
    held: int = 0
    empty: int = 0

    # The most in any step.
    peak_running: int = 0
    peak_held: int = 0

    # Summed over the steps.
    total_held: int = 0
    total_empty: int = 0
    total_saved: int = 0

    # What a lesson adds: fields for the JSON's "stats", and lines for the summary.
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
        """A sequence computes some tokens, of which the first `lost` were in the cache before."""
        self.computed += tokens
        self.recomputed += min(tokens, max(lost, 0))

    def count_work(self, work: Iterable[tuple[SequenceState, int]]) -> None:
        """Call before the sequences' `num_computed` moves on."""
        for seq, tokens in work:
            self.count(tokens, lost=seq.num_lost - seq.num_computed)

    def count_start(self, seq: SequenceState) -> None:
        """Only a first admission counts. After a preemption, a sequence finds its own blocks."""
        if seq.request.cached_tokens is None:
            seq.request.cached_tokens = seq.num_computed

    def count_preemption(self, seq: SequenceState) -> None:
        """Call before the sequence's blocks are released."""
        self.preemptions += 1
        seq.num_lost = max(seq.num_lost, seq.num_computed)

    @contextmanager
    def untimed(self) -> Iterator[None]:
        """For a part of a step that is not generating. The driver adds the whole step's time."""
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
    """The PagedAttention paper's measures. Each list has an entry for each request.

    Normalized latency is a request's whole time over its output tokens, averaged over the
    requests. TTFT is the time to its first token.
    """
    seconds_per_token = np.subtract(last_token, arrived) / tokens
    waits = np.subtract(first_token, arrived).tolist()
    return {
        "normalized_latency": fmean(seconds_per_token) if tokens else 0.0,
        "ttft_p50": percentile(waits, 50),
        "ttft_p99": percentile(waits, 99),
    }
