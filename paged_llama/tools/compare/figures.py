"""The matplotlib figures that --plot draws, one for each experiment in experiments.py."""

from collections.abc import Iterable
from itertools import cycle
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from paged_llama.tools import plots
from paged_llama.tools.compare.sweep import MemoryLimit, Sweep
from paged_llama.tools.compare.traces import Metrics, Trace

Style = dict[str, Any]  # keywords for matplotlib's `plot`
STYLES: dict[str, Style] = {
    "naive": {"color": plots.RED, "linestyle": "--"},
    "reserved": {"color": plots.ORANGE, "linestyle": "--"},
    "tight": {"color": plots.GREEN, "linestyle": "-."},
    "paged": {"color": plots.BLUE, "linestyle": "-"},
    "sharing": {"color": plots.SKY, "linestyle": ":"},
    "int8": {"color": "black", "linestyle": ":"},
    "vattention": {"color": "dimgrey", "linestyle": "-."},
}
COLORS_OF_USERS_SCHEDULERS = ["#CC79A7", "#6A3D9A", "#8C510A"]
SWEEP_LABELS = {
    "naive": "naive: reserves the whole context",
    "tight": "tight: reserves the prompt and the token limit",
    "paged": "paged: takes blocks as needed",
}


def _styles(names: Iterable[str]) -> dict[str, Style]:
    colors = cycle(COLORS_OF_USERS_SCHEDULERS)
    styles = {}
    for name in names:
        style = STYLES.get(name) or {"color": next(colors), "linestyle": (0, (5, 1))}
        styles[name] = {**style, "label": name}
    return styles


def _legend_below(figure: Figure, axes: Axes) -> None:
    lines, labels = axes.get_legend_handles_labels()
    figure.legend(lines, labels, loc="outside lower center", ncols=max(len(lines), 1))


def all_at_once(title: str, traces: dict[str, Trace]) -> Figure:
    """Six panels: memory and batch size over time, two latencies, and throughput."""
    figure = plots.new_figure(11, 6.4)
    figure.suptitle(title)
    held, used, batch, latency, first_token, throughput = figure.subplots(2, 3).flat
    used.sharey(held)  # the gap between these two panels is the waste

    for name, style in _styles(traces).items():
        trace = traces[name]
        _over_time(held, trace, [size / 1e6 for size in trace.held_bytes], style)
        _over_time(used, trace, [size / 1e6 for size in trace.used_bytes], style)
        _over_time(batch, trace, [float(size) for size in trace.batch], style)
        _distribution(latency, [1000 * seconds for seconds in trace.step_seconds], style)
        _distribution(first_token, trace.waits, style)
        bar = throughput.bar(name, trace.tokens_per_second, color=style["color"])
        throughput.bar_label(bar, fmt="%.0f")

    memory_axes = {"xlabel": "Time (s)", "ylabel": "KV cache (MB, log scale)", "yscale": "log"}
    held.set(title="Memory set aside", **memory_axes)
    used.set(title="Memory used", **memory_axes)
    batch.set(title="Batch size", xlabel="Time (s)", ylabel="Requests", ylim=(0, None))
    latency.set(title="Step latency", xlabel="Latency (ms, log scale)", xscale="log")
    latency.set(ylabel="Steps at most this slow (%)")
    first_token.set(title="Time to first token", xlabel="Time (s)", xlim=(0, None))
    first_token.set(ylabel="Requests with a first token (%)")
    throughput.set(title="Throughput", xlabel="Decoder", ylabel="Output tokens/s")
    throughput.margins(y=0.1)
    throughput.tick_params("x", labelrotation=30)
    _legend_below(figure, held)
    return figure


def _over_time(axes: Axes, trace: Trace, values: list[float], style: Style) -> None:
    """Plot one value for each step, as a level line from the step's start to its end."""
    if values:
        axes.step([0, *trace.seconds], [values[0], *values], where="pre", **style)


def _distribution(axes: Axes, values: list[float], style: Style) -> None:
    """Plot the cumulative distribution: for each value, the percentage that are no larger."""
    if values:
        ranked = sorted(values)
        percents = [100 * rank / len(ranked) for rank in range(len(ranked) + 1)]
        axes.step([ranked[0], *ranked], percents, where="post", **style)


def sweep(title: str, results: Sweep, limits: dict[str, MemoryLimit]) -> Figure:
    """Throughput against the number of requests, sized for a 16:9 slide."""
    figure = plots.new_figure(9.6, 5.4)
    axes = figure.subplots()
    styles = _styles(results[min(results)])
    for name, style in styles.items():
        counts = [count for count in results if name in results[count]]
        throughputs = [results[count][name]["tokens_per_second"] for count in counts]
        labelled = {**style, "label": SWEEP_LABELS.get(name, name)}
        axes.plot(counts, throughputs, marker="o", linewidth=2.5, **labelled)

    # A vertical line marks each limit. Each label is a row lower than the last, so none overlap.
    for row, (name, limit) in enumerate(limits.items()):
        color = STYLES[name]["color"]
        axes.axvline(limit.num_requests, color=color, linewidth=1, alpha=0.7)
        label_on_left = limit.num_requests > 0.7 * max(results)  # or it would leave the axes
        axes.annotate(
            limit.label,
            xy=(limit.num_requests, 0.97 - 0.06 * row),
            xycoords=("data", "axes fraction"),
            xytext=(-6 if label_on_left else 6, 0),
            textcoords="offset points",
            color=color,
            fontsize=13,
            horizontalalignment="right" if label_on_left else "left",
            verticalalignment="top",
            backgroundcolor="white",
        )

    axes.set_title(title, fontsize=15)
    axes.set_xlabel("Requests submitted at once", fontsize=14)
    axes.set_ylabel("Throughput (output tokens/s)", fontsize=14)
    axes.set_xticks(list(results))
    axes.tick_params(labelsize=13)
    axes.set_xlim(left=0)
    axes.set_ylim(0, 1.25 * axes.get_ylim()[1] or 1)  # with room for the limits' labels
    axes.grid(axis="y", color=plots.GREY)
    axes.legend(loc="lower right", fontsize=13, framealpha=1)
    return figure


def rates(title: str, results: dict[float, dict[str, Metrics]]) -> Figure:
    """Latency against the request rate, as in Figure 12 of the PagedAttention paper."""
    figure = plots.new_figure(9, 4)
    figure.suptitle(title)
    latency, first_token = figure.subplots(1, 2)
    for name, style in _styles(results[min(results)]).items():
        measured = [rate for rate in results if name in results[rate]]
        milliseconds = [1000 * results[rate][name]["normalized_latency"] for rate in measured]
        waits = [results[rate][name]["ttft_p50"] for rate in measured]
        latency.plot(measured, milliseconds, marker="o", **style)
        first_token.plot(measured, waits, marker="o", **style)
    latency.set(title="Normalized latency, mean", ylabel="Milliseconds per output token")
    first_token.set(title="Time to first token, median", ylabel="Seconds")
    for axes in (latency, first_token):
        axes.set(xlabel="Request rate (requests/s)", xlim=(0, None), ylim=(0, None))
        axes.grid(color=plots.GREY)
    _legend_below(figure, latency)
    return figure
