"""Choose the next tokens from a step's logits, which have the shape (sequences, vocabulary).

llama3-naive.py calls `choose`, and llama3-paged.py calls it through `next_tokens`. At temperature
0, the next token is the one with the largest logit (greedy decoding). Otherwise it is sampled:

1. A token's weight is exp(logit / temperature).
2. Top-k drops every weight below the k-th largest. Top-p then drops more: see top_p.py.
3. One uniform random number selects a token from the cumulative sum of the remaining weights.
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

ROWS_PER_CHUNK = 32  # rows sampled together. A row spans the vocabulary, so this bounds memory.

# One token to choose: (row of the logits, request, the answer's random number generator).
Draw = tuple[int, Request, random.Random]


class Settings(NamedTuple):
    temperature: float
    top_k: int
    top_p: float


class SequenceLike(Protocol):
    """The attributes of llama3-paged.py's `Sequence` that sampling needs."""

    request: Request
    random: random.Random


Seq = TypeVar("Seq", bound=SequenceLike)


def next_tokens(rows: dict[Seq, int], logits: Tensor) -> Iterator[tuple[Seq, int]]:
    """Pair each sequence with its next token. `rows` maps a sequence to its row of `logits`."""
    draws = [(row, seq.request, seq.random) for seq, row in rows.items()]
    return zip(rows, choose(logits, draws), strict=True)


def choose(logits: Tensor, draws: list[Draw]) -> list[int]:
    """Return a token for each draw.

    Draws may share a row: all the answers to a prompt take their first token from the same logits.
    """
    greedy = likeliest(logits)
    tokens = [greedy[row] for row, _, _ in draws]

    # Above temperature 0, a sampled token replaces the greedy one. Draws with the same settings
    # are sampled as one batch.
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
    """Return the argmax of each row, or raise if a row's largest logit is infinite or NaN.

    argmax treats NaN as the largest value, so this check finds a NaN anywhere in the row.
    """
    if logits.device.type == "cpu":  # NumPy's argmax is several times faster than torch's
        best = torch.from_numpy(logits.float().numpy().argmax(-1))
    else:
        best = logits.argmax(-1)
    is_finite = logits.gather(1, best[:, None])[:, 0].isfinite()
    # Each copy from a GPU has to wait for the GPU. Marking bad rows with -1 saves a second copy.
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
    """Sample a token for each draw. Draws that share a row also share the work on its weights."""
    uniforms_by_row: dict[int, list[float]] = defaultdict(list)
    for row, _, generator in draws:
        uniforms_by_row[row].append(generator.random())

    rows = list(uniforms_by_row)
    tokens_by_row: dict[int, Iterator[int]] = {}
    for start in range(0, len(rows), ROWS_PER_CHUNK):
        chunk = rows[start : start + ROWS_PER_CHUNK]
        is_every_row = chunk == list(range(len(logits)))
        chunk_logits = logits if is_every_row else logits[chunk]  # indexing makes a copy
        uniforms = [uniforms_by_row[row] for row in chunk]
        sampled = _sample(chunk_logits.float(), uniforms, settings)
        for row, tokens in zip(chunk, sampled, strict=True):
            tokens_by_row[row] = iter(tokens)
    return [next(tokens_by_row[row]) for row, _, _ in draws]


def _sample(logits: Tensor, uniforms: list[list[float]], settings: Settings) -> list[list[int]]:
    """Sample a token from row i of `logits` for each random number in `uniforms[i]`.

    The returned lists are padded at the end to the same length.
    """
    if 0 < settings.top_k < logits.shape[1]:
        kth_largest = logits.topk(settings.top_k).values[:, -1:]
        logits = logits.masked_fill(logits < kth_largest, -math.inf)

    if settings.top_p < 1:
        ids, weights = nucleus(logits, settings.temperature, settings.top_p)
        chosen = ids.gather(1, _inverse_cdf(weights, uniforms))
    else:
        chosen = _inverse_cdf(token_weights(logits, settings.temperature), uniforms)
    tokens: list[list[int]] = chosen.tolist()
    return tokens


def _inverse_cdf(weights: Tensor, uniforms: list[list[float]]) -> Tensor:
    """Map each random number in [0, 1) to a column, in proportion to the columns' weights.

    The weights stay in token id order. Rounding differs from batch to batch, so sorting by weight
    could swap two nearly equal tokens, and the answer would then depend on the batch.
    """
    cumulative = weights.cumsum_(1)
    totals = cumulative[:, -1:]
    width = max(len(row) for row in uniforms)
    padded = cumulative.new_tensor([row + [0] * (width - len(row)) for row in uniforms])
    # The targets are in (0, total]. A target of 0 would select column 0 even if its weight is 0.
    targets = totals * (1 - padded)
    return torch.searchsorted(cumulative, targets)
