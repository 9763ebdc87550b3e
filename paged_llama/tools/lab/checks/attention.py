"""Stage 4: storing keys and values in the pools, and attention through the block tables."""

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
    Placed,
)

HEADS = 6
BLOCK_SIZE = 4
MIXED_STEP = [
    Placed([7, 1], computed=4, new=1),
    Placed([3], computed=0, new=3),
    Placed([8, 2, 5], computed=6, new=4),
    Placed([6], computed=3, new=1),
]


def _make_batch(case: Case, step: list[Placed], dtype: torch.dtype) -> AttentionBench:
    """Define `batch` with the student's own `Batch`, and return tensors to go with it."""

    def sequence(tokens: int, computed: int, table: list[int]) -> object:
        seq = case.names["Sequence"](Request([0] * tokens, 1), [0] * tokens)
        seq.block_table = table
        seq.num_computed = computed
        return seq

    seqs = dict(zip("abcd", step, strict=False))
    bench = AttentionBench(case, seqs, HEADS, BLOCK_SIZE, dtype)
    case.names["sequence"] = sequence
    case.names["cpu"] = torch.device("cpu")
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


def _judge(bench: AttentionBench, out: object) -> None:
    has_nan = isinstance(out, Tensor) and bool(out.isnan().any())
    bench.judge(out, "Is a slot read that holds none of its tokens?" if has_nan else "")


def _attend(case: Case, step: list[Placed], dtype: torch.dtype = torch.float32) -> None:
    bench = _make_batch(case, step, dtype)
    inputs = bench.inputs()
    case.names.update(inputs)
    _judge(bench, case.do("torch_attention(q, k_pool, v_pool, batch)"))
    bench.judge_inputs_unchanged(inputs)


def blocks_out_of_order(case: Case) -> None:
    """One new token, with its blocks full and out of order."""
    _attend(case, [Placed([5, 2], computed=7, new=1)])


def partly_empty_block(case: Case) -> None:
    """A last block that is partly empty."""
    _attend(case, [Placed([5, 2], computed=4, new=1)])


def prefill(case: Case) -> None:
    """A prefill."""
    _attend(case, [Placed([3, 0], computed=0, new=6)])


def later_chunk(case: Case) -> None:
    """New tokens after some that are already computed."""
    _attend(case, [Placed([4, 1], computed=4, new=3)])


def first_chunk(case: Case) -> None:
    """A chunk of a prompt, whose table has blocks for the rest too."""
    _attend(case, [Placed([4, 1, 6], computed=0, new=3)])


def tables_of_two_lengths(case: Case) -> None:
    """Two sequences with tables of different lengths."""
    _attend(case, [Placed([2, 7], computed=4, new=2), Placed([5], computed=0, new=1)])


def mixed_step(case: Case) -> None:
    """Prefills and decodes in one step."""
    _attend(case, MIXED_STEP)


def mixed_step_in_16_bits(case: Case) -> None:
    """Prefills and decodes in one step, in 16 bits."""
    _attend(case, MIXED_STEP, torch.bfloat16)


@dataclass(frozen=True)
class _Config:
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
    # The CPU kernel's pools are not contiguous, so a write to a reshaped one is lost.
    case.names["run"] = _Run(_Config(), torch.device("cpu"), kernel=BACKENDS["cpu"])
    cache = case.do("cache = KVCache(run)")
    for pools, contents in ((cache.keys, bench.keys), (cache.values, bench.values)):
        pools[0] = torch.nan
        pools[1] = bench.pool(contents, with_new=False)
    case.names["q"] = bench.q.clone()
    case.names["k"] = bench.new_rows(bench.keys)
    case.names["v"] = bench.new_rows(bench.values)

    out = case.do("cache.attend(batch, 1, q, k, v)")

    _judge_stored(bench, "self.keys", cache.keys, bench.pool(bench.keys))
    _judge_stored(bench, "self.values", cache.values, bench.pool(bench.values))
    _judge(bench, out)

    case.do("cache.attention = lambda *inputs: 2 * q")  # as --attention chooses another kernel
    out = case.do("cache.attend(batch, 1, q, k, v)")
    expect(bench.close(out, 2 * bench.q), "what self.attention returns", "another result")


def _judge_stored(bench: AttentionBench, name: str, pools: Tensor, right: Tensor) -> None:
    """Layer 1 must hold `right`, and layer 0 must still hold nothing."""
    expect(pools[0].isnan().all(), f"{name}[0] to be left alone", "a write to that layer")
    for block, offset in product(range(NUM_BLOCKS), range(BLOCK_SIZE)):
        got = pools[1, block, offset]
        expected = right[block, offset]
        if not bench.close(got, expected):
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
