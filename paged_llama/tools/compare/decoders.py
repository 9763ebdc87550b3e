"""The decoders that can be compared. From one to the next, a single thing changes:

    naive       static batches, and a row of --max-seq-len slots for each request
    reserved    the same reservation, but continuous batching
    tight       a reservation of only the prompt and the request's token limit
    paged       no reservation: blocks as they are needed
    sharing     the prefix cache as well, which is llama3-paged.py as it stands

All have the same weights and the same memory budget. --include can add two lessons from extras/,
int8 and vattention, and --scheduler adds a user's class.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch

from paged_llama import paged
from paged_llama.api.rules import checked
from paged_llama.base.errors import BadInput
from paged_llama.cli import driver
from paged_llama.run import Run
from paged_llama.tools.compare import waves
from paged_llama.tools.compare.reserving import ReservingScheduler, tight_slots

WARM_UP_TOKENS = 64


@dataclass(frozen=True)
class Decoder:
    """One way to answer the requests: a run's settings, and the loop that generates."""

    run: Run  # never answered itself: each measurement uses a `fresh_run`
    scheduler_cls: Callable[..., paged.Scheduler] = paged.Scheduler  # for the paged script's loop
    own_loop: driver.Generate | None = None  # if given, it runs in place of that loop

    def generate(self, run: Run) -> Iterator[object]:
        if self.own_loop:
            return self.own_loop(run)
        cache = paged.KVCache(run)
        scheduler = paged.start(run, cache, self.scheduler_cls)
        return checked(scheduler, cache.compute)

    def fresh_run(self, count: int | None = None) -> Run:
        """An unanswered copy of the requests, or of the first `count` of them."""
        return replace(self.run, requests=self.run.requests[:count]).again()

    def warm_up(self) -> None:
        """Two untimed steps, so that no decoder's time includes one-off start-up costs."""
        accepted = [request for request in self.run.again().requests if not request.error]
        short = [
            replace(request, prompt=request.prompt[:WARM_UP_TOKENS], max_tokens=2)
            for request in accepted[:1]
        ]
        trial = replace(self.run.again(), requests=short)
        driver.drive(trial, self.generate, progress=False)
        free_cache(trial)


def free_cache(run: Run) -> None:
    """Free a decoder's KV cache, because the next decoder needs the whole memory budget."""
    run.blocks = None  # the pool keeps the cache alive, through its `on_copy` callback
    torch.cuda.empty_cache()


def _without_sharing(run: Run) -> Run:
    return replace(run, options=replace(run.options, prefix_cache=False))


def _naive(run: Run) -> Decoder:
    return Decoder(replace(run, paged=False), own_loop=waves.generate)


def _reserved(run: Run) -> Decoder:
    """Runs as many requests at once as the naive decoder.

    Each reservation is rounded up to whole blocks, and the pool is resized to hold all of them.
    """
    rows = waves.rows_that_fit(run)
    if rows == 0:
        raise run.no_room_for(1)
    capacity = rows * math.ceil(run.max_seq_len / run.block_size)
    kv_memory = capacity * run.block_size * run.kv_bytes_per_token
    scheduler_cls = partial(
        ReservingScheduler, capacity=capacity, slots_for=lambda request: run.max_seq_len
    )
    return Decoder(replace(_without_sharing(run), kv_memory=kv_memory), scheduler_cls)


def _tight(run: Run) -> Decoder:
    scheduler_cls = partial(ReservingScheduler, capacity=run.num_blocks, slots_for=tight_slots)
    return Decoder(_without_sharing(run), scheduler_cls)


def _paged(run: Run) -> Decoder:
    return Decoder(_without_sharing(run))


def _sharing(run: Run) -> Decoder:
    return Decoder(run)


def _int8(run: Run) -> Decoder:
    from paged_llama.extras import int8

    return Decoder(int8.adapt(_without_sharing(run)), own_loop=int8.generate)


def _vattention(run: Run) -> Decoder:
    from paged_llama.extras import vattention

    return Decoder(vattention.adapt(run), own_loop=vattention.generate)


# The decoders run in this order. vattention is last, as it may run out of memory.
MAKERS: dict[str, Callable[[Run], Decoder]] = {
    "naive": _naive,
    "reserved": _reserved,
    "tight": _tight,
    "paged": _paged,
    "sharing": _sharing,
    "int8": _int8,
    "vattention": _vattention,
}


def make_decoders(
    run: Run, names: set[str], schedulers: list[type[paged.Scheduler]]
) -> dict[str, Decoder]:
    """Our decoders with these names, and then one for each of a user's schedulers."""
    decoders = {name: make(run) for name, make in MAKERS.items() if name in names}
    for scheduler_cls in schedulers:
        name = scheduler_cls.__name__
        if name in decoders:
            raise BadInput(f"--scheduler: two decoders are called {name}; rename a class")
        decoders[name] = Decoder(run, scheduler_cls)
    return decoders
