"""--compile: a script's own `forward`, through torch.compile, on a CPU.

A small step spends much of its time in Python, starting some 1,500 tiny torch operations. The
compiler fuses those between the matmuls. It cannot see into our matmul or into the KV cache, so
they are registered as operators, which it calls as they are.
"""

from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from types import FunctionType
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from paged_llama.base.errors import BadInput, first_line
from paged_llama.base.terminal import note
from paged_llama.kernels.cpu.int8_matmul import Int8Linear
from paged_llama.kernels.cpu.matmul import PackedLinear
from paged_llama.model.weights import Attend, Forward, Layer, Matmul, Model, QwenQKV

if TYPE_CHECKING:  # older releases of torch lack it
    from torch._dynamo.types import GuardFilterEntry


@dataclass
class Step:
    """An operator takes only tensors and numbers, so it looks up its matrix or its cache here."""

    matrices: list[Matmul]
    attend: Attend


_step: ContextVar[Step] = ContextVar("step")


def _matmul(index: int, outputs: int, dtype: torch.dtype, x: Tensor) -> Tensor:
    return _step.get().matrices[index](x)


def _matmul_shape(index: int, outputs: int, dtype: torch.dtype, x: Tensor) -> Tensor:
    return x.new_empty((x.shape[0], outputs), dtype=dtype)


def _attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return _step.get().attend(layer, q, k, v).contiguous()


def _attend_shape(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return q.new_empty(q.shape)


# The compiler runs an operator on "Meta" tensors, which have no data, to learn its result's shape.
_library = torch.library.Library("paged_llama", "DEF")
_library.define("matmul(int index, int outputs, ScalarType dtype, Tensor x) -> Tensor")
_library.impl("matmul", _matmul, "CPU")
_library.impl("matmul", _matmul_shape, "Meta")
_library.define("attend(int layer, Tensor q, Tensor k, Tensor v) -> Tensor")
_library.impl("attend", _attend, "CPU")
_library.impl("attend", _attend_shape, "Meta")
_MATMUL = torch.ops.paged_llama.matmul.default
_ATTEND = torch.ops.paged_llama.attend.default


def _guards_to_keep(guards: list["GuardFilterEntry"]) -> list[bool]:
    """Choose among the guards: torch's checks, before each call, that its code still applies.

    Those on the model are dropped, as it never changes. So are those on global state, as the
    number of threads does not affect the code.
    """
    return ["model" not in guard.name and guard.guard_type != "GLOBAL_STATE" for guard in guards]


def _compile(forward: Forward) -> Forward:
    options: dict[str, object] = {"size_asserts": False, "cpp.dynamic_threads": True}
    if torch.__version__ >= "2.13":  # it compares as a version
        options |= {"guard_filter_fn": _guards_to_keep, "alignment_asserts": False}
    # torch caches compiled graphs by the function's code object. With no guards on the model, a
    # second model would get the first model's graph, so each compiles its own copy of the code.
    copy = FunctionType(
        forward.__code__.replace(), forward.__globals__, closure=forward.__closure__
    )
    return torch.compile(copy, options=options)  # type: ignore[arg-type]


class CompiledForward:
    """Stands in for `forward`, for steps of one token and, with `batches`, of several sequences."""

    def __init__(self, forward: Forward, model: Model, batches: bool) -> None:
        note("compiling the model, which takes a minute or two the first time")
        self.plain = forward
        self.compiled = _compile(forward)
        self.matrices: list[Matmul] = []
        layers = [self._with_operators(layer) for layer in model.layers]
        self.model = replace(model, layers=layers, head=self._as_operator(model.head))
        # torch compiles at the first call, once for a size of 1 and once for all other sizes.
        self._try_a_step(model, tokens=1, sequences=1)
        if batches:
            self._try_a_step(model, tokens=3, sequences=2)

    def _with_operators(self, layer: Layer) -> Layer:
        return replace(
            layer,
            qkv=self._as_operator(layer.qkv),
            out=self._as_operator(layer.out),
            gate_up=self._as_operator(layer.gate_up),
            down=self._as_operator(layer.down),
        )

    def _as_operator(self, matrix: Matmul) -> Matmul:
        if isinstance(matrix, QwenQKV):  # its bias and norms are compiled with the rest
            return replace(matrix, matrix=self._as_operator(matrix.matrix))
        assert isinstance(matrix, PackedLinear | Int8Linear)
        index = len(self.matrices)
        self.matrices.append(matrix)
        return partial(_MATMUL, index, matrix.outputs, matrix.result)

    def _try_a_step(self, model: Model, tokens: int, sequences: int) -> None:
        ids = torch.zeros(tokens, dtype=torch.int32)
        positions = torch.zeros(tokens, dtype=torch.int32)
        last = torch.zeros(sequences, dtype=torch.int32)
        try:
            self(model, ids, positions, last, lambda layer, q, k, v: q.clone())
        except RuntimeError as error:  # most often, there is no C++ compiler
            reason = first_line(getattr(error, "inner_exception", error))
            raise BadInput(f"--compile failed: {reason}") from error

    def __call__(
        self, model: Model, ids: Tensor, positions: Tensor, last: Tensor, attend: Attend
    ) -> Tensor:
        sequences = len(last)
        if sequences == 1 and len(ids) > 1:
            # One prompt alone would need a third compilation, and would gain little from it.
            return self.plain(model, ids, positions, last, attend)
        if sequences > 1:
            for tensor in (ids, positions, last):
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        before = _step.set(Step(self.matrices, attend))
        try:
            return self.compiled(self.model, ids, positions, last, _ATTEND)
        finally:
            _step.reset(before)
