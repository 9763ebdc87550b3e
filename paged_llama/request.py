"""`Request`: one prompt, its generation settings and its results.

model/workload.py creates the requests. llama3-naive.py and llama3-paged.py generate their tokens
and report each one to `Request.finish_if_done`, which decides when an answer has ended.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field

from paged_llama.sampling_params import SamplingParams
from paged_llama.text import AnswerText, Decode


@dataclass
class Logprob:
    """A token's log-probability from the raw logits: before temperature, penalties and bias."""

    logprob: float
    rank: int  # 1 for the likeliest token
    decoded_token: str


Logprobs = dict[int, Logprob]  # the tokens reported at one position, by token id


@dataclass
class Output:
    """One finished answer. If a stop token ended it, `token_ids` includes that token."""

    token_ids: list[int]
    finish_reason: str  # "stop" or "length"
    score: float | None = None  # set only by beam search
    text: str | None = None  # set only if the request has a `decode` function


@dataclass(eq=False)
class Request:
    """One prompt, how to answer it, and the answers finished so far.

    A request may ask for several answers. They are its *samples*, numbered from 0.
    """

    # The prompt and its settings.
    prompt: list[int]
    max_tokens: int
    stop_tokens: frozenset[int] = frozenset()
    samples: int = 1
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    repeat: int = 0  # how many earlier requests had the same prompt
    text: str = ""  # the prompt as the user wrote it
    top_k: int = 0
    stop: tuple[str, ...] = ()  # stop strings
    cache_salt: str | None = None  # only requests with the same salt share cached blocks

    # The results, filled in while the request runs.
    outputs: dict[int, Output] = field(default_factory=dict)  # by sample
    arrival: int = 0  # 1 for the first request that the scheduler was given, and so on
    error: str | None = None  # why the request was refused
    cached_tokens: int | None = None  # prefix cache hits at first admission; None until then
    first_token_step: int | None = None  # the step that chose its first token

    # If `decode` is set, each answer's text is decoded as it grows.
    decode: Decode | None = field(default=None, repr=False)
    texts: dict[int, AnswerText] = field(default_factory=dict, repr=False)  # by sample

    # Only the engine in api/ sets these. on_token(sample, tokens) is called after each new token.
    on_token: Callable[[int, list[int]], None] | None = field(default=None, repr=False)
    params: SamplingParams | None = field(default=None, repr=False)
    prompt_logprobs: list[Logprobs | None] | None = field(default=None, repr=False)

    @property
    def finished(self) -> bool:
        return len(self.outputs) >= self.samples

    def forks_due(self, tokens: list[int]) -> int:
        """How many sequences must still be forked from the sequence with these tokens.

        One sequence computes the prompt. The other samples fork from it before its first new token.
        """
        return self.samples - 1 if len(tokens) == len(self.prompt) else 0

    def random_stream(self, sample: int) -> random.Random:
        """A generator for one answer alone, so that batching and scheduling cannot affect it."""
        return random.Random(f"{self.seed} {self.repeat} {sample} {hash(tuple(self.prompt))}")

    def fit(self, max_seq_len: int) -> None:
        """Lower `max_tokens` to fit the context, or set `error` if the prompt alone fills it."""
        self.max_tokens = min(self.max_tokens, max_seq_len - len(self.prompt))
        if self.max_tokens < 1:
            self.error = (
                f"the prompt is too long: its {len(self.prompt):,} tokens leave no room for an "
                f"answer within --max-seq-len {max_seq_len:,}"
            )

    def fit_pool(self, num_blocks: int, block_size: int) -> None:
        """Lower `max_tokens` so that one answer fits in an empty pool, or set `error`."""
        if self.error:
            return
        needed = math.ceil(len(self.prompt) / block_size)
        if needed > num_blocks:
            self.error = f"the prompt needs {needed:,} blocks and the pool has {num_blocks:,}"
        else:
            # An answer's last token never goes through the model, so it needs no slot.
            self.fit(num_blocks * block_size + 1)

    def finish_if_done(self, sample: int, tokens: list[int], step: int) -> bool:
        """Record a sample's new token, and return whether its answer has ended.

        `tokens` is the prompt followed by the answer so far, which ends with the new token.
        """
        if self.first_token_step is None:
            self.first_token_step = step
        at_stop_token = tokens[-1] in self.stop_tokens
        at_limit = len(tokens) >= len(self.prompt) + self.max_tokens

        text = self._answer_text(sample)
        if text and not at_stop_token:
            text.add(tokens[-1])
        if text and (at_stop_token or at_limit):
            text.end()
        stopped = at_stop_token or (text is not None and text.stopped)

        if stopped or at_limit:
            self.outputs[sample] = Output(
                token_ids=tokens[len(self.prompt) :],
                finish_reason="stop" if stopped else "length",
                text=str(text) if text else None,
            )
        if self.on_token:
            self.on_token(sample, tokens)
        return stopped or at_limit

    def _answer_text(self, sample: int) -> AnswerText | None:
        """The sample's text, created on first use. None if the request has no `decode`."""
        if self.decode and sample not in self.texts:
            self.texts[sample] = AnswerText(self.decode, self.stop)
        return self.texts.get(sample)
