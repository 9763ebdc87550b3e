"""Recognising the row of totals or averages that a spreadsheet may have, in any language."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from paged_llama.prompts.fields import Fields

_ID_OR_TIME = re.compile(r"\d[\d .,:/+eETZ-]*")  # such as 17, 2.5 or 2024-02-01 09:00


class Row(NamedTuple):
    line: int
    label: str | None  # see label_of
    amounts: tuple[int, ...]  # its numbers of tokens


def label_of(cells: Fields, amount_names: Collection[str]) -> str | None:
    """A row's first cell, where "Total" would stand, or None if that column holds an amount."""
    name, cell = next(iter(cells.items()))
    return None if name in amount_names else str(cell).strip()


def find_totals(rows: Sequence[Row]) -> Row | None:
    """The row that stands out by its place or by its arithmetic, if there is one."""
    return _unnumbered_end(rows) or _summary_at_the_end(rows)


def _is_numbered(row: Row) -> bool:
    return bool(_ID_OR_TIME.fullmatch(row.label or ""))


def _unnumbered_end(rows: Sequence[Row]) -> Row | None:
    """A first or last row without an id or a time, in a table where most rows begin with one."""
    numbered = sum(_is_numbered(row) for row in rows)
    if numbered == 0 or numbered < len(rows) / 2:
        return None
    for row in (rows[-1], rows[0]):
        if not _is_numbered(row):
            return row
    return None


def _summary_at_the_end(rows: Sequence[Row]) -> Row | None:
    """A last row that sums up the others, or two such rows: a total and an average."""
    for count in (1, 2):
        body = rows[:-count]
        if len(body) >= 2 and all(_summarises(row, body) for row in rows[-count:]):
            return rows[-count]
    return None


def _summarises(row: Row, body: Sequence[Row]) -> bool:
    labelled = row.label is not None
    if labelled and (_is_numbered(row) or any(other.label == row.label for other in body)):
        return False  # it begins as a request does, with an id or with a name that recurs
    sums = tuple(map(sum, zip(*(other.amounts for other in body), strict=True)))
    if row.amounts == sums:
        return True
    # Many a request is of average length, and where all are alike, every one is.
    if not labelled or all(other.amounts == row.amounts for other in body):
        return False
    pairs = zip(row.amounts, sums, strict=True)
    return all(abs(amount - total / len(body)) <= 0.5 for amount, total in pairs)
