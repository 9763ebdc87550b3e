"""Traces: the prompt length, answer length and arrival time of each request."""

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
PROMPT_LENGTH_FIELDS, ANSWER_LENGTH_FIELDS = zip(
    COLUMNS,
    ("prompt_len", "output_len"),  # vLLM
    ("contexttokens", "generatedtokens"),  # Azure
    ("context_tokens", "generated_tokens"),
    ("request_tokens", "response_tokens"),  # BurstGPT
    ("input_length", "output_length"),  # Mooncake
    ("input_tokens", "completion_tokens"),  # the logs of APIs
    strict=True,
)
LENGTH_FIELDS = PROMPT_LENGTH_FIELDS + ANSWER_LENGTH_FIELDS


class Arrival(NamedTuple):
    prompt: int  # tokens
    answer: int  # tokens
    seconds: float | None  # since the earliest request


class _Request(NamedTuple):
    line: int
    fields: Fields
    prompt: int
    answer: int


def poisson(count: int, rate: float, seed: int) -> list[float]:
    """Arrival times. One seed gives the same pattern at every rate, only faster or slower."""
    stream = random.Random(seed)
    return list(accumulate(stream.expovariate(rate) for _ in range(count)))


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

    Times are read only `with_times`. `time_unit`, a key of TIME_UNITS, is for those that are
    plain numbers.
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
    most = limits.MAX_SEQUENCES
    name = source.file.name
    head = list(islice(source.records, most + 1))
    if len(head) <= most:
        return head
    if with_times:  # a random sample would lower the arrival rate and thin out the bursts
        note(f"{name} has over {most:,} rows: using the first {size:,}, with their times")
        return head[:size]
    chosen, total = _random_sample(chain(head, source.records), size)
    note(f"{name} has {total:,} rows: using a random sample of {size:,}, the same each time")
    return chosen


def _random_sample(records: Iterator[Record], size: int) -> tuple[list[Record], int]:
    """`size` of the records in their order, and how many there were. Only the sample is kept."""
    draw = random.Random(0).random
    positions = count()
    numbered = ((next(positions), record) for record in records)
    chosen = heapq.nsmallest(size, numbered, key=lambda _: draw())
    return [record for _, record in sorted(chosen)], next(positions)


def _is_comment(record: Record) -> bool:
    """Whether a row begins with "# " and has no number, so that it cannot be a request."""
    if not isinstance(record.value, dict) or not record.value:
        return False
    cells = [str(cell).strip() for cell in record.value.values()]
    return cells[0].startswith("# ") and not any(cell.isdigit() for cell in cells)


def _parse(record: Record, source: Source) -> _Request:
    fields = fields_of(record.value)
    try:
        prompt = _length(fields, PROMPT_LENGTH_FIELDS, source.delimiter)
        answer = _length(fields, ANSWER_LENGTH_FIELDS, source.delimiter)
    except BadInput as error:
        raise source.file.error(record.line, error) from None
    return _Request(record.line, fields, prompt, answer)


def _length(fields: Fields, keys: Sequence[str], delimiter: str | None) -> int:
    for key in keys:
        if key in fields:
            text = str(fields[key]).strip()
            length = whole_number(text, delimiter)
            if not text and delimiter:
                cause = "a length is missing; separate the cells with commas, semicolons or tabs"
                raise BadInput(f"{cause}, and fill {key}")
            if length is None:
                raise wrong_value(f"{key} must be a whole number, such as 1500", text)
            return length
    raise BadInput(f"none of the fields {str(list(fields))[:300]} is {', '.join(keys)}")


def _refuse_totals(requests: list[_Request], source: Source) -> None:
    rows = []
    for request in requests:
        label = totals.label_of(request.fields, LENGTH_FIELDS)
        rows.append(totals.Row(request.line, label, (request.prompt, request.answer)))
    found = totals.find_totals(rows)
    if found:
        advice = "remove it, or if it is a request, number the rows in a first column"
        raise source.file.error(found.line, f"{found}; {advice}")


def _without_failed(requests: list[_Request], name: str) -> list[_Request]:
    """Traces record a failed request with a length of 0."""
    served = [request for request in requests if request.prompt and request.answer]
    if not served:
        raise BadInput(f"{name} has no rows with {' and '.join(COLUMNS)} of at least 1")
    failed = len(requests) - len(served)
    if failed:
        note(f"{name}: skipped {counted(failed, 'failed request')} with a length of 0")
    return served


def _seconds_since_earliest(
    requests: list[_Request], source: Source, unit: str | None
) -> list[float]:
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
