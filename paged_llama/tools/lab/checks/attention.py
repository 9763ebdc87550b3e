"""The checks of stage 4: storing keys and values, and attention through the block tables.

AttentionBench (attention_bench.py) makes the inputs, and compares a result with plain attention.
A check's docstring is the title that the student sees if the check fails.
"""

from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from paged_llama.kernels import BACKENDS, Backend
from paged_llama.request import Request
from paged_llama.tools.lab.case import Case, Check, Mismatch, expect
from paged_llama.tools.lab.checks.attention_bench import (
    HEAD_DIM,
    KV_HEADS,
    NUM_BLOCKS,
    AttentionBench,
    SeqLayout,
)

HEADS = 6
BLOCK_SIZE = 4
MIXED_STEP = [
    SeqLayout([7, 1], computed=4, new=1),
    SeqLayout([3], computed=0, new=3),
    SeqLayout([8, 2, 5], computed=6, new=4),
    SeqLayout([6], computed=3, new=1),
]


def _make_batch(case: Case, step: list[SeqLayout], dtype: torch.dtype) -> AttentionBench:
    """Define `batch` with the student's own `Batch`, and return tensors to go with it."""

    def sequence(tokens: int, computed: int, table: list[int]) -> object:
        seq = case.namespace["Sequence"](Request([0] * tokens, max_tokens=1), [0] * tokens)
        seq.block_table = table
        seq.num_computed = computed
        return seq

    seqs = dict(zip("abcd", step, strict=False))
    bench = AttentionBench(case, seqs, HEADS, BLOCK_SIZE, dtype)
    case.namespace["sequence"] = sequence
    case.namespace["cpu"] = torch.device("cpu")
    for name, seq in seqs.items():
        arguments = f"tokens={seq.length}, computed={seq.computed}, table={seq.table}"
        case.do(f"{name} = sequence({arguments})")
    work = ", ".join(f"({name}, {seq.new})" for name, seq in seqs.items())
    batch = case.do(f"batch = Batch([{work}], block_size={BLOCK_SIZE}, device=cpu)")
    case.describe_state = lambda: [
        f"batch.q_lens: {[seq.new for seq in step]}",
        f"batch.k_lens: {[seq.length for seq in step]}",
        f"batch.block_tables: {batch.block_tables.tolist()}",
        f"q is {tuple(bench.q.shape)}, and a pool is {bench.pool_shape}",
    ]
    return bench


def _verify_with_nan_hint(bench: AttentionBench, out: object) -> None:
    has_nan = isinstance(out, Tensor) and bool(out.isnan().any())
    bench.verify(out, "Is a slot read that holds none of its tokens?" if has_nan else "")


def _attend(case: Case, step: list[SeqLayout], dtype: torch.dtype = torch.float32) -> None:
    """Call the student's torch_attention on these sequences, and verify the result."""
    bench = _make_batch(case, step, dtype)
    inputs = bench.inputs()
    case.namespace.update(inputs)
    _verify_with_nan_hint(bench, case.do("torch_attention(q, k_pool, v_pool, batch)"))
    bench.verify_inputs_unchanged(inputs)


def blocks_out_of_order(case: Case) -> None:
    """One new token, with its blocks full and out of order."""
    _attend(case, [SeqLayout([5, 2], computed=7, new=1)])


def partly_empty_block(case: Case) -> None:
    """A last block that is partly empty."""
    _attend(case, [SeqLayout([5, 2], computed=4, new=1)])


def prefill(case: Case) -> None:
    """A prefill."""
    _attend(case, [SeqLayout([3, 0], computed=0, new=6)])


def later_chunk(case: Case) -> None:
    """New tokens after some that are already computed."""
    _attend(case, [SeqLayout([4, 1], computed=4, new=3)])


def first_chunk(case: Case) -> None:
    """A chunk of a prompt, whose table has blocks for the rest too."""
    _attend(case, [SeqLayout([4, 1, 6], computed=0, new=3)])


def tables_of_two_lengths(case: Case) -> None:
    """Two sequences with tables of different lengths."""
    _attend(case, [SeqLayout([2, 7], computed=4, new=2), SeqLayout([5], computed=0, new=1)])


def mixed_step(case: Case) -> None:
    """Prefills and decodes in one step."""
    _attend(case, MIXED_STEP)


def mixed_step_in_16_bits(case: Case) -> None:
    """Prefills and decodes in one step, in 16 bits."""
    _attend(case, MIXED_STEP, torch.bfloat16)


@dataclass(frozen=True)
class _Config:
    """The fields of a model's `Config` that the student's cache reads."""

    layers: int = 2
    heads: int = HEADS
    kv_heads: int = KV_HEADS
    head_dim: int = HEAD_DIM


@dataclass(frozen=True)
class _Run:
    """As much of a `Run` as `KVCache.__init__` reads, with no model."""

    config: _Config
    device: torch.device
    kernel: Backend
    dtype: torch.dtype = torch.float32
    num_blocks: int = NUM_BLOCKS
    block_size: int = BLOCK_SIZE
    attention: str = "torch"


def storing_one_layer(case: Case) -> None:
    """Storing the new keys and values of one layer."""
    bench = _make_batch(case, MIXED_STEP, torch.float32)
    # The CPU kernel's pools are not contiguous, so `reshape` copies them. This catches code that
    # writes to a reshaped pool, and so loses the write.
    case.namespace["run"] = _Run(_Config(), torch.device("cpu"), kernel=BACKENDS["cpu"])
    cache = case.do("cache = KVCache(run)")
    for pools, contents in ((cache.keys, bench.keys), (cache.values, bench.values)):
        pools[0] = torch.nan  # layer 0 must stay unwritten
        pools[1] = bench.pool(contents, with_new=False)
    case.namespace["q"] = bench.q.clone()
    case.namespace["k"] = bench.new_rows(bench.keys)
    case.namespace["v"] = bench.new_rows(bench.values)

    out = case.do("cache.attend(batch, 1, q, k, v)")

    _verify_stored(bench, "self.keys", cache.keys, bench.pool(bench.keys))
    _verify_stored(bench, "self.values", cache.values, bench.pool(bench.values))
    _verify_with_nan_hint(bench, out)

    # --attention works by replacing self.attention, so `attend` must call that attribute.
    case.do("cache.attention = lambda *inputs: 2 * q")
    out = case.do("cache.attend(batch, 1, q, k, v)")
    expect(bench.is_close(out, 2 * bench.q), "what self.attention returns", "another result")


def _verify_stored(bench: AttentionBench, name: str, pools: Tensor, expected_pool: Tensor) -> None:
    """Layer 1 must hold `expected_pool`, and layer 0 must still hold nothing."""
    expect(pools[0].isnan().all(), f"{name}[0] to be left alone", "a write to that layer")
    for block, offset in product(range(NUM_BLOCKS), range(BLOCK_SIZE)):
        got = pools[1, block, offset]
        expected = expected_pool[block, offset]
        if not bench.is_close(got, expected):
            raise Mismatch(
                f"{name}[1, {block}, {offset}] to begin {expected[0, 0]:.4f}",
                f"{got[0, 0]:.4f} (NaN is unwritten)",
            )


THROUGH_THE_TABLE = [
    Check(blocks_out_of_order),
    Check(partly_empty_block),
    Check(prefill),
    Check(later_chunk),
    Check(first_chunk),
    Check(tables_of_two_lengths),
    Check(mixed_step),
    Check(mixed_step_in_16_bits),
    Check(storing_one_layer),
]
