"""What `replay` can record: the script's scheduler, a user's, or a lesson.

Each function is the `generate` of the script or of that lesson, with an observer added.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from paged_llama import paged
from paged_llama.api.rules import checked
from paged_llama.extras.speculate import Speculator
from paged_llama.extras.window import WindowCache, WindowPool, WindowScheduler
from paged_llama.run import Run
from paged_llama.tools.observer import Look, ObservedPool, observe, start_observed

Steps = Iterator[paged.Work]


@dataclass(frozen=True)
class WindowSize:
    blocks: int
    sinks: int


class ObservedWindowPool(ObservedPool, WindowPool):
    """In this order of bases, the `super()` of ObservedPool's methods is the lesson's pool."""


def plain(run: Run, look: Look) -> Steps:
    cache = paged.KVCache(run)
    scheduler = start_observed(run, cache)
    return observe(run, scheduler, cache.compute, look)


def with_scheduler(run: Run, look: Look, scheduler_cls: type[paged.Scheduler]) -> Steps:
    cache = paged.KVCache(run)
    scheduler = start_observed(run, cache, scheduler_cls)
    return observe(run, scheduler, cache.compute, look, decode=checked)


def with_speculation(run: Run, look: Look, draft: int) -> Steps:
    cache = paged.KVCache(run)
    scheduler = start_observed(run, cache, partial(Speculator, draft=draft))
    assert isinstance(scheduler, Speculator)
    return observe(run, scheduler, partial(scheduler.compute, cache), look)


def with_window(run: Run, look: Look, size: WindowSize) -> Steps:
    cache = WindowCache(run)
    pool_cls = partial(ObservedWindowPool, window=size.blocks, sinks=size.sinks)
    scheduler = start_observed(run, cache, WindowScheduler, pool_cls)
    return observe(run, scheduler, cache.compute, look)
