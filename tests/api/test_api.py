import io
import shutil
import sys
from functools import partial

import numpy as np
import pytest
from support import edit_json, greedy, pretend, tokens
from tqdm import tqdm

from paged_llama import LLM, SamplingParams

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
LONG = {"prompt_token_ids": tokens(40)}


@pytest.fixture
def llm(tiny):
    return LLM(tiny, device="cpu", num_blocks=12)


def held(llm):
    return llm.blocks.num_blocks - len(llm.blocks.free)


def test_generate_and_a_prefix_cache_that_lasts(llm, tiny):
    (first,) = llm.generate([LONG], GREEDY)
    (second,) = llm.generate(LONG, GREEDY)
    assert first.outputs[0].token_ids == second.outputs[0].token_ids == greedy(tiny, tokens(40), 8)
    assert (first.num_cached_tokens, second.num_cached_tokens) == (0, 32)
    assert first.finished and first.outputs[0].finish_reason == "length" and not held(llm)
    assert llm.generate([]) == []


def test_only_chat_applies_the_chat_template(llm):
    turn = [{"role": "user", "content": "Hi"}]
    assert len(llm.generate("Hi")[0].prompt_token_ids) == 2
    (one,) = llm.chat(turn, GREEDY)
    two = llm.chat([turn, turn], GREEDY)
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
    prompts = [LONG, "héllo"]
    params = SamplingParams(n=2, seed=3, max_tokens=20)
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
    [
        {"n": 0},
        {"n": 1.5},
        {"top_p": 1.5},
        {"top_p": 0},
        {"top_k": -2},
        {"temperature": -1},
        {"min_p": 2},
        {"max_tokens": 0},
        {"stop": ""},
        {"stop": [1]},
        {"ignore_eos": "no"},
        {"logprobs": 21},
        {"repetition_penalty": 0},
        {"logit_bias": {-1: 1}},
        {"logit_bias": {1: float("nan")}},
    ],
)
def test_bad_params(bad):
    (name,) = bad
    with pytest.raises(ValueError, match=name) as refused:
        SamplingParams(**bad)
    assert refused.value.field == name


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("", "empty"),
        ({"prompt_token_ids": [260]}, "vocabulary"),
        ({"prompt_token_ids": tokens(200)}, "13 blocks"),
        (7, "must be a string"),
        ({"prompt": ""}, "it is empty$"),
        ({"text": "Hi"}, "none of the keys"),
        ({"prompt": "Hi", "cache_salt": 7}, "cache_salt must be a str"),
    ],
)
def test_bad_prompts(llm, prompt, cause):
    with pytest.raises(ValueError, match=f"prompt 2.*{cause}"):
        llm.generate(["fine", prompt])
    assert held(llm) == 0


def test_errors_use_the_callers_names(tiny):
    for settings, words in [
        ({"max_num_seqs": 0}, "^max_num_seqs must"),
        ({"max_model_len": 5000}, "^max_model_len 5,000 is over"),
        ({"kv_memory": "1kB"}, "^a kv_memory of"),
        ({"kv_memory": "1GB", "num_blocks": 2}, "either kv_memory or num_blocks"),
        ({"max_num_batched_tokens": 0}, "^max_num_batched_tokens must"),
        ({"block_size": 1.5}, "^block_size must"),
        ({"dtype": "int4"}, "^dtype must"),
        ({"quantization": "awq"}, "^quantization must"),
        ({"gpu_memory_utilization": 50}, "^gpu_memory_utilization must"),
        ({"tensor_parallel_size": 2}, "no keyword tensor_parallel_size.*max_model_len"),
    ]:
        with pytest.raises(ValueError, match=words):
            LLM(tiny, **settings)
    with pytest.raises(ValueError, match="within max_model_len 8"):
        LLM(tiny, num_blocks=2, max_model_len=8).generate("a long prompt")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "form",
    [
        lambda text, ids: {"prompt": text, "cache_salt": None},
        lambda text, ids: np.array([text]),
        lambda text, ids: iter([text]),
        lambda text, ids: ids,
        lambda text, ids: [ids],
        lambda text, ids: np.array(ids),
        lambda text, ids: np.array([ids]),
        lambda text, ids: {"prompt_token_ids": list(np.array(ids))},
    ],
)
def test_vllms_habits(tiny, form):
    llm = LLM(tiny, device="cpu", num_blocks=20)
    text = "word " * 60 + "!"
    ids = llm.engine.run.tokenizer.plain(text)
    asked = SamplingParams(max_tokens=np.int64(1), stop_token_ids=np.array([1, 2]))
    (result,) = llm.generate(form(text, ids), asked)
    assert (result.prompt, result.prompt_token_ids) == (text, ids) and len(ids) == 301


def test_a_flag_inside_a_path_is_not_respelled(tmp_path):
    with pytest.raises(ValueError, match="my--model"):
        LLM(tmp_path / "my--model")


def test_the_models_settings_are_for_a_call_that_gives_none(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    recommended = {"temperature": 0.6, "top_p": 0.9, "top_k": 5, "repetition_penalty": 1.3}
    edit_json(tmp_path / "generation_config.json", **recommended, do_sample=True, max_new_tokens=9)
    expected = SamplingParams(**recommended, max_tokens=9)

    def answer(model, *params):
        return LLM(model, device="cpu", num_blocks=12).generate(LONG, *params)[0].outputs

    assert LLM(tmp_path, num_blocks=1).get_default_sampling_params() == expected
    assert answer(tmp_path) == answer(tiny, expected) != answer(tiny, SamplingParams(max_tokens=9))
    assert answer(tmp_path, SamplingParams()) == answer(tiny)


def test_a_bad_setting_of_the_models_is_left_out_with_a_note(tiny, tmp_path, capsys):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "generation_config.json", temperature=0.6, top_p=0)
    llm = LLM(tmp_path, num_blocks=1)
    assert llm.get_default_sampling_params() == SamplingParams(temperature=0.6)
    assert "generation_config.json" in capsys.readouterr().err


