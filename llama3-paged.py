"""Llama 3 batch decoding with PagedAttention.       49 requests: python llama3-paged.py 49

To choose the next token, attention reads a key and a value for every earlier token. They are
kept in the KV cache, and nobody knows beforehand how long an answer will be. llama3-naive.py
reserves room for the longest one. Here the cache is cut into small blocks, a sequence takes one
only when it has a token to put there, and a block table remembers which ones it got:

    tokens, 4 to a block   | The sky is blue | because air bends the | short _ _ _ |
    logical block                   0                    1                  2
    block table            [        7,                   2,                 5      ]  physical

Tables can share blocks. Prompts that begin alike do (the prefix cache), and so do several answers
to one prompt (samples). If blocks run out, the youngest sequence gives its own back and waits
(preemption). `decode`, at the bottom, drives it all, and docs/guide.md works through an example.

A slot is the room for one token. A `Run` holds the model, the options and the requests.
Shapes: T tokens in this step, S sequences, H query heads, G key/value heads, D head size.
"""

from paged_llama import cli

if __name__ == "__main__":
    cli.check_arguments("paged")  # answers --help before the slow import of torch

import hashlib
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from enum import Enum
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from paged_llama import kernels, sampling
from paged_llama.model import Attend, Model
from paged_llama.request import Request
from paged_llama.run import Run
from paged_llama.stats import Stats

# ---- Llama 3: the same in both scripts. On a CPU, @fusable swaps in a faster version. ----------


@kernels.fusable
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


@kernels.fusable
def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, dim=-1)  # each pair (a, b) turns by an angle that tells its position
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)


@kernels.fusable
def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


def forward(model: Model, ids: Tensor, positions: Tensor, last: Tensor, attend: Attend) -> Tensor:
    """Logits for the tokens at the indices `last`. Only `attend` looks at other tokens."""
    c = model.config
    x = model.embed(ids)  # (T, dim)
    angles = positions[:, None, None] * model.rope_frequencies  # (T, 1, D/2)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    for index, layer in enumerate(model.layers):
        qkv = layer.qkv(rms_norm(x, layer.attention_norm, c.eps)).view(len(ids), -1, c.head_dim)
        q, k, v = qkv.split_with_sizes([c.heads, c.kv_heads, c.kv_heads], dim=1)
        x = x + layer.out(attend(index, rope(q, cos, sin), rope(k, cos, sin), v).flatten(1))
        x = x + layer.down(swiglu(layer.gate_up(rms_norm(x, layer.mlp_norm, c.eps))))
    return model.head(rms_norm(x[last], model.norm, c.eps))


# ---- Sequences and their blocks ----------------------------------------------------------------

Status = Enum("Status", ["WAITING", "RUNNING", "FINISHED"])


class Sequence:
    """A prompt and one answer to it, so far."""

    def __init__(self, request: Request, tokens: list[int], sample: int = 0) -> None:
        self.request, self.tokens, self.sample = request, list(tokens), sample
        self.random = request.random_stream(sample)
        self.status = Status.WAITING
        self.num_computed = 0  # how many of the tokens have their keys and values in the cache
        self.block_table: list[int] = []  # logical block -> physical block
        self.hashes: list[bytes] = []  # logical block -> its hash, for the prefix cache


