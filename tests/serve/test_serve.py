"""The server on loopback, with the tiny Llama and the official client."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from support import (
    command,
    greedy,
    outside_model,
    tokens,
)
from support.server import CHAT, GREEDY, HELLO, TEXT, reply_on, script_of, text_on, until

from paged_llama.serve import routes, worker

pytestmark = pytest.mark.filterwarnings("ignore:deprecated$")  # openai, of /v1/completions


# ---- Answers ----


def test_greedy_answers_are_the_scripts_alone_and_among_32_clients(live, decode):
    prompts = [tokens(5 + 3 * i) for i in range(32)]
    expected = [live.text(answers[0]) for answers in decode("paged", prompts, 24).answers]

    def ask(i):
        found = live.complete(prompt=prompts[i], max_tokens=24, stream=bool(i % 2), **GREEDY)
        return "".join(part.choices[0].text for part in (found if i % 2 else [found]))

    assert [ask(0), ask(1)] == expected[:2]
    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(ask, range(32))) == expected
    assert live.engine.scheduler.stats.peak_running > 1


def test_a_chat_is_the_scripts_prompt(live, tiny):
    flags = ["--model", tiny, "--device", "cpu", "--kv-memory", "1MB", "--ignore-eos", "--json"]
    script = command("paged", "--prompt", "Hello", "--max-new-tokens", 12, *flags)
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}], "name": "x"}]
    for messages in (HELLO, parts):
        found = live.chat(messages=messages, max_tokens=3, max_completion_tokens=12, **GREEDY)
        assert found.choices[0].message.content == live.text(script.answers[0][0])
        assert (found.object, found.choices[0].message.role) == ("chat.completion", "assistant")


def test_the_default_lengths(live):
    assert live.complete(prompt="Hi", **GREEDY).usage.completion_tokens == 16
    long = [{"role": "user", "content": "a" * 980}]
    assert live.chat(messages=long, **GREEDY).usage.total_tokens == 1024


@pytest.mark.parametrize("chat", [False, True])
def test_streamed_and_whole_agree(live, chat):
    how = GREEDY | {"temperature": 1, "seed": 3, "n": 2, "max_tokens": 10}
    how |= (
        {"messages": HELLO, "logprobs": True} if chat else {"prompt": ["Hi", "Ho"], "logprobs": 0}
    )
    create = live.chat if chat else live.complete
    create(**how)  # so that both find the same prefix cache
    whole = create(stream=False, **how)
    *chunks, last = create(stream=True, stream_options={"include_usage": True}, **how)
    assert (last.choices, last.usage) == ([], whole.usage)
    assert [choice.index for choice in whole.choices] == list(range(2 if chat else 4))
    assert whole.usage.completion_tokens == 10 * len(whole.choices)
    texts = set()
    for choice in whole.choices:
        parts = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
        text = "".join(part.delta.content if chat else part.text for part in parts)
        assert text == (choice.message.content if chat else choice.text)
        reasons = [part.finish_reason for part in parts]
        assert reasons == [None] * (10 if chat else 9) + [choice.finish_reason]
        if chat:
            assert [part.delta.role for part in parts] == ["assistant"] + [None] * 10
        else:
            assert [p.logprobs.text_offset[0] for p in parts] == choice.logprobs.text_offset
        texts.add(text)
    assert len(texts) == len(whole.choices)


def test_the_events_on_the_wire(live):
    options = {"include_usage": True, "continuous_usage_stats": True}
    found = live.post(
        prompt="Hi", max_tokens=3, ignore_eos=True, stream=True, stream_options=options
    )
    assert found.headers["content-type"].startswith("text/event-stream")
    *events, done, rest = found.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    usages = [json.loads(event.removeprefix("data: "))["usage"] for event in events]
    assert [usage["completion_tokens"] for usage in usages] == [1, 2, 3, 3]


@pytest.mark.parametrize(
    ("answer", "stop", "expected", "reason"),
    [
        ("one two three", "o th", "one tw", "stop"),
        ("one two th", ["x", "three"], "one two th", "length"),  # held back, and then delivered
        ("a😀b 你好\u2028\n\n.", None, "a😀b 你好\u2028\n\n.", "length"),
        ("你好吗", "好", "你", "stop"),
    ],
)
def test_stop_strings_and_split_characters(live, answer, stop, expected, reason):
    how = {"messages": HELLO, "stop": stop, "max_tokens": len(answer.encode()), **GREEDY}
    with script_of(live, answer):
        whole = live.chat(**how).choices[0]
        parts = [chunk.choices[0] for chunk in live.chat(stream=True, **how)]
    live.worker.inbox.put(live.engine.reset_prefix_cache)  # those blocks were never written
    assert "".join(part.delta.content for part in parts) == whole.message.content == expected
    assert parts[-1].finish_reason == whole.finish_reason == reason


def test_control_tokens_count_in_a_prompt_and_stay_text_in_a_message(live):
    assert live.complete(prompt="<|im_end|>", max_tokens=1, **GREEDY).usage.prompt_tokens == 1
    counts = [
        live.chat(messages=[{"role": "user", "content": text}], max_tokens=1, **GREEDY).usage
        for text in ("<|im_end|>", "0123456789")
    ]
    assert counts[0].prompt_tokens == counts[1].prompt_tokens


@pytest.mark.parametrize("new", [0, 2])
def test_echo_scores_a_prompt_as_transformers_does(live, tiny, new):
    prompts = [tokens(40), tokens(7)]
    live.complete(prompt=prompts, max_tokens=1, **GREEDY)  # a prefix hit must not skip any
    found = live.complete(prompt=prompts, echo=True, logprobs=1, max_tokens=new, **GREEDY)
    assert found.usage.completion_tokens == 2 * new
    for prompt, choice in zip(prompts, found.choices, strict=True):
        answer = greedy(tiny, prompt, new)
        ids = torch.tensor(prompt + answer)
        scores = outside_model(tiny)(ids[None]).logits[0, :-1].detach().log_softmax(-1)
        own = choice.logprobs.token_logprobs
        top = choice.logprobs.top_logprobs
        assert own[0] is top[0] is None
        assert own[1:] == pytest.approx(scores[range(len(scores)), ids[1:]].tolist(), abs=1e-3)
        best = [max(each.values()) for each in top[1:]]
        assert best == pytest.approx(scores.amax(-1).tolist(), abs=1e-3)
        assert choice.text == live.text(prompt) + live.text(answer)
    vllms = live.post(prompt=prompts[1], prompt_logprobs=0).json()["choices"][0]["prompt_logprobs"]
    assert vllms[3][str(prompts[1][3])]["logprob"] == pytest.approx(own[3], abs=1e-3)


def test_a_chats_log_probabilities_and_bias(live, tiny):
    (x,) = live.ids("x")
    how = {"logprobs": True, "top_logprobs": 3, "logit_bias": {str(x): 100}, "max_tokens": 2}
    choice = live.chat(messages=HELLO, **how, **GREEDY).choices[0]
    prompt = torch.tensor([live.engine.run.tokenizer.chat(HELLO)])
    scores = outside_model(tiny)(prompt).logits[0, -1].detach().log_softmax(-1)
    first = choice.logprobs.content[0]
    assert (choice.message.content, first.token, first.bytes) == ("xx", "x", [120])
    expected = [float(scores[x]), *scores.topk(3).values.tolist()]
    assert [e.logprob for e in [first, *first.top_logprobs]] == pytest.approx(expected, abs=1e-3)


def test_null_is_the_default_and_unknown_fields_are_ignored(live):
    plain = {"messages": HELLO, "max_tokens": 4, "seed": 1}
    nulls = dict.fromkeys(["stop", "logprobs", "n", "temperature", "stream", "stream_options"])
    idle = {"tools": [], "tool_choice": "auto", "response_format": {"type": "text"}, "mine": 1}
    found = [live.post(CHAT, **body).json()["choices"] for body in (plain, plain | nulls | idle)]
    assert found[0] == found[1]


def test_metrics_and_prefix_hits(start, tiny):
    server = start(num_blocks=7)
    prompt = tokens(40)
    assert [(m.id, m.root) for m in server.client.models.list()] == [("tiny", tiny)]
    connection = server.open(prompt=prompt, max_tokens=2)
    assert server.metrics()["num_requests_waiting"] == 1
    server.step()
    now = server.metrics()
    assert (now["num_requests_running"], now["num_requests_waiting"]) == (1, 0)
    assert now["kv_cache_usage_perc"] == pytest.approx(3 / 7)
    assert now["paged_llama:fragmented_fraction"] == pytest.approx(8 / 48)
    with connection, server.stepping():
        until(lambda: not server.engine.busy)
        usage = server.complete(prompt=prompt, n=3, max_tokens=20, **GREEDY).usage
    assert usage.prompt_tokens_details.cached_tokens == 32
    expected = {
        "prompt_tokens_total": 80,
        "generation_tokens_total": 62,
        "prefix_cache_queries_total": 80,
        "prefix_cache_hits_total": 32,
        "num_preemptions_total": server.engine.scheduler.stats.preemptions or "some",
        "request_success_total": 4,
        "request_queue_time_seconds_count": 2,
        "time_to_first_token_seconds_count": 4,
        "inter_token_latency_seconds_count": 58,
        "e2e_request_latency_seconds_count": 4,
    }
    assert expected.items() <= server.metrics().items()


# ---- Bad input ----

IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
NO_CONTENT = [{"role": "user", "text": "hello"}]
BAD = {
    TEXT: {
        "prompt": [None, "", [], [[]], 5, [1, "a"], [-1], [260], [True], "a" * 1024, ["a"] * 257],
        "max_tokens": [0, -1, "5", 1.5],
        "n": [0, 257, True],
        "temperature": [-1, float("nan"), 10**400],
        "top_p": [0, 2],
        "top_k": [-2],
        "presence_penalty": [3],
        "frequency_penalty": [-3],
        "repetition_penalty": [0],
        "stop": ["", [1], ["a"] * 65],
        "stop_token_ids": [[-1], [5] * 1025],
        "logprobs": [21, -1],
        "logit_bias": [{"260": 1}, {"a": 1}, {"1": 101}, {"1": "x"}, dict.fromkeys(range(1025), 1)],
        "stream": ["yes"],
        "stream_options": [{"include_usage": 3}],
        "cache_salt": [5, "a" * 1025],
        "suffix": ["x"],
        "best_of": [2],
        "min_p": [1.5],
    },
    CHAT: {
        "messages": [None, [], "Hi", [{"content": "Hi"}], [{"role": "tool"}], IMAGE, NO_CONTENT],
        "max_completion_tokens": [0],
        "top_logprobs": [2],
        "tools": [[{"type": "function"}]],
        "response_format": [{"type": "json_object"}],
        "echo": [True],
        "chat_template_kwargs": ["x"],
        "reasoning_effort": ["high"],
        "enable_thinking": ["false"],
    },
}


@pytest.mark.parametrize(("path", "field"), [(path, f) for path in BAD for f in BAD[path]])
def test_a_bad_field_is_named(live, path, field):
    for value in BAD[path][field]:
        found = live.post(path, **{"prompt": "Hi", "messages": HELLO, field: value})
        assert found.status_code == 400, value
        error = found.json()["error"]
        assert (error["param"], error["type"]) == (field, "invalid_request_error")
        assert field in error["message"] and "code" in error


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        (TEXT, {"prompt": [1, "a"]}, "prompt.1: Input should be a valid integer"),
        (TEXT, {"prompt": ["a", 1]}, "prompt.1: Input should be a valid string"),
        (TEXT, {"prompt": [[1, 2.5]]}, "prompt.0.1: Input should be a valid integer"),
        (CHAT, {"messages": HELLO * 1025}, "at most 1024 items"),
        (TEXT, {"prompt": [5] * 1000, "echo": True, "logprobs": 20, "n": 48}, "1,000,000"),
    ],
)
def test_a_refusal_names_the_item_or_the_limit(live, path, body, message):
    assert message in live.post(path, **body).json()["error"]["message"]


def test_other_refusals_have_the_same_shape(live):
    large = b" " * (routes.MAX_BODY_BYTES + 1)
    bodies = [b"", b"{", b"[]", b'"\xff"', b"[" * 100_000, large, iter([large])]
    found = [live.http.post(TEXT, content=body) for body in bodies]
    found += [live.post(prompt="Hi", model="other"), live.http.get("/v1"), live.http.get(TEXT)]
    assert [each.status_code for each in found] == [400] * 5 + [413, 413, 404, 404, 405]
    assert all(each.json()["error"]["message"] for each in found)


def test_half_a_character_is_answered(live):
    assert live.post(prompt="a\ud83d", echo=True, stop="\ud83d").status_code == 200
    assert live.post(
        CHAT, messages=[{"role": "user", "content": "\ud83d"}], max_tokens=1
    ).is_success


def test_a_bad_request_harms_no_other(start, tiny):
    server = start()
    good = server.open(prompt=tokens(9), max_tokens=8)
    server.step(3)
    for bad in ([260], tokens(1024)):
        assert server.post(prompt=[tokens(5), bad]).status_code == 400
    assert server.worker.num_submitted == 1  # not even the good half of a bad request
    server.step(5)
    assert text_on(good) == server.text(greedy(tiny, tokens(9), 8))


def test_the_key_guards_v1_only(start):
    server = start(api_key="key")
    for key in (b"", b"Bearer", b"Bearer keys", b"Basic key", b"Bearer \xff"):
        for method, path in [("GET", "/v1/models"), ("POST", TEXT), ("POST", CHAT)]:
            found = server.http.request(method, path, headers={"Authorization": key})
            assert (found.status_code, found.json()["error"]["code"]) == (401, "invalid_api_key")
    assert server.http.get("/health").is_success and server.http.get("/metrics").is_success
    with server.stepping():
        assert server.complete(prompt="Hi", **GREEDY).choices


# ---- Left running ----


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_frees_its_blocks(start, stream):
    server = start(num_blocks=8)
    first, second, third = [
        server.open(prompt=tokens(60, i), max_tokens=2000, stream=stream) for i in range(3)
    ]
    server.step(7)
    scheduler = server.engine.scheduler
    assert [seq.num_lost for seq in scheduler.waiting] == [64, 0]  # preempted, and still queued
    for left, connection in zip((2, 1, 0), (third, second, first), strict=True):
        server.hang_up(connection)
        server.step()
        assert len(scheduler.running) + len(scheduler.waiting) == left
    server.assert_empty()


def test_hanging_up_at_every_step_changes_no_other_answer(start, tiny):
    server = start(num_blocks=5, max_batch_tokens=16)
    prompt = tokens(20)
    for steps in range(10):
        leaver = server.open(prompt=prompt, max_tokens=4, n=3, stream=bool(steps % 2))
        stayer = server.open(prompt=prompt, max_tokens=12)
        server.step(steps)
        leaver.close()
        until(lambda: len(server.worker.jobs) == 1)
        with server.stepping():
            assert text_on(stayer) == server.text(greedy(tiny, prompt, 12))
            until(lambda: not server.worker.job_of)
        server.assert_empty()
    assert server.metrics()["request_success_total"] > 10  # some left only after their last step


def test_health_answers_in_the_middle_of_a_step(start):
    server = start()
    seen = []
    compute = server.engine._forward
    server.engine._forward = lambda work: seen.append(server.http.get("/health")) or compute(work)
    with server.open(prompt=tokens(1000)):
        server.step()
    assert [(each.status_code, each.content) for each in seen] == [(200, b"")]


def test_a_failed_step_fails_its_requests_and_later_ones_are_served(start, tiny, capsys):
    server = start(max_running=2)
    whole, streamed, queued = [
        server.open(prompt=tokens(20), stream=s) for s in (False, True, False)
    ]
    with mock.patch.object(server.engine, "_forward", side_effect=RuntimeError("broken")):
        server.step()
    status, body = reply_on(whole)
    assert (status, json.loads(body)["error"]["message"]) == (500, "a step failed: broken")
    assert reply_on(streamed)[1] == f"data: {body}\n\ndata: [DONE]\n\n"
    with server.stepping():
        assert text_on(queued) == server.text(greedy(tiny, tokens(20), 16))
    assert server.http.get("/health").is_success and "broken" in capsys.readouterr().err


def test_once_the_engine_has_ended_nobody_waits(start):
    server = start()
    connection = server.open(prompt="Hi")
    server.worker.close()
    later = [server.http.get("/health"), server.post(prompt="Hi")]
    assert [reply_on(connection)[0], *(each.status_code for each in later)] == [503] * 3


def test_an_idle_engine_sleeps_until_a_request_comes(start):
    server = start()
    thread = threading.Thread(target=server.worker.step, args=[60])
    thread.start()
    thread.join(0.05)
    assert thread.is_alive()
    assert server.post(prompt="Hi", max_tokens=1).is_success  # that one step answers it
    thread.join()


def test_a_full_queue_refuses_the_surplus(start):
    server = start(max_waiting=3, max_running=1)
    taken = [server.open(prompt="Hi") for _ in range(3)]
    assert server.post(prompt="Hi").status_code == 503
    server.step()
    taken.append(server.open(prompt="Hi"))
    assert "--max-waiting 3" in server.post(prompt="Hi", stream=True).json()["error"]["message"]
    with server.stepping():
        assert [reply_on(connection)[0] for connection in taken] == [200] * 4


def test_a_reader_that_stalls_holds_up_nobody_and_is_dropped(start, monkeypatch):
    monkeypatch.setattr(worker, "MAX_UNREAD", 64)
    server = start(model_name="tiny" * 25_000)  # chunks so large soon fill the buffers
    stalled = server.open(prompt="Hi", max_tokens=1000, n=4, stream=True)
    with server.stepping():
        until(lambda: server.worker.num_added and not server.worker.job_of)
        server.assert_empty()
        assert server.engine.scheduler.stats.steps < 1000
        assert not any(job.unread for job in server.worker.jobs)
        assert server.post(prompt="Hi").is_success
    assert "64 tokens behind" in reply_on(stalled)[1][-200:]
