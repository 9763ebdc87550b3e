# The lab. Search for "Stage N", and put your code in place of each `raise`.
#   Stage 1: blocks needed, about 2 minutes
#   Stage 2: allocate and release, about 10 minutes
#   Stage 3: address translation, about 3 minutes
#   Stage 4: attention through the table, about 20 minutes
#   Stage 5: scheduling with preemption, about 40 minutes
#   Stage 6: fork with copy-on-write, about 30 minutes
#   Stage 7: the prefix cache, about 45 minutes
# Read all of a stage's contracts first, as a function often comes before its helpers.
# Stage 7 also extends four functions of stage 6, in paragraphs that begin "Stage 7 adds".
# The checks judge behaviour. They never call a function marked "A helper", so you may
# leave it unwritten and do its job elsewhere. You may add functions and attributes.
# Check it: python -m paged_llama lab DIR --check    (DIR is this folder)

"""Llama 3 batch decoding with PagedAttention.         Try it: python llama3-paged.py 49

To choose the next token, attention reads a key and a value for every earlier token.
They are kept in the KV cache, one slot to a token. Nobody knows how long an answer will
be, so llama3-naive.py reserves slots for the longest. Here the cache is a pool of small
blocks. A sequence takes a block only when it needs one, and lists it in a block table:

    tokens, 4 to a block  | The sky is blue | because air bends the | short _ _ _ |
    logical block                  0                    1                  2
    block table           [        7,                   3,                 9      ]

So "bends", at position 6, is in physical block 3 at offset 2.

Only a table's last block has empty slots, so a sequence wastes less than one block.
More sequences then fit in a batch, and since one reading of the weights serves the
whole batch, throughput rises.

Part 1 is the block table. Part 2 is the scheduler, which chooses each step's batch.
Part 3 lets several tables share a block.
Shapes: T new tokens in a step, H query heads, G key/value heads, D head size.
"""

if __name__ == "__main__":  # answer --help before the slow import of torch
    from paged_llama import cli

    cli.check_arguments("paged")

import hashlib
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from paged_llama import kernels, sampling, show
from paged_llama.model import Attend, Copy, Model
from paged_llama.request import Request  # a prompt, how to answer it, and its answers
from paged_llama.run import Run  # a model, a memory budget and the requests
from paged_llama.stats import Stats, spared

