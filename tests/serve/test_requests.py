"""No field is dropped in silence, and no small request can freeze the server."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import openai
import pytest
import tokenizers
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from support import edit_json, greedy, tokens
from support.server import CHAT, GREEDY, HELLO, TEXT, script_of, started

from paged_llama.options import SMALL_MODEL
from paged_llama.serve import protocol, replies, unsupported

pytestmark = pytest.mark.filterwarnings("ignore:deprecated$")  # openai, of /v1/completions
BOTH = {"prompt": "Hi", "messages": HELLO, "max_tokens": 2, "seed": 1}
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def refusal(found):
    assert found.status_code == 400
    return found.json()["error"]


# ---- Fields ----


@pytest.mark.parametrize(
    ("field", "value", "neutral"),
    [
        ("guided_grammar", 'root ::= "a"', ""),
        ("json_schema", {"type": "object"}, {}),
        ("regex", "a+", None),
        ("ebnf", 'root ::= "a"', ""),
        ("repeat_penalty", 1.3, 1.0),
        ("web_search_options", {}, None),
        ("tools", TOOLS, []),
        ("tool_choice", "required", "auto"),
        ("typical_p", 0.5, 1),
        ("mirostat", 2, 0),
        ("n_predict", 9, -1),
        ("n_predict", 9, 2),  # as max_tokens
        ("stop_regex", "a", []),
        ("no_stop_trim", True, False),
        ("return_token_ids", True, False),
        ("verbosity", "low", "medium"),
    ],
)
@pytest.mark.parametrize("path", [TEXT, CHAT])
def test_a_field_that_is_not_honoured_is_refused_unless_neutral(live, path, field, value, neutral):
    error = refusal(live.post(path, **BOTH, **{field: value}))
    assert (error["param"], error["message"]) == (field, f"{field} is not supported")
    plain = live.post(path, **BOTH)
    taken = live.post(path, **BOTH, **{field: neutral})
    assert taken.json()["choices"] == plain.json()["choices"]


def test_every_field_of_openais_is_honoured_refused_or_changes_no_answer():
    idle = "metadata parallel_tool_calls prediction safety_identifier service_tier store user"
    for kind, spec in [
        (
            protocol.ChatRequest,
            openai.types.chat.completion_create_params.CompletionCreateParamsBase,
        ),
        (
            protocol.CompletionRequest,
            openai.types.completion_create_params.CompletionCreateParamsBase,
        ),
        (protocol.Message, openai.types.chat.ChatCompletionAssistantMessageParam),
    ]:
        known = kind.model_fields.keys() | unsupported.NEUTRAL_VALUES.keys()
        ignored = spec.__annotations__.keys() - known
        assert {name for name in ignored if "prompt_cache" not in name} <= set(idle.split())


@pytest.mark.parametrize(("field", "value"), [("tool_calls", TOOLS), ("function_call", TOOLS[0])])
def test_an_earlier_call_is_refused_in_the_apis_words(live, field, value):
    def after(**turn):
        return live.post(CHAT, messages=[*HELLO, {"role": "assistant", **turn}], max_tokens=1)

    error = refusal(after(content=None, **{field: value}))
    assert (error["param"], error["message"]) == ("messages", f"{field} is not supported")
    assert after(content=None, refusal=None, tool_calls=[], function_call=None).is_success


@pytest.mark.parametrize("prompt", ["", [], [""], [[]]])
def test_an_empty_prompt_is_refused_in_the_apis_words(live, prompt):
    assert refusal(live.post(prompt=prompt))["message"] == "prompt 1: it is empty"


def test_what_changes_nothing_is_allowed(live):
    assert live.post(CHAT, **BOTH, tools=TOOLS, tool_choice="none").is_success
    assert live.post(CHAT, **BOTH, functions=TOOLS, function_call="none").is_success
    assert len(live.post(**BOTH, n=2, best_of=2).json()["choices"]) == 2
    assert refusal(live.post(**BOTH, n=2, best_of=3))["param"] == "best_of"


@pytest.mark.parametrize(
    "sent",
    [
        {"repetition_penalty": 1.0, "logprobs": None, "ignore_eos": True},  # vllm bench serve
        {"stop": None, "stream_options": {"continuous_usage_stats": True}},  # guidellm
        {"temperature": 0, "stop": ["\n", "<|im_end|>"], "seed": 1234},  # lm-evaluation-harness
        {"user": "a", "store": False, "tools": [], "min_p": 0, "mirostat_tau": 5, "chat_id": "b"},
    ],
)
@pytest.mark.parametrize("path", [TEXT, CHAT])
def test_what_clients_send_is_answered(live, path, sent):
    assert '"finish_reason":"' in live.post(path, **BOTH | sent, stream=True).text


def test_max_completion_tokens_on_completions(live):
    found = live.post(**BOTH, max_completion_tokens=5, ignore_eos=True)
    assert found.json()["usage"]["completion_tokens"] == 5


def test_the_start_token_a_name_and_template_kwargs(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    inner = tokenizers.Tokenizer.from_file(f"{tiny}/tokenizer.json")
    first = [("<|endoftext|>", 256)]
    inner.post_processor = tokenizers.processors.TemplateProcessing("<|endoftext|> $A", None, first)
    inner.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].name }} {{ enable_thinking }}")
    with started(str(tmp_path)) as server, server.stepping():

        def prompt_of(path, **more):
            with mock.patch.object(server.engine, "add", wraps=server.engine.add) as add:
                assert server.post(path, **BOTH | more).is_success
            return add.call_args.args[0].prompt

        assert prompt_of(TEXT) == [256, *server.ids("Hi")]
        assert prompt_of(TEXT, add_special_tokens=False) == server.ids("Hi")
        named = [HELLO[0] | {"name": "<|im_end|>"}]
        kwargs = {"enable_thinking": "<|im_start|>"}
        found = prompt_of(CHAT, messages=named, chat_template_kwargs=kwargs)
        assert found == server.ids("<|im_end|> <|im_start|>")
        assert prompt_of(CHAT, reasoning_effort="none") == server.ids(" False")
        assert prompt_of(CHAT, enable_thinking=False) == server.ids(" False")
        assert prompt_of(CHAT, enable_thinking=True, reasoning_effort="none") == server.ids(" True")
        both = {"enable_thinking": True, "chat_template_kwargs": {"enable_thinking": False}}
        assert prompt_of(CHAT, **both) == server.ids(" False")
        assert prompt_of(CHAT) == server.ids(" ")
        huge = (
            {"messages": [HELLO[0] | {"name": "a" * 10**6}]},
            {"chat_template_kwargs": {"a": "a" * 10**6}},
        )
        for more in huge:  # before the tokenizer sees them
            assert "characters" in refusal(server.post(CHAT, **BOTH | more))["message"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (TEXT, {"prompt": tokens(40, 7)}),
        (TEXT, {"prompt": "s" * 40}),
        (CHAT, {"messages": [{"role": "user", "content": "s" * 20}]}),
    ],
)
def test_a_salt_keeps_one_clients_prefix_from_another(live, path, body):
    usages = [live.post(path, **BOTH | body, cache_salt=salt).json()["usage"] for salt in "aba"]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 0, 32]


def test_the_models_settings_are_the_default_of_each_field(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    recommended = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "repetition_penalty": 1.1}
    recommended |= {"min_p": 0.05}
    edit_json(tmp_path / "generation_config.json", **recommended, do_sample=True, max_new_tokens=3)
    with started(str(tmp_path)) as server, server.stepping():

        def settings_of(path, **body):
            with mock.patch.object(server.engine, "add", wraps=server.engine.add) as add:
                assert server.post(path, prompt="Hi", messages=HELLO, **body).is_success
            params = add.call_args.args[0].params
            return {name: getattr(params, name) for name in [*recommended, "max_tokens"]}

        assert settings_of(CHAT) == recommended | {"max_tokens": 3}
        assert settings_of(TEXT, temperature=None) == recommended | {"max_tokens": 16}
        for own in ({"temperature": 0}, {"top_p": 1, "top_k": 0, "repetition_penalty": 1}):
            own |= {"max_tokens": 5}
            assert settings_of(CHAT, **own) == settings_of(TEXT, **own) == recommended | own


def test_a_seed_of_minus_one_is_no_seed(live):
    how = GREEDY | {"prompt": "Hi", "temperature": 1.5, "seed": -1}
    assert len({live.complete(**how).choices[0].text for _ in range(3)}) == 3


@pytest.mark.parametrize("stop", ["<|im_start|>", "<|im_start|>user"])
def test_a_control_token_as_a_stop_string(live, stop):
    found = live.chat(messages=HELLO, stop=[stop], logit_bias={"257": 100}, max_tokens=5, **GREEDY)
    assert (found.choices[0].finish_reason, found.usage.completion_tokens) == ("stop", 1)


def test_a_context_larger_than_the_pool(start, tiny):
    with start(num_blocks=4).stepping() as server:
        longest = server.client.models.retrieve("tiny").max_model_len
        assert longest == 65
        found = server.complete(prompt=tokens(longest - 1), **GREEDY).choices[0]
        assert found.text == server.text(greedy(tiny, tokens(longest - 1), 1))
        for length in (longest, 2000, 50_000):
            long = {"prompt": "a" * length, "messages": [{"role": "user", "content": "a" * length}]}
            for path, field in [(TEXT, "prompt"), (CHAT, "messages")]:
                error = refusal(server.post(path, **long))
                assert (error["code"], error["param"]) == ("context_length_exceeded", field)
                assert "prompt is too long" in error["message"]
                assert "max_model_len 65" in error["message"]


def test_one_model_by_its_name(start):
    models = start(model_name="some/tiny").client.models
    assert [models.retrieve("some/tiny")] == models.list().data
    with pytest.raises(openai.NotFoundError) as caught:
        models.retrieve("other")
    assert caught.value.code == "model_not_found"


# ---- Tokens that are not whole characters ----


@pytest.mark.parametrize("stream", [False, True])
def test_offsets_count_characters(live, stream):
    how = {"prompt": "<|im_end|>é", "echo": True, "logprobs": 10, "max_tokens": 7, **GREEDY}
    with script_of(live, "a🦊 r"), mock.patch.object(live.engine, "_forward", scoring(live)):
        found = live.complete(stream=stream, **how)
        parts = [part.choices[0].logprobs for part in (found if stream else [found])]
    offsets = [offset for part in parts for offset in part.text_offset]
    assert offsets == [0, 10, 10, 11, 12, 12, 12, 12, 13, 14]
    assert parts[0].tokens[:4] == ["<|im_end|>", "bytes:\\xc3", "bytes:\\xa9", "a"]
    assert all(len(top) >= 10 for part in parts for top in part.top_logprobs if top)


def scoring(server):
    """A scripted answer, after the engine's own pass has scored the prompt."""
    scripted = server.engine._forward
    real = type(server.engine)._forward

    def forward(work):
        real(server.engine, work)
        return scripted(work)

    return forward


