"""One reader for prompts and traces: a file's JSON values, table rows or lines of text.

It takes files as editors, shells and spreadsheets save them, gzipped or not.
"""

import csv
import gzip
import io
import json
import math
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from itertools import accumulate, islice
from pathlib import PurePath
from typing import Any, TextIO

from charset_normalizer import from_bytes

from paged_llama.base import limits
from paged_llama.base.errors import BadInput
from paged_llama.base.limits import MAX_NESTING, MAX_RECORD_BYTES, MAX_RECORD_ITEMS
from paged_llama.base.terminal import note

_CHUNK = 65_536
_SPACE = "[ \t\n\ufeff]*"  # files joined with `cat` keep their byte-order marks
_ARRAY_GAP, _LINE_GAP = re.compile(rf"{_SPACE}([\[,]?){_SPACE}"), re.compile(_SPACE)
# Digits, perhaps in groups of three, then perhaps a fraction of nothing but zeros.
_WHOLE = re.compile(
    r"\+?(?P<digits>\d{1,12}|[1-9]\d{0,2}(?P<mark>[,.'’\s])\d{3}(?:(?P=mark)\d{3}){0,2})(?:[.,]0+)?"
)
SMALL_FILE_BYTES = 4_000_000  # below this, checking a file to its end costs little
_USUAL = ["utf_8", "utf_16", "utf_32", "cp1252"]
_WIDE = ["utf_16", "utf_32", "utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]
Records = Iterator[tuple[int, Any]]  # each record, after the line that it starts on


@contextmanager
def open_records(
    path: str, names: list[str], table: bool = False, columns: tuple[str, ...] = ()
) -> Iterator[tuple[str, Records, bool, str]]:
    """A file's name in messages, its records, whether it is small, and a table's delimiter.

    `names` mark a header. `table` rules out plain text; `columns` stand in for a missing header.
    """
    name = "standard input" if path == "-" else path
    suffix = PurePath(path.lower().removesuffix(".gz")).suffix
    table, is_json = table or suffix in (".csv", ".tsv"), suffix in (".json", ".jsonl", ".ndjson")
    with open_text(path, name) as (file, start, small):
        header = None if is_json else _find_header(start, names, table, bool(columns))
        if is_json or (not header and _looks_like_json(start, suffix, names)):
            yield name, _json(file, name, start.lstrip().startswith("[")), small, ""
        elif header or table:
            hint = int(start.lower().startswith("sep="))  # Excel's
            skip, delimiter = header or (hint, next((d for d in ";\t|" if d in start), ","))
            if skip > hint and not columns:
                note(f"{name}: line {skip + 1} is the header, so what stands above it is skipped")
            given = () if header or re.match(r'(?i)"?(?!sep=)[a-z]', start) else columns
            yield name, _rows(file, name, skip, delimiter, names, given), small, delimiter
        else:
            lines = (trim(line.removesuffix("\n")) for line in _lines(file, name))
            yield name, ((n, text) for n, text in enumerate(lines, 1) if text), small, ""


@contextmanager
def open_text(path: str, name: str) -> Iterator[tuple[TextIO, str, bool]]:
    """The file ("-" is standard input), a preview of its start, and whether it is small."""
    if path == "-" and sys.stdin is None:
        raise BadInput(f"{name} is closed; pipe the text in, or name a file")
    try:
        with ExitStack() as stack:
            source: Any = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
            file = io.BufferedReader(source, SMALL_FILE_BYTES)  # so that a pipe can be peeked at
            stack.callback(file.detach)  # or standard input would be closed with it
            if file.peek().startswith(b"\x1f\x8b"):
                source = gzip.open(file)  # noqa: SIM115
                file = io.BufferedReader(source, SMALL_FILE_BYTES)
            head = file.peek()
            text = io.TextIOWrapper(file, _encoding(head, name))
            stack.callback(text.detach)
            start = io.TextIOWrapper(io.BytesIO(head), text.encoding, "ignore").read(65_536)
            if start.startswith("version https://git-lfs"):
                raise BadInput(f"{name} is a Git LFS pointer; fetch the file with `git lfs pull`")
            yield text, start.lstrip("\ufeff"), len(head) < SMALL_FILE_BYTES
    except UnicodeDecodeError as error:
        raise BadInput(f"{name} is not {error.encoding} throughout; save it as UTF-8") from None
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise BadInput(f"{name} is a damaged or cut-off gzip file; get a whole copy") from None
    except OSError as error:
        raise BadInput(f"cannot read {name}: {error.strerror or error}; check the path") from None


def trim(text: str) -> str:
    """An over-long run of spaces is no slip: it goes on, to be refused as too long."""
    return text if len(text) > limits.MAX_PROMPT_CHARS else text.strip()


def _encoding(head: bytes, name: str) -> str:
    if len(head) == SMALL_FILE_BYTES:  # end it between two characters, in any of the encodings
        head = head[: next((n for n in range(len(head), 0, -4) if head[n - 2 : n].isascii()), 0)]
    # Almost any bytes are valid UTF-16, so without its mark it needs the zero bytes of ASCII.
    allowed = _WIDE if head.count(0) > len(head) / 8 else _USUAL
    # A prompt may look as messy as it likes, and valid UTF-8 is always UTF-8.
    found = from_bytes(head, cp_isolation=allowed, threshold=math.inf, preemptive_behaviour=False)
    match = next((match for match in found if match.encoding == "utf_8"), found.best())
    if match is None or "\0" in str(match):
        raise BadInput(f"{name} is not text; unpack it, or export it as CSV or JSON in UTF-8")
    if match.encoding == "cp1252":
        note(f"{name} is not UTF-8 and is read as Windows-1252; if that is wrong, save it as UTF-8")
    return match.encoding


@lru_cache(1024)
def field_name(key: str) -> str:
    """'Prompt Tokens' and 'prompt-tokens' both name the field prompt_tokens."""
    return "_".join(re.findall(r"\w+", key.lower()))


def whole_number(text: str, delimiter: str) -> int | None:
    """The number in a cell, unless it has a fraction or can be read in two ways."""
    scientific = re.fullmatch(r"\d([.,]\d{1,20})?[eE]\+?0?\d", text)  # from NumPy's savetxt
    if scientific and (value := float(text.replace(",", "."))).is_integer():
        return int(value)
    # Spreadsheets separate cells with semicolons where the comma is their decimal mark.
    thousands = {",": ",", ";": "."}.get(delimiter)
    ambiguous = re.fullmatch(r"\d{1,3}[.,]\d{3}", text) and text[-4] != thousands
    match = None if ambiguous else _WHOLE.fullmatch(text)
    return int(re.sub(r"\D", "", match["digits"])) if match else None


def _lines(file: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_BYTES + 1), ""), 1):
        if len(line) > MAX_RECORD_BYTES:
            raise BadInput(f"{name}, line {number}: longer than {MAX_RECORD_BYTES:,} characters")
        yield line.lstrip("\ufeff")


