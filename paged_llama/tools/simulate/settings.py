"""The flags of `simulate` as one typed record, and the checks for invalid combinations."""

import argparse
from collections.abc import Mapping
from dataclasses import dataclass, fields

from paged_llama.base.errors import BadInput
from paged_llama.options import check_count
from paged_llama.tools.simulate.presets import PRESETS, Preset


@dataclass(frozen=True, kw_only=True)
class Settings:
    """flags.py says what each field means. None means that the flag was not given."""

    # The report to print. With neither of these, it is the comparison of the policies.
    chat_tokens: int | None
    scripts: bool
    # The requests.
    count: int | None  # the positional argument N
    lengths: str | None  # the path of a trace
    rates: list[float]
    seed: int
    trace_times: bool
    time_unit: str | None
    # The model.
    preset: str | None
    model: str | None
    weight_memory: int | None
    dtype: str
    kv_dtype: str
    max_seq_len: int | None
    # The GPUs.
    kv_memory: int | None
    gpu: str | None
    gpus: int
    gpu_memory: int | None
    gpu_memory_utilization: float | None
    bandwidth: float | None
    peak: float | None
    # The paged scheduler.
    block_size: int | None
    watermark: float
    victim: str | None
    token_budgets: list[int]  # each value of --max-batch-tokens
    prefix_cache: bool
    schedulers: list[str]
    # The output.
    plot: str | None
    json: bool

    @property
    def preset_name(self) -> str | None:
        if self.model:
            return None
        return self.preset or ("llama3-8b-24gb" if self.scripts else "opt-13b")

    @property
    def chosen_preset(self) -> Preset | None:
        return PRESETS[self.preset_name] if self.preset_name else None

    @property
    def max_batch_tokens(self) -> int | None:
        """The first --max-batch-tokens. Further values are used only to compare latencies."""
        return self.token_budgets[0] if self.token_budgets else None

    @property
    def has_arrivals(self) -> bool:
        """Whether requests arrive over time, rather than all at the start."""
        return bool(self.rates) or self.trace_times

    @property
    def changes_the_pool(self) -> bool:
        """Whether a flag changes the preset's number of slots or its context length."""
        if self.model or self.kv_memory or self.gpu or self.gpu_memory or self.max_seq_len:
            return True
        return self.dtype == "float32" or self.kv_dtype in ("float32", "fp8")


def settings_from(args: argparse.Namespace) -> Settings:
    settings = Settings(**{field.name: getattr(args, field.name) for field in fields(Settings)})
    if settings.count is not None:
        check_count(settings.count)
    _refuse_conflicts(settings)
    _refuse_incomplete(settings)
    return settings


def _refuse_conflicts(settings: Settings) -> None:
    """Raise BadInput for two flags that exclude each other."""
    gpu_memory_flags = {
        "--gpu-memory": settings.gpu_memory,
        "--gpu-memory-utilization": settings.gpu_memory_utilization,
    }
    experiment_flags = {
        "--rate": settings.rates,
        "--trace-times": settings.trace_times,
        "--watermark": settings.watermark,
        "--victim": settings.victim,
        "--scheduler": settings.schedulers,
        "--plot": settings.plot,
    }
    simulation_flags = {
        "N": settings.count,
        "--scripts": settings.scripts,
        "--lengths": settings.lengths,
        "--max-batch-tokens": settings.token_budgets,
        "--no-prefix-cache": not settings.prefix_cache,
        "--bandwidth": settings.bandwidth,
        "--peak": settings.peak,
    }
    if settings.model:
        _refuse_any("--model", {"--preset": settings.preset})
    if settings.kv_memory:
        _refuse_any("--kv-memory", gpu_memory_flags)
    if settings.rates:
        _refuse_any("--rate", {"--trace-times": settings.trace_times})
    if settings.chat_tokens:
        _refuse_any("--chat-tokens", simulation_flags | experiment_flags)
    if settings.scripts:
        _refuse_any("--scripts", experiment_flags)


def _refuse_any(flag: str, others: Mapping[str, object]) -> None:
    """Raise BadInput if any of `others`, which maps flags to their values, was given."""
    for other, value in others.items():
        if value:
            raise BadInput(f"give either {flag} or {other}, not both")


def _refuse_incomplete(settings: Settings) -> None:
    """Raise BadInput for a flag that is empty, or that needs another flag."""
    has_gpu = settings.gpu or settings.gpu_memory
    if settings.model == "":
        raise BadInput("--model is empty")
    if settings.gpus > 1 and not (has_gpu or settings.kv_memory):
        raise BadInput("--gpus needs --gpu or --gpu-memory, or --kv-memory")
    if settings.gpu_memory_utilization and not has_gpu:
        raise BadInput("--gpu-memory-utilization needs --gpu or --gpu-memory")
    if settings.scripts and has_gpu and not settings.kv_memory:
        raise BadInput(
            "--scripts with a GPU needs --kv-memory: the scripts take whatever is free on a card, "
            "which its name or size does not tell"
        )
    if settings.trace_times and settings.lengths is None:
        raise BadInput("--trace-times needs --lengths, a trace with times")
    if settings.time_unit and not settings.trace_times:
        raise BadInput("--time-unit needs --trace-times")
    if len(settings.token_budgets) > 1 and not (len(settings.rates) == 1 or settings.trace_times):
        raise BadInput("to compare several --max-batch-tokens, give one --rate, or --trace-times")
