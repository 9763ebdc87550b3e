"""JSON values from a stream, in bounded memory."""

from paged_llama.prompts.records import check_limits

__all__ = ["check_limits"]
