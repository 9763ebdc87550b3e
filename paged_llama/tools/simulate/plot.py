"""The figures of `simulate`. Each makes one point, and is large enough for a slide."""

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from paged_llama.base.terminal import printable
from paged_llama.tools import plots
from paged_llama.tools.simulate.experiment import Results, Timed
from paged_llama.tools.simulate.setup import Setup

_PARTS = {  # field of Usage -> label, colour, hatch
    "token_fraction": ("tokens", plots.SKY, ""),
    "reserved_fraction": ("reserved", plots.ORANGE, "//"),
    "never_used_fraction": ("never used", plots.RED, "x"),
    "rounding_fraction": ("rounding", plots.GREY, "."),
    "gap_fraction": ("gaps", "white", ""),
}
_LINES = {  # policy -> colour, marker and dashes
    "max": (plots.RED, "s--"),
    "pow2": (plots.ORANGE, "^:"),
    "oracle": (plots.GREEN, "D-."),
    "paged": (plots.BLUE, "o-"),
}


def draw(setup: Setup, results: Results) -> Figure:
    """The figure for what was asked: budgets, rates, or else memory."""
    with rc_context({"font.size": 14, "text.parse_math": False}):  # a path may have a $ in it
        figure = plots.new_figure(11, 6.2)
        axes = figure.subplots()
        axes.spines[["top", "right"]].set_visible(False)
        if not results.rates:
            point, detail = _memory(axes, setup, results)
        elif len(results.rates[0].budgets) > 1:
            point, detail = _budgets(axes, results.rates[0])
        elif len(results.rates) > 1:
            point, detail = _rates(axes, setup, results)
        else:
            point, detail = _one_rate(axes, results.rates[0])
        figure.suptitle(point, size=19, weight="bold")
        axes.set_title(f"{printable(setup.title)}\n{detail}", size=13, color="0.3", pad=14)
        axes.tick_params(labelsize=14)
    return figure


def _memory(axes: Axes, setup: Setup, results: Results) -> tuple[str, str]:
    bars = {name.title(): usage for name, usage in results.policies.items() if name != "paged"}
    bars["Oracle,\nfirst fit"] = results.oracle_first_fit
    others = [100 * usage.token_fraction for usage in bars.values()]
    bars[f"Paged,\nblocks of {setup.block_size}"] = paged = results.policies["paged"]
    bottom = [0.0] * len(bars)
    for field, (label, colour, hatch) in _PARTS.items():
        heights = [100 * getattr(usage, field) for usage in bars.values()]
        drawn = axes.bar(list(bars), heights, 0.7, bottom, color=colour, hatch=hatch, ec="0.25")
        drawn.set_label(label)
        if label == "tokens":
            axes.bar_label(drawn, fmt="%.0f%%", label_type="center", weight="bold")
        bottom = [low + height for low, height in zip(bottom, heights, strict=True)]
    axes.set(ylabel="Share of the KV cache (%)", ylim=(0, 100))
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, reverse=True)
    span = " to ".join(map(str, sorted({round(min(others)), round(max(others))})))
    return (
        f"Tokens fill {paged.token_fraction:.0%} of a paged cache, and {span}% of a contiguous one",
        f"Paging's price: {paged.preemptions:,} preemptions in {results.requests:,} requests, "
        f"and {paged.computed_ratio:.2f} times the tokens computed",
    )


def _rates(axes: Axes, setup: Setup, results: Results) -> tuple[str, str]:
    runs = sorted(results.rates, key=lambda timed: timed.rate or 0)
    rates, gains = [timed.rate or 0 for timed in runs], []
    for name in results.policies:
        colour, style = _LINES[name]
        latencies = [1000 * timed.policies[name].normalized_latency for timed in runs]
        axes.plot(rates, latencies, style, color=colour, label=name.title(), lw=2.5, ms=8)
        if name in setup.rate_ratios and results.policies["paged"].pool_filled:
            gain, (least, most) = results.gain_over(name), setup.rate_ratios[name]
            gains.append(f"{gain:.1f}x {name.title()}'s rate (paper: {least:g} to {most:g}x)")
    lowest = 1000 * min(each.normalized_latency for each in runs[0].policies.values())
    axes.set(xlabel="Requests a second", ylabel="Latency per token (ms, modelled)", xlim=(0, None))
    axes.set_ylim(0, min(axes.get_ylim()[1], 20 * lowest))  # past the bend it rises without end
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    detail = f"Paged sustains {' and '.join(gains)}" if gains else f"{results.requests:,} requests"
    return "Latency stays flat until requests queue for the cache (modelled)", detail


def _budgets(axes: Axes, timed: Timed) -> tuple[str, str]:
    gaps = {
        f"{budget:,}\n{1000 * latency.ttft_p99:,.0f} ms": latency.longest_gap
        for budget, latency in timed.budgets.items()
    }
    _bars(axes, gaps, "Longest gap between tokens")
    axes.set_xlabel("Most tokens in a step, and its price: time to first token (p99)")
    point = "A step's budget bounds the stall that a prompt causes"
    if any(latency.preemptions for latency in timed.budgets.values()):
        point = "No budget bounds the wait of a preempted answer"
    return f"{point} (modelled)", timed.title


def _one_rate(axes: Axes, timed: Timed) -> tuple[str, str]:
    latencies = {name.title(): run.normalized_latency for name, run in timed.policies.items()}
    _bars(axes, latencies, "Latency per token")
    return "Latency under each policy (modelled)", timed.title


def _bars(axes: Axes, seconds: dict[str, float], label: str) -> None:
    heights = [1000 * value for value in seconds.values()]
    axes.bar_label(axes.bar(list(seconds), heights, 0.7, color=plots.SKY, ec="0.25"), fmt="{:,.0f}")
    axes.set(ylabel=f"{label} (ms, modelled)", ymargin=0.1)
