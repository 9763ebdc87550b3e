"""The requests and the runs that a command line calls for, and their results."""

import math
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle, islice
from statistics import fmean

from paged_llama.base import limits
from paged_llama.base.errors import BadInput, flag, note
from paged_llama.prompts.traces import Arrival, poisson, read_trace
from paged_llama.tools.simulate import RATE_REQUESTS, SimulateOptions, policies
from paged_llama.tools.simulate.meter import Latency, Lengths, Meter, Usage
from paged_llama.tools.simulate.policies import CONTIGUOUS, Rules, run_contiguous, run_paged
from paged_llama.tools.simulate.setup import Setup

POOLS, MAX_REPEATED = 10, 2000  # a short file repeats until it has this many poolfuls, or rows
SWEEP = (16, 64, 256)  # from vLLM's block size to the least that flash-attn takes
SLOW = 3_000_000  # tokens of answers: ten seconds or more for each paged run


def read(path: str | None, count: int | None, context: int, timed: bool) -> list[Arrival]:
    """As the scripts do: cut an answer at the end of the context, refuse a prompt that fills it."""
    rows = read_trace(path, with_times=timed, sample=count or MAX_REPEATED)
    if timed and rows[0].seconds is None:
        raise BadInput(f"{flag('trace_times')}: not every row of {path} has a timestamp")
    if path and count and count < len(rows):
        note(f"using the first {count:,} of {len(rows):,} rows")
    rows = rows[:count]
    limit = f"the {context:,} tokens that the model, {flag('max_seq_len')} and the pool allow"
    kept = [Arrival(p, min(answer, context - p), time) for p, answer, time in rows if p < context]
    if not kept:
        source = path or "the shipped lengths"
        raise BadInput(f"no prompt in {source} leaves room for an answer within {limit}")
    if skipped := len(rows) - len(kept):
        note(f"{skipped:,} row(s) left out: the prompt fills {limit}")
    if cut := sum(prompt < context < prompt + answer for prompt, answer, _ in rows):
        note(f"{cut:,} answer(s) cut short at the end of {limit}")
    if (total := sum(row.answer for row in kept)) > SLOW:
        note(f"{total:,} tokens of answers take a while: `simulate N` uses the first N rows")
    return sorted(kept, key=lambda row: row.seconds or 0) if timed else kept


