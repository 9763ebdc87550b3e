"""Formats the `Results` of experiment.py as the tables that `simulate` prints."""

from dataclasses import asdict

from paged_llama.base.units import counted
from paged_llama.cli.output import table
from paged_llama.tools.simulate.experiment import LatencyRun, Results, label
from paged_llama.tools.simulate.meter import Latency
from paged_llama.tools.simulate.presets import RateRatios
from paged_llama.tools.simulate.roofline import decode_load, prefill_load
from paged_llama.tools.simulate.setup import Setup

SHARES = {  # field of Usage -> heading
    "token_fraction": "Tokens",
    "reserved_fraction": "Reserved",
    "never_used_fraction": "Never used",
    "external_fraction": "External",
    "free_fraction": "Free",
}


def show_results(setup: Setup, results: Results) -> str:
    mean_prompt = results.mean_prompt_tokens
    mean_answer = results.mean_output_tokens
    parts = [heading(setup, results.requests, mean_prompt, mean_answer)]
    if results.rates:
        parts.append(_show_step_times(setup, results))
        for run in results.rates:
            parts.append(_show_latencies(run, results))
        comparing_budgets = len(results.rates[0].budgets) > 1
        if results.highest_rate("paged") and not comparing_budgets:
            parts.append(_show_highest_rates(results, setup.rate_ratios))
    else:
        parts.append(_show_memory(setup, results))
        parts.append(_show_work(results))
    if len(results.sweep) > 1:
        parts.append(_show_block_sizes(results))
    parts.append(time_model(setup))
    return "\n\n".join(parts)


def heading(setup: Setup, requests: int, mean_prompt: float, mean_answer: float) -> str:
    return (
        f"{setup.title}: {setup.slots:,} slots, context {setup.context:,}\n"
        f"{counted(requests, 'request')}, on average {mean_prompt:,.0f} tokens in "
        f"and {mean_answer:,.0f} out"
    )


def time_model(setup: Setup) -> str:
    """The closing line, which says how times were estimated."""
    reading = f"bytes / {setup.roofline.bandwidth / 1e9:,g} GB/s"
    arithmetic = f"operations / {setup.roofline.peak / 1e12:,g} TFLOP/s"
    return f"Modelled: a step takes max({reading}, {arithmetic})."


# ---- With every request queued at the start ------------------------------------------------------


def _shares_table(
    first_heading: str, figures: list[tuple[str, dict[str, float]]]
) -> list[list[str]]:
    """A row for each (name, fields of a Usage). Published figures have only some of the fields."""
    columns = dict(SHARES)
    if not any(fields.get("free_fraction") for _, fields in figures):
        del columns["free_fraction"]  # under a steady load, unallocated slots count as external
    rows = [[first_heading, *columns.values(), "Mean batch"]]
    for name, fields in figures:
        shares = [f"{fields[share]:.1%}" if share in fields else "" for share in columns]
        rows.append([name, *shares, f"{fields['mean_running']:.1f}"])
    return rows


def _show_memory(setup: Setup, results: Results) -> str:
    preset = setup.preset
    remarks = {"max": " (naive)", "paged": f" (blocks of {setup.block_size})"}
    figures = []
    for policy, usage in results.policies.items():
        figures.append((label(policy) + remarks.get(policy, ""), asdict(usage)))
        if policy == "max" and results.max_at_published_mean:
            figures.append(("  longer answers *", asdict(results.max_at_published_mean)))
        if preset and policy in preset.published:
            figures.append(("  published", preset.published[policy]))
        if policy == "oracle":
            figures.append(("  exact first fit", asdict(results.oracle_first_fit)))

    lines = [table(_shares_table("Share of the pool", figures))]
    if "oracle" in results.policies:
        oracle = results.policies["oracle"]
        lines.append(
            f"Oracle's external share: {oracle.rounding_fraction:.1%} is the buddy allocator's "
            f"rounding and {oracle.gap_fraction:.1%} is gaps."
        )
    if preset:
        lines.append(f"Published: {preset.source}; blocks of {preset.block_size}.")
    if preset and results.max_at_published_mean:
        lines.append(f"* Our answers, scaled to the paper's mean of {preset.mean_answer} tokens.")
    return "\n".join(lines)


