"""The bookkeeping of one simulated run: its requests, its clock and its measurements.

A policy (contiguous.py or paging.py) takes requests from a `Meter` and reports each step to it.
Afterwards, `Meter.usage` and `Meter.latency` summarise the run.
"""

import operator
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from paged_llama.stats import latency_figures
from paged_llama.tools.simulate.roofline import Load, Roofline

Lengths = list[tuple[int, int]]  # each request's prompt and answer, in tokens


def final_slots(prompt: int, answer: int) -> int:
    """The slots that a request fills. Its last token is never fed to the model, and needs none."""
    return prompt + answer - 1


class Step(NamedTuple):
    """What one step did, and what the pool's slots held after its forward pass."""

    running: int  # sequences
    tokens: int  # slots that hold a token
    reserved: int  # slots that are set aside and empty, but that a later token will fill
    never_used: int  # slots that are set aside, and still empty when the request ends
    rounding: int  # slots that the allocator added to what was asked for
    free: int  # unallocated slots; 0 while a request waits for memory, when they count as gaps
    lookups: int  # ranges or blocks that attention must find in each layer
    produced: int  # answer tokens generated
    seconds: float


class StepTotals:
    """The sum of each field of Step. A run can have millions of steps, too many to keep."""

    def __init__(self) -> None:
        self.count = 0
        self.sums = [0.0] * len(Step._fields)

    def add(self, step: Step) -> None:
        self.count += 1
        self.sums = list(map(operator.add, self.sums, step))

    def mean(self) -> Step:
        return Step._make(total / self.count for total in self.sums)


@dataclass(frozen=True)
class Usage:
    """How a policy used the pool."""

    mean_running: float  # the mean batch size
    # Shares of the pool, which add up to 1. Step describes the kinds of slot.
    token_fraction: float
    reserved_fraction: float
    never_used_fraction: float
    external_fraction: float  # external fragmentation
    free_fraction: float
    # The two parts of the external share.
    rounding_fraction: float
    gap_fraction: float  # not handed out, though a request was waiting for memory

    fragmented_fraction: float  # as the scripts count it: the empty share of what is set aside
    pool_filled: bool  # whether the means are over the steps with a queue, rather than all steps
    mean_lookups: float
    requests_per_second: float
    # The last three fields cover the whole run, whatever pool_filled is.
    steps: int
    preemptions: int
    computed_ratio: float  # tokens computed / tokens needed; preemption raises it above 1


@dataclass(frozen=True)
class Latency:
    """How long requests waited under a policy, in modelled seconds."""

    normalized_latency: float  # the time from arrival to last token, divided by answer length
    ttft_p50: float  # time to first token
    ttft_p99: float
    longest_gap: float  # between two tokens of one answer
    preemptions: int
    steps: int
    computed_ratio: float


class Meter:
    def __init__(
        self, lengths: Lengths, roofline: Roofline, arrivals: list[float] | None = None
    ) -> None:
        """`arrivals` has each request's time of arrival. By default, all arrive at time 0."""
        self.lengths = lengths
        self.roofline = roofline
        self.arrivals = arrivals or [0.0] * len(lengths)
        self.now = 0.0
        self.all_steps = StepTotals()
        self.steps_with_queue = StepTotals()

        # The policy keeps these up to date.
        self.next_request = 0  # the index of the first request that the policy has not taken
        self.first_token = [0.0] * len(lengths)  # the time of each request's first token
        self.last_token = [0.0] * len(lengths)  # the time of each request's latest token
        self.longest_gap = 0.0
        self.preemptions = 0
        self.computed_ratio = 1.0

    @property
    def all_taken(self) -> bool:
        return self.next_request == len(self.lengths)

    def has_arrival(self) -> bool:
        """Whether the next request has arrived."""
        return not self.all_taken and self.arrivals[self.next_request] <= self.now

    def wait_for_arrival(self) -> None:
        """With nothing to run, the clock skips to the next request."""
        self.now = max(self.now, self.arrivals[self.next_request])

    def advance(self, load: Load) -> float:
        """Let a step's time pass, and return how many seconds that was."""
        seconds = self.roofline.seconds(load)
        self.now += seconds
        return seconds

    def record(self, step: Step, has_queue: bool) -> None:
        self.all_steps.add(step)
        if has_queue:
            self.steps_with_queue.add(step)

    @property
    def had_queue(self) -> bool:
        return self.steps_with_queue.count > 0

    def usage(self, slots: int, steady_load: bool) -> Usage:
        """Means over the run, or with `steady_load` over the steps in which a request waited.

        Counting only those steps leaves out the end of the run, when the pool drains.
        """
        pool_filled = steady_load and self.had_queue
        mean = self.steps_with_queue.mean() if pool_filled else self.all_steps.mean()
        set_aside = mean.tokens + mean.reserved + mean.never_used
        # All remaining slots are gaps. Floating-point error could make the difference negative.
        gaps = max(0.0, slots - set_aside - mean.rounding - mean.free)
        mean_answer = fmean(answer for _, answer in self.lengths)
        return Usage(
            mean_running=mean.running,
            token_fraction=mean.tokens / slots,
            reserved_fraction=mean.reserved / slots,
            never_used_fraction=mean.never_used / slots,
            external_fraction=(mean.rounding + gaps) / slots,
            free_fraction=mean.free / slots,
            rounding_fraction=mean.rounding / slots,
            gap_fraction=gaps / slots,
            fragmented_fraction=1 - mean.tokens / set_aside,
            pool_filled=pool_filled,
            mean_lookups=mean.lookups,
            requests_per_second=mean.produced / mean.seconds / mean_answer,
            steps=self.all_steps.count,
            preemptions=self.preemptions,
            computed_ratio=self.computed_ratio,
        )

    def latency(self) -> Latency:
        answers = [answer for _, answer in self.lengths]
        figures = latency_figures(self.arrivals, self.first_token, self.last_token, answers)
        return Latency(
            normalized_latency=figures["normalized_latency"],
            ttft_p50=figures["ttft_p50"],
            ttft_p99=figures["ttft_p99"],
            longest_gap=self.longest_gap,
            preemptions=self.preemptions,
            steps=self.all_steps.count,
            computed_ratio=self.computed_ratio,
        )
