"""The failures that a user is told about in one line, and notes that stop nothing."""

import re
import sys

# Control characters but tab and newline, the marks that reorder a line, and half characters.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class BadInput(ValueError):
    """An option, file or model that cannot be used. Exit status 2."""


class OutOfMemory(MemoryError):
    """The KV cache or the model does not fit. Exit status 1."""


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey instead of showing."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def first_line(error: BaseException) -> str:
    """What a library's exception says, short enough to quote in a message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]


def note(text: str) -> None:
    """Tell the user something on standard error, which leaves standard output to the results."""
    print(f"note: {printable(text)}", file=sys.stderr, flush=True)
