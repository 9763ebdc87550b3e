"""Every option, its default and its valid range. The command line and the API both use these."""

import math
import os
from dataclasses import dataclass, field
from numbers import Integral, Real
from pathlib import Path

from paged_llama import limits
from paged_llama.errors import BadInput

LOCAL_MODEL = "Meta-Llama-3-8B-Instruct"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATA = Path(__file__).parent / "data"
CHOICES = {
    "dtype": ("auto", "float32", "float16", "bfloat16"),
    "attention": ("auto", "flash", "triton", "cpu", "torch"),
    "to": ("ram", "disk"),
    "preset": ("opt-13b", "llama3-8b-24gb"),
}
INCLUDABLE = ("int8", "vattention")  # the lessons that `compare` can add to its table
_RANGES: dict[str, tuple[int, int | None]] = {
    "max_new_tokens": (1, None),
    "max_seq_len": (2, None),
    "kv_memory": (1, None),
    "block_size": (1, limits.MAX_BLOCK_SIZE),
    "num_blocks": (1, limits.MAX_BLOCKS),
    "max_running": (1, None),
    "max_batch_tokens": (1, None),
    "samples": (1, limits.MAX_SAMPLES),
    "width": (1, limits.MAX_SAMPLES),
    "swap_blocks": (0, limits.MAX_BLOCKS),
}


def default_model() -> str:
    return f"./{LOCAL_MODEL}" if Path(LOCAL_MODEL).is_dir() else SMALL_MODEL


def default_prompts() -> str:
    """Inside the package once installed, and beside it in a checkout."""
    installed = DATA / "sharegpt-filtered.json"
    return str(installed if installed.exists() else DATA.parents[1] / installed.name)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_whole(name: str, value: object, least: int, most: int | None = None) -> None:
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not (whole and least <= value <= (most or math.inf)):  # type: ignore[operator]
        wanted = f"from {least} to {most:,}" if most else f"of at least {least}"
        raise BadInput(f"{name} must be a whole number {wanted}, not {value!r}")


def check_sampling(temperature: float, top_p: float, prefix: str = "") -> None:
    if not (isinstance(temperature, Real) and 0 <= temperature < math.inf):
        raise BadInput(f"{prefix}temperature must be 0 (greedy) or more, not {temperature!r}")
    if not (isinstance(top_p, Real) and 0 < top_p <= 1):
        name = flag("top_p") if prefix else "top_p"
        raise BadInput(f"{name} must be above 0 and at most 1, not {top_p!r}")


def _check_writable(name: str, text: str) -> None:
    """An output that cannot be written should fail before the run, not after it."""
    try:
        existed = os.path.lexists(text)
        open(text, "ab").close()
        if not existed:
            os.remove(text)
    except OSError as error:
        raise BadInput(f"{name}: cannot write {text}: {error.strerror}") from error


@dataclass
class Options:
    """docs/reference.md describes each. None means that the model or the machine decides."""

    count: int | None = None
    model: str = field(default_factory=default_model)
    prompts: str | None = None
    prompt: list[str] = field(default_factory=list)
    max_new_tokens: int = 256
    max_seq_len: int | None = None
    kv_memory: int | None = None
    device: str = "auto"
    dtype: str = "auto"
    attention: str = "auto"
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    ignore_eos: bool = False
    json: bool = False
    # The paged script.
    block_size: int | None = None
    num_blocks: int | None = None
    max_running: int = limits.MAX_SEQUENCES
    max_batch_tokens: int = 1024
    samples: int = 1
    prefix_cache: bool = True
    # The lessons.
    width: int = 4
    length_penalty: float = 1.0
    to: str = "ram"
    swap_blocks: int | None = None
    out: str | None = None
    plot: str | None = None
    include: list[str] = field(default_factory=list)
    preset: str | None = None
    lengths: str | None = None
    given: frozenset[str] = frozenset()  # the options named on a lesson's command line

    def __post_init__(self) -> None:
        if self.count is not None:
            check_whole("N, the number of requests,", self.count, 1, limits.MAX_SEQUENCES)
        for name, (least, most) in _RANGES.items():
            if (value := getattr(self, name)) is not None:
                check_whole(flag(name), value, least, most)
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in (*choices, None):
                raise BadInput(f"{flag(name)} must be one of {', '.join(choices)}, not {value!r}")
        if not set(self.include) <= set(INCLUDABLE):
            raise BadInput(f"--include takes {' and '.join(INCLUDABLE)}, not {self.include!r}")
        check_sampling(self.temperature, self.top_p, prefix="--")
        if not -10 <= self.length_penalty <= 10:
            raise BadInput(f"--length-penalty must be from -10 to 10, not {self.length_penalty}")
        if self.num_requests * self.samples > limits.MAX_SEQUENCES:
            raise BadInput(f"N times --samples may be at most {limits.MAX_SEQUENCES:,}")
        if self.prompt and self.prompts is not None:
            raise BadInput("give either --prompt or --prompts, not both")
        if self.kv_memory and self.num_blocks:
            raise BadInput("give either --kv-memory or --num-blocks, not both")
        for name in ("out", "plot"):
            if (value := getattr(self, name)) is not None:
                _check_writable(flag(name), value)

    @property
    def num_requests(self) -> int:
        return self.count or len(self.prompt) or 4
