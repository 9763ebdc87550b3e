"""Top-p sampling keeps the likeliest tokens that together make up p of the weight: the nucleus.

Sorting the whole vocabulary for that would take longer than the model's step. But most tokens
weigh so little that even all of them together cannot reach into the nucleus. A quick pass in
float32 sets those aside, and only the other few hundred are sorted, in float64.

Each tensor here has a row for each sequence.
"""

import numpy as np
import torch
from torch import Tensor


def token_weights(logits: Tensor, temperature: float) -> Tensor:
    """exp(logit / temperature), scaled so that the largest is 1. Then none can overflow."""
    weights = logits.double()
    weights -= logits.amax(1, keepdim=True)
    weights /= temperature
    return weights.exp_()


def nucleus(logits: Tensor, temperature: float, top_p: float) -> tuple[Tensor, Tensor]:
    """Some token ids in rising order, and their weights. Those outside the nucleus weigh 0."""
    ids, is_real, share = _candidates(logits, temperature, top_p)
    weights = token_weights(logits.gather(1, ids), temperature) * is_real
    whole_vocabulary = weights.sum(1, keepdim=True) / share

    # Go down the weights, largest first, to the one with which their sum reaches p.
    ranked = _descending(weights)
    last_rank = torch.searchsorted(ranked.cumsum(1), top_p * whole_vocabulary)
    last_rank = last_rank.minimum(is_real.sum(1, keepdim=True) - 1)
    cutoff = ranked.gather(1, last_rank)

    # Several tokens may weigh exactly that much. Of those, the lowest ids get the places left.
    above = weights > cutoff
    tied = weights == cutoff
    places_left = last_rank + 1 - above.sum(1, keepdim=True)
    kept = above | (tied & (tied.cumsum(1) <= places_left))
    return ids, weights * kept


def _candidates(logits: Tensor, temperature: float, top_p: float) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens that may be in the nucleus.

    Returns their ids, padded to one length; which entries are real and not padding; and the share
    of the whole probability that they have.
    """
    vocab = logits.shape[1]
    probabilities = _rough_probabilities(logits, temperature).view(-1)
    # If every token had less than this, all together would still have less than 1 - p.
    negligible = 0.99 * (1 - top_p) / vocab
    places = _indices_of_at_least(probabilities, negligible)
    rows = places // vocab

    counts = rows.bincount()[:, None]
    is_real = torch.arange(int(counts.max()), device=logits.device) < counts
    ids = places.new_zeros(is_real.shape).masked_scatter_(is_real, places % vocab)

    # The two parts are summed apart, so that rounding in the large one cannot hide the small one.
    likely = torch.zeros(len(logits), dtype=torch.float64, device=logits.device)
    likely.index_add_(0, rows, probabilities[places].double())
    unlikely = probabilities.index_fill_(0, places, 0).view(-1, vocab).sum(1)
    share = likely / (likely + unlikely)
    return ids, is_real, share[:, None]


def _rough_probabilities(logits: Tensor, temperature: float) -> Tensor:
    """Softmax in float32, in place on one copy of the logits."""
    scaled = logits - logits.amax(1, keepdim=True)
    scaled /= min(max(temperature, 1e-30), 1e30)  # within the range of a float32
    scaled.clamp_(min=-60)  # exp is slow where its result is close to underflowing
    return torch.softmax(scaled, 1, out=scaled)


# On a CPU, NumPy does these two several times faster than torch.


def _indices_of_at_least(values: Tensor, least: float) -> Tensor:
    if values.device.type == "cpu":
        return torch.from_numpy(np.flatnonzero(values.numpy() >= least))
    return (values >= least).nonzero()[:, 0]


def _descending(weights: Tensor) -> Tensor:
    if weights.device.type == "cpu":
        return torch.from_numpy(-np.sort(-weights.numpy()))
    return weights.sort(descending=True).values
