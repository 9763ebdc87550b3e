"""Where does the KV cache go, and what if? The PagedAttention paper's experiments, with no model.

Memory use depends only on how long prompts and answers are, so real lengths and the real scheduler
are enough to measure it. A contiguous cache loses memory in three ways: slots reserved for tokens
still to come, slots that are never used because the answer ends early, and external fragmentation
in the allocator. Even an oracle that knows every answer's length escapes only the second. Paging
confines the first two to each request's last block, and pays for it with preemptions.

    python -m paged_llama simulate --plot memory.png
"""

import json

from paged_llama.base.terminal import printable
from paged_llama.cli.output import deliver, table
from paged_llama.tools import plots
from paged_llama.tools.simulate import SimulateOptions, experiment
from paged_llama.tools.simulate.experiment import Results, Timed
from paged_llama.tools.simulate.meter import Load, pairs
from paged_llama.tools.simulate.setup import Setup

_SIZES = "model weight_bytes kv_bytes_per_token kv_memory slots context block_size"  # of a Setup
SHARES = ("token_fraction", "reserved_fraction", "never_used_fraction", "external_fraction")
_HEADING = ["Tokens", "Reserved", "Never used", "External", "Mean batch"]


def main(options: SimulateOptions) -> int:
    plots.check_path(options.plot)
    setup = Setup(options)
    fields: dict[str, object] = {
        "preset": None if options.model else options.preset or "opt-13b",
        **{name: getattr(setup, name) for name in _SIZES.split()},
        "watermark": options.watermark,
        "victim": options.victim,
        "max_batch_tokens": options.budgets[0] if options.budgets else None,
        "bytes_per_second": setup.roofline.bandwidth,
        "operations_per_second": setup.roofline.peak,
        "published": setup.preset.published if setup.preset else {},
        "published_rate_ratios": setup.rate_ratios,
    }
    results, chat_tokens, parts = None, options.chat_tokens, []
    if chat_tokens is None:
        results = experiment.run(options, setup)
        chat_tokens = round(results.mean_prompt_tokens + results.mean_output_tokens)
        fields |= vars(results)
        parts.append(printout(setup, results))
    fields["capacity"] = setup.capacity(chat_tokens)
    if options.changes_the_pool or results is None:
        lines = "".join(f"\n  {name:<8}  {text}" for name, text in setup.working.items())
        parts.insert(0, f"How many chats of {chat_tokens:,} tokens fit with {setup.model}?{lines}")
    deliver(json.dumps(fields, default=vars) if options.json else printable("\n\n".join(parts)))
    if options.plot and results:
        from paged_llama.tools.simulate.plot import draw  # matplotlib is slow to import

        plots.save(draw(setup, results), options.plot)
    return 0


def printout(setup: Setup, results: Results) -> str:
    title = (
        f"{setup.title}: {setup.slots:,} slots, context {setup.context:,}\n"
        f"{results.requests:,} requests, on average {results.mean_prompt_tokens:,.0f} tokens in "
        f"and {results.mean_output_tokens:,.0f} out"
    )
    if results.rates:
        parts = [_steps(setup, results), *map(_latency, results.rates), _highest(setup, results)]
    else:
        parts = [_memory(setup, results), _price(results)]
    if len(results.sweep) > 1:
        parts.append(_sweep(results))
    bandwidth, peak = setup.roofline.bandwidth / 1e9, setup.roofline.peak / 1e12
    model = f"max(bytes / {bandwidth:,g} GB/s, operations / {peak:,g} TFLOP/s)"
    return "\n\n".join([title, *filter(None, parts), f"Modelled: a step takes {model}."])


def _shares(name: str, figures: dict[str, float]) -> list[str]:
    shares = [f"{figures[key]:.1%}" if key in figures else "" for key in SHARES]
    return [name, *shares, f"{figures['mean_running']:.1f}"]


