"""The test bench for the checks in kernel.py: it calls a student's `attend` on one sequence.

It adds two things to AttentionBench: scores can be shifted up or down, and a limit on the size of
tensors can enforce that `attend` works on one block at a time. D is the head size.
"""

import io
import math
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from paged_llama.tools.lab.case import Case, Mismatch
from paged_llama.tools.lab.checks.attention_bench import (
    HEAD_DIM,
    KV_HEADS,
    AttentionBench,
    SeqLayout,
)
from paged_llama.tools.lab.student import Stopped

_UNNAMED = ""  # this lab has one sequence, and no variable for it
_PHYSICAL_FOR_LOGICAL = (
    "a wrong result, though it is right if the table is [0, 1, 2, ...]. So physical and logical "
    "blocks are mixed up: a key is read from its physical block, table[i], but its position "
    "comes from its logical block, i."
)


class KernelBench(AttentionBench):
    def __init__(
        self,
        case: Case,
        seq: SeqLayout,
        heads: int = KV_HEADS,
        block_size: int = 4,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(case, {_UNNAMED: seq}, heads, block_size, dtype)
        self.seq = seq

    def shift_scores(self, by_block: list[int], negate_at: tuple[int, int] | None = None) -> None:
        """Add a number to the scores of each logical block.

        `negate_at` is a (row, head) of q, for which the numbers are subtracted instead.
        """
        # A score is q . k / sqrt(D). With q[0] = sqrt(D), adding x to k[0] adds x to the score.
        self.q[..., 0] = math.sqrt(HEAD_DIM)
        if negate_at is not None:
            row, head = negate_at
            self.q[row, head, 0] *= -1
        for block, shift in zip(self.keys[_UNNAMED].split(self.block_size), by_block, strict=True):
            block[..., 0] += shift

    def attend(self, hint: str = "", limit_size: bool = False) -> None:
        """Call the student's `attend`, and verify the result."""
        inputs = self.inputs()
        self.case.namespace.update(inputs)
        if limit_size:
            # The elementwise product of q and one block's keys has block_size * q.numel()
            # elements. Allow four times that.
            limit = 4 * self.block_size * self.q.numel()
            self.case.around_calls = _LimitTensorSize(limit, [inputs["k_pool"], inputs["v_pool"]])
        self.case.comment(f"q is {tuple(self.q.shape)}, and a pool is {self.pool_shape}")
        out = self.case.do(f"attend(q, k_pool, v_pool, {self.seq.table}, {self.seq.length})")
        try:
            self.verify(out, hint)
        except Mismatch as mismatch:
            if self._right_with_blocks_in_order():
                raise Mismatch(mismatch.expected, _PHYSICAL_FOR_LOGICAL) from None
            raise
        self.verify_inputs_unchanged(inputs)

    def _right_with_blocks_in_order(self) -> bool:
        """Whether `attend` is right with the table [0, 1, 2, ...], where physical = logical."""
        in_order = replace(self.seq, table=list(range(len(self.seq.table))))
        self.seqs[_UNNAMED] = in_order
        attend = self.case.namespace["attend"]
        q, k_pool, v_pool = self.inputs().values()
        try:
            # This call is not in the transcript, so what it prints is left out of the report.
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                self.verify(attend(q, k_pool, v_pool, in_order.table, in_order.length))
        except (Exception, Stopped):
            return False
        return True


class _LimitTensorSize(TorchFunctionMode):
    """Intercepts every torch call, and raises Stopped if its result takes too much memory.

    A view of a pool is exempt. Keeping a partial result for each block stays within the limit.
    """

    def __init__(self, max_elements: int, pools: list[Tensor]) -> None:
        super().__init__()
        self.max_elements = max_elements
        self.pool_addresses = {pool.untyped_storage().data_ptr() for pool in pools}

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        out = func(*args, **(kwargs or {}))
        if isinstance(out, Tensor) and self._too_large(out):
            raise Stopped(f"a tensor of shape {tuple(out.shape)}, which copies many blocks at once")
        return out

    def _too_large(self, tensor: Tensor) -> bool:
        storage = tensor.untyped_storage()
        if storage.data_ptr() in self.pool_addresses:
            return False
        return storage.nbytes() // tensor.element_size() > self.max_elements
