"""The checks of the second lab, in which `attend` computes attention one block at a time.

KernelBench (kernel_bench.py) makes the inputs and verifies the result. Many checks shift the
scores far up or down, so that an online softmax with a wrong maximum overflows or underflows.
A check's docstring is the title that the student sees if the check fails.
"""

import torch

from paged_llama.tools.lab.case import Case, Check
from paged_llama.tools.lab.checks.attention_bench import SeqLayout
from paged_llama.tools.lab.checks.kernel_bench import KernelBench

# Each check adds one difficulty to the checks before it, so its hint names the likely mistake.
SUBTRACT_HINT = "Is the largest score subtracted before exp, with -inf as the largest of none?"
OWN_MAXIMUM_HINT = "Does each query have a maximum of its own for each of its heads?"
RESCALE_HINT = "When the maximum grows, do both `total` and `mixed` shrink to match?"
CARRY_HINT = "Is the maximum that of all blocks so far, and not of this one alone?"
EMPTY_SLOT_HINT = "Is an empty slot read?"
MASK_HINT = "Are later keys hidden, and is the maximum finite when a whole block is hidden?"

ONE_FULL_BLOCK = SeqLayout([5], computed=3, new=1)
TWO_FULL_BLOCKS = SeqLayout([5, 2], computed=7, new=1)
THREE_FULL_BLOCKS = SeqLayout([5, 2, 7], computed=11, new=1)
CHUNK = SeqLayout([8, 2, 5], computed=6, new=4)
GROUPED_HEADS = 6  # three for each key/value head


def _attend_to_a_long_table(
    case: Case, new: int, heads: int = 2, dtype: torch.dtype = torch.float32
) -> None:
    """Use 32 blocks, so that a tensor of all the keys, values or scores breaks the size limit."""
    seq = SeqLayout(list(range(32, 0, -1)), computed=32 * 16 - new, new=new)
    KernelBench(case, seq, heads, block_size=16, dtype=dtype).attend(limit_size=True)


# ---- Stage 1: one block ----


def one_full_block(case: Case) -> None:
    """One full block."""
    KernelBench(case, ONE_FULL_BLOCK).attend()


def high_scores(case: Case) -> None:
    """Scores near 800, where even float64 overflows."""
    bench = KernelBench(case, ONE_FULL_BLOCK)
    bench.shift_scores([800])
    bench.attend(SUBTRACT_HINT)


def low_scores(case: Case) -> None:
    """Scores near -200."""
    bench = KernelBench(case, ONE_FULL_BLOCK)
    bench.shift_scores([-200])
    bench.attend(SUBTRACT_HINT)


def heads_far_apart(case: Case) -> None:
    """One head scores near 400, and the other near -400."""
    bench = KernelBench(case, ONE_FULL_BLOCK)
    bench.shift_scores([400], negate_at=(0, 1))
    bench.attend(OWN_MAXIMUM_HINT)


ONE_BLOCK = [Check(one_full_block), Check(high_scores), Check(low_scores), Check(heads_far_apart)]


# ---- Stage 2: several blocks ----


def largest_score_first(case: Case) -> None:
    """The first block has the largest score."""
    bench = KernelBench(case, TWO_FULL_BLOCKS)
    bench.shift_scores([3, 0])
    bench.attend()


def largest_score_second(case: Case) -> None:
    """The second block has the largest score."""
    bench = KernelBench(case, TWO_FULL_BLOCKS)
    bench.shift_scores([0, 3])
    bench.attend(RESCALE_HINT)


def rising_scores(case: Case) -> None:
    """Scores that rise by 200."""
    bench = KernelBench(case, THREE_FULL_BLOCKS)
    bench.shift_scores([0, 200, 201])
    bench.attend(RESCALE_HINT)


def falling_scores(case: Case) -> None:
    """Scores that fall by 200."""
    bench = KernelBench(case, THREE_FULL_BLOCKS)
    bench.shift_scores([200, 0, 199])
    bench.attend(CARRY_HINT)


def heads_far_apart_in_each_block(case: Case) -> None:
    """In each block, one head scores near 400 and the other near -400."""
    bench = KernelBench(case, TWO_FULL_BLOCKS)
    bench.shift_scores([400, 401], negate_at=(0, 1))
    bench.attend(OWN_MAXIMUM_HINT)


def long_table(case: Case) -> None:
    """A long table, a block at a time."""
    _attend_to_a_long_table(case, new=1)


SEVERAL_BLOCKS = [
    Check(largest_score_first),
    Check(largest_score_second),
    Check(rising_scores),
    Check(falling_scores),
    Check(heads_far_apart_in_each_block),
    Check(long_table),
]


# ---- Stage 3: causal, and part-filled ----


def partly_empty_block(case: Case) -> None:
    """A last block that is partly empty."""
    KernelBench(case, SeqLayout([5, 2], computed=5, new=1)).attend(EMPTY_SLOT_HINT)


def prefill(case: Case) -> None:
    """A prefill."""
    KernelBench(case, SeqLayout([3, 0, 6], computed=0, new=10)).attend(MASK_HINT)


def chunk_with_spare_blocks(case: Case) -> None:
    """A chunk, whose table has blocks for the rest too."""
    KernelBench(case, SeqLayout([4, 1, 6, 8], computed=5, new=4)).attend()


def queries_far_apart(case: Case) -> None:
    """In one head, a query scores near -400 and the others near 400."""
    bench = KernelBench(case, CHUNK)
    bench.shift_scores([400, 400, 400], negate_at=(2, 0))
    bench.attend(OWN_MAXIMUM_HINT)


def high_scores_out_of_sight(case: Case) -> None:
    """Keys that score 200 more, which the first two queries must not see."""
    bench = KernelBench(case, CHUNK)
    bench.shift_scores([0, 0, 200])
    bench.attend("Are later keys hidden before the maximum is taken?")


def long_table_with_two_queries(case: Case) -> None:
    """Two queries and a long table, a block at a time."""
    _attend_to_a_long_table(case, new=2)


CAUSAL_AND_PART_FILLED = [
    Check(partly_empty_block),
    Check(prefill),
    Check(chunk_with_spare_blocks),
    Check(queries_far_apart),
    Check(high_scores_out_of_sight),
    Check(long_table_with_two_queries),
]


# ---- Stage 4: grouped queries, and 16 bits ----


def grouped_heads(case: Case) -> None:
    """Three query heads to a key/value head."""
    KernelBench(case, CHUNK, heads=GROUPED_HEADS).attend()


def grouped_heads_far_apart(case: Case) -> None:
    """Of three query heads that share their keys, one scores near -400 and two near 400."""
    bench = KernelBench(case, CHUNK, heads=GROUPED_HEADS)
    bench.shift_scores([400, 400, 400], negate_at=(0, 1))
    bench.attend(OWN_MAXIMUM_HINT)


def grouped_heads_in_16_bits(case: Case) -> None:
    """Three query heads to a key/value head, in bfloat16."""
    KernelBench(case, CHUNK, heads=GROUPED_HEADS, dtype=torch.bfloat16).attend()


def long_table_in_16_bits(case: Case) -> None:
    """A long table in bfloat16, a block at a time."""
    _attend_to_a_long_table(case, new=1, heads=GROUPED_HEADS, dtype=torch.bfloat16)


GROUPED_QUERIES = [
    Check(grouped_heads),
    Check(grouped_heads_far_apart),
    Check(grouped_heads_in_16_bits),
    Check(long_table_in_16_bits),
]
