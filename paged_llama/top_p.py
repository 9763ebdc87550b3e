"""Top-p sampling, for sampling.py.

The nucleus is the smallest set of likeliest tokens whose probabilities add up to at least p.
Sorting the whole vocabulary to find it would take longer than the model's forward pass. Most
tokens are too unlikely to be in the nucleus, so a quick pass in float32 rules them out. Only the
remaining candidates, typically a few hundred, are sorted, in float64.

`logits` has the shape (rows, vocabulary), with a row for each sequence.
"""

import numpy as np
import torch
from torch import Tensor


def token_weights(logits: Tensor, temperature: float) -> Tensor:
    """exp(logit / temperature), scaled so that each row's largest weight is 1 to avoid overflow."""
    weights = logits.double()
    weights -= logits.amax(1, keepdim=True)
    weights /= temperature
    return weights.exp_()


def nucleus(logits: Tensor, temperature: float, top_p: float) -> tuple[Tensor, Tensor]:
    """Return the candidates' token ids, in rising order, and their weights.

    Both have the shape (rows, candidates). A candidate outside the nucleus has the weight 0.
    """
    ids, is_valid, candidate_mass = _candidates(logits, temperature, top_p)
    weights = token_weights(logits.gather(1, ids), temperature) * is_valid
    total_weight = weights.sum(1, keepdim=True) / candidate_mass  # of the whole vocabulary

    # Find the rank at which the cumulative weight, largest first, reaches p of the total.
    # Rounding can put that rank past the last candidate, so it is clamped.
    ranked = _sort_descending(weights)
    last_rank = torch.searchsorted(ranked.cumsum(1), top_p * total_weight)
    last_rank = last_rank.minimum(is_valid.sum(1, keepdim=True) - 1)
    cutoff = ranked.gather(1, last_rank)

    # The nucleus has last_rank + 1 tokens. If several tie at the cutoff, the lowest ids are kept.
    above = weights > cutoff
    tied = weights == cutoff
    num_tied_to_keep = last_rank + 1 - above.sum(1, keepdim=True)
    kept = above | (tied & (tied.cumsum(1) <= num_tied_to_keep))
    return ids, weights * kept


def _candidates(logits: Tensor, temperature: float, top_p: float) -> tuple[Tensor, Tensor, Tensor]:
    """Find the tokens that may be in the nucleus. Returns:

    ids             (rows, candidates)  their token ids, with short rows padded by zeros
    is_valid        (rows, candidates)  False for the padding
    candidate_mass  (rows, 1)           the sum of their probabilities
    """
    vocab = logits.shape[1]
    probabilities = _float32_softmax(logits, temperature).view(-1)
    # The tokens below (1 - p) / vocab add up to less than 1 - p. The other tokens therefore add up
    # to more than p, and contain the nucleus. The factor 0.99 is a margin for rounding.
    threshold = 0.99 * (1 - top_p) / vocab
    flat_indices = _indices_of_at_least(probabilities, threshold)  # each is row * vocab + token id
    rows = flat_indices // vocab

    counts = rows.bincount()[:, None]
    is_valid = torch.arange(int(counts.max()), device=logits.device) < counts
    ids = flat_indices.new_zeros(is_valid.shape).masked_scatter_(is_valid, flat_indices % vocab)

    # The softmax adds up to 1 only within rounding, and that error may exceed the probability of
    # all the excluded tokens. So both groups are summed, and the result is normalized again.
    included = torch.zeros(len(logits), dtype=torch.float64, device=logits.device)
    included.index_add_(0, rows, probabilities[flat_indices].double())
    excluded = probabilities.index_fill_(0, flat_indices, 0).view(-1, vocab).sum(1)
    candidate_mass = included / (included + excluded)
    return ids, is_valid, candidate_mass[:, None]


def _float32_softmax(logits: Tensor, temperature: float) -> Tensor:
    """softmax(logits / temperature), computed in place on a single copy of the logits."""
    scaled = logits - logits.amax(1, keepdim=True)
    scaled /= min(max(temperature, 1e-30), 1e30)  # within the range of a float32
    scaled.clamp_(min=-60)  # exp is slow where its result is close to underflowing
    return torch.softmax(scaled, 1, out=scaled)


# The two functions below use NumPy on a CPU, where it is several times faster than torch.


def _indices_of_at_least(values: Tensor, threshold: float) -> Tensor:
    if values.device.type == "cpu":
        return torch.from_numpy(np.flatnonzero(values.numpy() >= threshold))
    return (values >= threshold).nonzero()[:, 0]


def _sort_descending(weights: Tensor) -> Tensor:
    if weights.device.type == "cpu":
        return torch.from_numpy(-np.sort(-weights.numpy()))
    return weights.sort(descending=True).values
