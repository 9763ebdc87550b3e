"""add, abort and step, and the sampling options that attach there."""

import random
import runpy
from dataclasses import replace

import pytest
import torch
from support import ROOT, check_books, greedy, outside_model, tokens

from paged_llama import LLM, SamplingParams, paged
from paged_llama.cli import driver
from paged_llama.text import AnswerText

PROMPTS = [tokens(20), tokens(9), tokens(14)]


def params(count=8, **more):
    return SamplingParams(**{"temperature": 0, "max_tokens": count, "ignore_eos": True} | more)


def make(tiny, **settings):
    return LLM(tiny, device="cpu", **{"num_blocks": 40, "block_size": 4} | settings)


def test_steps_report_tokens_text_and_the_finish(tiny):
    engine = make(tiny).engine
    first = engine.add(PROMPTS[0], params(5))
    gains = engine.step() + engine.step()
    second = engine.add(PROMPTS[1], params(2))
    third = engine.step()
    assert [gain.request for gain in third] == [first, second]
    gains += third
    while engine.busy:
        gains += engine.step()
    ours = [gain for gain in gains if gain.request is first]
    ids = [token for gain in ours for token in gain.token_ids]
    assert ids == greedy(tiny, PROMPTS[0], 5)
    assert "".join(gain.text for gain in ours) == engine.run.tokenizer.decode(ids)
    assert [gain.finish_reason for gain in ours] == [None] * 4 + ["length"]
    assert engine.step() == []


def test_steps_run_in_inference_mode_and_their_callers_do_not(tiny, monkeypatch):
    llm = make(tiny)
    forward = paged.forward
    modes = []

    def noting(*inputs):
        modes.append(torch.is_inference_mode_enabled())
        return forward(*inputs)

    monkeypatch.setattr(paged, "forward", noting)
    run = replace(llm.engine.run, requests=[llm.engine.prepare(PROMPTS[0], params(2))])
    for steps in (llm.stream(PROMPTS[:1], params(2)), driver.timed_steps(run, paged.generate)):
        for _ in steps:
            assert not torch.is_inference_mode_enabled()
    assert modes == [True] * 4


@pytest.mark.parametrize("victim", range(3))
def test_abort_at_every_step_harms_no_other(tiny, victim):
    """The pool is tight, so this meets requests that wait, prefill, fork, are preempted and end."""
    llm = make(tiny, num_blocks=9, max_num_batched_tokens=16)
    sampled = {"temperature": 1, "n": 3}
    engine = llm.engine
    asked = params(4, seed=1, **sampled)
    expected = [[out.token_ids for out in r.outputs] for r in llm.generate(PROMPTS, asked)]
    steps = engine.scheduler.stats.steps
    assert engine.scheduler.stats.preemptions
    for when in range(steps + 1):
        engine.reset_prefix_cache()
        requests = [engine.add(prompt, asked) for prompt in PROMPTS]
        for _ in range(when):
            engine.step()
        engine.abort(requests[victim])
        engine.abort(requests[victim])
        while engine.busy:
            check_books(engine.scheduler)
            assert requests[victim] not in [gain.request for gain in engine.step()]
        assert len(engine.blocks.free) == 9
        for index in {0, 1, 2} - {victim}:
            assert [requests[index].outputs[n].token_ids for n in range(3)] == expected[index]


def test_abort_in_the_middle_of_a_step_waits_for_its_end(tiny, monkeypatch):
    engine = make(tiny).engine
    forward = paged.forward
    gone, kept = (engine.add(prompt, params(3)) for prompt in PROMPTS[:2])

    def abort_and_forward(*args):
        engine.abort(gone)
        return forward(*args)

    monkeypatch.setattr(paged, "forward", abort_and_forward)
    assert [gain.request for _ in range(3) for gain in engine.step()] == [kept] * 3
    assert kept.outputs[0].token_ids == greedy(tiny, PROMPTS[1], 3) and not engine.busy
    check_books(engine.scheduler)


