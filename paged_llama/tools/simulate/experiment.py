"""Runs every policy on the same requests: with all of them queued, and as they arrive over time."""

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
from paged_llama.tools.simulate.paging import Rules, run_paged
from paged_llama.tools.simulate.settings import Settings
from paged_llama.tools.simulate.setup import Setup

Schedulers = dict[str, type[paged.Scheduler]]  # a user's, by the names of their classes

SWEEP = (16, 64, 256)  # block sizes, from vLLM's to the smallest that flash-attn takes
STEADY_POOLFULS = 3  # requests that fill the pool fewer times than this give no steady load
ARRIVAL_BATCHES = 15  # arrivals last as long as the paged policy takes to serve so many batches


@dataclass(frozen=True)
class Timed:
    """The latencies of requests that arrive over time."""

    rate: float | None  # None: at a trace's own times
    requests: int
    policies: dict[str, Latency]
    budgets: dict[int, Latency]  # of the paged policy, by the most tokens in a step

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
    sweep: dict[int, Usage]  # of the paged policy, by block size
    oracle_first_fit: Usage
    max_at_published_mean: Usage | None
    # With arrivals: one for each --rate, or one for --trace-times.
    rates: list[Timed]

    def highest_rate(self, policy: str) -> float | None:
        """What a policy finishes with a full queue. None if the requests were too few to tell."""
        usage = self.policies[policy]
        return usage.requests_per_second if usage.pool_filled else None

    def gain_over(self, policy: str) -> float:
        """How many times a policy's highest rate the paged policy's is."""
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
        self.rows = rows
        self.schedulers = schedulers
        self.lengths = workload.choose_requests(rows, settings, setup.slots)
        self.baselines = self.baselines_that_fit()
        self.rules = Rules(
            watermark=settings.watermark,
            victim=settings.victim,
            max_batch_tokens=settings.budgets[0] if settings.budgets else None,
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
            meter = self.paged(self.rules, self.lengths, block_size=block_size)
            sweep[block_size] = meter.usage(slots, steady)
        return Results(
            requests=len(self.lengths),
            mean_prompt_tokens=fmean(prompt for prompt, _ in self.lengths),
            mean_output_tokens=fmean(answer for _, answer in self.lengths),
            policies=policies,
            sweep=dict(sorted(sweep.items())),
            oracle_first_fit=self.contiguous(ORACLE_FIRST_FIT, self.lengths).usage(slots, steady),
            max_at_published_mean=self.max_at_published_mean(steady),
            rates=self.run_arrivals(policies["paged"]),
        )

    # ---- One run

    def contiguous(
        self, policy: Policy, lengths: Lengths, arrivals: list[float] | None = None
    ) -> Meter:
        meter = Meter(lengths, self.setup.roofline, arrivals)
        run_contiguous(meter, policy, self.setup.slots, self.setup.context)
        return meter

    def paged(
        self,
        rules: Rules,
        lengths: Lengths,
        arrivals: list[float] | None = None,
        block_size: int | None = None,
    ) -> Meter:
        meter = Meter(lengths, self.setup.roofline, arrivals)
        run_paged(meter, self.setup.slots, block_size or self.setup.block_size, rules)
        return meter

    def run_policies(
        self, lengths: Lengths, arrivals: list[float] | None = None
    ) -> dict[str, Meter]:
        meters = {}
        for name, policy in self.baselines.items():
            meters[name] = self.contiguous(policy, lengths, arrivals)
        meters["paged"] = self.paged(self.rules, lengths, arrivals)
        for name, scheduler_cls in self.schedulers.items():
            rules = replace(self.rules, scheduler_cls=scheduler_cls)
            meters[name] = self.paged(rules, lengths, arrivals)
        return meters

    # ---- With every request queued at the start

    def baselines_that_fit(self) -> dict[str, Policy]:
        slots = self.setup.slots
        # A run at a high rate may go on to rows beyond self.lengths, so look at them all.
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
        """If any policy lacks a lasting queue, all are measured over the whole run, to be fair."""
        tokens = sum(prompt + answer for prompt, answer in self.lengths)
        all_had_a_queue = all(meter.had_queue for meter in meters.values())
        if all_had_a_queue and tokens >= STEADY_POOLFULS * self.setup.slots:
            return True
        note(
            "these requests are too few or too short to keep the pool full, so the means are over "
            "the whole run. `simulate N` runs N requests"
        )
        return False

    def other_block_sizes(self) -> list[int]:
        """Each takes seconds, so a question about time, a pool or a scheduler does without them."""
        settings = self.settings
        other_question = settings.has_arrivals or settings.changes_the_pool or self.schedulers
        if other_question and not settings.block_size:
            return []
        longest = workload.longest_request(self.rows)
        others = [size for size in SWEEP if size != self.setup.block_size]
        return [size for size in others if longest <= workload.pool_limit(self.setup.slots, size)]

    def max_at_published_mean(self, steady: bool) -> Usage | None:
        """Max again, on answers that are scaled to the paper's mean length.

        Max takes the same room for any answer, so how that room divides follows the answers'
        length. This run shows how much of our difference from the paper that explains.
        """
        preset = self.setup.preset
        if not preset or not preset.mean_answer or self.settings.lengths:
            return None
        factor = preset.mean_answer / fmean(answer for _, answer in self.lengths)
        scaled = [
            (prompt, min(math.ceil(answer * factor), self.setup.context - prompt))
            for prompt, answer in self.lengths
        ]
        return self.contiguous(CONTIGUOUS["max"], scaled).usage(self.setup.slots, steady)

    # ---- With requests that arrive over time

    def run_arrivals(self, paged_usage: Usage) -> list[Timed]:
        if self.settings.trace_times:
            lengths = workload.first_requests(self.rows, len(self.rows))
            return [self.timed(None, lengths, [row.seconds or 0 for row in self.rows])]
        runs = []
        for rate in self.settings.rates:
            count = self.settings.count or self.requests_at(rate, paged_usage)
            lengths = workload.first_requests(self.rows, count)
            runs.append(self.timed(rate, lengths, poisson(count, rate, self.settings.seed)))
        return runs

    def requests_at(self, rate: float, paged_usage: Usage) -> int:
        """Enough requests for an overload to show.

        A short burst at any rate is absorbed by the empty pool, and would look sustainable. So the
        arrivals must last a certain time, and a higher rate needs more of them.
        """
        load = min(rate / paged_usage.requests_per_second, 2)  # beyond 2 an overload shows at once
        count = round(ARRIVAL_BATCHES * paged_usage.mean_running * load)
        return max(len(self.lengths), min(count, workload.MOST_REQUESTS))

    def timed(self, rate: float | None, lengths: Lengths, arrivals: list[float]) -> Timed:
        meters = self.run_policies(lengths, arrivals)
        policies = {name: meter.latency() for name, meter in meters.items()}
        budgets = {}
        for budget in sorted(set(self.settings.budgets)):
            if budget == self.rules.max_batch_tokens:
                budgets[budget] = policies["paged"]
            else:
                rules = replace(self.rules, max_batch_tokens=budget)
                budgets[budget] = self.paged(rules, lengths, arrivals).latency()
        return Timed(rate, len(lengths), policies, budgets)
