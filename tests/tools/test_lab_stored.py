"""A lab folder is a student's stored work. Those of every version still grade and run the model."""

import json
import os
import runpy

import pytest
from support import ROOT, assert_one_message, greedy, process, tokens
from support.labs import STORED, fill_in, grade_in_this_process, messages, run_file, stored

from paged_llama.request import Request
from paged_llama.tools.lab.stages import KERNEL, PAGED

VERSIONS = [1, 2, 3]
PROMPTS = [tokens(18) + tokens(count) for count in (2, 9, 5)]


@pytest.fixture
def flags(tiny, tmp_path):
    """A run on a pool that is small enough to preempt."""
    path = tmp_path / "prompts.json"
    path.write_text(json.dumps([{"prompt_token_ids": prompt} for prompt in PROMPTS]))
    fixed = "3 --max-new-tokens 20 --ignore-eos --device cpu --json --num-blocks 16 --block-size 4"
    return [*fixed.split(), "--model", tiny, "--prompts", path]


@pytest.fixture
def right(tiny):
    return [[greedy(tiny, prompt, 20)] for prompt in PROMPTS]


@pytest.mark.slow
@pytest.mark.parametrize("version", VERSIONS)
def test_a_solved_folder_passes_every_stage_and_shares_blocks(version, flags, right, monkeypatch):
    grade_in_this_process(monkeypatch)
    path = STORED / f"version-{version}" / "solved" / "llama3-paged.py"
    result = run_file(path, *flags, "--samples", 2)  # refused unless all seven stages pass
    assert result.status == 0, result.err
    assert result.answers == [answer * 2 for answer in right]
    for figure in ("preemptions", "cached_prompt_tokens", "copied_blocks"):
        assert result.stats[figure] > 0


@pytest.mark.slow
def test_a_solved_kernel_lab_passes_every_stage_and_runs(flags, right, tmp_path):
    """In a process of its own, and beside a first lab that is still blank."""
    (tmp_path / "llama3-paged.py").write_text(stored(2, "blank"), "utf-8")
    (tmp_path / "blockwise.py").write_text(stored(2, "solved", "blockwise.py"), "utf-8")
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    result = process("blockwise.py", *flags, cwd=tmp_path, env=env)
    assert result.status == 0, result.err
    assert result.answers == right


@pytest.mark.slow
@pytest.mark.parametrize("version", VERSIONS)
def test_a_half_done_folder_runs_on_the_plain_pool(version, flags, right, tmp_path, monkeypatch):
    grade_in_this_process(monkeypatch)
    path = tmp_path / "llama3-paged.py"
    path.write_text(fill_in(stored(version, "blank"), stored(version, "solved"), 5), "utf-8")
    result = run_file(path, *flags, "--attention", "torch")
    assert result.status == 0, result.err
    assert "stage 6 (fork with copy-on-write) is not written yet" in result.err
    assert result.answers == right
    assert result.stats["preemptions"] and not result.stats["cached_prompt_tokens"]


@pytest.mark.parametrize(
    ("version", "lab"), [*((each, PAGED) for each in VERSIONS), (2, KERNEL), (3, KERNEL)]
)
def test_a_blank_folder_is_not_written_yet(version, lab, flags, monkeypatch):
    grade_in_this_process(monkeypatch)
    path = STORED / f"version-{version}" / "blank" / lab.source.name
    for message in messages(path, lab):
        assert message.startswith("not written yet"), message
    assert_one_message(run_file(path, *flags), 2, "stage 1", "not written yet", "--check")


@pytest.mark.parametrize("version", VERSIONS)
def test_a_student_can_print_a_sequence_and_the_pool(version):
    script = runpy.run_path(str(STORED / f"version-{version}" / "solved" / "llama3-paged.py"))
    seq = script["Sequence"](Request([1, 2, 3], 1), [1, 2, 3])
    pool = script["BlockManager"](4, 2)
    assert pool.allocate(seq)
    assert "[0, 1]" in repr(seq)
    assert "free" in repr(pool)
