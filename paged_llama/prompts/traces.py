"""Reading traces. A *trace* lists each request's prompt length, answer length and arrival time.

A trace has no text, so it serves the simulator and the benchmarks, which need only the lengths.
`read_trace` reads a table or JSON (see formats.py), and `poisson` makes up arrival times for a
trace that has none. docs/prompts.md lists the formats.
"""

import heapq
import random
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, count, islice
from pathlib import Path
from typing import NamedTuple

from paged_llama.base import limits
from paged_llama.base.errors import BadInput
from paged_llama.base.terminal import note
from paged_llama.base.units import counted
from paged_llama.prompts import totals
from paged_llama.prompts.fields import Fields, Record, fields_of, whole_number, wrong_value
from paged_llama.prompts.formats import Expected, Source, open_records
from paged_llama.prompts.times import TIME_UNITS, Time, read_time

__all__ = ["TIME_UNITS", "Arrival", "poisson", "read_lengths", "read_trace"]

SHAREGPT = Path(__file__).parents[1] / "data" / "sharegpt-lengths.csv"
COLUMNS = ("prompt_tokens", "output_tokens")
# What each format calls its two columns: (the prompt's length, the answer's length).
_COLUMN_PAIRS = (
    COLUMNS,
    ("prompt_len", "output_len"),  # vLLM
    ("contexttokens", "generatedtokens"),  # Azure
    ("context_tokens", "generated_tokens"),
    ("request_tokens", "response_tokens"),  # BurstGPT
    ("input_length", "output_length"),  # Mooncake
    ("input_tokens", "completion_tokens"),  # the logs of APIs
)
PROMPT_LENGTH_FIELDS = tuple(prompt for prompt, _ in _COLUMN_PAIRS)
ANSWER_LENGTH_FIELDS = tuple(answer for _, answer in _COLUMN_PAIRS)
LENGTH_FIELDS = PROMPT_LENGTH_FIELDS + ANSWER_LENGTH_FIELDS


class Arrival(NamedTuple):
    """One request of a trace."""

    prompt: int  # length in tokens
    answer: int  # length in tokens
    seconds: float | None  # since the earliest request, or None if times were not asked for


class _Row(NamedTuple):
    """A request whose lengths are parsed. Its time and its label are still in `fields`."""

    line: int
    fields: Fields
    prompt: int
    answer: int


def poisson(count: int, rate: float, seed: int) -> list[float]:
    """Arrival times in seconds, from a Poisson process with `rate` requests per second.

    A seed gives the same pattern at every rate, only stretched or compressed.
    """
    stream = random.Random(seed)
    return list(accumulate(stream.expovariate(rate) for _ in range(count)))


def read_lengths(path: str | None = None) -> list[tuple[int, int]]:
    """(prompt tokens, answer tokens) for each row. The default trace is 2,000 ShareGPT chats."""
    return [(request.prompt, request.answer) for request in read_trace(path)]


def read_trace(
    path: str | None = None,
    *,
    with_times: bool = False,
    time_unit: str | None = None,
    sample: int = 2000,
) -> list[Arrival]:
    """A trace's requests in the file's order. A very long trace is cut down to `sample` requests.

    Arrival times are parsed only if `with_times` is set. `time_unit` is a key of TIME_UNITS, and
    applies to times that are plain numbers.
    """
    expected = Expected(LENGTH_FIELDS, may_be_text=False, default_columns=COLUMNS)
    with open_records(str(SHAREGPT) if path is None else path, expected) as source:
        records = _whole_or_sample(source, sample, with_times)
    requests = [_parse(record, source) for record in records if not _is_comment(record)]
    if source.delimiter:
        _refuse_totals(requests, source)
    requests = _without_failed(requests, source.file.name)
    if not with_times:
        return [Arrival(request.prompt, request.answer, None) for request in requests]
    times = zip(requests, _seconds_since_earliest(requests, source, time_unit), strict=True)
    return [Arrival(request.prompt, request.answer, seconds) for request, seconds in times]


