"""What a client may ask, in OpenAI's words, and how that becomes the engine's requests."""

import json
import re
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError, model_validator

from paged_llama.api.engine import Engine
from paged_llama.base import limits
from paged_llama.base.errors import BadInput
from paged_llama.prompts.records import check_limits
from paged_llama.request import Request
from paged_llama.sampling_params import SamplingParams

MAX_CHOICES = 256  # prompts times n
MAX_ITEMS = 1024  # biases, stop tokens or messages: each costs time that the whole batch waits for
MAX_SCORES = 1_000_000  # log-probabilities in one reply

# The fields of OpenAI, vLLM, SGLang and llama.cpp that change a reply, with their neutral values
# besides null, "" and []. Any other value is refused, unless a class below declares the field.
_TABLE: dict[str, tuple[Any, ...]] = {
    "tools functions tool_calls audio refusal suffix moderation documents chat_template": ({},),
    "structured_outputs structural_tag json_schema regex ebnf grammar stop_regex": ({},),
    "guided_json guided_regex guided_choice guided_grammar bad_words allowed_token_ids": ({},),
    "logits_processors custom_logit_processor samplers repetition_detection thinking task": ({},),
    "input_ids prompt_embeds truncate_prompt_tokens generation_prompt session_params": ({},),
    "lora lora_path extra_key prompt_logprobs logprob_token_ids response_fields": ({},),
    "min_p min_tokens use_beam_search mirostat dry_multiplier xtc_probability dynatemp_range": (0,),
    "echo prefix continue_final_message add_special_tokens watermark watermarking n_indent": (0,),
    "include_stop_str_in_output no_stop_trim return_hidden_states return_prompt_token_ids": (0,),
    "return_tokens return_token_ids return_tokens_as_token_ids n_probs post_sampling_probs": (0,),
    "best_of n_cmpl repeat_penalty typical_p add_generation_prompt skip_special_tokens": (1,),
    "n_predict adaptive_target thinking_token_budget reasoning_budget_tokens": (-1,),
    "top_n_sigma t_max_predict_ms": (0, -1),
    "tool_choice function_call": ("none", "auto"),
    "response_format": ({}, {"type": "text"}),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "web_search_options": (),
}
_NEUTRAL = {name: values for names, values in _TABLE.items() for name in names.split()}
# These change nothing while they equal another field, and those while another one is "none".
_TWIN = {"best_of": "n", "n_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}
_SWITCH = {"tools": "tool_choice", "functions": "function_call"}

Item = TypeVar("Item")
List = Annotated[list[Item], Field(fail_fast=True)]  # one error, not one for each of a million
Top = Annotated[int, Field(ge=0, le=limits.MAX_LOGPROBS)]
Kind = type["Completion | Chat"]


class ApiError(Exception):
    """The openai client retries a 5xx, so what can never work gets a 4xx."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str = "") -> None:
        kind = "server_error" if status >= 500 else "invalid_request_error"
        details = {"message": message, "type": kind, "param": param, "code": code or None}
        self.status, self.body = status, {"error": details}


class Fields(BaseModel, strict=True):
    @model_validator(mode="before")
    @classmethod
    def _refuse_what_is_not_honoured(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for name in sorted(given.keys() & _NEUTRAL.keys() - cls.model_fields.keys()):
            neutral: list[Any] = [None, "", [], given.get(_TWIN.get(name)), *_NEUTRAL[name]]
            if given[name] not in neutral and given.get(_SWITCH.get(name)) != "none":
                field = "messages" if cls is Message else name
                raise ApiError(400, f"{name} is not supported", field)
        return {name: value for name, value in given.items() if value is not None}  # null: default


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Ask(Fields):
    """What the two routes have in common. SamplingParams checks the ranges."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: str | None = Field(None, max_length=MAX_ITEMS)
    max_completion_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, le=MAX_CHOICES)
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int | None = None
    stop: str | List[str] | None = None
    stop_token_ids: List[int] = Field([], max_length=MAX_ITEMS)
    ignore_eos: bool = False
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[str, Any] = Field({}, max_length=MAX_ITEMS)

    def prepare(self, engine: Engine, prompts: list[Any], copies: int, **own: Any) -> list[Request]:
        """Tokenize and check every prompt, so that none is queued unless all can be."""
        if len(prompts) * self.n > MAX_CHOICES:
            raise BadInput(f"the number of prompts times n may be at most {MAX_CHOICES}")
        shared = {name: value for name, value in self if hasattr(SamplingParams, name)}
        params, salt = SamplingParams(**shared | own), {"cache_salt": self.cache_salt}
        requests = [engine.prepare(prompt | salt, params, i) for i, prompt in enumerate(prompts, 1)]
        # A reply has this many log-probabilities for each token of a prompt and of an answer.
        old, new = (0 if k is None else k + 1 for k in (params.prompt_logprobs, params.logprobs))
        size = self.n * sum(copies * old * len(r.prompt) + new * r.max_tokens for r in requests)
        if size > MAX_SCORES:
            limit = f"the limit is {MAX_SCORES:,}; lower it, n or max_tokens"
            raise BadInput(f"logprobs asks for up to {size:,} log-probabilities, and {limit}")
        return requests


