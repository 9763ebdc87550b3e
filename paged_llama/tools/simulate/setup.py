"""The machine and model to imitate, and how many chats fit there. Nothing here is simulated."""

import math

from paged_llama.base.errors import BadInput
from paged_llama.base.terminal import note
from paged_llama.base.units import format_size
from paged_llama.model import hub, machine
from paged_llama.model.checkpoint import parameters
from paged_llama.tools.simulate import CARDS, SimulateOptions
from paged_llama.tools.simulate.meter import Roofline
from paged_llama.tools.simulate.presets import BUILT_IN, PRESETS, find

_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "fp8": 1}


class Setup:
    """Each step of the arithmetic leaves a line in `working`, for the printout."""

    def __init__(self, options: SimulateOptions) -> None:
        preset = PRESETS[options.preset or "opt-13b"]
        self.options, self.model = options, options.model or preset.model
        self.config = c = find(self.model) if options.model else BUILT_IN[self.model]
        self.context, self.block_size = _context(options, c.context), options.block_size or 16
        self.working: dict[str, str] = {}
        # Published figures are shown only beside their own pool, and rates with their own lengths.
        self.preset = None if options.changes_the_pool else preset
        self.rate_ratios = preset.rate_ratios if self.preset and not options.lengths else {}

        gigabytes, bandwidth, peak = CARDS[options.gpu or "a100-40gb"]
        each = gigabytes * 10**9 if options.gpu and not options.kv_memory else None
        each, size = options.gpu_memory or each, _BYTES.get(options.dtype, 2)
        self.weight_bytes = self._weights(size, needed=bool(each or not options.chat_tokens))
        default = machine.CPU_KV_MEMORY if options.model else preset.kv_memory
        self.kv_memory = self._left_by_weights(each) if each else options.kv_memory or default
        self.working.setdefault("KV cache", cache := format_size(self.kv_memory))
        self.kv_bytes_per_token, slot = self._token(_BYTES.get(options.kv_dtype, size))
        self.slots = self.kv_memory // slot
        self.blocks = self.slots // self.block_size
        self.working["Slots"] = f"{cache} / {slot:,} bytes = {self.slots:,}"
        if not self.blocks:
            raise BadInput(
                f"--block-size {self.block_size:,} is more than the pool's {self.slots:,} "
                f"slots ({cache} at {slot:,} bytes a token)"
            )
        self.title = preset.title if self.preset else f"{self.model} with {cache} of KV cache"
        each_gpu = (options.bandwidth or bandwidth) * 1e9, (options.peak or peak) * 1e12
        speeds = [options.gpus * speed for speed in each_gpu]
        self.roofline = Roofline(c, (self.weight_bytes or 0) / parameters(c), slot, *speeds)

    def _weights(self, size: int, needed: bool) -> int | None:
        c, weights, source = self.config, self.options.weight_memory, flag("weight_memory")
        if c.unlike_llama and not self.options.chat_tokens:
            cause = f"{self.model} has {c.unlike_llama}, which the model of time does not cover"
            raise BadInput(f"{cause}: give --chat-tokens to see how many chats fit")
        if weights:
            self.working["Weights"] = f"{format_size(weights)}, from {source}"
        elif not (c.unlike_llama or c.quantised):
            weights, count = parameters(c) * size, f"{parameters(c):,} parameters"
            self.working["Weights"] = f"{count} x {size} bytes = {format_size(weights)}"
        elif needed and (weights := hub.weight_bytes(self.model)):
            self.working["Weights"] = f"{format_size(weights)} in the checkpoint's files"
        elif needed:
            cause = f"{self.model} has {c.unlike_llama or 'quantised weights'}"
            raise BadInput(f"{cause}, and no weight files to measure: give their size as {source}")
        return weights

    def _left_by_weights(self, each: int) -> int:
        gpus, share = self.options.gpus, self.options.gpu_memory_utilization or 1
        usable, weights = round(each * share) or 1, self.weight_bytes or 0
        total = f"{gpus} x {format_size(each)}" + (f" x {share:g}" if share < 1 else "")
        if (left := gpus * usable - weights) <= 0:
            raise BadInput(
                f"the weights take {format_size(weights)}, which leaves no KV cache in {total}: "
                f"that takes --gpus {weights // usable + 1:,}, or more --gpu-memory"
            )
        remark = "" if share < 1 else ", with nothing kept for activations"
        self.working["KV cache"] = f"{total} - {format_size(weights)} = {format_size(left)}{remark}"
        return left

    def _token(self, size: int) -> tuple[int, int]:
        """Its bytes in one copy of the cache, and what its slot takes of all the GPUs' memory."""
        c, gpus = self.config, self.options.gpus
        heads = 1 if c.latent else c.kv_heads  # every query head reads the whole latent
        token = c.layers * (c.latent or 2 * heads * c.head_dim) * size
        plain = f"2 x {c.layers} layers x {heads} KV heads x {c.head_dim}"
        numbers = f"{c.layers} layers x a latent of {c.latent}" if c.latent else plain
        self.working["A token"] = f"{numbers} x {size} bytes = {token:,} bytes"
        most = math.ceil(heads / gpus)  # the GPU with the most heads is full first
        if (slot := gpus * most * token // heads) > token:
            part = "a copy" if heads == 1 else f"{most} of {heads} KV heads"
            self.working["A slot"] = f"{gpus} GPUs x {part} on the fullest = {slot:,} bytes"
        return token, slot

    def capacity(self, chat_tokens: int) -> dict[str, int]:
        """How many chats fit, with every one at its full length."""
        c, size, blocks, working = self.config, self.block_size, self.blocks, self.working
        each, row = math.ceil(chat_tokens / size), self.context
        working["Blocks"] = f"{self.slots:,} / {size:,} = {blocks:,}, and a chat takes {each:,}"
        reserves = f"a context of {row:,}"
        if (windowed := c.windowed_layers) and c.window < row:
            full, kept = c.layers - windowed, min(each, math.ceil((c.window - 1) / size) + 1)
            mean = f"({full} x {each:,} + {windowed} x {kept:,}) / {c.layers}"
            each = math.ceil((full * each + windowed * kept) / c.layers)
            row = math.ceil((full * row + windowed * c.window) / c.layers)
            working["Window"] = f"{windowed} layers keep {c.window:,} tokens, so {mean} = {each:,}"
            reserves = f"{row:,} for {reserves}"
            if not self.options.chat_tokens:
                note("the simulated pool ignores the sliding window, and keeps every token")
        reserved, paged = self.slots // row, blocks // each
        advice = "" if reserved else " (try a smaller --max-seq-len)"
        working["Reserved"] = f"{self.slots:,} slots / {reserves} = {reserved:,} at once{advice}"
        working["Paged"] = f"{blocks:,} blocks / {each:,} = {paged:,} at once"
        sizes = {"chat_tokens": chat_tokens, "blocks": blocks, "blocks_per_chat": each}
        return sizes | {"reserved_requests": reserved, "paged_requests": paged}


def _context(options: SimulateOptions, longest: int) -> int:
    """By default the scripts' 8,192, or what the chats asked about need."""
    context = options.max_seq_len or max(min(8192, longest), options.chat_tokens or 0)
    if context > longest:
        setting = flag("max_seq_len" if options.max_seq_len else "chat_tokens")
        raise BadInput(f"{setting} {context:,} is over the model's context of {longest:,}")
    if (options.chat_tokens or 0) > context:
        chats = f"--chat-tokens {options.chat_tokens:,}"
        raise BadInput(f"{chats} is over --max-seq-len {context:,}")
    return context
