"""The promises made about the two scripts as things to read, run and install."""

import doctest
import re
from itertools import accumulate

import pytest
import torch
from support import ROOT, command, greedy, process, tokens

from paged_llama import cli, paged
from paged_llama.__main__ import COMMANDS
from paged_llama.options import DATA
from paged_llama.prompts.traces import read_lengths
from paged_llama.request import Request

NAIVE, PAGED = ((ROOT / f"llama3-{name}.py").read_text("utf-8") for name in ("naive", "paged"))


def test_the_model_is_the_same_in_both_scripts():
    naive_model, paged_model = (text.split("# ---- ")[1] for text in (NAIVE, PAGED))
    assert "def forward" in naive_model and naive_model == paged_model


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


def test_the_printout_gives_the_waste_as_a_share_of_what_is_set_aside_and_of_the_budget(tiny):
    """One step, in which a row of 128 slots holds a prompt of 32 tokens. Two rows would fit."""
    flags = "--model", tiny, "--device", "cpu", "--prompt", "x" * 14, "--max-new-tokens", 1
    out = command("naive", *flags, "--max-seq-len", 128, "--kv-memory", 2 * 128 * 512).out
    assert "49.15 kB (75.0%) of the 65.54 kB set aside, 37.5% of the 131.07 kB budget" in out
    assert re.search(r"^Throughput: 1 token in .* tokens/s$", out, re.M)


def test_numbers_are_written_in_one_way(tiny):
    flags = "--model", tiny, "--device", "cpu", "--prompt", "Hi", "--max-new-tokens", 1
    result = command("paged", 1100, *flags, "--max-batch-tokens", 99_999, "--show", 0)
    assert "Answered: 1,100 of 1,100 requests, 1,100 at once" in result.out
    assert "for 1,100 requests, so they repeat" in result.err


def test_slots_that_await_their_chunk_of_a_prompt_are_not_waste(decode):
    flags = "--max-batch-tokens", 100, "--max-seq-len", 1010
    assert decode("paged", [tokens(1000)], 4, *flags).stats["fragmented_fraction"] < 0.01


def test_a_naive_prompt_that_awaits_its_turn_is_not_waste(decode):
    stats = decode("naive", [tokens(63), tokens(63, 1)], 1, "--max-seq-len", 64).stats
    assert stats["fragmented_fraction"] == 1 / 64


@pytest.mark.parametrize("samples", [1, 2])
def test_the_order_of_admission_lasts(samples):
    scheduler = paged.Scheduler(paged.BlockManager(99, 4), 1024, 99)
    for token in range(3):
        scheduler.add(Request([token] * 5, max_tokens=9, samples=samples))
    scheduler.waiting.reverse()
    steps = paged.decode(scheduler, lambda work: torch.zeros(len(work), 1))
    next(steps)
    order = [(seq.tokens[0], seq.sample) for seq, _ in next(steps)]
    assert order == [(token, sample) for token in (2, 1, 0) for sample in range(samples)]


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


def test_the_readmes_lines_are_those_of_the_scripts():
    readme = (ROOT / "README.md").read_text("utf-8")
    excerpts = dict(re.findall(r"```python\n# llama3-(\w+).py\n(.*?)```", readme, re.DOTALL))
    for name, source in ("naive", NAIVE), ("paged", PAGED):
        quoted = set(re.findall(r"^[^#\n].*", excerpts[name], re.MULTILINE))
        assert len(quoted) >= 3 and quoted <= {line.strip() for line in source.splitlines()}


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


@pytest.mark.parametrize("name", ["naive", "paged", *COMMANDS])
def test_the_docs_name_every_flag(name):
    pages = [ROOT / "docs" / f"{page}.md" for page in ("reference", name)]
    text = " ".join(page.read_text("utf-8") for page in pages if page.exists())
    flags = set(re.findall(r"^  (--[\w-]+)", command(name, "--help").out, re.MULTILINE))
    assert flags and flags - set(re.findall(r"--[\w-]+", text)) == set()


def test_links_between_the_pages_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text("utf-8")):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            assert target.exists(), (page.name, link)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, (page.name, link)
