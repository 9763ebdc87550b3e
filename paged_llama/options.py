"""`Options`: the settings of a run, with each one's default and valid range.

cli/flags.py builds them from a command line. Nothing here imports torch, so --help is quick.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from paged_llama.base import limits
from paged_llama.base.errors import BadInput
from paged_llama.sampling_params import SamplingParams

LOCAL_MODEL = "Meta-Llama-3-8B-Instruct"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATA = Path(__file__).parent / "data"
DEFAULT_REQUESTS = 4
DTYPES = ("auto", "float32", "float16", "bfloat16")
KERNELS = ("flash", "varlen", "triton", "cpu", "torch", "blockwise")
QUANTIZATIONS = ("int8",)


def default_model() -> str:
    """Llama 3 8B if its weights are in the current folder, and otherwise the small model."""
    # Look for the weight files, because a failed download leaves the folder without them.
    folder = Path(LOCAL_MODEL)
    has_weights = any(folder.rglob("*.safetensors")) or any(folder.rglob("*.pth"))
    return f"./{LOCAL_MODEL}" if has_weights else SMALL_MODEL


def default_prompts() -> str:
    """The shipped prompts are inside the package once installed, and beside it in a checkout."""
    installed = DATA / "sharegpt-filtered.json"
    in_checkout = DATA.parents[1] / installed.name
    return str(installed if installed.exists() else in_checkout)


def check_count(count: object) -> None:
    limits.check_whole("N, the number of requests,", count, 1, limits.MAX_SEQUENCES)


@dataclass(frozen=True, kw_only=True)
class Options:
    """docs/reference.md describes each option. None means that the model or the machine decides."""

    # The requests.
    count: int | None = None  # N on the command line: the number of requests
    prompts: str | None = None  # the path of a prompts file
    prompt_field: str | None = None  # the key or column of that file that holds the prompt
    prompt: Sequence[str] = ()  # the texts themselves, in place of a file
    max_new_tokens: int = 256
    ignore_eos: bool = False

    # The model, and its memory.
    model: str = field(default_factory=default_model)
    device: str = "auto"
    dtype: str = "auto"
    quantization: str | None = None
    attention: str = "auto"
    compile: bool = False
    max_seq_len: int | None = None
    kv_memory: int | None = None  # bytes
    gpu_memory_utilization: float | None = None  # the share of a GPU for weights and cache

    # Sampling.
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    stop: Sequence[str] = ()
    samples: int = 1

    # The pool of blocks, and the scheduler.
    block_size: int | None = None
    num_blocks: int | None = None
    max_running: int = limits.MAX_SEQUENCES
    max_batch_tokens: int = 1024
    prefix_cache: bool = True

    # The printout.
    json: bool = False
    show: int | None = None  # how many requests' answers to print; None prints all

    def __post_init__(self) -> None:
        self._check_sampling()
        self._check_requests()
        self._check_model()
        self._check_pool()
        if self.show is not None:
            limits.check_whole("--show", self.show, 0)

    @property
    def num_requests(self) -> int:
        return self.count or len(self.prompt) or DEFAULT_REQUESTS

    @property
    def sampling(self) -> SamplingParams:
        return SamplingParams(
            n=self.samples,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            seed=self.seed,
            max_tokens=self.max_new_tokens,
            ignore_eos=self.ignore_eos,
            stop=self.stop,
        )

    def _check_sampling(self) -> None:
        limits.check_temperature("--temperature", self.temperature)
        limits.check_whole("--top-k", self.top_k, -1)
        limits.check_fraction("--top-p", self.top_p)
        limits.check_stop_strings("--stop", tuple(self.stop))
        limits.check_whole("--samples", self.samples, 1, limits.MAX_SAMPLES)

    def _check_requests(self) -> None:
        if self.count is not None:
            check_count(self.count)
        limits.check_whole("--max-new-tokens", self.max_new_tokens, 1)
        if self.num_requests * self.samples > limits.MAX_SEQUENCES:
            raise BadInput(f"N times --samples may be at most {limits.MAX_SEQUENCES:,}")
        if self.prompt and self.prompts is not None:
            raise BadInput("give either --prompt or --prompts, not both")
        if self.prompt and self.prompt_field is not None:
            raise BadInput("give either --prompt or --prompt-field, not both")

    def _check_model(self) -> None:
        limits.check_one_of("--dtype", self.dtype, DTYPES)
        limits.check_one_of("--attention", self.attention, ("auto", *KERNELS))
        if self.quantization is not None:
            limits.check_one_of("--quantization", self.quantization, QUANTIZATIONS)
        if self.max_seq_len is not None:
            limits.check_whole("--max-seq-len", self.max_seq_len, 2)
        if self.kv_memory is not None:
            limits.check_whole("--kv-memory", self.kv_memory, 1)
        if self.gpu_memory_utilization is not None:
            limits.check_fraction("gpu_memory_utilization", self.gpu_memory_utilization)

    def _check_pool(self) -> None:
        if self.block_size is not None:
            limits.check_whole("--block-size", self.block_size, 1, limits.MAX_BLOCK_SIZE)
        if self.num_blocks is not None:
            limits.check_whole("--num-blocks", self.num_blocks, 1, limits.MAX_BLOCKS)
        if self.kv_memory and self.num_blocks:
            raise BadInput("give either --kv-memory or --num-blocks, not both")
        limits.check_whole("--max-running", self.max_running, 1)
        limits.check_whole("--max-batch-tokens", self.max_batch_tokens, 1)
