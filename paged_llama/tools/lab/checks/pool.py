"""The checks of the pool (stage 2), copy-on-write (stage 6) and the prefix cache (stage 7).

The checks need few assertions, because PoolBench (pool_bench.py) verifies every call that it makes.
A check's docstring is the title that the student sees if the check fails. The bench's calls are:

    new("a", tokens)        make a sequence, and allocate for it
    prefill("a", tokens)    the same, and compute its tokens
    grow("a", tokens)       append tokens, and allocate for them
"""

import string

from paged_llama.tools.lab.case import Case, Check
from paged_llama.tools.lab.checks.bench import Sharing
from paged_llama.tools.lab.checks.pool_bench import PoolBench


def _make_random_calls(case: Case, sharing: Sharing) -> None:
    """Create, allocate, compute, grow, fork and release sequences in a random order."""
    rng = case.random
    bench = PoolBench(
        case, sharing, num_blocks=rng.randint(3, 7), block_size=rng.choice([1, 2, 2, 3])
    )
    unused_names = iter(string.ascii_lowercase)
    for _ in range(24):  # fewer than there are letters, as each call may name a sequence
        name = rng.choice([*bench.seqs, None])  # None: create a sequence
        roll = rng.random()  # chooses among the calls that suit the sequence's state
        if name is None:
            length = rng.randint(1, 3 * bench.block_size)
            # With only two token ids, prompts often share a prefix.
            bench.new(next(unused_names), rng.choices([1, 2], weights=[3, 1], k=length))
            continue
        seq = bench.seqs[name]
        if roll < 0.25:
            bench.release(name)
        elif seq.num_computed < len(seq.tokens):
            fits = bench.allocate(name)
            if fits:
                left = len(seq.tokens) - seq.num_computed
                bench.compute(name, rng.randint(1, left) if roll < 0.4 else left)
        elif bench.has_ref_counts and roll < 0.55:
            bench.fork(name, next(unused_names))
        else:
            fits = bench.grow(name, [rng.choice([1, 2])])
            if fits:
                bench.compute(name)


# ---- Stage 2: allocate and release ----


def grows_past_an_edge(case: Case) -> None:
    """A sequence that grows past a block's edge."""
    bench = PoolBench(case, Sharing.NONE, num_blocks=4, block_size=4)
    bench.new("a", [1, 2, 3])
    bench.grow("a", [4])
    bench.grow("a", [5])
    bench.new("b", [1, 2, 3, 4, 5, 6, 7, 8])


def too_few_free_blocks(case: Case) -> None:
    """Too few free blocks."""
    bench = PoolBench(case, Sharing.NONE, num_blocks=3, block_size=2)
    bench.new("a", [1, 2, 3])
    bench.new("b", [1, 2, 3])  # refused: it needs 2 blocks, and 1 is free
    bench.grow("a", [4, 5, 6, 7])  # likewise


def released_blocks_are_reused(case: Case) -> None:
    """Released blocks are used again."""
    bench = PoolBench(case, Sharing.NONE, num_blocks=3, block_size=2)
    bench.prefill("a", [1, 2, 3, 4, 5])
    bench.release("a")
    bench.new("b", [6, 7, 8])
    bench.release("a")  # a second time, which must not free the blocks that b now holds
    bench.release("b")
    bench.allocate("a")


def random_calls(case: Case) -> None:
    """Calls chosen at random."""
    _make_random_calls(case, Sharing.NONE)


ALLOCATE_AND_RELEASE = [
    Check(grows_past_an_edge),
    Check(too_few_free_blocks),
    Check(released_blocks_are_reused),
    Check(random_calls, seeds=20),
]


# ---- Stage 6: fork with copy-on-write ----


def counts_without_sharing(case: Case) -> None:
    """Reference counts without sharing."""
    bench = PoolBench(case, Sharing.FORKS, num_blocks=3, block_size=2)
    bench.prefill("a", [1, 2, 3])
    bench.new("b", [4, 5, 6])
    bench.release("a")
    bench.allocate("b")


