"""A weight matrix as a function, in the fastest form that the device has."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from paged_llama.kernels import cpu


class TorchLinear:
    """A weight matrix, ready to use. The CPU kernels' PackedLinear has the same two methods."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight)

    def rows(self, ids: Tensor) -> Tensor:
        return self.weight[ids]


def uses_cpu_matmul(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the CPU matmul will be used."""
    return device.type == "cpu" and dtype != torch.float16 and cpu.ready(dtype)


def make_linear(
    weight: Tensor,
    device: torch.device,
    dtype: torch.dtype,
    wide: bool = False,
    quantization: str | None = None,
) -> Any:
    """The fastest form of a weight matrix. It keeps no reference to `weight`.

    With `wide` the CPU matmul returns its float32 sums, and does not round them to `dtype`.
    """
    if not uses_cpu_matmul(device, dtype):
        return TorchLinear(weight.to(device, dtype, copy=True))
    from paged_llama.kernels.cpu.matmul import PackedLinear

    with cpu.compiling():
        return PackedLinear(weight, dtype, wide)
