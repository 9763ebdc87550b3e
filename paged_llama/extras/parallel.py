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

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paged_llama import paged
from paged_llama.base.errors import BadInput
from paged_llama.base.units import format_size
from paged_llama.budget import kv_bytes_per_token
from paged_llama.cli import driver, launch
from paged_llama.cli.arguments import ParallelOptions
from paged_llama.model import Model, build_model
from paged_llama.model.checkpoint import Read
from paged_llama.model.config import Config
from paged_llama.run import Run, prepare


@launch.talking()
def broadcast(message: object = None) -> Any:
    """Worker 0's message, for all."""
    dist.broadcast_object_list(box := [message], src=0)
    return box[0]


@launch.talking()
def gather(message: object) -> list[Any]:
    """Everyone's message, for all."""
    dist.all_gather_object(box := [None] * dist.get_world_size(), message)
    return box


@dataclass
class Worker:
    rank: int
    world: int  # how many workers there are
    all_reduce_seconds: float = 0.0

    def part(self, total: int) -> range:
        """This worker's run of `total` things. Of 3 on 2 workers, the first gets 2."""
        start, stop = (-(-total * rank // self.world) for rank in (self.rank, self.rank + 1))
        return range(start, stop)

    def share(self, c: Config) -> Config:
        """The narrower Llama. A KV head takes along the query heads that read it."""
        for count, things in ((c.kv_heads, "KV heads"), (c.hidden, "MLP units")):
            if self.world > count:
                raise BadInput(f"{self.world} workers are more than the model's {count} {things}")
        kv_heads, hidden = len(self.part(c.kv_heads)), len(self.part(c.hidden))
        heads = kv_heads * c.heads // c.kv_heads
        tied = c.tied or self.rank > 0  # only worker 0 needs an output layer
        return replace(c, heads=heads, kv_heads=kv_heads, hidden=hidden, tied=tied)

    def cut(self, c: Config, read: Read, name: str) -> Tensor:
        """Its slice of a weight: the rows that make its heads or units, or the columns for them."""
        if "_proj" not in name:
            return read(name)  # everyone has the embedding and the norms
        weight, total = read(name), c.hidden if ".mlp." in name else c.kv_heads
        axis = 1 if name.endswith(("o_proj", "down_proj")) else 0
        mine, width = self.part(total), weight.shape[axis] // total
        return weight.narrow(axis, mine.start * width, len(mine) * width).contiguous()

    def build(self, c: Config, reader: Callable[[], Read], *where: Any) -> Model:
        model = build_model(self.share(c), lambda: partial(self.cut, c, reader()), *where)
        for layer in model.layers if self.world > 1 else []:  # one alone has nothing to add up
            layer.out = partial(self.summed, layer.out)
            layer.down = partial(self.summed, layer.down)
        return model if self.rank == 0 else replace(model, head=torch.nn.Identity())

    def summed(self, matrix: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        term, began = matrix(x), time.perf_counter()
        total = term.float() if term.is_cpu else term  # the same dtype with Numba and without
        with launch.talking():
            dist.all_reduce(total)  # in place: it is now the sum
        self.all_reduce_seconds += time.perf_counter() - began
        return total.type_as(term)


class SharedCache(paged.KVCache):
    """Worker 0's cache. Whatever the scheduler asks of it, the others do to theirs."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.copies: list[tuple[int, int]] = []

    def copy(self, source: int, target: int) -> None:
        super().copy(source, target)
        self.copies.append((source, target))  # in time, as nothing is written until `compute`

    def compute(self, work: paged.Work, batch: paged.Batch | None = None) -> Tensor:
        broadcast((self.copies, [(outline(seq, count), count) for seq, count in work]))
        self.copies = []
        return super().compute(work, batch)


def outline(seq: paged.Sequence, count: int) -> SimpleNamespace:
    """All that `Batch` reads of a sequence: its new tokens, by position, and its block table."""
    new = {p: seq.tokens[p] for p in range(seq.num_computed, seq.num_computed + count)}
    return SimpleNamespace(tokens=new, num_computed=seq.num_computed, block_table=seq.block_table)


def follow(run: Run) -> int:
    """The whole life of every other worker: no scheduler, no free list, no sampling."""
    run.warm_up(paged.forward)
    cache = paged.KVCache(run)
    while step := broadcast():
        copies, work = step
        for source, target in copies:
            cache.copy(source, target)
        with torch.inference_mode():
            cache.compute(work)
    return 0


def answer(worker: Worker, run: Run) -> int:
    """Settle on one number of blocks. Then worker 0 runs the script's loop, and the rest follow."""
    setups = gather((run.config, run.dtype, run.block_size))
    if any(setup != setups[0] for setup in setups):
        raise BadInput("the workers differ in their --model, --dtype or --block-size")
    slots = min(gather(run.num_blocks)) * run.block_size  # most heads, so fewest blocks
    # Each loads its share here, and `gather` waits for the slowest before the clock starts.
    own = replace(run, config=run.model.config, kv_memory=slots * run.kv_bytes_per_token)
    weights, pools = gather(own.weight_bytes), gather(own.kv_memory)
    if worker.rank > 0:
        return follow(own)

    def generate(whole: Run) -> Iterator[paged.Work]:
        cache = SharedCache(own)
        scheduler = paged.start(whole, cache)
        whole.stats.extra |= {"worker_weight_bytes": weights, "worker_kv_bytes": pools}
        sizes = (" + ".join(map(format_size, each)) for each in (weights, pools))
        whole.stats.remarks = ["Workers: {} of weights, {} of KV cache".format(*sizes)]
        for work in paged.decode(scheduler, cache.compute):
            whole.stats.extra["all_reduce_seconds"] = worker.all_reduce_seconds
            yield work
        broadcast(None)  # no more steps

    per_token = kv_bytes_per_token(run.config, run.dtype)  # the printout is of all heads
    whole = replace(run, kv_bytes_per_token=per_token, kv_memory=sum(pools))
    return driver.answer(replace(whole, extra={"workers": worker.world}), generate)


def main(options: ParallelOptions) -> int:
    with launch.Group(options.workers, options.device) as group:
        worker = Worker(group.rank, group.world)
        run = prepare(
            replace(options, device=group.device),
            with_prompts=worker.rank == 0,
            share=worker.share,
            build=worker.build,
            sharers=group.sharers,
        )
        group.start()  # only now, so that a mistake or a download is met once
        return answer(worker, run)
