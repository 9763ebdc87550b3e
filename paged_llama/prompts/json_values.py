"""The records of a JSON array or of JSON Lines, one at a time and in bounded memory.

Python's `json` parses each record. We feed it from a sliding window, where a streaming parser
such as ijson would do that for us, because a message has to name the line and a record that is
too large has to be refused before it is built.
"""

import json
import re
from collections.abc import Iterator

from paged_llama.base import limits
from paged_llama.base.errors import BadInput
from paged_llama.prompts.fields import Record
from paged_llama.prompts.files import BYTE_ORDER_MARK, TextFile

CHUNK_CHARS = 65_536
LONGEST_LITERAL = 16  # more characters than `-Infinity` or an escaped emoji has
# How JSON begins. This matches damaged JSON too, but not text such as `[INST]` or `{name}`.
JSON_OPENING = re.compile(
    r"""
    \s*
    (   [\[{] [ \t]* (["'“\[{\n] | $)    # a bracket, then a quote, a bracket or the line's end
      | \{ [ \t]* \w+:                    # a key without its quotes
      | \[\] $                            # an empty array
    )
    """,
    re.VERBOSE,
)
_SPACE = re.compile(f"[ \t\n{BYTE_ORDER_MARK}]*")
_DECODER = json.JSONDecoder()


def read_json(file: TextFile) -> Iterator[Record]:
    """The elements of the file's array or, if it is not an array, its top-level values."""
    window = _Window(file)
    return _array_elements(window) if window.next_char() == "[" else _top_level_values(window)


def _array_elements(window: "_Window") -> Iterator[Record]:
    window.skip("[")
    if window.next_char() != "]":
        yield window.read_record()
        while window.next_char() == ",":
            window.skip(",")
            yield window.read_record()
    window.skip("]")
    if window.next_char():
        raise window.invalid("More follows the array")


def _top_level_values(window: "_Window") -> Iterator[Record]:
    while window.next_char():
        yield window.read_record()
        last_line = window.line
        if window.next_char() and window.line == last_line:
            raise window.invalid("More follows the record")


class _Window:
    """The part of a file that is in memory, and how far it has been parsed."""

    def __init__(self, file: TextFile) -> None:
        self.file = file
        self.text = ""
        self.position = 0  # in `text`
        self.line = 1  # the line of the file that `position` is on

    def next_char(self) -> str:
        """Move past any spaces, and return the character that follows, or "" at the end."""
        while True:
            spaces = _SPACE.match(self.text, self.position)
            assert spaces  # it matches no spaces too
            self._move_to(spaces.end())
            if self.position < len(self.text):
                return self.text[self.position]
            grew = self._read_more()
            if not grew:
                return ""

    def skip(self, char: str) -> None:
        if self.next_char() != char:
            raise self.invalid(f"Expecting ',' or {char!r}")
        self._move_to(self.position + 1)

    def read_record(self) -> Record:
        self.next_char()
        first_line = self.line
        value, end = self._decode()
        self._check_limits(end)
        self._move_to(end)
        return Record(first_line, value)

    def invalid(self, fault: str) -> BadInput:
        near = self.text[self.position : self.position + 30]
        cause = f"{fault.removesuffix(' at')} near {near!r}" if near else "it is cut off"
        advice = 'if it is plain text, name it .txt or write each prompt as {"prompt": "..."}'
        return self.file.error(self.line, f"not valid JSON ({cause}); {advice}")

    def _decode(self) -> tuple[object, int]:
        """The value at `position` and where it ends. The window grows until it holds all of it."""
        while True:
            try:
                return _DECODER.raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                self._grow_or_fail(error)
            except (ValueError, RecursionError):  # Python's own limits on digits and on depth
                self._check_limits(len(self.text))
                raise self.file.error(self.line, "a number has thousands of digits") from None

    def _grow_or_fail(self, error: json.JSONDecodeError) -> None:
        """An error at the window's edge may only mean that the record goes on beyond it."""
        in_open_string = error.msg.startswith("Unterminated string")
        if in_open_string or len(self.text) - error.pos < LONGEST_LITERAL:
            self._check_limits(len(self.text))
            grew = self._read_more()
            if grew:
                return
        self._move_to(len(self.text) if in_open_string else error.pos)
        raise self.invalid(error.msg) from None

    def _read_more(self) -> bool:
        """Drop what has been parsed, and double the rest. False if the file has no more.

        With doubling, all the attempts to parse a long record cost twice as much as the last.
        """
        unparsed = self.text[self.position :]
        room = limits.MAX_RECORD_BYTES - len(unparsed)
        more = self.file.stream.read(max(CHUNK_CHARS, min(len(unparsed), room)))
        if more:
            self.text = unparsed + more
            self.position = 0
        return bool(more)

    def _move_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def _check_limits(self, end: int) -> None:
        check_limits(self.text[self.position : end], f"{self.file.name}, line {self.line}")


def check_limits(text: str, where: str, containers: int = limits.MAX_RECORD_ITEMS) -> None:
    """Refuse JSON that would be too costly to parse, without parsing it."""
    if len(text) > limits.MAX_RECORD_BYTES:
        raise BadInput(f"{where}: longer than {limits.MAX_RECORD_BYTES:,} characters")
    brackets = text.count("[") + text.count("{")
    if len(text) <= limits.MAX_RECORD_ITEMS and brackets <= limits.MAX_NESTING:
        return  # too short to break any of the limits below
    skeleton = _without_strings(text)
    if skeleton.count(",") + skeleton.count(":") >= limits.MAX_RECORD_ITEMS:
        raise BadInput(f"{where}: more than {limits.MAX_RECORD_ITEMS:,} keys and values")
    if skeleton.count("]") + skeleton.count("}") > containers:
        raise BadInput(f"{where}: more than {containers:,} lists and objects")
    depth = 0
    for bracket in re.finditer(r"[][{}]", skeleton):
        depth += 1 if bracket[0] in "[{" else -1
        if depth > limits.MAX_NESTING:
            raise BadInput(f"{where}: nested more than {limits.MAX_NESTING} deep")


def _without_strings(text: str) -> str:
    """Once the escapes are gone, every second piece between quotes is outside a string."""
    unescaped = text.replace("\\\\", "").replace('\\"', "")
    return "".join(unescaped.split('"')[::2])
