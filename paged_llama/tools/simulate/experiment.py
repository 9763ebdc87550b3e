"""Runs every memory policy on the same requests, and collects the `Results` for command.py.

The policies are Max, Pow2 and Oracle (contiguous.py), the paged scheduler (paging.py) and any
--scheduler classes. Each runs first with all requests queued at the start, which measures memory
use and throughput. With --rate or --trace-times, each runs again with requests that arrive over
time, which measures latency.
"""

import math
from dataclasses import dataclass, replace
from statistics import fmean

from paged_llama import paged
from paged_llama.base import limits
from paged_llama.base.terminal import note
from paged_llama.base.units import counted
from paged_llama.prompts.traces import Arrival, poisson
from paged_llama.tools.simulate import workload
from paged_llama.tools.simulate.contiguous import (
    CONTIGUOUS,
    ORACLE_FIRST_FIT,
    Policy,
    run_contiguous,
)
from paged_llama.tools.simulate.meter import Latency, Lengths, Meter, Usage
from paged_llama.tools.simulate.paging import PagedOptions, run_paged
from paged_llama.tools.simulate.settings import Settings
from paged_llama.tools.simulate.setup import Setup

Schedulers = dict[str, type[paged.Scheduler]]  # the --scheduler classes, by name

SWEEP = (16, 64, 256)  # block sizes to compare, from vLLM's to the smallest that flash-attn takes
# A load counts as steady only if its tokens would fill the pool at least this many times.
STEADY_POOL_FILLS = 3
# With --rate, requests keep arriving for as long as paging takes to serve this many full batches.
ARRIVAL_BATCHES = 15


@dataclass(frozen=True)
class LatencyRun:
    """The latencies of requests that arrive over time."""

    rate: float | None  # requests per second, or None with --trace-times
    requests: int
    policies: dict[str, Latency]
    budgets: dict[int, Latency]  # the paged policy's latency for each --max-batch-tokens

    @property
    def title(self) -> str:
        when = "the trace's times" if self.rate is None else f"{self.rate:g} requests/s"
        return f"{counted(self.requests, 'request')} at {when}"


@dataclass(frozen=True)
class Results:
    requests: int
    mean_prompt_tokens: float
    mean_output_tokens: float
    # With every request queued at the start.
    policies: dict[str, Usage]
    sweep: dict[int, Usage]  # the paged policy's usage for each block size
    oracle_first_fit: Usage  # Oracle without the buddy allocator's rounding
    max_at_published_mean: Usage | None  # see Experiment.max_at_published_mean
    # With arrivals: one entry for each --rate, or a single entry for --trace-times.
    rates: list[LatencyRun]

    def highest_rate(self, policy: str) -> float | None:
        """Requests finished per second under a steady load. None if the load was not steady."""
        usage = self.policies[policy]
        return usage.requests_per_second if usage.pool_filled else None

    def gain_over(self, policy: str) -> float:
        """The paged policy's request rate divided by this policy's."""
        paged_rate = self.policies["paged"].requests_per_second
        return paged_rate / self.policies[policy].requests_per_second


def label(policy: str) -> str:
    """A policy's name in a table or a plot. A user's class keeps its own spelling."""
    return policy.title() if policy in (*CONTIGUOUS, "paged") else policy


