"""A run's results, as the printout and as JSON. docs/reference.md explains each line and field."""

import json
import math
from typing import Any

import torch

from paged_llama.base.terminal import printable, shorten
from paged_llama.base.units import counted, format_size
from paged_llama.cli import signals
from paged_llama.cli.output import deliver
from paged_llama.kernels.backends import DEFAULT_BLOCK_SIZE
from paged_llama.request import Output, Request
from paged_llama.run import Run

WIDTH = 80
JSON = dict[str, Any]


def show(run: Run) -> None:
    """Print the results, as JSON with --json and otherwise as text."""
    with signals.deferred():
        if run.options.json:
            deliver(json.dumps(as_json(run)))
        else:
            deliver("\n".join(answers(run) + summary(run)))


# ---- The printout ------------------------------------------------------------------------------


def header(run: Run) -> str:
    """One line, printed before the run: the model, device, dtype, kernel and cache size."""
    precision = _dtype_name(run)
    if run.options.quantization:
        precision += f", {run.options.quantization} weights"
    cache = f"{format_size(_cache_bytes(run))} KV cache"
    if run.paged:
        cache += f" ({run.num_blocks:,} blocks of {run.block_size:,})"
    parts = [run.options.model, str(run.device), precision, f"{run.attention} attention", cache]
    return printable(" | ".join(parts))


def answers(run: Run) -> list[str]:
    """Each request's prompt and answers. --show leaves out answers, but never a refusal."""
    left_to_show = len(run.requests) if run.options.show is None else run.options.show
    lines = []
    for number, request in enumerate(run.requests, 1):
        outputs = _outputs(request) if left_to_show > 0 else []
        if outputs:
            left_to_show -= 1
        elif not request.error:
            continue
        lines.append(f"[{number}] {shorten(request.text, WIDTH - 8)}")
        lines += _answer_lines(run, request, outputs)
        lines.append("-" * WIDTH)
    return lines


def _answer_lines(run: Run, request: Request, outputs: list[Output]) -> list[str]:
    lines = []
    if request.error and request.outputs:
        lines.append(f"Only {len(request.outputs):,} of {request.samples:,}: {request.error}")
    elif request.error:
        lines.append(f"Refused: {request.error}")
    for number, output in enumerate(outputs, 1):
        if output.score is not None:
            lines.append(f"(beam {number}, score {output.score:.3f})")
        elif request.samples > 1:
            lines.append(f"(sample {number})")
        lines.append(printable(run.text_of(output)))
    return lines


def summary(run: Run) -> list[str]:
    """The lines after the answers. Those about blocks are left out for the naive script."""
    lines = [_answered_line(run)]
    # Throughput counts only finished answers, so an interrupted run's figure would be too low.
    if not _was_cut_short(run):
        lines.append(_throughput_line(run))
    if run.blocks and run.stats.computed:
        lines.append(_work_line(run))
    if run.blocks:
        lines.append(_sharing_line(run))
    lines += run.stats.remarks
    lines.append(_fragmentation_line(run))
    if run.blocks and run.kernel.block_multiple > DEFAULT_BLOCK_SIZE and output_tokens(run):
        lines.append(_large_blocks_line(run))
    return lines


def _was_cut_short(run: Run) -> bool:
    """Whether any request was neither finished nor refused outright."""
    for request in run.requests:
        refused = request.error and not request.outputs
        if not request.finished and not refused:
            return True
    return False


def _answered_line(run: Run) -> str:
    answered = sum(1 for request in run.requests if request.finished)
    asked = counted(len(run.requests), "request")
    line = f"Answered: {answered:,} of {asked}, {run.stats.peak_running:,} at once"
    if run.blocks:
        line += f", {counted(run.stats.preemptions, 'preemption')}"
    return line


def _throughput_line(run: Run) -> str:
    tokens = output_tokens(run)
    seconds = run.stats.seconds
    rate = tokens / seconds if seconds > 0 else 0
    return f"Throughput: {counted(tokens, 'token')} in {seconds:.1f} s, {rate:,.0f} tokens/s"


def _work_line(run: Run) -> str:
    stats = run.stats
    return (
        f"Work: {counted(stats.steps, 'step')}, {counted(stats.computed, 'token')} computed, "
        f"{stats.recomputed:,} of them recomputed ({stats.computed_ratio:.2f}x)"
    )


def _sharing_line(run: Run) -> str:
    saved = format_size(mean_bytes(run, run.stats.total_saved))
    return (
        f"Sharing: {_cached_prompt_tokens(run):,} prompt tokens reused, {saved} saved "
        f"({run.stats.saved_fraction:.1%}), {counted(_copied_blocks(run), 'block')} copied"
    )


