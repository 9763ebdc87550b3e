import csv
import gzip
import io
import json
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paged_llama.base import limits
from paged_llama.base.errors import BadInput
from paged_llama.base.limits import MAX_NESTING, MAX_RECORD_BYTES
from paged_llama.prompts import (
    Prompt,
    files,
    json_values,
    parse_messages,
    parse_record,
    read_prompts,
)

TEXTS = ["Why is the sky blue?", 'A “café” costs 3 €; say "hi" [twice] \\ {now}']
RECORDS = [{"conversations": [{"from": "human", "value": text}]} for text in TEXTS]
FORMATS = {
    "array": json.dumps(RECORDS, ensure_ascii=False),
    "pretty": json.dumps(RECORDS, indent=2),
    "lines": "".join(json.dumps({"prompt": t}, ensure_ascii=False) + "\n\n" for t in TEXTS),
    "strings": "\n".join(map(json.dumps, TEXTS)),
    "text": "\n" + " \n \t\n".join(TEXTS),
}


def turn(role, content):
    return {"role": role, "content": content}


def asking(*texts):
    return [Prompt(messages=(turn("user", text),)) for text in texts]


@pytest.fixture
def read(tmp_path, monkeypatch):
    def read(data, name="p.json", count=99, **options):
        data = data.encode() if isinstance(data, str) else data
        if name == "-":
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
            return read_prompts("-", count, **options)
        (tmp_path / name).write_bytes(data)
        return read_prompts(str(tmp_path / name), count, **options)

    return read


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_every_way_of_saving_gives_the_same_prompts(read, form, encoding):
    for newline in ("\n", "\r\n", "\r"):
        data = FORMATS[form].replace("\n", newline).encode(encoding)
        for name in ["-", "p.txt"] if form == "text" else ["-", "p.txt", "p.json", "p.JSONL"]:
            assert read(data, name) == asking(*TEXTS)
        assert read(gzip.compress(data), "-") == asking(*TEXTS)


def test_windows_1252_is_found_late_in_a_file_and_noted(read, capsys):
    first = "a" * 200_000
    assert read(f"{first}\nété".encode("cp1252"), "p.txt") == asking(first, "été")
    assert "Windows-1252" in capsys.readouterr().err
    assert read(f"{first}\nété", "p.txt") == asking(first, "été")
    assert not capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_character_split_by_the_end_of_the_head(read, monkeypatch, encoding):
    texts = ["say 😀😀 or 你好 to me"] * 20
    for size in range(100, 200, 4):
        monkeypatch.setattr(files, "HEAD_BYTES", size)
        assert read("\n".join(texts).encode(encoding), "-") == asking(*texts)


@pytest.mark.parametrize("text", ["é", "Ã©?", "\x1b[31m→\x1b[0m", "¶§±×÷¤", "charset=cp1252 é"])
def test_valid_utf_8_is_utf_8_however_odd(read, text):
    assert read(text, "p.txt") == asking(text)


def test_joined_files_and_a_lone_object(read):
    assert read('\ufeff{"prompt": "a"}\n' * 2) == asking("a", "a")
    assert read("\ufeffa\n" * 2, "p.txt") == asking("a", "a")
    assert read(json.dumps(RECORDS[0], indent=2)) == asking(TEXTS[0])


@pytest.mark.parametrize(
    "line",
    [
        "[INST] Hello [/INST]",
        "[1] is a citation",
        "[ ] buy milk",
        "{name} is a placeholder",
        '"To be or not to be": who said it?',
        '"Hi" or "Hello"',
        'Explain {"prompt": "x"}',
        "42",
        "Question, what is love?",
        "Compare input, prompt, and output",
        "red,green,blue",
        "Translate\tthe text",
        "one\u2028line\x0conly",
    ],
)
def test_text_that_only_resembles_json(read, line):
    assert read(line, "p.txt") == asking(line)
    assert read(f"{line}\nNext", "p.txt") == asking(line, "Next")