class Completion(Ask):
    prompt: str | List[int] | List[str] | List[List[int]]
    max_tokens: int = Field(16, ge=0)
    echo: bool = False
    logprobs: Top | None = None
    prompt_logprobs: Top | None = None
    add_special_tokens: bool = True

    def requests(self, engine: Engine) -> list[Request]:
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        if not self.max_tokens and not self.echo:
            raise BadInput("max_tokens must be at least 1, or 0 with echo")
        given = self.prompt
        each = [given] if isinstance(given, str) or not given or type(given[0]) is int else given
        # The caller writes the whole prompt, so its control tokens count.
        text = {"parse_special": True, "add_special_tokens": self.add_special_tokens}
        prompts = [{"prompt": p, **(text if isinstance(p, str) else {})} for p in each]
        asked = self.logprobs if self.echo else None, self.prompt_logprobs
        tops = [top for top in asked if top is not None]  # each gets a copy of the prompt's scores
        length = self.max_tokens or 1  # the engine always adds a token, which the reply leaves out
        own = {"max_tokens": length, "prompt_logprobs": max(tops, default=None)}
        return self.prepare(engine, prompts, len(tops), **own)


class Message(Fields):
    role: str
    content: str | List[dict[str, Any]] | None = None
    name: str | None = None


class Chat(Ask):
    messages: List[Message] = Field(min_length=1, max_length=MAX_ITEMS)
    max_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: Top = 0
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Literal["none"] | None = None

    def requests(self, engine: Engine) -> list[Request]:
        if self.top_logprobs and not self.logprobs:
            raise BadInput("top_logprobs needs logprobs to be true")
        if any(m.content is None and m.role != "assistant" for m in self.messages):
            raise BadInput("messages must each have content, unless the role is assistant")
        kwargs = {"enable_thinking": False} if self.reasoning_effort else {}
        kwargs |= self.chat_template_kwargs
        prompt = {"messages": list(map(vars, self.messages)), "chat_template_kwargs": kwargs}
        top = self.top_logprobs if self.logprobs else None
        length = self.max_completion_tokens or self.max_tokens
        return self.prepare(engine, [prompt], 0, max_tokens=length, logprobs=top)


def parse(body: bytes, kind: Kind, engine: Engine, model: str) -> tuple[Ask, list[Request]]:
    try:
        text = body.decode(json.detect_encoding(body), "surrogatepass")
        check_limits(text, "the body", 20_000)  # first, as parsing stops every other thread
        given = json.loads(text)
    except ValueError as error:
        cause = error if isinstance(error, BadInput) else f"the body is not valid JSON ({error})"
        raise ApiError(400, str(cause)) from None
    if not isinstance(given, dict):
        raise ApiError(400, "the body must be a JSON object")
    try:
        ask = kind.model_validate(given)
        if ask.model and ask.model != model:
            raise not_served(ask.model, model)
        return ask, ask.requests(engine)
    except ValidationError as error:
        # Each branch of a union fails, under its type's name. The deepest came closest.
        closest = max(error.errors(), key=lambda each: (len(each["loc"]), each["loc"][-1] != 0))
        path = [str(part) for part in closest["loc"] if part != "str" and "[" not in str(part)]
        raise ApiError(400, f"{'.'.join(path)}: {closest['msg']}", path[0]) from None
    except BadInput as error:  # it names its field at the start, or else is about the prompt
        message, source = str(error)[:500], "messages" if kind is Chat else "prompt"
        named = [word for word in re.findall(r"\w+", message)[:3] if word in kind.model_fields]
        code = "context_length_exceeded" if "the prompt is too long" in message else ""
        message = message if named else f"{source}: {message.removeprefix('prompt 1: ')}"
        raise ApiError(400, message, [*named, source][0], code) from None


def not_served(asked: str, model: str) -> ApiError:
    message = f"the model {asked[:200]!r} is not served here, only {model!r}"
    return ApiError(404, message, "model", "model_not_found")