def last_table_frees_a_block(case: Case) -> None:
    """A shared block is free only when the last table lets go."""
    bench = PoolBench(case, Sharing.FORKS, num_blocks=3, block_size=2)
    bench.prefill("a", [1, 2, 3])
    bench.fork("a", "b")
    bench.release("a")
    bench.release("b")


def first_writer_copies(case: Case) -> None:
    """The first to write in a shared block copies it."""
    bench = PoolBench(case, Sharing.FORKS, num_blocks=4, block_size=2)
    bench.prefill("a", [1, 2, 3])
    bench.fork("a", "b")
    bench.grow("b", [8])
    bench.grow("a", [9])


def full_blocks_stay_shared(case: Case) -> None:
    """Full blocks stay shared."""
    bench = PoolBench(case, Sharing.FORKS, num_blocks=4, block_size=2)
    bench.prefill("a", [1, 2])
    bench.fork("a", "b")
    bench.grow("b", [8])
    bench.grow("a", [9])


def no_room_for_a_copy(case: Case) -> None:
    """No free block for a copy."""
    bench = PoolBench(case, Sharing.FORKS, num_blocks=2, block_size=2)
    bench.prefill("a", [1, 2, 3])
    bench.fork("a", "b")
    bench.grow("b", [8])
    bench.grow("a", [9])


def room_for_a_copy_only(case: Case) -> None:
    """Room for a copy, but not for a new block too."""
    bench = PoolBench(case, Sharing.FORKS, num_blocks=2, block_size=2)
    bench.prefill("a", [1])
    bench.fork("a", "b")
    bench.grow("b", [2, 3])


def random_calls_with_forks(case: Case) -> None:
    """Calls chosen at random."""
    _make_random_calls(case, Sharing.FORKS)


COPY_ON_WRITE = [
    Check(counts_without_sharing),
    Check(last_table_frees_a_block),
    Check(first_writer_copies),
    Check(full_blocks_stay_shared),
    Check(no_room_for_a_copy),
    Check(room_for_a_copy_only),
    Check(random_calls_with_forks, seeds=100),
]


# ---- Stage 7: the prefix cache ----


def same_beginning(case: Case) -> None:
    """Two prompts with the same beginning."""
    bench = PoolBench(case, Sharing.PREFIX_CACHE, num_blocks=8, block_size=2)
    bench.prefill("a", [1, 2, 3, 4, 5])
    bench.new("b", [1, 2, 3, 4, 6])


def prompt_cached_whole(case: Case) -> None:
    """A prompt that is cached whole."""
    bench = PoolBench(case, Sharing.PREFIX_CACHE, num_blocks=8, block_size=2)
    bench.prefill("a", [1, 2, 3, 4])
    bench.new("b", [1, 2, 3, 4])


def block_not_full(case: Case) -> None:
    """A block that was not full."""
    bench = PoolBench(case, Sharing.PREFIX_CACHE, num_blocks=8, block_size=2)
    bench.prefill("a", [1, 2, 3])
    bench.new("b", [1, 2, 3, 4, 5])


def same_tokens_elsewhere(case: Case) -> None:
    """The same tokens at another position."""
    bench = PoolBench(case, Sharing.PREFIX_CACHE, num_blocks=8, block_size=2)
    bench.prefill("a", [1, 2, 3, 4, 5])
    bench.new("b", [3, 4, 5])


def same_tokens_reordered(case: Case) -> None:
    """The same tokens in another order."""
    bench = PoolBench(case, Sharing.PREFIX_CACHE, num_blocks=8, block_size=2)
    bench.prefill("a", [1, 2, 3])
    bench.new("b", [2, 1, 3])


def same_digits(case: Case) -> None:
    """Different tokens with the same digits."""
    bench = PoolBench(case, Sharing.PREFIX_CACHE, num_blocks=8, block_size=2)
    bench.prefill("a", [1, 23, 4])
    bench.new("b", [12, 3, 4])


