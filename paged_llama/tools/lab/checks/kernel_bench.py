"""Calling a student's `attend` on one sequence, with its scores set high or low."""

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
    Placed,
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
        seq: Placed,
        heads: int = KV_HEADS,
        block_size: int = 4,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(case, {_UNNAMED: seq}, heads, block_size, dtype)
        self.seq = seq

    def shift_scores(self, by_block: list[int], lowered: tuple[int, int] | None = None) -> None:
        """Add a number to the scores of each logical block.

        For one query and head, `lowered` as (row, head), the numbers are subtracted instead.
        """
        # With sqrt(D) as a query's first element, a key's first element is added to its score.
        self.q[..., 0] = math.sqrt(HEAD_DIM)
        if lowered is not None:
            row, head = lowered
            self.q[row, head, 0] *= -1
        for block, shift in zip(self.keys[_UNNAMED].split(self.block_size), by_block, strict=True):
            block[..., 0] += shift

    def attend(self, hint: str = "", limit_size: bool = False) -> None:
        inputs = self.inputs()
        self.case.names.update(inputs)
        if limit_size:
            # This is room for each query to meet a few blocks' keys, element by element.
            limit = 4 * self.block_size * self.q.numel()
            self.case.around_calls = _LimitTensorSize(limit, [inputs["k_pool"], inputs["v_pool"]])
        self.case.comment(f"q is {tuple(self.q.shape)}, and a pool is {self.pool_shape}")
        out = self.case.do(f"attend(q, k_pool, v_pool, {self.seq.table}, {self.seq.length})")
        try:
            self.judge(out, hint)
        except Mismatch as mismatch:
            if self._right_with_blocks_in_order():
                raise Mismatch(mismatch.expected, _PHYSICAL_FOR_LOGICAL) from None
            raise
        self.judge_inputs_unchanged(inputs)

    def _right_with_blocks_in_order(self) -> bool:
        """Whether the result is right once each physical block has its logical block's number."""
        in_order = replace(self.seq, table=list(range(len(self.seq.table))))
        self.seqs[_UNNAMED] = in_order
        attend = self.case.names["attend"]
        q, k_pool, v_pool = self.inputs().values()
        try:
            # This call is not in the transcript, so what it prints is left out of the report.
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                self.judge(attend(q, k_pool, v_pool, in_order.table, in_order.length))
        except (Exception, Stopped):
            return False
        return True


class _LimitTensorSize(TorchFunctionMode):
    """Sees the result of every torch call, and stops at one that takes too much new memory.

    A view of a pool takes none. One partial result for each block is well within the limit.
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
