import gzip
import json

import pytest

from paged_llama.base.errors import BadInput
from paged_llama.prompts import traces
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
        ("Total,5", "row of totals"),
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
        "timestamp,input_tokens,output_tokens\n1700000000000,30,4\n1700000001500,90,2",
        "\n".join(
            json.dumps({"timestamp": t, "input_length": p, "output_length": a, "hash_ids": [0]})
            for t, p, a in [(500, 30, 4), (2000, 90, 2)]
        ),
    ],
    ids=["azure", "vllm", "burstgpt", "decimal comma", "epoch", "mooncake"],
)
def test_traces(tmp_path, text):
    assert trace(tmp_path, text) == [(30, 4, 0), (90, 2, 1.5)]


def test_failed_requests_are_skipped_with_a_note(tmp_path, capsys):
    assert trace(tmp_path, f"{HEADER}7,0\n3,4\n0,0") == [(3, 4, None)]
    assert "skipped 2 failed requests" in capsys.readouterr().err


def test_an_unreadable_time_matters_only_when_times_are_used(tmp_path):
    text = f"timestamp,{HEADER}1,3,4\n01/02/2024,5,6"
    assert trace(tmp_path, text) == [(3, 4, None), (5, 6, None)]
    with pytest.raises(BadInput, match=r"line 3: .*'01/02/2024'"):
        trace(tmp_path, text, with_times=True)


def test_a_spreadsheets_days_are_not_taken_for_seconds(tmp_path):
    def times(first, second, **options):
        text = f"timestamp,{HEADER}{first},3,4\n{second},5,6"
        return [request.seconds for request in trace(tmp_path, text, **options)]

    with pytest.raises(BadInput, match=r"45323\.375 may be a spreadsheet's days"):
        times(45323.375, 45323.5, with_times=True)
    assert len(times(45323.375, 45323.5)) == 2  # only the lengths are used
    assert times(45323, 45325, with_times=True) == [0, 2]
    assert times(0.5, 45323.5, with_times=True) == [0, 45323]


def test_only_a_long_trace_is_sampled(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(traces, "MAX_SEQUENCES", 999)
    text = f"timestamp,{HEADER}" + "".join(f"{i},{i + 1},1\n" for i in range(999))
    assert len(trace(tmp_path, text, sample=100)) == 999
    assert not capsys.readouterr().err
    text += "".join(f"{i},{i + 1},1\n" for i in range(999, 4000))
    chosen = trace(tmp_path, text, sample=100)
    assert "4,000 rows: using a random sample of 100" in capsys.readouterr().err
    assert chosen == sorted(set(chosen)) == trace(tmp_path, text, sample=100)
    assert len(chosen) == 100
    assert 35 < sum(request.prompt > 2000 for request in chosen) < 65
    assert trace(tmp_path, text, sample=3, with_times=True) == [(1, 1, 0), (2, 1, 1), (3, 1, 2)]
