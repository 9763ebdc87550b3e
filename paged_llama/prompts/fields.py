"""What all the formats share: a record, and how its names and numbers may be spelled."""

import re
import reprlib
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from paged_llama.base import limits
from paged_llama.base.errors import BadInput

Fields = dict[str, object]

_SCIENTIFIC = re.compile(r"\d([.,]\d{1,20})?[eE]\+?0?\d")  # 1.491e+03, as NumPy saves it
_THREE_DIGITS_AFTER_A_MARK = re.compile(r"\d{1,3}(?P<mark>[.,])\d{3}")  # 1.491, or 1,491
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
# Spreadsheets separate cells with semicolons in countries where the comma is the decimal mark.
_THOUSANDS_MARK_BY_DELIMITER = {",": ",", ";": "."}


class Record(NamedTuple):
    line: int  # where it starts in its file
    value: object  # a JSON value, a table's row as a dict, or a line of plain text


@lru_cache(1024)
def field_name(key: str) -> str:
    """'Prompt Tokens' and 'prompt-tokens' both name the field prompt_tokens."""
    return "_".join(re.findall(r"\w+", key.lower()))


def fields_of(value: object) -> Fields:
    """An object's fields under their plain names. Anything but an object has none."""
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
    """Drop the spaces around a text, unless it is over-long and so must be refused as it is."""
    return text if len(text) > limits.MAX_PROMPT_CHARS else text.strip()


def whole_number(text: str, delimiter: str | None) -> int | None:
    """The whole number in a cell, or None if it has none or can be read in two ways."""
    if _SCIENTIFIC.fullmatch(text):
        value = float(text.replace(",", "."))
        return int(value) if value.is_integer() else None
    doubtful = _THREE_DIGITS_AFTER_A_MARK.fullmatch(text)
    if doubtful and doubtful["mark"] != _THOUSANDS_MARK_BY_DELIMITER.get(delimiter or ""):
        return None
    match = _WHOLE_NUMBER.fullmatch(text)
    return int(re.sub(r"\D", "", match["digits"])) if match else None


def wrong_value(rule: str, value: object) -> BadInput:
    return BadInput(f"{rule}, not {reprlib.repr(value)}")