def large_token_ids(case: Case) -> None:
    """Large token ids."""
    bench = PoolBench(case, Sharing.PREFIX_CACHE, num_blocks=8, block_size=2)
    bench.prefill("a", [128000, 2, 3])
    bench.new("b", [128000 - 2**16, 2, 3])  # the same in its lowest 16 bits


def different_beginnings(case: Case) -> None:
    """Equal blocks after different beginnings."""
    bench = PoolBench(case, Sharing.PREFIX_CACHE, num_blocks=12, block_size=1)
    bench.prefill("a", [1, 3, 4, 9])
    bench.prefill("b", [2, 3, 5, 9])
    bench.new("c", [1, 3, 5, 9])


def found_until_taken(case: Case) -> None:
    """A free block is found until it is taken."""
    bench = PoolBench(case, Sharing.PREFIX_CACHE, num_blocks=2, block_size=2)
    bench.prefill("a", [1, 2, 3])
    bench.release("a")
    bench.prefill("b", [1, 2, 4])
    bench.release("b")
    bench.prefill("c", [5, 6, 7])
    bench.release("c")
    bench.prefill("d", [1, 2, 3])
    bench.release("d")


def cost_of_a_hit(case: Case) -> None:
    """A cached block that is in use costs no free block, and a free one does."""
    bench = PoolBench(case, Sharing.PREFIX_CACHE, num_blocks=3, block_size=2)
    bench.prefill("a", [1, 2, 3])
    bench.new("b", [1, 2, 4])
    bench.release("a")
    bench.release("b")
    bench.new("c", [1, 2, 3, 4, 5, 6, 7])


def offered_when_full(case: Case) -> None:
    """A block is offered when its last token is computed."""
    bench = PoolBench(case, Sharing.PREFIX_CACHE, num_blocks=9, block_size=2)
    bench.new("a", [1, 2, 3, 4, 5])
    bench.compute("a", count=3)
    bench.new("b", [1, 2, 3, 4, 6])
    bench.compute("a", count=1)
    bench.new("c", [1, 2, 3, 4, 7])


def equal_blocks_are_taken(case: Case) -> None:
    """Two sequences fill equal blocks, which are then taken for others."""
    bench = PoolBench(case, Sharing.PREFIX_CACHE, num_blocks=2, block_size=2)
    bench.new("a", [1, 2])
    bench.new("b", [1, 2])
    bench.compute("a")
    bench.release("a")
    bench.compute("b")
    bench.release("b")
    bench.prefill("c", [5, 6, 7])
    bench.release("c")
    bench.new("d", [1, 2, 3])


def cache_turned_off(case: Case) -> None:
    """The prefix cache turned off."""
    case.do("pool = BlockManager(num_blocks=4, block_size=2, prefix_cache=False)")
    for name in ("a", "b"):
        seq = case.do(f"{name} = Sequence(Request([1, 2, 3], max_tokens=1), [1, 2, 3])")
        case.do(f"pool.allocate({name})")
        case.expect_equal(f"{name}.num_computed", seq.num_computed, 0)
        case.do(f"pool.publish({name}, 0, 3)")


def random_calls_with_the_cache(case: Case) -> None:
    """Calls chosen at random."""
    _make_random_calls(case, Sharing.PREFIX_CACHE)


PREFIX_CACHE = [
    Check(same_beginning),
    Check(prompt_cached_whole),
    Check(block_not_full),
    Check(same_tokens_elsewhere),
    Check(same_tokens_reordered),
    Check(same_digits),
    Check(large_token_ids),
    Check(different_beginnings),
    Check(found_until_taken),
    Check(cost_of_a_hit),
    Check(offered_when_full),
    Check(equal_blocks_are_taken),
    Check(cache_turned_off),
    Check(random_calls_with_the_cache, seeds=120),
]
