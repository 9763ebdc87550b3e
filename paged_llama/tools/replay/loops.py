"""The generation loops that `replay` can record, besides the paged script's own.

Each is the `generate` of the script or of a lesson in extras/, with an observer added. command.py
chooses one.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from paged_llama import paged
from paged_llama.api.rules import checked
from paged_llama.extras.speculate import Speculator
from paged_llama.extras.window import WindowCache, WindowPool, WindowScheduler
from paged_llama.run import Run
from paged_llama.tools.observer import ObservedPool, StepCallback, observe, start_observed


class ObservedGenerate(Protocol):
    """Like a script's `generate`, but it calls `on_step` as it goes."""

    def __call__(self, run: Run, on_step: StepCallback) -> Iterator[paged.Work]: ...


@dataclass(frozen=True)
class WindowSize:
    blocks: int  # the latest blocks, which slide
    sinks: int  # the first blocks, which always stay


class ObservedWindowPool(ObservedPool, WindowPool):
    """ObservedPool comes first, so that its calls to `super()` reach WindowPool."""


def with_scheduler(
    run: Run, on_step: StepCallback, scheduler_cls: type[paged.Scheduler]
) -> Iterator[paged.Work]:
    """--scheduler: a user's class. `checked` reports any rule that it breaks."""
    cache = paged.KVCache(run)
    scheduler = start_observed(run, cache, scheduler_cls)
    return observe(run, scheduler, cache.compute, on_step, decode=checked)


def with_speculation(run: Run, on_step: StepCallback, draft: int) -> Iterator[paged.Work]:
    """--lesson speculate: up to `draft` guessed tokens for a sequence in each step."""
    cache = paged.KVCache(run)
    scheduler = start_observed(run, cache, partial(Speculator, draft=draft))
    assert isinstance(scheduler, Speculator)
    return observe(run, scheduler, partial(scheduler.compute, cache), on_step)


def with_window(run: Run, on_step: StepCallback, size: WindowSize) -> Iterator[paged.Work]:
    """--lesson window: sliding-window attention."""
    cache = WindowCache(run)
    pool_cls = partial(ObservedWindowPool, window=size.blocks, sinks=size.sinks)
    scheduler = start_observed(run, cache, WindowScheduler, pool_cls)
    return observe(run, scheduler, cache.compute, on_step)
