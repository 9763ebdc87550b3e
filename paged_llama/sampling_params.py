"""`SamplingParams`: the generation settings of one request, from `LLM` or from the server.

Creating one checks every value. sampling.py applies temperature, top_k and top_p, and
api/penalties.py applies the penalties, logit_bias and min_p.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from paged_llama.base import limits
from paged_llama.base.errors import BadInput

_MAX_TOKEN_ID_DIGITS = 9


@dataclass
class SamplingParams:
    """The names and defaults are vLLM's. docs/python.md describes each."""

    n: int = 1  # how many answers to generate
    temperature: float = 1.0
    top_p: float = 1.0
    seed: int | None = None  # with None or -1, each request draws one from the engine's seed
    max_tokens: int | None = 16  # None allows as many as the context has room for
    ignore_eos: bool = False
    stop_token_ids: Sequence[int] | None = None
    stop: str | Sequence[str] | None = None
    top_k: int = 0  # 0 and -1 keep all tokens
    # Report the log-probability of each generated token, and of this many likeliest tokens.
    logprobs: int | None = None
    prompt_logprobs: int | None = None  # the same, at each position of the prompt
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    min_p: float = 0.0  # drop tokens with a probability below min_p * the largest probability

    def __post_init__(self) -> None:
        limits.check_whole("n", self.n, 1, limits.MAX_SAMPLES)
        limits.check_temperature("temperature", self.temperature)
        limits.check_fraction("top_p", self.top_p)
        limits.check_whole("top_k", self.top_k, -1)
        limits.check_between("min_p", self.min_p, 0, 1)
        limits.check_between("presence_penalty", self.presence_penalty, -2, 2)
        limits.check_between("frequency_penalty", self.frequency_penalty, -2, 2)
        limits.check_between("repetition_penalty", self.repetition_penalty, 0.001, 1000)
        if self.logprobs is not None:
            limits.check_whole("logprobs", self.logprobs, 0, limits.MAX_LOGPROBS)
        if self.prompt_logprobs is not None:
            limits.check_whole("prompt_logprobs", self.prompt_logprobs, 0, limits.MAX_LOGPROBS)
        self._check_stopping()
        self._check_logit_bias()

    @cached_property
    def biases(self) -> dict[int, float]:
        """`logit_bias` with integer keys. The keys of a JSON object arrive as strings."""
        return {int(token): float(bias) for token, bias in (self.logit_bias or {}).items()}

    @property
    def adjusts_logits(self) -> bool:
        """Whether api/penalties.py has anything to apply."""
        penalizes = self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1
        return bool(penalizes or self.logit_bias or self.min_p)

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return _as_tuple(self.stop)

    @property
    def stop_tokens(self) -> frozenset[int]:
        return frozenset(int(token) for token in _as_tuple(self.stop_token_ids))

    def _check_stopping(self) -> None:
        if self.max_tokens is not None:
            limits.check_whole("max_tokens", self.max_tokens, 1)
        if self.ignore_eos not in (True, False, None):  # the string "false" would count as true
            raise limits.refusal("ignore_eos", "True or False", self.ignore_eos)
        for token in _as_tuple(self.stop_token_ids):
            limits.check_whole("stop_token_ids", token, 0)
        limits.check_stop_strings("stop", self.stop_strings)

    def _check_logit_bias(self) -> None:
        if self.logit_bias is None:
            return
        if not isinstance(self.logit_bias, Mapping):
            raise BadInput("logit_bias must map token ids to numbers", field="logit_bias")
        for token, bias in self.logit_bias.items():
            digits = str(token)  # a key is an integer or a string of digits
            if not digits.isdecimal() or len(digits) > _MAX_TOKEN_ID_DIGITS:
                message = f"logit_bias must have token ids as its keys, not {token!r:.40}"
                raise BadInput(message, field="logit_bias")
            limits.check_between("logit_bias", bias, -100, 100)


def _as_tuple(value: object) -> tuple[Any, ...]:
    """Normalize a field that may be None, a single value or a collection of values."""
    if value is None:
        return ()
    if isinstance(value, Iterable) and not isinstance(value, str):
        return tuple(value)
    return (value,)
