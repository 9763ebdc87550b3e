"""From rows of logits to the next tokens.

At a temperature of 0, the next token is the one with the largest logit. Otherwise it is sampled:

1. A token's weight is exp(logit / temperature).
2. Top-k drops every weight below the k-th largest. Then top-p drops more, as top_p.py says.
3. The weights that are left are laid end to end, and one random number picks a place on them.
"""

import math
import random
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from paged_llama.base.errors import BadInput
from paged_llama.request import Request
from paged_llama.top_p import nucleus, token_weights

ROWS_AT_ONCE = 32  # sampled together. A row is as long as the vocabulary, so this bounds memory.

# A token to choose: its row of the logits, its request, and its answer's random numbers.
Draw = tuple[int, Request, random.Random]


class Settings(NamedTuple):
    temperature: float
    top_k: int
    top_p: float


class Answer(Protocol):
    """What is read here of the paged script's `Sequence`."""

    request: Request
    random: random.Random


A = TypeVar("A", bound=Answer)


def next_tokens(rows: dict[A, int], logits: Tensor) -> Iterator[tuple[A, int]]:
    """Each sequence, with the token chosen from its row of the logits."""
    draws = [(row, seq.request, seq.random) for seq, row in rows.items()]
    return zip(rows, choose(logits, draws), strict=True)


def choose(logits: Tensor, draws: list[Draw]) -> list[int]:
    """A token for each draw. Draws may share a row, as a prompt's samples do at first."""
    best = likeliest(logits)
    tokens = [best[row] for row, _, _ in draws]

    # Those that sample replace their greedy token. Draws with equal settings go together.
    groups: dict[Settings, list[int]] = defaultdict(list)
    for index, (_, request, _) in enumerate(draws):
        if request.temperature > 0:
            groups[Settings(request.temperature, request.top_k, request.top_p)].append(index)
    for settings, indices in groups.items():
        sampled = _sample_group(logits, [draws[index] for index in indices], settings)
        for index, token in zip(indices, sampled, strict=True):
            tokens[index] = token
    return tokens


def likeliest(logits: Tensor) -> list[int]:
    """Each row's greedy choice. Raises if that logit is infinite or NaN, which argmax prefers."""
    if logits.device.type == "cpu":  # where NumPy's argmax is several times faster than torch's
        best = torch.from_numpy(logits.float().numpy().argmax(-1))
    else:
        best = logits.argmax(-1)
    is_finite = logits.gather(1, best[:, None])[:, 0].isfinite()
    # Both results are read in one call, as each call has to wait for a GPU.
    tokens: list[int] = torch.where(is_finite, best, -1).tolist()
    if -1 in tokens:
        raise not_finite()
    return tokens


def not_finite() -> BadInput:
    return BadInput(
        "the model gave logits that are not finite: its weights or config are damaged, "
        "or they overflow in this --dtype"
    )


def _sample_group(logits: Tensor, draws: list[Draw], settings: Settings) -> list[int]:
    """A token for each draw. A row's weights are worked out once, however many draw from it."""
    numbers_by_row: dict[int, list[float]] = defaultdict(list)
    for row, _, stream in draws:
        numbers_by_row[row].append(stream.random())

    rows = list(numbers_by_row)
    tokens_by_row: dict[int, Iterator[int]] = {}
    for start in range(0, len(rows), ROWS_AT_ONCE):
        some_rows = rows[start : start + ROWS_AT_ONCE]
        is_every_row = some_rows == list(range(len(logits)))  # then no copy is needed
        their_logits = logits if is_every_row else logits[some_rows]
        numbers = [numbers_by_row[row] for row in some_rows]
        sampled = _sample(their_logits.float(), numbers, settings)
        for row, tokens in zip(some_rows, sampled, strict=True):
            tokens_by_row[row] = iter(tokens)
    return [next(tokens_by_row[row]) for row, _, _ in draws]


def _sample(logits: Tensor, numbers: list[list[float]], settings: Settings) -> list[list[int]]:
    """For each row, a token for each of its random numbers. Shorter rows are padded."""
    if 0 < settings.top_k < logits.shape[1]:
        kth_largest = logits.topk(settings.top_k).values[:, -1:]
        logits = logits.masked_fill(logits < kth_largest, -math.inf)

    if settings.top_p < 1:
        ids, weights = nucleus(logits, settings.temperature, settings.top_p)
        chosen = ids.gather(1, _pick(weights, numbers))
    else:
        chosen = _pick(token_weights(logits, settings.temperature), numbers)
    tokens: list[list[int]] = chosen.tolist()
    return tokens


def _pick(weights: Tensor, numbers: list[list[float]]) -> Tensor:
    """The index of the weight on which each random number from 0 to 1 falls.

    The weights stay in the order of their token ids, unsorted. Another batch may round a logit
    differently, which could swap two tokens in a sorted order, and so change the answer.
    """
    ends = weights.cumsum_(1)
    totals = ends[:, -1:]
    width = max(len(row) for row in numbers)
    padded = ends.new_tensor([row + [0] * (width - len(row)) for row in numbers])
    # 1 - number is above 0, so it never falls on a dropped token at the very start.
    return torch.searchsorted(ends, totals * (1 - padded))
