"""Format the engine's output as OpenAI's JSON. routes.py makes a `Reply` for each HTTP request.

The engine reports each new token as a `Gain` (api/gains.py), and each gain becomes a chunk. A
streamed reply sends the chunks as they come. A non-streamed reply merges the same chunks as a
streaming client would, so the two kinds of reply cannot disagree.
"""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace

from paged_llama.api.gains import Gain
from paged_llama.model.tokenizer import Tokenizer
from paged_llama.request import Logprob, Logprobs, Request
from paged_llama.serve.encoding import EncodedList, Json, to_json
from paged_llama.serve.protocol import ChatRequest, CompletionRequest, GenerationRequest

LOWEST_LOGPROB = -9999.0  # sent in place of minus infinity, which JSON cannot represent


def event(data: str) -> str:
    """One server-sent event of a stream."""
    return f"data: {data}\n\n"


class Reply(ABC):
    """The reply to one HTTP request. It has a "choice" for each answer to each prompt."""

    id_prefix: str  # how the "id" field begins
    whole_object: str  # the "object" field of a non-streamed reply
    chunk_object: str  # the "object" field of a stream's chunks

    def __init__(
        self,
        body: GenerationRequest,
        requests: list[Request],
        model_name: str,
        tokenizer: Tokenizer,
    ) -> None:
        self.body = body
        self.requests = requests
        self.tokenizer = tokenizer
        self.header = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": model_name,
        }
        # The index of each prompt's first choice. All the prompts have the same number of samples.
        self.first_index = {request: i * request.samples for i, request in enumerate(requests)}
        self.prompt_tokens = sum(len(request.prompt) for request in requests)
        self.completion_tokens = 0
        self.begun: set[int] = set()  # the indices of the choices that have had a gain
        self.merged: dict[int, Json] = {}  # each choice so far, by index; empty for a stream

    def add(self, gains: list[Gain]) -> str:
        """Return a stream's next events. If not streaming, keep the chunks and return ""."""
        options = self.body.stream_options
        with_usage = options.include_usage and options.continuous_usage_stats
        events = []
        for gain in gains:
            index = self.first_index[gain.request] + gain.sample
            is_first = index not in self.begun
            self.begun.add(index)
            for chunk in self._chunks(gain, is_first):
                choice = {"index": index, "logprobs": None} | chunk
                if self.body.stream:
                    events.append(event(self._to_json([choice], with_usage)))
                else:
                    _merge(self.merged.setdefault(index, {}), choice)
        return "".join(events)

    def finish(self) -> str:
        """Return the merged reply or, for a stream, a last chunk with the usage and no choices."""
        choices = [self.merged[index] for index in sorted(self.merged)]
        return self._to_json(choices, with_usage=True)

    @abstractmethod
    def _chunks(self, gain: Gain, is_first: bool) -> Iterator[Json]:
        """Yield the chunks for a gain, and add the gain's tokens to `completion_tokens`."""

    def _to_json(self, choices: list[Json], with_usage: bool) -> str:
        usage = self._usage() if with_usage else None
        return to_json(self.header | {"choices": choices, "usage": usage})

    def _usage(self) -> Json:
        cached_tokens = sum(request.cached_tokens or 0 for request in self.requests)
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }


class ChatReply(Reply):
    body: ChatRequest
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _chunks(self, gain: Gain, is_first: bool) -> Iterator[Json]:
        key = "delta" if self.body.stream else "message"
        if is_first:
            # The role has a chunk of its own, because the official clients would count
            # log-probabilities in a choice's first chunk twice.
            opening = {"role": "assistant", "content": "", "refusal": None}
            yield {key: opening, "finish_reason": None}

        self.completion_tokens += len(gain.token_ids)
        chunk: Json = {key: {"content": gain.text}, "finish_reason": gain.finish_reason}
        if gain.logprobs:
            content = EncodedList(map(self._token_logprobs, gain.token_ids, gain.logprobs))
            chunk["logprobs"] = {"content": content, "refusal": None}
        yield chunk

    def _token_logprobs(self, chosen: int, entries: Logprobs) -> Json:
        likeliest = _by_rank(entries)[: self.body.top_logprobs]
        top = [self._token_json(token, entries[token]) for token in likeliest]
        return self._token_json(chosen, entries[chosen]) | {"top_logprobs": top}

    def _token_json(self, token: int, entry: Logprob) -> Json:
        return {
            "token": entry.decoded_token,
            "logprob": _finite_logprob(entry),
            "bytes": list(self.tokenizer.token_bytes(token)),
        }


