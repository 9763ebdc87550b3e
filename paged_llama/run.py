"""`prepare` turns `Options` into a `Run`: everything that a script needs to answer its requests.

cli/scripts.py calls `prepare`, and passes the Run to the script's `generate`. The memory arithmetic
is in budget.py, and the choice of device is in device.py.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from paged_llama import budget, kernels
from paged_llama.base import limits
from paged_llama.base.errors import BadInput, OutOfMemory
from paged_llama.base.terminal import note
from paged_llama.base.units import format_size
from paged_llama.budget import Footprint, MemoryNeeds
from paged_llama.device import pick_device, pick_dtype
from paged_llama.kernels import BACKENDS, Backend, choice
from paged_llama.model import Model, build_model, hub
from paged_llama.model.checkpoint import Checkpoint
from paged_llama.model.config import Config, read_config
from paged_llama.model.loader import Forward, ModelLoader, check_supported, weight_bytes
from paged_llama.model.tokenizer import Tokenizer, load_tokenizer
from paged_llama.model.workload import RequestMaker, number_repeats
from paged_llama.options import Options, default_prompts
from paged_llama.prompts import Prompt, read_prompts
from paged_llama.request import Output, Request
from paged_llama.show import AsPool
from paged_llama.stats import Stats

DEFAULT_MAX_SEQ_LEN = 8192
DEFAULT_FOOTPRINT = Footprint()


@dataclass(kw_only=True)
class Run:
    """A model, a memory budget and the requests to answer.

    `prepare` builds it, and only `stats` and `blocks` are assigned after that.
    """

    options: Options
    requests: list[Request]

    # The model, and what runs it.
    config: Config
    tokenizer: Tokenizer
    loader: ModelLoader
    device: torch.device
    dtype: torch.dtype
    attention: str  # the name of the kernel that was chosen

    # The memory.
    weight_bytes: int
    kv_memory: int  # the KV cache's budget, in bytes
    kv_bytes_per_token: int
    max_seq_len: int
    paged: bool  # False for a decoder with no blocks, such as the naive script
    block_size: int
    max_blocks: int = limits.MAX_BLOCKS  # a cap on the pool, even if the budget would hold more

    # For cli/report.py. The naive script fills in `stats`. The paged script's `start` replaces
    # `stats` with its scheduler's, and sets `blocks` to its pool.
    stats: Stats = field(default_factory=Stats)
    blocks: AsPool | None = None
    extra_config: dict[str, int] = field(default_factory=dict)  # a lesson's fields in the JSON

    @property
    def model(self) -> Model:
        return self.loader.load()

    @property
    def kernel(self) -> Backend:
        return BACKENDS[self.attention]

    @property
    def num_blocks(self) -> int:
        """--num-blocks gives its own number back here, as `prepare` turned it into bytes."""
        block_bytes = self.block_size * self.kv_bytes_per_token
        return min(self.kv_memory // block_bytes, self.max_blocks)

    def maybe_compile(self, forward: Forward) -> Forward:
        """`forward` itself, unless --compile asks for torch.compile's version of it."""
        if not self.options.compile:
            return forward
        is_batched = len(self.requests) > 1 or self.options.samples > 1
        with self.stats.untimed():
            return self.loader.compiled(forward, is_batched)

    def again(self) -> "Run":
        """The same model and requests with nothing answered yet, for another decoder to try."""
        return replace(self, requests=number_repeats(self.requests), stats=Stats(), blocks=None)

    def text_of(self, output: Output) -> str:
        """An answer as text, without the stop token that ended it."""
        if output.text is not None:
            return output.text
        if output.finish_reason == "stop":
            return self.tokenizer.continuation(output.token_ids[:-1])
        return self.tokenizer.continuation(output.token_ids)

    def no_room_for(self, rows: int) -> OutOfMemory:
        """The error for a naive script's slab of `rows` rows that exceeds the budget."""
        row_bytes = self.max_seq_len * self.kv_bytes_per_token
        rows_that_fit = self.kv_memory // row_bytes
        advice = "" if rows_that_fit else " Try a smaller --max-seq-len."
        return OutOfMemory(
            f"{rows:,} x {self.max_seq_len:,} tokens x {self.kv_bytes_per_token:,} bytes = "
            f"{format_size(rows * row_bytes)} of KV cache, but there is "
            f"{format_size(self.kv_memory)}, so {rows_that_fit:,} requests fit.{advice} "
            "llama3-paged.py takes memory as it is needed."
        )


