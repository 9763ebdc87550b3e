"""Traces: the prompt length, answer length and arrival time of each request."""

import heapq
import random
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timezone
from itertools import accumulate, chain, count, islice
from pathlib import Path
from typing import Any, NamedTuple

from paged_llama.base.errors import BadInput
from paged_llama.base.limits import MAX_SEQUENCES
from paged_llama.base.terminal import note
from paged_llama.prompts.records import field_name, open_records, whole_number

SHAREGPT = Path(__file__).parents[1] / "data" / "sharegpt-lengths.csv"
COLUMNS = ("prompt_tokens", "output_tokens")
_NAMES = [
    COLUMNS,
    ("prompt_len", "output_len"),  # vLLM
    ("contexttokens", "generatedtokens"),  # Azure
    ("context_tokens", "generated_tokens"),
    ("request_tokens", "response_tokens"),  # BurstGPT
    ("input_length", "output_length"),  # Mooncake
    ("input_tokens", "completion_tokens"),
]
TIME_UNITS = {
    "seconds": 1.0,
    "milliseconds": 1e-3,
    "microseconds": 1e-6,
    "nanoseconds": 1e-9,
    "days": 86_400.0,
}
_DAYS = 36_526, 54_789  # how a spreadsheet numbers the first days of 2000 and of 2050


class Arrival(NamedTuple):
    prompt: int
    answer: int
    seconds: float | None  # since the first request


def read_lengths(path: str | None = None) -> list[tuple[int, int]]:
    """(prompt tokens, answer tokens) for each row. With no path, those of 2,000 ShareGPT chats."""
    return [(request.prompt, request.answer) for request in read_trace(path)]


def read_trace(
    path: str | None = None,
    *,
    with_times: bool = False,
    time_unit: str | None = None,
    sample: int = 2000,
) -> list[Arrival]:
    """A trace's requests in the file's order, or `sample` of them if it is too long to use whole.

    Pass `with_times` if the times matter, since a random sample would thin out the bursts.
    """
    path, names = str(SHAREGPT) if path is None else path, list(chain(*_NAMES))
    with open_records(path, names, table=True, columns=COLUMNS) as (name, records, _, delimiter):
        rows = _sample(records, name, sample, with_times)
    requests = []
    for line, record in rows:
        items = record.items() if isinstance(record, dict) else ()
        row = {field_name(key): str(value).strip() for key, value in items}
        try:
            if next(iter(row.values()), "").lower() in ("total", "sum"):
                raise ValueError("a row of totals is not a request; remove it")
            prompt, answer = (_length(row, keys, delimiter) for keys in zip(*_NAMES, strict=True))
            requests.append(Arrival(prompt, answer, _seconds(row, delimiter, with_times)))
        except ValueError as error:
            raise BadInput(f"{name}, line {line}: {error}") from None
    served = [request for request in requests if request.prompt and request.answer]
    if not served:
        raise BadInput(f"{name} has no rows with {' and '.join(COLUMNS)} of at least 1")
    if failed := len(requests) - len(served):
        note(f"{name}: skipped {failed:,} failed request{'s' * (failed > 1)} with a length of 0")
    times: list[Any] = [request.seconds for request in served]
    first = None if None in times else min(times)
    if with_times and first is not None and "input_length" in row:
        note(f"{name}: its times are read as milliseconds, as in Mooncake's traces")
    dated = first and _DAYS[0] <= first <= max(times) < _DAYS[1] and any(t % 1 for t in times)
    if with_times and delimiter and dated:
        ways = "save them as dates such as 2024-02-01 09:00:00, or as seconds from 0"
        raise BadInput(f"{name}: times such as {first} may be a spreadsheet's days; {ways}")
    since = [None if first is None else round(time - first, 6) for time in times]
    return [r._replace(seconds=seconds) for r, seconds in zip(served, since, strict=True)]


def _sample(rows: Iterator[Any], name: str, size: int, with_times: bool) -> list[Any]:
    head = list(islice(rows, MAX_SEQUENCES + 1))
    if len(head) <= MAX_SEQUENCES:
        return head
    if with_times:
        note(f"{name} has over {MAX_SEQUENCES:,} rows: using the first {size:,}, with their times")
        return head[:size]
    draw, total = random.Random(0).random, count()
    chosen = heapq.nsmallest(size, ((draw(), next(total), row) for row in chain(head, rows)))
    note(f"{name} has {next(total):,} rows: using a random sample of {size:,}, the same each time")
    return [row for _, _, row in sorted(chosen, key=lambda drawn: drawn[1])]


def _length(row: dict[str, str], keys: tuple[str, ...], delimiter: str) -> int:
    """The number under one of `keys`, unless it has a fraction or can be read in two ways."""
    if (key := next((key for key in keys if key in row), None)) is None:
        raise ValueError(f"none of the fields {str(list(row))[:300]} is {', '.join(keys)}")
    if (length := whole_number(row[key], delimiter)) is None:
        raise ValueError(f"{key} must be a whole number, such as 1500, not {row[key][:40]!r}")
    return length


def _seconds(row: dict[str, str], delimiter: str, needed: bool) -> float | None:
    cell = row.get("timestamp", row.get("arrival_time"))
    text = (cell or "").replace(",", ".") if delimiter == ";" else cell or ""
    if re.fullmatch(r"\d{1,14}(\.\d+)?([eE][-+][01]\d)?", text):
        return float(text) / (1000 if "input_length" in row or float(text) > 1e11 else 1)
    # Python 3.10 takes neither a Z nor Azure's seven decimals.
    text = re.sub(r"(?<=\.)\d+", lambda digits: digits[0].ljust(6, "0")[:6], text)
    with suppress(ValueError):
        moment = datetime.fromisoformat(text.replace("Z", "+00:00").replace("/", "-"))
        return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()
    if needed and cell is not None:
        raise ValueError(f"a time must be like 2.5 or 2024-02-01 09:00:00, not {cell[:40]!r}")
    return None


def poisson(count: int, rate: float, seed: int) -> list[float]:
    """Arrival times. One seed gives the same pattern at every rate, only faster or slower."""
    stream = random.Random(seed)
    return list(accumulate(stream.expovariate(rate) for _ in range(count)))
