"""CUDA graphs: record a decoding step once, and replay it.      python -m paged_llama graphs 49

A decoding step launches hundreds of small kernels, and Python can take longer to launch them than
the GPU takes to run them. A CUDA graph records the launches, and then repeats them all in one call.
But it repeats them exactly: the same shapes, and the same addresses.

The sequences change from step to step, but with paging the addresses do not. The pool never moves,
and the kernel finds a sequence's keys through a table that it reads as it runs. So a few small
buffers describe a whole step, and are overwritten before each replay. A slot is (block, offset):

    row   id   position   slot     keys   block table
    0     91   37         (9, 5)   38     7  3  9  .
    1     12   20         (4, 4)   21     2  4  .  .
    2     55   16         (8, 0)   17     5  8  .  .
    3     0    0          (S, 0)   1      S  .  .  .      padding, in a spare block S

Each graph has one batch size, so a batch is padded up to the next of a few sizes. A step that
includes a prefill has no fixed shape, so it runs eagerly, which means without a graph.

On a CPU there is nothing to record. The same padded steps run from the same buffers, for no gain.
"""

import argparse
import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from paged_llama import paged
from paged_llama.base.errors import BadInput
from paged_llama.base.terminal import note
from paged_llama.cli import driver
from paged_llama.cli.flags import options_from
from paged_llama.paged import Batch, KVCache, Sequence, Work
from paged_llama.request import Request
from paged_llama.run import Run, prepare

BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
# The largest accepted difference between replayed and eager logits, as a fraction of the largest
# logit. The two can differ because a matmul may round differently for another number of rows.
TOLERANCE = 0.05


class FixedStep:
    """A decoding step of one batch size, whose inputs always lie at the same addresses."""

    def __init__(self, cache: KVCache, size: int) -> None:
        self.cache = cache
        self.size = size
        run = cache.run

        # A padding row is computed like any other, so it writes a key and a value somewhere.
        # Those go to the cache's last block, which is not in the scheduler's pool.
        spare_block = run.num_blocks - 1
        self.padding = Sequence(Request(prompt=[0], max_tokens=1), tokens=[0])
        self.padding.block_table = [spare_block]

        # The buffers are an ordinary Batch, with tables wide enough for the longest sequence.
        self.buffers = Batch([(self.padding, 1)] * size, run.block_size, run.device)
        width = math.ceil(run.max_seq_len / run.block_size)
        self.buffers.block_tables = self.buffers.block_tables.repeat(1, width)
        self.buffers.max_k = width * run.block_size

    def load(self, work: Work) -> None:
        """Copy a step's inputs into the buffers in place, as a graph reads fixed addresses."""
        padded = work + [(self.padding, 1)] * (self.size - len(work))
        batch = Batch(padded, self.cache.run.block_size, torch.device("cpu"))
        self.buffers.ids.copy_(batch.ids)
        self.buffers.positions.copy_(batch.positions)
        self.buffers.blocks.copy_(batch.blocks)
        self.buffers.offsets.copy_(batch.offsets)
        self.buffers.cu_seqlens_k.copy_(batch.cu_seqlens_k)
        # Further columns keep old entries. No kernel reads beyond a sequence's length.
        width = batch.block_tables.shape[1]
        self.buffers.block_tables[:, :width].copy_(batch.block_tables)

    def replay(self) -> Tensor:
        """Run the model on the buffers' current contents, and return the logits."""
        # Given a Batch, `compute` uses its first argument only to check the block numbers.
        return self.cache.compute([(self.padding, 1)], self.buffers)


class GraphStep(FixedStep):
    """The same step, recorded as a CUDA graph."""

    def __init__(self, cache: KVCache, size: int) -> None:
        super().__init__(cache, size)
        super().replay()  # a warm-up, so that the libraries' one-time setup is not recorded
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):  # in here, kernels are recorded and not run
            self.logits = super().replay()

    def replay(self) -> Tensor:
        self.graph.replay()
        return self.logits  # every replay writes to this same tensor


class Replayer:
    """Computes decoding steps from fixed buffers, and all other steps eagerly."""

    def __init__(self, run: Run, cache: KVCache) -> None:
        self.cache = cache
        self.stats = run.stats
        self.step_cls = GraphStep if run.device.type == "cuda" else FixedStep
        self.steps: dict[int, FixedStep | None] = {}  # by batch size; None if it failed its check
        self.stats.extra["replayed_steps"] = 0

    def compute(self, work: Work) -> Tensor:
        """Takes the place of KVCache.compute."""
        step = self.step_for(work)
        if step is None:
            return self.cache.compute(work)
        step.load(work)
        logits = step.replay()
        self.stats.extra["replayed_steps"] += 1
        replayed = self.stats.extra["replayed_steps"]
        self.stats.remarks = [f"Steps replayed from fixed buffers: {replayed:,}"]
        return logits[: len(work)]

    def step_for(self, work: Work) -> FixedStep | None:
        """The smallest fixed step that holds this work. Each is made when it is first needed."""
        has_prefill = any(count > 1 for _, count in work)
        if has_prefill or len(work) > max(BATCH_SIZES):
            return None
        size = min(size for size in BATCH_SIZES if size >= len(work))
        if size not in self.steps:
            with self.stats.untimed():
                self.steps[size] = self.make_checked_step(size, work)
        return self.steps[size]

    def make_checked_step(self, size: int, work: Work) -> FixedStep | None:
        """Build a fixed step, and return it only if its logits match those of an eager step.

        A graph that has captured a stale input raises no error, so only a comparison finds it.
        Computing a step twice does no harm: the same keys and values go to the same slots.
        """
        step = self.step_cls(self.cache, size)
        step.load(work)
        replayed = step.replay()[: len(work)]
        eager = self.cache.compute(work)
        is_close = (replayed - eager).abs() <= TOLERANCE * eager.abs().max()  # False for NaN
        if is_close.logical_not().any():
            note(f"a replayed step of {size} disagrees with an eager one, so those run eagerly")
            return None
        return step


def with_replayable_attention(run: Run) -> Run:
    """The same run, with a kernel that reads the sequences' lengths from the buffers.

    Plain torch attention reads them from a Python list, so on a CPU blockwise replaces it.
    On a GPU blockwise will not do either: it copies the lengths to the CPU, which a graph cannot
    record.
    """
    if run.device.type == "cuda" and run.kernel.device != "cuda":
        message = f"{run.attention} attention cannot be recorded: use flash, varlen or triton"
        raise BadInput(message, field="attention")
    if run.attention != "torch":
        return run
    if run.options.attention == "torch":
        message = "--attention torch cannot run from fixed buffers: use cpu or blockwise"
        raise BadInput(message, field="attention")
    return replace(run, attention="blockwise")


def with_spare_block(run: Run) -> Run:
    """A run whose cache has one block more than the scheduler's pool."""
    num_blocks = run.num_blocks + 1
    kv_memory = num_blocks * run.block_size * run.kv_bytes_per_token
    return replace(run, kv_memory=kv_memory, max_blocks=num_blocks)


def generate(run: Run) -> Iterator[Work]:
    cache = KVCache(with_spare_block(run))
    scheduler = paged.start(run, cache)
    return paged.decode(scheduler, Replayer(run, cache).compute)


def main(args: argparse.Namespace) -> int:
    run = prepare(options_from(args))
    return driver.answer(with_replayable_attention(run), generate)
