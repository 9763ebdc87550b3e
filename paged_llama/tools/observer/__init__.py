"""What `watch` and `replay` both see: the real scheduler, with its decisions put into words."""

from paged_llama.tools.observer.events import Event, letters, listed
from paged_llama.tools.observer.observer import HeldBlock, Look, Moment, Observer, observe
from paged_llama.tools.observer.pool import ObservedPool, start_observed

__all__ = [
    "Event",
    "HeldBlock",
    "Look",
    "Moment",
    "ObservedPool",
    "Observer",
    "letters",
    "listed",
    "observe",
    "start_observed",
]
