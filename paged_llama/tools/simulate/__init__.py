"""The scheduler with no model behind it. Here are its options; `command` runs it."""

from dataclasses import dataclass
from typing import Any

from paged_llama.base.errors import BadInput
from paged_llama.base.limits import between, check_whole, within
from paged_llama.cli.arguments import rates
from paged_llama.options import Options, one_of, option, real, several, size, switch, whole

RATE_REQUESTS = 500
CARDS = {  # from the data sheets: GB, GB/s, and TFLOP/s in 16 bits without sparsity
    "t4": (16, 320, 65),
    "l4": (24, 300, 121),
    "rtx4090": (24, 1008, 165),
    "l40s": (48, 864, 362),
    "a100-40gb": (40, 1555, 312),  # the PagedAttention paper's
    "a100-80gb": (80, 2039, 312),
    "h100": (80, 3350, 989),
    "h200": (141, 4800, 989),
}
_DTYPES = "auto", "float32", "float16", "bfloat16"
_RULES = "youngest", "oldest", "largest", "smallest"
_EXCLUSIVE = {
    "model": "preset",
    "kv_memory": "gpu_memory gpu_memory_utilization",
    "rate": "trace_times",
    "chat_tokens": "count lengths watermark victim rate trace_times budgets bandwidth peak plot",
}
_SPELLED = {"count": "N", "budgets": flag("max_batch_tokens")}


def _reworded(name: str, text: str) -> Any:
    """A common option whose help has to name another default."""
    common = Options.__dataclass_fields__[name]
    how = common.metadata["argument"] | {"help": text}
    return option(common.default, text, common.metadata["check"], **how)


def _real(text: str, most: float = 1_000_000) -> Any:
    return real(None, text, between(0.001, most))


@dataclass
class SimulateOptions(Options):
    count: int | None = _reworded(
        "count", f"requests (default: all rows; {RATE_REQUESTS} with --rate; more for a large pool)"
    )
    model: str = option(
        "", "a name like llama3-70b, a Hugging Face name, or a config.json", metavar="NAME"
    )
    dtype: str = _reworded("dtype", "default: bfloat16")
    seed: int = _reworded("seed", "of the arrivals with --rate (default: 0)")
    kv_memory: int | None = size("the whole cache (default: the preset's; 3GB with --model)")
    block_size: int | None = _reworded("block_size", "tokens in a block (default: 16)")
    # Capacity.
    gpu_memory: int | None = size("of each GPU; the cache gets what the weights leave")
    gpus: int = whole(1, "GPUs that share the model (default: 1)", 1, 1024)
    chat_tokens: int | None = whole(None, "only work out how many chats of N tokens fit")
    # The paged scheduler.
    watermark: float = real(
        0.0,
        "admit a request only if this fraction of the pool stays free (default: 0)",
        within("a fraction from 0 to below 1, such as 0.05", lambda x: 0 <= x < 1),
        "F",
    )
    victim: str | None = one_of(None, "who is preempted (default: as the script decides)", *_RULES)
    budgets: list[int] = several(
        "most tokens in a paged step; give several to compare them (default: no limit)",
        lambda _, n: check_whole(_SPELLED["budgets"], n, 1),
        name=_SPELLED["budgets"],
        type=int,
        metavar="N",
    )
    # Time.
    rate: list[float] = rates("requests a second, arriving at random")
    trace_times: bool = switch("let requests arrive at the times in --lengths")
    bandwidth: float | None = _real("each GPU's, in GB/s (default: --gpu's, or an A100's 1555)")
    peak: float | None = _real("each GPU's, in TFLOP/s (default: --gpu's, or an A100's 312)")
    # Last, as the fields above may be given by position.
    gpu: str | None = one_of(None, "a card's memory, bandwidth and peak", *CARDS)
    gpu_memory_utilization: float | None = _real("share of a GPU's memory (default: 1)", 1)
    weight_memory: int | None = size("the weights (default: counted, or their files' size)")
    kv_dtype: str = one_of("auto", "the cache's (default: as --dtype)", *_DTYPES, "fp8")

    def __post_init__(self) -> None:
        super().__post_init__()
        for one, others in _EXCLUSIVE.items():
            for other in others.split():
                if getattr(self, one) and getattr(self, other):
                    second = _SPELLED.get(other, flag(other))
                    raise BadInput(f"give either {flag(one)} or {second}, not both")
        if "model" in self.given and not self.model:
            raise BadInput("--model is empty")
        card = "--gpu or --gpu-memory"
        if self.gpus > 1 and not (self.gpu or self.gpu_memory or self.kv_memory):
            raise BadInput(f"--gpus needs {card}, or --kv-memory")
        if self.gpu_memory_utilization and not (self.gpu or self.gpu_memory):
            raise BadInput(f"--gpu-memory-utilization needs {card}")
        if self.trace_times and self.lengths is None:
            raise BadInput("--trace-times needs --lengths, a trace with times")
        if len(self.budgets) > 1 and not (len(self.rate) == 1 or self.trace_times):
            arrivals = "one --rate, or --trace-times"
            raise BadInput(f"to compare several {_SPELLED['budgets']}, give {arrivals}")

    @property
    def changes_the_pool(self) -> bool:
        sized = self.model or self.kv_memory or self.gpu or self.gpu_memory or self.max_seq_len
        return bool(sized or {self.dtype, self.kv_dtype} & {"float32", "fp8"})