def _show_work(results: Results) -> str:
    rows = [["Work done", "Steps", "Preemptions", "Computed / needed", "Requests/s (modelled)"]]
    for policy, usage in results.policies.items():
        rows.append(
            [
                label(policy),
                f"{usage.steps:,}",
                f"{usage.preemptions:,}",
                f"{usage.computed_ratio:.2f}",
                f"{usage.requests_per_second:.2f}",
            ]
        )
    return table(rows)


def _show_block_sizes(results: Results) -> str:
    figures = [(str(size), asdict(usage)) for size, usage in results.sweep.items()]
    headings, *rows = _shares_table("Block size", figures)
    headings.append("Lookups")
    for row, usage in zip(rows, results.sweep.values(), strict=True):
        row.append(f"{usage.mean_lookups:,.0f}")
    legend = "Lookups: the block table entries that each layer follows in a step."
    return f"{table([headings, *rows])}\n{legend}"


# ---- With requests that arrive over time ---------------------------------------------------------


def _show_step_times(setup: Setup, results: Results) -> str:
    """Step times, which show that a larger batch adds little time and a long prompt adds much."""
    paged = results.policies["paged"]
    mean_length = round(paged.token_fraction * setup.slots / paged.mean_running)
    batch_sizes = {1} | {round(usage.mean_running) for usage in results.policies.values()}
    loads = {}
    for batch in sorted(batch_sizes):
        loads[f"Decode {batch:,} x {mean_length:,} cached"] = decode_load(
            batch, batch * mean_length
        )
    prompt = min(1024, setup.context - 1)
    loads[f"Prefill {prompt:,} tokens"] = prefill_load(computed=0, new=prompt)

    rows = [["One step (modelled)", "Reading (ms)", "Arithmetic (ms)", "Bound by"]]
    for name, load in loads.items():
        reading = 1000 * setup.roofline.reading_seconds(load)
        arithmetic = 1000 * setup.roofline.arithmetic_seconds(load)
        bound = "memory" if reading > arithmetic else "arithmetic"
        rows.append([name, f"{reading:,.1f}", f"{arithmetic:,.1f}", bound])
    return table(rows)


def _show_latencies(run: LatencyRun, results: Results) -> str:
    rows = [["Policy", "Per token", "TTFT p50", "TTFT p99", "Longest gap", "Preemptions"]]
    overloaded = []
    for policy, latency in run.policies.items():
        if policy == "paged" and run.budgets:
            for budget, with_budget in run.budgets.items():
                rows.append(_latency_row(f"Paged, budget {budget:,}", with_budget))
        else:
            rows.append(_latency_row(label(policy), latency))
        highest = results.highest_rate(policy)
        if run.rate and highest and run.rate > highest:
            overloaded.append(label(policy))

    lines = [f"Latency in ms (modelled), with {run.title}", table(rows)]
    # The highest rate is measured for the first token budget only, and differs for the others.
    if overloaded and len(run.budgets) <= 1:
        lines.append(f"Overloaded, so more requests would wait longer: {', '.join(overloaded)}.")
    return "\n".join(lines)


def _latency_row(name: str, latency: Latency) -> list[str]:
    times = [latency.normalized_latency, latency.ttft_p50, latency.ttft_p99, latency.longest_gap]
    return [name, *(f"{1000 * seconds:,.0f}" for seconds in times), f"{latency.preemptions:,}"]


def _show_highest_rates(results: Results, rate_ratios: RateRatios) -> str:
    rows = [["Highest rate (modelled)", "Requests/s", "Paged sustains", "The paper's Figure 12"]]
    for policy, usage in results.policies.items():
        gain = "" if policy == "paged" else f"{results.gain_over(policy):.1f}x"
        published = ""
        if policy in rate_ratios:
            least, most = rate_ratios[policy]
            published = f"{least:g} to {most:g}x"
        rows.append([label(policy), f"{usage.requests_per_second:.2f}", gain, published])
    if not rate_ratios:
        rows = [row[:-1] for row in rows]  # drop the paper's column
    return table(rows)
