"""From one row of logits to the next token."""

import random

import torch
from torch import Tensor

from paged_llama.request import Request


def likeliest(logits: Tensor) -> list[int]:
    """Each row's greedy choice. One call for the whole batch, so a GPU is waited for once."""
    on_cpu = logits.device.type == "cpu"  # where NumPy's argmax is several times faster
    best: list[int] = (logits.float().numpy() if on_cpu else logits).argmax(-1).tolist()
    return best


def choose(logits: Tensor, askers: list[tuple[int, Request, random.Random]]) -> list[int]:
    """A token for each (row of `logits`, request, random stream). Rows may repeat."""
    best = likeliest(logits)
    return [
        draw(logits[row], request, stream) if request.temperature else best[row]
        for row, request, stream in askers
    ]


def draw(logits: Tensor, request: Request, stream: random.Random) -> int:
    """Sample with temperature and top-p, using exactly one number from the stream."""
    # With the largest logit at 0, no temperature is small enough to overflow.
    logits = logits.double()
    weights = ((logits - logits.max()) / request.temperature).exp()
    if request.top_p < 1:
        ranked, order = weights.sort(descending=True, stable=True)
        kept = int((ranked.cumsum(0) < request.top_p * ranked.sum()).sum()) + 1
        weights[order[kept:]] = 0
    # Summed in vocabulary order: rounding may swap two ranks, but it cannot swap two ids.
    ends = weights.cumsum(0)
    return int(torch.searchsorted(ends, ends[-1] * (1 - stream.random())))
