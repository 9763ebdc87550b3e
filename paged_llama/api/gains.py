"""`Gain`: the new token and text that one answer received in a step.

`Engine.step` (engine.py) returns a list of gains. outputs.py builds `LLM`'s results from them,
and serve/replies.py builds the server's replies.
"""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from paged_llama.api.logprobs import score_tokens
from paged_llama.model.tokenizer import Tokenizer
from paged_llama.paged import Work
from paged_llama.request import Logprobs, Request


@dataclass
class Gain:
    """The part of one answer that is new in this step."""

    request: Request
    sample: int  # which of the request's answers
    token_ids: list[int]
    text: str  # may be empty, as text.py holds back incomplete characters and stop strings
    finish_reason: str | None  # "stop" or "length" in the answer's last gain, None before
    logprobs: list[Logprobs] | None = None  # one for each new token, if the request asked for them
    offset: int = 0  # where in the answer's text the new tokens begin


class GainCollector:
    """Makes a `Gain` for each new token. It uses `Request.on_token`, so any scheduler works."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.gains: list[Gain] = []
        # This step's logits by (request, sample), for requests that report log-probabilities.
        self._logits: dict[tuple[Request, int], Tensor] = {}

    def watch(self, request: Request) -> None:
        """Make the request decode each new token to text, and report the token here."""
        request.decode = self.tokenizer.joined_bytes
        request.on_token = partial(self._on_token, request)

    def forget(self, requests: set[Request]) -> None:
        """Stop watching the requests, and drop their gains."""
        for request in requests:
            request.on_token = None
        self.gains = [gain for gain in self.gains if gain.request not in requests]

    def keep_logits(self, work: Work, logits: Tensor) -> None:
        """Keep the raw logits, to compute log-probabilities once the tokens have been chosen."""
        self._logits = {}
        for row, (seq, _) in enumerate(work):
            params = seq.request.params
            if params is not None and params.logprobs is not None:
                self._logits[seq.request, seq.sample] = logits[row : row + 1]

    def take(self) -> list[Gain]:
        """Return the gains collected since the last call."""
        gains = self.gains
        self.gains = []
        self._logits = {}
        return gains

    def _on_token(self, request: Request, sample: int, tokens: list[int]) -> None:
        """`tokens` is the prompt followed by the answer so far, which ends with the new token."""
        token = tokens[-1]
        text = request.texts[sample]
        output = request.outputs.get(sample)  # None until the answer has ended
        gain = Gain(
            request=request,
            sample=sample,
            token_ids=[token],
            text=text.take(),
            finish_reason=output.finish_reason if output else None,
            logprobs=self._logprobs(request, sample, tokens),
            # A stop token adds no text, so its offset is the end of the text.
            offset=text.length if token in request.stop_tokens else text.offset,
        )
        self.gains.append(gain)

    def _logprobs(self, request: Request, sample: int, tokens: list[int]) -> list[Logprobs] | None:
        if request.params is None or request.params.logprobs is None:
            return None
        # Only sample 0 computes the prompt, so every answer's first token comes from its logits.
        is_first_token = len(tokens) == len(request.prompt) + 1
        logits = self._logits[request, 0 if is_first_token else sample]
        return score_tokens(logits, tokens[-1:], request.params.logprobs, self.tokenizer)
