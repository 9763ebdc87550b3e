"""The lab as a student and a teacher use it. test_lab_checks.py tests the judging."""

import ast
import inspect
import json
import os
import re
import subprocess

import pytest
from support import ROOT, assert_one_message, command, greedy, process, tokens
from support.labs import fill_in, grade_in_this_process, messages, run_file, stored, todays

from paged_llama.tools.lab import grader, worker
from paged_llama.tools.lab.blank import blank, functions
from paged_llama.tools.lab.checks import addresses, attention, kernel, pool, scheduling
from paged_llama.tools.lab.checks.table import CHECKS
from paged_llama.tools.lab.stages import KERNEL, PAGED

SCRIPT = PAGED.source.read_text("utf-8")
BLANK = todays(PAGED)
DOC = (ROOT / "docs" / "lab.md").read_text("utf-8")
SOLUTION = (ROOT / "tests" / "support" / "lab_solution.py").read_text("utf-8")


def solved(stages=7):
    return fill_in(BLANK, SOLUTION, stages)


def stage_1(body):
    """A file whose first stage has this body, and the number of the body's last line."""
    head, tail = BLANK.split("raise NotImplementedError", 1)
    head += body.replace("\n", "\n        ")
    return head + tail, head.count("\n") + 1


@pytest.fixture
def student(tmp_path):
    def save(source, name="my lab/llama3-paged.py"):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source, "utf-8")
        return path

    return save


def test_it_writes_the_file_once(tmp_path):
    path = tmp_path / "new" / "my lab" / "llama3-paged.py"
    result = command("lab", path.parent)
    assert result.status == 0 and re.search("""lab ['"].*my lab['"] --check""", result.out)
    assert path.read_text("utf-8") == BLANK
    path.write_text("mine")
    assert_one_message(command("lab", path.parent), 2, "exists", "--check")
    assert_one_message(command("lab", path), 2, "exists")
    assert path.read_text() == "mine"


