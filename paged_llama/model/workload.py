"""Turning prompts into the `Request`s that a scheduler takes.

`RequestMaker` tokenizes a prompt, checks it against the vocabulary and the context length, and
attaches the sampling settings. run.py uses it for the scripts, and api/engine.py for the Python API
and the server.
"""

from collections import Counter
from dataclasses import dataclass, replace

from paged_llama.base import limits
from paged_llama.base.errors import BadInput
from paged_llama.base.terminal import note
from paged_llama.base.units import counted
from paged_llama.model.config import Config
from paged_llama.model.tokenizer import Tokenizer
from paged_llama.prompts import Prompt
from paged_llama.request import Request
from paged_llama.sampling_params import SamplingParams

CHUNK_CHARS = 32_768  # how much of a very long text is tokenized at a time


@dataclass(frozen=True)
class Text:
    """A prompt to continue as it stands, with no chat template."""

    text: str
    max_tokens: int | None = None
    parse_special: bool = False  # whether <|im_end|> and the like are control tokens, or text
    add_special_tokens: bool = True  # whether it gets the model's start token


class RequestMaker:
    """Makes requests for one model and one context length."""

    def __init__(self, tokenizer: Tokenizer, config: Config, max_seq_len: int) -> None:
        self.tokenizer = tokenizer
        self.vocab = config.vocab
        self.max_seq_len = max_seq_len
        self.stop_tokens = config.stop_tokens | tokenizer.stop_tokens

    def make(self, prompt: Prompt | Text, number: int, params: SamplingParams) -> Request:
        """The request for a prompt. `number` identifies the prompt in error messages.

        A prompt that is too long does not raise, so that the other prompts can still run. Its
        request has `error` set instead.
        """
        request = Request(
            prompt=[],
            text=_text_to_show(prompt),
            max_tokens=prompt.max_tokens or params.max_tokens or self.max_seq_len,
            stop_tokens=self._stop_tokens(params),
            samples=params.n,
            temperature=params.temperature,
            top_p=params.top_p,
            top_k=params.top_k,
            seed=params.seed or 0,
            stop=params.stop_strings,
            decode=self.tokenizer.joined_bytes if params.stop_strings else None,
        )
        request.error = self._oversize_error(_all_text(prompt))
        if request.error:
            return request
        request.prompt = self._token_ids(prompt, number)
        if not request.text:  # the prompt was given as token ids
            request.text = self.tokenizer.decode(request.prompt[: self.max_seq_len])
        request.fit(self.max_seq_len)
        return request

    def repeated(self, prompts: list[Prompt], params: SamplingParams, count: int) -> list[Request]:
        """Make `count` requests, cycling through the prompts if there are too few."""
        distinct = [self.make(prompt, number, params) for number, prompt in enumerate(prompts, 1)]
        if len(distinct) < count:
            note(f"{counted(len(distinct), 'prompt')} for {count:,} requests, so they repeat")
        return number_repeats([distinct[index % len(distinct)] for index in range(count)])

    def _stop_tokens(self, params: SamplingParams) -> frozenset[int]:
        # An answer's text leaves control tokens out, so a stop string such as "<|im_end|>" would
        # never match it. Stop at that token instead.
        names = self.tokenizer.control_pattern.findall("\n".join(params.stop_strings))
        asked_for = params.stop_tokens | {self.tokenizer.controls[name] for name in names}
        return asked_for if params.ignore_eos else asked_for | self.stop_tokens

    def _token_ids(self, prompt: Prompt | Text, number: int) -> list[int]:
        if isinstance(prompt, Text):
            ids = self.tokenizer.encode(
                prompt.text, controls=prompt.parse_special, start=prompt.add_special_tokens
            )
        elif prompt.token_ids:
            ids = list(prompt.token_ids)
        else:
            ids = self.tokenizer.chat(prompt.messages, **(prompt.template_kwargs or {}))
        if not ids:
            raise BadInput(f"prompt {number} is empty")
        if max(ids) >= self.vocab:
            vocabulary = f"the model's vocabulary (0 to {self.vocab - 1})"
            raise BadInput(f"prompt {number} has the token id {max(ids)}, outside {vocabulary}")
        return ids

    def _oversize_error(self, text: str) -> str | None:
        """An error message if the text is far too long for the context, or else None.

        Tokenizing a huge text in one call takes a great deal of memory. So this counts the tokens
        a chunk at a time, and stops early. `Request.fit` makes the exact check later.
        """
        too_long = f"the prompt is too long: its {len(text):,} characters are"
        if len(text) > limits.MAX_PROMPT_CHARS:
            return f"{too_long} over the limit of {limits.MAX_PROMPT_CHARS:,}"
        if len(text) <= CHUNK_CHARS:
            return None
        tokens = 0
        for start in range(0, len(text), CHUNK_CHARS):
            tokens += len(self.tokenizer.plain(text[start : start + CHUNK_CHARS]))
            if tokens > 2 * self.max_seq_len:  # a wide margin, as cutting a text adds tokens
                limit = f"--max-seq-len {self.max_seq_len:,}"
                return f"{too_long} far more than {limit} tokens can hold"
        return None


def _text_to_show(prompt: Prompt | Text) -> str:
    """The text that the printout shows for a prompt. For a chat, that is the last turn."""
    if isinstance(prompt, Text):
        return prompt.text
    return prompt.messages[-1]["content"] if prompt.messages else ""


def _all_text(prompt: Prompt | Text) -> str:
    """All the text in a prompt that may reach the tokenizer, for the length check."""
    if isinstance(prompt, Text):
        return prompt.text
    turns = [turn.get("name", "") + turn["content"] for turn in prompt.messages]
    return "".join(turns) + str(prompt.template_kwargs or "")


def number_repeats(requests: list[Request]) -> list[Request]:
    """Copy the requests without their answers, and number the repeats of each prompt.

    `Request.repeat` is part of the random seed, so equal prompts get different samples.
    """
    times_seen: Counter[int] = Counter()
    copies = []
    for request in requests:
        prompt_hash = hash(tuple(request.prompt))
        copy = replace(
            request,
            repeat=times_seen[prompt_hash],
            outputs={},
            texts={},
            cached_tokens=None,
            first_token_step=None,
        )
        copies.append(copy)
        times_seen[prompt_hash] += 1
    return copies
