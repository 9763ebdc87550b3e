"""Tensor parallelism: one block table, several workers.   python -m paged_llama parallel 8

Attention heads do not look at each other, and neither do the MLP's hidden units. So each worker
can hold some of both, and run the script's `forward` on what is simply a narrower Llama:

    worker 0:  x -> qkv -> attention, heads 0-5 -> out -+-> x -> gate_up -> down -+-> x
                                                       (+)                       (+)
    worker 1:  x -> qkv -> attention, heads 6-8 -> out -+-> x -> gate_up -> down -+-> x

`out` and `down` mix all heads and all units, so a worker gets only one term of their result. Each
(+) is an all-reduce, which adds up the terms and gives every worker the sum.

The scheduler and the block manager do not change, and run on worker 0 alone. Block 7 is block 7 on
every worker, where it holds the keys and values of that worker's heads. So worker 0 sends out each
step's tokens and block tables, and nobody ever sends a key or a value.
"""

import argparse
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor

from paged_llama import paged
from paged_llama.base.errors import BadInput
from paged_llama.base.units import format_size
from paged_llama.budget import Footprint, kv_bytes_per_token
from paged_llama.cli import driver, launch
from paged_llama.cli.flags import options_from
from paged_llama.extras.flags import DEFAULT_WORKERS
from paged_llama.model import Model, build_model
from paged_llama.model.checkpoint import Read
from paged_llama.model.config import Config
from paged_llama.options import Options
from paged_llama.paged import Work
from paged_llama.run import Run, prepare
from paged_llama.stats import Stats

# ---- Splitting the model -----------------------------------------------------------------------