def test_two_streams_share_their_steps(tiny):
    llm = make(tiny)
    pairs = list(zip(*(llm.stream(prompt, params(16)) for prompt in PROMPTS[:2]), strict=True))
    assert [r.outputs[0].token_ids for r in pairs[-1]] == [greedy(tiny, p, 16) for p in PROMPTS[:2]]
    stats = llm.engine.scheduler.stats
    assert (stats.steps, stats.computed, stats.preemptions) == (16, 20 + 9 + 2 * 15, 0)


@pytest.mark.parametrize("place", ["paged_llama.paged.forward", "paged_llama.sampling.choose"])
def test_a_paused_stream_outlives_another_calls_interrupt(tiny, monkeypatch, place):
    def interrupt(*_):
        raise KeyboardInterrupt

    llm = make(tiny)
    asked = params(n=2)
    stream = llm.stream(PROMPTS[0], asked)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(place, interrupt)
        llm.generate(PROMPTS[1], asked)
    assert [out.token_ids for out in list(stream)[-1].outputs] == [greedy(tiny, PROMPTS[0], 8)] * 2


# ---- Text --------------------------------------------------------------------------------------


def test_text_in_any_pieces_equals_the_whole_cut_at_its_stop():
    for seed in range(400):
        rng = random.Random(seed)
        data = b"".join(rng.choices([b"a", b"b", "é".encode(), "🦙".encode(), b"\xff"], k=25))
        cuts = [0, *sorted(rng.sample(range(1, len(data)), 12 + seed % 12)), len(data)]
        stop = ["".join(rng.choices("abé🦙", k=rng.randint(2, 4)))] if seed % 2 else []

        def decode(ids, data=data, cuts=cuts):
            return data[cuts[ids[0]] : cuts[ids[-1] + 1]]

        whole = data.decode(errors="replace")
        expected = whole.split(stop[0])[0] if stop else whole
        text = AnswerText(decode, stop)
        shown = ""
        for token in range(len(cuts) - 1):
            text.add(token)
            shown += text.take()
            assert expected.startswith(shown)
            begun = data[: cuts[token] + 1].decode(errors="replace")
            assert stop or text.offset == len(begun) - 1
        text.end()
        assert shown + text.take() == str(text) == expected
        assert text.stopped == (expected != whole)


@pytest.mark.parametrize("byte", [b"a", b"\xff"])
def test_decoding_does_not_go_back_over_the_answer(byte):
    decoded = []
    text = AnswerText(lambda ids: decoded.extend(ids) or byte)
    for token in range(1000):
        text.add(token)
    text.end()
    assert len(str(text)) == 1000 and decoded == list(range(1000))


def test_stop_strings_in_the_api_and_both_scripts(tiny, decode, monkeypatch):
    llm = make(tiny)
    ids = llm.engine.run.tokenizer.plain("one, two. three")

    def recite():
        answer = iter(ids)
        monkeypatch.setattr("paged_llama.sampling.choose", lambda *_: [next(answer)])

    recite()
    seen = [r.outputs[0] for r in llm.stream([5], params(15, stop=["o. t", "zz"]))]
    assert (seen[-1].text, seen[-1].finish_reason, len(seen)) == ("one, tw", "stop", 11)
    assert all("one, tw".startswith(output.text) for output in seen)
    recite()
    (output,) = llm.generate([5], params(9, stop="o. t"))[0].outputs
    assert (output.text, output.finish_reason) == ("one, two.", "length")
    for script in ("naive", "paged"):
        recite()
        (output,) = decode(script, [[5]], 15, "--stop", "zz", "--stop", ", t").json["requests"][0][
            "outputs"
        ]
        assert output == {"token_ids": ids[:6], "text": "one", "finish_reason": "stop"}


# ---- Log-probabilities, penalties and bias, against transformers -------------------------------


