"""The engine for notebooks and programs, in vLLM's names."""

from collections import deque
from collections.abc import Generator, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from os import PathLike, fspath
from typing import Any, cast

from paged_llama import paged
from paged_llama.api import inputs
from paged_llama.api.engine import KEYWORDS, Engine, Gain
from paged_llama.api.inputs import Input
from paged_llama.base import limits
from paged_llama.base.errors import BadInput, keywords
from paged_llama.base.units import parse_size
from paged_llama.options import Options, default_model
from paged_llama.request import Logprobs, Request
from paged_llama.run import prepare
from paged_llama.sampling_params import SamplingParams as SamplingParams

Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
_DTYPES = {"half": "float16", "float": "float32"}  # vLLM takes these too


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int] = field(repr=False)
    finish_reason: str | None  # "stop" or "length"; None while it is being streamed
    logprobs: list[Logprobs] | None = field(default=None, repr=False)
    cumulative_logprob: float | None = field(default=None, repr=False)


@dataclass
class RequestOutput:
    request_id: str  # its place among the call's prompts
    prompt: str
    prompt_token_ids: list[int] = field(repr=False)
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    prompt_logprobs: list[Logprobs | None] | None = field(default=None, repr=False)


class _Call:
    """One call's requests, and the steps that have given them tokens since it last looked."""

    def __init__(self, requests: list[Request]) -> None:
        self.steps: deque[list[Gain]] = deque()
        self.unfinished = sum(request.samples for request in requests)
        self.results: dict[Request, RequestOutput] = {}
        for index, request in enumerate(requests):
            outputs = [CompletionOutput(i, "", [], None) for i in range(request.samples)]
            result = RequestOutput(str(index), request.text, request.prompt, outputs, False, 0)
            self.results[request] = result

    def take_step(self) -> list[RequestOutput]:
        """Bring the results up to the next step, and return those that it changed."""
        changed = {}
        for gain in self.steps.popleft():
            changed[gain.request] = result = self.results[gain.request]
            output = result.outputs[gain.sample]
            output.token_ids += gain.token_ids
            output.text += gain.text
            output.finish_reason = gain.finish_reason
            result.num_cached_tokens = gain.request.cached_tokens or 0
            result.prompt_logprobs = gain.request.prompt_logprobs
            for token, scores in zip(gain.token_ids, gain.logprobs or (), strict=False):
                output.logprobs = output.logprobs or []
                output.logprobs.append(scores)
                output.cumulative_logprob = (output.cumulative_logprob or 0) + scores[token].logprob
            if gain.finish_reason:
                self.unfinished -= 1
                result.finished = all(each.finish_reason for each in reversed(result.outputs))
        return list(changed.values())


class LLM:
    """A model and one pool of blocks, whose prefix cache lasts from call to call."""

    def __init__(
        self,
        model: str | PathLike[str] | None = None,
        *,
        dtype: str = "auto",
        device: str = "auto",
        attention: str = "auto",
        kv_memory: int | str | None = None,
        num_blocks: int | None = None,
        block_size: int | None = None,
        max_model_len: int | None = None,
        max_num_seqs: int = Options.max_running,
        max_num_batched_tokens: int = Options.max_batch_tokens,
        enable_prefix_caching: bool = True,
        seed: int = 0,
    ) -> None:
        dtype = str(dtype).removeprefix("torch.")
        with keywords(KEYWORDS):
            options = Options(
                model=default_model() if model is None else fspath(model),
                dtype=_DTYPES.get(dtype, dtype),
                device=str(device),
                attention=attention,
                kv_memory=parse_size(kv_memory) if isinstance(kv_memory, str) else kv_memory,
                num_blocks=num_blocks,
                block_size=block_size,
                max_seq_len=max_model_len,
                max_running=max_num_seqs,
                max_batch_tokens=max_num_batched_tokens,
                prefix_cache=enable_prefix_caching,
            )
            self.engine = Engine(prepare(options, with_prompts=False), inputs.plain(seed))
        self._calls: set[_Call] = set()

    @property
    def blocks(self) -> paged.BlockManager:
        return self.engine.blocks

    def reset_prefix_cache(self) -> None:
        """Start again from an empty pool."""
        self.engine.reset_prefix_cache()

    def generate(
        self, prompts: Input | Iterable[Input], sampling_params: Params = None
    ) -> list[RequestOutput]:
        """Continue each prompt as it stands, with no chat template."""
        call = self._check(prompts, sampling_params)
        deque(self._follow(call), maxlen=0)
        return list(call.results.values())

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list of them, through the chat template."""
        given = inputs.plain(messages)
        several = isinstance(given, list) and all(isinstance(item, list) for item in given)
        kwargs = {"chat_template_kwargs": chat_template_kwargs}
        prompts = [{"messages": turns, **kwargs} for turns in (given if several else [given])]
        return self.generate(prompts, sampling_params)

    def stream(
        self, prompts: Input | Iterable[Input], sampling_params: Params = None
    ) -> Generator[RequestOutput, None, None]:
        """Like `generate`, but yields a request's result so far whenever it gains a token."""
        results = self._follow(self._check(prompts, sampling_params), copies=True)
        next(results)  # joins the batch now, and from here on leaves it when closed or dropped
        return cast(Generator[RequestOutput, None, None], results)

    def _check(self, prompts: Input | Iterable[Input], params: Params) -> _Call:
        """Check everything before any work, so that an error costs no answer."""
        given = inputs.several(prompts)
        one: Any = SamplingParams() if params is None else params
        each = list(one) if isinstance(one, Iterable) else [one] * len(given)
        if len(each) != len(given) or not all(isinstance(p, SamplingParams) for p in each):
            raise BadInput("give one SamplingParams, or a list with one for each prompt")
        if sum(p.n for p in each) > limits.MAX_SEQUENCES:
            raise BadInput(f"one call may ask for at most {limits.MAX_SEQUENCES:,} answers")
        pairs = enumerate(zip(given, each, strict=True), 1)
        return _Call([self.engine.prepare(prompt, p, number) for number, (prompt, p) in pairs])

    def _follow(
        self, call: _Call, copies: bool = False
    ) -> Generator[RequestOutput | None, None, None]:
        """Join the batch, yield None, and then yield each result as it changes."""
        try:
            self._calls.add(call)
            for request in call.results:
                self.engine.add(request)
            yield None
            while call.unfinished:
                while not call.steps:
                    self._step()
                for result in call.take_step():
                    yield _copy(result) if copies else result
        finally:
            self.engine.abort(*call.results)
            self._calls.discard(call)

    def _step(self) -> None:
        """Advance every call's requests. A paused stream finds its tokens when it resumes."""
        if not self.engine.busy:
            raise RuntimeError("this stream's request was aborted, or lost to an interrupt")
        gains = self.engine.step()
        for call in list(self._calls):  # a dropped stream can be collected meanwhile
            if own := [gain for gain in gains if gain.request in call.results]:
                call.steps.append(own)


def _copy(result: RequestOutput) -> RequestOutput:
    outputs = [copy(each) for each in result.outputs]
    for each in outputs:  # later steps add to these lists
        each.token_ids, each.logprobs = copy(each.token_ids), copy(each.logprobs)
    return replace(result, outputs=outputs)
