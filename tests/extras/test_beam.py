import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from support import assert_one_message, check_books, command, greedy, outside_model, tokens

from paged_llama import paged
from paged_llama.extras.beam import BeamScheduler
from paged_llama.options import Options
from paged_llama.request import Request
from paged_llama.run import prepare


def outside_beams(model, prompt, new, width, penalty=1.0, stops=()):
    result = outside_model(model).generate(
        torch.tensor([prompt]),
        max_new_tokens=new,
        num_beams=width,
        num_return_sequences=width,
        length_penalty=penalty,
        eos_token_id=list(stops) or None,
        pad_token_id=259,
        do_sample=False,
        return_dict_in_generate=True,
        output_scores=True,
    )
    beams = [row[len(prompt) :].tolist() for row in result.sequences]
    ends = [next((i + 1 for i, t in enumerate(beam) if t in stops), new) for beam in beams]
    return [beam[:n] for beam, n in zip(beams, ends, strict=True)], result.sequences_scores.tolist()


def search(tiny, requests, width, penalty=1.0, blocks=64):
    run = prepare(Options(model=tiny, device="cpu", num_blocks=blocks), with_prompts=False)
    run = replace(run, requests=requests)
    cache = paged.KVCache(run)
    scheduler = paged.start(run, cache, partial(BeamScheduler, width=width, length_penalty=penalty))
    for _ in paged.decode(scheduler, cache.compute):
        check_books(scheduler)
    assert len(scheduler.blocks.free) == blocks
    return scheduler


@pytest.mark.parametrize(("width", "penalty"), [(2, 1.0), (4, 0.0), (4, 1.0), (6, 2.0)])
def test_beams_equal_transformers_with_stop_tokens(tiny, width, penalty):
    stops = frozenset(range(0, 256, 11))
    requests = [Request(tokens(20, seed), 16, stops) for seed in range(4)]
    search(tiny, requests, width, penalty)
    for request in requests:
        beams, scores = outside_beams(tiny, request.prompt, 16, width, penalty, stops)
        assert [out.token_ids for out in request.outputs.values()] == beams
        assert [out.score for out in request.outputs.values()] == pytest.approx(scores, abs=1e-4)
    assert any(out.finish_reason == "stop" for r in requests for out in r.outputs.values())


def test_several_requests_in_a_tight_pool(decode):
    prompts = [tokens(20, seed) for seed in range(3)]
    tight = decode("beam", prompts, 40, "--width", 4, "--num-blocks", 6)
    assert tight.stats["preemptions"] > 0
    assert tight.answers == decode("beam", prompts, 40, "--width", 4).answers
    scores = [out["score"] for out in tight.json["requests"][0]["outputs"]]
    assert len(scores) == 4 and scores == sorted(scores, reverse=True)


def test_stop_token_landing_on_the_limit_frees_once(tiny):
    plain = Request(tokens(20), 40)
    search(tiny, [plain], 4)
    best = plain.outputs[0].token_ids
    limit = max(i for i, token in enumerate(best) if token not in best[:i]) + 1
    request = Request(tokens(20), limit, frozenset([best[limit - 1]]))
    search(tiny, [request], 4)
    assert ("stop", limit) in [
        (o.finish_reason, len(o.token_ids)) for o in request.outputs.values()
    ]


def test_width_one_is_greedy(decode, tiny):
    assert decode("beam", [tokens(20)], 20, "--width", 1).answers == [
        [greedy(tiny, tokens(20), 20)]
    ]


def test_the_prompts_length_is_not_in_the_score():
    stop, short, long = 0, [1, 0], [2] * 9 + [0]

    def row(answer):
        chances = torch.zeros(1000)
        for ending, total in ((short, -2), (long, -4)):
            if answer == ending[: len(answer)]:
                chances[ending[len(answer)]] = math.exp(total / len(ending)) * (
                    1 if answer else 0.5
                )
                if len(answer) == 1:
                    chances[ending[1]] *= 2 * (0.7 if ending is long else 1)
                if len(answer) == 2:
                    chances[ending[2]] /= 0.7
        chances[3:] = (1 - chances.sum()) / 997
        return chances.log()

    scheduler = BeamScheduler(paged.BlockManager(64, 16), 1024, 99, width=2, length_penalty=1.0)
    scheduler.add(request := Request([3] * 100, 12, frozenset([stop])))
    list(paged.decode(scheduler, lambda work: torch.stack([row(s.tokens[100:]) for s, _ in work])))
    assert [out.token_ids for out in request.outputs.values()] == [long, short]
    assert [out.score for out in request.outputs.values()] == pytest.approx([-0.4, -1], abs=1e-4)


def test_width_that_the_pool_can_never_hold(decode):
    result = decode("beam", [tokens(20)], 8, "--width", 6, "--num-blocks", 4)
    assert result.status == 1
    assert "a width of 6 needs at least 7 blocks" in result.json["requests"][0]["error"]
    assert_one_message(command("beam", "--width", 0), 2, "--width")
