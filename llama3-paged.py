"""Llama 3 batch decoding with PagedAttention.         Try it: python llama3-paged.py 49

To choose the next token, attention reads a key and a value for every earlier token.
They are kept in the KV cache, one slot to a token. Nobody knows how long an answer will
be, so llama3-naive.py reserves slots for the longest. Here the cache is a pool of small
blocks. A sequence takes one when it has a token for it, and lists it in a block table:

    tokens, 4 to a block  | The sky is blue | because air bends the | short _ _ _ |
    logical block                  0                    1                  2
    block table           [        7,                   3,                 9      ]

So "bends", at position 6, is in physical block 3 at offset 2. Part 1 is that idea, part
2 decides who runs when blocks are short, and part 3 lets several tables share a block.
Shapes: T new tokens in a step, H query heads, G key/value heads, D head size.
"""

if __name__ == "__main__":  # answer --help before the slow import of torch
    from paged_llama import cli

    cli.check_arguments("paged")

import hashlib
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from enum import Enum
from functools import partial
from itertools import accumulate, takewhile
from typing import Any

import torch
from torch import Tensor

from paged_llama import kernels, sampling, show
from paged_llama.model import Attend, Copy, Model
from paged_llama.request import Request  # a prompt, how to answer it, and its answers
from paged_llama.run import Run  # a loaded model, a memory budget and the requests
from paged_llama.stats import Stats, spared

# ---- Llama 3: the same in both scripts -----------------------------------------------


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return weight * torch.rms_norm(x, weight.shape, eps=eps)  # x / sqrt(mean(x^2) + eps)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, dim=-1)  # each pair (a, b) rotates by an angle set by its position
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


def forward(model: Model, ids: Tensor, positions: Tensor, last: Tensor, attend: Attend) -> Tensor:
    """Logits for the tokens at the indices `last`. Only `attend` uses the KV cache."""
    c = model.config
    x = model.embed(ids)  # (T, dim)
    angles = positions[:, None, None] * model.rope_frequencies  # (T, 1, D/2)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    for index, layer in enumerate(model.layers):
        qkv = layer.qkv(rms_norm(x, layer.attention_norm, c.eps))  # wq, wk, wv stacked
        heads = qkv.view(-1, c.heads + 2 * c.kv_heads, c.head_dim)  # (T, H + G + G, D)
        qk, v = heads.split_with_sizes([c.heads + c.kv_heads, c.kv_heads], dim=1)
        q, k = rope(qk, cos, sin).split_with_sizes([c.heads, c.kv_heads], dim=1)
        x = x + layer.out(attend(index, q, k, v).flatten(1))
        x = x + layer.down(swiglu(layer.gate_up(rms_norm(x, layer.mlp_norm, c.eps))))
    return model.head(rms_norm(x[last], model.norm, c.eps))


# ---- 1. Paging: where a token's key and value are kept -------------------------------

Status = Enum("Status", ["WAITING", "RUNNING", "FINISHED"])
Work = list[tuple["Sequence", int]]  # one step: (sequence, how many tokens to compute)


class Sequence(show.AsSequence):  # the base class only prints it
    """A prompt and one answer to it, so far."""

    def __init__(self, request: Request, tokens: list[int], sample: int = 0) -> None:
        self.request, self.tokens, self.sample = request, list(tokens), sample
        self.block_table: list[int] = []  # logical block -> physical block
        self.num_computed = 0  # so many tokens have their keys and values in the cache
        self.num_lost = 0  # for the stats: the most it had when preempted
        self.status = Status.WAITING
        self.random = request.random_stream(sample)
        self.hashes: list[bytes] = []  # for the prefix cache (part 3)