class Experiment:
    def __init__(
        self, settings: Settings, setup: Setup, rows: list[Arrival], schedulers: Schedulers
    ) -> None:
        self.settings = settings
        self.setup = setup
        self.rows = rows  # of the trace
        self.schedulers = schedulers
        self.lengths = workload.choose_requests(rows, settings, setup.slots)
        self.baselines = self.baselines_that_fit()
        self.paged_options = PagedOptions(
            watermark=settings.watermark,
            victim=settings.victim,
            max_batch_tokens=settings.max_batch_tokens,
            prefix_cache=settings.prefix_cache,
        )

    def run(self) -> Results:
        slots = self.setup.slots
        if slots // self.setup.block_size > limits.MAX_BLOCKS:
            note(f"like the script, the paged policy uses only {limits.MAX_BLOCKS:,} of the blocks")

        meters = self.run_policies(self.lengths)
        steady = self.is_steady_load(meters)
        policies = {name: meter.usage(slots, steady) for name, meter in meters.items()}
        sweep = {self.setup.block_size: policies["paged"]}
        for block_size in self.other_block_sizes():
            meter = self.simulate_paged(self.paged_options, self.lengths, block_size=block_size)
            sweep[block_size] = meter.usage(slots, steady)
        return Results(
            requests=len(self.lengths),
            mean_prompt_tokens=fmean(prompt for prompt, _ in self.lengths),
            mean_output_tokens=fmean(answer for _, answer in self.lengths),
            policies=policies,
            sweep=dict(sorted(sweep.items())),
            oracle_first_fit=self.simulate_contiguous(ORACLE_FIRST_FIT, self.lengths).usage(
                slots, steady
            ),
            max_at_published_mean=self.max_at_published_mean(steady),
            rates=self.run_arrivals(policies["paged"]),
        )

    # ---- Running the policies. `arrivals` has each request's time of arrival, in seconds.

    def simulate_contiguous(
        self, policy: Policy, lengths: Lengths, arrivals: list[float] | None = None
    ) -> Meter:
        meter = Meter(lengths, self.setup.roofline, arrivals)
        run_contiguous(meter, policy, self.setup.slots, self.setup.context)
        return meter

    def simulate_paged(
        self,
        options: PagedOptions,
        lengths: Lengths,
        arrivals: list[float] | None = None,
        block_size: int | None = None,
    ) -> Meter:
        meter = Meter(lengths, self.setup.roofline, arrivals)
        run_paged(meter, self.setup.slots, block_size or self.setup.block_size, options)
        return meter

    def run_policies(
        self, lengths: Lengths, arrivals: list[float] | None = None
    ) -> dict[str, Meter]:
        meters = {}
        for name, policy in self.baselines.items():
            meters[name] = self.simulate_contiguous(policy, lengths, arrivals)
        meters["paged"] = self.simulate_paged(self.paged_options, lengths, arrivals)
        for name, scheduler_cls in self.schedulers.items():
            options = replace(self.paged_options, scheduler_cls=scheduler_cls)
            meters[name] = self.simulate_paged(options, lengths, arrivals)
        return meters

    # ---- With every request queued at the start

    def baselines_that_fit(self) -> dict[str, Policy]:
        """The contiguous policies whose largest reservation fits in the pool."""
        slots = self.setup.slots
        # A run at a high --rate can use more rows than self.lengths has, so test every row.
        every_row = workload.first_requests(self.rows, len(self.rows))
        fitting = {}
        left_out = []
        for name, policy in CONTIGUOUS.items():
            if policy.fits(every_row, slots, self.setup.context):
                fitting[name] = policy
            else:
                left_out.append(label(name))
        if left_out:
            note(
                f"left out {', '.join(left_out)}: one request can need more than the pool's "
                f"{slots:,} slots. Try a smaller --max-seq-len"
            )
        return fitting

    def is_steady_load(self, meters: dict[str, Meter]) -> bool:
        """Whether the requests kept the pool full under every policy.

        There is one answer for all policies, so that their means are taken in the same way.
        """
        tokens = sum(prompt + answer for prompt, answer in self.lengths)
        all_had_a_queue = all(meter.had_queue for meter in meters.values())
        if all_had_a_queue and tokens >= STEADY_POOL_FILLS * self.setup.slots:
            return True
        note(
            "these requests are too few or too short to keep the pool full, so the means are over "
            "the whole run. `simulate N` runs N requests"
        )
        return False

    def other_block_sizes(self) -> list[int]:
        """The block sizes to run besides the chosen size."""
        settings = self.settings
        # Each extra run takes seconds, so skip the sweep if the flags ask about something else.
        other_topic = settings.has_arrivals or settings.changes_the_pool or self.schedulers
        if other_topic and not settings.block_size:
            return []
        longest = workload.longest_request(self.rows)
        others = [size for size in SWEEP if size != self.setup.block_size]
        return [size for size in others if longest <= workload.pool_limit(self.setup.slots, size)]

    def max_at_published_mean(self, steady: bool) -> Usage | None:
        """Run Max again, with our answers scaled to the paper's mean length.

        Max reserves the whole context for every request, so its waste depends on the answers'
        length. This run shows how much of our difference from the paper is due to that length.
        """
        preset = self.setup.preset
        if not preset or not preset.mean_answer or self.settings.lengths:
            return None
        factor = preset.mean_answer / fmean(answer for _, answer in self.lengths)
        scaled = [
            (prompt, min(math.ceil(answer * factor), self.setup.context - prompt))
            for prompt, answer in self.lengths
        ]
        return self.simulate_contiguous(CONTIGUOUS["max"], scaled).usage(self.setup.slots, steady)

    # ---- With requests that arrive over time

    def run_arrivals(self, paged_usage: Usage) -> list[LatencyRun]:
        if self.settings.trace_times:
            lengths = workload.first_requests(self.rows, len(self.rows))
            arrivals = [row.seconds or 0 for row in self.rows]
            return [self.measure_latency(rate=None, lengths=lengths, arrivals=arrivals)]
        runs = []
        for rate in self.settings.rates:
            count = self.settings.count or self.request_count_for(rate, paged_usage)
            lengths = workload.first_requests(self.rows, count)
            runs.append(
                self.measure_latency(rate, lengths, poisson(count, rate, self.settings.seed))
            )
        return runs

    def request_count_for(self, rate: float, paged_usage: Usage) -> int:
        """Enough requests for an overload to show.

        A short burst at any rate is absorbed by the empty pool, and would look sustainable. So the
        arrivals must last a certain time, and a higher rate needs more of them.
        """
        # count = rate x duration, and duration = ARRIVAL_BATCHES x batch size / highest rate.
        # An overload of more than 2x shows quickly, so it needs no further requests.
        load = min(rate / paged_usage.requests_per_second, 2)
        count = round(ARRIVAL_BATCHES * paged_usage.mean_running * load)
        return max(len(self.lengths), min(count, workload.MOST_REQUESTS))

    def measure_latency(
        self, rate: float | None, lengths: Lengths, arrivals: list[float]
    ) -> LatencyRun:
        meters = self.run_policies(lengths, arrivals)
        policies = {name: meter.latency() for name, meter in meters.items()}
        budgets = {}
        for budget in sorted(set(self.settings.token_budgets)):
            if budget == self.paged_options.max_batch_tokens:
                budgets[budget] = policies["paged"]
            else:
                options = replace(self.paged_options, max_batch_tokens=budget)
                budgets[budget] = self.simulate_paged(options, lengths, arrivals).latency()
        return LatencyRun(rate, len(lengths), policies, budgets)
