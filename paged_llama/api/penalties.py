"""Apply logit_bias, the three penalties and min_p to the logits.

engine.py calls `adjust_logits` after each forward pass. sampling.py then applies temperature,
top-k and top-p to the result.
"""

import math

import torch
from torch import Tensor

from paged_llama.paged import Sequence, Work
from paged_llama.sampling_params import SamplingParams


def adjust_logits(work: Work, logits: Tensor) -> Tensor:
    """Return the logits, (sequences, vocabulary), with each sequence's settings applied to its row.

    `logits` itself is not changed, because log-probabilities are computed from the raw values.
    """
    adjusted = logits
    for row, (seq, _) in enumerate(work):
        params = seq.request.params
        if params is None or not params.adjusts_logits:
            continue
        if adjusted is logits:  # copy once, and only if some sequence needs it
            adjusted = logits.to(torch.float32, copy=True)
        _adjust_row(adjusted[row], seq, params)
    return adjusted


def _adjust_row(row: Tensor, seq: Sequence, params: SamplingParams) -> None:
    """Change one row in place, applying the settings in the same order as vLLM."""
    if params.biases:
        row[list(params.biases)] += row.new_tensor(list(params.biases.values()))

    if params.repetition_penalty != 1:
        # A penalty above 1 lowers the logit of every token in the prompt or the answer: a positive
        # logit is divided by the penalty, and a negative logit is multiplied by it.
        seen = list(set(seq.tokens))
        penalty = params.repetition_penalty
        row[seen] = torch.where(row[seen] > 0, row[seen] / penalty, row[seen] * penalty)

    if params.presence_penalty or params.frequency_penalty:
        # These two penalties count only the tokens of the answer.
        answer = seq.tokens[len(seq.request.prompt) :]
        ids = torch.tensor(answer, dtype=torch.long, device=row.device)
        used, counts = ids.unique(return_counts=True)
        row[used] -= params.presence_penalty + params.frequency_penalty * counts

    if params.min_p:
        # A token is kept if   probability / largest probability     >= min_p,
        # that is, if          exp((logit - max logit) / temperature) >= min_p,
        # that is, if          logit >= max logit + temperature * log(min_p).
        # At temperature 0 only the largest logit is kept, so the greedy choice is unchanged.
        threshold = row.max() + params.temperature * math.log(params.min_p)
        row.masked_fill_(row < threshold, -math.inf)
