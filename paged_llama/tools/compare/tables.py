"""The results as text tables. docs/compare.md says what each metric means."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from paged_llama.base.units import format_size
from paged_llama.cli.output import table
from paged_llama.tools.compare.traces import Metrics


@dataclass(frozen=True)
class Metric:
    """How a table shows one entry of a decoder's Metrics."""

    key: str
    label: str
    format: Callable[[float], str] = "{:,.0f}".format

    def cell(self, metrics: Metrics) -> str:
        return self.format(metrics[self.key])


def _seconds(seconds: float) -> str:
    return f"{seconds:,.2f} s"


def _milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:,.1f} ms"


FRAGMENTED = Metric("fragmented_fraction", "Fragmented", "{:.1%}".format)
PREEMPTIONS = Metric("preemptions", "Preemptions")
STEPS = Metric("steps", "Steps")
THROUGHPUT = Metric("tokens_per_second", "Throughput", "{:,.0f} tokens/s".format)

# FULL is the default table, BRIEF is for --brief and --sweep, and LATENCY is for --rate.
FULL = [
    Metric("answered", "Requests answered"),
    Metric("same_as_naive", "  with the naive decoder's tokens"),
    Metric("kv_bytes_per_token", "Bytes per token"),
    Metric("peak_held_bytes", "Memory set aside, peak", format_size),
    Metric("mean_held_bytes", "Memory set aside, mean", format_size),
    Metric("mean_used_bytes", "Memory used, mean", format_size),
    FRAGMENTED,
    Metric("peak_running", "Requests at once, peak"),
    Metric("mean_batch", "Batch size, mean", "{:,.1f}".format),
    PREEMPTIONS,
    Metric("recomputed_tokens", "Tokens recomputed"),
    Metric("cached_prompt_tokens", "Prompt tokens reused"),
    STEPS,
    Metric("median_step_seconds", "Step latency, median", _milliseconds),
    Metric("p99_step_seconds", "Step latency, 99th percentile", _milliseconds),
    Metric("median_first_token_seconds", "First token, median", _seconds),
    Metric("max_first_token_seconds", "First token, slowest", _seconds),
    Metric("generate_seconds", "Total time", _seconds),
    Metric("tokens_per_second", "Throughput, tokens/s"),
]
BRIEF = [
    FRAGMENTED,
    Metric("mean_batch", "Mean batch", "{:,.1f}".format),
    STEPS,
    PREEMPTIONS,
    THROUGHPUT,
]
LATENCY = [
    Metric("normalized_latency", "Normalized latency", _milliseconds),
    Metric("ttft_p50", "TTFT p50", _seconds),
    Metric("ttft_p99", "TTFT p99", _seconds),
    Metric("tokens_per_second", "Tokens/s"),
    Metric("peak_running", "Peak batch"),
    PREEMPTIONS,
]


def by_metric(decoders: dict[str, Metrics]) -> str:
    """A column for each decoder, and a row for every metric."""
    rows = [["", *decoders]]
    for metric in FULL:
        rows.append([metric.label, *(metric.cell(metrics) for metrics in decoders.values())])
    return table(rows)


def by_decoder(
    heading: str, results: Mapping[str, dict[str, Metrics]], columns: list[Metric]
) -> str:
    """A row for each decoder at each point of an experiment, such as a rate."""
    rows = [[heading, "Decoder", *(column.label for column in columns)]]
    for point, decoders in results.items():
        for name, metrics in decoders.items():
            rows.append([point, name, *(column.cell(metrics) for column in columns)])
    return table(rows)
