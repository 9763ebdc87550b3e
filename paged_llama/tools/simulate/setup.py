"""Resolves the flags into a `Setup`: the model, the KV cache and the GPUs to simulate.

command.py calls `build_setup` once. A flag overrides the preset, which overrides the defaults.
The formulas for memory are in capacity.py.
"""

from dataclasses import dataclass

from paged_llama.base.errors import BadInput
from paged_llama.base.units import format_size
from paged_llama.budget import CPU_KV_MEMORY
from paged_llama.model import hub
from paged_llama.model.checkpoint import parameters
from paged_llama.model.config import Config
from paged_llama.tools.simulate import capacity, shapes
from paged_llama.tools.simulate.allocators import power_of_two
from paged_llama.tools.simulate.capacity import GpuBudget
from paged_llama.tools.simulate.cards import CARDS, DEFAULT_CARD, MOST_GPUS
from paged_llama.tools.simulate.presets import Preset, RateRatios
from paged_llama.tools.simulate.roofline import Roofline
from paged_llama.tools.simulate.settings import Settings

BYTES_PER_NUMBER = {"auto": 2, "float32": 4, "float16": 2, "bfloat16": 2, "fp8": 1}
DEFAULT_CONTEXT = 8192  # the scripts' default --max-seq-len
DEFAULT_BLOCK_SIZE = 16


@dataclass(frozen=True)
class Weights:
    size: int  # in bytes
    explanation: str  # how the size was found, for the printout


@dataclass(frozen=True)
class Setup:
    model: str
    config: Config
    preset: Preset | None  # None if flags changed the pool, so published figures do not apply
    rate_ratios: RateRatios  # published for ShareGPT's lengths, so empty with --lengths
    weights: Weights | None  # None if they cannot be counted, and nothing depends on them
    gpus: int
    gpu_memory: int | None  # bytes on each GPU; None if no flag or preset gives a GPU
    gpu_budget: GpuBudget | None  # None unless kv_memory was derived from the GPUs' memory
    kv_memory: int  # bytes of KV cache, over all the GPUs
    kv_bytes_per_number: int
    context: int  # the most tokens in a prompt plus its answer
    block_size: int
    roofline: Roofline

    @property
    def kv_bytes_per_token(self) -> int:
        return capacity.token_bytes(self.config, self.kv_bytes_per_number)

    @property
    def slot_bytes(self) -> int:
        """One token's cost over all GPUs: more than kv_bytes_per_token if heads divide unevenly."""
        return capacity.slot_bytes(self.config, self.kv_bytes_per_number, self.gpus)

    @property
    def slots(self) -> int:
        return self.kv_memory // self.slot_bytes

    @property
    def title(self) -> str:
        if self.preset:
            return self.preset.title
        return f"{self.model} with {format_size(self.kv_memory)} of KV cache"


def build_setup(settings: Settings, longest_request: int) -> Setup:
    """`longest_request` is in tokens: the longest prompt plus answer, or --chat-tokens."""
    preset = settings.chosen_preset
    if preset:
        model = preset.model
        config = shapes.BUILT_IN[model]
    else:
        model = settings.model or ""
        config = shapes.find(model)
    if config.unlike_llama and not settings.chat_tokens:
        raise BadInput(
            f"{model} has {config.unlike_llama}, which the model of time does not cover: "
            "give --chat-tokens to see how many chats fit"
        )
    context = _choose_context(settings, model, config, longest_request)

    card_name = settings.gpu or (preset.card if preset else None)
    gpu_memory = settings.gpu_memory or (CARDS[card_name].memory if card_name else None)
    sized_by_gpu = bool(settings.gpu or settings.gpu_memory) and not settings.kv_memory
    # The weights' size determines what the GPUs leave for the cache, and the time of a step.
    needs_weights = sized_by_gpu or not settings.chat_tokens
    weights = _find_weights(settings, model, config, needed=needs_weights)
    if sized_by_gpu:
        assert weights and gpu_memory
        gpu_budget = _budget_gpu_memory(settings, config, gpu_memory, weights.size)
        kv_memory = gpu_budget.kv_memory
    else:
        gpu_budget = None
        kv_memory = settings.kv_memory or (preset.kv_memory if preset else CPU_KV_MEMORY)

    kv_dtype = settings.dtype if settings.kv_dtype == "auto" else settings.kv_dtype
    kv_bytes_per_number = BYTES_PER_NUMBER[kv_dtype]
    card = CARDS[card_name or DEFAULT_CARD]
    roofline = Roofline(
        config,
        bytes_per_weight=weights.size / parameters(config) if weights else 0,
        bytes_per_token=capacity.slot_bytes(config, kv_bytes_per_number, settings.gpus),
        bandwidth=settings.gpus * (settings.bandwidth or card.bandwidth) * 1e9,
        peak=settings.gpus * (settings.peak or card.peak) * 1e12,
    )
    if settings.changes_the_pool:
        preset = None
    setup = Setup(
        model=model,
        config=config,
        preset=preset,
        rate_ratios=preset.rate_ratios if preset and not settings.lengths else {},
        weights=weights,
        gpus=settings.gpus,
        gpu_memory=gpu_memory,
        gpu_budget=gpu_budget,
        kv_memory=kv_memory,
        kv_bytes_per_number=kv_bytes_per_number,
        context=context,
        block_size=settings.block_size or DEFAULT_BLOCK_SIZE,
        roofline=roofline,
    )
    if setup.slots < setup.block_size:
        raise BadInput(
            f"--block-size {setup.block_size:,} is more than the pool's {setup.slots:,} slots "
            f"({format_size(kv_memory)} at {setup.slot_bytes:,} bytes a token)"
        )
    return setup