def test_bad_input_gets_one_message(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    assert_one_message(command("lab", tmp_path / "file"), 2, "cannot write")
    assert_one_message(command("lab", tmp_path, "--check", "--json"), 2, "there is no")
    assert_one_message(command("lab", tmp_path, "--json"), 2, "goes with --check")
    assert os.listdir(tmp_path) == ["file"]
    with pytest.raises(ValueError, match="no longer has translate"):
        blank(SCRIPT.replace("def translate", "def look_up"), PAGED)


@pytest.mark.parametrize("lab", [PAGED, KERNEL], ids=lambda lab: lab.name)
def test_the_file_is_the_original_less_the_answers(lab):
    source = todays(lab)
    before = functions(lab.source.read_text("utf-8"))
    after = functions(source)
    left_out = {contract.function for stage in lab.stages for contract in stage.contracts}
    assert before.keys() == after.keys()
    for name, node in after.items():
        if name in left_out:
            assert [ast.unparse(each) for each in node.body[1:]] == ["raise NotImplementedError"]
            assert "#" not in ast.get_source_segment(source, node)
        else:
            assert ast.dump(node) == ast.dump(before[name])


@pytest.mark.parametrize("lab", [PAGED, KERNEL], ids=lambda lab: lab.name)
def test_no_part_of_an_answer_is_left_in_a_function_of_its_own(lab):
    """Whatever is given is either used by the given code, or offered by a contract."""
    source = todays(lab)
    original = ast.unparse(ast.parse(lab.source.read_bytes()))  # without its comments
    left_out = {contract.function for stage in lab.stages for contract in stage.contracts}
    for name in functions(source).keys() - left_out:
        use = re.compile(rf"(?<!def )\b{name.split('.')[-1]}\(")
        assert use.search(source) or not use.search(original), name


def test_every_check_is_in_the_table():
    listed = {check.run for stages in CHECKS.values() for stage in stages for check in stage}
    for module in (addresses, attention, kernel, pool, scheduling):
        for name in functions(inspect.getsource(module)):
            assert name.startswith("_") or getattr(module, name) in listed, name


@pytest.mark.slow
@pytest.mark.parametrize("stages", range(8))
def test_each_stage_passes_before_the_next_is_begun(student, stages):
    got = messages(student(solved(stages)), PAGED)
    assert got[:stages] == [""] * stages
    assert all(text.startswith("not written yet") for text in got[stages:]), got


def test_the_documented_failure_is_what_is_printed(student, monkeypatch):
    grade_in_this_process(monkeypatch)
    source = fill_in(BLANK, stored(2, "solved"), 2)
    source = source.replace("pop())\n        seq.num_computed = 0", "pop())")
    result = command("lab", student(source).parent, "--check")
    assert result.status == 1
    assert re.findall("passed|FAILED|not written", result.out)[:3] == [
        "passed", "FAILED", "not written",
    ]  # fmt: skip
    assert result.out.endswith(re.search("```text\n(.*?)```", DOC, re.DOTALL)[1])


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("return num_tokens // 0", "ZeroDivisionError"),
        ("return self.blocks_for(num_tokens)", "RecursionError"),
        ("while True: pass", "endless loop"),
        ("while [n for n in range(99)]: continue", "endless loop"),
        ("table = [0]\nfor block in table: table.append(block)", "endless loop"),
        ("return sum(n for n in iter(int, 1))", "endless loop"),
        ("while True: print('again and again')", "printed over"),
        ("print('a clue'); raise SystemExit(0)", "  a clue\n\nStopped by a call to exit"),
        ("return (num_tokens +) 1", "SyntaxError"),
    ],
)
def test_an_exception_or_an_endless_loop_is_shown_with_its_line(student, body, words):
    source, line = stage_1(body)
    message, last = next(worker.messages(str(student(source)), PAGED)), body.splitlines()[-1]
    assert words in message and re.search(rf"line {line}\b.*: {re.escape(last)}$", message)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("import time; time.sleep(99)", "did not return in 5 s"),
        ("x = [0]\nwhile True: x = x + x", "the limit of 2 GB of memory"),
        ("import os; os.abort()", "the end of Python's process"),
        ("input('\\x1b[2J')", "  \\x1b[2J\n\nStopped by a wait for input"),
    ],
)
def test_so_is_a_hang_a_crash_or_a_question(student, monkeypatch, body, words):
    if "sleep" in body:  # filling 2 GB can take longer than this
        monkeypatch.setattr(grader, "MAX_SECONDS", 5)
    source, line = stage_1(body)
    result = command("lab", student(source), "--check")
    assert result.status == 1 and words in result.out
    assert f"line {line}, in blocks_for: {body.splitlines()[-1]}" in result.out


@pytest.mark.slow
def test_the_teachers_loop_grades_each_file_as_the_lab_that_it_is(
    student, tmp_path, monkeypatch, capsys
):
    kernel_lab = stored(2, "solved", "blockwise.py")
    student(solved(3) + "print('noise')", "submissions/a/llama3-paged.py")
    student(kernel_lab, "submissions/a/blockwise.py")
    student("", "submissions/b é.py").write_text(SCRIPT, "utf-16")
    student(kernel_lab + "(", "submissions/c, renamed and broken.py")
    student("", "submissions/d/blockwise.py")
    student(solved(1), "submissions/e/blockwise.py")

    def run_here(words, **how):
        assert words[1:3] == ["-m", "paged_llama"]
        return subprocess.CompletedProcess(words, 0, command(*words[3:]).out)

    grade_in_this_process(monkeypatch)
    monkeypatch.setattr(subprocess, "run", run_here)
    monkeypatch.chdir(tmp_path)
    exec(re.search("```python\n(.*?)```", DOC, re.DOTALL)[1], {})
    rows = re.findall(r"\d of \d", capsys.readouterr().out)
    assert rows == ["4 of 4", "3 of 7", "0 of 7", "0 of 4", "0 of 4", "1 of 7"]


