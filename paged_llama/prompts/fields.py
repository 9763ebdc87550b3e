"""Helpers that every format uses: the `Record` type, field names, and whole numbers in cells.

A *field* is a key of a JSON object or a column of a table. Names are normalised with `field_name`,
so that the rest of the package can compare them with lower-case constants.
"""

import re
import reprlib
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from paged_llama.base import limits
from paged_llama.base.errors import BadInput

Fields = dict[str, object]  # a record's values, by normalised field name

_SCIENTIFIC = re.compile(r"\d([.,]\d{1,20})?[eE]\+?0?\d")  # 1.491e+03, as NumPy saves it
_DECIMAL_OR_THOUSANDS = re.compile(r"\d{1,3}(?P<mark>[.,])\d{3}")  # 1.491, or 1,491
_WHOLE_NUMBER = re.compile(
    r"""
    \+?
    (?P<digits>
        \d{1,12}                                                          # 1491
      | [1-9]\d{0,2} (?P<mark>[,.'’\s]) \d{3} (?:(?P=mark)\d{3}){0,2}     # 1,491 or 1 491
    )
    (?:[.,]0+)?                                                           # .00
    """,
    re.VERBOSE,
)
# A table's delimiter reveals its locale. Spreadsheets separate cells with semicolons where the
# comma is the decimal mark, and there the point separates thousands.
_THOUSANDS_MARK_BY_DELIMITER = {",": ",", ";": "."}


class Record(NamedTuple):
    line: int  # the line of the file on which the record starts, counted from 1
    value: object  # a JSON value, a table's row as a dict, or a line of plain text


@lru_cache(1024)
def field_name(key: str) -> str:
    """'Prompt Tokens' and 'prompt-tokens' both name the field prompt_tokens."""
    return "_".join(re.findall(r"\w+", key.lower()))


def fields_of(value: object) -> Fields:
    """A mapping's items under their normalised names, or {} if `value` is not a mapping."""
    if not isinstance(value, Mapping):
        return {}
    fields: Fields = {}
    for key, item in value.items():
        is_array = hasattr(item, "tolist")  # from Python, token ids may come as a NumPy array
        fields[field_name(str(key))] = item.tolist() if is_array else item
    return fields


def is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str | list | tuple | dict) and not value)


def trim(text: str) -> str:
    """Strip whitespace. An over-long text is left alone, so that the length check refuses it."""
    return text if len(text) > limits.MAX_PROMPT_CHARS else text.strip()


def whole_number(text: str, delimiter: str | None) -> int | None:
    """Parse a cell as a whole number. Returns None if the cell is not one, or is ambiguous.

    "1,491" may mean 1491 or 1.491. It is accepted only if the table's `delimiter` shows that the
    mark separates thousands. `delimiter` is None for a file that is not a table.
    """
    if _SCIENTIFIC.fullmatch(text):
        value = float(text.replace(",", "."))
        return int(value) if value.is_integer() else None
    ambiguous = _DECIMAL_OR_THOUSANDS.fullmatch(text)
    if ambiguous and ambiguous["mark"] != _THOUSANDS_MARK_BY_DELIMITER.get(delimiter or ""):
        return None
    match = _WHOLE_NUMBER.fullmatch(text)
    return int(re.sub(r"\D", "", match["digits"])) if match else None


def wrong_value(rule: str, value: object) -> BadInput:
    """An error that states a rule and quotes, shortened, the value that breaks the rule."""
    return BadInput(f"{rule}, not {reprlib.repr(value)}")
