import random

import pytest
import torch
from support import check_books, command, greedy, tokens

from paged_llama import paged
from paged_llama.extras import speculate
from paged_llama.options import SMALL_MODEL
from paged_llama.request import Request

PROMPTS = [tokens(18) + tokens(count) for count in (2, 25, 9)]
TIGHT_POOL = ["--num-blocks", 20, "--block-size", 4]


@pytest.fixture
def half_right(monkeypatch):
    """A random model copies nothing, so guess from its known answers, and spoil some guesses."""

    def know(texts):
        def look_up(so_far, most):
            text = next((text for text in texts if text[: len(so_far)] == so_far), [])
            guesses = text[len(so_far) :][:most]
            spoiled = random.Random(len(so_far)).randrange(6)
            return speculate.LONGEST_MATCH, [t + (i == spoiled) for i, t in enumerate(guesses)]

        monkeypatch.setattr(speculate, "look_up", look_up)

    return know


def test_look_up_takes_the_longest_match_and_then_the_first():
    assert speculate.look_up([1, 2, 3, 7, 9, 2, 3, 8, 1, 2, 3], 2) == (3, [7, 9])
    assert speculate.look_up([2, 3, 7, 2, 3, 8, 2, 3], 4) == (2, [7, 2, 3, 8])
    assert speculate.look_up([5, 6, 7], 4)[1] == speculate.look_up([5], 4)[1] == []


@pytest.mark.parametrize(
    ("attention", "pool"), [("cpu", []), ("cpu", TIGHT_POOL), ("torch", TIGHT_POOL)]
)
def test_greedy_tokens_are_transformers(decode, tiny, half_right, pool, attention):
    right = [greedy(tiny, prompt, 30) for prompt in PROMPTS]
    half_right([prompt + answer for prompt, answer in zip(PROMPTS, right, strict=True)])
    result = decode("speculate", PROMPTS, 30, "--attention", attention, *pool)
    assert result.answers == [[answer] for answer in right]
    assert result.stats["drafted_tokens"] > result.stats["accepted_tokens"] > 20
    assert result.stats["cached_prompt_tokens"] and bool(result.stats["preemptions"]) == bool(pool)


@pytest.mark.parametrize("stop", [[], ["--stop", "e", "--stop", "7"]])
def test_samples_and_stop_strings_are_the_paged_scripts(decode, half_right, stop):
    flags = "--samples", 3, "--temperature", 0.9, "--num-blocks", 24, "--block-size", 4, *stop
    plain = decode("paged", PROMPTS, 40, *flags)
    pairs = zip(PROMPTS, plain.answers, strict=True)
    half_right([prompt + answer for prompt, answers in pairs for answer in answers])
    result = decode("speculate", PROMPTS, 40, *flags)
    assert result.json["requests"] == plain.json["requests"]
    assert result.stats["accepted_tokens"] > 20 and result.stats["preemptions"]
    assert ('"stop"' in result.out) == bool(stop)


def test_a_guess_preempts_nobody_and_is_never_offered(monkeypatch):
    """The model always says 0 and the guesses are all 1, so no cached block may hold a 1."""
    monkeypatch.setattr(speculate, "look_up", lambda _, most: (speculate.LONGEST_MATCH, [1] * most))
    histories = []
    for draft in 0, 9:
        blocks = paged.BlockManager(9, 2)
        scheduler = speculate.Speculator(blocks, 64, 8, draft=draft)
        for first in 5, 6, 7:
            scheduler.add(Request([first, 0, 0], 10))
        probes = [paged.Sequence(Request([n], 1), [n] + [0] * 19) for n in (5, 6, 7)]
        honest = {blocks.block_hash(probe, logical) for probe in probes for logical in range(10)}

        def compute(work, scheduler=scheduler, honest=honest):
            assert scheduler.blocks.block_of.keys() <= honest
            return torch.zeros(len(work) + sum(map(len, scheduler.guesses.values())), 2)

        histories.append([])
        for _ in paged.decode(scheduler, compute):
            check_books(scheduler)
            histories[-1].append((scheduler.stats.preemptions, len(blocks.free)))
    assert histories[0] == histories[1] and scheduler.stats.preemptions
    assert scheduler.stats.extra["drafted_tokens"] > 10


@pytest.mark.slow
def test_the_real_model_when_restarted_samples_share_a_block(decode):
    """Both samples restart in one step, and the second shares a block that the first will fill."""
    loop = [827, 1296, 1876, 2531, 582] * 3
    flags = "--block-size", 4, "--num-blocks", 10, "--temperature", 0.7, "--samples", 2, "--seed", 3
    plain = decode("paged", [[537, *loop], loop], 12, *flags, model=SMALL_MODEL)
    quick = decode("speculate", [[537, *loop], loop], 12, *flags, "--draft", 8, model=SMALL_MODEL)
    assert quick.answers == plain.answers and quick.stats["preemptions"]


@pytest.mark.slow
def test_the_real_model_copies_in_few_steps():
    text = "The quick brown fox jumps over the lazy dog, and then it runs back into the forest."
    flags = "--model", SMALL_MODEL, "--prompt", f"Repeat this twice: {text}", "--json"
    plain, quick = (
        command(name, *flags, "--max-new-tokens", 40) for name in ("paged", "speculate")
    )
    assert quick.answers == plain.answers and quick.stats["steps"] < 0.7 * plain.stats["steps"]
