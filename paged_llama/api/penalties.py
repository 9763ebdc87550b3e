"""Logit bias, penalties and min_p. They change the logits before the scheduler samples."""

import math

import torch
from torch import Tensor

from paged_llama.paged import Sequence, Work
from paged_llama.sampling_params import SamplingParams


def adjust_logits(work: Work, logits: Tensor) -> Tensor:
    """The step's logits, with each sequence's settings applied to its row.

    The model's own logits are left as they are, because log-probabilities are taken from them.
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
    """Change one row in place. The order of the steps is vLLM's."""
    if params.biases:
        row[list(params.biases)] += row.new_tensor(list(params.biases.values()))

    if params.repetition_penalty != 1:  # it covers the prompt and the answer
        seen = list(set(seq.tokens))
        penalty = params.repetition_penalty
        row[seen] = torch.where(row[seen] > 0, row[seen] / penalty, row[seen] * penalty)

    if params.presence_penalty or params.frequency_penalty:  # these cover only the answer
        answer = seq.tokens[len(seq.request.prompt) :]
        ids = torch.tensor(answer, dtype=torch.long, device=row.device)
        used, counts = ids.unique(return_counts=True)
        row[used] -= params.presence_penalty + params.frequency_penalty * counts

    if params.min_p:
        # Beside the likeliest token, another's chance is exp((its logit - max) / temperature).
        threshold = row.max() + params.temperature * math.log(params.min_p)
        row.masked_fill_(row < threshold, -math.inf)
