"""Draws the `Results` of experiment.py for `simulate --plot`, in type large enough for a slide."""

from itertools import cycle
from typing import NamedTuple

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from paged_llama.base.terminal import printable
from paged_llama.tools import plots
from paged_llama.tools.simulate.contiguous import CONTIGUOUS
from paged_llama.tools.simulate.experiment import LatencyRun, Results, label
from paged_llama.tools.simulate.meter import Usage
from paged_llama.tools.simulate.presets import RateRatios
from paged_llama.tools.simulate.setup import Setup


class Caption(NamedTuple):
    headline: str
    detail: str


class Fill(NamedTuple):
    label: str
    colour: str
    hatch: str


class Line(NamedTuple):
    colour: str
    style: str  # the marker and the dashes


FILLS = {  # by field of Usage, from the bottom of a bar to its top
    "token_fraction": Fill("tokens", plots.SKY, ""),
    "reserved_fraction": Fill("reserved", plots.ORANGE, "//"),
    "never_used_fraction": Fill("never used", plots.RED, "x"),
    "rounding_fraction": Fill("rounding", plots.GREY, "."),
    "gap_fraction": Fill("gaps", "0.6", ""),
    "free_fraction": Fill("free", "white", ""),
}
LINES = {
    "max": Line(plots.RED, "s--"),
    "pow2": Line(plots.ORANGE, "^:"),
    "oracle": Line(plots.GREEN, "D-."),
    "paged": Line(plots.BLUE, "o-"),
}
# For --scheduler classes.
CUSTOM_LINES = [Line("black", "v-"), Line("#CC79A7", "P--"), Line(plots.SKY, "X:")]


def draw(setup: Setup, results: Results) -> Figure:
    """Plot latency if the requests arrived over time, and otherwise the use of memory."""
    # Turn parse_math off, so that a $ in a model's path does not start a formula.
    with rc_context({"font.size": 14, "text.parse_math": False}):
        figure = plots.new_figure(11, 6.2)
        axes = figure.subplots()
        axes.spines[["top", "right"]].set_visible(False)
        if not results.rates:
            caption = _draw_memory(axes, setup, results)
        elif len(results.rates[0].budgets) > 1:
            caption = _draw_budgets(axes, results.rates[0])
        elif len(results.rates) > 1:
            caption = _draw_rates(axes, results, setup.rate_ratios)
        else:
            caption = _draw_one_rate(axes, results.rates[0])
        figure.suptitle(caption.headline, size=19, weight="bold")
        axes.set_title(f"{printable(setup.title)}\n{caption.detail}", size=13, color="0.3", pad=14)
        axes.tick_params(labelsize=14)
    return figure


def _draw_memory(axes: Axes, setup: Setup, results: Results) -> Caption:
    contiguous = {label(p): usage for p, usage in results.policies.items() if p in CONTIGUOUS}
    contiguous["Oracle,\nfirst fit"] = results.oracle_first_fit
    paged = results.policies["paged"]
    bars = contiguous | {f"Paged,\nblocks of {setup.block_size}": paged}
    for policy, usage in results.policies.items():
        if policy not in LINES:  # a user's scheduler
            bars[policy] = usage
    _stack_shares(axes, bars)

    if paged.pool_filled:
        shares = [round(100 * usage.token_fraction) for usage in contiguous.values()]
        span = f"{min(shares)} to {max(shares)}%" if len(set(shares)) > 1 else f"{shares[0]}%"
        headline = f"Tokens fill {paged.token_fraction:.0%} of a paged cache, and {span} of a "
        headline += "contiguous one"
    else:
        headline = "How the cache divides, with too few requests to keep it full"
    detail = (
        f"Paging preempts {paged.preemptions:,} times in {results.requests:,} requests, "
        f"and computes {paged.computed_ratio:.2f} times the tokens needed"
    )
    return Caption(headline, detail)


