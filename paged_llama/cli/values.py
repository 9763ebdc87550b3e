"""Types for argparse: each turns a flag's text into a value, or says what is wrong with it."""

from argparse import ArgumentTypeError
from collections.abc import Callable

from paged_llama.base.errors import BadInput
from paged_llama.base.units import parse_size


def whole(least: int = 1, most: int | None = None) -> Callable[[str], int]:
    bounds = f"of at least {least}" if most is None else f"from {least} to {most:,}"

    def whole_number(text: str) -> int:
        number = int(text)
        if number < least or (most is not None and number > most):
            raise ArgumentTypeError(f"must be a whole number {bounds}, not {text}")
        return number

    return whole_number


def between(least: float, most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= float(text) <= most:  # NaN fails this too
            raise ArgumentTypeError(f"must be from {least:,} to {most:,}, not {text}")
        return float(text)

    return number


rate = between(0.001, 1_000_000)  # requests per second


def size(text: str) -> int:
    try:
        return parse_size(text)
    except BadInput as error:  # argparse shows the message of no other kind of exception
        raise ArgumentTypeError(str(error)) from error


def request_count(text: str) -> int | str:
    """N, which `options.check_count` checks later.

    In `--gpuu h100`, argparse takes h100 for N. If that were refused here, the message would blame
    h100. Left as text, it lets argparse go on and name the mistyped flag.
    """
    try:
        return int(text)
    except ValueError:
        return text
