"""The matmul and attention kernels that the scripts call.

Start with blockwise.py, which is PagedAttention in plain torch. backends.py lists the attention
kernels, choice.py picks one for a run, and attention.py adapts it to each script. linear.py
chooses the matmul.
"""

from paged_llama.kernels.attention import causal_attention, paged_attention, slab_attention
from paged_llama.kernels.backends import BACKENDS, Backend
from paged_llama.kernels.linear import make_linear, uses_cpu_matmul
from paged_llama.kernels.steps import stepping
from paged_llama.kernels.tensors import int32, padded

__all__ = [
    "BACKENDS",
    "Backend",
    "causal_attention",
    "int32",
    "make_linear",
    "padded",
    "paged_attention",
    "slab_attention",
    "stepping",
    "uses_cpu_matmul",
]
