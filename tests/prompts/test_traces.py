import gzip
import json

import pytest

from paged_llama.base import limits
from paged_llama.base.errors import BadInput
from paged_llama.prompts.traces import read_lengths, read_trace

HEADER = "prompt_tokens,output_tokens\n"


def read(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "lengths.csv"
    path.write_bytes(text.encode(encoding))
    return read_lengths(str(path))


def test_the_shipped_table_is_what_its_readme_says():
    rows = read_lengths()
    means = [round(sum(column) / len(rows)) for column in zip(*rows, strict=True)]
    assert (len(rows), means) == (2000, [164, 271])
    assert max(map(sum, rows)) <= 2048


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        HEADER + "49,192\n1491,7",
        "49,192\n1491,7\n",
        "4.900e+01,1.92E2\n1.491e+03,7.0e+00\n",
        "sep=;\r\n49;192\r\n1491;7\r\n",
        "Lengths, May\n\nPrompt Tokens;Output Tokens\n49,00;192\n;\n1.491;7\n",
        "id\toutput_tokens\tprompt_tokens\t\na\t192\t49\t\nb\t7\t1\u00a0491\t\n",
        HEADER + '"49", 192.0,\n# a comment\n' + HEADER + '"1,491",7\n',
        'note,prompt_tokens,output_tokens\n"two\nlines",49,192\n#2,1491,7\n',
    ],
)
def test_spreadsheet_exports(tmp_path, text, encoding):
    assert read(tmp_path, text, encoding) == [(49, 192), (1491, 7)]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("many,5", "prompt_tokens .* 'many'"),
        ("Total,5", "'Total'"),
        ("#N/A,5", "'#N/A'"),
        ("-5,5", "'-5'"),
        ("5.5,5", "'5.5'"),
        ("5.55e1,5", "'5.55e1'"),
        ("1.000,5", "'1.000'"),  # one, or a thousand?
        ("5", "output_tokens"),
        ("1,491,5", "expected 2 cells, found 3"),
        ('"5,5\n6,6', "quotes"),
        ("9" * 5000 + ",5", "prompt_tokens"),
    ],
    ids=lambda text: text[:12],
)
def test_a_bad_row_is_named(tmp_path, row, words):
    with pytest.raises(BadInput, match=f"lengths.csv, line 4: .*{words}"):
        read(tmp_path, f"{HEADER}1,2\n\n{row}\n3,4\n")


@pytest.mark.parametrize(
    ("text", "words"),
    [("", "no rows"), (HEADER, "no rows"), ("in,out\n1,2\n", r"fields \[.in., .out.\]")],
)
def test_a_file_with_no_lengths(tmp_path, text, words):
    with pytest.raises(BadInput, match=words):
        read(tmp_path, text)


def trace(tmp_path, text, **options):
    (tmp_path / "trace.gz").write_bytes(gzip.compress(text.encode()))
    return read_trace(str(tmp_path / "trace.gz"), **options)


@pytest.mark.parametrize(
    "text",
    [
        "TIMESTAMP,ContextTokens,GeneratedTokens\n"
        "2024-03-09 23:59:59.5000000,30,4\n2024-03-10 00:00:01.0000000,90,2",
        "timestamp,prompt_len,output_len\n"
        "2024-03-09T23:59:59.5Z,30,4\n2024-03-10T01:00:01+01:00,90,2",
        "Timestamp,Model,Request tokens,Response tokens\n5,m,30,4\n6.5,m,90,2",
        "Timestamp;Request tokens;Response tokens\n5;30;4\n6,5;90;2",
        "\n".join(
            json.dumps({"timestamp": t, "input_length": p, "output_length": a, "hash_ids": [0]})
            for t, p, a in [(500, 30, 4), (2000, 90, 2)]
        ),
    ],
    ids=["azure", "vllm", "burstgpt", "decimal comma", "mooncake"],
)
def test_traces(tmp_path, text):
    assert trace(tmp_path, text, with_times=True) == [(30, 4, 0), (90, 2, 1.5)]


def test_failed_requests_are_skipped_with_a_note(tmp_path, capsys):
    assert trace(tmp_path, f"{HEADER}7,0\n3,4\n0,0") == [(3, 4, None)]
    assert "skipped 2 failed requests" in capsys.readouterr().err


def times(tmp_path, first, second, delimiter=",", **options):
    rows = [["prompt_tokens", "output_tokens", "timestamp"], ["3", "4", first], ["5", "6", second]]
    text = "\n".join(delimiter.join(row) for row in rows)
    return [request.seconds for request in trace(tmp_path, text, with_times=True, **options)]


