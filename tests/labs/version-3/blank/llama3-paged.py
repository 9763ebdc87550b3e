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
        """Stage 1. The fewest blocks that hold `num_tokens` tokens, as an int.

        A block has `self.block_size` slots, and a slot holds one token.
        """
        raise NotImplementedError

    def allocate(self, seq: Sequence) -> bool:
        """Stage 2. Give each of `seq.tokens` a slot, and return True.

        The blocks already in `seq.block_table` stay where they are. The table gains
        the fewest free blocks that will do, which is often none. If too few are free,
        change nothing and return False.
        """
        raise NotImplementedError

    def release(self, seq: Sequence) -> None:
        """Stage 2. Make all of seq's blocks free, and leave its table empty.

        It keeps its tokens, but none of them is computed any more: see
        `seq.num_computed`. Releasing a sequence that has no blocks does no harm. Any
        order is correct, though stage 7 gives a reason to free the last block first.
        """
        raise NotImplementedError

    def take(self) -> int:
        """Stage 2. A helper: remove any one block from the free list, and return it.

        The free list is the keys of `self.free`, an OrderedDict whose values mean
        nothing. The caller makes sure that it is not empty. Part 3 overrides this and
        `give_back`, so it can inherit an `allocate` and a `release` that use them.
        """
        raise NotImplementedError

    def give_back(self, block: int) -> None:
        """Stage 2. A helper: put a block on the free list, anywhere."""
        raise NotImplementedError

    def publish(self, seq: Sequence, start: int, end: int) -> None:
        """seq.tokens[start:end] are about to be written. Only part 3 uses this hook."""


