"""Detecting a file's format, and splitting the file into records.

prompts.py and traces.py call `open_records`. The suffix decides between JSON (json_values.py) and
a table (tables.py). A .txt file or a pipe may hold either, or plain text with one prompt a line,
so its first lines decide. An ambiguous file is refused, because a wrong guess would silently send
a header or half a record to the model.
"""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import PurePath

from paged_llama.base.errors import BadInput
from paged_llama.base.terminal import note
from paged_llama.prompts import tables
from paged_llama.prompts.fields import Record, fields_of, trim
from paged_llama.prompts.files import TextFile, open_text, refuse_markup
from paged_llama.prompts.json_values import JSON_OPENING, read_json

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv")
SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".txt")

HEADER_LINES = 100  # how many lines are searched for a table's header
# The search is stricter in a file that may be plain text, where a prompt could pass for a header.
HEADER_LINES_IN_TEXT = 5
DELIMITERS_IN_TEXT = ",;\t"

_JSON_STRING = re.compile(r'"(\\.|[^"\\])*"')
_JSON_LINE = re.compile(r"""[\[{]|\{\s*["'].*\},?""")  # a lone bracket, or a whole object
_PROSE = re.compile(r"[,;] |[.?!]$")  # a space after a comma, or a sentence's end
_SNAKE_CASE = re.compile(r"[a-z]+(_[a-z]+)+")  # such as max_tokens
_LIST_OF_IDENTIFIERS = re.compile(
    r"[a-z_ ]+([,;][a-z_][a-z_\d ]*)+", re.IGNORECASE
)  # such as id,title

_HOW_TO_SEND_TEXT = 'write each prompt as {"prompt": "..."} in a .jsonl file'


@dataclass(frozen=True)
class Expected:
    """What the caller is looking for in a file."""

    names: Collection[str]  # the field names by which a header or a record is recognised
    may_be_text: bool  # whether plain text, with one record a line, is acceptable
    default_columns: Sequence[str] = ()  # the column names for a table that has no header


@dataclass(frozen=True)
class Source:
    """An open file, and an iterator over its records."""

    file: TextFile
    records: Iterator[Record]
    delimiter: str | None = None  # None unless the file is a table


@contextmanager
def open_records(path: str, expected: Expected) -> Iterator[Source]:
    """Open a file, or standard input for "-". The records are parsed lazily."""
    suffix = PurePath(path.lower().removesuffix(".gz")).suffix
    with open_text(path) as file:
        if suffix in JSON_SUFFIXES:
            yield _as_json(file, expected)
        elif suffix in TABLE_SUFFIXES:
            yield _as_table(file, expected)
        elif suffix in (".txt", ""):  # a pipe has no suffix
            yield _detect_format(file, expected)
        else:
            known = ", ".join(SUFFIXES)
            raise BadInput(f"{path}: {suffix} files are not read; save it as one of {known}")


def _detect_format(file: TextFile, expected: Expected) -> Source:
    """Choose the format of a .txt file or a pipe from its first lines."""
    if JSON_OPENING.match(file.preview):
        return _as_json(file, expected)
    if not expected.may_be_text:
        return _as_table(file, expected)
    header = _header_in_text(file, expected.names)
    if header:
        return _as_table(file, expected, header)
    if _is_json_strings(file.preview):
        return _as_json(file, expected)
    return Source(file, _text_lines(file))


def _header_in_text(file: TextFile, names: Collection[str]) -> tables.Header | None:
    """The header if the file is a table, or None if it is plain text. Raises if that is unclear."""
    lines = file.preview.split("\n")
    header = tables.find_header(lines[:HEADER_LINES_IN_TEXT], names, DELIMITERS_IN_TEXT)
    if header is None:
        _refuse_unknown_columns(file, lines)
        return None

    # This line has a known field name as a cell, but a prompt can too: "Shorten this, text".
    line = lines[header.lines_above]
    refuse_markup(file, header.lines_above + 1, line.strip())  # "```text" would pass for a header
    has_title = any(above.strip() for above in lines[: header.lines_above])
    like_prose = _PROSE.search(line) and not any(map(_SNAKE_CASE.fullmatch, header.cells))
    if not has_title and not like_prose:
        return header
    # The line is doubtful. It can only be a header if the next row has as many cells.
    if not _next_row_has_same_width(lines, header.lines_above):
        return None
    if len(header.cells) > 1 and not like_prose:
        return header
    cause = f"{line[:60]!r} may be a table's header or a prompt"
    advice = f"name the file .csv if it is a table, or else {_HOW_TO_SEND_TEXT}"
    raise file.error(header.lines_above + 1, f"{cause}; {advice}")