class BlockPool(show.AsPool):
    """Hands out physical blocks, which are only numbers: 7 is block 7 in every layer."""

    def __init__(self, num_blocks: int, block_size: int) -> None:
        self.num_blocks, self.block_size = num_blocks, block_size
        self.free = OrderedDict.fromkeys(range(num_blocks))  # the free list: its keys

    def blocks_for(self, num_tokens: int) -> int:
        return (num_tokens + self.block_size - 1) // self.block_size  # rounded up

    def allocate(self, seq: Sequence) -> bool:
        """Give each of seq's tokens a slot, or else change nothing and return False."""
        missing = self.blocks_for(len(seq.tokens)) - len(seq.block_table)
        if missing > len(self.free):
            return False
        seq.block_table.extend(self.take() for _ in range(missing))
        return True

    def release(self, seq: Sequence) -> None:
        """Give back all of seq's blocks, last first. Its table is left empty."""
        while seq.block_table:
            self.give_back(seq.block_table.pop())
        seq.num_computed = 0

    def take(self) -> int:
        return self.free.popitem(last=False)[0]  # any would do; this is the first

    def give_back(self, block: int) -> None:
        self.free[block] = None

    def publish(self, seq: Sequence, start: int, end: int) -> None:
        """seq.tokens[start:end] are about to be written, which matters in part 3."""


def translate(block_table: list[int], position: int, block_size: int) -> tuple[int, int]:
    """A token's slot. With blocks of 16, position 37 is at (block_table[2], 5)."""
    logical, offset = divmod(position, block_size)
    return block_table[logical], offset


class Batch:
    """A step's work as tensors. The new tokens of all its sequences lie end to end."""

    def __init__(self, work: Work, block_size: int, device: torch.device) -> None:
        ints = partial(kernels.int32, device=device)
        # For each of the T new tokens: what it is, and the slot for its key and value.
        new = [(seq, seq.num_computed + i) for seq, count in work for i in range(count)]
        self.ids = ints([seq.tokens[position] for seq, position in new])
        self.positions = ints([position for _, position in new])
        slots = ints([translate(seq.block_table, p, block_size) for seq, p in new])
        self.slots = self.blocks, self.offsets = slots.long().unbind(1)  # a pair of (T,)
        # For each sequence: its table, how many queries it has, and how many keys.
        self.block_tables = kernels.padded([seq.block_table for seq, _ in work], device)
        self.q_lens = [count for _, count in work]
        self.k_lens = [seq.num_computed + count for seq, count in work]
        self.cu_seqlens_q = ints([0, *accumulate(self.q_lens)])  # the lengths, summed:
        self.cu_seqlens_k = ints([0, *accumulate(self.k_lens)])  # 6, 1 gives 0, 6, 7
        self.max_q, self.max_k = max(self.q_lens), max(self.k_lens)
        self.last = self.cu_seqlens_q[1:] - 1  # the new tokens whose logits are wanted


