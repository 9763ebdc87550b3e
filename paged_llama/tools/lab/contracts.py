"""The contract of each function that the student writes, by stage.

A contract says all that the checks demand, and leaves open how to do it. It becomes the function's
docstring in the student's file.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Contract:
    function: str  # its name in the script, such as "BlockPool.release"
    text: str
    helper: bool = False  # no check calls a helper, so the student may do its job elsewhere


BLOCKS_NEEDED = (
    Contract(
        "BlockPool.blocks_for",
        """
        The fewest blocks that hold `num_tokens` tokens, as an int.

        A block has `self.block_size` slots, and a slot holds one token.
        """,
    ),
)

ALLOCATE_AND_RELEASE = (
    Contract(
        "BlockPool.allocate",
        """
        Give each of `seq.tokens` a slot, and return True.

        The blocks already in `seq.block_table` stay where they are. The table gains
        the fewest free blocks that will do, which is often none. If too few are free,
        change nothing and return False.
        """,
    ),
    Contract(
        "BlockPool.release",
        """
        Make all of seq's blocks free, and leave its table empty.

        It keeps its tokens, but none of them is computed any more: see
        `seq.num_computed`. Releasing a sequence that has no blocks does no harm. Any
        order is correct, though stage 7 gives a reason to free the last block first.
        """,
    ),
    Contract(
        "BlockPool.take",
        """
        A helper: remove any one block from the free list, and return it.

        The free list is the keys of `self.free`, an OrderedDict whose values mean
        nothing. The caller makes sure that it is not empty. Part 3 overrides this and
        `give_back`, so it can inherit an `allocate` and a `release` that use them.
        """,
        helper=True,
    ),
    Contract(
        "BlockPool.give_back",
        """
        A helper: put a block on the free list, anywhere.
        """,
        helper=True,
    ),
)

ADDRESS_TRANSLATION = (
    Contract(
        "translate",
        """
        The slot of a sequence's token, as (physical block, offset in that block).

        Positions and offsets count from 0. The diagram at the top has an example.
        """,
    ),
)

ATTENTION = (
    Contract(
        "torch_attention",
        """
        Attention for a step's new tokens, reading keys and values through the tables.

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
        """,
    ),
    Contract(
        "KVCache.attend",
        """
        Store a layer's new keys and values, and return its attention's result.

        k and v are (T, G, D). New token t belongs in block `batch.slots[0][t]`, at
        offset `batch.slots[1][t]`. `self.keys` and `self.values` are (layers, blocks,
        block size, G, D). They need not be contiguous, so a reshaped one may be a copy.

        Call `self.attention`, which has the arguments and the needs of `torch_attention`.
        """,
    ),
)

SCHEDULING = (
    Contract(
        "Scheduler.schedule",
        """
        Choose the next step's work: a list of (sequence, tokens to compute).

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
        """,
    ),
    Contract(
        "Scheduler.admit",
        """
        A helper: start the first sequence in `self.waiting`, and say if you did.

        It can start if fewer than `self.max_running` are running and the pool can
        allocate for it. Nobody overtakes it, and nobody is preempted for it. It then
        moves to the end of `self.running`, and its `seq.status` is `Status.RUNNING`.
        Not graded: for the printout, call `self.stats.count_start(seq)` last.
        """,
        helper=True,
    ),
    Contract(
        "Scheduler.victim",
        """
        Which of the candidates gives up its blocks. They are listed oldest first.

        Any rule passes. Taking the youngest is fair to those that came first, and taking
        the one with the fewest computed tokens throws away the least work.
        """,
    ),
    Contract(
        "Scheduler.preempt",
        """
        Take seq's blocks away. `make_room` has removed it from `self.running`.

        It keeps its tokens, and waits at the front of the queue to compute them again.
        Its `seq.status` is `Status.WAITING`.
        Not graded: for the printout, call `self.stats.count_preemption(seq)` first.
        """,
    ),
)

COPY_ON_WRITE = (
    Contract(
        "Scheduler.fork",
        """
        Return a new `Sequence` for the same request, with this sample number.

        A request may ask for several answers, or samples. Its prompt is computed once,
        and then forked. The rest of this stage is in `BlockManager`, further down.

        The parent is running, and all its tokens are computed. The child has the same
        tokens, just as computed, in the same physical blocks (see `BlockManager.share`):
        nothing is allocated or copied. It is running too, at the end of `self.running`.
        From here on the two grow apart, so they share no list and no random stream.
        """,
    ),
    Contract(
        "BlockManager.allocate",
        """
        As in `BlockPool`, but seq must never write in a block that is shared.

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
        """,
    ),
    Contract(
        "BlockManager.share",
        """
        A helper: append blocks that already hold the right tokens to seq's table.

        Keep `self.ref_count` true. `seq.num_computed` is the caller's business.

        Stage 7 adds: a block from the prefix cache may have been free until this call.
        """,
        helper=True,
    ),
    Contract(
        "BlockManager.copy_on_write",
        """
        A helper: replace this entry of seq's table by a block of its own.

        `self.on_copy(source, target)` copies one physical block's keys and values to
        another. The other tables keep the source. Not graded: add 1 to `self.copies`.
        """,
        helper=True,
    ),
    Contract(
        "BlockManager.take",
        """
        A helper: as in `BlockPool`, and count the one table that will hold it.

        Stage 7 adds: the block will be overwritten, so the prefix cache must forget it.
        """,
        helper=True,
    ),
    Contract(
        "BlockManager.give_back",
        """
        A helper: one table lets go of a block, which others may still hold.

        Keep `self.ref_count` and the free list true. If the `release` that this class
        inherits does not call this, you must override `release` instead.

        Stage 7 adds: a block stays in the prefix cache while it is free. Any order of
        the free list is correct. A good one keeps cached blocks for longest, and above
        all a sequence's first, without which its later ones cannot be found.
        """,
        helper=True,
    ),
)

PREFIX_CACHE = (
    Contract(
        "BlockManager.block_hash",
        """
        A helper: the hash by which the cache knows a full logical block.

        Two blocks have the same hash when they hold the same keys and values, and only
        then. A token's key and value depend on that token and on every token before it.
        A token id need not fit in a byte or two. You may use `hashlib`, and keep those
        you have worked out in `seq.hashes`, which is a list that nothing else uses.
        Not graded: let `seq.request.cache_salt` change the first block's hash.
        """,
        helper=True,
    ),
    Contract(
        "BlockManager.cached_prefix",
        """
        A helper: the physical blocks in the prefix cache that hold seq's beginning.

        That is as many full blocks as can be found, from logical block 0 on with no
        gap. It never includes the block with seq's last token: that token must be
        computed, as its logits choose the next. Looking changes nothing in the pool.
        """,
        helper=True,
    ),
    Contract(
        "BlockManager.publish",
        """
        seq is about to compute tokens[start:end]: offer the blocks that this fills.

        A block enters the prefix cache when its last slot is among those tokens. It is
        found there from this call on, until it is taken for other tokens. If
        `self.prefix_cache` is False, nothing enters.

        So it can be found before it is written. That is safe: a sequence in a step's
        work is never that step's victim, and `attend` stores all before it reads any.

        The cache is `self.block_of`, from hash to physical block, and `self.hash_of`, the
        reverse. Two sequences may fill equal blocks, of which the cache needs only one.
        """,
    ),
)

BLOCKWISE = (
    Contract(
        "attend",
        """
        Attention for a sequence of `length` tokens, whose keys are in the pools.

        q is (N, H, D), and so is the result. A pool is (blocks, B, G, D). Change neither q
        nor the pools. The token at position p is in block `table[p // B]`, at offset `p % B`.
        To begin with, there is one query (N = 1), H = G, and the table is one full block.

        Scores can be in the hundreds, of either sign, and exp(89) is too much for float32.
        Two heads, or two queries, can have scores that are hundreds apart.

        Stage 2 adds: several full blocks. Hold one at a time: never put the keys, values
        or scores of all of them in one tensor, and never copy or convert a whole pool.
        You may carry the guide's `top`, `total` and `mixed` from block to block, or keep
        them for each block and combine them at the end.

        Stage 3 adds: row i of q is at position `length - N + i`, and sees only itself
        and those before it. The last block's empty slots may hold NaN, and 0 * NaN is
        NaN. The table may list more blocks than `length` needs.

        Stage 4 adds: H is a multiple of G, and query head h reads key/value head
        h // (H // G). Inputs may be in 16 bits: sum in float32, and return q's dtype.
        """,
    ),
)
