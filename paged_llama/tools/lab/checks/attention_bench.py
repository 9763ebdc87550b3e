"""The test bench for attention: random inputs for one step, and a reference result.

attention.py uses it for stage 4, and KernelBench extends it for the second lab. If a result is
wrong, the bench tries the usual mistakes to see whether one of them gives the same numbers.

Shapes: T new tokens, H query heads, G key/value heads, D head size, B block size.
q and the result are (T, H, D), a sequence's keys are (length, G, D), a pool is (blocks, B, G, D).
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from paged_llama.tools.lab.case import Case, Mismatch, expect

NUM_BLOCKS = 40
KV_HEADS = 2
HEAD_DIM = 5


@dataclass(frozen=True)
class SeqLayout:
    """One sequence in a step: its block table, and how many of its tokens are new."""

    table: list[int]
    computed: int  # tokens from earlier steps
    new: int  # tokens in this step, each of which has a query

    @property
    def length(self) -> int:
        return self.computed + self.new


class AttentionBench:
    def __init__(
        self,
        case: Case,
        seqs: dict[str, SeqLayout],
        heads: int,
        block_size: int = 4,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """The keys of `seqs` are the names that a report uses. A lone sequence may be named ""."""
        self.case = case
        self.seqs = seqs
        self.block_size = block_size
        self.pool_shape = (NUM_BLOCKS, block_size, KV_HEADS, HEAD_DIM)
        self.tolerance = 1e-3 if dtype == torch.float32 else 0.05
        self._generator = torch.Generator().manual_seed(0)

        # For each row of q, the name of its sequence and its position there.
        self.rows = [
            (name, position)
            for name, seq in seqs.items()
            for position in range(seq.computed, seq.length)
        ]
        self.q = self._random(len(self.rows), heads).to(dtype)
        self.keys = {name: self._random(seq.length).to(dtype) for name, seq in seqs.items()}
        self.values = {name: self._random(seq.length).to(dtype) for name, seq in seqs.items()}

    def _random(self, tokens: int, heads: int = KV_HEADS) -> Tensor:
        return torch.randn(tokens, heads, HEAD_DIM, generator=self._generator)

    def pool(self, contents: dict[str, Tensor], with_new: bool = True) -> Tensor:
        """A pool of `self.keys` or `self.values`, with NaN in every slot that has no token."""
        pool = torch.full(self.pool_shape, torch.nan, dtype=self.q.dtype)
        for name, seq in self.seqs.items():
            positions = torch.arange(seq.length if with_new else seq.computed)
            blocks = torch.tensor(seq.table)[positions // self.block_size]
            pool[blocks, positions % self.block_size] = contents[name][positions]
        return pool

    def new_rows(self, contents: dict[str, Tensor]) -> Tensor:
        """The new tokens' part of `self.keys` or `self.values`, as (T, G, D)."""
        return torch.stack([contents[name][position] for name, position in self.rows])

    def inputs(self) -> dict[str, Tensor]:
        """Fresh copies of q and the pools, under the names that the code given to case.do uses."""
        return {
            "q": self.q.clone(),
            "k_pool": self.pool(self.keys),
            "v_pool": self.pool(self.values),
        }

    def is_close(self, a: Tensor, b: Tensor) -> bool:
        return torch.allclose(a.double(), b.double(), atol=self.tolerance, equal_nan=True)

    # ---- Verifying a result ----

    def verify_inputs_unchanged(self, used: dict[str, Tensor]) -> None:
        for name, original in self.inputs().items():
            unchanged = used[name].shape == original.shape and self.is_close(used[name], original)
            expect(unchanged, f"{name} to be left as it was", "a change in place")

    def verify(self, out: object, hint: str = "") -> None:
        """Compare each row with the reference. `hint` is shown if no usual mistake is found."""
        expected = f"a tensor of shape {tuple(self.q.shape)} in q's dtype, {self.q.dtype}"
        if not isinstance(out, Tensor) or out.shape != self.q.shape:
            raise Mismatch(expected, self.case.show(out))
        expect(out.dtype == self.q.dtype, expected, out.dtype)
        for row, (name, position) in enumerate(self.rows):
            if not self.is_close(out[row], self._reference(row)):
                token = f"{name}'s token" if name else "the token"
                raise Mismatch(
                    f"row {row}, which is {token} at position {position}, "
                    f"to attend to positions 0 to {position}",
                    self._diagnose(row, out[row], hint),
                )

    def _reference(
        self,
        row: int,
        visible: int | None = None,
        divisor: float = math.sqrt(HEAD_DIM),
        kv_head_of: Tensor | None = None,
    ) -> Tensor:
        """Plain attention for one row of q, as (H, D).

        `_diagnose` uses the options to reproduce mistakes: how many keys are `visible`, the
        `divisor` of the scores, and the key/value head that each query head reads.
        """
        name, position = self.rows[row]
        heads = self.q.shape[1]
        if visible is None:
            visible = position + 1
        if kv_head_of is None:
            kv_head_of = torch.arange(heads) // (heads // KV_HEADS)
        k = self.keys[name][:visible, kv_head_of].double()  # (visible, H, D)
        v = self.values[name][:visible, kv_head_of].double()
        scores = (k * self.q[row]).sum(-1, keepdim=True) / divisor  # (visible, H, 1)
        return (scores.softmax(0) * v).sum(0)

    def _diagnose(self, row: int, got: Tensor, hint: str) -> str:
        """Name the usual mistake that gives the numbers in `got`, if there is one."""
        if not got.isfinite().all():
            return f"NaN or infinity. {hint}".strip()
        name, _ = self.rows[row]
        for visible in range(1, self.seqs[name].length + 1):
            if self.is_close(got, self._reference(row, visible=visible)):
                return f"its attention to positions 0 to {visible - 1}"
        for divisor in (1, HEAD_DIM):
            if self.is_close(got, self._reference(row, divisor=divisor)):
                return "the result for scores that are not divided by sqrt(D)"
        if self.is_close(got, self._reference(row, kv_head_of=torch.arange(len(got)) % KV_HEADS)):
            return "query head h paired with key/value head h % G, and not h // (H // G)"

        right = self._reference(row)
        head, index = divmod(int((got - right).abs().argmax()), HEAD_DIM)
        worst = f"{got[head, index]:.4f} at [{row}, {head}, {index}]"
        return f"{worst}, where {right[head, index]:.4f} is right. {hint}".strip()
