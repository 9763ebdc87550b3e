"""The arrival times in a trace: dates, or numbers whose unit the format or the user gives."""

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
    kind: str  # times of different kinds count from different moments, and cannot be compared


def read_time(row: Fields, delimiter: str | None, unit: str | None) -> Time:
    """The time of a request. `unit` is the user's word on what a number counts."""
    keys = [key for key in TIME_FIELDS if key in row]
    if not keys:
        raise BadInput("--trace-times needs a timestamp or an arrival_time in every row")
    text = str(row[keys[0]]).strip()
    number = _number(text, delimiter)
    if number is None:
        return _date(text)
    unit = unit or _unit_of_format(row)
    if unit is None:
        cause = f"the time {text[:40]} has no unit"
        ways = f"give --time-unit ({', '.join(TIME_UNITS)}), or write dates as 2024-02-01 09:00:00"
        raise BadInput(f"{cause}; {ways}")
    return Time(number * TIME_UNITS[unit], "a number")


def _unit_of_format(row: Fields) -> str | None:
    if "request_tokens" in row:  # BurstGPT
        return "seconds"
    if "input_length" in row and "hash_ids" in row:  # Mooncake
        return "milliseconds"
    return None


def _number(text: str, delimiter: str | None) -> float | None:
    if delimiter == ";":  # such a table comes from a country with a decimal comma
        if _THOUSANDS_OR_DECIMALS.fullmatch(text):
            raise BadInput(f"the time {text} can be read in two ways; write it without a point")
        text = text.replace(",", ".")
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _date(text: str) -> Time:
    """Only dates with the year first are read, since 01/02/2024 is another day in each country."""
    try:
        moment = isoparse(text.replace("/", "-").replace(" +", "+").replace(" -", "-"))
    except (ValueError, OverflowError):
        raise wrong_value("a time must be like 2.5 or 2024-02-01 09:00:00", text) from None
    if moment.tzinfo:
        return Time(moment.timestamp(), "a date with a time zone")
    return Time(moment.replace(tzinfo=timezone.utc).timestamp(), "a date without a time zone")
