"""What is asked of a decoder and what it gives back. Both scripts fill in the same objects."""

import random
from dataclasses import dataclass, field


@dataclass
class Output:
    """One answer. `token_ids` ends with the stop token, if that is what ended it."""

    token_ids: list[int]
    finish_reason: str  # "stop" or "length"
    score: float | None = None  # beam search only


@dataclass(eq=False)
class Request:
    """One prompt, how to answer it, and the answers finished so far."""

    prompt: list[int]
    max_tokens: int
    stop_tokens: frozenset[int] = frozenset()
    samples: int = 1
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    repeat: int = 0  # how many earlier requests had the same prompt
    text: str = ""  # the prompt as the user wrote it

    outputs: dict[int, Output] = field(default_factory=dict)  # by sample number
    arrival: int = 0  # its place in the scheduler's queue
    error: str | None = None  # why it was refused
    cached_tokens: int | None = None  # prompt tokens reused when it was first admitted
    first_token_step: int | None = None  # the step that chose its first token

    def random_stream(self, sample: int) -> random.Random:
        """An answer's own random numbers, which no other request and no schedule can change."""
        return random.Random(f"{self.seed} {self.repeat} {sample} {hash(tuple(self.prompt))}")

    def fit(self, max_seq_len: int) -> None:
        """Shorten the answer to what the context has room for, or refuse if it has none."""
        self.max_tokens = min(self.max_tokens, max_seq_len - len(self.prompt))
        if self.max_tokens < 1:
            self.error = (
                f"the prompt is too long: its {len(self.prompt):,} tokens leave no room for an "
                f"answer within --max-seq-len {max_seq_len:,}"
            )

    def finish_if_done(self, sample: int, tokens: list[int], step: int) -> bool:
        """Record `tokens` (prompt and answer) as finished if the last one ends the answer."""
        self.first_token_step = self.first_token_step or step
        stopped = tokens[-1] in self.stop_tokens
        if not stopped and len(tokens) < len(self.prompt) + self.max_tokens:
            return False
        self.outputs[sample] = Output(tokens[len(self.prompt) :], "stop" if stopped else "length")
        return True
