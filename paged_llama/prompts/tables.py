"""Reading CSV and TSV tables: finding the header and the delimiter, and then the rows.

A spreadsheet may save a title above the header, and its delimiter depends on the locale. So
formats.py first calls `find_header`, which searches for a line with a known column name, and
falls back on `first_row_as_header`. `read_rows` then runs Python's `csv` on the rest.
"""

import csv
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from paged_llama.base import limits
from paged_llama.base.errors import BadInput
from paged_llama.prompts.fields import Record, field_name
from paged_llama.prompts.files import TextFile, refuse_markup

DELIMITERS = ",;\t|"
# For a table of one column. Text never contains this character, so a row is not split at commas.
NO_DELIMITER = "\x1f"
DELIMITER_HINT = "sep="  # a first line such as `sep=;` tells Excel the delimiter


@dataclass(frozen=True)
class Header:
    lines_above: int
    delimiter: str
    cells: Sequence[str]  # the column names
    in_file: bool = True  # False if the file has no header, and `cells` are default names


def delimiter_of(line: str, delimiters: str = DELIMITERS) -> str:
    """The most frequent of the delimiters in a line, or NO_DELIMITER if the line has none."""
    return max(NO_DELIMITER + delimiters, key=line.count)


def split_cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def find_header(
    lines: Sequence[str], names: Collection[str], delimiters: str = DELIMITERS
) -> Header | None:
    """The first line that has one of `names` as a cell, and is not a row of data."""
    for index, line in enumerate(lines):
        delimiter = delimiter_of(line, delimiters)
        cells = split_cells(line, delimiter)
        known = [cell for cell in cells if field_name(cell) in names]
        if not known:
            continue
        # A row of data may happen to have one such cell, like "text". So a line with only one
        # known name counts as the header only if every line above it is a title.
        if len(known) >= 2 or all(_is_title(above, cells, delimiter) for above in lines[:index]):
            return Header(index, delimiter, cells)
    return None


def _is_title(line: str, header: list[str], delimiter: str) -> bool:
    """A title is a comment, or fills one cell, or fills fewer cells than the header has."""
    filled = [cell for cell in split_cells(line, delimiter) if cell]
    return line.startswith("#") or len(filled) <= 1 or len(filled) < len(header)


def first_row_as_header(lines: Sequence[str], default_columns: Sequence[str]) -> Header:
    """Take the first row as the header of a table in which `find_header` found no known name.

    If that row begins with a digit, it is data, and `default_columns` name the columns.
    """
    for index, line in enumerate(lines):
        words = field_name(line)  # the line without its punctuation
        if not words or line.lower().startswith((DELIMITER_HINT, "# ")):
            continue
        # Prefer any other delimiter to the comma, which may be inside a number: 1,491;2,000.
        delimiter = delimiter_of(line, ";\t|")
        if delimiter == NO_DELIMITER:
            delimiter = ","
        if default_columns and words[0].isdigit():
            return Header(index, delimiter, default_columns, in_file=False)
        return Header(index, delimiter, split_cells(line, delimiter))
    return Header(lines_above=0, delimiter=",", cells=default_columns, in_file=False)


def read_rows(file: TextFile, header: Header, names: Collection[str]) -> Iterator[Record]:
    """The rows below the header, as dicts. Empty rows and repeats of the header are skipped."""
    keys = [field_name(cell) for cell in header.cells]
    for name in names:
        if keys.count(name) > 1:
            raise BadInput(f"{file.name} has two columns named {name}; remove one")
    for line, row in _numbered_rows(file, header):
        text = " ".join(row).strip()
        if not text or row == header.cells:
            continue
        refuse_markup(file, line, text)
        # Missing cells count as empty. Extra cells are allowed only if they are empty.
        if len(row) < len(keys):
            row += [""] * (len(keys) - len(row))
        elif len(row) > len(keys) and "".join(row[len(keys) :]).strip():
            counts = f"expected {len(keys)} cells, found {len(row)}"
            raise file.error(line, f"{counts}; put a cell in quotes if it has the delimiter in it")
        yield Record(line, dict(zip(keys, row, strict=False)))


def _numbered_rows(file: TextFile, header: Header) -> Iterator[tuple[int, list[str]]]:
    """Each row below the header, with the line that it starts on. A cell may span lines."""
    csv.field_size_limit(limits.MAX_RECORD_BYTES)
    skipped = header.lines_above
    lines = islice(file.lines(), skipped, None)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    line = skipped + 1
    try:
        if header.in_file:
            next(reader)  # skip the header
            line = skipped + reader.line_num + 1
        for row in reader:
            yield line, row
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise file.error(line, f"{error}; check the row and its quotes") from None