def _stack_shares(axes: Axes, bars: dict[str, Usage]) -> None:
    """Draw a stacked bar for each policy, with a segment for each kind of slot."""
    bottoms = [0.0] * len(bars)
    for field, fill in FILLS.items():
        heights = [100 * getattr(usage, field) for usage in bars.values()]
        if not any(heights):
            continue
        layer = axes.bar(
            list(bars),
            heights,
            width=0.7,
            bottom=bottoms,
            label=fill.label,
            color=fill.colour,
            hatch=fill.hatch,
            edgecolor="0.25",
        )
        if field == "token_fraction":
            axes.bar_label(layer, fmt="%.0f%%", label_type="center", weight="bold")
        bottoms = [bottom + height for bottom, height in zip(bottoms, heights, strict=True)]
    _slant_if_crowded(axes)
    axes.set(ylabel="Share of the KV cache (%)", ylim=(0, 100))
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, reverse=True)


def _draw_rates(axes: Axes, results: Results, rate_ratios: RateRatios) -> Caption:
    """Draw each policy's latency against the request rate."""
    runs = sorted(results.rates, key=lambda run: run.rate or 0)
    rates = [run.rate or 0 for run in runs]
    custom_lines = cycle(CUSTOM_LINES)
    for policy in results.policies:
        line = LINES.get(policy) or next(custom_lines)
        highest = results.highest_rate(policy)
        name = f"{label(policy)}: {highest:.2f}/s" if highest else label(policy)
        latencies = [1000 * run.policies[policy].normalized_latency for run in runs]
        axes.plot(rates, latencies, line.style, color=line.colour, label=name, lw=2.5, ms=8)
        # A vertical line far beyond the last rate would stretch the x axis and squash the curves.
        if highest and highest < 1.5 * rates[-1]:
            axes.axvline(highest, color=line.colour, lw=1.2)

    axes.set_yscale("log")  # past a policy's highest rate, its latency grows a hundredfold
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:,g}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.set(xlabel="Requests/s", ylabel="Latency per token (ms, modelled)", xlim=(0, None))
    if not results.highest_rate("paged"):
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
        detail = "The requests were too few to find a policy's highest rate"
        return Caption("Latency against the request rate (modelled)", detail)

    title = "Highest rate\n(vertical line)"
    axes.legend(title=title, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    headline = "Latency climbs once requests queue for the cache (modelled)"
    return Caption(headline, _gains(results, rate_ratios))


def _gains(results: Results, rate_ratios: RateRatios) -> str:
    gains = []
    for policy in ("max", "oracle"):
        if policy in results.policies:
            gain = f"{results.gain_over(policy):.1f}x {label(policy)}'s rate"
            if policy in rate_ratios:
                least, most = rate_ratios[policy]
                gain += f" (paper: {least:g} to {most:g}x)"
            gains.append(gain)
    return f"Paged sustains {' and '.join(gains)}" if gains else ""


def _draw_budgets(axes: Axes, run: LatencyRun) -> Caption:
    """Draw the longest gap between tokens for each --max-batch-tokens."""
    gaps = {}
    for budget, latency in run.budgets.items():
        gaps[f"{budget:,}\n{1000 * latency.ttft_p99:,.0f} ms"] = latency.longest_gap
    _draw_times(axes, gaps, "Longest gap between tokens")
    axes.set_xlabel("Most tokens in a step, and the 99th percentile of time to first token")
    if any(latency.preemptions for latency in run.budgets.values()):
        return Caption("No budget bounds the wait of a preempted answer (modelled)", run.title)
    return Caption("A step's budget bounds the stall that a prompt causes (modelled)", run.title)


def _draw_one_rate(axes: Axes, run: LatencyRun) -> Caption:
    latencies = {label(p): latency.normalized_latency for p, latency in run.policies.items()}
    _draw_times(axes, latencies, "Latency per token")
    _slant_if_crowded(axes)
    return Caption("Latency under each policy (modelled)", run.title)


def _draw_times(axes: Axes, seconds: dict[str, float], quantity: str) -> None:
    heights = [1000 * value for value in seconds.values()]
    bars = axes.bar(list(seconds), heights, width=0.7, color=plots.SKY, edgecolor="0.25")
    axes.bar_label(bars, fmt="{:,.0f}")
    axes.set(ylabel=f"{quantity} (ms, modelled)", ymargin=0.1)


def _slant_if_crowded(axes: Axes) -> None:
    """Rotate the x labels if there are enough bars for the labels to overlap."""
    names = axes.get_xticklabels()
    if len(names) > 5:
        for name in names:
            name.set(rotation=25, horizontalalignment="right", rotation_mode="anchor")
