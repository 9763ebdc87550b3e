"""Lets `watch` and `replay` follow the real scheduler as it runs, without changing what it does.

pool.py         a block manager that reports each change to a block table
events.py       turns those reports into events, each with a sentence
observer.py     runs the decoding loop, and calls a viewer at every step
"""

from paged_llama.tools.observer.events import Event, name_blocks, request_name
from paged_llama.tools.observer.observer import (
    HeldBlock,
    Moment,
    Observer,
    StepCallback,
    generate_observed,
    observe,
)
from paged_llama.tools.observer.pool import ObservedPool, start_observed

__all__ = [
    "Event",
    "HeldBlock",
    "Moment",
    "ObservedPool",
    "Observer",
    "StepCallback",
    "generate_observed",
    "name_blocks",
    "observe",
    "request_name",
    "start_observed",
]