@pytest.mark.parametrize("name", ["-", "p.txt", "p.json"])
@pytest.mark.parametrize(
    "data",
    [
        '["a", "b",]',
        '["a" "b"]',
        '["a"; "b"]',
        '["a", "b[0] is',
        '["a"]\n["b"]',
        "['a', 'b']",
        "[“a”, “b”]",
        '{prompt: "a"}',
        '{"prompt": "a"} and more',
        '{"prompt": "a"},\n{"prompt": "b"}',
        '{"prompt": "a"}\nplain',
        'pt": "a"}\n{"prompt": "b"}',
        'on": "a"}\n{"id": 2, "question": "b"}',
        '["a"],',
        '["a"[]',
        '// mine\n[\n"a"\n]',
    ],
)
def test_damaged_json_is_never_text(read, data, name):
    with pytest.raises(BadInput, match=r"line \d"):
        read(data, name, count=1)


@pytest.mark.parametrize("data", ['"a"\n"b', '"say "hi" now"', "[1, 2]", '[,"a"]'])
def test_damage_in_a_file_named_json(read, data):
    with pytest.raises(BadInput, match=r"line \d"):
        read(data, "p.json")


def test_an_array_cut_anywhere_says_so(read):
    data = FORMATS["array"]
    for size in range(1, len(data)):
        with pytest.raises(BadInput, match="cut off"):
            read(data[:size], "-", count=1)


