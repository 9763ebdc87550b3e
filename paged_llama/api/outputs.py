"""The results that `LLM` returns, with the same names as vLLM's.

Each engine step returns gains (gains.py): the new token and text of each answer. `Call` appends
them to the results.
"""

from collections import deque
from copy import copy
from dataclasses import dataclass, field, replace

from paged_llama.api.gains import Gain
from paged_llama.request import Logprobs, Request


@dataclass
class CompletionOutput:
    """One answer to a prompt."""

    index: int
    text: str
    token_ids: list[int] = field(repr=False)
    finish_reason: str | None  # "stop" or "length"; None while it is being streamed
    logprobs: list[Logprobs] | None = field(default=None, repr=False)
    cumulative_logprob: float | None = field(default=None, repr=False)


@dataclass
class RequestOutput:
    """A prompt and its answers."""

    request_id: str  # the prompt's index in the call
    prompt: str
    prompt_token_ids: list[int] = field(repr=False)
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    prompt_logprobs: list[Logprobs | None] | None = field(default=None, repr=False)


class Call:
    """The requests of one call to `generate` or `stream`, and their results so far.

    All calls share one engine, so a paused stream receives tokens while another call runs. Those
    tokens wait in `unread_steps` until the stream is read again.
    """

    def __init__(self, requests: list[Request]) -> None:
        self.results = {
            request: _empty_result(str(index), request) for index, request in enumerate(requests)
        }
        self.unfinished_answers = sum(request.samples for request in requests)
        self.unread_steps: deque[list[Gain]] = deque()

    def receive_step(self, gains: list[Gain]) -> None:
        """Queue the gains of one step that belong to this call."""
        own = [gain for gain in gains if gain.request in self.results]
        if own:
            self.unread_steps.append(own)

    def read_step(self) -> list[RequestOutput]:
        """Apply the oldest unread step, and return the results that it changed."""
        changed: dict[Request, RequestOutput] = {}
        for gain in self.unread_steps.popleft():
            result = self.results[gain.request]
            _append_gain(result.outputs[gain.sample], gain)
            if gain.finish_reason:
                self.unfinished_answers -= 1
            changed[gain.request] = result

        for request, result in changed.items():
            result.num_cached_tokens = request.cached_tokens or 0
            result.prompt_logprobs = request.prompt_logprobs
            result.finished = all(output.finish_reason for output in result.outputs)
        return list(changed.values())


def snapshot(result: RequestOutput) -> RequestOutput:
    """A copy that later steps do not change."""
    outputs = [
        replace(output, token_ids=copy(output.token_ids), logprobs=copy(output.logprobs))
        for output in result.outputs
    ]
    return replace(result, outputs=outputs)


def _empty_result(request_id: str, request: Request) -> RequestOutput:
    outputs = [
        CompletionOutput(index=sample, text="", token_ids=[], finish_reason=None)
        for sample in range(request.samples)
    ]
    return RequestOutput(
        request_id=request_id,
        prompt=request.text,
        prompt_token_ids=request.prompt,
        outputs=outputs,
        finished=False,
        num_cached_tokens=0,
    )


def _append_gain(output: CompletionOutput, gain: Gain) -> None:
    output.token_ids += gain.token_ids
    output.text += gain.text
    output.finish_reason = gain.finish_reason
    if gain.logprobs is None:
        return
    if output.logprobs is None:
        output.logprobs = []
    for token, entries in zip(gain.token_ids, gain.logprobs, strict=True):
        output.logprobs.append(entries)
        output.cumulative_logprob = (output.cumulative_logprob or 0.0) + entries[token].logprob