def _find_header(start: str, names: list[str], table: bool, trace: bool) -> tuple[int, str] | None:
    """How many lines stand above a table's header, and its delimiter."""
    lines = [] if re.match(r'\s*[\[{]\s*["{]', start) else start.split("\n")
    for number, line in enumerate(lines[: 100 if table else 5]):
        # A lone column gets a delimiter that no text has, so that its commas stay text.
        delimiter = max("\x1f,;\t" + "|" * table, key=line.count)
        row, *below = csv.reader(lines[number:][:50], delimiter=delimiter, skipinitialspace=True)
        known = [cell for cell in row if field_name(cell) in names]
        above = [re.findall(f"[^{delimiter}]+", text) for text in lines[:number] if text[:1] != "#"]
        wider = all(len(title) < max(len(row), 2) for title in above)
        even = {len(cells) for cells in below if cells} == {len(row)}
        if table:
            found = len(known) >= 2 if trace else bool(known) and wider
        elif known:  # it could be a sentence with the word "text" between two commas
            labels = all(re.fullmatch(r"([\w#/-]+(:? [\w()]+){0,2})?", c.strip()) for c in row)
            placed = wider if len(row) > 1 else not any(above)
            found = labels and placed and (even or ", " not in line)
        else:  # names that only --prompt-field can choose from
            exported = re.search(rf'{delimiter}"|\n\d+{delimiter}', start)  # quoted cells, or ids
            bare = re.fullmatch(r"[a-z_]+([,;\t][a-z_\d]+)+", line.lower() if exported else line)
            found = bool(bare) and even and not any(above) and " " in start
        if found:
            return number, delimiter
    return None


def _rows(
    file: TextIO, name: str, skip: int, delimiter: str, names: list[str], given: tuple[str, ...]
) -> Records:
    csv.field_size_limit(MAX_RECORD_BYTES)
    lines, line = islice(_lines(file, name), skip, None), skip + 1
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        header = list(given) or next(filter(any, reader), [])
        keys, line = [field_name(cell) for cell in header], skip + reader.line_num + 1
        if twice := [key for key in names if keys.count(key) > 1]:
            raise BadInput(f"{name} has two columns named {twice[0]}; remove one")
        for row in reader:
            text, spare = "".join(row).strip(), len(keys) - len(row)
            # A prompt may open with a Markdown heading, and "# 7" may label a row of a trace.
            comment = text[:2] == "# " and (spare > 0 or "prompt_tokens" in names)
            if text and row != header and not (comment and not any(map(str.isdigit, row))):
                if spare < 0 and "".join(row[spare:]).strip():  # an unquoted comma shifts cells
                    raise csv.Error(f"expected {len(keys)} cells, found {len(row)}")
                yield line, dict(zip(keys, row + [""] * spare, strict=False))
            line = skip + reader.line_num + 1
    except csv.Error as error:
        raise BadInput(f"{name}, line {line}: {error}; check the row and its quotes") from None


