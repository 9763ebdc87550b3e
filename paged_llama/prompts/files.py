"""Opening a file or standard input as text: unpacking gzip and detecting the encoding.

A pipe cannot be rewound. So `open_text` peeks at the *head*, the first few megabytes, without
consuming it, and returns a preview beside the stream. formats.py detects the format from the
preview, and then parses the stream.
"""

import gzip
import io
import math
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TextIO, cast

from charset_normalizer import from_bytes

from paged_llama.base import limits
from paged_llama.base.errors import BadInput
from paged_llama.base.terminal import note

HEAD_BYTES = 4_000_000  # for detecting the encoding
PREVIEW_CHARS = 65_536  # for detecting the format
BYTE_ORDER_MARK = "\ufeff"  # files that were joined with `cat` have one in the middle
GZIP_SIGNATURE = b"\x1f\x8b"
ENCODINGS = ["utf_8", "utf_32", "utf_16", "cp1252"]  # in order of preference

# Files that decode as text but are not data: how each kind begins, and what to tell the user.
LOOKALIKES = {
    "version https://git-lfs": "a Git LFS pointer; fetch the file with `git lfs pull`",
    "{\\rtf": "rich text (RTF); save it as plain text",
    "<?xml": "XML; export it as CSV or JSON",
    "<!doctype html": "a web page; download the raw file that the page shows",
}
# A code fence, or a rule such as --- or |:---|---|.
_MARKUP_LINE = re.compile(r"```\w*|(?=[-:|= ]*$).*(---|===).*")


@dataclass(frozen=True)
class TextFile:
    name: str  # for messages: the path, or "standard input"
    stream: TextIO
    preview: str  # a copy of the first PREVIEW_CHARS characters of `stream`
    is_small: bool  # whether the whole file fits in the head, and so is cheap to read to its end

    def lines(self) -> Iterator[str]:
        """The lines with their line ends. An over-long line is refused without being read whole."""
        longest = limits.MAX_RECORD_BYTES
        number = 0
        while True:
            line = self.stream.readline(longest + 1)
            number += 1
            if not line:
                return
            if len(line) > longest:
                raise self.error(number, f"longer than {longest:,} characters")
            yield line.lstrip(BYTE_ORDER_MARK)

    def error(self, line: int, cause: object) -> BadInput:
        return BadInput(f"{self.name}, line {line}: {cause}")


@contextmanager
def open_text(path: str) -> Iterator[TextFile]:
    """Open a file, or standard input for "-". A failure while reading it becomes a BadInput."""
    name = "standard input" if path == "-" else path
    try:
        with _open_bytes(path) as binary:
            head = binary.peek()
            encoding = _detect_encoding(head, name)
            preview = io.TextIOWrapper(io.BytesIO(head), encoding, "ignore").read(PREVIEW_CHARS)
            preview = preview.lstrip(BYTE_ORDER_MARK)
            _refuse_lookalikes(preview, name)
            stream = io.TextIOWrapper(binary, encoding)
            try:
                yield TextFile(name, stream, preview, is_small=len(head) < HEAD_BYTES)
            finally:
                stream.detach()  # so that discarding the wrapper does not close standard input
    except UnicodeDecodeError as error:
        raise BadInput(f"{name} is not {error.encoding} throughout; save it as UTF-8") from None
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise BadInput(f"{name} is a damaged or cut-off gzip file; get a whole copy") from None
    except OSError as error:
        raise BadInput(f"cannot read {name}: {error.strerror or error}; check the path") from None


@contextmanager
def _open_bytes(path: str) -> Iterator[io.BufferedReader]:
    """The unpacked bytes, behind a buffer that lets us peek at the head even of a pipe."""
    with ExitStack() as stack:
        if path != "-":
            source = stack.enter_context(open(path, "rb"))
        elif sys.stdin is None:
            raise BadInput("standard input is closed; pipe the text in, or name a file")
        else:
            source = cast(io.BufferedReader, sys.stdin.buffer)
        buffered: io.BufferedReader = io.BufferedReader(source, HEAD_BYTES)
        stack.callback(buffered.detach)  # so that discarding it does not close standard input
        if buffered.peek().startswith(GZIP_SIGNATURE):
            unpacked = stack.enter_context(gzip.open(buffered))
            yield io.BufferedReader(unpacked, HEAD_BYTES)
        else:
            yield buffered


def _detect_encoding(head: bytes, name: str) -> str:
    """The first of ENCODINGS that can decode the head. A binary file is refused."""
    if len(head) == HEAD_BYTES:
        head = _cut_at_character_boundary(head)
    # By default, charset_normalizer rejects text that looks unlike prose, as many prompts do.
    # With an infinite threshold, it rules out only the encodings that cannot decode the bytes.
    matches = from_bytes(
        head, cp_isolation=ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    match = min(matches, key=lambda match: ENCODINGS.index(match.encoding), default=None)
    if match is None or "\0" in str(match):
        raise BadInput(f"{name} is not text; unpack it, or export it as CSV or JSON in UTF-8")
    if match.encoding == "cp1252":
        note(f"{name} is not UTF-8 and is read as Windows-1252; if that is wrong, save it as UTF-8")
    return match.encoding


def _cut_at_character_boundary(head: bytes) -> bytes:
    """Shorten the head of a longer file, so that it does not stop inside a character.

    The cut is at a multiple of four, which suits UTF-32, and after two ASCII bytes. Those cannot
    be part of a longer UTF-8 character, or the first half of a UTF-16 surrogate pair.
    """
    end = len(head)
    while not head[end - 2 : end].isascii():
        end -= 4
    return head[:end]


def _refuse_lookalikes(preview: str, name: str) -> None:
    start = preview.lstrip().lower()
    for signature, description in LOOKALIKES.items():
        if start.startswith(signature):
            raise BadInput(f"{name} is {description}")


def refuse_markup(file: TextFile, line: int, text: str) -> None:
    """Refuse a Markdown fence or rule, which comes with data copied from a chat or a README."""
    if _MARKUP_LINE.fullmatch(text):
        advice = "keep only the prompts or the table's rows"
        raise file.error(line, f"{text[:20]!r} is markup; {advice}")
