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


class Totals(NamedTuple):
    line: int
    evidence: str

    def __str__(self) -> str:
        return f"this looks like a row of totals, as {self.evidence}"


def label_of(cells: Fields, amount_names: Collection[str]) -> str | None:
    """A row's first cell, where "Total" would stand, or None if that column holds an amount."""
    name, cell = next(iter(cells.items()))
    return None if name in amount_names else str(cell).strip()


def find_totals(rows: Sequence[Row]) -> Totals | None:
    """The row that stands out by its place or by its arithmetic, if there is one."""
    numbered = sum(_is_numbered(row) for row in rows)
    if numbered and numbered >= len(rows) / 2 and not _is_numbered(rows[-1]):
        return Totals(rows[-1].line, "it comes last, without the id or time that others begin with")

    for count in (1, 2):  # a total may have an average below it
        body = rows[:-count]
        if body and all(_summarises(row, body) for row in rows[-count:]):
            return Totals(rows[-count].line, "it has the sums or the means of the rows above")

    # Some reports put their totals first, and then they always label them.
    if rows and rows[0].label is not None and _summarises(rows[0], rows[1:]):
        return Totals(rows[0].line, "it has the sums or the means of the rows below")
    return None


def _is_numbered(row: Row) -> bool:
    return bool(_ID_OR_TIME.fullmatch(row.label or ""))


def _summarises(row: Row, body: Sequence[Row]) -> bool:
    if len(body) < 2 or not any(row.amounts):
        return False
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