def prepare(
    options: Options,
    *,
    paged: bool = True,
    with_prompts: bool = True,
    footprint: Footprint = DEFAULT_FOOTPRINT,
    build: Callable[..., Model] | None = None,
) -> Run:
    """Build the run that the options ask for. Quick checks come first, and the download last.

    `paged` is False for the naive script, which has no blocks.
    `with_prompts` is False for the server and the Python API, whose requests arrive later.
    `footprint` and `build` are for the lessons in extras/: `footprint` changes the memory
    arithmetic, and `build` replaces `build_model`.
    """
    # 1. The device, and the prompts.
    device = pick_device(options.device)
    dtype = pick_dtype(options.dtype, device)
    check_supported(device, dtype, options.quantization, options.compile)
    budget.check_fits("--kv-memory", options.kv_memory or 0, device)
    prompts = _read_prompts(options) if with_prompts else []

    # 2. The model's config and tokenizer, which turn the prompts into requests.
    folder = hub.find_model(options.model)
    config = read_config(folder)
    tokenizer = load_tokenizer(folder)
    max_seq_len = _max_seq_len(options, config)
    maker = RequestMaker(tokenizer, config, max_seq_len)
    requests = maker.repeated(prompts, options.sampling, options.num_requests) if prompts else []

    # 3. The attention kernel, which decides the default block size.
    attention = choice.choose(options.attention, device, dtype, options.block_size, config)
    block_size = options.block_size or BACKENDS[attention].block_size

    # 4. The weights' files. A model that cannot fit is refused before they are downloaded.
    budget.check_model_fits(_memory_needs(options, config, device, dtype, block_size, footprint))
    checkpoint, config = _fetch_checkpoint(options.model, config)

    # 5. The KV cache's budget. `Run.num_blocks` divides it into blocks. The needs are computed
    # again because the checkpoint may have corrected the config, and with it the weights' size.
    needs = _memory_needs(options, config, device, dtype, block_size, footprint)
    token_bytes = footprint.bytes_per_token(config, dtype)
    slots = budget.slots_needed(requests, block_size) * footprint.sequences_per_sample
    kv_memory = budget.cache_budget(needs, most_written=slots * token_bytes)
    if paged:
        _check_holds_a_block(kv_memory, block_size, token_bytes)
    max_blocks = limits.MAX_BLOCKS
    if device.type == "cuda" and requests and not needs.kv_bytes_asked:
        # On a GPU even an unused block takes memory, so make no more than the requests can use.
        max_blocks = min(max_blocks, slots // block_size)

    build = build or build_model
    load = partial(build, config, checkpoint.reader, device, dtype, options.quantization)
    return Run(
        options=options,
        requests=requests,
        config=config,
        tokenizer=tokenizer,
        loader=ModelLoader(load),
        device=device,
        dtype=dtype,
        attention=attention,
        weight_bytes=needs.weight_bytes,
        kv_memory=kv_memory,
        kv_bytes_per_token=token_bytes,
        max_seq_len=max_seq_len,
        paged=paged,
        block_size=block_size,
        max_blocks=max_blocks,
    )


def _read_prompts(options: Options) -> list[Prompt]:
    """Up to `num_requests` prompts, from --prompts, from --prompt, or from the shipped file."""
    count = options.num_requests
    if options.prompts is not None:
        return read_prompts(options.prompts, count, options.prompt_field)
    if not options.prompt:
        return read_prompts(default_prompts(), count, options.prompt_field, quiet=True)
    if not all(text.strip() for text in options.prompt):
        raise BadInput("--prompt is empty", field="prompt")
    if len(options.prompt) > count:
        note(f"N is {count:,}, so the later --prompt options are left out")
    turns = [{"role": "user", "content": text} for text in options.prompt[:count]]
    return [Prompt(messages=(turn,)) for turn in turns]


def _max_seq_len(options: Options, config: Config) -> int:
    if options.max_seq_len is None:
        return min(DEFAULT_MAX_SEQ_LEN, config.context)
    if options.max_seq_len > config.context:
        message = f"--max-seq-len {options.max_seq_len:,} is over the model's {config.context:,}"
        raise BadInput(message, field="max_seq_len")
    return options.max_seq_len


def _fetch_checkpoint(model: str, config: Config) -> tuple[Checkpoint, Config]:
    """Download the weights if need be. Correct the config where their files differ from it."""
    folder = hub.find_config(model)
    hub.fetch_weights(model, folder)
    checkpoint = Checkpoint(folder, config)
    stored_dtype = str(checkpoint.dtype).removeprefix("torch.")
    return checkpoint, replace(config, tied=checkpoint.tied, stored_dtype=stored_dtype)


def _memory_needs(
    options: Options,
    config: Config,
    device: torch.device,
    dtype: torch.dtype,
    block_size: int,
    footprint: Footprint,
) -> MemoryNeeds:
    kv_bytes_asked = options.kv_memory
    if options.num_blocks:
        slots = options.num_blocks * block_size
        kv_bytes_asked = slots * footprint.bytes_per_token(config, dtype)
        budget.check_fits("--num-blocks", kv_bytes_asked, device)
    return MemoryNeeds(
        device=device,
        weight_bytes=weight_bytes(footprint.shard(config), device, dtype, options.quantization),
        activation_bytes=budget.activation_bytes(config, device, dtype, options.max_batch_tokens),
        kv_bytes_asked=kv_bytes_asked,
        workers=footprint.workers_on_device,
        gpu_memory_utilization=options.gpu_memory_utilization,
        could_quantize=not options.quantization and kernels.uses_cpu_matmul(device, dtype),
    )


def _check_holds_a_block(kv_memory: int, block_size: int, token_bytes: int) -> None:
    block_bytes = block_size * token_bytes
    if kv_memory < block_bytes:
        raise BadInput(
            f"a --kv-memory of {format_size(kv_memory)} holds no block: "
            f"one of {block_size:,} tokens takes {format_size(block_bytes)}",
            field="kv_memory",
        )
