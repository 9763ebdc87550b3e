"""Limits on the size of users' input, and the checks that validate a setting.

The limits are far above real use. They refuse a mistyped number before it fills the memory.
Each check takes the setting's name as the user spelled it, such as `top_p` or `--top-p`, and
raises BadInput.
"""

import math
from numbers import Integral, Real

from paged_llama.base.errors import BadInput

MAX_SEQUENCES = 100_000  # requests times samples
MAX_SAMPLES = 1_024  # answers, or beams, for one request
MAX_BLOCKS = 2**21
MAX_BLOCK_SIZE = 2**17
MAX_PROMPT_CHARS = 1_000_000
MAX_RECORD_BYTES = 16_000_000  # in one record of a prompts file
MAX_RECORD_ITEMS = 500_000  # JSON keys and values; parsed, they can take 20 times their text
MAX_NESTING = 64  # levels of JSON arrays and objects
MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 1_000
MAX_LOGPROBS = 20


def refusal(name: str, wanted: str, value: object) -> BadInput:
    """The error for a bad setting. Its `field` is the Python name: "top_p" for --top-p."""
    field = name.removeprefix("--").replace("-", "_")
    return BadInput(f"{name} must be {wanted}, not {value!r:.80}", field=field)


def _as_float(value: object) -> float:
    """NaN for anything that is not a number. NaN fails every comparison, and so every check."""
    if not isinstance(value, Real):
        return math.nan
    try:
        return float(value)
    except OverflowError:
        return math.nan


def check_whole(name: str, value: object, least: int, most: int | None = None) -> None:
    is_whole = isinstance(value, Integral) and not isinstance(value, bool)
    if is_whole and least <= _as_float(value) <= (most or math.inf):
        return
    bounds = f"from {least} to {most:,}" if most else f"of at least {least}"
    raise refusal(name, f"a whole number {bounds}", value)


def check_between(name: str, value: object, least: float, most: float) -> None:
    if not least <= _as_float(value) <= most:
        raise refusal(name, f"from {least} to {most}", value)


def check_fraction(name: str, value: object) -> None:
    if not 0 < _as_float(value) <= 1:
        raise refusal(name, "above 0 and at most 1", value)


def check_temperature(name: str, value: object) -> None:
    if not 0 <= _as_float(value) < math.inf:
        raise refusal(name, "0 (greedy) or more", value)


def check_one_of(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise refusal(name, f"one of {', '.join(choices)}", value)


def check_stop_strings(name: str, texts: tuple[object, ...]) -> None:
    if len(texts) > MAX_STOP_STRINGS:
        raise BadInput(f"{name} takes at most {MAX_STOP_STRINGS} strings", field="stop")
    for text in texts:
        if not isinstance(text, str) or not 0 < len(text) <= MAX_STOP_CHARS:
            raise BadInput(f"{name} takes text of 1 to {MAX_STOP_CHARS:,} characters", field="stop")
