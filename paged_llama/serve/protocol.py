"""The request bodies of OpenAI's completions and chat routes, as pydantic models.

parsing.py validates a body against `CompletionRequest` or `ChatRequest`. It then calls the model's
`prepare`, which makes an engine `Request` for each prompt.
"""

import dataclasses
from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, Field, model_validator

from paged_llama.api.engine import Engine
from paged_llama.base import limits
from paged_llama.base.errors import BadInput
from paged_llama.request import Request
from paged_llama.sampling_params import SamplingParams
from paged_llama.serve import unsupported
from paged_llama.serve.errors import ApiError

MAX_CHOICES = 256  # prompts times n
# The limit on biases, stop tokens, messages and a salt's characters. Processing more could delay
# the other requests.
MAX_ITEMS = 1024
MAX_REPLY_LOGPROBS = 1_000_000

Item = TypeVar("Item")
# A list whose validation stops at the first bad item, so that a long list yields only one error.
Items = Annotated[list[Item], Field(fail_fast=True)]
NumTop = Annotated[int, Field(ge=0, le=limits.MAX_LOGPROBS)]  # how many likeliest tokens to report


class JsonObject(BaseModel, strict=True):
    """An object in a request. Null means a field's default, and an unknown field is ignored."""

    part_of: ClassVar[str | None] = None  # for a nested object, the field that its errors name

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported_and_drop_nulls(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given  # pydantic refuses it
        for name in sorted(given.keys() & unsupported.NEUTRAL_VALUES.keys()):
            if name not in cls.model_fields and not unsupported.is_neutral(name, given):
                raise ApiError(400, f"{name} is not supported", param=cls.part_of or name)
        return {name: value for name, value in given.items() if value is not None}


class StreamOptions(JsonObject):
    part_of = "stream_options"

    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationRequest(JsonObject):
    """The fields that the completions and chat routes share."""

    prompt_field: ClassVar[str]  # the name of the field that holds the prompt

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: str | None = Field(None, max_length=MAX_ITEMS)
    max_completion_tokens: int | None = Field(None, ge=1)

    # These go to SamplingParams, which checks their ranges. None selects the model's default.
    n: int = Field(1, le=MAX_CHOICES)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[str, Any] = Field({}, max_length=MAX_ITEMS)
    seed: int | None = None
    stop: str | Items[str] | None = None
    stop_token_ids: Items[int] = Field([], max_length=MAX_ITEMS)
    ignore_eos: bool = False

    @abstractmethod
    def prepare(self, engine: Engine) -> list[Request]:
        """Tokenize and check every prompt, so that none is queued unless all can be."""

    def _sampling_params(
        self,
        engine: Engine,
        max_tokens: int | None,
        logprobs: int | None,
        prompt_logprobs: int | None = None,
    ) -> SamplingParams:
        """Combine the client's settings with the model's defaults. The arguments override both."""
        names = {field.name for field in dataclasses.fields(SamplingParams)}
        settings = engine.sampling_defaults | self.model_dump(include=names, exclude_none=True)
        settings["max_tokens"] = max_tokens
        settings["logprobs"] = logprobs
        settings["prompt_logprobs"] = prompt_logprobs
        return SamplingParams(**settings)


class CompletionRequest(GenerationRequest):
    """The body of POST /v1/completions."""

    prompt_field = "prompt"

    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    max_tokens: int = Field(16, ge=0)
    echo: bool = False
    logprobs: NumTop | None = None
    prompt_logprobs: NumTop | None = None
    add_special_tokens: bool = True

    @property
    def token_limit(self) -> int:
        """The most tokens to generate. OpenAI has two names for this setting."""
        return self.max_completion_tokens or self.max_tokens

    def prepare(self, engine: Engine) -> list[Request]:
        if self.token_limit == 0 and not self.echo:
            raise BadInput("max_tokens must be at least 1, or 0 with echo", field="max_tokens")
        prompts = self._prompts()
        if len(prompts) * self.n > MAX_CHOICES:
            message = f"the number of prompts times n may be at most {MAX_CHOICES}"
            raise BadInput(message, field="prompt")

        # A reply can report the prompt's log-probabilities twice: in OpenAI's form (echo with
        # logprobs) and in vLLM's (prompt_logprobs). The engine computes them once, for the larger
        # number of top tokens.
        echo_logprobs = self.logprobs if self.echo else None
        top_counts = [top for top in (echo_logprobs, self.prompt_logprobs) if top is not None]
        params = self._sampling_params(
            engine,
            # The engine generates at least one token. For a limit of 0, replies.py omits it.
            max_tokens=max(self.token_limit, 1),
            logprobs=self.logprobs,
            prompt_logprobs=max(top_counts, default=None),
        )
        requests = [
            engine.prepare(self._engine_prompt(prompt), params, number)
            for number, prompt in enumerate(prompts, 1)
        ]
        _check_reply_size(requests, params, prompt_reports=len(top_counts))
        return requests

    def _prompts(self) -> Sequence[object]:
        """A string or a flat list of ids is one prompt. Any other list holds several."""
        if isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int):
            return [self.prompt]
        return self.prompt

    def _engine_prompt(self, prompt: object) -> dict[str, object]:
        fields = {"prompt": prompt, "cache_salt": self.cache_salt}
        if isinstance(prompt, str):
            fields["parse_special"] = True  # a client of this route may apply its own chat template
            fields["add_special_tokens"] = self.add_special_tokens
        return fields


