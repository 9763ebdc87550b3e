"""From prompts to requests: tokenized, checked, and fitted to the context."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import accumulate

from paged_llama.base import limits
from paged_llama.base.errors import BadInput
from paged_llama.base.terminal import note
from paged_llama.model.config import Config
from paged_llama.model.tokenizer import Tokenizer
from paged_llama.prompts import Prompt
from paged_llama.request import Request
from paged_llama.sampling_params import SamplingParams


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
        self.tokenizer, self.vocab, self.max_seq_len = tokenizer, config.vocab, max_seq_len
        self.stop_tokens = config.stop_tokens | tokenizer.stop_tokens

    def make(self, prompt: Prompt | Text, number: int, params: SamplingParams) -> Request:
        # An answer's text has no control tokens, so no stop string could match one there.
        names = self.tokenizer.control_pattern.findall("\n".join(params.stop_strings))
        stop_tokens = params.stop_tokens | {self.tokenizer.controls[name] for name in names}
        request = Request(
            prompt=[],
            max_tokens=prompt.max_tokens or params.max_tokens or self.max_seq_len,
            stop_tokens=stop_tokens if params.ignore_eos else stop_tokens | self.stop_tokens,
            samples=params.n,
            temperature=params.temperature,
            top_p=params.top_p,
            top_k=params.top_k,
            seed=params.seed or 0,
            stop=params.stop_strings,
            decode=self.tokenizer.joined_bytes if params.stop_strings else None,
        )
        if isinstance(prompt, Text):
            request.text, request.error = prompt.text, self._hopeless(prompt.text)
            if not request.error:
                how = prompt.parse_special, prompt.add_special_tokens
                request.prompt = self.tokenizer.encode(prompt.text, *how)
        elif prompt.token_ids:
            request.prompt = list(prompt.token_ids)
        else:
            turns, kwargs = prompt.messages, prompt.template_kwargs or {}
            text = "".join(t.get("name", "") + t["content"] for t in turns) + str(kwargs or "")
            request.text, request.error = turns[-1]["content"], self._hopeless(text)
            request.prompt = [] if request.error else self.tokenizer.chat(turns, **kwargs)
        if request.error:
            return request
        if not request.prompt:
            raise BadInput(f"prompt {number} is empty")
        if (token := max(request.prompt)) >= self.vocab:
            vocabulary = f"the model's vocabulary (0 to {self.vocab - 1})"
            raise BadInput(f"prompt {number} has the token id {token}, outside {vocabulary}")
        request.text = request.text or self.tokenizer.decode(request.prompt[: self.max_seq_len])
        request.fit(self.max_seq_len)
        return request

    def _hopeless(self, text: str) -> str | None:
        start = f"the prompt is too long: its {len(text):,} characters are"
        if len(text) > limits.MAX_PROMPT_CHARS:
            return f"{start} over the limit of {limits.MAX_PROMPT_CHARS:,}"
        # Piece by piece, as tokenizing all of a hopeless text would take much memory.
        size = 32_768
        pieces = range(0, len(text) if len(text) > size else 0, size)
        counts = accumulate(len(self.tokenizer.plain(text[at : at + size])) for at in pieces)
        if any(count > 2 * self.max_seq_len for count in counts):
            limit = f"--max-seq-len {self.max_seq_len:,}"
            return f"{start} far more than {limit} tokens can hold"
        return None

    def repeated(self, prompts: list[Prompt], params: SamplingParams, count: int) -> list[Request]:
        """So many requests, going round the prompts again if there are too few."""
        distinct = [self.make(prompt, number, params) for number, prompt in enumerate(prompts, 1)]
        if len(distinct) < count:
            note(f"{len(distinct)} prompt(s) for {count} requests, so they repeat")
        return number_repeats([distinct[i % len(distinct)] for i in range(count)])


def number_repeats(requests: list[Request]) -> list[Request]:
    """Unanswered copies, in which a prompt that comes again gets random numbers of its own."""
    seen: Counter[int] = Counter()
    copies = []
    for request in requests:
        key = hash(tuple(request.prompt))
        copy = replace(request, repeat=seen[key], outputs={}, texts={})
        copy.cached_tokens = copy.first_token_step = None
        copies.append(copy)
        seen[key] += 1
    return copies