def enough(slots: int) -> int:
    """So many chats fill a pool about four times. The cap keeps a run to about half a minute."""
    return min(slots // 100, 20_000)


def queue(rows: list[Arrival], count: int | None, slots: int) -> Lengths:
    """`count` requests, or by default enough of them for a queue to form."""
    lengths = [(row.prompt, row.answer) for row in rows]
    if count:
        if count > len(lengths):
            note(f"{len(lengths):,} row(s) repeat to make {count:,} requests")
        return list(islice(cycle(lengths), count))
    most = max(MAX_REPEATED, enough(slots))
    wanted = min(POOLS * slots / sum(map(sum, lengths)), most / len(lengths))
    if (times := math.ceil(wanted)) > 1:
        note(f"{len(lengths):,} row(s) are too few to keep the pool full, so each runs {times:,}x")
    return lengths * times


@dataclass
class Timed:
    """Requests that arrive over time."""

    rate: float | None  # None: at a trace's own times
    requests: int
    policies: dict[str, Latency]
    budgets: dict[int, Latency]  # paged, by the most tokens in a step

    @property
    def title(self) -> str:
        when = "the trace's times" if self.rate is None else f"{self.rate:g} a second"
        return f"{self.requests:,} requests at {when}"


@dataclass
class Results:
    requests: int
    mean_prompt_tokens: float
    mean_output_tokens: float
    policies: dict[str, Usage]
    sweep: dict[int, Usage]  # paged, by block size
    oracle_first_fit: Usage
    max_at_published_mean: Usage | None = None
    rates: list[Timed] = field(default_factory=list)

    def gain_over(self, policy: str) -> float:
        """The highest rate that a policy sustains is its rate with a full queue."""
        paged, other = self.policies["paged"], self.policies[policy]
        return float(paged.requests_per_second / other.requests_per_second)


def run(options: SimulateOptions, setup: Setup) -> Results:
    slots, context, size = setup.slots, setup.context, setup.block_size
    count = options.count or (max(RATE_REQUESTS, enough(slots)) if options.rate else None)
    # The script's scheduler caps a request at what the pool holds. Do so for every policy.
    longest = min(context, min(setup.blocks, limits.MAX_BLOCKS) * size + 1)
    rows = read(options.lengths, count, longest, options.trace_times)
    lengths = queue(rows, count, slots)
    fitting = {name: p for name, p in CONTIGUOUS.items() if p.fits(lengths, slots, context)}
    if names := ", ".join(name.title() for name in CONTIGUOUS if name not in fitting):
        cause = f"one request can need more than the pool's {slots:,} slots"
        note(f"left out {names}: {cause}. Try a smaller {flag('max_seq_len')}")
    if setup.blocks > limits.MAX_BLOCKS:
        note(f"like the script, the paged policy uses only {limits.MAX_BLOCKS:,} of the blocks")
    rules = Rules(options.watermark, options.victim, *options.budgets[:1])
    meter = partial(Meter, roofline=setup.roofline)

    def contiguous(policy: policies.Policy, lengths: Lengths = lengths) -> Usage:
        return run_contiguous(meter(lengths), policy, slots, context).usage(slots)

    # Each block size takes seconds, so a question about time or another pool does without them.
    elsewhere = options.rate or options.trace_times or options.changes_the_pool
    others = () if elsewhere and not options.block_size else SWEEP
    sizes = sorted({size, *(n for n in others if longest <= slots // n * n + 1)})
    usages = {n: run_paged(meter(lengths), slots, n, rules).usage(slots) for n in sizes}
    results = Results(
        requests=len(lengths),
        mean_prompt_tokens=fmean(prompt for prompt, _ in lengths),
        mean_output_tokens=fmean(answer for _, answer in lengths),
        policies={name: contiguous(p) for name, p in fitting.items()} | {"paged": usages[size]},
        sweep=usages,
        oracle_first_fit=contiguous(CONTIGUOUS["oracle"]._replace(allocator=policies.FirstFit)),
    )
    filled = all(usage.pool_filled for usage in [*results.policies.values(), *usages.values()])
    if not filled or sum(map(sum, lengths)) < 3 * slots:
        note(
            "these requests are too few or too short to fill the pool for long, so the means are "
            "not those of a steady load. `simulate N` runs N requests"
        )
    # Max takes the same room for any answer, so its split follows their length directly, and the
    # paper's answers are longer than ours. This run shows how much of the gap that explains.
    if setup.preset and setup.preset.mean_answer and not options.lengths:
        factor = setup.preset.mean_answer / results.mean_output_tokens
        longer = [(p, min(math.ceil(answer * factor), context - p)) for p, answer in lengths]
        results.max_at_published_mean = contiguous(CONTIGUOUS["max"], longer)

    def timed(rate: float | None, lengths: Lengths, arrivals: list[float]) -> Timed:
        fresh, runs = partial(meter, lengths, arrivals=arrivals), {}
        for name, policy in fitting.items():
            runs[name] = run_contiguous(fresh(), policy, slots, context).latency()

        def paged(budget: int | None) -> Latency:
            return run_paged(fresh(), slots, size, rules._replace(budget=budget)).latency()

        budgets = {budget: paged(budget) for budget in sorted(set(options.budgets))}
        runs["paged"] = budgets[rules.budget] if rules.budget else paged(None)
        return Timed(rate, len(lengths), runs, budgets)

    for rate in options.rate:
        results.rates.append(timed(rate, lengths, poisson(len(lengths), rate, options.seed)))
    if options.trace_times:
        results.rates.append(timed(None, lengths[: len(rows)], [r.seconds or 0 for r in rows]))
    return results
