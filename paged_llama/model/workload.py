"""From prompts to requests: tokenized, checked, and fitted to the context."""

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

PIECE_CHARS = 32_768  # how much of a very long text is tokenized at a time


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
        """The request for a prompt, which messages call by its `number`.

        A prompt that is too long still gets a request, with `error` set, so that the others run.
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
        request.error = self._far_too_long(_all_text(prompt))
        if request.error:
            return request
        request.prompt = self._token_ids(prompt, number)
        if not request.text:
            request.text = self.tokenizer.decode(request.prompt[: self.max_seq_len])
        request.fit(self.max_seq_len)
        return request

    def repeated(self, prompts: list[Prompt], params: SamplingParams, count: int) -> list[Request]:
        """`count` requests, going round the prompts again if there are too few."""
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

    def _far_too_long(self, text: str) -> str | None:
        """Why a huge text cannot fit, found without the memory that tokenizing it whole takes."""
        too_long = f"the prompt is too long: its {len(text):,} characters are"
        if len(text) > limits.MAX_PROMPT_CHARS:
            return f"{too_long} over the limit of {limits.MAX_PROMPT_CHARS:,}"
        if len(text) <= PIECE_CHARS:
            return None
        tokens = 0
        for start in range(0, len(text), PIECE_CHARS):
            tokens += len(self.tokenizer.plain(text[start : start + PIECE_CHARS]))
            if tokens > 2 * self.max_seq_len:  # a wide margin, as cutting a text adds tokens
                limit = f"--max-seq-len {self.max_seq_len:,}"
                return f"{too_long} far more than {limit} tokens can hold"
        return None


def _text_to_show(prompt: Prompt | Text) -> str:
    """What a printout shows of a prompt: of a chat, its last turn."""
    if isinstance(prompt, Text):
        return prompt.text
    return prompt.messages[-1]["content"] if prompt.messages else ""


def _all_text(prompt: Prompt | Text) -> str:
    """Everything of the user's that may reach the tokenizer."""
    if isinstance(prompt, Text):
        return prompt.text
    turns = [turn.get("name", "") + turn["content"] for turn in prompt.messages]
    return "".join(turns) + str(prompt.template_kwargs or "")


def number_repeats(requests: list[Request]) -> list[Request]:
    """Unanswered copies, in which a prompt that comes again gets random numbers of its own."""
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
