"""What the scripts need that is not about paging, and a Python API over the paged script."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from paged_llama.api.llm import LLM, CompletionOutput, RequestOutput
    from paged_llama.sampling_params import SamplingParams

__all__ = ["LLM", "CompletionOutput", "RequestOutput", "SamplingParams"]


def __getattr__(name: str) -> object:
    """Import the API on first use: it brings in torch, and --help must not wait for that."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from paged_llama.api import llm

    return getattr(llm, name)
