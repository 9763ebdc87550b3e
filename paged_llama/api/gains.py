"""What a step adds to the answers, collected by listening to their requests."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from paged_llama.api.logprobs import score_tokens
from paged_llama.model.tokenizer import Tokenizer
from paged_llama.paged import Work
from paged_llama.request import Logprobs, Request


@dataclass
class Gain:
    """What one of a request's answers gained in a step."""

    request: Request
    sample: int  # which of the request's answers
    token_ids: list[int]
    text: str  # never half a character, or a part of a stop string
    finish_reason: str | None  # "stop" or "length" with the answer's last gain
    logprobs: list[Logprobs] | None = None  # for each new token, if the request asked
    offset: int = 0  # where in the answer's text the new tokens begin


class GainCollector:
    """Makes a `Gain` of each new token. It needs nothing of the scheduler, so any will do."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.gains: list[Gain] = []
        # This step's logits by request and sample, for those that report log-probabilities.
        self._logits: dict[tuple[Request, int], Tensor] = {}

    def listen_to(self, request: Request) -> None:
        request.decode = self.tokenizer.joined_bytes  # so that its text grows with its tokens
        request.on_token = partial(self._on_token, request)

    def forget(self, requests: set[Request]) -> None:
        """Stop listening to these requests, and drop their gains."""
        for request in requests:
            request.on_token = None
        self.gains = [gain for gain in self.gains if gain.request not in requests]

    def keep_logits(self, work: Work, logits: Tensor) -> None:
        """Keep the rows that will be needed once the scheduler has chosen tokens from them."""
        self._logits = {}
        for row, (seq, _) in enumerate(work):
            params = seq.request.params
            if params is not None and params.logprobs is not None:
                self._logits[seq.request, seq.sample] = logits[row : row + 1]

    def take(self) -> list[Gain]:
        """The gains since the last call."""
        gains = self.gains
        self.gains = []
        self._logits = {}
        return gains

    def _on_token(self, request: Request, sample: int, tokens: list[int]) -> None:
        """`tokens` are the prompt and the answer so far, which end with the new token."""
        token = tokens[-1]
        text = request.texts[sample]
        output = request.outputs.get(sample)  # it exists once the answer has ended
        gain = Gain(
            request=request,
            sample=sample,
            token_ids=[token],
            text=text.take(),
            finish_reason=output.finish_reason if output else None,
            logprobs=self._logprobs(request, sample, tokens),
            # A stop token adds no text, so it stands at the end.
            offset=text.length if token in request.stop_tokens else text.offset,
        )
        self.gains.append(gain)

    def _logprobs(self, request: Request, sample: int, tokens: list[int]) -> list[Logprobs] | None:
        if request.params is None or request.params.logprobs is None:
            return None
        # Sample 0 computes the prompt alone, so every answer's first token comes from its row.
        is_first_token = len(tokens) == len(request.prompt) + 1
        logits = self._logits[request, 0 if is_first_token else sample]
        return score_tokens(logits, tokens[-1:], request.params.logprobs, self.tokenizer)
