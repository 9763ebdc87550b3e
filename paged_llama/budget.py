"""Dividing a device's memory: the weights come first, and the KV cache gets what they leave.

`run.prepare` describes a run in a `MemoryNeeds`, and calls `cache_budget`. Sizes are in bytes.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from paged_llama import device as devices
from paged_llama.base.errors import BadInput, OutOfMemory
from paged_llama.base.terminal import note
from paged_llama.base.units import format_size
from paged_llama.model.config import Config
from paged_llama.request import Request

CPU_KV_MEMORY = 3 * 10**9  # the default budget on a CPU
HEADROOM = 5 * 10**8  # kept free for activations and logits


def kv_bytes_per_token(config: Config, dtype: torch.dtype) -> int:
    """A key and a value, for each KV head of each layer."""
    return 2 * config.layers * config.kv_heads * config.head_dim * dtype.itemsize


@dataclass(frozen=True)
class Footprint:
    """How a decoder uses memory. The scripts use the defaults; some lessons in extras/ do not."""

    kv_bytes_per_token: Callable[[Config, torch.dtype], int] = kv_bytes_per_token
    sequences_per_sample: int = 1  # beam search keeps several
    shard: Callable[[Config], Config] = lambda config: config  # a worker's part of the model
    workers_on_device: int = 1

    def bytes_per_token(self, config: Config, dtype: torch.dtype) -> int:
        """The size of one token's keys and values in this worker's cache."""
        return self.kv_bytes_per_token(self.shard(config), dtype)


@dataclass(frozen=True)
class MemoryNeeds:
    """The memory that a run needs on a device. The weights and the cache are sized per worker."""

    device: torch.device
    weight_bytes: int
    activation_bytes: int
    kv_bytes_asked: int | None  # from --kv-memory or --num-blocks
    workers: int = 1  # tensor-parallel processes that share the device
    gpu_memory_utilization: float | None = None  # the fraction of a GPU that the run may use
    could_quantize: bool = False  # whether --quantization would shrink the weights


def activation_bytes(
    config: Config, device: torch.device, dtype: torch.dtype, step_tokens: int
) -> int:
    """The memory to keep free for a step. A GPU cannot swap, so its margin grows with the step."""
    if device.type == "cpu":
        return HEADROOM
    # An estimate for one token: four tensors of the MLP's width (gate, up, the activated gate and
    # their product) and four of the model's width, in float32.
    layer_bytes = (4 * config.hidden + 4 * config.dim) * torch.float32.itemsize
    logits_bytes = config.vocab * dtype.itemsize
    # A layer's activations are freed before the logits are computed, so only the larger counts.
    return HEADROOM + step_tokens * max(layer_bytes, logits_bytes)


def slots_needed(requests: list[Request], block_size: int) -> int:
    """An upper bound on the slots in use, if all the requests run at once to `max_tokens`.

    Each sequence gets `block_size` more, which covers the empty end of its last block.
    """
    return sum(
        (len(request.prompt) + request.max_tokens + block_size) * request.samples
        for request in requests
    )


def check_fits(flag: str, size: int, device: torch.device) -> None:
    """Refuse a cache that is larger than the whole device."""
    _, total = devices.memory(device)
    if size > total:
        owner = "the GPU" if device.type == "cuda" else "this machine"
        raise BadInput(
            f"{flag} asks for {format_size(size)}, but {owner} has {format_size(total)} of memory"
        )


def check_model_fits(needs: MemoryNeeds) -> None:
    """Raise OutOfMemory unless the device has room for the weights and some cache."""
    left_for_cache(needs)  # called only for its check


def left_for_cache(needs: MemoryNeeds) -> int:
    """The bytes left for each worker's cache. Raises OutOfMemory if the model cannot run."""
    free, total = devices.memory(needs.device)
    on_gpu = needs.device.type == "cuda"
    if on_gpu and needs.gpu_memory_utilization:
        free = min(free, int(total * needs.gpu_memory_utilization))
    weights = needs.weight_bytes * needs.workers
    left = free - weights - needs.activation_bytes

    if needs.kv_bytes_asked:
        # An operating system can page other programs out to make room, and a GPU cannot.
        usable = free if on_gpu else total
        fits = weights + needs.kv_bytes_asked * needs.workers <= usable
    else:
        fits = left > 0
    if not fits:
        raise _does_not_fit(needs, free)
    return left // needs.workers


def _does_not_fit(needs: MemoryNeeds, free: int) -> OutOfMemory:
    sizes = f"the weights take {format_size(needs.weight_bytes * needs.workers)}"
    if needs.kv_bytes_asked:
        sizes += f" and the KV cache {format_size(needs.kv_bytes_asked * needs.workers)}"
    advice = "close other programs, or take a smaller --model or --kv-memory"
    if needs.could_quantize:
        advice += ", or store the weights in 8 bits with --quantization int8"
    return OutOfMemory(f"{sizes}, and {format_size(free)} is free: {advice}")


def cache_budget(needs: MemoryNeeds, most_written: int | None) -> int:
    """The KV cache's size. `most_written` is the most that the requests can fill, if known."""
    left = left_for_cache(needs)
    if needs.kv_bytes_asked:
        return needs.kv_bytes_asked
    if needs.device.type == "cuda":
        return left
    # An operating system supplies a page only when it is first written. So the empty part of
    # the cache costs nothing, and a laptop with less than 3 GB free can still have that budget.
    really_used = min(CPU_KV_MEMORY, most_written or CPU_KV_MEMORY)
    if left >= really_used:
        return CPU_KV_MEMORY
    note(f"memory is short, so the KV cache gets {format_size(left)} instead of 3 GB")
    return left