def test_a_chat_that_ends_at_once_names_its_token(live):
    found = live.post(CHAT, **BOTH, logprobs=True, logit_bias={"258": 100}).json()["choices"][0]
    (entry,) = found["logprobs"]["content"]
    assert (found["message"]["content"], entry["token"]) == ("", "<|im_end|>")


def test_logprobs_and_prompt_logprobs_each_get_their_number(live):
    found = live.post(prompt=tokens(9), echo=True, logprobs=1, prompt_logprobs=5, max_tokens=0)
    (choice,) = found.json()["choices"]
    assert {len(each) for each in choice["prompt_logprobs"][1:]} <= {5, 6}
    assert {len(each) for each in choice["logprobs"]["top_logprobs"][1:]} <= {1, 2}


def test_two_tokens_with_one_text_are_two_entries(live):
    with mock.patch.object(live.engine.run.tokenizer, "token_name", lambda token: "a"):
        found = live.complete(prompt="Hi", logprobs=4, max_tokens=1, **GREEDY).choices[0]
    (top,) = found.logprobs.top_logprobs
    assert len(top) == 4 and top["a"] == max(top.values())


@pytest.mark.slow
def test_a_real_vocabularys_parts_of_characters():
    with started(SMALL_MODEL, num_blocks=8) as server, server.stepping():
        how = {"prompt": "a 🦊 ran", "echo": True, "logprobs": 10, "max_tokens": 0}
        found = server.complete(**how, **GREEDY).choices[0].logprobs
        assert (found.tokens[-1], found.text_offset[-1]) == (" ran", 3)
        assert all(len(top) >= 10 for top in found.top_logprobs[1:])
        how = {"logit_bias": {"15107": 100}, "logprobs": True, "max_tokens": 1}
        (entry,) = server.chat(messages=HELLO, **how, **GREEDY).choices[0].logprobs.content
        assert (entry.token, bytes(entry.bytes)) == ("bytes: \\xf0\\x9f", " 🦊".encode()[:3])


