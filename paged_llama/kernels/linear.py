"""A weight matrix as a function, in the fastest form that the device has."""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from paged_llama.kernels import cpu


class Linear(Protocol):
    """A weight matrix of shape (outputs, inputs), ready to use."""

    def __call__(self, x: Tensor) -> Tensor:
        """x @ weight.T"""

    def rows(self, ids: Tensor) -> Tensor:
        """weight[ids], for the embedding."""


class TorchLinear:
    """For a GPU, and for a CPU where our own matmul cannot run."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight)

    def rows(self, ids: Tensor) -> Tensor:
        return self.weight[ids]


def uses_cpu_matmul(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `make_linear` gives one of the matmuls in kernels/cpu/, rather than torch's."""
    return device.type == "cpu" and dtype != torch.float16 and cpu.ready(dtype)


def make_linear(
    weight: Tensor,
    device: torch.device,
    dtype: torch.dtype,
    wide: bool = False,
    quantization: str | None = None,
) -> Linear:
    """The fastest form of a weight matrix. It keeps no reference to `weight`.

    With `wide` the CPU matmul returns its float32 sums, and does not round them to `dtype`.
    """
    if not uses_cpu_matmul(device, dtype):
        return TorchLinear(weight.to(device, dtype, copy=True))
    # These import Numba, which a GPU does not need and some machines do not have.
    from paged_llama.kernels.cpu.int8_matmul import Int8Linear
    from paged_llama.kernels.cpu.matmul import PackedLinear

    with cpu.compiling():
        if quantization == "int8":
            return Int8Linear(weight, dtype, wide)
        return PackedLinear(weight, dtype, wide)