class Message(JsonObject):
    part_of = "messages"

    role: str
    content: str | Items[dict[str, Any]] | None = None
    name: str | None = None


class ChatRequest(GenerationRequest):
    """The body of POST /v1/chat/completions."""

    prompt_field = "messages"

    messages: Items[Message] = Field(min_length=1, max_length=MAX_ITEMS)
    max_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: NumTop = 0
    chat_template_kwargs: dict[str, Any] = {}
    enable_thinking: bool | None = None
    reasoning_effort: Literal["none"] | None = None

    def prepare(self, engine: Engine) -> list[Request]:
        if self.top_logprobs and not self.logprobs:
            raise BadInput("top_logprobs needs logprobs to be true", field="top_logprobs")
        if any(turn.content is None and turn.role != "assistant" for turn in self.messages):
            message = "messages must each have content, unless the role is assistant"
            raise BadInput(message, field="messages")

        default_max_tokens = engine.sampling_defaults.get("max_tokens")
        params = self._sampling_params(
            engine,
            max_tokens=self.max_completion_tokens or self.max_tokens or default_max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
        )
        prompt = {
            "messages": [dict(turn) for turn in self.messages],
            "chat_template_kwargs": self._template_kwargs(),
            "cache_salt": self.cache_salt,
        }
        try:
            requests = [engine.prepare(prompt, params)]
        except BadInput as error:
            if error.field in type(self).model_fields:
                raise
            raise BadInput(f"messages: {error}", field="messages", code=error.code) from None
        _check_reply_size(requests, params, prompt_reports=0)
        return requests

    def _template_kwargs(self) -> dict[str, Any]:
        """The chat template's variables.

        Three fields can turn thinking on or off. chat_template_kwargs overrides enable_thinking,
        which overrides reasoning_effort.
        """
        kwargs = {}
        if self.reasoning_effort == "none":
            kwargs["enable_thinking"] = False
        if self.enable_thinking is not None:
            kwargs["enable_thinking"] = self.enable_thinking
        return kwargs | self.chat_template_kwargs


def _check_reply_size(requests: list[Request], params: SamplingParams, prompt_reports: int) -> None:
    """Refuse a request whose reply could fill the memory with log-probabilities.

    Each position has an entry for its own token and for each top token. `prompt_reports` is how
    many times a choice reports the prompt's log-probabilities: 0, 1 or 2.
    """
    entries = 0
    for request in requests:
        if params.prompt_logprobs is not None:
            entries += prompt_reports * len(request.prompt) * (params.prompt_logprobs + 1)
        if params.logprobs is not None:
            entries += request.max_tokens * (params.logprobs + 1)
    entries *= params.n
    if entries > MAX_REPLY_LOGPROBS:
        raise BadInput(
            f"logprobs asks for up to {entries:,} log-probabilities, and the limit is "
            f"{MAX_REPLY_LOGPROBS:,}; lower it, n or max_tokens",
            field="logprobs",
        )