@pytest.mark.parametrize(
    ("data", "name", "message"),
    [
        ("", "p.json", "p.json has no prompts: it is empty"),
        (" \n", "-", "standard input has no prompts: it is empty"),
        ("[]", "p.json", "it is empty"),
        ('["", {}]', "p.json", "every record is empty"),
        ("```json\n[]\n```", "p.json", "line 1: not valid JSON .* near '```json"),
        ("Hello", "p.json", "name it .txt"),
        ("version https://git-lfs.github.com/spec/v1\n", "p.txt", "git lfs pull"),
        (gzip.compress(b"Hello", mtime=0)[:-4], "p.gz", "cut-off gzip"),
        (b"\x1f\x8bHello, world", "-", "damaged or cut-off gzip"),
        (b"a\n" * 9 + b"\0", "p.txt", "not text"),
        (b"a\n" * 9 + b"b\0", "p.txt", "not text"),
        ('[\n"é", {"prompt" "b"}]', "p.json", 'line 2: not valid JSON .*\'"b"'),
        ('[{\n"prompt": "a\nb"}]', "p.json", "line 2: not valid JSON"),
        ('{"prompt": "a"\n{"prompt": "b"}\n"c"', "p.json", "line 2: not valid JSON"),
        ('{"prompt": "a}\n{"prompt": "b"}', "p.json", "line 1: not valid JSON"),
        ('["a",\n"C:\\users"]', "p.json", "line 2: not valid JSON .*escape"),
        ('"a"\n"say ""hi"" now"', "p.json", "line 2: not valid JSON"),
        ('"a"\n"b', "p.json", "line 2: .*cut off"),
        ('"a"\n\n{"id": 1, "say": "b"}', "p.json", r"line 3, record 2: .*\['id', 'say'\].*-field"),
        ('{"question": "a", "query": "b"}', "-", "question or query could be the prompt"),
        ('{"prompt_token_ids": [' + "9" * 5000 + "]}", "p.json", "line 1: .*digits"),
        ("Why?\nHow?", "p.csv", r"fields \['why'\]"),
        ("id,say\n1,Hello there\n", "-", "'id,say' may be a header.*--prompt-field"),
        ("No,Title\n1,Hello there\n", "p.txt", "line 1: 'No,Title' may be a header"),
        ("id,prompt\n1,a\n2,Hello, world\n", "-", "line 3: expected 2 cells, found 3"),
        ('id,prompt\n1,"a\nb"\n2,"c\n3,d', "p.csv", "line 4: .*quotes"),
        ("Input, output\nWhy, then", "p.txt", "line 1: .*a table's header or a prompt.* .csv"),
        ("id, prompt\n1, Hello", "-", "line 1: .*a table's header or a prompt"),
        ("My list\nprompt\nHello", "p.txt", "line 2: .*a table's header or a prompt"),
        ("```\nWhy?\n```", "p.txt", "line 1: '```' is markup"),
        ("Here you are:\n```text\nWhy?\n```", "-", "line 2: .*markup"),
        ("| Prompt |\n|---|\n| Why? |", "p.csv", "line 2: .*markup"),
        ("| Id | Say |\n|---|---|", "-", "line 2: .*markup"),
        ("```csv\nprompt\nWhy?\n```", "p.csv", "line 4: .*markup"),
        ("```csv\nid,prompt\n1,Why?\n```", "-", "line 4: .*markup"),
        ("- prompt: Why?", "p.yaml", r"\.yaml files are not read.*\.jsonl.*\.csv.*\.txt"),
        ("# Prompts\nWhy?", "p.md", r"\.md files are not read"),
        ("{\\rtf1\\ansi Why?}", "p.txt", "RTF"),
        ("Why?".encode("utf-16-le"), "p.txt", "not text"),
        ("role,text\nsystem,Be brief\nuser,Hi\nassistant,Ho", "p.csv", "line 2.*system's turn"),
        ("role,text\nuser,Hi\nassistant,Ho", "-", "line 3.*assistant's turn.*messages"),
        ('[{"role": "system", "content": "a"}]', "p.json", "system's turn"),
        ("instruction,input\nWhy?,nan", "p.csv", "line 2.*'nan' under input.*empty the cell"),
        ("instruction,input\nWhy?,NULL", "p.csv", "'NULL' under input"),
        ("prompt\nWhy?\n#N/A", "p.csv", "line 3.*'#N/A' under prompt"),
        ("system,prompt\n#REF!,Why?", "p.csv", "'#REF!' under system"),
        ("turns\n['a' 'b']", "p.csv", "turns is not valid JSON"),
        ("prompt\n[{'role': 'user', 'content': 'a'}]", "p.csv", "prompt is not valid JSON"),
        ('{"train": [{"input": "a"}], "test": [{"input": "b"}]}', "-", "train and test each"),
        ('{"say": "a", "answers": [{"text": "b"}]}\n{}', "-", "no prompt under"),
        ("prompt,Prompt\na,b", "p.csv", "two columns named prompt"),
        ("prompt,max_tokens\na,2.5", "p.csv", "max_tokens must be an integer"),
        ("prompt,max_tokens\na,1.500", "p.csv", "max_tokens must be an integer.*'1.500'"),
        ("prompt,max_tokens\na,0", "p.csv", "max_tokens must be an integer of at least 1"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_fault_gets_one_line_with_its_cause(read, data, name, message):
    with pytest.raises(BadInput, match=message) as caught:
        read(data, name)
    assert "\n" not in str(caught.value)


def test_a_missing_file_or_a_folder(tmp_path):
    for path in (tmp_path / "absent.json", tmp_path):
        with pytest.raises(BadInput, match=f"cannot read .*{path.name}"):
            read_prompts(str(path), 1)


def test_sharegpt_oddities_are_skipped_and_counted_once(read, capsys):
    def chat(*speakers):
        return {"conversations": [{"from": s, "value": f"{s}{i}"} for i, s in enumerate(speakers)]}

    chats = [
        chat("gpt", "human", "gpt", "human"),
        chat(),
        chat("chatgpt", "bing", "bard"),
        chat("system", "user"),
        None,
        {"prompt": " "},
    ]
    assert read(json.dumps(chats)) == asking("human1", "user1")
    (note,) = capsys.readouterr().err.splitlines()
    assert "skipped 4 records" in note


def test_messages_are_cut_after_the_last_user_turn():
    kept = (turn("system", "s"), turn("user", "a"), turn("assistant", "b"), turn("user", "c"))
    record = {"messages": [*kept, turn("assistant", "d")], "max_tokens": 5}
    assert parse_record(record) == Prompt(messages=kept, max_tokens=5)
    assert parse_record({"messages": [kept[0], kept[2]]}) is None


@pytest.mark.parametrize(
    ("record", "text"),
    [
        (" a\n", " a\n"),
        ({"Messages": [{"ROLE": "User", "Content": "a"}]}, "a"),
        ({"conversations": [turn("Human", "a")]}, "a"),
        ({"messages": [turn("user", [{"type": "text", "text": t} for t in "ab"])]}, "a\nb"),
        ({"messages": None, "prompt_token_ids": [], "prompt": "a", "max_tokens": None}, "a"),
        ({"turns": ["a", "b"]}, "a"),
        ({"question_id": "a1", "turns": [{"content": "a"}, {"content": "b"}]}, "a"),
        ({"instruction": "a", "input": "", "output": "c"}, "a"),
        ({"instruction": "a", "input": "b", "text": "c"}, "a\n\nb"),
        ({"instruction": "a", "context": "b"}, "a\n\nb"),
        ({"question": "a", "answer": "b"}, "a"),
        ({"input": "a"}, "a"),
        ({"conversation": [turn("user", "a"), turn("assistant", "b"), turn("user", "c")]}, "a"),
        ({"conversations": [turn("tool", "b"), turn("user", "a"), {}]}, "a"),
        ({"prompt": [turn("user", "a")], "chosen": "b"}, "a"),
        ({"prompt": "Given b, a", "context": "b", "question": "a"}, "Given b, a"),
        ({"prompt": "a", "context": [1, 2], "options": {"seed": 1}}, "a"),
        ({"Body": "A shelf holds 9 jars.", "Question": "Why?"}, "A shelf holds 9 jars.\n\nWhy?"),
        ({"instruction": "Shorten.", "instances": [{"input": "b"}, {}]}, "Shorten.\n\nb"),
        ({"prompt": "a\ud83d"}, "a\ufffd"),
    ],
)
def test_record_forms(record, text):
    assert [parse_record(record)] == asking(text)


@pytest.mark.parametrize("limit", ["max_tokens", "max_completion_tokens", "max_new_tokens"])
def test_a_saved_request_keeps_its_limit_and_system_message(read, capsys, limit):
    chat = (turn("system", "s"), turn("user", "a"))
    body = {"messages": chat, limit: 3, "temperature": 1}
    saved = [body, {"custom_id": "x", "body": body}, {"system": "s", "question": "a", limit: 3}]
    assert read(json.dumps(saved)) == [Prompt(messages=chat, max_tokens=3)] * 3
    assert "no effect here: temperature" in capsys.readouterr().err


def test_parse_messages_keeps_every_turn():
    chat = (turn("user", "a"), turn("assistant", "b"), turn("system", "c"))
    assert parse_messages(chat) == chat
    for bad in ([], "a", ["a"], [turn("tool", "a")], [turn("user", 7)]):
        with pytest.raises(BadInput):
            parse_messages(bad)


def test_numpy_token_ids():
    for ids in (np.array([1, 2]), [np.int32(1), np.int64(2)]):
        assert repr(parse_record({"prompt_token_ids": ids}).token_ids) == "(1, 2)"


@pytest.mark.parametrize("name", ["-", "p.txt", "p.csv", "p.tsv.gz"])
@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_spreadsheet(read, name, delimiter, quoting):
    texts = [*TEXTS, 'Fix, please:\n[\n{"prompt":\t1}\n]', "# A heading"]
    rows = [[text, "x", ""] for text in texts]
    for title in ([], [["My prompts"], []]):
        file = io.StringIO()
        writer = csv.writer(file, delimiter=delimiter, quoting=quoting)
        writer.writerows([*title, ["Prompt", "act", "Max tokens"], *rows, [], ["a", "x", 3]])
        data = file.getvalue().encode("utf-8-sig")
        prompts = read(gzip.compress(data) if name.endswith("gz") else data, name)
        assert prompts == [*asking(*texts), Prompt((turn("user", "a"),), max_tokens=3)]


@pytest.mark.parametrize(
    ("row", "limit"),
    [('a,"1,500"', 1500), ("a;1.500", 1500), ("a,1.2E+01", 12), ("a;12,00 ", 12)],
)
def test_a_limit_as_a_spreadsheet_writes_it(read, row, limit):
    assert read(f"prompt{row[1]}max_tokens\n{row}", "p.csv")[0].max_tokens == limit


@pytest.mark.parametrize("name", ["-", "p.txt", "p.csv"])
def test_a_lone_column_keeps_its_commas(read, name):
    assert read('prompt\nHi, you\n"a\nb"\n', name) == asking("Hi, you", "a\nb")


@pytest.mark.parametrize(
    "lines",
    [
        ["Hello, world", "Yes, please", "No, thanks"],
        ["Translate\tgood day", "Summarize the cat sat"],
        ["Is 1,000 large?", "Is 2,000 larger?"],
        ["Hi", "Sort these: apple,text,pear", "Bye"],
        ["Name a fruit.", '{"a": 1} is what format?', '["b", "a"] sorted, please'],
        ['"Carpe diem"', "What does that mean?"],
        ["Sum up this, text, please", "Why?"],
    ],
)
def test_commas_and_tabs_do_not_make_a_table(read, lines):
    assert read("\n".join(lines), "-") == read("\n".join(lines), "p.txt") == asking(*lines)


@pytest.mark.parametrize("name", ["-", "p.txt", "p.csv"])
def test_a_prompt_may_begin_like_a_comment(read, name):
    prompts = read("prompt,max_tokens\n# of moons around Mars?\nWhy?,", name)
    assert prompts == asking("# of moons around Mars?", "Why?")


@pytest.mark.parametrize(
    "table",
    [
        "prompt,max_tokens\nWhy?,10\nHow?,20\nTotal,30",
        "prompt,max_tokens\nWhy?,10\nHow?,21\nMittelwert,16",
        "max_tokens,prompt\n10,Why?\n20,How?\n30,Grand Total:",
        "id,prompt,max_tokens\n1,Why?,10\n2,How?,20\n,Longest,20",
        "id,prompt,cost\n1,Why?,0.1\n2,How?,0.2\n,Total,0.3",
    ],
)
def test_a_row_of_totals_is_not_a_prompt(read, table):
    with pytest.raises(BadInput, match=r"line 4: .*row of totals"):
        read(table, "p.csv", count=1)


@pytest.mark.parametrize("last", ["Who?,30", "Tell me a joke,30", "Total.,30", "Hello,31"])
def test_limits_that_add_up_by_chance(read, last):
    assert len(read(f"prompt,max_tokens\nWhy?,10\nHow?,20\n{last}", "p.csv")) == 3


@pytest.mark.parametrize(
    ("column", "cell", "text"),
    [
        ("turns", json.dumps(["a", "b"]), "a"),
        ("conversation", json.dumps([turn("user", "a"), turn("assistant", "b")]), "a"),
        ("messages", json.dumps([turn("user", "a")]), "a"),
        ("prompt", json.dumps([turn("user", "a")]), "a"),
        ("conversation", "[Ann] Hi", "[Ann] Hi"),
        ("prompt", '["b", "a"]', '["b", "a"]'),
    ],
)
def test_a_list_in_a_cell(read, column, cell, text):
    file = io.StringIO()
    csv.writer(file).writerows([["id", column, "remark"], [1, cell, "nan"]])
    assert read(file.getvalue(), "p.csv") == asking(text)


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("p.txt", "User Prompt\tExpected Answer\nWhat is 2+2?\t4", "may be a header"),
        ("p.txt", "User Prompt,Expected Answer\nWhat is 2+2?,4", "may be a header"),
        ("p.txt", "What is 2+2?\t4\nAnd 3+3?\t6", "may be a header or a row"),
        ("p.csv", "Question,A,B,C,D\nWhich flies?,Cod,Bat,Eel,Ox", "part of the prompt"),
        ("p.jsonl", '{"question": "Who?", "context": {"title": ["x"]}}', "--prompt-field question"),
    ],
)
def test_columns_that_would_be_sent_or_lost_unnoticed(read, name, data, cause):
    with pytest.raises(BadInput, match=cause):
        read(data, name)


def test_a_role_that_is_not_a_turn_of_a_chat(read):
    assert read("role,prompt\ndeveloper,Act as one.", "p.csv") == asking("Act as one.")
    assert read("role,text\nuser,a\nGardener,b", "p.csv") == asking("a", "b")


@pytest.mark.parametrize(
    "data",
    [
        {"note": "dates", "tags": ["x"], "examples": [{"input": "a"}, {"input": "b"}]},
        {"prompts": ["a", "b"]},
    ],
)
def test_records_inside_an_object(read, data):
    assert read(json.dumps(data, indent=1)) == asking("a", "b")


@pytest.mark.parametrize(
    ("data", "name"),
    [
        ('{"prompt": "a", "chat_template_kwargs": {"enable_thinking": false}}', "p.jsonl"),
        ('{"body": {"prompt": "a", "enable_thinking": false}}', "p.jsonl"),
        ('prompt,chat_template_kwargs\na,"{""enable_thinking"": false}"', "p.csv"),
        ("prompt,enable_thinking\na,FALSE", "p.csv"),
    ],
)
def test_the_thinking_switch_is_kept(read, data, name):
    assert read(data, name)[0].template_kwargs == {"enable_thinking": False}


def test_a_header_with_spaces_that_cannot_be_prose(read):
    assert read('id, prompt, max_tokens\n1, "Hi, you",', "-") == asking("Hi, you")


def test_a_chosen_field(read):
    assert read('{"prompt": "a", "My Ask": "b", "input": "c"}', field="my-ask") == asking("b")
    assert read('{"question": "a", "passage": "b"}', field="question") == asking("a")
    assert read('{"rows": [{"say": "a"}]}', field="say") == asking("a")
    assert read("id\tsay\n1\tb", "-", field="say") == asking("b")
    with pytest.raises(BadInput, match=r"no ask under the fields \['id', 'say'\]"):
        read("id,say\n1,b", "-", field="ask")


def test_a_note_says_when_prompts_are_left_out(read, capsys):
    assert read("a\nb\nc", "-", count=2) == asking("a", "b")
    assert "the first 2 of its 3 prompts" in capsys.readouterr().err
    read("a\nb\nc", "-", count=2, quiet=True)
    read("a\nb\nc", "-", count=3)
    assert not capsys.readouterr().err


def test_token_ids_stand_as_they_are():
    record = {"prompt": "a", "prompt_token_ids": [0, 7], "max_tokens": 1}
    assert parse_record(record) == Prompt(token_ids=(0, 7), max_tokens=1)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        *(({"prompt_token_ids": [1, bad]}, "token id") for bad in (True, 2.0, -1, "3", None)),
        *(({"prompt": "a", "max_tokens": bad}, "max_tokens") for bad in (True, 2.0, -1, 0, "3")),
        (7, "a record must"),
        ({"question": "Is it?", "passage": "b"}, "passage may be a part.*--prompt-field question"),
        ({"question": "Is it?", "text": "b"}, "text may be a part"),
        ({"question": "Which?", "choices": ["a", "b"]}, "choices may be a part"),
        ({"prompt": "Sum up.", "context": "b"}, "context may be a part"),
        ({"turns": '["a", "b"]'}, "turns must be a list"),
        ({"prompt": "a", "chat_template_kwargs": "b"}, "must be an object"),
        ({"prompt": "a", "enable_thinking": "false"}, "true or false"),
        ({"prompt": 7}, "must be text"),
        ({"prompt": ["a", "b"]}, "a part must"),
        ({"messages": "a"}, "must be a list"),
        ({"messages": [{"role": "user", "text": "a"}]}, "a turn must"),
        ({"messages": [turn("user", "a"), turn("usr", "b")]}, "a role must"),
        ({"messages": [turn("user", [{"type": "image_url"}])]}, "a part must"),
    ],
)
def test_bad_records(record, message):
    with pytest.raises(BadInput, match=message):
        parse_record(record)