@pytest.mark.parametrize(
    ("first", "second", "unit", "seconds"),
    [
        ("45323", "45324", "days", 86_400),
        ("0.375", "0.5", "days", 10_800),
        ("45323", "45324", "seconds", 1),
        ("1700000000000", "1700000001500", "milliseconds", 1.5),
        ("0", "1.5e6", "microseconds", 1.5),
        ("1700000000000000000", "1700000001500000000", "nanoseconds", 1.5),
        ("20240201090000", "20240201090001", "seconds", 1),
    ],
)
def test_a_numbers_unit_is_the_users_to_name(tmp_path, first, second, unit, seconds):
    assert times(tmp_path, first, second, time_unit=unit) == [0, seconds]
    with pytest.raises(BadInput, match=r"line 2: .*--time-unit"):
        times(tmp_path, first, second)


def test_mooncakes_names_alone_do_not_fix_the_unit(tmp_path):
    text = json.dumps({"timestamp": 45323, "input_length": 3, "output_length": 4})
    with pytest.raises(BadInput, match="--time-unit"):
        trace(tmp_path, text, with_times=True)
    assert trace(tmp_path, text) == [(3, 4, None)]  # without the times, their unit does not matter


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ("2024/02/01", "01/02/2024", "a time must be like .*'01/02/2024'"),
        ("1", "nan", "a time must be like"),
        ("1", "12.345", "two ways"),
        ("1", "2024-02-01", "write them all alike"),
        ("2024-02-01 09:00", "2024-02-01 09:00 +0100", "with a time zone"),
    ],
)
def test_a_time_that_cannot_be_trusted(tmp_path, first, second, words):
    with pytest.raises(BadInput, match=f"line 3: .*{words}"):
        times(tmp_path, first, second, ";", time_unit="seconds")


def test_times_that_are_asked_for_must_be_there(tmp_path):
    with pytest.raises(BadInput, match=r"line 2: .*timestamp"):
        trace(tmp_path, HEADER + "3,4", with_times=True)


NUMBERED = f"id,{HEADER}1,10,4\n2,20,6\n"
NAMED = f"id,{HEADER}a,10,4\nb,20,6\n"


@pytest.mark.parametrize(
    ("text", "line"),
    [
        *((f"{NUMBERED}{label},30,10", 4) for label in ("Grand Total", "Total:", "合计", "")),
        (NUMBERED + "Average,15,5", 4),
        (NUMBERED + "Max,20,6", 4),
        (f"id,{HEADER}Total,30,10\n1,10,4\n2,20,6", 2),
        (NAMED + "Summe,30,10", 4),
        (NAMED + "Moyenne,15,5", 4),
        (NAMED + "Total,30,10\nAverage,15,5", 4),
        (HEADER + "10,4\n20,6\n30,10", 4),
    ],
)
def test_a_row_of_totals_is_not_a_request(tmp_path, text, line):
    with pytest.raises(BadInput, match=f"line {line}: .*row of totals"):
        read(tmp_path, text)


@pytest.mark.parametrize(
    "text",
    [
        NUMBERED + "3,30,10",
        NAMED + "a,30,10",
        f"timestamp,{HEADER}n/a,7,4\n1,10,4\n2,20,6",
        NAMED + "c,30,11",
        HEADER + "10,4\n20,6\n15,5",
        f"id,{HEADER}a,10,4\nb,10,4\nc,10,4",
    ],
)
def test_requests_that_only_resemble_totals(tmp_path, text):
    assert len(read(tmp_path, text)) == 3


def test_records_inside_an_object(tmp_path):
    text = json.dumps({"model": "m", "requests": [{"prompt_len": 3, "output_len": 4}]})
    assert trace(tmp_path, text) == [(3, 4, None)]


def test_only_a_long_trace_is_sampled(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(limits, "MAX_SEQUENCES", 999)
    text = f"timestamp,{HEADER}" + "".join(f"{i},{i + 1},1\n" for i in range(999))
    assert len(trace(tmp_path, text, sample=100)) == 999
    assert not capsys.readouterr().err
    text += "".join(f"{i},{i + 1},1\n" for i in range(999, 4000))
    chosen = trace(tmp_path, text, sample=100)
    assert "4,000 rows: using a random sample of 100" in capsys.readouterr().err
    assert chosen == sorted(set(chosen)) == trace(tmp_path, text, sample=100)
    assert len(chosen) == 100
    assert 35 < sum(request.prompt > 2000 for request in chosen) < 65
    first = trace(tmp_path, text, sample=3, with_times=True, time_unit="seconds")
    assert first == [(1, 1, 0), (2, 1, 1), (3, 1, 2)]
