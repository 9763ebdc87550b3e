"""Detecting a spreadsheet's row of totals or averages, which would otherwise be read as a request.

    id       prompt_tokens   output_tokens
    1        100             20
    2        300             40
    Total    400             60

The label may be in any language, so the rules use only the row's position and its arithmetic.
prompts.py and traces.py call `find_totals`, and refuse a table that has such a row.
"""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from paged_llama.prompts.fields import Fields

_ID_OR_TIME = re.compile(r"\d[\d .,:/+eETZ-]*")  # such as 17, 2.5 or 2024-02-01 09:00


class Row(NamedTuple):
    line: int
    label: str | None  # the first cell, or None if the first column holds an amount
    amounts: tuple[int, ...]  # the row's token counts


class Totals(NamedTuple):
    """A row that appears to hold totals."""

    line: int
    evidence: str  # why it appears so, worded for the error message

    def __str__(self) -> str:
        return f"this looks like a row of totals, as {self.evidence}"


def label_of(cells: Fields, amount_names: Collection[str]) -> str | None:
    """A row's first cell, where "Total" would stand, or None if that column holds an amount."""
    name, cell = next(iter(cells.items()))
    return None if name in amount_names else str(cell).strip()


def find_totals(rows: Sequence[Row]) -> Totals | None:
    """The row of totals or averages, or None if the table appears to have none."""
    with_id = sum(_has_id_or_time(row) for row in rows)
    if rows and with_id >= len(rows) / 2 and not _has_id_or_time(rows[-1]):
        return Totals(rows[-1].line, "it comes last, without the id or time that others begin with")

    for count in (1, 2):  # the table may end in one summary row, or in a total and an average
        body = rows[:-count]
        if body and all(_summarises(row, body) for row in rows[-count:]):
            return Totals(rows[-count].line, "it has the sums or the means of the rows above")

    # Some reports put the totals in the first row, which then always has a label.
    if rows and rows[0].label is not None and _summarises(rows[0], rows[1:]):
        return Totals(rows[0].line, "it has the sums or the means of the rows below")
    return None


def _has_id_or_time(row: Row) -> bool:
    return bool(_ID_OR_TIME.fullmatch(row.label or ""))


def _summarises(row: Row, body: Sequence[Row]) -> bool:
    """Whether the amounts of `row` are the column sums of `body`, or its rounded column means."""
    if len(body) < 2 or not any(row.amounts):
        return False
    labelled = row.label is not None
    if labelled and (_has_id_or_time(row) or any(other.label == row.label for other in body)):
        return False  # an id, or a label that other rows have too, marks an ordinary request
    columns = zip(*(other.amounts for other in body), strict=True)
    sums = tuple(sum(column) for column in columns)
    if row.amounts == sums:
        return True
    # An ordinary request can equal the mean by chance, and always does if all rows are equal.
    # So a match with the means counts only for a labelled row, among rows that differ.
    if not labelled or all(other.amounts == row.amounts for other in body):
        return False
    pairs = zip(row.amounts, sums, strict=True)
    return all(abs(amount - total / len(body)) <= 0.5 for amount, total in pairs)