@torch.no_grad()
def test_log_probabilities_through_chunks_preemption_and_a_warm_cache(tiny, monkeypatch):
    monkeypatch.setattr("paged_llama.api.logprobs.TOKENS_PER_CHUNK", 3)
    llm = make(tiny, num_blocks=9, max_num_batched_tokens=5)
    llm.generate(PROMPTS[0], params(1))
    asked = params(9, temperature=0.7, logprobs=2, prompt_logprobs=2, n=2, logit_bias={3: 2})
    for result in llm.generate(PROMPTS, asked):
        assert result.num_cached_tokens == 0 and result.prompt_logprobs[0] is None
        for output in result.outputs:
            ids = result.prompt_token_ids + output.token_ids
            rows = outside_model(tiny)(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1)
            found = result.prompt_logprobs[1:] + output.logprobs
            for token, row, entries in zip(ids[1:], rows, found, strict=True):
                assert set(entries) == {token, *row.topk(2).indices.tolist()}
                for other, entry in entries.items():
                    assert entry.logprob == pytest.approx(float(row[other]), abs=1e-4)
                    assert entry.rank == 1 + int((row > row[other]).sum())
            total = rows[range(-9, 0), output.token_ids].sum()
            assert output.cumulative_logprob == pytest.approx(float(total), abs=1e-3)
    assert llm.engine.scheduler.stats.preemptions


def test_prompt_log_probabilities_with_the_batch_of_an_older_lab_folder(tiny, monkeypatch):
    asked = params(1, prompt_logprobs=1)
    expected = make(tiny).generate(PROMPTS, asked)
    llm = make(tiny)
    old = runpy.run_path(str(ROOT / "tests/labs/version-1/solved/llama3-paged.py"))
    monkeypatch.setattr(paged, "Batch", old["Batch"])
    monkeypatch.setattr(paged.KVCache, "attend", old["KVCache"].attend)
    assert llm.generate(PROMPTS, asked) == expected


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"repetition_penalty": 1.8}, {"repetition_penalty": 1.8}),
        ({"logit_bias": {"7": 4.0, 9: 3.5}}, {"sequence_bias": [[[7], 4.0], [[9], 3.5]]}),
    ],
)
def test_repetition_penalty_and_bias(tiny, ours, theirs):
    prompt = tokens(60)
    how = {"max_new_tokens": 20, "do_sample": False, "eos_token_id": None, "pad_token_id": 259}
    expected = outside_model(tiny).generate(torch.tensor([prompt]), **how, **theirs)[0, 60:]
    changed, plain = make(tiny).generate([prompt, prompt], [params(20, **ours), params(20)])
    assert changed.outputs[0].token_ids == expected.tolist() != greedy(tiny, prompt, 20)
    assert plain.outputs[0].token_ids == greedy(tiny, prompt, 20)


@pytest.mark.parametrize(
    ("penalty", "answer"),
    [({"presence_penalty": 1.5}, [1, 2, 1, 1, 1]), ({"frequency_penalty": 0.8}, [1, 1, 2, 1, 2])],
)
def test_presence_and_frequency_count_the_answer_only(tiny, monkeypatch, penalty, answer):
    row = torch.zeros(1, 260)
    row[0, 1:3] = torch.tensor([10.0, 9.0])
    monkeypatch.setattr(paged, "forward", lambda *_: row)
    assert make(tiny).generate([1, 1], params(5, **penalty))[0].outputs[0].token_ids == answer


@pytest.mark.parametrize("temperature", [0.5, 2.0])
@torch.no_grad()
def test_min_p_keeps_the_tokens_that_transformers_keeps(tiny, temperature):
    from transformers import MinPLogitsWarper

    logits = outside_model(tiny)(torch.tensor([PROMPTS[0]])).logits[:, -1]
    kept = MinPLogitsWarper(0.45)(None, logits / temperature)[0].isfinite().nonzero()[:, 0]
    asked = params(1, n=400, temperature=temperature, min_p=0.45, top_p=0.9999, seed=0)
    (result,) = make(tiny).generate(PROMPTS[0], asked)
    assert {output.token_ids[0] for output in result.outputs} == set(kept.tolist())
