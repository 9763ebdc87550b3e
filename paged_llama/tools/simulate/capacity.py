"""How much KV cache a set of GPUs has room for, and how many chats fit in it.

Memory is divided as in vLLM. A fixed share of each GPU is usable. The weights, a step's activations
and NCCL's buffers are subtracted from that share, and the cache gets the rest. Nothing here is
simulated. setup.py applies these formulas, and arithmetic.py prints them.
"""

import math
from dataclasses import dataclass

from paged_llama.model.config import Config
from paged_llama.tools.simulate.cards import GIB

DEFAULT_UTILIZATION = 0.9  # vLLM's default
# Top-p sampling sorts each sequence's logits. It holds them in float32 before and after, with two
# sets of 64-bit indices and the sort's scratch space. The figure is read from vLLM's logs.
SAMPLING_BYTES_PER_LOGIT = 40
# With several GPUs, each holds this much in communication buffers (measured in vLLM's PR 10511).
NCCL_BYTES = round(1.8 * GIB)


# ---- What the GPUs leave for the cache -----------------------------------------------------------


@dataclass(frozen=True)
class LargestStep:
    """The step that a server must leave room for."""

    tokens: int
    sequences: int


def largest_step(gpu_memory: int, gpu_name: str | None) -> LargestStep:
    """The defaults of vLLM's server, which allows larger steps on large GPUs, except the A100."""
    if gpu_memory >= 70 * GIB and gpu_name != "a100-80gb":
        return LargestStep(tokens=8192, sequences=1024)
    return LargestStep(tokens=2048, sequences=256)


def activation_bytes(config: Config, step: LargestStep, gpus: int, bytes_per_number: int) -> int:
    """A step's peak working memory on each GPU: the larger of an MLP's and the sampler's."""
    # The MLP's gate, its up projection and their product are split over the GPUs. The residual
    # stream and a few vectors of its width are not.
    numbers_per_token = 3 * config.hidden // gpus + 4 * config.dim
    in_mlp = step.tokens * numbers_per_token * bytes_per_number
    in_sampling = step.sequences * config.vocab * SAMPLING_BYTES_PER_LOGIT
    return max(in_mlp, in_sampling)


@dataclass(frozen=True)
class GpuBudget:
    """How the GPUs' memory is divided. Sizes are in bytes."""

    gpus: int
    memory: int  # of each GPU
    utilization: float  # the share of that memory to be used
    step: LargestStep
    activations: int  # on each GPU
    weights: int  # over all the GPUs

    @property
    def usable(self) -> int:
        """The memory that may be used on each GPU."""
        return round(self.memory * self.utilization)

    @property
    def nccl(self) -> int:
        """The buffers through which the GPUs exchange partial results, on each GPU."""
        return NCCL_BYTES if self.gpus > 1 else 0

    @property
    def kept_back(self) -> int:
        """The usable memory on each GPU that holds neither weights nor cache."""
        return self.activations + self.nccl

    @property
    def kv_memory(self) -> int:
        """The cache's size over all the GPUs. It is negative if the model does not fit."""
        return self.gpus * (self.usable - self.kept_back) - self.weights


# ---- What a token takes --------------------------------------------------------------------------


def cached_heads(config: Config) -> int:
    """The heads that a layer caches. With latent attention, all query heads read one vector."""
    return 1 if config.latent else config.kv_heads


def token_bytes(config: Config, bytes_per_number: int) -> int:
    """The bytes of one token's keys and values, or of its latent vectors, over all layers."""
    keys_and_values = 2 * config.kv_heads * config.head_dim
    return config.layers * (config.latent or keys_and_values) * bytes_per_number


def heads_on_fullest_gpu(config: Config, gpus: int) -> int:
    """The most KV heads on any GPU. With more GPUs than heads, each GPU holds a copy of a head."""
    return math.ceil(cached_heads(config) / gpus)


def slot_bytes(config: Config, bytes_per_number: int, gpus: int) -> int:
    """The bytes that one token costs over all the GPUs.

    The GPU with the most heads runs out first, so every GPU is counted as holding that many.
    """
    per_head = token_bytes(config, bytes_per_number) // cached_heads(config)
    return gpus * heads_on_fullest_gpu(config, gpus) * per_head


# ---- How many chats fit --------------------------------------------------------------------------


@dataclass(frozen=True)
class Capacity:
    chat_tokens: int
    blocks: int  # in the pool
    blocks_per_chat: int
    reserved_requests: int  # chats that fit if each reserves the whole context
    paged_requests: int  # chats that fit in blocks, with every one at its full length


def window_applies(config: Config, context: int) -> bool:
    """Whether some layers forget tokens before the context is full."""
    return config.windowed_layers > 0 and config.window < context


def blocks_in_window(config: Config, chat_blocks: int, block_size: int) -> int:
    """The most blocks that a sliding window can touch."""
    # At worst, the window's first token is alone in a block, and the other tokens follow it.
    return min(chat_blocks, math.ceil((config.window - 1) / block_size) + 1)


def mean_over_layers(config: Config, in_full_layer: int, in_windowed_layer: int) -> int:
    """The mean, rounded up, of a size that differs between full and sliding-window layers."""
    full_layers = config.layers - config.windowed_layers
    total = full_layers * in_full_layer + config.windowed_layers * in_windowed_layer
    return math.ceil(total / config.layers)


def reserved_slots(config: Config, context: int) -> int:
    """The slots that a request reserves without paging."""
    if window_applies(config, context):
        return mean_over_layers(config, context, config.window)
    return context


def chats_that_fit(
    config: Config, slots: int, context: int, block_size: int, chat_tokens: int
) -> Capacity:
    blocks = slots // block_size
    blocks_per_chat = math.ceil(chat_tokens / block_size)
    if window_applies(config, context):
        in_window = blocks_in_window(config, blocks_per_chat, block_size)
        blocks_per_chat = mean_over_layers(config, blocks_per_chat, in_window)
    return Capacity(
        chat_tokens=chat_tokens,
        blocks=blocks,
        blocks_per_chat=blocks_per_chat,
        reserved_requests=slots // reserved_slots(config, context),
        paged_requests=blocks // blocks_per_chat,
    )