def translate(block_table: list[int], position: int, block_size: int) -> tuple[int, int]:
    """Stage 3. The slot of a sequence's token, as (physical block, offset in that block).

    Positions and offsets count from 0. The diagram at the top has an example.
    """
    raise NotImplementedError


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
    """Stage 4. Attention for a step's new tokens, reading keys and values through the tables.

    q is (T, H, D), as is the result, in q's dtype. q has every sequence's new tokens,
    end to end, and sequence i has `batch.q_lens[i]` of them. They are the last of its
    `batch.k_lens[i]` tokens, whose keys and values are all in the pools already.

    Each pool is (blocks, block size, G, D). Change neither q nor the pools. Row i of
    the int32 tensor `batch.block_tables` is sequence i's table, padded with zeros. Any
    slot that holds none of its tokens may hold NaN. A mask cannot hide that, because
    0 * NaN is NaN.

    A token attends to itself and to all earlier tokens of its own sequence. You may
    leave that arithmetic to `kernels.causal_attention(q, k, v)`. It takes one
    sequence's new queries (new, H, D) and exactly its keys and values, in order
    (all, G, D), and returns (new, H, D). If you write your own, scores are divided
    by the square root of D, and query head h reads key/value head h // (H // G).
    """
    raise NotImplementedError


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
        """Stage 4. Store a layer's new keys and values, and return its attention's result.

        k and v are (T, G, D). New token t belongs in block `batch.slots[0][t]`, at
        offset `batch.slots[1][t]`. `self.keys` and `self.values` are (layers, blocks,
        block size, G, D). They need not be contiguous, so a reshaped one may be a copy.

        Call `self.attention`, which has the arguments and the needs of `torch_attention`.
        """
        raise NotImplementedError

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
        """Stage 5. Choose the next step's work: a list of (sequence, tokens to compute).

        First come, first served: those in `self.running`, in that order, and after them
        as many as can be started from `self.waiting` (see `admit`). Each computes
        `self.chunk(seq, budget)` tokens, where `budget` is what is left of the step's
        `self.max_batch_tokens`. Once that is spent, nobody else is listed or started.
        Do not advance `seq.num_computed`: `step` does.

        A sequence can be listed only when `self.blocks` has allocated slots for all its
        tokens. If that fails for a running one, call `self.make_room(candidates)` with
        the running sequences not yet listed, this one included. It preempts any one of
        them, perhaps this one, and removes it from `self.running`. Then try again with
        the first that is still running and not listed. In a step that has preempted,
        you need not start anyone.

        On listing a sequence, and before you turn to the next, call
        `self.blocks.publish(seq, start, end)`, where it will compute tokens[start:end].
        """
        raise NotImplementedError

    def chunk(self, seq: Sequence, budget: int) -> int:
        """How many tokens seq computes now: those not in the cache, up to the budget.

        At first that is its prompt (prefill), and then one token a step (decode).
        """
        return min(len(seq.tokens) - seq.num_computed, budget)

    def admit(self) -> bool:
        """Stage 5. A helper: start the first sequence in `self.waiting`, and say if you did.

        It can start if fewer than `self.max_running` are running and the pool can
        allocate for it. Nobody overtakes it, and nobody is preempted for it. It then
        moves to the end of `self.running`, and its `seq.status` is `Status.RUNNING`.
        Not graded: for the printout, call `self.stats.count_start(seq)` last.
        """
        raise NotImplementedError

    def victim(self, candidates: list[Sequence]) -> Sequence:
        """Stage 5. Which of the candidates gives up its blocks. They are listed oldest first.

        Any rule passes. Taking the youngest is fair to those that came first, and taking
        the one with the fewest computed tokens throws away the least work.
        """
        raise NotImplementedError

    def make_room(self, candidates: list[Sequence]) -> None:
        """Preempt one of these running sequences."""
        seq = self.victim(candidates)
        assert seq in candidates, "the victim must be one of the candidates"
        self.running.remove(seq)
        self.preempt(seq)

    def preempt(self, seq: Sequence) -> None:
        """Stage 5. Take seq's blocks away. `make_room` has removed it from `self.running`.

        It keeps its tokens, and waits at the front of the queue to compute them again.
        Its `seq.status` is `Status.WAITING`.
        Not graded: for the printout, call `self.stats.count_preemption(seq)` first.
        """
        raise NotImplementedError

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
        """Stage 6. Return a new `Sequence` for the same request, with this sample number.

        A request may ask for several answers, or samples. Its prompt is computed once,
        and then forked. The rest of this stage is in `BlockManager`, further down.

        The parent is running, and all its tokens are computed. The child has the same
        tokens, just as computed, in the same physical blocks (see `BlockManager.share`):
        nothing is allocated or copied. It is running too, at the end of `self.running`.
        From here on the two grow apart, so they share no list and no random stream.
        """
        raise NotImplementedError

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
        """Stage 6. As in `BlockPool`, but seq must never write in a block that is shared.

        `self.ref_count[block]` is always the number of tables that hold the block, and
        a block is free exactly when that is 0. seq has at least one token to compute,
        and will write from position `seq.num_computed` on. That may be past its table's
        end. If it is in a block which another table holds too, seq gets a copy (see
        `copy_on_write`), which takes a free block. Nothing else is copied. It is still
        all or nothing.

        Stage 7 adds: a sequence with an empty table begins it with the blocks of its
        `cached_prefix`, and their tokens count in `seq.num_computed`. Such a block may
        be in other tables, or it may be free, and then it cannot serve as a new block
        too. Return False only if the free blocks really are too few.
        """
        raise NotImplementedError

    def share(self, seq: Sequence, blocks: list[int]) -> None:
        """Stage 6. A helper: append blocks that already hold the right tokens to seq's table.

        Keep `self.ref_count` true. `seq.num_computed` is the caller's business.

        Stage 7 adds: a block from the prefix cache may have been free until this call.
        """
        raise NotImplementedError

    def copy_on_write(self, seq: Sequence, logical: int) -> None:
        """Stage 6. A helper: replace this entry of seq's table by a block of its own.

        `self.on_copy(source, target)` copies one physical block's keys and values to
        another. The other tables keep the source. Not graded: add 1 to `self.copies`.
        """
        raise NotImplementedError

    def take(self) -> int:
        """Stage 6. A helper: as in `BlockPool`, and count the one table that will hold it.

        Stage 7 adds: the block will be overwritten, so the prefix cache must forget it.
        """
        raise NotImplementedError

    def give_back(self, block: int) -> None:
        """Stage 6. A helper: one table lets go of a block, which others may still hold.

        Keep `self.ref_count` and the free list true. If the `release` that this class
        inherits does not call this, you must override `release` instead.

        Stage 7 adds: a block stays in the prefix cache while it is free. Any order of
        the free list is correct. A good one keeps cached blocks for longest, and above
        all a sequence's first, without which its later ones cannot be found.
        """
        raise NotImplementedError

    def block_hash(self, seq: Sequence, logical: int) -> bytes:
        """Stage 7. A helper: the hash by which the cache knows a full logical block.

        Two blocks have the same hash when they hold the same keys and values, and only
        then. A token's key and value depend on that token and on every token before it.
        A token id need not fit in a byte or two. You may use `hashlib`, and keep those
        you have worked out in `seq.hashes`, which is a list that nothing else uses.
        Not graded: let `seq.request.cache_salt` change the first block's hash.
        """
        raise NotImplementedError

    def cached_prefix(self, seq: Sequence) -> list[int]:
        """Stage 7. A helper: the physical blocks in the prefix cache that hold seq's beginning.

        That is as many full blocks as can be found, from logical block 0 on with no
        gap. It never includes the block with seq's last token: that token must be
        computed, as its logits choose the next. Looking changes nothing in the pool.
        """
        raise NotImplementedError

    def publish(self, seq: Sequence, start: int, end: int) -> None:
        """Stage 7. seq is about to compute tokens[start:end]: offer the blocks that this fills.

        A block enters the prefix cache when its last slot is among those tokens. It is
        found there from this call on, until it is taken for other tokens. If
        `self.prefix_cache` is False, nothing enters.

        So it can be found before it is written. That is safe: a sequence in a step's
        work is never that step's victim, and `attend` stores all before it reads any.

        The cache is `self.block_of`, from hash to physical block, and `self.hash_of`, the
        reverse. Two sequences may fill equal blocks, of which the cache needs only one.
        """
        raise NotImplementedError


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
