"""Parsing the arrival time in one row of a trace, for traces.py.

A time is either a date or a plain number. A number's unit comes from --time-unit or, for the
public traces that we recognise by their columns, from the trace's format. It is never guessed.
"""

import math
import re
from datetime import timezone
from typing import NamedTuple

from dateutil.parser import isoparse

from paged_llama.base.errors import BadInput
from paged_llama.prompts.fields import Fields, wrong_value

TIME_FIELDS = ("timestamp", "arrival_time")
TIME_UNITS = {  # in seconds
    "seconds": 1.0,
    "milliseconds": 1e-3,
    "microseconds": 1e-6,
    "nanoseconds": 1e-9,
    "days": 86_400.0,  # as spreadsheets count
}
_THOUSANDS_OR_DECIMALS = re.compile(r"[1-9]\d{0,2}\.\d{3}")  # such as 12.345


class Time(NamedTuple):
    seconds: float
    # A number, or a date with or without a time zone, worded for an error message. Each kind
    # counts from a different origin, so a trace must not mix kinds.
    kind: str


def read_time(row: Fields, delimiter: str | None, unit: str | None) -> Time:
    """A request's arrival time. `unit` is the value of --time-unit, if the user gave one."""
    keys = [key for key in TIME_FIELDS if key in row]
    if not keys:
        raise BadInput("--trace-times needs a timestamp or an arrival_time in every row")
    text = str(row[keys[0]]).strip()
    number = _parse_number(text, delimiter)
    if number is None:
        return _parse_date(text)
    unit = unit or _unit_of_known_trace(row)
    if unit is None:
        cause = f"the time {text[:40]} has no unit"
        advice = (
            f"give --time-unit ({', '.join(TIME_UNITS)}), or write dates as 2024-02-01 09:00:00"
        )
        raise BadInput(f"{cause}; {advice}")
    return Time(number * TIME_UNITS[unit], "a number")


def _unit_of_known_trace(row: Fields) -> str | None:
    if "request_tokens" in row:  # BurstGPT
        return "seconds"
    if "input_length" in row and "hash_ids" in row:  # Mooncake
        return "milliseconds"
    return None


def _parse_number(text: str, delimiter: str | None) -> float | None:
    """The text as a finite number, or None if it is not one."""
    if delimiter == ";":  # spreadsheets use semicolons where the comma is the decimal mark
        if _THOUSANDS_OR_DECIMALS.fullmatch(text):
            raise BadInput(f"the time {text} can be read in two ways; write it without a point")
        text = text.replace(",", ".")
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _parse_date(text: str) -> Time:
    """Parse a date that has the year first. 01/02/2024 is refused: it may be in either month."""
    # ISO 8601 has no slashes, and no space before the time zone's offset.
    iso_text = text.replace("/", "-").replace(" +", "+").replace(" -", "-")
    try:
        moment = isoparse(iso_text)
    except (ValueError, OverflowError):
        raise wrong_value("a time must be like 2.5 or 2024-02-01 09:00:00", text) from None
    if moment.tzinfo:
        return Time(moment.timestamp(), "a date with a time zone")
    return Time(moment.replace(tzinfo=timezone.utc).timestamp(), "a date without a time zone")