def _looks_like_json(start: str, suffix: str, names: list[str]) -> bool:
    """Judge by shape and not by parsing, so that damaged JSON counts as JSON."""
    lines = [re.sub(r"\\.", "_", line.strip()) for line in start.split("\n") if line.strip()]
    request = r"""["'](prompt|prompt_token_ids|messages|conversations|from|role)["']\s*:"""
    key = re.compile(rf'(?i){request}|^\{{(?=.*\}},?$).*"({"|".join(names)})"\s*:')
    # Any line can give it away, since the damage may be at the top.
    if any(line in ("[", "]") or (line[0] in '[{"' and key.search(line)) for line in lines):
        return True
    if not lines or (suffix != ".txt" and key.search(lines[0])):
        return bool(lines)
    quotes = lines[0].count('"')
    if lines[0][0] == '"':
        whole = any(re.fullmatch(r'"[^"]*"[,\]]?', line) for line in lines)
        return all(line[0] == '"' for line in lines) and (whole or quotes == 1)
    words_after = re.search(r'[\]}][\s:,.?-]+\w[^"\[\]{}]*$', lines[0][-1000:])
    if suffix == ".txt" and words_after and quotes % 2 == 0:  # as in `{"a": 1} means what?`
        return False
    opening = r"""\[[\s,]*(["'“{\[\]]|/[/*]|null|[-\d\s,\]]*$)|\{\s*(["'“}]|/[/*]|\w+\s*:|$)"""
    return bool(re.match(opening, start.lstrip()))


def _json(file: TextIO, name: str, array: bool) -> Records:
    """The array's elements, or else the top-level values, from a window that slides along."""
    text, at, line, decode = "", 0, 1, json.JSONDecoder().raw_decode
    mark, ending = ("[", "[]") if array else ("", "")  # due before a record, or at the end
    while True:
        gap: Any = (_ARRAY_GAP if array else _LINE_GAP).match(text, at)
        first = line + gap[0].count("\n")
        try:
            if not (gap[1] == mark if array else mark in gap[0]):
                raise json.JSONDecodeError("More follows the record", text, gap.end())
            record, end = decode(text, gap.end())
        except json.JSONDecodeError as error:
            rest, cut = text[at:], error.msg.startswith("Unterminated") or error.pos == len(text)
            done = "".join(rest.replace("\ufeff", "").split(maxsplit=2)) == ending
            if cut or done or len(text) - error.pos < 16:  # the window may have cut it
                check_limits(rest, f"{name}, line {first}")
                if more := file.read(max(_CHUNK, min(len(rest), MAX_RECORD_BYTES - len(rest)))):
                    text, at = rest + more, 0  # doubled, so that all tries cost twice the last
                    continue
            if done:
                return
            fault = f"{error.msg.removesuffix(' at')} near {text[error.pos :][:30]!r}"
            raise BadInput(
                f"{name}, line {line + text.count(chr(10), at, error.pos)}: not valid JSON "
                f"({'it is cut off' if cut else fault}); if it is plain text, name it .txt or "
                "write its prompts as JSON strings"
            ) from None
        except (ValueError, RecursionError):  # Python's own limits on digits and on depth
            check_limits(text[at:], f"{name}, line {first}")
            raise BadInput(f"{name}, line {first}: a number has thousands of digits") from None
        check_limits(text[gap.end() : end], f"{name}, line {first}")
        yield first, record
        at, line = end, line + text.count("\n", at, end)
        mark, ending = (",", "]") if array else ("\n", "")


def check_limits(record: str, where: str, containers: int = MAX_RECORD_ITEMS) -> None:
    """Refuse JSON that would be too costly to parse, without parsing it."""
    if len(record) > MAX_RECORD_BYTES:
        raise BadInput(f"{where}: longer than {MAX_RECORD_BYTES:,} characters")
    if len(record) > MAX_RECORD_ITEMS or record.count("[") + record.count("{") > MAX_NESTING:
        unquoted = "".join(record.replace("\\\\", "").replace('\\"', "").split('"')[::2])
        if sum(map(unquoted.count, ",:")) >= MAX_RECORD_ITEMS:
            raise BadInput(f"{where}: more than {MAX_RECORD_ITEMS:,} keys and values")
        if sum(map(unquoted.count, "]}")) > containers:
            raise BadInput(f"{where}: more than {containers:,} lists and objects")
        depths = accumulate(1 if m[0] in "[{" else -1 for m in re.finditer(r"[][{}]", unquoted))
        if any(depth > MAX_NESTING for depth in depths):
            raise BadInput(f"{where}: nested more than {MAX_NESTING} deep")
