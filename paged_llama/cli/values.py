"""Types for argparse: each turns a flag's text into a value, or says what is wrong with it."""

from argparse import ArgumentTypeError
from collections.abc import Callable

from paged_llama.base.errors import BadInput
from paged_llama.base.units import parse_size


def whole(least: int = 1, most: int | None = None) -> Callable[[str], int]:
    """An argparse type for an integer from `least` to `most`, inclusive."""
    bounds = f"of at least {least}" if most is None else f"from {least} to {most:,}"

    def whole_number(text: str) -> int:
        number = int(text)
        if number < least or (most is not None and number > most):
            raise ArgumentTypeError(f"must be a whole number {bounds}, not {text}")
        return number

    return whole_number


def between(least: float, most: float) -> Callable[[str], float]:
    """An argparse type for a float from `least` to `most`, inclusive."""

    def number(text: str) -> float:
        if not least <= float(text) <= most:  # NaN fails this too
            raise ArgumentTypeError(f"must be from {least:,} to {most:,}, not {text}")
        return float(text)

    return number


rate = between(0.001, 1_000_000)  # requests per second


def size(text: str) -> int:
    """A number of bytes, such as 3GB."""
    try:
        return parse_size(text)
    except BadInput as error:  # argparse would replace this message with a generic one
        raise ArgumentTypeError(str(error)) from error


def request_count(text: str) -> int | str:
    """Parse N, the number of requests. Bad text is kept for `options.check_count` to refuse later.

    After a mistyped flag, as in `--gpuu h100`, argparse takes h100 for N. An error here would blame
    h100. Without one, argparse goes on and names the mistyped flag.
    """
    try:
        return int(text)
    except ValueError:
        return text
