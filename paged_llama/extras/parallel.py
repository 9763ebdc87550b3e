"""Tensor parallelism: one block table, several workers.   python -m paged_llama parallel 8

Attention heads are independent of each other, and so are the MLP's hidden units. So each worker
process can hold some of both, and run llama3-paged.py's `forward` on a narrower Llama:

    worker 0:  x -> qkv -> attention, heads 0-5 -> out -+-> x -> gate_up -> down -+-> x
                                                       (+)                       (+)
    worker 1:  x -> qkv -> attention, heads 6-8 -> out -+-> x -> gate_up -> down -+-> x

The matrices `out` and `down` sum over all heads and all units, so each worker computes only a
partial sum. Each (+) is an all-reduce, which adds the partial sums and gives all workers the total.

The scheduler and the block manager do not change, and run on worker 0 alone. Block 7 is block 7 on
every worker, where it holds the keys and values of that worker's heads. So worker 0 sends out each
step's tokens and block tables, and nobody ever sends a key or a value.

cli/launch/ starts the workers and connects them.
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
        """This worker's range of `total` heads or units. Two workers split 3 as [0, 1] and [2]."""
        start = math.ceil(total * self.rank / self.world_size)
        stop = math.ceil(total * (self.rank + 1) / self.world_size)
        return range(start, stop)

    def narrow_config(self, config: Config) -> Config:
        """The config of this worker's part. Query heads go with the KV head that they read."""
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
            # Only worker 0 computes logits. Marking the others as tied skips loading `lm_head`.
            tied=config.tied or self.rank > 0,
        )

    def read_slice(self, config: Config, read: Read, name: str) -> Tensor:
        """This worker's slice of a weight."""
        weight = read(name)
        if "_proj" not in name:
            return weight  # every worker has the whole embedding and the norms
        # A matrix is (outputs, inputs). The heads or units are the inputs of o_proj and down_proj,
        # and the outputs of all the other projections.
        axis = 1 if name.endswith(("o_proj", "down_proj")) else 0
        total = config.hidden if ".mlp." in name else config.kv_heads
        width = weight.shape[axis] // total  # the rows or columns per KV head or unit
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
                layer.out = partial(self.matmul_and_all_reduce, layer.out)
                layer.down = partial(self.matmul_and_all_reduce, layer.down)
        if self.rank > 0:  # only worker 0 computes logits
            return replace(model, head=torch.nn.Identity())
        return model

    def matmul_and_all_reduce(self, matrix: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Multiply by this worker's columns of a matrix, and add the other workers' results."""
        partial_sum = matrix(x)
        began = time.perf_counter()
        # All workers must send the same dtype. On a CPU, the matmul's output dtype depends on
        # whether that machine has Numba, so CPU workers always send float32.
        total = partial_sum.float() if partial_sum.is_cpu else partial_sum
        launch.all_reduce(total)
        self.all_reduce_seconds += time.perf_counter() - began
        return total.type_as(partial_sum)


# ---- Taking each step together -----------------------------------------------------------------


class SequenceView(NamedTuple):
    """The fields of a `Sequence` that `Batch` reads. Sending the whole sequence would be slow."""

    tokens: dict[int, int]  # position -> token, for this step's new tokens only
    num_computed: int
    block_table: list[int]


class Step(NamedTuple):
    """What worker 0 tells the others before each forward pass."""

    copies: list[tuple[int, int]]  # for copy-on-write: (source block, target block)
    work: list[tuple[SequenceView, int]]  # like `Work`: (sequence, how many tokens it computes)


class LeaderCache(paged.KVCache):
    """Worker 0's cache. It broadcasts each copy and each step, for the other workers to repeat."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.copies: list[tuple[int, int]] = []  # since the last step

    def copy(self, source: int, target: int) -> None:
        """The copy is sent with the next step. That is safe: no block is computed before then."""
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
    """Worker 0's loop, which is `decode` from llama3-paged.py."""
    for work in paged.decode(scheduler, cache.compute):
        scheduler.stats.extra["all_reduce_seconds"] = shard.all_reduce_seconds
        yield work
    launch.broadcast(None)  # no more steps


def follow(run: Run) -> None:
    """The other workers' loop: receive a step and compute it. They never schedule or sample."""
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
    """Every block exists on every worker, so shrink the pool to the smallest of the workers'."""
    setups = launch.gather((run.config, run.dtype, run.block_size))
    if any(setup != setups[0] for setup in setups):
        raise BadInput("the workers differ in their --model, --dtype or --block-size")
    num_blocks = min(launch.gather(run.num_blocks))
    return replace(run, kv_memory=num_blocks * run.block_size * run.kv_bytes_per_token)


def run_connected(shard: Shard, run: Run) -> int:
    """What every worker does once all are connected. Returns the exit status."""
    own = agree_on_pool(run)  # this worker's run, as opposed to `whole` below
    own = replace(own, config=run.model.config)  # the first use of `run.model` loads the shard
    # `gather` waits for every worker, so loading is over before the clock starts.
    weight_bytes = launch.gather(own.weight_bytes)
    kv_bytes = launch.gather(own.kv_memory)
    if shard.rank > 0:
        follow(own)
        return 0

    # The printout describes the whole model: all its heads, and all the workers' memory.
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
    return run_connected(shard, run)


def main(args: argparse.Namespace) -> int:
    options = options_from(args)
    if dist.is_torchelastic_launched():  # torchrun has started this command once for each worker
        place = launch.torchrun_place(args.workers, options.device)
        with launch.connected(place):
            return run_worker(options, place)

    # Worker 0 prepares before it starts the others, so that it alone downloads or reports errors.
    place = launch.leader_place(args.workers or DEFAULT_WORKERS, options.device)
    shard, run = prepare_shard(options, place)
    with launch.started_followers(place, partial(run_worker, options)):
        return run_connected(shard, run)