def test_a_million_spaces_are_a_prompt(read):
    spaces = " " * 1_100_000
    assert read(json.dumps([spaces, "a"])) == asking(spaces, "a")
    assert read(f"{spaces}\na", "p.txt") == asking(spaces, "a")


def test_nesting_limit(read):
    def nested(depth):
        return '{"prompt": "a", "x": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"

    assert read(nested(MAX_NESTING)) == asking("a")
    for data in (nested(MAX_NESTING + 1), "[" * 1_000_000):
        with pytest.raises(BadInput, match="nested more than"):
            read(data, "-")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "message"),
    [
        (b"", "longer than 16,000,000 characters"),
        (b'["', "longer than 16,000,000 characters"),
        (b'{"prompt_token_ids": [', "more than 50,000 keys and values"),
    ],
)
def test_an_oversized_record_is_refused_without_a_surge(read, monkeypatch, start, message):
    monkeypatch.setattr(limits, "MAX_RECORD_ITEMS", 50_000)
    data = start + b"123," * (2 * MAX_RECORD_BYTES)
    tracemalloc.start()
    try:
        with pytest.raises(BadInput, match=message):
            read(data, "-")
        assert tracemalloc.get_traced_memory()[1] < 5 * MAX_RECORD_BYTES
    finally:
        tracemalloc.stop()


