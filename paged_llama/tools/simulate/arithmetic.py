"""The printout of how many chats fit: one line for each step of the arithmetic in capacity.py."""

import math

from paged_llama.base.units import format_size
from paged_llama.tools.simulate import capacity
from paged_llama.tools.simulate.capacity import Capacity, GpuBudget
from paged_llama.tools.simulate.cards import GIB
from paged_llama.tools.simulate.setup import Setup

Lines = dict[str, str]  # label -> text


def show_arithmetic(setup: Setup, chats: Capacity) -> str:
    lines: Lines = {}
    if setup.weights:
        lines["Weights"] = setup.weights.explanation
    if setup.gpu_budget:
        lines |= _gpu_lines(setup.gpu_budget)
    else:
        lines["KV cache"] = format_size(setup.kv_memory)
    lines |= _slot_lines(setup)
    lines |= _chat_lines(setup, chats)

    question = f"How many chats of {chats.chat_tokens:,} tokens fit with {setup.model}?"
    return "\n".join([question, *(f"  {label:<9}  {text}" for label, text in lines.items())])


def _gpu_lines(budget: GpuBudget) -> Lines:
    """From the GPUs' memory to the size of the cache."""
    memory = f"{budget.memory / GIB:.1f} GiB = {format_size(budget.memory)}"
    usable = format_size(budget.usable)
    step = f"{budget.step.tokens:,} tokens, {budget.step.sequences:,} sequences"
    kept_back = f"{format_size(budget.activations)} for activations ({step})"
    if budget.nccl:
        kept_back += f" + {format_size(budget.nccl)} for NCCL"
    left = f"{budget.gpus} x ({usable} - {format_size(budget.kept_back)})"
    return {
        "Each GPU": f"{memory}, of which {budget.utilization:g} is used: {usable}",
        "Kept back": kept_back,
        "KV cache": f"{left} - {format_size(budget.weights)} = {format_size(budget.kv_memory)}",
    }


def _slot_lines(setup: Setup) -> Lines:
    """From the size of the cache to its number of slots."""
    config = setup.config
    if config.latent:
        numbers = f"{config.layers} layers x a latent of {config.latent}"
    else:
        numbers = f"2 x {config.layers} layers x {config.kv_heads} KV heads x {config.head_dim}"
    total = f"{setup.kv_bytes_per_number} bytes = {setup.kv_bytes_per_token:,} bytes"
    lines = {"A token": f"{numbers} x {total}"}

    if setup.slot_bytes > setup.kv_bytes_per_token:  # the heads do not divide evenly over the GPUs
        heads = capacity.cached_heads(config)
        fullest = capacity.heads_on_fullest_gpu(config, setup.gpus)
        part = "a copy" if heads == 1 else f"{fullest} of {heads} KV heads"
        lines["A slot"] = f"{setup.gpus} GPUs x {part} on the fullest = {setup.slot_bytes:,} bytes"
    cache = format_size(setup.kv_memory)
    lines["Slots"] = f"{cache} / {setup.slot_bytes:,} bytes = {setup.slots:,}"
    return lines


def _chat_lines(setup: Setup, chats: Capacity) -> Lines:
    """From the slots to the number of chats, without paging and with it."""
    config = setup.config
    chat_blocks = math.ceil(chats.chat_tokens / setup.block_size)
    blocks = f"{setup.slots:,} / {setup.block_size:,} = {chats.blocks:,}"
    lines = {"Blocks": f"{blocks}, and a chat takes {chat_blocks:,}"}

    reservation = f"a context of {setup.context:,}"
    if capacity.window_applies(config, setup.context):
        windowed = config.windowed_layers
        in_window = capacity.blocks_in_window(config, chat_blocks, setup.block_size)
        total = f"{config.layers - windowed} x {chat_blocks:,} + {windowed} x {in_window:,}"
        mean = f"({total}) / {config.layers} = {chats.blocks_per_chat:,}"
        lines["Window"] = f"{windowed} layers keep {config.window:,} tokens, so {mean}"
        reservation = f"{capacity.reserved_slots(config, setup.context):,} for {reservation}"

    lines["Reserved"] = (
        f"{setup.slots:,} slots / {reservation} = {chats.reserved_requests:,} at once"
    )
    if not chats.reserved_requests:
        lines["Reserved"] += " (try a smaller --max-seq-len)"
    paged = f"{chats.blocks:,} blocks / {chats.blocks_per_chat:,}"
    lines["Paged"] = f"{paged} = {chats.paged_requests:,} at once"
    return lines