# ---- Llama 3: the same in both scripts -----------------------------------------------


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Divide each token's vector by its root mean square, computed in float32."""
    mean_square = x.float().square().mean(-1, keepdim=True)
    return weight * (x * torch.rsqrt(mean_square + eps)).type_as(x)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate each pair (a, b) of a head's numbers by an angle set by the token's position."""
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


def forward(model: Model, ids: Tensor, positions: Tensor, last: Tensor, attend: Attend) -> Tensor:
    """Run T new tokens through the model. Returns logits for the tokens at indices `last`.

    Each weight matrix is read once for all T tokens. Only `attend` uses the KV cache.
    """
    config = model.config
    qk_heads = config.heads + config.kv_heads
    angles = positions[:, None, None] * model.rope_frequencies  # (T, 1, D/2)
    x = model.embed(ids)  # (T, dim)
    cos = angles.cos().to(x.dtype)
    sin = angles.sin().to(x.dtype)
    for index, layer in enumerate(model.layers):
        # One matmul gives the queries, keys and values. RoPE rotates queries and keys.
        qkv = layer.qkv(rms_norm(x, layer.attention_norm, config.eps))
        qkv = qkv.view(-1, qk_heads + config.kv_heads, config.head_dim)  # (T, H + G + G, D)
        qk, v = qkv.split_with_sizes([qk_heads, config.kv_heads], dim=1)
        qk = rope(qk, cos, sin)
        q, k = qk.split_with_sizes([config.heads, config.kv_heads], dim=1)
        x = x + layer.out(attend(index, q, k, v).flatten(1))

        gate_up = layer.gate_up(rms_norm(x, layer.mlp_norm, config.eps))
        x = x + layer.down(swiglu(gate_up))
    return model.head(rms_norm(x[last], model.norm, config.eps))


# ---- 1. Paging: where a token's key and value are kept -------------------------------


class Status(Enum):
    WAITING = auto()
    RUNNING = auto()
    FINISHED = auto()


class Sequence(show.AsSequence):  # the base class only adds __repr__
    """A prompt, followed by the tokens generated so far for one answer."""

    def __init__(self, request: Request, tokens: list[int], sample: int = 0) -> None:
        self.request = request
        self.tokens = list(tokens)
        self.block_table: list[int] = []  # logical block -> physical block
        self.num_computed = 0  # how many tokens have their keys and values in the cache
        self.status = Status.WAITING
        self.sample = sample  # which of the request's answers this is
        self.random = request.random_stream(sample)
        self.num_lost = 0  # for the stats: the most tokens lost in a preemption
        self.hashes: list[bytes] = []  # for the prefix cache (part 3)


# What one step computes: each sequence in the batch, and how many of its tokens.
Work = list[tuple[Sequence, int]]


class BlockPool(show.AsPool):
    """Hands out physical blocks, which are only numbers: 7 is block 7 in every layer."""

    def __init__(self, num_blocks: int, block_size: int) -> None:
        self.num_blocks = num_blocks
        self.block_size = block_size
        # The free list is this dict's keys, so that part 3 can remove any block from it.
        self.free: OrderedDict[int, None] = OrderedDict.fromkeys(range(num_blocks))

    def blocks_for(self, num_tokens: int) -> int:
        return (num_tokens + self.block_size - 1) // self.block_size  # rounded up

    def allocate(self, seq: Sequence) -> bool:
        """Give each of seq's tokens a slot, or else change nothing and return False."""
        missing = self.blocks_for(len(seq.tokens)) - len(seq.block_table)
        if missing > len(self.free):
            return False
        for _ in range(missing):
            seq.block_table.append(self.take())
        return True

    def release(self, seq: Sequence) -> None:
        """Give back all of seq's blocks, last first. Its table is left empty."""
        while seq.block_table:
            self.give_back(seq.block_table.pop())
        seq.num_computed = 0

    def take(self) -> int:
        block, _ = self.free.popitem(last=False)  # the first, though any would do
        return block

    def give_back(self, block: int) -> None:
        self.free[block] = None

    def publish(self, seq: Sequence, start: int, end: int) -> None:
        """seq.tokens[start:end] are about to be written. Only part 3 uses this hook."""


def translate(block_table: list[int], position: int, block_size: int) -> tuple[int, int]:
    """A token's slot. With blocks of 16, position 37 is at (block_table[2], 5)."""
    logical, offset = divmod(position, block_size)
    return block_table[logical], offset


class Batch:
    """A step's work as tensors. The new tokens of all its sequences lie end to end."""

    def __init__(self, work: Work, block_size: int, device: torch.device) -> None:
        # For each of the T new tokens: its id, position, and slot in the cache.
        ids = []
        positions = []
        slots = []
        for seq, count in work:
            for position in range(seq.num_computed, seq.num_computed + count):
                ids.append(seq.tokens[position])
                positions.append(position)
                slots.append(translate(seq.block_table, position, block_size))
        self.ids = kernels.int32(ids, device)
        self.positions = kernels.int32(positions, device)
        self.blocks, self.offsets = kernels.int32(slots, device).long().unbind(1)
        self.slots = (self.blocks, self.offsets)  # as an index into a pool

        # For each sequence: its table, how many queries it has, and how many keys.
        self.block_tables = kernels.padded([seq.block_table for seq, _ in work], device)
        self.q_lens = [count for _, count in work]
        self.k_lens = [seq.num_computed + count for seq, count in work]

        # The same lengths as running totals, for flash-attn: 6, 1 becomes 0, 6, 7.
        self.cu_seqlens_q = kernels.int32([0, *accumulate(self.q_lens)], device)
        self.cu_seqlens_k = kernels.int32([0, *accumulate(self.k_lens)], device)
        self.max_q = max(self.q_lens)
        self.max_k = max(self.k_lens)

        # The index of each sequence's last new token. Only these tokens need logits.
        self.last = self.cu_seqlens_q[1:] - 1