def test_vllms_keywords_change_no_answer(tiny):
    llm = LLM(tiny, device="cpu", num_blocks=12, enforce_eager=True, gpu_memory_utilization=0.5)
    (result,) = llm.generate(LONG, GREEDY, use_tqdm=False)
    assert result.outputs[0].token_ids == greedy(tiny, tokens(40), 8)


ON_A_GPU = {"attention": "torch", "block_size": 4096}


@pytest.mark.parametrize(("given", "share"), [(None, 0.9), (0.5, 0.5)])
def test_an_llm_takes_its_share_of_a_gpu_and_gives_it_back(tiny, given, share):
    with pretend.gpu(8 * 10**9) as gpu:
        llm = LLM(tiny, gpu_memory_utilization=given, **ON_A_GPU)
        assert share - 0.1 < gpu.used / gpu.memory < share  # a step's activations get the rest
        del llm
        assert gpu.used < 10**7


def test_a_second_llm_fits_beside_the_first(tiny):
    with pretend.gpu(8 * 10**9):
        both = [LLM(tiny, **ON_A_GPU), LLM(tiny, **ON_A_GPU)]
        assert all(llm.engine.run.kv_memory > 5 * 10**8 for llm in both)
        assert (
            both[0].generate(LONG, GREEDY)[0].outputs == both[1].generate(LONG, GREEDY)[0].outputs
        )


def test_quantization_reaches_the_weights(tiny):
    exact, small = (LLM(tiny, device="cpu", num_blocks=4, quantization=q) for q in (None, "int8"))
    assert small.engine.run.weight_bytes < exact.engine.run.weight_bytes / 2
    assert len(small.generate(LONG, GREEDY)[0].outputs[0].token_ids) == 8


@pytest.mark.parametrize(
    ("terminal", "use_tqdm", "shown"),
    [
        (True, {}, "2/2"),
        (False, {}, ""),
        (True, {"use_tqdm": False}, ""),
        (False, {"use_tqdm": True}, "2/2"),
        (False, {"use_tqdm": partial(tqdm, bar_format="{n} of {total}")}, "2 of 2"),
    ],
)
def test_progress_counts_prompts(llm, monkeypatch, terminal, use_tqdm, shown):
    stderr = io.StringIO()
    stderr.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stderr)
    turn = [{"role": "user", "content": "Hi"}]
    llm.chat([turn, turn], SamplingParams(n=2, max_tokens=2), **use_tqdm)
    last_drawn = stderr.getvalue().split("\r")[-1]
    assert shown in last_drawn if shown else not last_drawn


def test_half_is_float16(tiny):
    assert LLM(tiny, device="cpu", dtype="half", num_blocks=1).engine.cache.keys.itemsize == 2


def test_what_is_not_used_is_warned_of(llm):
    with pytest.warns(match="multi_modal_data"):
        assert len(llm.generate({"prompt": "Hi", "multi_modal_data": "x"})[0].prompt_token_ids) == 2
    with pytest.warns(match="tool_calls"):
        llm.chat([{"role": "user", "content": "Hi", "tool_calls": [{"id": 1}]}])
    with pytest.warns(match="parse_special"):
        assert len(llm.generate("<|im_end|>")[0].prompt_token_ids) == 10
    parsed = llm.generate({"prompt": "<|im_end|>", "parse_special": True})
    assert parsed[0].prompt_token_ids == [258]


@pytest.mark.parametrize("role", ["assistant", "system"])
def test_chat_keeps_its_last_turn(llm, role):
    turns = [{"role": "user", "content": "Hi"}, {"role": role, "content": "Last"}]
    ids = llm.chat(turns, GREEDY)[0].prompt_token_ids
    assert llm.engine.run.tokenizer.decode(ids) == f"user\nHi\n{role}\nLast\nassistant"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "prompt", [LONG, {"prompt": "a" * 40}, {"messages": [{"role": "user", "content": "a" * 20}]}]
)
def test_only_equal_salts_share_blocks(llm, prompt):
    results = [llm.generate(prompt | {"cache_salt": s}, GREEDY)[0] for s in ("a", "b", None, "a")]
    assert [result.num_cached_tokens for result in results] == [0, 0, 0, 32]


@pytest.mark.filterwarnings("error")
def test_a_name_and_template_kwargs_reach_the_template(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].name }} {{ enable_thinking }}")
    llm = LLM(tmp_path, num_blocks=4)
    turns = [{"role": "user", "content": "Hi", "name": "Ann"}]
    for result in llm.chat([turns] * 2, chat_template_kwargs={"enable_thinking": False}):
        assert llm.engine.run.tokenizer.decode(result.prompt_token_ids) == "Ann False"
    with pytest.raises(ValueError, match="chat_template_kwargs must be a dict"):
        llm.chat(turns, chat_template_kwargs="no")


def test_a_stream_that_never_starts_holds_nothing(llm):
    llm.stream(LONG, GREEDY)
    assert not llm.engine.busy
