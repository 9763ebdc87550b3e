"""Writing to a terminal. Prompts and answers are untrusted text, which must not control it."""

import re
import sys
from contextlib import suppress
from functools import cache

_UNPRINTABLE = re.compile(
    "["
    "\x00-\x08\x0b-\x1f\x7f-\x9f"  # control characters, except tab and newline
    "\u202a-\u202e\u2066-\u2069"  # marks that reorder a line
    "\ud800-\udfff"  # halves of a surrogate pair
    "]"
)


def printable(text: str) -> str:
    """Replace control characters with escapes such as \\x1b, so that a terminal ignores them."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def shorten(text: str, width: int) -> str:
    """The start of some text, on one printable line of at most `width` characters."""
    start = text[: 20 * width]  # enough to fill the line, without splitting a huge text
    line = printable(" ".join(start.split()))
    if len(line) <= width:
        return line
    return line[: width - 3] + "..."


def tell(line: str) -> None:
    """Write to standard error, which leaves standard output to the results."""
    if sys.stderr is None:  # the stream is closed, and `print` would use standard output
        return
    with suppress(OSError):  # a message that cannot be delivered must not end the run
        print(printable(line), file=sys.stderr, flush=True)


def note(text: str) -> None:
    """Tell the user something that does not stop the run."""
    tell(f"note: {text}")


note_once = cache(note)  # prints each distinct text only once in a process