def torch_attention(q: Tensor, k_pool: Tensor, v_pool: Tensor, batch: Batch) -> Tensor:
    """Gather each table's blocks into a copy, then take softmax(q.k / sqrt(D)).v."""
    block_size = k_pool.shape[1]
    out = []
    for index, query in enumerate(q.split(batch.q_lens)):  # one sequence at a time
        length = batch.k_lens[index]
        num_blocks = (length + block_size - 1) // block_size
        table = batch.block_tables[index, :num_blocks]
        # Cut off the last block's empty slots: they may hold NaN, which no mask hides.
        k = k_pool[table].flatten(0, 1)[:length]  # (length, G, D)
        v = v_pool[table].flatten(0, 1)[:length]
        out.append(kernels.causal_attention(query, k, v))
    return torch.cat(out)  # (T, H, D)


def flash_attention(q: Tensor, k_pool: Tensor, v_pool: Tensor, batch: Batch) -> Tensor:
    """The same attention, reading each block in place. kernels/blockwise.py shows how."""
    from flash_attn import flash_attn_varlen_func

    out: Tensor = flash_attn_varlen_func(
        q,
        k_pool,
        v_pool,
        batch.cu_seqlens_q,
        batch.cu_seqlens_k,
        batch.max_q,
        batch.max_k,
        causal=True,
        block_table=batch.block_tables,
    )
    return out


