import pytest
import torch
from support import greedy, outside_model, tokens

SIZE = 4


@torch.no_grad()
def under_the_mask(model, prompt, answer, window, sinks, size=SIZE):
    """transformers' choice after the prompt, and after each token of the answer but the last."""
    ids = torch.tensor([prompt + answer[:-1]])
    p, j = torch.arange(ids.shape[1])[:, None], torch.arange(ids.shape[1])
    seen = (j <= p) & ((j // size < sinks) | (j // size > p // size - window))
    mask = torch.zeros(seen.shape).masked_fill(~seen, -torch.inf)[None, None]
    logits = outside_model(model)(ids, attention_mask=mask).logits
    return logits[0, len(prompt) - 1 :].argmax(-1).tolist()


@pytest.mark.parametrize(
    ("attention", "window", "sinks", "spare"),
    [
        ("cpu", 3, 1, 0),
        ("cpu", 1, 0, 2),
        ("cpu", 2, 2, 99),
        ("torch", 3, 1, 99),
        ("torch", 1, 0, 0),
        ("torch", 2, 2, 2),
    ],
)
def test_tokens_are_transformers_under_the_mask(decode, tiny, attention, window, sinks, spare):
    """With no block to spare, every prompt or its answer is many times the pool."""
    prompts, blocks = [tokens(9) + tokens(count) for count in (0, 70, 7)], window + sinks + spare
    flags = "--window-blocks", window, "--sink-blocks", sinks, "--attention", attention
    pool = "--num-blocks", blocks, "--block-size", SIZE, "--max-batch-tokens", 7
    result = decode("window", prompts, 40, *flags, *pool, "--samples", 2)
    for prompt, (first, second) in zip(prompts, result.answers, strict=True):
        assert len(first) == 40 and first != greedy(tiny, prompt, 40)
        assert first == second == under_the_mask(tiny, prompt, first, window, sinks)
    assert bool(result.stats["preemptions"]) == (spare < 99)
    assert result.stats["peak_blocks"] <= 6 * (window + sinks)


def test_holes_are_neither_waste_nor_sharing_at_the_defaults(decode, tiny):
    result = decode("window", [prompt := tokens(300)], 200)
    [[answer]] = result.answers
    assert answer == under_the_mask(tiny, prompt, answer, window=8, sinks=1, size=16)
    assert result.stats["peak_blocks"] == 9 and result.stats["saved_bytes"] == 0
    assert result.stats["fragmented_fraction"] == pytest.approx(7.5 / (9 * 16), abs=0.005)


def test_a_pool_smaller_than_the_window_limits_a_request_as_usual(decode, tiny):
    result = decode("window", [tokens(20), tokens(40)], 99, "--num-blocks", 2)
    assert result.answers == [[greedy(tiny, tokens(20), 13)], []]
    assert "needs 3 blocks" in result.json["requests"][1]["error"]
