"""Parsing and formatting byte sizes and counts, for flags and messages."""

import re
from fractions import Fraction

from paged_llama.base.errors import BadInput

_SIZE = re.compile(
    r"""
    (?P<number> \d{1,20} (\.\d{0,20})? (e\d\d?)? | \.\d{1,20} )
    \s*
    (?P<prefix> [kmgt]i? )?
    b?
    """,
    re.VERBOSE,
)
_PREFIXES = {
    "k": 10**3,
    "m": 10**6,
    "g": 10**9,
    "t": 10**12,
    "ki": 2**10,
    "mi": 2**20,
    "gi": 2**30,
    "ti": 2**40,
}


def parse_size(text: str) -> int:
    """'3GB' is 3e9 bytes, '512MiB' is 512 * 2**20, and a bare number is bytes."""
    match = _SIZE.fullmatch(text.strip().lower())
    if match:
        size = int(Fraction(match["number"]) * _PREFIXES.get(match["prefix"], 1))
        if size > 0:
            return size
    raise BadInput(f"{text!r} is not a size above zero, such as 3GB, 1.5GB or 512MiB")


def format_size(size: float) -> str:
    """Bytes in the largest decimal unit that suits them, such as '2.64 GB'."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:,.2f} {unit}"
    return f"{size:.0f} bytes"


def counted(count: int, noun: str) -> str:
    """'1 block', or '4,069 blocks'."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