def test_limits_apply_to_each_record_and_not_to_the_file(read, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RECORD_BYTES", 100)
    monkeypatch.setattr(limits, "MAX_RECORD_ITEMS", 3)
    assert read(json.dumps([{"prompt": "a"}] * 50)) == asking("a") * 50


def test_a_file_on_one_line_is_not_kept_in_memory(read):
    data = json.dumps([{"prompt": "a", "unused": "b" * 300_000}] * 99).encode()
    tracemalloc.start()
    try:
        assert read(data, "-") == asking("a") * 99
        assert tracemalloc.get_traced_memory()[1] < len(data) / 2
    finally:
        tracemalloc.stop()


def test_half_a_surrogate_pair_in_a_file(read):
    texts = ["a\ud83d", "\ude00b", "\ud83dé", "😀"]
    assert read(json.dumps(texts)) == asking("a\ufffd", "\ufffdb", "\ufffdé", "😀")


def test_a_large_file_is_read_only_as_far_as_needed(read, capsys):
    data = "[" + '"a",' * files.HEAD_BYTES
    assert read(data, "-", count=3) == asking("a", "a", "a")
    assert sys.stdin.buffer.tell() < len(data) / 3
    assert "the first 3 of its prompts" in capsys.readouterr().err


quick = settings(derandomize=True, database=None, deadline=None, max_examples=50)
awkward = st.text('ab "\\[]{},:\n\ré😀', min_size=1).filter(str.strip)


def read_in_pieces(data, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_values, "CHUNK_CHARS", size)
        patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        return read_prompts("-", 99)


@quick
@given(
    st.lists(awkward, min_size=1, max_size=5),
    st.booleans(),
    st.sampled_from([None, 1]),
    st.sampled_from(["utf-8", "utf-16"]),
    st.integers(4, 9),
)
def test_prompts_survive_any_chunk_boundary(texts, array, indent, encoding, size):
    objects = [{"prompt": text} for text in texts]
    values = [objects] if array else objects
    data = "\n".join(json.dumps(value, indent=indent, ensure_ascii=False) for value in values)
    assert read_in_pieces(data.encode(encoding), size) == asking(*texts)


@quick
@given(st.integers(2, 150), st.integers(0, 3), st.text('"\\[]{},: a1\n', max_size=2))
def test_damage_is_judged_as_a_whole_file_parser_judges_it(start, size, patch):
    data = FORMATS["array"][:start] + patch + FORMATS["array"][start + size :]
    try:
        expected = [prompt for record in json.loads(data) if (prompt := parse_record(record))]
    except ValueError:
        with pytest.raises(BadInput):
            read_in_pieces(data.encode(), 7)
    else:
        assert read_in_pieces(data.encode(), 7) == expected