def torch_attention(q: Tensor, k_pool: Tensor, v_pool: Tensor, batch: Batch) -> Tensor:
    """Gather each table's blocks into a copy, then take softmax(q.k / sqrt(D)).v."""
    out = []
    for i, query in enumerate(q.split(batch.q_lens)):  # one sequence at a time
        length, block_size = batch.k_lens[i], k_pool.shape[1]
        table = batch.block_tables[i, : (length + block_size - 1) // block_size]
        # Cut off the last block's empty slots: they may hold NaN, which no mask hides.
        k = k_pool[table].flatten(0, 1)[:length]  # (length, G, D)
        v = v_pool[table].flatten(0, 1)[:length]
        out.append(kernels.causal_attention(query, k, v))
    return torch.cat(out)  # (T, H, D)


def flash_attention(q: Tensor, k_pool: Tensor, v_pool: Tensor, batch: Batch) -> Tensor:
    """The same with no copy, a block at a time. kernels/blockwise.py shows how."""
    from flash_attn import flash_attn_varlen_func

    lengths = batch.cu_seqlens_q, batch.cu_seqlens_k, batch.max_q, batch.max_k
    out: Tensor = flash_attn_varlen_func(
        q, k_pool, v_pool, *lengths, causal=True, block_table=batch.block_tables
    )
    return out


class KVCache:
    """The memory behind the block numbers: a pool of keys and one of values a layer."""

    def __init__(self, run: Run) -> None:
        self.run, c = run, run.config
        shape = c.layers, run.num_blocks, run.block_size, c.kv_heads, c.head_dim
        # torch.empty(shape), with the axes stored in the order that the kernel likes.
        empty = partial(torch.empty_permuted, shape, dtype=run.dtype, device=run.device)
        self.keys, self.values = empty(run.kernel.key_order), empty(run.kernel.value_order)
        # --attention picks a function above or, by default, a faster one in kernels/.
        self.attention = kernels.paged_attention(run.attention, torch_attention, flash_attention)

    def attend(self, batch: Batch, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Write all the new keys and values. Then each query reads its sequence's."""
        k_pool, v_pool = self.keys[layer], self.values[layer]
        k_pool[batch.slots] = k
        v_pool[batch.slots] = v
        return self.attention(q, k_pool, v_pool, batch)

    def compute(self, work: Work, batch: Batch | None = None) -> Tensor:
        """One forward pass. Returns the logits after each sequence's last new token."""
        used = [block for seq, _ in work for block in seq.block_table]
        assert 0 <= min(used) <= max(used) < self.keys.shape[1], "no such block"
        batch = batch or Batch(work, self.run.block_size, self.keys.device)
        llama = self.run.maybe_compile(forward)  # `forward` itself, unless --compile
        attend = partial(self.attend, batch)
        return llama(self.run.model, batch.ids, batch.positions, batch.last, attend)

    def copy(self, source: int, target: int) -> None:
        self.keys[:, target] = self.keys[:, source]
        self.values[:, target] = self.values[:, source]


# ---- 2. Scheduling: who computes what in the next step -------------------------------


class Scheduler:
    """First come, first served, with a new batch at every step: continuous batching."""

    def __init__(self, blocks: BlockPool, max_batch_tokens: int, max_running: int) -> None:
        self.blocks = blocks
        self.max_batch_tokens, self.max_running = max_batch_tokens, max_running
        self.waiting: deque[Sequence] = deque()  # these hold no blocks
        self.running: list[Sequence] = []  # oldest first
        self.max_blocks = blocks.num_blocks  # the longest that a table can get
        self.arrivals = 0
        self.stats = Stats()

    def add(self, request: Request) -> None:
        """Queue a request, its answer capped so that alone in the pool it can finish."""
        request.fit_pool(self.max_blocks, self.blocks.block_size)
        if not request.error:
            self.arrivals += 1
            request.arrival = self.arrivals
            self.waiting.append(Sequence(request, request.prompt))

    def schedule(self) -> Work:
        """Give the running sequences slots and work, oldest first. Then start others."""
        work: Work = []
        budget = self.max_batch_tokens
        while budget > 0:
            if len(work) == len(self.running):  # all have work, so start another
                started = self.admit()
                if not started:
                    break
            seq = self.running[len(work)]  # the next in line
            if not self.blocks.allocate(seq):
                self.make_room(self.running[len(work) :])  # seq, or a younger one
                continue
            count = self.chunk(seq, budget)
            self.blocks.publish(seq, seq.num_computed, seq.num_computed + count)
            work.append((seq, count))
            # Extra answers to fork (part 3) count too, or one step could make thousands.
            budget -= max(count, seq.request.forks_due(seq.tokens))
        return work

    def chunk(self, seq: Sequence, budget: int) -> int:
        """What is not in the cache: a prompt (prefill), then a token a step (decode)."""
        return min(len(seq.tokens) - seq.num_computed, budget)

    def admit(self) -> bool:
        """Start the first waiting sequence, if there is room for its tokens so far."""
        may_start = self.waiting and len(self.running) < self.max_running
        if not may_start or not self.blocks.allocate(self.waiting[0]):
            return False
        seq = self.waiting.popleft()
        seq.status = Status.RUNNING
        self.running.append(seq)
        self.stats.count_start(seq)
        return True

    def victim(self, candidates: list[Sequence]) -> Sequence:
        """Who gives up its blocks. Any candidate is safe, so try a rule of your own."""
        return candidates[-1]  # the youngest

    def make_room(self, candidates: list[Sequence]) -> None:
        seq = self.victim(candidates)
        assert seq in candidates, "the victim must be one of the candidates"
        self.running.remove(seq)
        self.preempt(seq)

    def preempt(self, seq: Sequence) -> None:
        """Take seq's blocks away. It keeps its tokens, and goes first in the queue."""
        self.stats.count_preemption(seq)
        self.blocks.release(seq)
        seq.status = Status.WAITING
        self.waiting.appendleft(seq)

    def step(self, work: Work, logits: Tensor) -> None:
        """Take in a step's results. `logits` has a row for each sequence in `work`."""
        self.stats.count_work(work)
        ready = {}
        for row, (seq, count) in enumerate(work):
            seq.num_computed += count
            if seq.num_computed == len(seq.tokens):  # or else it is in mid-prefill
                ready[seq] = row
        self.measure()
        self.extend(ready, logits)
        self.line_up()

    def extend(self, ready: dict[Sequence, int], logits: Tensor) -> None:
        """Append each sequence's next token, chosen from its row of the logits."""
        self.fork_samples(ready)
        for seq, token in sampling.next_tokens(ready, logits):
            seq.tokens.append(token)
            if seq.request.finish_if_done(seq.sample, seq.tokens, self.stats.steps):
                self.stop(seq)

    def stop(self, seq: Sequence) -> None:
        """End a sequence, running or waiting, and free its blocks for the next step."""
        self.blocks.release(seq)
        if seq.status is Status.WAITING and seq in self.waiting:
            self.waiting.remove(seq)
        self.running = [other for other in self.running if other is not seq]
        seq.status = Status.FINISHED

    def measure(self) -> None:
        """Count the waste: empty slots at the tables' ends. A shared end counts once."""
        size, seqs = self.blocks.block_size, self.running
        held = (self.blocks.num_blocks - len(self.blocks.free)) * size
        empty = {s.block_table[-1]: len(s.block_table) * size - s.num_computed for s in seqs}
        self.stats.record(len(seqs), held, sum(empty.values()), spared(seqs, size, held))

    def fork_samples(self, ready: dict[Sequence, int]) -> None:
        """Part 3, like the rest of this class: several answers from one prefill."""
        for seq, row in list(ready.items()):
            for sample in range(seq.request.forks_due(seq.tokens)):
                ready[self.fork(seq, sample + 1)] = row

    def line_up(self) -> None:
        """Forks take their request's place in line, and wait if too many are running."""
        running = [seq for seq in self.running if seq.status is Status.RUNNING]
        self.running = sorted(running, key=lambda seq: seq.request.arrival)
        while len(self.running) > self.max_running:
            self.make_room(self.running)

    def fork(self, parent: Sequence, sample: int) -> Sequence:
        """A second sequence with the same past: a new table with the same blocks."""
        assert isinstance(self.blocks, BlockManager), "a fork needs part 3"
        child = Sequence(parent.request, parent.tokens, sample)
        self.blocks.share(child, parent.block_table)
        child.num_computed, child.hashes = parent.num_computed, list(parent.hashes)
        child.status = Status.RUNNING
        self.running.append(child)
        return child


def decode(scheduler: Scheduler, compute: Callable[[Work], Tensor]) -> Iterator[Work]:
    """Run until every request is answered, pausing after each step for any onlooker."""
    while scheduler.waiting or scheduler.running:
        work = scheduler.schedule()  # 1. choose the batch, and give its tokens slots
        assert work, "an empty step: sequences are left, but none could be scheduled"
        logits = compute(work)  # 2. run the model, which fills those slots
        scheduler.step(work, logits)  # 3. choose next tokens, and let the finished go
        yield work


# ---- 3. Sharing: one block in several tables. A first reading may skip this part. ----


class BlockManager(BlockPool):
    """The pool, with reference counts, copy-on-write and a prefix cache."""

    def __init__(
        self, num_blocks: int, block_size: int, prefix_cache: bool = True, on_copy: Copy = None
    ) -> None:
        super().__init__(num_blocks, block_size)
        self.ref_count = [0] * num_blocks  # how many tables point to each block
        self.on_copy = on_copy or (lambda source, target: None)  # KVCache.copy, if any
        self.prefix_cache, self.copies = prefix_cache, 0
        self.block_of: dict[bytes, int] = {}  # the prefix cache: hash -> physical block
        self.hash_of: dict[int, bytes] = {}  # and the reverse

    def allocate(self, seq: Sequence) -> bool:
        """As before, but reuse a cached beginning, and copy on write after a fork."""
        table = seq.block_table
        hits = [] if table else self.cached_prefix(seq)  # when it starts or restarts
        in_use = sum(self.ref_count[block] > 0 for block in hits)  # others are free ones
        missing = self.blocks_for(len(seq.tokens)) - len(table) - in_use  # to be taken
        logical = seq.num_computed // self.block_size  # where the next token goes
        must_copy = logical < len(table) and self.ref_count[table[logical]] > 1
        if missing + (1 if must_copy else 0) > len(self.free):
            return False
        if must_copy:
            self.copy_on_write(seq, logical)
        self.share(seq, hits)
        seq.num_computed += len(hits) * self.block_size
        return super().allocate(seq)

    def share(self, seq: Sequence, blocks: list[int]) -> None:
        """Add blocks that already hold the right tokens to seq's table. Nothing moves."""
        for block in blocks:
            self.free.pop(block, None)  # a cached block may be on the free list
            self.ref_count[block] += 1
            seq.block_table.append(block)

    def copy_on_write(self, seq: Sequence, logical: int) -> None:
        """Give seq a copy of its own in place of a shared block."""
        shared, own = seq.block_table[logical], self.take()
        self.on_copy(shared, own)
        seq.block_table[logical] = own
        self.give_back(shared)
        self.copies += 1

    def take(self) -> int:
        """A free block stays in the prefix cache until now, when it is to be reused."""
        block = super().take()
        if block in self.hash_of:
            del self.block_of[self.hash_of.pop(block)]
        self.ref_count[block] = 1
        return block

    def give_back(self, block: int) -> None:
        """Free once the last table lets go. Cached blocks are evicted oldest first."""
        self.ref_count[block] -= 1
        if self.ref_count[block] == 0:
            super().give_back(block)
            if block not in self.hash_of:  # nothing cached: to be taken first
                self.free.move_to_end(block, last=False)

    def block_hash(self, seq: Sequence, logical: int) -> bytes:
        """A full block's hash. Like its keys and values, it depends on all before it."""
        while len(seq.hashes) <= logical:
            start = len(seq.hashes) * self.block_size
            before = seq.hashes[-1] if seq.hashes else seq.request.cache_salt
            contents = (before, seq.tokens[start : start + self.block_size])
            seq.hashes.append(hashlib.sha256(repr(contents).encode()).digest())
        return seq.hashes[logical]

    def cached_prefix(self, seq: Sequence) -> list[int]:
        """Blocks that hold seq's beginning. Never its last token: we need its logits."""
        full = range((len(seq.tokens) - 1) // self.block_size)
        found = (self.block_of.get(self.block_hash(seq, logical), -1) for logical in full)
        return list(takewhile(lambda block: block >= 0, found))  # up to the first miss

    def publish(self, seq: Sequence, start: int, end: int) -> None:
        """Offer the blocks that tokens[start:end] fill, even to others in this step."""
        # That is safe because KVCache.attend writes all new keys before it reads any.
        for logical in range(start // self.block_size, end // self.block_size):
            if self.prefix_cache and self.block_hash(seq, logical) not in self.block_of:
                block, key = seq.block_table[logical], self.block_hash(seq, logical)
                self.block_of[key], self.hash_of[block] = block, key


# ---- Running it ----------------------------------------------------------------------


def start(
    run: Run, cache: KVCache, scheduler_cls: Any = Scheduler, pool_cls: Any = BlockManager
) -> Scheduler:
    """Queue the run's requests. `kind` and `pool` let others swap in subclasses."""
    blocks = pool_cls(run.num_blocks, run.block_size, run.options.prefix_cache, cache.copy)
    scheduler: Scheduler = scheduler_cls(
        blocks, run.options.max_batch_tokens, run.options.max_running
    )
    run.stats, run.blocks = scheduler.stats, scheduler.blocks  # for the printout
    for request in run.requests:
        scheduler.add(request)
    return scheduler


def generate(run: Run) -> Iterator[Work]:
    cache = KVCache(run)
    return decode(start(run, cache), cache.compute)


if __name__ == "__main__":
    cli.main("paged", generate)
