import pytest
from support import greedy, tokens

from paged_llama import LLM, SamplingParams

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
LONG = {"prompt_token_ids": tokens(40)}


@pytest.fixture
def llm(tiny):
    return LLM(tiny, device="cpu", num_blocks=12)


def held(llm):
    return llm.blocks.num_blocks - len(llm.blocks.free)


def test_generate_and_a_prefix_cache_that_lasts(llm, tiny):
    (first,), (second,) = llm.generate([LONG], GREEDY), llm.generate(LONG, GREEDY)
    assert first.outputs[0].token_ids == second.outputs[0].token_ids == greedy(tiny, tokens(40), 8)
    assert (first.num_cached_tokens, second.num_cached_tokens) == (0, 32)
    assert first.finished and first.outputs[0].finish_reason == "length" and not held(llm)
    assert llm.generate([]) == []


def test_only_chat_adds_the_frame(llm):
    turn = [{"role": "user", "content": "Hi"}]
    assert len(llm.generate("Hi")[0].prompt_token_ids) == 2
    (one,), two = llm.chat(turn, GREEDY), llm.chat([turn, turn], GREEDY)
    assert one.prompt_token_ids.count(257) == 2
    assert [result.outputs for result in two] == [one.outputs] * 2


def test_params_for_each_prompt_and_seeds(llm, tiny):
    stop = greedy(tiny, tokens(40), 8)[2]
    params = [SamplingParams(n=3, seed=1), SamplingParams(temperature=0, stop_token_ids=[stop])]
    sampled, stopped = llm.generate([LONG, LONG], params)
    assert [out.index for out in sampled.outputs] == [0, 1, 2]
    assert (stopped.outputs[0].token_ids[-1], stopped.outputs[0].finish_reason) == (stop, "stop")
    assert llm.generate(LONG, params[0])[0].outputs == sampled.outputs
    assert llm.generate(LONG)[0].outputs != llm.generate(LONG)[0].outputs


def test_stream_grows_to_what_generate_gives(tiny):
    llm = LLM(tiny, device="cpu", num_blocks=6, max_num_batched_tokens=13)
    prompts, params = [LONG, "héllo"], SamplingParams(n=2, seed=3, max_tokens=20)
    latest = {}
    for result in llm.stream(prompts, params):
        if before := latest.get(result.request_id):
            assert not before.finished
            for old, new in zip(before.outputs, result.outputs, strict=True):
                assert new.text.startswith(old.text)
        latest[result.request_id] = result
    assert [latest[i].outputs for i in "01"] == [r.outputs for r in llm.generate(prompts, params)]
    assert [len(r.outputs[0].token_ids) for r in llm.stream(LONG, GREEDY)] == list(range(1, 9))


def test_abandoned_stream_holds_nothing(llm):
    for _ in llm.stream(LONG, GREEDY):
        assert held(llm) == 3
        break
    assert held(llm) == 0


def test_paused_stream_gives_way_and_can_resume(llm, tiny):
    stream = llm.stream(LONG, GREEDY)
    next(stream)
    whole_pool = {"prompt_token_ids": tokens(180)}
    assert llm.generate(whole_pool, GREEDY)[0].outputs[0].token_ids == greedy(tiny, tokens(180), 8)
    assert held(llm) == 0
    assert list(stream)[-1].outputs[0].token_ids == greedy(tiny, tokens(40), 8)


def test_exception_leaves_no_block_held_and_no_unwritten_block_cached(llm, tiny, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("paged_llama.paged.forward", interrupt)
        llm.generate(LONG, GREEDY)
    assert held(llm) == 0
    (result,) = llm.generate(LONG, GREEDY)
    assert (result.num_cached_tokens, result.outputs[0].token_ids) == (
        0,
        greedy(tiny, tokens(40), 8),
    )


@pytest.mark.parametrize(
    "bad",
    [{"n": 0}, {"top_p": 1.5}, {"top_p": 0}, {"temperature": -1}, {"max_tokens": 0}, {"n": 1.5}],
)
def test_bad_params(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        SamplingParams(**bad)


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("", "empty"),
        ({"prompt_token_ids": [260]}, "vocabulary"),
        ({"prompt_token_ids": tokens(200)}, "13 blocks"),
        (7, "must be a string"),
    ],
)
def test_bad_prompts(llm, prompt, cause):
    with pytest.raises(ValueError, match=f"prompt 2.*{cause}"):
        llm.generate(["fine", prompt])
    assert held(llm) == 0