# ---- The official client's helper ----


def test_the_stream_helper_has_each_tokens_entry_once(live):
    how = GREEDY | {"messages": HELLO, "logprobs": True, "top_logprobs": 2, "max_tokens": 6}
    how |= {"n": 2, "temperature": 1, "seed": 5}
    live.chat(**how)  # so that both find the same prefix cache
    with live.client.chat.completions.stream(**how) as stream:
        joined = stream.until_done().current_completion_snapshot
    for streamed, whole in zip(joined.choices, live.chat(**how).choices, strict=True):
        assert streamed.logprobs.content == whole.logprobs.content
        data = b"".join(bytes(e.bytes) for e in whole.logprobs.content if e.token[:2] != "<|")
        assert data.decode(errors="replace") == streamed.message.content
        assert len(whole.logprobs.content) == 6


def test_replies_have_what_the_spec_requires(live):
    whole = live.post(CHAT, **BOTH, logprobs=True).json()
    (choice,) = whole["choices"]
    assert choice["message"]["refusal"] is choice["logprobs"]["refusal"] is None
    ChatCompletion.model_validate(whole)
    events = live.post(CHAT, **BOTH, logprobs=True, stream=True).text.split("\n\n")[:-2]
    first, *_ = [ChatCompletionChunk.model_validate_json(e[len("data: ") :]) for e in events]
    assert first.choices[0].delta.to_dict() == {"role": "assistant", "content": "", "refusal": None}
    assert first.choices[0].logprobs is None