def _fragmentation_line(run: Run) -> str:
    """The allocated but empty KV cache memory, as a mean over the steps."""
    empty = mean_bytes(run, run.stats.total_empty)
    held = mean_bytes(run, run.stats.total_held)
    line = (
        f"Fragmented Memory: {format_size(empty)} ({run.stats.fragmented_fraction:.1%}) "
        f"of the {format_size(held)} set aside, "
        f"{empty / run.kv_memory:.1%} of the {format_size(run.kv_memory)} budget"
    )
    if run.device.type == "cuda":
        gpu_memory = torch.cuda.get_device_properties(run.device).total_memory
        line += f", {empty / gpu_memory:.2%} of the GPU"
    return line


def _large_blocks_line(run: Run) -> str:
    """Explain flash-attn's high waste, and estimate the waste with the default block size."""
    block_size = DEFAULT_BLOCK_SIZE
    held = 0
    empty = 0
    for request in run.requests:
        for output in _outputs(request):
            start = len(request.prompt)
            for length in range(start, start + len(output.token_ids)):  # its length at each step
                slots = math.ceil(length / block_size) * block_size
                held += slots
                empty += slots - length
    return (
        f"The cause: flash-attn needs blocks of at least {run.kernel.block_multiple} tokens. "
        f"--block-size {block_size} wastes about {empty / held:.0%}."
    )


# ---- JSON --------------------------------------------------------------------------------------


def as_json(run: Run) -> JSON:
    return {
        "config": config_json(run),
        "requests": [_request_json(run, request) for request in run.requests],
        "stats": _stats_json(run),
    }


def config_json(run: Run) -> JSON:
    config = {
        "model": run.options.model,
        "device": str(run.device),
        "dtype": _dtype_name(run),
        "quantization": run.options.quantization,
        "attention": run.attention,
        "weight_bytes": run.weight_bytes,
        "kv_bytes_per_token": run.kv_bytes_per_token,
    }
    if run.blocks:
        config["block_size"] = run.block_size
        config["num_blocks"] = run.num_blocks
    return config | run.extra_config


def _request_json(run: Run, request: Request) -> JSON:
    return {
        "prompt_token_ids": request.prompt,
        "error": request.error,
        "outputs": [_output_json(run, output) for output in _outputs(request)],
    }


def _output_json(run: Run, output: Output) -> JSON:
    fields: JSON = {
        "token_ids": output.token_ids,
        "text": run.text_of(output),
        "finish_reason": output.finish_reason,
    }
    if output.score is not None:
        fields["score"] = output.score
    return fields


def _stats_json(run: Run) -> JSON:
    stats = run.stats
    fields = {
        "generate_seconds": stats.seconds,
        "output_tokens": output_tokens(run),
        "steps": stats.steps,
        "peak_running": stats.peak_running,
        "fragmented_bytes": mean_bytes(run, stats.total_empty),
        "fragmented_fraction": stats.fragmented_fraction,
    }
    if run.blocks:
        fields |= {
            "peak_blocks": stats.peak_held // run.block_size,
            "blocks_in_use_at_end": run.num_blocks - len(run.blocks.free),
            "preemptions": stats.preemptions,
            "recomputed_tokens": stats.recomputed,
            "computed_ratio": stats.computed_ratio,
            "copied_blocks": _copied_blocks(run),
            "cached_prompt_tokens": _cached_prompt_tokens(run),
            "saved_bytes": mean_bytes(run, stats.total_saved),
            "saved_fraction": stats.saved_fraction,
        }
    return fields | stats.extra


# ---- Used by both the printout and the JSON ----------------------------------------------------


def output_tokens(run: Run) -> int:
    return sum(len(output.token_ids) for request in run.requests for output in _outputs(request))


def mean_bytes(run: Run, slots_over_all_steps: int) -> int:
    """Turn a count of slots, summed over the steps, into the mean bytes in a step."""
    return round(slots_over_all_steps * run.kv_bytes_per_token / max(run.stats.steps, 1))


def _outputs(request: Request) -> list[Output]:
    return [request.outputs[sample] for sample in sorted(request.outputs)]


def _dtype_name(run: Run) -> str:
    return str(run.dtype).removeprefix("torch.")


def _cache_bytes(run: Run) -> int:
    """The budget, unless the pool has fewer blocks than the budget would hold."""
    if not run.paged:
        return run.kv_memory
    return min(run.kv_memory, run.max_blocks * run.block_size * run.kv_bytes_per_token)


def _cached_prompt_tokens(run: Run) -> int:
    return sum(request.cached_tokens or 0 for request in run.requests)


def _copied_blocks(run: Run) -> int:
    return getattr(run.blocks, "copies", 0)  # a plain BlockPool never copies
