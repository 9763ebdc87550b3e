"""From rows of logits to the next tokens.

The rule for sampling: a token's weight is exp(logit / temperature). Top-k drops every weight below
the k-th largest. Top-p then keeps the largest, lower ids first among equals, until they make up p
of what is left. The kept weights are laid end to end, and one random number picks a place on them.
"""

import math
import random
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paged_llama.base.errors import BadInput
from paged_llama.request import Request

_ROWS = 32  # sampled together, which bounds the memory


def likeliest(logits: Tensor) -> list[int]:
    """Each row's greedy choice. One call for the whole batch, so a GPU is waited for once."""
    on_cpu = logits.device.type == "cpu"  # where NumPy's argmax is several times faster
    rows: Any = logits.float().numpy() if on_cpu else logits
    best = rows.argmax(-1)  # which takes NaN for the largest
    finite = abs(rows[range(len(rows)), best]) < math.inf
    tokens: list[int] = ((best + 1) * finite - 1).tolist()
    if -1 in tokens:
        raise not_finite()
    return tokens


def not_finite() -> BadInput:
    return BadInput(
        "the model gave logits that are not finite: its weights or config are damaged, "
        "or they overflow in this --dtype"
    )


def choose(logits: Tensor, askers: list[tuple[int, Request, random.Random]]) -> list[int]:
    """A token for each (row of `logits`, request, random stream). Rows may repeat."""
    best = likeliest(logits)
    tokens = [best[row] for row, _, _ in askers]
    # Settings -> row -> its askers. All the samples of a prompt share a row at their first token.
    groups: dict[tuple[float, int, float], dict[int, list[int]]] = defaultdict(dict)
    for asker, (row, request, _) in enumerate(askers):
        if request.temperature:
            settings = request.temperature, request.top_k, request.top_p
            groups[settings].setdefault(row, []).append(asker)
    for settings, group in groups.items():
        for start in range(0, len(group), _ROWS):
            rows = list(group)[start : start + _ROWS]
            numbers = [[askers[asker][2].random() for asker in group[row]] for row in rows]
            chosen = logits if rows == list(range(len(logits))) else logits[rows]
            drawn = _sample(chosen.float(), numbers, *settings)
            for row, row_tokens in zip(rows, drawn, strict=True):
                for asker, token in zip(group[row], row_tokens, strict=False):
                    tokens[asker] = token
    return tokens


def next_tokens(rows: dict[Any, int], logits: Tensor) -> Iterator[tuple[Any, int]]:
    """Each sequence, with the token chosen from its row of the logits."""
    draws = [(row, seq.request, seq.random) for seq, row in rows.items()]
    return zip(rows, choose(logits, draws), strict=True)


def _sample(
    logits: Tensor, numbers: list[list[float]], temperature: float, top_k: int, top_p: float
) -> list[list[int]]:
    """For each row, a token for each of its random numbers, and then some padding."""
    if 0 < top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -math.inf)
    if top_p < 1:
        ids, weights = _nucleus(logits, temperature, top_p)
    else:
        ids, weights = None, _weights(logits, temperature)
    # Summed in vocabulary order: rounding may swap two ranks, but it cannot swap two ids.
    ends, most = weights.cumsum_(1), max(map(len, numbers))
    shares = ends.new_tensor([row + [0] * (most - len(row)) for row in numbers])
    places = torch.searchsorted(ends, ends[:, -1:] * (1 - shares))
    tokens: list[list[int]] = (places if ids is None else ids.gather(1, places)).tolist()
    return tokens


def _weights(logits: Tensor, temperature: float) -> Tensor:
    """With the largest logit at 0, no temperature is small enough to overflow."""
    return logits.double().sub_(logits.amax(1, keepdim=True)).div_(temperature).exp_()


def _nucleus(logits: Tensor, temperature: float, top_p: float) -> tuple[Tensor, Tensor]:
    """Some ids of each row, in order, with weights that are 0 for those that top-p drops."""
    # Most tokens weigh so little that all of them together cannot make up the last 1 - p. A rough
    # pass in float32 finds them. Only the others, a few hundred, need float64 and sorting.
    rough = logits - logits.amax(1, keepdim=True)
    rough.div_(min(max(temperature, 1e-30), 1e30)).clamp_(min=-60)
    torch.softmax(rough, 1, out=rough)
    places = _at_least(rough.view(-1), 0.99 * (1 - top_p) / logits.shape[1])
    rows, likely, chances = places // logits.shape[1], places % logits.shape[1], rough.take(places)
    rough.view(-1).index_fill_(0, places, 0)
    counts = rows.bincount()[:, None]
    present = torch.arange(int(counts.max()), device=logits.device) < counts  # the rest is padding
    ids = likely.new_zeros(present.shape).masked_scatter_(present, likely)
    weights = _weights(logits.gather(1, ids), temperature) * present
    kept = weights.new_zeros(len(counts)).index_add_(0, rows, chances.double())[:, None]
    total = weights.sum(1, keepdim=True) * (1 + rough.sum(1, keepdim=True) / kept)

    ranked = _ranked(weights)
    last = torch.searchsorted(ranked.cumsum(1), top_p * total).minimum(counts - 1)
    smallest = ranked.gather(1, last)
    above, equal = weights > smallest, weights == smallest
    room = last + 1 - above.sum(1, keepdim=True)  # for so many of the equal ones
    return ids, weights * (above | equal & (equal.cumsum(1) <= room))


def _at_least(values: Tensor, least: float) -> Tensor:
    if values.device.type == "cpu":  # where NumPy is several times faster, here and below
        return torch.from_numpy(np.flatnonzero(values.numpy() >= least))
    return (values >= least).nonzero()[:, 0]


def _ranked(weights: Tensor) -> Tensor:
    """Each row from largest to smallest."""
    if weights.device.type == "cpu":
        return torch.from_numpy(-np.sort(-weights.numpy()))
    return weights.sort(descending=True).values