def _choose_context(settings: Settings, model: str, config: Config, longest_request: int) -> int:
    """The context length: --max-seq-len, or else 8,192 tokens, or more if a request needs more."""
    limit = config.context
    limit_text = f"{model}'s context of {limit:,}"
    # The simulator never frees tokens that leave a sliding window, so requests must fit in it.
    limited_by_window = capacity.window_applies(config, limit) and not settings.chat_tokens
    if limited_by_window:
        limit = config.window
        limit_text = f"{model}'s sliding window of {limit:,}, which only --chat-tokens covers"

    if settings.max_seq_len:
        if settings.max_seq_len > limit:
            raise BadInput(f"--max-seq-len {settings.max_seq_len:,} is over {limit_text}")
        if settings.chat_tokens and settings.chat_tokens > settings.max_seq_len:
            raise BadInput(
                f"--chat-tokens {settings.chat_tokens:,} is over "
                f"--max-seq-len {settings.max_seq_len:,}"
            )
        return settings.max_seq_len

    if settings.chat_tokens:
        if settings.chat_tokens > limit:
            raise BadInput(f"--chat-tokens {settings.chat_tokens:,} is over {limit_text}")
        return min(max(DEFAULT_CONTEXT, settings.chat_tokens), limit)

    if longest_request > limit and (settings.lengths or limited_by_window):
        raise BadInput(
            f"the longest request has {longest_request:,} tokens, over {limit_text}: give a "
            f"--model with room for it, such as llama3.1-8b, or --max-seq-len {limit} to cut it"
        )
    return min(max(DEFAULT_CONTEXT, power_of_two(longest_request)), limit)


def _find_weights(settings: Settings, model: str, config: Config, needed: bool) -> Weights | None:
    """The weights' size: from the flag, else from the config, else (if `needed`) from the files."""
    if settings.weight_memory:
        size = settings.weight_memory
        return Weights(size, f"{format_size(size)}, from --weight-memory")
    if not (config.unlike_llama or config.quantised):
        count = parameters(config)
        width = BYTES_PER_NUMBER[settings.dtype]
        size = count * width
        return Weights(size, f"{count:,} parameters x {width} bytes = {format_size(size)}")
    if not needed:
        return None
    file_size = hub.weight_bytes(model)
    if not file_size:
        raise BadInput(
            f"{model} has {config.unlike_llama or 'quantised weights'}, and no weight files to "
            "measure: give their size as --weight-memory"
        )
    return Weights(file_size, f"{format_size(file_size)} in the checkpoint's files")


def _budget_gpu_memory(
    settings: Settings, config: Config, gpu_memory: int, weights: int
) -> GpuBudget:
    """Divide up the GPUs' memory. If no cache fits, the error says how many GPUs are needed."""
    utilization = settings.gpu_memory_utilization or capacity.DEFAULT_UTILIZATION
    step = capacity.largest_step(gpu_memory, settings.gpu)
    bytes_per_number = BYTES_PER_NUMBER[settings.dtype]

    def budget_of(gpus: int) -> GpuBudget:
        activations = capacity.activation_bytes(config, step, gpus, bytes_per_number)
        return GpuBudget(gpus, gpu_memory, utilization, step, activations, weights)

    budget = budget_of(settings.gpus)
    if budget.kv_memory > 0:
        return budget
    advice = "more --gpu-memory"
    for gpus in range(settings.gpus + 1, MOST_GPUS + 1):
        if budget_of(gpus).kv_memory > 0:
            advice = f"--gpus {gpus:,}, or {advice}"
            break
    raise BadInput(
        f"{format_size(weights)} of weights and {format_size(budget.kept_back)} kept back on each "
        f"GPU leave no KV cache in {settings.gpus} x {format_size(gpu_memory)} x {utilization:g}: "
        f"that takes {advice}"
    )