def _refuse_unknown_columns(file: TextFile, lines: list[str]) -> None:
    """Refuse a file that looks like a table, but has no column name that we know."""
    like_columns = "\t" in lines[0].strip() or _LIST_OF_IDENTIFIERS.fullmatch(lines[0])
    if like_columns and _next_row_has_same_width(lines, 0):
        cause = f"{lines[0][:60]!r} may be a header or a row, but has no name that we know"
        advice = f"choose a column with --prompt-field, or {_HOW_TO_SEND_TEXT}"
        raise file.error(1, f"{cause}; {advice}")


def _next_row_has_same_width(lines: list[str], index: int) -> bool:
    """Whether lines[index] and the next non-empty row have the same number of cells."""
    delimiter = tables.delimiter_of(lines[index], DELIMITERS_IN_TEXT)
    rows = csv.reader(lines[index:], delimiter=delimiter, skipinitialspace=True)
    widths = [len(row) for row in islice(filter(None, rows), 2)]
    return len(widths) == 2 and widths[0] == widths[1]


def _is_json_strings(preview: str) -> bool:
    """Whether the file has one JSON string a line, as `jq .prompt` writes."""
    lines = [line.strip() for line in preview.split("\n") if line.strip()]
    if not lines or not _JSON_STRING.fullmatch(lines[0]):
        return False
    return all(line.startswith('"') for line in lines)


def _text_lines(file: TextFile) -> Iterator[Record]:
    for number, line in enumerate(file.lines(), 1):
        text = trim(line.removesuffix("\n"))
        if not text:
            continue
        refuse_markup(file, number, text)
        if _JSON_LINE.fullmatch(text):
            advice = f"remove what stands above it, or {_HOW_TO_SEND_TEXT}"
            raise file.error(number, f"this is JSON, in a file that began as plain text; {advice}")
        yield Record(number, text)


def _as_table(file: TextFile, expected: Expected, header: tables.Header | None = None) -> Source:
    lines = file.preview.split("\n")[:HEADER_LINES]
    header = header or tables.find_header(lines, expected.names)
    if header is None:
        header = tables.first_row_as_header(lines, expected.default_columns)
    elif header.lines_above and not lines[0].lower().startswith(tables.DELIMITER_HINT):
        line = header.lines_above + 1
        note(f"{file.name}: line {line} is the header, so what stands above it is skipped")
    return Source(file, tables.read_rows(file, header, expected.names), header.delimiter)


def _as_json(file: TextFile, expected: Expected) -> Source:
    records = read_json(file)
    if not file.preview.lstrip().startswith("{"):
        return Source(file, records)
    # The file is JSON Lines if a second value follows the first object.
    first_two = list(islice(records, 2))
    if len(first_two) == 1:
        return Source(file, iter(_unwrap(first_two[0], file, expected.names)))
    return Source(file, chain(first_two, records))


def _unwrap(only: Record, file: TextFile, names: Collection[str]) -> list[Record]:
    """A file's only object may be a record, or may hold the records: {"examples": [...]}."""
    fields = fields_of(only.value)
    if any(name in fields for name in names):
        return [only]
    lists = {
        key: value
        for key, value in fields.items()
        if isinstance(value, list) and _holds_records(key, value, names)
    }
    if not lists:
        return [only]
    if len(lists) > 1:
        first = next(iter(lists))
        cause = f"{' and '.join(lists)} each hold records"
        raise file.error(only.line, f"{cause}; save one list alone, as `jq .{first}` does")
    key, values = lists.popitem()
    note(f"{file.name}: reading the records under {key}")
    return [Record(only.line, value) for value in values]


def _holds_records(key: str, values: list[object], names: Collection[str]) -> bool:
    """Whether the key is a known name's plural, or the list's first item has a known field."""
    if key.removesuffix("s") in names:
        return True
    return bool(values) and any(name in fields_of(values[0]) for name in names)
