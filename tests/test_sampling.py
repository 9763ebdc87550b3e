import random
from collections import Counter

import pytest
import torch

from paged_llama.request import Request
from paged_llama.sampling import draw

CHANCES = torch.tensor([0.1, 0.5, 0.0, 0.25, 0.15])


@pytest.mark.parametrize(
    ("temperature", "top_p", "weights"),
    [
        (1, 1, CHANCES),
        (0.5, 1, CHANCES**2),
        (1, 0.7, torch.tensor([0, 0.5, 0, 0.25, 0])),
        (1, 1e-9, torch.tensor([0, 1.0, 0, 0, 0])),
        (1e-300, 1, torch.tensor([0, 1.0, 0, 0, 0])),
    ],
)
def test_draws_follow_the_distribution(temperature, top_p, weights):
    request, stream = Request([0], 1, temperature=temperature, top_p=top_p), random.Random(0)
    counts = Counter(draw(CHANCES.log() + 50, request, stream) for _ in range(2000))
    assert set(counts) == set(weights.nonzero().flatten().tolist())
    shares = [counts[token] / 2000 for token in range(5)]
    assert shares == pytest.approx((weights / weights.sum()).tolist(), abs=0.03)