def _memory(setup: Setup, results: Results) -> str:
    preset, rows, notes = setup.preset, [["Share of the pool", *_HEADING]], []
    for policy, usage in results.policies.items():
        remark = {"max": " (naive)", "paged": f" (blocks of {setup.block_size})"}.get(policy, "")
        rows.append(_shares(policy.title() + remark, vars(usage)))
        if policy == "max" and (longer := results.max_at_published_mean):
            rows.append(_shares("  longer answers *", vars(longer)))
        if preset and policy in preset.published:
            rows.append(_shares("  published", preset.published[policy]))
        if policy == "oracle":
            rows.append(_shares("  exact first fit", vars(results.oracle_first_fit)))
            notes.append(
                f"Oracle's external share: {usage.rounding_fraction:.1%} is the buddy allocator's "
                f"rounding and {usage.gap_fraction:.1%} is gaps."
            )
    if preset:
        notes.append(f"Published: {preset.source}; blocks of {preset.block_size}.")
    if preset and results.max_at_published_mean:
        notes.append(f"* Our answers, scaled to the paper's mean of {preset.mean_answer} tokens.")
    return "\n".join([table(rows), *notes])


def _price(results: Results) -> str:
    rows = [["The price", "Steps", "Preemptions", "Computed / needed", "Requests/s (modelled)"]]
    for name, usage in results.policies.items():
        counts = f"{usage.steps:,}", f"{usage.preemptions:,}", f"{usage.computed_ratio:.2f}"
        rows.append([name.title(), *counts, f"{usage.requests_per_second:.2f}"])
    return table(rows)


def _sweep(results: Results) -> str:
    rows = [["Block size", *_HEADING, "Lookups"]]
    for size, usage in results.sweep.items():
        rows.append([*_shares(str(size), vars(usage)), f"{usage.mean_lookups:,.0f}"])
    return f"{table(rows)}\nLookups: the block table entries that each layer follows in a step."


def _steps(setup: Setup, results: Results) -> str:
    """Why a larger batch is nearly free, and a long prompt is not."""
    usage, prompt = results.policies["paged"], min(1024, setup.context - 1)
    each = round(usage.token_fraction * setup.slots / usage.mean_running)
    batches = sorted({1, *(round(u.mean_running) for u in results.policies.values())})
    loads = {f"Decode {n:,} x {each:,} cached": Load(n, n, n * each, n * each) for n in batches}
    loads[f"Prefill {prompt:,} tokens"] = Load(1, prompt, prompt, pairs(0, prompt))
    rows = [["One step (modelled)", "Reading (ms)", "Arithmetic (ms)", "Bound by"]]
    for name, load in loads.items():
        reading = 1000 * setup.roofline.reading_seconds(load)
        arithmetic = 1000 * setup.roofline.arithmetic_seconds(load)
        bound = "memory" if reading > arithmetic else "arithmetic"
        rows.append([name, f"{reading:,.1f}", f"{arithmetic:,.1f}", bound])
    return table(rows)


def _latency(timed: Timed) -> str:
    runs = {name.title(): latency for name, latency in timed.policies.items()}
    if timed.budgets:
        del runs["Paged"]
        runs |= {f"Paged, budget {n:,}": latency for n, latency in timed.budgets.items()}
    rows = [["Policy", "Per token", "TTFT p50", "TTFT p99", "Longest gap", "Preemptions"]]
    for name, run in runs.items():
        seconds = run.normalized_latency, run.ttft_p50, run.ttft_p99, run.longest_gap
        rows.append([name, *(f"{1000 * each:,.0f}" for each in seconds), f"{run.preemptions:,}"])
    return f"Latency in ms (modelled), with {timed.title}\n{table(rows)}"


def _highest(setup: Setup, results: Results) -> str:
    if len(results.rates[0].budgets) > 1 or not results.policies["paged"].pool_filled:
        return ""
    rows = [["Highest rate (modelled)", "Requests/s", "Paged sustains", "The paper's Figure 12"]]
    for name, usage in results.policies.items():
        gain = "" if name == "paged" else f"{results.gain_over(name):.1f}x"
        known = "{:g} to {:g}x".format(*ratios) if (ratios := setup.rate_ratios.get(name)) else ""
        rows.append([name.title(), f"{usage.requests_per_second:.2f}", gain, known])
    return table(rows if setup.rate_ratios else [row[:-1] for row in rows])
