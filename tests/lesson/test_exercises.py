"""Every printout in exercises.md and simulate.md is what its command prints."""

import doctest
import inspect
import re
from functools import cache

import pytest
from support import ROOT, command

from paged_llama import paged
from paged_llama.options import SMALL_MODEL
from paged_llama.tools.simulate import experiment

pytestmark = pytest.mark.slow
EXERCISES = (ROOT / "docs" / "exercises.md").read_text("utf-8")
SIMULATE = (ROOT / "docs" / "simulate.md").read_text("utf-8")
LESSONS = (ROOT / "docs" / "lessons.md").read_text("utf-8")
SIMULATE_COMMAND = "python -m paged_llama simulate"


def sections(page, mark):
    """The page's sections that contain `mark`, by title."""
    return {part.split("\n")[0]: part for part in re.split(r"\n##+ ", page)[1:] if mark in part}


def printed(line, sweep=False, edit=None):
    """What a command line prints. Each runs once, however many tests read it."""
    return run_once(re.sub(r" --plot \S+", "", line).strip(), sweep, edit)


@cache
def run_once(line, sweep, edit):
    """`edit` is only part of the cache's key: `follow` has already made it."""
    _, program, *flags = line.split()
    script = re.fullmatch(r"llama3-(\w+)\.py", program)
    if script:
        machine = ["--model", SMALL_MODEL, "--device", "cpu"]
        budget = [] if "--num-blocks" in flags else ["--kv-memory", "3GB"]
        result = command(script[1], *flags, *machine, *budget)
    else:
        _, name, *flags = flags
        machine = [] if name == "simulate" else ["--device", "cpu"]
        with pytest.MonkeyPatch.context() as patch:
            if not sweep:
                patch.setattr(experiment, "SWEEP", ())  # each block size takes seconds
            result = command(name, *flags, *machine)
    return result.out + result.err


def apply(diff, monkeypatch):
    """A diff is a method's first line, and the lines to put at the top of its body."""
    first_line, *added = (line[1:] for line in diff.splitlines())
    name = re.search(r"def (\w+)", first_line)[1]
    owner = paged.Scheduler if hasattr(paged.Scheduler, name) else paged.BlockManager
    assert first_line in inspect.getsource(owner)

    original = getattr(owner, name)
    arguments = ", ".join(inspect.signature(original).parameters)
    source = ["class Edited:", first_line, *added, f"        return original({arguments})"]
    names = vars(paged) | {"original": original}
    exec("\n".join(source), names)
    monkeypatch.setattr(owner, name, getattr(names["Edited"], name))


def assert_shown(shown, output):
    """Each line shown begins a line of the output, apart from the spacing."""
    lines = [" ".join(line.split()) + " " for line in output.splitlines()]
    for line in shown:
        start = " ".join(line.split()) + " "
        assert any(each.startswith(start) for each in lines), f"{start}\n{output}"


def follow(section, monkeypatch):
    """Do as a reader would: make each edit, and run each example and command."""
    names = {}
    edit = None
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", section, re.MULTILINE | re.DOTALL):
        if language == "diff":
            edit = block
            apply(edit, monkeypatch)
        elif language == "python":
            example = doctest.DocTestParser().get_doctest(block, names, "example", None, 0)
            assert not doctest.DocTestRunner().run(example, clear_globs=False).failed
            names = example.globs
        elif language == "console":
            for session in block.split("$ ")[1:]:
                line, *shown = session.splitlines()
                assert_shown(shown, printed(line, sweep="Lookups" in block, edit=edit))


def figures(output, name):
    """The numbers in the first row of that name."""
    row = next(line for line in output.splitlines() if line.strip().startswith(name))
    return [float(cell.strip("%")) for cell in re.split(r"\s\s+", row.strip())[1:]]


@pytest.mark.parametrize("title", sections(EXERCISES, "<details>"))
def test_an_exercises_answer(title, monkeypatch):
    section = sections(EXERCISES, "<details>")[title]
    assert re.search(r"<details>.*```(console|python).*</details>", section, re.DOTALL)
    follow(section, monkeypatch)


def test_the_small_pool_of_exercise_3_changes_no_answer():
    lines = re.findall(r"\$ (python llama3-paged.py 8 .*)", EXERCISES)
    roomy, tight = (printed(line).split("\n", 1)[1] for line in lines)
    assert "[8]" in roomy and roomy.split("Answered:")[0] == tight.split("Answered:")[0]


@pytest.mark.parametrize("title", sections(SIMULATE, "```console"))
def test_a_printout_of_simulate(title, monkeypatch):
    follow(sections(SIMULATE, "```console")[title], monkeypatch)


def test_the_table_of_where_the_memory_goes():
    rows = re.findall(
        r"^\| (?:Tokens|Reserved|Never|External|Mean batch).*? \| (.*) \|", SIMULATE, re.M
    )
    columns = zip(*(row.split(" | ") for row in rows), strict=True)
    output = printed(SIMULATE_COMMAND, sweep=True)
    names = ["Max", "Pow2", "Oracle", "exact first fit", "Paged"]
    for name, cells in zip(names, columns, strict=True):
        assert figures(output, name) == [float(cell.split()[0]) for cell in cells]


def test_the_papers_figure_2():
    output = printed(SIMULATE_COMMAND, sweep=True)
    for name, share in {"Max": 20.4, "Pow2": 26.8, "Oracle": 38.2, "Paged": 96.3}.items():
        assert figures(output, name)[0] == pytest.approx(share, abs=5)
    # How Max divides depends on the answers' length, so that takes the paper's mean.
    assert figures(output, "longer answers")[:4] == pytest.approx([20.4, 13.3, 57.3, 8.9], abs=5)
    assert "25.7% is the buddy allocator's rounding and 13.1% is gaps" in output


def test_the_papers_figure_12():
    output = printed(f"{SIMULATE_COMMAND} --rate 8")
    gains = dict(re.findall(r"^(\w+) +[\d.]+ +([\d.]+)x", output, re.M))
    assert 2.7 < float(gains["Max"]) < 8
    assert 1.7 < float(gains["Oracle"]) < 2.7
    assert "Overloaded, so more requests would wait longer: Max, Pow2, Oracle, Paged." in output


@pytest.mark.parametrize(
    "row", re.findall(r"^\| ((?:no flag|`--).*? \| \d+\.\d \|.*) \|", SIMULATE, re.M)
)
def test_a_row_of_what_preemption_costs(row):
    flags, tokens, *work = row.split(" | ")
    flags = "" if flags.startswith("no flag") else flags.strip("`")
    output = printed(f"{SIMULATE_COMMAND} 500 {flags}")
    assert_shown([f"Paged (blocks of 16) {tokens}%", f"Paged {' '.join(work)}"], output)


def test_the_windows_demonstration(monkeypatch):
    follow(sections(LESSONS, "```console")["A sliding window"], monkeypatch)