def _whole_or_sample(source: Source, size: int, with_times: bool) -> list[Record]:
    max_rows = limits.MAX_SEQUENCES
    name = source.file.name
    head = list(islice(source.records, max_rows + 1))
    if len(head) <= max_rows:
        return head
    if with_times:  # a random sample would lower the arrival rate and thin out the bursts
        note(f"{name} has over {max_rows:,} rows: using the first {size:,}, with their times")
        return head[:size]
    chosen, total = _random_sample(chain(head, source.records), size)
    note(f"{name} has {total:,} rows: using a random sample of {size:,}, the same each time")
    return chosen


def _random_sample(records: Iterator[Record], size: int) -> tuple[list[Record], int]:
    """Returns `size` random records in the file's order, and the total number of records."""
    draw = random.Random(0).random
    positions = count()
    numbered = ((next(positions), record) for record in records)
    # Each record gets a random key, and the smallest keys win. Only `size` records are in memory.
    chosen = heapq.nsmallest(size, numbered, key=lambda _: draw())
    total = next(positions)
    return [record for _, record in sorted(chosen)], total


def _is_comment(record: Record) -> bool:
    """Whether a row begins with "# " and has no number, so that it cannot be a request."""
    if not isinstance(record.value, dict) or not record.value:
        return False
    cells = [str(cell).strip() for cell in record.value.values()]
    return cells[0].startswith("# ") and not any(cell.isdigit() for cell in cells)


def _parse(record: Record, source: Source) -> _Row:
    fields = fields_of(record.value)
    try:
        prompt = _length(fields, PROMPT_LENGTH_FIELDS, source.delimiter)
        answer = _length(fields, ANSWER_LENGTH_FIELDS, source.delimiter)
    except BadInput as error:
        raise source.file.error(record.line, error) from None
    return _Row(record.line, fields, prompt, answer)


def _length(fields: Fields, keys: Sequence[str], delimiter: str | None) -> int:
    """The whole number under the first of `keys` that the record has."""
    for key in keys:
        if key not in fields:
            continue
        text = str(fields[key]).strip()
        if not text and delimiter:
            cause = "a length is missing; separate the cells with commas, semicolons or tabs"
            raise BadInput(f"{cause}, and fill {key}")
        length = whole_number(text, delimiter)
        if length is None:
            raise wrong_value(f"{key} must be a whole number, such as 1500", text)
        return length
    raise BadInput(f"none of the fields {str(list(fields))[:300]} is {', '.join(keys)}")


def _refuse_totals(requests: list[_Row], source: Source) -> None:
    rows = []
    for request in requests:
        label = totals.label_of(request.fields, LENGTH_FIELDS)
        rows.append(totals.Row(request.line, label, (request.prompt, request.answer)))
    found = totals.find_totals(rows)
    if found:
        advice = "remove it, or if it is a request, number the rows in a first column"
        raise source.file.error(found.line, f"{found}; {advice}")


def _without_failed(requests: list[_Row], name: str) -> list[_Row]:
    """Drop the failed requests, which traces record with a length of 0."""
    served = [request for request in requests if request.prompt and request.answer]
    if not served:
        raise BadInput(f"{name} has no rows with {' and '.join(COLUMNS)} of at least 1")
    failed = len(requests) - len(served)
    if failed:
        note(f"{name}: skipped {counted(failed, 'failed request')} with a length of 0")
    return served


def _seconds_since_earliest(requests: list[_Row], source: Source, unit: str | None) -> list[float]:
    times: list[Time] = []
    for request in requests:
        try:
            time = read_time(request.fields, source.delimiter, unit)
        except BadInput as error:
            raise source.file.error(request.line, error) from None
        if times and time.kind != times[0].kind:
            cause = f"this time is {time.kind}, and the first is {times[0].kind}"
            raise source.file.error(request.line, f"{cause}; write them all alike")
        times.append(time)
    earliest = min(time.seconds for time in times)
    return [round(time.seconds - earliest, 6) for time in times]
