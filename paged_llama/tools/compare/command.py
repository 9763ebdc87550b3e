"""What does paging buy, and what does it cost? The same requests in the same memory, side by side.

A slab has rows for only a few requests, so the rest wait for a later wave, and every step reads
all the weights to produce a handful of tokens. A pool of blocks starts many more at once. Each of
its steps takes longer, but there are far fewer, and nobody waits for another's answer to end.

    python -m paged_llama compare 49 --include int8 vattention --plot compare.png

With --rate the requests arrive over time instead, which is rates.py.
"""

import importlib
import json
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

from paged_llama import paged
from paged_llama.base.errors import OutOfMemory
from paged_llama.base.terminal import note
from paged_llama.base.units import format_size
from paged_llama.cli import driver, report
from paged_llama.options import Options
from paged_llama.run import Run, prepare
from paged_llama.tools import plots
from paged_llama.tools.compare import rates, traces, waves
from paged_llama.tools.compare.traces import Trace

Decoder = tuple[Run, driver.Generate]
Draw = Callable[[str], "plots.Figure"]  # given its title
WARM_UP_TOKENS = 64

_count, _tenths = "{:,.0f}".format, "{:,.1f}".format
ROWS: dict[str, tuple[str, Callable[[float], str]]] = {
    "answered": ("Requests answered", _count),
    "same_as_naive": ("  with the naive decoder's tokens", _count),
    "kv_bytes_per_token": ("Bytes a token", _count),
    "peak_held_bytes": ("Memory set aside, peak", format_size),
    "mean_held_bytes": ("Memory set aside, mean", format_size),
    "mean_used_bytes": ("Memory used, mean", format_size),
    "fragmented_fraction": ("Fragmented", "{:.1%}".format),
    "peak_running": ("Requests at once, peak", _count),
    "mean_batch": ("Batch size, mean", _tenths),
    "preemptions": ("Preemptions", _count),
    "steps": ("Steps", _count),
    "median_step_seconds": ("Step latency, median", lambda s: f"{1000 * s:,.1f} ms"),
    "p99_step_seconds": ("Step latency, 99th percentile", lambda s: f"{1000 * s:,.1f} ms"),
    "median_first_token_seconds": ("First token, median", "{:,.2f} s".format),
    "max_first_token_seconds": ("First token, slowest", "{:,.2f} s".format),
    "generate_seconds": ("Total time", "{:,.2f} s".format),
    "tokens_per_second": ("Tokens a second", _count),
}
RATE_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "normalized_latency": ("Normalized latency", lambda s: f"{1000 * s:,.1f} ms"),
    "ttft_p50": ("TTFT p50", "{:,.2f} s".format),
    "ttft_p99": ("TTFT p99", "{:,.2f} s".format),
    "tokens_per_second": ("Tokens/s", _count),
    "peak_running": ("Peak batch", _count),
    "preemptions": ("Preemptions", _count),
}
_LINES: dict[str, dict[str, Any]] = {  # one colour and one line style for each decoder
    "naive": {"color": plots.RED, "linestyle": "--"},
    "reserved": {"color": plots.RED, "linestyle": "--"},
    "paged": {"color": plots.BLUE, "linestyle": "-"},
    "int8": {"color": "black", "linestyle": ":"},
    "vattention": {"color": plots.GREEN, "linestyle": "-."},
}


def decoders(run: Run) -> dict[str, Decoder]:
    """Each with its own unanswered copy of the requests. They share the weights and the budget."""
    chosen: dict[str, Decoder] = {
        "naive": (replace(run.again(), paged=False), waves.generate),
        "paged": (run.again(), paged.generate),
    }
    for name in sorted(set(run.options.include)):  # vattention, which may run out, goes last
        lesson = importlib.import_module(f"paged_llama.extras.{name}")
        chosen[name] = (lesson.adapt(run), lesson.generate)
    return chosen


def warm_up(run: Run, generate: driver.Generate) -> None:
    """Two steps off the clock, so that whoever goes first does not pay for everyone's start-up."""
    trial = run.again()
    trial.requests = [request for request in trial.requests if not request.error][:1]
    for request in trial.requests:
        request.prompt = request.prompt[:WARM_UP_TOKENS]
        request.max_tokens = min(2, request.max_tokens)
    driver.drive(trial, generate, progress=False)
    free_cache(trial)


def free_cache(run: Run) -> None:
    """Each decoder has the whole budget, so one's cache must go before the next one's comes."""
    run.blocks = None  # its copy-on-write hook keeps the pool alive
    torch.cuda.empty_cache()


def draw(title: str, by_name: dict[str, Trace]) -> "plots.Figure":
    figure = plots.new_figure(11, 6.4)
    figure.suptitle(title)
    held, used, batch, latency, first, speed = figure.subplots(2, 3).flat
    used.sharey(held)  # the gap between these two panels is the waste
    for name, trace in by_name.items():
        line = _LINES[name] | {"label": name}
        over_time = {
            held: [size / 1e6 for size in trace.held_bytes],
            used: [size / 1e6 for size in trace.used_bytes],
            batch: [float(count) for count in trace.batch],
        }
        for axes, values in over_time.items():  # a step's value holds from its start to its end
            if values:
                axes.step([0, *trace.seconds], [values[0], *values], where="pre", **line)
        # Sorted, since over time the spikes of the prefill steps would hide all the rest.
        milliseconds = sorted(1000 * seconds for seconds in trace.step_seconds)
        for axes, values in (latency, milliseconds), (first, trace.waits):
            shares = [100 * rank / len(values) for rank in range(1, len(values) + 1)]
            if values:
                axes.step([values[0], *values], [0, *shares], where="post", **line)
        speed.bar_label(speed.bar(name, trace.tokens_per_second, color=line["color"]), fmt="%.0f")

    for axes, name in (held, "Memory set aside"), (used, "Memory used"):
        axes.set(title=name, xlabel="Time (s)", ylabel="KV cache (MB, log scale)", yscale="log")
    batch.set(title="Batch size", xlabel="Time (s)", ylabel="Requests", ylim=(0, None))
    latency.set(title="Step latency", xlabel="Latency (ms, log scale)", xscale="log")
    latency.set(ylabel="Steps at most this slow (%)")
    first.set(title="Time to first token", xlabel="Time (s)", xlim=(0, None))
    first.set(ylabel="Requests with a first token (%)")
    speed.set(title="Throughput", xlabel="Decoder", ylabel="Output tokens a second")
    speed.margins(y=0.1)
    figure.legend(*held.get_legend_handles_labels(), loc="outside lower center", ncols=len(by_name))
    return figure


