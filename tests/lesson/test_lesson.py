"""The promises made about the two scripts as things to read, run and install."""

import ast
import doctest
import re
from itertools import accumulate

import pytest
import torch
from support import ROOT, command, greedy, process, tokens

from paged_llama import cli, paged
from paged_llama.__main__ import COMMANDS
from paged_llama.cli.arguments import SCRIPTS
from paged_llama.options import DATA
from paged_llama.prompts.traces import read_lengths
from paged_llama.request import Request

NAIVE, PAGED = ((ROOT / f"llama3-{name}.py").read_text("utf-8") for name in ("naive", "paged"))


def test_line_budgets():
    docstrings = {
        line
        for node in ast.walk(ast.parse(PAGED))
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        for line in range(node.lineno, node.end_lineno + 1)
    }
    lines = PAGED.splitlines()
    code = [n for n, line in enumerate(lines, 1) if line.strip()[:1] not in ("", "#")]
    assert len(set(code) - docstrings) < 320 and len(lines) <= 460
    assert len(NAIVE.splitlines()) <= 160
    assert sum(len(line) > 90 for line in lines) < 10


def test_the_model_is_the_same_in_both_scripts():
    naive_model, paged_model = (text.split("# ---- ")[1] for text in (NAIVE, PAGED))
    assert "def forward" in naive_model and naive_model == paged_model


def test_paging_is_over_by_about_line_200():
    assert PAGED.split("# ---- 2.")[0].count("\n") < 210


@pytest.fixture
def edited(monkeypatch):
    """Have the commands run a copy of a script with some of its text replaced."""

    def edit(source, old, new):
        assert source.count(old) == 1
        copy, main = {"__name__": "copy"}, cli.main
        exec(source.replace(old, new), copy)
        monkeypatch.setattr(cli, "main", lambda name: main(name, copy["generate"]))

    return edit


PROMPTS = [tokens(18) + tokens(count) for count in (2, 25, 9, 14)]
TIGHT = "--num-blocks", 16, "--block-size", 4, "--max-batch-tokens", 30


def test_parts_1_and_2_are_a_whole_decoder(edited, decode, tiny):
    part_3 = re.search(r"# ---- 3\. .*(?=# ---- Running)", PAGED, re.DOTALL)[0]
    plain = "class BlockManager(BlockPool):\n    def __init__(self, n, size, *_):\n"
    edited(PAGED, part_3, f"{plain}        super().__init__(n, size)\n")
    result = decode("paged", PROMPTS, 20, *TIGHT)
    assert result.answers == [[greedy(tiny, prompt, 20)] for prompt in PROMPTS]
    assert result.stats["preemptions"] and not result.stats["saved_bytes"]


@pytest.mark.parametrize("rule", [min, max])
def test_any_victim_is_safe(monkeypatch, decode, tiny, rule):
    monkeypatch.setattr(
        paged.Scheduler, "victim", lambda _, seqs: rule(seqs, key=lambda seq: len(seq.tokens))
    )
    result = decode("paged", PROMPTS, 20, *TIGHT, "--samples", 2)
    assert result.answers == [[greedy(tiny, prompt, 20)] * 2 for prompt in PROMPTS]
    assert result.stats["preemptions"]