@dataclass
class Shard:
    """One worker's part of the model."""

    rank: int  # the worker's number, from 0
    world_size: int  # how many workers there are
    all_reduce_seconds: float = 0.0

    def own(self, total: int) -> range:
        """Which of `total` heads or units are this worker's. Of 3 on 2 workers, the first has 2."""
        start = math.ceil(total * self.rank / self.world_size)
        stop = math.ceil(total * (self.rank + 1) / self.world_size)
        return range(start, stop)

    def narrow_config(self, config: Config) -> Config:
        """The narrower Llama. A KV head takes along the query heads that read it."""
        for count, things in (config.kv_heads, "KV heads"), (config.hidden, "MLP units"):
            if self.world_size > count:
                message = f"{self.world_size} workers are more than the model's {count} {things}"
                raise BadInput(message, field="workers")
        kv_heads = len(self.own(config.kv_heads))
        return replace(
            config,
            kv_heads=kv_heads,
            heads=kv_heads * config.heads // config.kv_heads,
            hidden=len(self.own(config.hidden)),
            # Only worker 0 needs an output layer, and a tied model loads none of its own.
            tied=config.tied or self.rank > 0,
        )

    def read_slice(self, config: Config, read: Read, name: str) -> Tensor:
        """This worker's slice of a weight."""
        weight = read(name)
        if "_proj" not in name:
            return weight  # every worker has the whole embedding and the norms
        # A head or a unit has rows in the matrices that make it, and columns in those that use it.
        axis = 1 if name.endswith(("o_proj", "down_proj")) else 0
        total = config.hidden if ".mlp." in name else config.kv_heads
        width = weight.shape[axis] // total  # of one head or unit
        own = self.own(total)
        return weight.narrow(axis, own.start * width, len(own) * width).contiguous()

    def build(
        self,
        config: Config,
        reader: Callable[[], Read],
        device: torch.device,
        dtype: torch.dtype,
        quantization: str | None,
    ) -> Model:
        """`build_model` from the slices, with an all-reduce after `out` and after `down`."""

        def slice_reader() -> Read:
            return partial(self.read_slice, config, reader())

        model = build_model(self.narrow_config(config), slice_reader, device, dtype, quantization)
        if self.world_size > 1:
            for layer in model.layers:
                layer.out = partial(self.summed, layer.out)
                layer.down = partial(self.summed, layer.down)
        if self.rank > 0:  # nobody wants its logits
            return replace(model, head=torch.nn.Identity())
        return model

    def summed(self, matrix: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Multiply by this worker's columns of a matrix, and add the other workers' terms."""
        term = matrix(x)
        began = time.perf_counter()
        # All must send one dtype. On a CPU, the matmul's depends on whether a machine has Numba.
        total = term.float() if term.is_cpu else term
        launch.all_reduce(total)
        self.all_reduce_seconds += time.perf_counter() - began
        return total.type_as(term)


# ---- Taking each step together -----------------------------------------------------------------


class SequenceView(NamedTuple):
    """All that `Batch` reads of a `Sequence`, which is far less to send."""

    tokens: dict[int, int]  # only the new ones, by position
    num_computed: int
    block_table: list[int]


class Step(NamedTuple):
    """What worker 0 tells the others before each forward pass."""

    copies: list[tuple[int, int]]  # for copy-on-write: (source block, target block)
    work: list[tuple[SequenceView, int]]


class LeaderCache(paged.KVCache):
    """Worker 0's cache. Whatever the scheduler asks of it, the others do to theirs."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.copies: list[tuple[int, int]] = []  # since the last step

    def copy(self, source: int, target: int) -> None:
        """The others can copy later, as no block is written before the next `compute`."""
        super().copy(source, target)
        self.copies.append((source, target))

    def compute(self, work: Work, batch: paged.Batch | None = None) -> Tensor:
        step = Step(self.copies, work=[])
        for seq, count in work:
            positions = range(seq.num_computed, seq.num_computed + count)
            new_tokens = {position: seq.tokens[position] for position in positions}
            step.work.append((SequenceView(new_tokens, seq.num_computed, seq.block_table), count))
        launch.broadcast(step)
        self.copies = []
        return super().compute(work, batch)


def lead(shard: Shard, scheduler: paged.Scheduler, cache: LeaderCache) -> Iterator[Work]:
    """Worker 0 runs the script's own loop."""
    for work in paged.decode(scheduler, cache.compute):
        scheduler.stats.extra["all_reduce_seconds"] = shard.all_reduce_seconds
        yield work
    launch.broadcast(None)  # no more steps


def follow(run: Run) -> None:
    """Every other worker only computes. It has no scheduler, no free list and no sampling."""
    run.loader.warm_up(paged.forward)
    cache = paged.KVCache(run)
    while True:
        step: Step | None = launch.broadcast()
        if step is None:
            return
        for source, target in step.copies:
            cache.copy(source, target)
        with torch.inference_mode():
            cache.compute(cast(Work, step.work))


# ---- Running it --------------------------------------------------------------------------------


def prepare_shard(options: Options, place: launch.Place) -> tuple[Shard, Run]:
    """This worker's run, in which the weights and the budget are those of its shard."""
    shard = Shard(place.rank, place.world_size)
    footprint = Footprint(shard=shard.narrow_config, workers_on_device=place.workers_on_device)
    with launch.room_for_nccl(place):
        run = prepare(
            replace(options, device=place.device),
            with_prompts=place.rank == 0,
            footprint=footprint,
            build=shard.build,
        )
    return shard, run


def agree_on_pool(run: Run) -> Run:
    """A block exists on every worker, so all take the fewest blocks that any has room for."""
    setups = launch.gather((run.config, run.dtype, run.block_size))
    if any(setup != setups[0] for setup in setups):
        raise BadInput("the workers differ in their --model, --dtype or --block-size")
    num_blocks = min(launch.gather(run.num_blocks))
    return replace(run, kv_memory=num_blocks * run.block_size * run.kv_bytes_per_token)


def work_together(shard: Shard, run: Run) -> int:
    """What every worker does once all are connected. Returns the exit status."""
    # `run.model` loads the shard. The next `gather` waits for the slowest, before the clock starts.
    own = replace(agree_on_pool(run), config=run.model.config)
    weight_bytes = launch.gather(own.weight_bytes)
    kv_bytes = launch.gather(own.kv_memory)
    if shard.rank > 0:
        follow(own)
        return 0

    # The printout is of the whole model: all its heads, and all the workers' memory.
    whole = replace(
        run,
        weight_bytes=sum(weight_bytes),
        kv_memory=sum(kv_bytes),
        kv_bytes_per_token=kv_bytes_per_token(run.config, run.dtype),
        extra_config={"workers": shard.world_size},
    )

    def generate(whole: Run) -> Iterator[Work]:
        cache = LeaderCache(own)
        scheduler = paged.start(whole, cache)
        report_sizes(scheduler.stats, weight_bytes, kv_bytes)
        return lead(shard, scheduler, cache)

    return driver.answer(whole, generate)


def report_sizes(stats: Stats, weight_bytes: list[int], kv_bytes: list[int]) -> None:
    """Put each worker's sizes in the JSON and the printout."""
    stats.extra["worker_weight_bytes"] = weight_bytes
    stats.extra["worker_kv_bytes"] = kv_bytes
    weights = " + ".join(format_size(size) for size in weight_bytes)
    pools = " + ".join(format_size(size) for size in kv_bytes)
    stats.remarks = [f"Workers: {weights} of weights, {pools} of KV cache"]


def run_worker(options: Options, place: launch.Place) -> int:
    shard, run = prepare_shard(options, place)
    return work_together(shard, run)


def main(args: argparse.Namespace) -> int:
    options = options_from(args)
    if dist.is_torchelastic_launched():  # torchrun has started this command once for each worker
        place = launch.torchrun_place(args.workers, options.device)
        with launch.connected(place):
            return run_worker(options, place)

    # Worker 0 prepares before it starts the others, so that a mistake or a download is met once.
    place = launch.leader_place(args.workers or DEFAULT_WORKERS, options.device)
    shard, run = prepare_shard(options, place)
    with launch.started_followers(place, partial(run_worker, options)):
        return work_together(shard, run)
