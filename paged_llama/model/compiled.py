"""--compile: a script's own `forward`, through torch.compile, on a CPU.

A small step spends much of its time in Python, starting some 1,500 tiny torch operations. The
compiler fuses those between the matmuls. It cannot see into our matmul or into the KV cache, so
they are registered as operators, which it calls as they are.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from paged_llama.base.errors import BadInput, first_line
from paged_llama.base.terminal import note
from paged_llama.model.weights import Attend, Model, QwenQKV

# An operator takes only tensors and numbers, so it finds its matrix and its cache in here.
_step: dict[str, Any] = {}
_library = torch.library.Library("paged_llama", "DEF")
_library.define("matmul(int index, int outputs, ScalarType dtype, Tensor x) -> Tensor")
_library.impl("matmul", lambda index, outputs, dtype, x: _step["matrices"][index](x), "CPU")
_library.impl("matmul", lambda _, n, dtype, x: x.new_empty((x.shape[0], n), dtype=dtype), "Meta")
_library.define("attend(int layer, Tensor q, Tensor k, Tensor v) -> Tensor")
_library.impl("attend", lambda *inputs: _step["attend"](*inputs).contiguous(), "CPU")
_library.impl("attend", lambda layer, q, k, v: q.new_empty(q.shape), "Meta")
_OPERATORS = torch.ops.paged_llama


def _worth_checking(guards: list[Any]) -> list[bool]:
    """At every step. The model never changes, and the number of threads changes no code."""
    return ["model" not in each.name and each.guard_type != "GLOBAL_STATE" for each in guards]


class CompiledForward:
    """Stands in for `forward`, for steps of one token and, with `batches`, of several sequences."""

    def __init__(self, forward: Callable[..., Tensor], model: Model, batches: bool) -> None:
        note("compiling the model, which takes a minute or two the first time")
        self.forward, self.matrices = forward, list[object]()
        options: dict[str, Any] = {"size_asserts": False, "cpp.dynamic_threads": True}
        if torch.__version__ >= "2.13":
            options |= {"guard_filter_fn": _worth_checking, "alignment_asserts": False}
        self.graph = torch.compile(forward, options=options)
        names = "qkv", "out", "gate_up", "down"
        layers = [
            replace(layer, **{name: self._operator(getattr(layer, name)) for name in names})
            for layer in model.layers
        ]
        self.model = replace(model, layers=layers, head=self._operator(model.head))
        for tokens, sequences in [(1, 1), (3, 2)] if batches else [(1, 1)]:
            ids, positions, last = (torch.zeros(n).int() for n in (tokens, tokens, sequences))
            try:
                self(model, ids, positions, last, lambda layer, q, k, v: q.clone())
            except RuntimeError as error:  # most often, there is no C++ compiler
                reason = first_line(getattr(error, "inner_exception", error))
                raise BadInput(f"--compile failed: {reason}") from error

    def _operator(self, matrix: Any) -> Any:
        if isinstance(matrix, QwenQKV):
            return replace(matrix, matrix=self._operator(matrix.matrix))
        self.matrices.append(matrix)
        result = matrix.outputs, matrix.result
        return partial(_OPERATORS.matmul.default, len(self.matrices) - 1, *result)

    def __call__(
        self, model: Model, ids: Tensor, positions: Tensor, last: Tensor, attend: Attend
    ) -> Tensor:
        if len(last) == 1 < len(ids):  # a lone prefill: a third graph to wait for, and little gain
            return self.forward(model, ids, positions, last, attend)
        if len(last) > 1:
            for each in (ids, positions, last):
                torch._dynamo.maybe_mark_dynamic(each, 0)
        _step.update(matrices=self.matrices, attend=attend)
        try:
            return self.graph(self.model, ids, positions, last, _OPERATORS.attend.default)
        finally:
            _step.clear()