@pytest.mark.parametrize(
    ("owner", "name", "wrong", "error"),
    [
        (paged.Scheduler, "victim", lambda self, _: self.running[0], "one of the candidates"),
        (paged.Scheduler, "admit", lambda self: False, "an empty step"),
        (paged.BlockManager, "take", lambda self: -1, "no such block"),
        (paged.BlockPool, "blocks_for", lambda self, n: n // 4, "index out of range"),
        (paged, "accumulate", lambda ns: accumulate(n + 99 for n in ns), "too short"),
    ],
)
def test_a_wrong_edit_is_a_python_error(monkeypatch, decode, owner, name, wrong, error):
    monkeypatch.setattr(owner, name, wrong)
    with pytest.raises((AssertionError, IndexError, ValueError), match=error):
        decode("paged", PROMPTS, 20, *TIGHT)


@pytest.mark.parametrize(("name", "source"), [("naive", NAIVE), ("paged", PAGED)], ids=len)
@pytest.mark.parametrize("function", ["rms_norm", "rope", "swiglu"])
def test_the_printed_model_is_what_runs(edited, decode, name, source, function):
    line = re.search(rf"def {function}\(.*\n", source)[0]
    edited(source, line, f"{line}    raise LookupError\n")
    with pytest.raises(LookupError):
        decode(name, [tokens(3)], 1)


@pytest.mark.parametrize("start", ["llama3-naive.py", "llama3-paged.py", "-m paged_llama beam"])
def test_help_does_not_import_torch(start):
    result = process("-X", "importtime", *start.split(), "--help")
    assert result.status == 0 and "--kv-memory" in result.out
    assert "argparse" in result.err and "torch" not in result.err


def test_printout(tiny):
    result = command(
        "paged", 3, "--model", tiny, "--prompt", "Hi", "--num-blocks", 99, "--device", "cpu"
    )
    lines = result.out.splitlines()
    assert (
        lines[0] == f"{tiny} | cpu | float32 | cpu attention | 811.01 kB KV cache (99 blocks of 16)"
    )
    assert lines.count("-" * 80) == 3 and "so they repeat" in result.err
    assert re.fullmatch(r"Fragmented Memory: [\d.]+ kB \([\d.]+%\) of the .* set aside", lines[-1])


@pytest.mark.parametrize("name", ["naive", "paged", "beam"])
def test_show_leaves_out_answers_but_no_refusal_or_figure(tiny, name):
    asked = [word for text in ("a", "b", "c" * 2000, "d") for word in ("--prompt", text)]
    flags = "--model", tiny, "--device", "cpu", "--max-new-tokens", 2, *asked
    for shown, numbers in (0, ["3"]), (1, ["1", "3"]), (9, ["1", "2", "3", "4"]):
        out = command(name, *flags, "--show", shown).out
        assert re.findall(r"^\[(\d)\]", out, re.M) == numbers and "Answered: 3 of 4" in out
    assert sum(map(bool, command(name, *flags, "--show", 0, "--json").answers)) == 3


def test_49_real_lengths_fit_in_3_gb_with_little_waste():
    scheduler = paged.Scheduler(paged.BlockManager(3 * 10**9 // (16 * 46_080), 16), 1024, 999)
    for index, (prompt, answer) in enumerate(read_lengths(str(DATA / "workload-lengths.csv"))[:49]):
        scheduler.add(Request([index] * prompt, answer))
    list(paged.decode(scheduler, lambda work: torch.zeros(len(work), 1)))
    assert scheduler.stats.peak_running == 49 and scheduler.stats.fragmented_fraction < 0.04


def test_the_guides_worked_example():
    failed, tried = doctest.testfile(
        str(ROOT / "docs" / "guide.md"), module_relative=False, encoding="utf-8"
    )
    assert tried > 10 and not failed


@pytest.mark.slow
def test_the_python_pages_examples_run(capsys):
    page = (ROOT / "docs" / "python.md").read_text("utf-8")
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, {})
    printed = capsys.readouterr().out
    assert "32 prompt tokens came from the prefix cache" in printed and "' Paris'" in printed


@pytest.mark.parametrize("name", [*SCRIPTS, *COMMANDS])
def test_the_docs_name_every_flag(name):
    pages = [ROOT / "docs" / f"{page}.md" for page in ("reference", name)]
    text = " ".join(page.read_text("utf-8") for page in pages if page.exists())
    flags = set(re.findall(r"^  (--[\w-]+)", command(name, "--help").out, re.MULTILINE))
    assert flags and flags - set(re.findall(r"--[\w-]+", text)) == set()


def test_links_between_the_pages_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text("utf-8")):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            assert target.exists(), (page.name, link)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, (page.name, link)