# ---- What a request can make the server do ----


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (TEXT, {"prompt": tokens(92), "echo": True, "logprobs": 20, "prompt_logprobs": 20}),
        (TEXT, {"prompt": "Hi", "logprobs": 20, "max_tokens": 1000, "stream": True}),
        (CHAT, {"messages": HELLO, "logprobs": True, "top_logprobs": 20}),
    ],
)
def test_a_small_request_for_a_huge_reply_is_refused_before_any_work(start, path, body):
    server = start()
    error = refusal(server.post(path, n=256, **body))
    assert error["param"] == "logprobs" and "the limit is 1,000,000" in error["message"]
    assert not server.worker.num_submitted


def test_the_limit_counts_the_entries_of_a_reply(live, monkeypatch):
    body = {"prompt": tokens(9), "echo": True, "logprobs": 2, "n": 2, "max_tokens": 4}
    for limit, status in [(78, 200), (77, 400)]:
        monkeypatch.setattr(protocol, "MAX_REPLY_LOGPROBS", limit)
        assert live.post(**body).status_code == status


@pytest.mark.parametrize("stream", [False, True])
def test_health_answers_while_a_reply_is_built(live, monkeypatch, stream):
    building = threading.Event()
    seen = threading.Event()
    by_text = replies._by_text

    def slow(*args):
        building.set()
        assert seen.wait(30)
        return by_text(*args)

    monkeypatch.setattr(replies, "_by_text", slow)
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(live.post, **BOTH, logprobs=1, stream=stream)
        assert building.wait(30) and live.http.get("/health").is_success
        seen.set()
        assert "text_offset" in asked.result().text


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("[" + "[]," * 1_300_000 + "[]]", "more than 500,000"),
        ("[" + ("[" * 50 + "]" * 50 + ",") * 38_000 + "[]]", "more than 20,000 lists"),
        ('[{"text":' * 900 + '"a"' + "}]" * 900, "nested more than 64"),
    ],
    ids=["wide", "both", "deep"],
)
def test_a_body_that_is_slow_to_check_is_never_parsed(live, content, words):
    body = f'{{"messages": [{{"role": "user", "content": {content}}}]}}'
    with mock.patch.object(json, "loads", side_effect=AssertionError):
        found = live.http.post(CHAT, content=body)
    assert words in refusal(found)["message"]
    assert live.post(prompt='"[' * 400, max_tokens=1).is_success  # brackets in text do not count


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_body_in_another_encoding_has_the_same_answer_and_limits(live, encoding):
    prompt = "é∀🦙"  # in UTF-16, one byte of ∀ is that of a quote
    body = json.dumps({"prompt": prompt, "echo": True, "max_tokens": 0}, ensure_ascii=False)
    found = live.http.post(TEXT, content=body.encode(encoding))
    assert found.json()["choices"][0]["text"] == prompt

    deep = f'{{"prompt": "{prompt}", "user": {"[" * 65}{"]" * 65}}}'
    found = live.http.post(TEXT, content=deep.encode(encoding))
    assert "nested more than 64" in refusal(found)["message"]
