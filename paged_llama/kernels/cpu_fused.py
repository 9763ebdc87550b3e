"""RMSNorm, RoPE and SwiGLU on a CPU in float32. Their plain forms are in the two scripts.

A plain form is up to seven torch calls, each with its own overhead and its own temporary tensor.
For the few tokens of a decoding step that costs more than the arithmetic. Each form here is one
call and one pass.
"""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from paged_llama.kernels.simd import Array, at, exp, jit


@jit("void(f4[:, ::1], f4[:, ::1], f4[::1], f4)")
def _rms_norm(out: Array, x: Array, weight: Array, eps: np.float32) -> None:
    for t in range(len(x)):
        total = np.float32(0)
        for i in range(len(weight)):
            total += x[t, i] * x[t, i]
        scale = np.float32(1) / np.sqrt(total / np.float32(len(weight)) + eps)
        for i in range(len(weight)):
            out[t, i] = weight[i] * (x[t, i] * scale)


@jit("void(f4[:, :, ::1], f4[:, :, :], f4[:, :, ::1], f4[:, :, ::1])")
def _rope(out: Array, x: Array, cos: Array, sin: Array) -> None:
    half = cos.shape[2]
    for t in range(len(x)):
        for head in range(x.shape[1]):
            source, target = at(x, (t, head, 0)), at(out, (t, head, 0))
            for i in range(half):
                target[i] = source[i] * cos[t, 0, i] - source[half + i] * sin[t, 0, i]
            for i in range(half):
                target[half + i] = source[half + i] * cos[t, 0, i] + source[i] * sin[t, 0, i]


@jit("void(f4[:, ::1], f4[:, ::1])", parallel=True)
def _swiglu(out: Array, gate_up: Array) -> None:
    width, one = out.shape[1], np.float32(1)
    for t in prange(len(out)):
        gate, up, target = at(gate_up, (t, 0)), at(gate_up, (t, width)), at(out, (t, 0))
        for i in range(width):
            small = exp(-abs(gate[i]))  # of the two ways to write a sigmoid, the one that is safe
            target[i] = gate[i] * (one if gate[i] > 0 else small) / (one + small) * up[i]


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    array = x.numpy()
    out = np.empty(array.shape, np.float32)
    _rms_norm(out, array, weight.numpy(), eps)
    return torch.from_numpy(out)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    array = x.numpy()
    out = np.empty(array.shape, np.float32)
    _rope(out, array, cos.numpy(), sin.numpy())
    return torch.from_numpy(out)


def swiglu(gate_up: Tensor) -> Tensor:
    rows, width = gate_up.shape
    out = np.empty((rows, width // 2), np.float32)
    _swiglu(out, gate_up.numpy())
    return torch.from_numpy(out)
