"""Loads the weights when they are first needed, and makes the slow first calls before timing."""

from collections.abc import Callable

import torch

from paged_llama import kernels
from paged_llama.base.errors import BadInput
from paged_llama.model.checkpoint import parameters, shapes
from paged_llama.model.config import Config
from paged_llama.model.weights import Forward, Model

__all__ = ["Forward", "ModelLoader", "check_supported", "weight_bytes"]


def check_supported(
    device: torch.device, dtype: torch.dtype, quantization: str | None, compile: bool
) -> None:
    """--quantization and --compile both work through the CPU matmul."""
    wanted = "needs the CPU kernels, and float32 or bfloat16"
    if quantization and not kernels.uses_cpu_matmul(device, dtype):
        raise BadInput(f"--quantization {wanted}", field="quantization")
    if compile and not kernels.uses_cpu_matmul(device, dtype):
        raise BadInput(f"--compile {wanted}", field="compile")


def weight_bytes(
    config: Config, device: torch.device, dtype: torch.dtype, quantization: str | None = None
) -> int:
    """The memory that the weights will take, worked out before they are loaded."""
    if quantization:
        return sum(_quantized_bytes(shape) for shape in shapes(config).values())
    # The CPU matmul keeps a bfloat16 checkpoint as it is, and widens it as it multiplies.
    if config.stored_dtype in ("bfloat16", None) and kernels.uses_cpu_matmul(device, dtype):
        return parameters(config) * torch.bfloat16.itemsize
    return parameters(config) * dtype.itemsize


def _quantized_bytes(shape: tuple[int, ...]) -> int:
    """Matrices are quantized. The norms and biases, which are vectors, stay float32."""
    from paged_llama.kernels.cpu.int8_matmul import matrix_bytes  # imports Numba

    if len(shape) == 1:
        return shape[0] * torch.float32.itemsize
    return matrix_bytes(*shape)


class ModelLoader:
    """Loads a model once, on first use, so that a cache that cannot fit is refused before that."""

    def __init__(self, build: Callable[[], Model]) -> None:
        self._build = build
        self._model: Model | None = None
        self._compiled: Forward | None = None

    def load(self) -> Model:
        if self._model is None:
            self._model = self._build()
        return self._model

    def warm_up(self, forward: Forward) -> None:
        """Load the weights. On a GPU also use each kernel once, as CUDA loads it only then."""
        model = self.load()
        device = model.norm.device
        if device.type != "cuda":
            return
        for count in (1, 64):  # decoding and prefill get different matmul kernels
            zeros = kernels.int32([0] * count, device)
            logits = forward(model, zeros, zeros, zeros[:1], lambda layer, q, k, v: q)
            logits.argmax(-1)
        torch.cuda.synchronize(device)

    def compiled(self, forward: Forward, batches: bool) -> Forward:
        """`forward` through torch.compile. With `batches`, for steps of several sequences too."""
        if self._compiled is None:
            from paged_llama.model.compiled import CompiledForward  # slow to import

            self._compiled = CompiledForward(forward, self.load(), batches)
        return self._compiled
