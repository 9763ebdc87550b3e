"""Reading the records of a JSON array or of JSON Lines, one at a time and in bounded memory.

A data set may be gigabytes long. So `_Window` keeps only a part of the file in memory, and Python's
`json` parses one record at a time from that part. A streaming parser such as ijson would do much
the same, but error messages need line numbers, and an oversized record must be refused before it
is built.

formats.py calls `read_json`. `check_limits` also guards JSON in table cells and HTTP requests.
"""

import json
import re
from collections.abc import Iterator

from paged_llama.base import limits
from paged_llama.base.errors import BadInput
from paged_llama.prompts.fields import Record
from paged_llama.prompts.files import BYTE_ORDER_MARK, TextFile

CHUNK_CHARS = 65_536
MAX_LITERAL_CHARS = 16  # longer than `-Infinity`, and than the \u escapes of an emoji
# Matches the start of JSON, even of damaged JSON, but not prompts such as `[INST]` or `{name}`.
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
    window.consume("[")
    if window.next_char() != "]":
        yield window.read_record()
        while window.next_char() == ",":
            window.consume(",")
            yield window.read_record()
    window.consume("]")
    if window.next_char():
        raise window.invalid("More follows the array")


def _top_level_values(window: "_Window") -> Iterator[Record]:
    """The values of JSON Lines. A value may span lines, but each must start on a new line."""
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
        self.position = 0  # the index in `text` of the first unparsed character
        self.line = 1  # the line of the file that `position` is on

    def next_char(self) -> str:
        """Skip whitespace, and return the next character without consuming it ("" at the end)."""
        self._skip_whitespace()
        return self.text[self.position : self.position + 1]

    def consume(self, char: str) -> None:
        """Move past `char`, which must be the next character other than whitespace."""
        if self.next_char() != char:
            raise self.invalid(f"Expecting ',' or {char!r}")
        self._move_to(self.position + 1)

    def read_record(self) -> Record:
        self._skip_whitespace()
        first_line = self.line
        value, end = self._decode()
        self._check_limits(end)
        self._move_to(end)
        return Record(first_line, value)

    def invalid(self, fault: str) -> BadInput:
        """The error for bad syntax at `position`. Some of json's own messages end in " at"."""
        near = self.text[self.position : self.position + 30]
        cause = f"{fault.removesuffix(' at')} near {near!r}" if near else "it is cut off"
        advice = 'if it is plain text, name it .txt or write each prompt as {"prompt": "..."}'
        return self.file.error(self.line, f"not valid JSON ({cause}); {advice}")

    def _skip_whitespace(self) -> None:
        while True:
            spaces = _SPACE.match(self.text, self.position)
            assert spaces  # the pattern also matches the empty string
            self._move_to(spaces.end())
            if self.position < len(self.text):
                return
            grew = self._read_more()
            if not grew:
                return

    def _decode(self) -> tuple[object, int]:
        """Parse the value at `position`, growing the window as needed. Returns (value, its end)."""
        while True:
            try:
                return _DECODER.raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                self._grow_or_fail(error)
            except (ValueError, RecursionError):
                # Python limits nesting and the digits of an integer. `_check_limits` raises for
                # deep nesting, which leaves the digits as the cause.
                self._check_limits(len(self.text))
                raise self.file.error(self.line, "a number has thousands of digits") from None

    def _grow_or_fail(self, error: json.JSONDecodeError) -> None:
        """Read more if the window's end may have cut the record off. Otherwise, raise the error."""
        in_open_string = error.msg.startswith("Unterminated string")
        if in_open_string or len(self.text) - error.pos < MAX_LITERAL_CHARS:
            self._check_limits(len(self.text))
            grew = self._read_more()
            if grew:
                return
        self._move_to(len(self.text) if in_open_string else error.pos)
        raise self.invalid(error.msg) from None

    def _read_more(self) -> bool:
        """Drop the parsed text, and read more of the file. Returns False at the end of the file.

        A long record is parsed again from its start after each read. Each read doubles the
        unparsed text, so the total cost stays linear: n + n/2 + n/4 + ... < 2n.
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
    """Refuse JSON that would take too much time or memory to parse, by counting its punctuation.

    `where` begins the error message. `containers` is the most lists and objects allowed.
    """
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
    """The JSON text with all its strings removed."""
    # With no escaped quotes left, the pieces between quotes alternate: outside a string, inside.
    unescaped = text.replace("\\\\", "").replace('\\"', "")
    return "".join(unescaped.split('"')[::2])