def draw_rates(title: str, results: rates.Results, rows: int) -> "plots.Figure":
    """As the paper's Figure 12: the further right a line stays low, the more load it can take."""
    figure = plots.new_figure(9, 4)
    figure.suptitle(f"Latency under load: {title}")
    latency, first = figure.subplots(1, 2)
    labels = {"reserved": f"reserved: a whole context each, so {rows:,} at once", "paged": "paged"}
    for name, label in labels.items():
        points = {rate: each[name] for rate, each in results.items() if name in each}
        line = _LINES[name] | {"label": label, "marker": "o" if name == "paged" else "s"}
        for axes, key, scale in (latency, "normalized_latency", 1000), (first, "ttft_p50", 1):
            axes.plot(list(points), [scale * point[key] for point in points.values()], **line)
    latency.set(title="Normalized latency, mean", ylabel="Milliseconds for each output token")
    first.set(title="Time to first token, median", ylabel="Seconds")
    for axes in (latency, first):
        axes.set(xlabel="Request rate (requests a second)", xlim=(0, None), ylim=(0, None))
        axes.grid(color=plots.GREY)
    figure.legend(*latency.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


def deliver(run: Run, rows: list[list[str]], figure: Draw | None, **results: object) -> None:
    """The results as JSON or the rows as a table, and the figure: None if nothing finished."""
    if run.options.json:
        sizes = {"kv_memory": run.kv_memory, "max_seq_len": run.max_seq_len}
        sizes |= {"block_size": run.block_size, "num_blocks": run.num_blocks}
        report.deliver(json.dumps({"config": report.as_json(run)["config"] | sizes, **results}))
    elif figure:
        report.deliver(report.table(rows))
    if run.options.plot and figure:
        requests = report.counted(len(run.requests), "request")
        title = f"{requests} in {format_size(run.kv_memory)} of KV cache"
        plots.save(figure(title), run.options.plot)


def show(run: Run, runs: dict[str, Run], recorded: dict[str, Trace]) -> None:
    results: dict[str, Any] = {}
    for name, trace in recorded.items():
        results[name] = traces.summarize(runs[name], trace, baseline=recorded["naive"])
        results[name] |= {"errors": [r.error for r in runs[name].requests], "trace": asdict(trace)}
    rows = [["", *results]]
    for key, (label, as_text) in ROWS.items():
        rows.append([label, *(as_text(figures[key]) for figures in results.values())])
    figure = (lambda title: draw(title, recorded)) if recorded else None
    deliver(run, rows, figure, decoders=results)


def show_rates(run: Run, results: rates.Results) -> None:
    rows = [["Requests/s", "Decoder", *(label for label, _ in RATE_COLUMNS.values())]]
    for rate, by_decoder in results.items():
        for name, figures in by_decoder.items():
            cells = (as_text(figures[key]) for key, (_, as_text) in RATE_COLUMNS.items())
            rows.append([f"{rate:g}", name, *cells])
    figure = partial(draw_rates, results=results, rows=waves.rows_that_fit(run))
    listed = [{"rate": rate, "decoders": each} for rate, each in results.items()]
    deliver(run, rows, figure if results else None, decoders={}, rates=listed)


def all_at_once(run: Run) -> list[Run]:
    chosen = decoders(run)
    runs = {name: own for name, (own, _) in chosen.items()}
    recorded: dict[str, Trace] = {}
    for decoder in chosen.values():  # all of them now, so that one that cannot run says so early
        warm_up(*decoder)
    try:
        for name, (own, generate) in chosen.items():
            recorded[name] = traces.record(name, own, generate)
            free_cache(own)
    except OutOfMemory as error:
        raise OutOfMemory(f"{name}: {error}") from error
    finally:  # however it ends, show the decoders that finished
        show(run, runs, recorded)
    return list(runs.values())


def at_rates(run: Run, wanted: list[float]) -> list[Run]:
    """The decoders take turns at each rate, so that a machine whose speed drifts slows both."""
    chosen = {"reserved": rates.reserving(run), "paged": run}
    results: rates.Results = {}
    warm_up(run, paged.generate)
    try:
        for rate in sorted(set(wanted)):
            runs = {name: own.again() for name, own in chosen.items()}
            for name, own in runs.items():
                results.setdefault(rate, {})[name] = rates.measure(own, rate)
                free_cache(own)
    finally:
        show_rates(run, results)
    return list(runs.values())


def main(options: Options) -> int:
    plots.check_path(options.plot)
    run = prepare(options)
    if not options.json:
        print(report.header(run), flush=True)
    wanted = getattr(options, "rate", None)  # which the first release's Options lacks
    runs = at_rates(run, wanted) if wanted else all_at_once(run)
    refused = {n: r.error for own in runs for n, r in enumerate(own.requests, 1) if r.error}
    for number, reason in refused.items():
        note(f"request {number} is refused: {reason}")
    return int(bool(refused))