class BlockManager:
    """Hands out physical blocks. They are only numbers here: block 7 is block 7 in every layer."""

    def __init__(self, num_blocks: int, block_size: int, prefix_cache: bool = True) -> None:
        self.num_blocks, self.block_size, self.prefix_cache = num_blocks, block_size, prefix_cache
        self.ref_count = [0] * num_blocks  # how many block tables name each block
        # An ordered set, taken from the front. A freed block keeps its contents and its hash
        # until it is taken again, so this is also the prefix cache's order of eviction.
        self.free: OrderedDict[int, None] = OrderedDict.fromkeys(range(num_blocks))
        self.block_of: dict[bytes, int] = {}  # the prefix cache: hash -> physical block
        self.hash_of: dict[int, bytes] = {}  # and the reverse
        self.on_copy: Callable[[int, int], None] = lambda source, target: None  # moves the data
        self.copies = 0

    def blocks_for(self, num_tokens: int) -> int:
        return (num_tokens + self.block_size - 1) // self.block_size

    def allocate(self, seq: Sequence) -> bool:
        """Give each of seq's tokens a slot. If blocks are short, change nothing and say False."""
        table = seq.block_table
        hits = [] if table else self.cached_prefix(seq)  # only when it starts, or starts again
        missing = self.blocks_for(len(seq.tokens)) - len(table) - len(hits)
        # The next token goes into this logical block. If others read it too, seq needs its own.
        logical = seq.num_computed // self.block_size
        must_copy = logical < len(table) and self.ref_count[table[logical]] > 1
        revived = sum(block in self.free for block in hits)  # these leave the free list too
        if missing + must_copy + revived > len(self.free):
            return False
        if must_copy:  # copy-on-write
            shared, table[logical] = table[logical], self.take()
            self.on_copy(shared, table[logical])
            self.ref_count[shared] -= 1
            self.copies += 1
        self.share(seq, hits)
        seq.num_computed += len(hits) * self.block_size
        table.extend(self.take() for _ in range(missing))
        return True

    def take(self) -> int:
        """The first free block, evicted from the prefix cache if it was there."""
        block, _ = self.free.popitem(last=False)
        if block in self.hash_of:
            del self.block_of[self.hash_of.pop(block)]
        self.ref_count[block] = 1
        return block

    def share(self, seq: Sequence, blocks: list[int]) -> None:
        """Add blocks that already hold the right tokens to seq's table. No data moves."""
        for block in blocks:
            self.free.pop(block, None)
            self.ref_count[block] += 1
            seq.block_table.append(block)

    def release(self, seq: Sequence) -> None:
        """Give back all of seq's blocks, tail first: beginnings are likelier to be wanted again."""
        while seq.block_table:
            block = seq.block_table.pop()
            self.ref_count[block] -= 1
            if self.ref_count[block] == 0:
                self.free[block] = None
                if block not in self.hash_of:  # nothing in it is worth keeping: take it first
                    self.free.move_to_end(block, last=False)
        seq.num_computed = 0

    def block_hash(self, seq: Sequence, logical: int) -> bytes:
        """A full block's hash. It covers all earlier tokens too, as its keys and values do."""
        while len(seq.hashes) <= logical:
            start = len(seq.hashes) * self.block_size
            contents = (seq.hashes[-1:], seq.tokens[start : start + self.block_size])
            seq.hashes.append(hashlib.sha256(repr(contents).encode()).digest())
        return seq.hashes[logical]

    def cached_prefix(self, seq: Sequence) -> list[int]:
        """Blocks that hold seq's beginning. Never its last token, whose logits are still needed."""
        hits = []
        for logical in range((len(seq.tokens) - 1) // self.block_size):
            if (block := self.block_of.get(self.block_hash(seq, logical))) is None:
                break
            hits.append(block)
        return hits

    def publish(self, seq: Sequence, start: int, end: int) -> None:
        """Offer for sharing each block that tokens[start:end] complete."""
        for logical in range(start // self.block_size, end // self.block_size):
            if self.prefix_cache and self.block_hash(seq, logical) not in self.block_of:
                block, block_hash = seq.block_table[logical], seq.hashes[logical]
                self.block_of[block_hash], self.hash_of[block] = block, block_hash


# ---- Scheduling: who computes what in the next step --------------------------------------------

Work = list[tuple[Sequence, int]]  # each sequence in a step, and how many tokens it computes


class Scheduler:
    """First come, first served. The batch is chosen anew at every step: continuous batching."""

    def __init__(self, blocks: BlockManager, max_batch_tokens: int, max_running: int) -> None:
        self.blocks, self.max_batch_tokens, self.max_running = blocks, max_batch_tokens, max_running
        self.waiting: deque[Sequence] = deque()  # these hold no blocks
        self.running: list[Sequence] = []  # oldest first
        self.arrivals = 0  # numbers the requests, to tell which is older
        self.stats = Stats()

    def add(self, request: Request) -> None:
        """Queue a request. Cap its answer to fit the pool, so that alone it can always finish."""
        needed, pool = self.blocks.blocks_for(len(request.prompt)), self.blocks.num_blocks
        if needed > pool and not request.error:
            request.error = f"the prompt needs {needed} blocks and the pool has {pool}"
        if not request.error:
            request.fit(pool * self.blocks.block_size + 1)  # the last token is never cached
            self.arrivals += 1
            request.arrival = self.arrivals
            self.waiting.append(Sequence(request, request.prompt))

    def schedule(self) -> Work:
        """Let each sequence compute the tokens it lacks, until the step's budget is spent.

        A new one lacks its whole prompt (prefill, in chunks if that is over the budget). After
        that it lacks one token a step (decode). A preempted one lacks everything again.
        """
        work: Work = []
        budget = self.max_batch_tokens
        while budget and (len(work) < len(self.running) or self.admit()):
            seq = self.running[len(work)]
            if not self.blocks.allocate(seq):
                self.preempt(self.running.pop())  # the youngest, which may be seq itself
                continue
            count = min(len(seq.tokens) - seq.num_computed, budget)
            # Offer the blocks that this step fills to those admitted later in the same step.
            # That is safe: KVCache.attend writes all new keys before it reads any.
            self.blocks.publish(seq, seq.num_computed, seq.num_computed + count)
            work.append((seq, count))
            budget -= count
        return work

    def admit(self) -> bool:
        """Start the first waiting sequence, if there is room for the tokens it has now."""
        may_start = self.waiting and len(self.running) < self.max_running
        if not may_start or not self.blocks.allocate(self.waiting[0]):
            return False
        seq = self.waiting.popleft()
        seq.status = Status.RUNNING
        self.running.append(seq)
        if seq.request.cached_tokens is None:
            seq.request.cached_tokens = seq.num_computed
        return True

    def preempt(self, seq: Sequence) -> None:
        """Take seq's blocks away. It keeps its tokens, and recomputes the rest when readmitted."""
        self.blocks.release(seq)
        seq.status = Status.WAITING
        self.waiting.appendleft(seq)
        self.stats.preemptions += 1

    def fork(self, parent: Sequence, sample: int) -> Sequence:
        """A second sequence with the same past: a new block table that names the same blocks."""
        child = Sequence(parent.request, parent.tokens, sample)
        self.blocks.share(child, parent.block_table)
        child.num_computed, child.hashes = parent.num_computed, list(parent.hashes)
        child.status = Status.RUNNING
        self.running.append(child)
        return child

    def stop(self, seq: Sequence) -> None:
        self.blocks.release(seq)
        seq.status = Status.FINISHED

    def step(self, work: Work, logits: Tensor) -> None:
        """Take in a step's results. `logits` has one row for each sequence in `work`."""
        for seq, count in work:
            seq.num_computed += count
        self.measure()
        # A sequence in the middle of its prompt has nothing to predict yet.
        ready = {seq: i for i, (seq, _) in enumerate(work) if seq.num_computed == len(seq.tokens)}
        self.extend(ready, logits)
        self.running = [seq for seq in self.running if seq.status is Status.RUNNING]
        self.running.sort(key=lambda seq: seq.request.arrival)  # a fork is as old as its request
        while len(self.running) > self.max_running:  # forks can overshoot
            self.preempt(self.running.pop())

    def extend(self, ready: dict[Sequence, int], logits: Tensor) -> None:
        """Give each sequence its next token, from its row of the logits."""
        for seq, row in list(ready.items()):
            if len(seq.tokens) == len(seq.request.prompt):  # one prefill serves all the samples
                ready.update({self.fork(seq, i): row for i in range(1, seq.request.samples)})
        tokens = sampling.choose(logits, [(row, s.request, s.random) for s, row in ready.items()])
        for seq, token in zip(ready, tokens, strict=True):
            seq.tokens.append(token)
            if seq.request.finish_if_done(seq.sample, seq.tokens, self.stats.steps):
                self.stop(seq)

    def measure(self) -> None:
        """Count the waste. It can only be at the end of a table, and a shared end counts once."""
        size, seqs = self.blocks.block_size, self.running
        held = (self.blocks.num_blocks - len(self.blocks.free)) * size
        empty = {s.block_table[-1]: len(s.block_table) * size - s.num_computed for s in seqs}
        unshared = sum(len(s.block_table) for s in seqs) * size
        self.stats.record(len(seqs), held, sum(empty.values()), saved=unshared - held)


# ---- Attention through the block tables --------------------------------------------------------


class Batch:
    """A step's work as tensors. The sequences' new tokens lie end to end, with no padding."""

    def __init__(self, work: Work, block_size: int, device: torch.device) -> None:
        ints = partial(kernels.int32, device=device)
        new = [(s, p) for s, count in work for p in range(s.num_computed, s.num_computed + count)]
        self.ids = ints([seq.tokens[p] for seq, p in new])  # (T,)
        self.positions = ints([p for _, p in new])  # (T,)
        # Address translation: position p lies in logical block p // size, at offset p % size.
        # Both are int64, which torch would otherwise convert them to in every layer.
        self.blocks = ints([seq.block_table[p // block_size] for seq, p in new]).long()  # (T,)
        self.offsets = ints([p % block_size for _, p in new]).long()  # (T,)
        # A sequence's queries are its new tokens, and its keys are all its tokens up to those.
        self.q_lens = [count for _, count in work]
        self.k_lens = [seq.num_computed + count for seq, count in work]
        self.cu_seqlens_q = ints([0, *accumulate(self.q_lens)])  # (S + 1,): [6, 1] -> [0, 6, 7]
        self.cu_seqlens_k = ints([0, *accumulate(self.k_lens)])
        self.max_q, self.max_k = max(self.q_lens), max(self.k_lens)
        self.block_tables = kernels.padded([seq.block_table for seq, _ in work], device)  # (S, *)


def torch_attention(q: Tensor, k_pool: Tensor, v_pool: Tensor, batch: Batch) -> Tensor:
    """Paged attention spelled out: gather each sequence's blocks, then attend as usual."""
    queries = q.split(batch.q_lens)  # (T, H, D) -> one piece a sequence
    out = []
    for query, table, length in zip(queries, batch.block_tables, batch.k_lens, strict=True):
        table = table[: -(-length // k_pool.shape[1])]  # the division rounds up; drop the padding
        # Cut off the last block's unwritten slots. They may hold NaN, which no mask could hide.
        k, v = k_pool[table].flatten(0, 1)[:length], v_pool[table].flatten(0, 1)[:length]
        out.append(kernels.causal_attention(query, k, v))
    return torch.cat(out)  # (T, H, D)


def flash_attention(q: Tensor, k_pool: Tensor, v_pool: Tensor, batch: Batch) -> Tensor:
    """The same on CUDA, with no gathering: the kernel follows the block tables by itself."""
    from flash_attn import flash_attn_varlen_func

    lengths = batch.cu_seqlens_q, batch.cu_seqlens_k, batch.max_q, batch.max_k
    out: Tensor = flash_attn_varlen_func(
        q, k_pool, v_pool, *lengths, causal=True, block_table=batch.block_tables
    )
    return out


class KVCache:
    """The memory behind the block numbers: in each layer, a pool of keys and a pool of values."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.keys, self.values = run.empty_pools()  # each (layers, blocks, block_size, G, D)
        self.attention = kernels.paged_attention(run.attention, torch_attention, flash_attention)

    def copy(self, source: int, target: int) -> None:
        for pool in (self.keys, self.values):
            pool[:, target] = pool[:, source]

    def attend(self, batch: Batch, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Write all the new keys and values first, then let each query read its sequence's."""
        k_pool, v_pool = self.keys[layer], self.values[layer]
        k_pool[batch.blocks, batch.offsets] = k
        v_pool[batch.blocks, batch.offsets] = v
        return self.attention(q, k_pool, v_pool, batch)

    def compute(self, work: Work) -> Tensor:
        """One forward pass. Returns the logits after each sequence's last token: (S, vocab)."""
        batch = Batch(work, self.run.block_size, self.keys.device)
        last = batch.cu_seqlens_q[1:] - 1
        attend = partial(self.attend, batch)
        return forward(self.run.model, batch.ids, batch.positions, last, attend)


# ---- The decoding loop -------------------------------------------------------------------------


def decode(scheduler: Scheduler, compute: Callable[[Work], Tensor]) -> Iterator[Work]:
    """Run until every request is answered, pausing after each step for whoever is watching."""
    while scheduler.waiting or scheduler.running:
        work = scheduler.schedule()
        scheduler.step(work, compute(work))
        yield work


def start(run: Run, cache: KVCache, kind: Callable[..., Scheduler] = Scheduler) -> Scheduler:
    """A scheduler over an empty pool, with the run's requests in its queue."""
    blocks = BlockManager(run.num_blocks, run.block_size, run.options.prefix_cache)
    blocks.on_copy = cache.copy
    scheduler = kind(blocks, run.options.max_batch_tokens, run.options.max_running)
    run.stats, run.blocks = scheduler.stats, blocks
    for request in run.requests:
        scheduler.add(request)
    return scheduler


def generate(run: Run) -> Iterator[Work]:
    cache = KVCache(run)
    return decode(start(run, cache), cache.compute)


if __name__ == "__main__":
    cli.main("paged", generate)