@pytest.mark.slow
def test_a_file_that_ends_python_with_status_0_passes_nothing(student):
    result = command("lab", student("import os; print('noise'); os._exit(0)"), "--check", "--json")
    assert [stage["passed"] for stage in result.json["stages"]] == [False] * 7


def test_a_file_saved_as_utf_16_is_told_so(student):
    (path := student("")).write_text(SCRIPT, "utf-16")
    assert "UTF-16, so save it as UTF-8" in next(worker.messages(str(path), PAGED))


@pytest.mark.slow
def test_the_script_passes(monkeypatch):
    grade_in_this_process(monkeypatch)
    result = command("lab", ROOT, "--check", "--json")
    stages = [{"name": stage.name, "passed": True, "message": ""} for stage in PAGED.stages]
    assert (result.status, result.json) == (0, {"stages": stages})


PROMPTS = [tokens(18) + tokens(count) for count in (2, 9, 5)]


@pytest.fixture
def flags(tiny, tmp_path):
    """A run on a pool that is small enough to preempt."""
    path = tmp_path / "prompts.json"
    path.write_text(json.dumps([{"prompt_token_ids": prompt} for prompt in PROMPTS]))
    fixed = "3 --max-new-tokens 20 --ignore-eos --device cpu --json --num-blocks 16 --block-size 4"
    return [*fixed.split(), "--attention", "torch", "--model", tiny, "--prompts", path]


def test_the_file_refuses_what_it_cannot_run_yet(student, flags, monkeypatch):
    grade_in_this_process(monkeypatch)
    result = run_file(student(solved(4)), *flags)
    assert_one_message(result, 2, "stage 5", "not written yet", "--check")
    result = run_file(student(solved(5)), *flags, "--samples", 2)
    assert_one_message(result, 2, "--samples needs part 3")


def test_parts_1_and_2_run_the_model_on_the_plain_pool(student, flags, tiny, monkeypatch):
    grade_in_this_process(monkeypatch)
    path = student(solved(5))
    summary = command("lab", path, "--check").out
    assert "Parts 1 and 2 pass" in summary and "--samples" not in summary
    result = run_file(path, *flags)
    assert result.answers == [[greedy(tiny, prompt, 20)] for prompt in PROMPTS]
    assert "plain BlockPool" in result.err
    assert result.stats["preemptions"] and not result.stats["cached_prompt_tokens"]


def test_a_finished_lab_shares_blocks(student, flags, tiny, monkeypatch):
    grade_in_this_process(monkeypatch)
    result = run_file(student(solved()), *flags, "--samples", 2)
    assert result.answers == [[greedy(tiny, prompt, 20)] * 2 for prompt in PROMPTS]
    assert all(result.stats[n] for n in ("preemptions", "cached_prompt_tokens", "copied_blocks"))


@pytest.mark.slow
def test_the_lab_works_from_an_installed_wheel(student, flags, installed, tmp_path):
    env = os.environ | {"PYTHONPATH": str(installed)}
    assert process("-m", "paged_llama", "lab", "fresh", cwd=tmp_path, env=env).status == 0
    assert (tmp_path / "fresh" / "llama3-paged.py").read_text("utf-8") == BLANK
    # float16 needs no CPU kernel, which this copy of the package would have to compile again.
    flags += ["--samples", 2, "--dtype", "float16"]
    result = process(student(solved()), *flags, cwd=tmp_path, env=env)
    assert result.status == 0 and result.stats["copied_blocks"], result.err


@pytest.mark.slow
def test_the_finishing_command_needs_every_stage(student, monkeypatch):
    grade_in_this_process(monkeypatch)
    path = student(solved())
    line = command("lab", path.parent, "--check").out.splitlines()[-1]
    result = run_file(path, *line.split(".py'")[1].split(), "--device", "cpu", "--json")
    assert all(result.stats[n] for n in ("preemptions", "cached_prompt_tokens", "copied_blocks"))
    assert result.answers[0][0] != result.answers[0][1]
