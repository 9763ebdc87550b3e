"""The `simulate` command: the PagedAttention paper's experiments on memory, with no model.

Memory use depends only on how long prompts and answers are, so real lengths and the real scheduler
are enough to measure it. A contiguous cache loses memory in three ways: slots reserved for tokens
still to come, slots that are never used because the answer ends early, and external fragmentation
in the allocator. Even an oracle that knows every answer's length avoids only the never-used
slots. Paging confines all waste to each request's last block, at the cost of preemptions.

    python -m paged_llama simulate --plot memory.png
"""

import argparse
import json
from dataclasses import asdict
from statistics import fmean

from paged_llama.base.errors import BadInput
from paged_llama.base.terminal import printable
from paged_llama.cli.files import check_output
from paged_llama.cli.output import deliver
from paged_llama.cli.schedulers import load_scheduler
from paged_llama.tools import plots
from paged_llama.tools.simulate import scripts, tables, workload
from paged_llama.tools.simulate.arithmetic import show_arithmetic
from paged_llama.tools.simulate.capacity import Capacity, chats_that_fit
from paged_llama.tools.simulate.contiguous import CONTIGUOUS
from paged_llama.tools.simulate.experiment import Experiment, Schedulers
from paged_llama.tools.simulate.settings import Settings, settings_from
from paged_llama.tools.simulate.setup import Setup, build_setup

SCRIPT_REQUESTS = 49  # the default N for --scripts: as many requests as the demo runs


def main(args: argparse.Namespace) -> int:
    settings = settings_from(args)
    if settings.chat_tokens:
        report_capacity(settings, settings.chat_tokens)
    elif settings.scripts:
        report_scripts(settings)
    else:
        report_experiment(settings)
    return 0


def report_capacity(settings: Settings, chat_tokens: int) -> None:
    """--chat-tokens: calculate how many chats of that length fit."""
    setup = build_setup(settings, chat_tokens)
    capacity = capacity_of(setup, chat_tokens)
    print_report(
        settings, setup_fields(settings, setup, capacity), show_arithmetic(setup, capacity)
    )


def report_scripts(settings: Settings) -> None:
    """--scripts: predict what the naive and paged scripts would print."""
    count = settings.count or SCRIPT_REQUESTS
    rows = workload.read_rows(settings, count)
    setup = build_setup(settings, workload.longest_request(rows))
    lengths = workload.first_requests(workload.fit_rows(rows, settings, setup), count)
    forecast = scripts.forecast(settings, setup, lengths)

    mean_prompt = fmean(prompt for prompt, _ in lengths)
    mean_answer = fmean(answer for _, answer in lengths)
    fields = setup_fields(settings, setup, capacity_of(setup, mean_prompt + mean_answer))
    fields |= {"requests": count, "scripts": asdict(forecast)}
    parts = [
        tables.heading(setup, count, mean_prompt, mean_answer),
        scripts.show_forecast(forecast, setup, count),
        tables.time_model(setup),
    ]
    print_report(settings, fields, "\n\n".join(parts))


def report_experiment(settings: Settings) -> None:
    """The default: run every policy on the same requests, and compare them."""
    plots.check_path(settings.plot)
    check_output("--plot", settings.plot, inputs=[settings.lengths])
    schedulers = load_schedulers(settings.schedulers)
    rows = workload.read_rows(settings, settings.count)
    setup = build_setup(settings, workload.longest_request(rows))
    rows = workload.fit_rows(rows, settings, setup)
    results = Experiment(settings, setup, rows, schedulers).run()

    capacity = capacity_of(setup, results.mean_prompt_tokens + results.mean_output_tokens)
    text = tables.show_results(setup, results)
    if settings.changes_the_pool:
        text = f"{show_arithmetic(setup, capacity)}\n\n{text}"
    print_report(settings, setup_fields(settings, setup, capacity) | asdict(results), text)
    if settings.plot:
        from paged_llama.tools.simulate.plot import draw  # matplotlib is slow to import

        plots.save(draw(setup, results), settings.plot)


def load_schedulers(specs: list[str]) -> Schedulers:
    """Import each --scheduler. A class's name labels its results, so the name must be unique."""
    schedulers: Schedulers = {}
    for spec in specs:
        scheduler_cls = load_scheduler(spec)
        name = scheduler_cls.__name__
        if name in schedulers or name.lower() in (*CONTIGUOUS, "paged"):
            raise BadInput(f"--scheduler {spec}: another policy is already called {name}")
        schedulers[name] = scheduler_cls
    return schedulers


def capacity_of(setup: Setup, chat_tokens: float) -> Capacity:
    chat_tokens = round(chat_tokens)
    return chats_that_fit(setup.config, setup.slots, setup.context, setup.block_size, chat_tokens)


def setup_fields(settings: Settings, setup: Setup, capacity: Capacity) -> dict[str, object]:
    """The fields of the --json output that all three reports have."""
    gpu_budget = setup.gpu_budget
    return {
        "preset": settings.preset_name,
        "model": setup.model,
        "weight_bytes": setup.weights.size if setup.weights else None,
        "gpu_memory": setup.gpu_memory,
        "gpu_memory_utilization": gpu_budget.utilization if gpu_budget else None,
        "kept_back_bytes": gpu_budget.kept_back if gpu_budget else None,
        "kv_bytes_per_token": setup.kv_bytes_per_token,
        "kv_memory": setup.kv_memory,
        "slots": setup.slots,
        "context": setup.context,
        "block_size": setup.block_size,
        "watermark": settings.watermark,
        "victim": settings.victim,
        "prefix_cache": settings.prefix_cache,
        "max_batch_tokens": settings.max_batch_tokens,
        "bytes_per_second": setup.roofline.bandwidth,
        "operations_per_second": setup.roofline.peak,
        "published": setup.preset.published if setup.preset else {},
        "published_rate_ratios": setup.rate_ratios,
        "capacity": asdict(capacity),
    }


def print_report(settings: Settings, fields: dict[str, object], text: str) -> None:
    deliver(json.dumps(fields) if settings.json else printable(text))