class KVCache:
    """The memory behind the block numbers. Each layer has a key pool and a value pool."""

    def __init__(self, run: Run) -> None:
        self.run = run
        config = run.config
        pool_shape = (run.num_blocks, run.block_size, config.kv_heads, config.head_dim)
        shape = (config.layers, *pool_shape)
        # Each is like torch.empty(shape), but stored with its axes in the kernel's order.
        self.keys, self.values = run.kernel.empty_pools(shape, run.dtype, run.device)
        # --attention torch or flash runs a function above. The default is an equivalent
        # kernel: kernels/cpu/attention.py on a CPU, and flash-attn's on a GPU.
        self.attention = kernels.paged_attention(run.attention, torch_attention, flash_attention)

    def attend(self, batch: Batch, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Write all the new keys and values. Then each query attends to its sequence."""
        k_pool = self.keys[layer]
        v_pool = self.values[layer]
        k_pool[batch.slots] = k
        v_pool[batch.slots] = v
        return self.attention(q, k_pool, v_pool, batch)

    def compute(self, work: Work, batch: Batch | None = None) -> Tensor:
        """One forward pass. Returns the logits after each sequence's last new token."""
        used = [block for seq, _ in work for block in seq.block_table]
        assert 0 <= min(used) <= max(used) < self.keys.shape[1], "no such block"
        if batch is None:  # some lessons in extras/ pass their own Batch
            batch = Batch(work, self.run.block_size, self.keys.device)
        llama = self.run.maybe_compile(forward)  # `forward` itself, unless --compile
        attend = partial(self.attend, batch)
        return llama(self.run.model, batch.ids, batch.positions, batch.last, attend)

    def copy(self, source: int, target: int) -> None:
        """Copy a block's keys and values, in every layer. Only part 3 needs this."""
        self.keys[:, target] = self.keys[:, source]
        self.values[:, target] = self.values[:, source]


# ---- 2. Scheduling: who computes what in the next step -------------------------------


class Scheduler:
    """First come, first served, with a new batch at every step: continuous batching."""

    def __init__(self, blocks: BlockPool, max_batch_tokens: int, max_running: int) -> None:
        self.blocks = blocks
        self.max_batch_tokens = max_batch_tokens
        self.max_running = max_running
        self.waiting: deque[Sequence] = deque()  # these hold no blocks
        self.running: list[Sequence] = []  # in the order in which they were admitted
        self.max_blocks = blocks.num_blocks  # the longest that a table can get
        self.arrivals = 0
        self.stats = Stats()

    def add(self, request: Request) -> None:
        """Queue a request. Cap its length, so that it can finish if it runs alone."""
        request.fit_pool(self.max_blocks, self.blocks.block_size)
        if request.error:
            return
        self.arrivals += 1
        request.arrival = self.arrivals
        self.waiting.append(Sequence(request, request.prompt))

    def schedule(self) -> Work:
        """Give the running sequences slots and work, in order. Then admit waiting ones."""
        work: Work = []
        budget = self.max_batch_tokens
        while budget > 0:
            scheduled = len(work)  # running[:scheduled] already have their work
            if scheduled == len(self.running):
                started = self.admit()
                if not started:
                    break
            seq = self.running[scheduled]
            has_slots = self.blocks.allocate(seq)
            if not has_slots:  # the pool has run out: preempt seq or a later sequence
                self.make_room(self.running[scheduled:])
                continue
            count = self.chunk(seq, budget)
            self.blocks.publish(seq, seq.num_computed, seq.num_computed + count)
            work.append((seq, count))
            # Forks (part 3) use up budget too, or one step could create thousands.
            budget -= max(count, seq.request.forks_due(seq.tokens))
        return work

    def chunk(self, seq: Sequence, budget: int) -> int:
        """How many tokens seq computes now: those not in the cache, up to the budget.

        At first that is its prompt (prefill), and then one token a step (decode).
        """
        return min(len(seq.tokens) - seq.num_computed, budget)

    def admit(self) -> bool:
        """Start the first waiting sequence, if there is room for its tokens so far."""
        if not self.waiting or len(self.running) >= self.max_running:
            return False
        has_slots = self.blocks.allocate(self.waiting[0])
        if not has_slots:
            return False
        seq = self.waiting.popleft()
        seq.status = Status.RUNNING
        self.running.append(seq)
        self.stats.count_start(seq)
        return True

    def victim(self, candidates: list[Sequence]) -> Sequence:
        """The sequence to preempt. Any candidate is safe, so try a rule of your own."""
        return candidates[-1]  # the one admitted last

    def make_room(self, candidates: list[Sequence]) -> None:
        """Preempt one of these running sequences."""
        seq = self.victim(candidates)
        assert seq in candidates, "the victim must be one of the candidates"
        self.running.remove(seq)
        self.preempt(seq)

    def preempt(self, seq: Sequence) -> None:
        """Take seq's blocks away. It keeps its tokens, and will compute them again."""
        self.stats.count_preemption(seq)
        self.blocks.release(seq)
        seq.status = Status.WAITING
        self.waiting.appendleft(seq)

    def step(self, work: Work, logits: Tensor) -> None:
        """Take in a step's results. `logits` has a row for each sequence in `work`."""
        self.stats.count_work(work)
        ready = {}  # sequence that needs a next token -> its row of the logits
        for row, (seq, count) in enumerate(work):
            seq.num_computed += count
            if seq.num_computed == len(seq.tokens):  # False in mid-prefill
                ready[seq] = row
        self.measure()
        order = list(self.running)
        self.extend(ready, logits)
        self.line_up(order)  # changes nothing unless there were forks (part 3)

    def extend(self, ready: dict[Sequence, int], logits: Tensor) -> None:
        """Append each sequence's next token, chosen from its row of the logits."""
        self.fork_samples(ready)
        for seq, token in sampling.next_tokens(ready, logits):
            seq.tokens.append(token)
            done = seq.request.finish_if_done(seq.sample, seq.tokens, self.stats.steps)
            if done:
                self.stop(seq)

    def stop(self, seq: Sequence) -> None:
        """End a sequence, running or waiting, and free its blocks for the next step."""
        self.blocks.release(seq)
        if seq.status is Status.WAITING and seq in self.waiting:
            self.waiting.remove(seq)
        self.running = [other for other in self.running if other is not seq]
        seq.status = Status.FINISHED

    def measure(self) -> None:
        """For the `Fragmented Memory` line: count the empty slots at each table's end.

        A long prompt gets all its blocks at once. Slots that await their chunk are not waste.
        """
        block_size = self.blocks.block_size
        held = (self.blocks.num_blocks - len(self.blocks.free)) * block_size
        empty_slots = {}  # by last block, so that a shared block counts once
        for seq in self.running:
            slots = len(seq.block_table) * block_size  # a new token may not have one yet
            empty_slots[seq.block_table[-1]] = max(slots - len(seq.tokens), 0)
        saved = spared(self.running, block_size, held)  # slots saved by sharing (part 3)
        self.stats.record(len(self.running), held, sum(empty_slots.values()), saved)

    # The rest of this class belongs to part 3: several answers from one prefill.

    def fork_samples(self, ready: dict[Sequence, int]) -> None:
        """Once a prompt is computed, fork it for each further answer that is wanted."""
        for seq, row in list(ready.items()):
            for sample in range(1, 1 + seq.request.forks_due(seq.tokens)):
                child = self.fork(seq, sample)
                ready[child] = row  # it draws its own token from the same logits

    def fork(self, parent: Sequence, sample: int) -> Sequence:
        """A second sequence with the same past: a new table with the same blocks."""
        assert isinstance(self.blocks, BlockManager), "a fork needs part 3"
        child = Sequence(parent.request, parent.tokens, sample)
        self.blocks.share(child, parent.block_table)
        child.num_computed = parent.num_computed
        child.hashes = list(parent.hashes)
        child.status = Status.RUNNING
        self.running.append(child)
        return child

    def line_up(self, order: list[Sequence]) -> None:
        """Put each new fork after its request's other sequences. The rest keep `order`."""
        place = {seq: index for index, seq in enumerate(order)}
        place_of_request = {seq.request: index for index, seq in enumerate(order)}
        running = [seq for seq in self.running if seq.status is Status.RUNNING]
        for seq in running:
            if seq not in place:
                place[seq] = place_of_request.get(seq.request, len(order))
        self.running = sorted(running, key=lambda seq: place[seq])
        while len(self.running) > self.max_running:  # forks can exceed the limit
            self.make_room(self.running)


def decode(scheduler: Scheduler, compute: Callable[[Work], Tensor]) -> Iterator[Work]:
    """Run until every request is answered. It yields after each step, to show progress."""
    while scheduler.waiting or scheduler.running:
        work = scheduler.schedule()  # 1. choose the batch, and give its tokens slots
        assert work, "an empty step: sequences are left, but none could be scheduled"
        logits = compute(work)  # 2. run the model, which fills those slots
        scheduler.step(work, logits)  # 3. choose next tokens, and free finished sequences
        yield work


# ---- 3. Sharing: one block in several tables. A first reading may skip this part. ----


class BlockManager(BlockPool):
    """The pool, with reference counts, copy-on-write and a prefix cache.

    The prefix cache finds a full block by a hash of its tokens, so that prompts which
    begin alike can share it. A freed block stays cached until `take` reuses it.
    """

    def __init__(
        self, num_blocks: int, block_size: int, prefix_cache: bool = True, on_copy: Copy = None
    ) -> None:
        super().__init__(num_blocks, block_size)
        self.ref_count = [0] * num_blocks  # how many tables point to each block
        self.on_copy = on_copy or (lambda source, target: None)  # KVCache.copy, if any
        self.copies = 0  # for the stats
        self.prefix_cache = prefix_cache  # whether to use it
        self.block_of: dict[bytes, int] = {}  # the prefix cache: hash -> physical block
        self.hash_of: dict[int, bytes] = {}  # and the reverse

    def allocate(self, seq: Sequence) -> bool:
        """As in BlockPool, but reuse a cached prefix, and never write in a shared block."""
        table = seq.block_table
        hits = [] if table else self.cached_prefix(seq)  # only on (re)admission
        logical = seq.num_computed // self.block_size  # where its next token goes
        must_copy = logical < len(table) and self.ref_count[table[logical]] > 1

        # Each new table entry takes a free block, except a hit that is already in use.
        hits_in_use = [block for block in hits if self.ref_count[block] > 0]
        needed = self.blocks_for(len(seq.tokens)) - len(table) - len(hits_in_use)
        if must_copy:
            needed += 1
        if needed > len(self.free):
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
        shared = seq.block_table[logical]
        own = self.take()
        self.on_copy(shared, own)
        seq.block_table[logical] = own
        self.give_back(shared)
        self.copies += 1

    def take(self) -> int:
        """The block is about to be overwritten, so it leaves the prefix cache."""
        block = super().take()
        if block in self.hash_of:
            old_hash = self.hash_of.pop(block)
            del self.block_of[old_hash]
        self.ref_count[block] = 1
        return block

    def give_back(self, block: int) -> None:
        """Free a block once no table uses it. Cached blocks are evicted oldest first."""
        self.ref_count[block] -= 1
        if self.ref_count[block] == 0:
            super().give_back(block)
            if block not in self.hash_of:  # it holds nothing to reuse, so take it first
                self.free.move_to_end(block, last=False)

    def block_hash(self, seq: Sequence, logical: int) -> bytes:
        """A full block's hash. Like the block's keys, it depends on all earlier tokens."""
        while len(seq.hashes) <= logical:
            start = len(seq.hashes) * self.block_size
            before = seq.hashes[-1] if seq.hashes else seq.request.cache_salt
            contents = (before, seq.tokens[start : start + self.block_size])
            seq.hashes.append(hashlib.sha256(repr(contents).encode()).digest())
        return seq.hashes[logical]

    def cached_prefix(self, seq: Sequence) -> list[int]:
        """Cached blocks for seq's prefix, short of the last token, whose logits are needed."""
        hits = []
        for logical in range((len(seq.tokens) - 1) // self.block_size):
            block = self.block_of.get(self.block_hash(seq, logical))
            if block is None:
                break
            hits.append(block)
        return hits

    def publish(self, seq: Sequence, start: int, end: int) -> None:
        """Put the blocks that tokens[start:end] will fill into the prefix cache.

        Another sequence may share them in this very step. That is safe, because
        KVCache.attend writes all new keys and values before it reads any.
        """
        if not self.prefix_cache:
            return
        for logical in range(start // self.block_size, end // self.block_size):
            block = seq.block_table[logical]
            new_hash = self.block_hash(seq, logical)
            if new_hash not in self.block_of:
                self.block_of[new_hash] = block
                self.hash_of[block] = new_hash


# ---- Running it ----------------------------------------------------------------------


def start(
    run: Run,
    cache: KVCache,
    scheduler_cls: Callable[..., Scheduler] = Scheduler,
    pool_cls: Callable[..., BlockPool] = BlockManager,
) -> Scheduler:
    """Make a pool and a scheduler, and queue the run's requests.

    The pool is part 3's BlockManager, which acts as a BlockPool where nothing is shared.
    """
    options = run.options
    blocks = pool_cls(run.num_blocks, run.block_size, options.prefix_cache, cache.copy)
    scheduler = scheduler_cls(blocks, options.max_batch_tokens, options.max_running)
    for request in run.requests:
        scheduler.add(request)
    # The printout reads these two.
    run.stats = scheduler.stats
    run.blocks = scheduler.blocks
    return scheduler


def generate(run: Run) -> Iterator[Work]:
    cache = KVCache(run)
    scheduler = start(run, cache)
    return decode(scheduler, cache.compute)


if __name__ == "__main__":  # check the stages, then run as much as has passed
    from paged_llama.tools.lab import runner

    runner.main(__name__)
