"""Tables, as spreadsheets and programs save them: finding the header, and reading the rows."""

import csv
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from paged_llama.base import limits
from paged_llama.base.errors import BadInput
from paged_llama.prompts.fields import Record, field_name
from paged_llama.prompts.files import TextFile, refuse_markup

DELIMITERS = ",;\t|"
ONE_COLUMN = "\x1f"  # a delimiter that no text has, so that a lone column's commas stay text
DELIMITER_HINT = "sep="  # a first line such as `sep=;` tells Excel the delimiter


@dataclass(frozen=True)
class Header:
    lines_above: int
    delimiter: str
    cells: Sequence[str]
    in_file: bool = True  # False if the file has no header, and `cells` stand in for one


def delimiter_of(line: str, delimiters: str = DELIMITERS) -> str:
    """The delimiter that is most frequent in a line."""
    return max(ONE_COLUMN + delimiters, key=line.count)


def split_cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def find_header(
    lines: Sequence[str], names: Collection[str], delimiters: str = DELIMITERS
) -> Header | None:
    """The first line that has one of these names as a cell, and only titles above it."""
    for number, line in enumerate(lines):
        delimiter = delimiter_of(line, delimiters)
        cells = split_cells(line, delimiter)
        known = [cell for cell in cells if field_name(cell) in names]
        if not known:
            continue
        # A row of data could have the word "text" in one cell, but hardly two such names.
        if len(known) >= 2 or all(_is_title(above, cells, delimiter) for above in lines[:number]):
            return Header(number, delimiter, cells)
    return None


def _is_title(line: str, header: list[str], delimiter: str) -> bool:
    """A title is a comment, or fills one cell, or fills fewer cells than the header has."""
    filled = [cell for cell in split_cells(line, delimiter) if cell]
    return line.startswith("#") or len(filled) <= 1 or len(filled) < len(header)


def first_row_as_header(lines: Sequence[str], default_columns: Sequence[str]) -> Header:
    """For a table without a name that we know. If it begins with a number, it has no header."""
    for number, line in enumerate(lines):
        if not field_name(line) or line.lower().startswith((DELIMITER_HINT, "# ")):
            continue
        # Where there is another delimiter, the commas are inside numbers.
        delimiter = delimiter_of(line, ";\t|")
        if delimiter == ONE_COLUMN:
            delimiter = ","
        if default_columns and field_name(line)[0].isdigit():
            return Header(number, delimiter, default_columns, in_file=False)
        return Header(number, delimiter, split_cells(line, delimiter))
    return Header(0, ",", default_columns, in_file=False)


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
            next(reader)
            line = skipped + reader.line_num + 1
        for row in reader:
            yield line, row
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise file.error(line, f"{error}; check the row and its quotes") from None
