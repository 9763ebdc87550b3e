"""Opening a file or standard input as text, gzipped or not."""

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

HEAD_BYTES = 4_000_000  # how much of a file is looked at before any of it is consumed
PREVIEW_CHARS = 65_536
BYTE_ORDER_MARK = "\ufeff"  # files that were joined with `cat` have one in the middle
GZIP_SIGNATURE = b"\x1f\x8b"
ENCODINGS = ["utf_8", "utf_32", "utf_16", "cp1252"]  # in order of preference

# Files that are text, but not the text that the user takes them for, by how they begin.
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
    name: str  # as messages call it
    stream: TextIO
    preview: str  # how the text begins. Looking at it consumes nothing of `stream`.
    is_small: bool  # whether reading it to its end costs little

    def lines(self) -> Iterator[str]:
        """The file's lines, with their line ends. One that is too long is never read whole."""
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
            encoding = _encoding(head, name)
            preview = io.TextIOWrapper(io.BytesIO(head), encoding, "ignore").read(PREVIEW_CHARS)
            preview = preview.lstrip(BYTE_ORDER_MARK)
            _refuse_lookalikes(preview, name)
            stream = io.TextIOWrapper(binary, encoding)
            try:
                yield TextFile(name, stream, preview, is_small=len(head) < HEAD_BYTES)
            finally:
                stream.detach()  # or else it would close standard input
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
        stack.callback(buffered.detach)  # or else it would close standard input
        if buffered.peek().startswith(GZIP_SIGNATURE):
            unpacked = stack.enter_context(gzip.open(buffered))
            yield io.BufferedReader(unpacked, HEAD_BYTES)
        else:
            yield buffered


def _encoding(head: bytes, name: str) -> str:
    if len(head) == HEAD_BYTES:
        head = _whole_characters(head)
    # With no threshold, the library rules out only the encodings that cannot decode the bytes.
    # It would otherwise reject prompts for looking messy, which they are entitled to.
    matches = from_bytes(
        head, cp_isolation=ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    match = min(matches, key=lambda match: ENCODINGS.index(match.encoding), default=None)
    if match is None or "\0" in str(match):
        raise BadInput(f"{name} is not text; unpack it, or export it as CSV or JSON in UTF-8")
    if match.encoding == "cp1252":
        note(f"{name} is not UTF-8 and is read as Windows-1252; if that is wrong, save it as UTF-8")
    return match.encoding


def _whole_characters(head: bytes) -> bytes:
    """Shorten the head of a longer file, so that it does not stop inside a character.

    In all of our encodings, two ASCII bytes that end at a multiple of four end a character.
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
    """What was copied from a chat or a README comes with lines that are no part of the data."""
    if _MARKUP_LINE.fullmatch(text):
        advice = "keep only the prompts or the table's rows"
        raise file.error(line, f"{text[:20]!r} is markup; {advice}")