class CompletionReply(Reply):
    body: CompletionRequest
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def _chunks(self, gain: Gain, is_first: bool) -> Iterator[Json]:
        request = gain.request
        if self.body.token_limit == 0:  # omit the one token that the engine always generates
            gain = replace(gain, token_ids=[], text="", logprobs=[], finish_reason="length")
        self.completion_tokens += len(gain.token_ids)

        with_prompt = is_first and self.body.echo
        text = request.text + gain.text if with_prompt else gain.text
        chunk: Json = {"text": text, "finish_reason": gain.finish_reason}
        if self.body.logprobs is not None:
            chunk["logprobs"] = self._logprobs(gain, self.body.logprobs, with_prompt)
        if is_first and self.body.prompt_logprobs is not None:
            positions = request.prompt_logprobs or []
            chunk["prompt_logprobs"] = EncodedList(map(_by_id, positions))
        yield chunk

    def _logprobs(self, gain: Gain, num_top: int, with_prompt: bool) -> Json:
        """Log-probabilities in OpenAI's form: four lists, each with an item for every token."""
        request = gain.request
        tokens: list[int] = []
        scores: list[Logprobs | None] = []  # None for a prompt's first token
        offsets: list[int] = []
        if with_prompt:
            tokens += request.prompt
            scores += request.prompt_logprobs or []
            offsets += self.tokenizer.offsets(request.prompt, request.text)

        answer_start = len(request.text) if self.body.echo else 0
        tokens += gain.token_ids
        scores += gain.logprobs or []
        offsets += [answer_start + gain.offset] * len(gain.token_ids)

        scored = list(zip(tokens, scores, strict=True))
        chosen = (_finite_logprob(entries[token]) if entries else None for token, entries in scored)
        top = (_by_text(entries, token, num_top) if entries else None for token, entries in scored)
        return {
            "tokens": EncodedList(map(self.tokenizer.token_name, tokens)),
            "token_logprobs": EncodedList(chosen),
            "top_logprobs": EncodedList(top),
            "text_offset": EncodedList(offsets),
        }


def _merge(whole: Json, chunk: Json) -> None:
    """Add a chunk to the earlier ones: texts and lists grow, and other values are replaced."""
    for key, new in chunk.items():
        old = whole.get(key)
        if isinstance(old, dict):
            _merge(old, new)
        elif isinstance(old, EncodedList):
            old.items += new.items
        elif isinstance(old, str):
            whole[key] = old + new
        else:
            whole[key] = new


def _finite_logprob(entry: Logprob) -> float:
    return max(entry.logprob, LOWEST_LOGPROB)


def _by_rank(entries: Logprobs) -> list[int]:
    """The token ids, likeliest first."""
    return sorted(entries, key=lambda token: entries[token].rank)


def _by_id(entries: Logprobs | None) -> dict[int, Json] | None:
    """One position's log-probabilities in vLLM's form, keyed by token id."""
    if entries is None:
        return None
    return {
        token: vars(entry) | {"logprob": _finite_logprob(entry)} for token, entry in entries.items()
    }


def _by_text(entries: Logprobs, chosen: int, num_top: int) -> dict[str, float]:
    """One position's log-probabilities in OpenAI's form, keyed by the token's text."""
    by_text: dict[str, float] = {}
    for token in _by_rank(entries):
        entry = entries[token]
        if entry.rank > num_top and token != chosen:
            continue  # computed only because prompt_logprobs asked for more than num_top tokens
        name = entry.decoded_token
        if name in by_text:  # two tokens can have the same text, as in Llama 2's vocabulary
            name = f"token_id:{token}"
        by_text[name] = _finite_logprob(entry)
    return by_text
