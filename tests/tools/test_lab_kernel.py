"""The second lab, in which a student writes blockwise attention."""

import re

import pytest
from support import assert_one_message, command, greedy
from support.labs import grade_in_this_process, messages, run_file, stored, todays

from paged_llama.tools.lab.stages import KERNEL

BLANKS = {"version 2": stored(2, "blank", "blockwise.py"), "today": todays(KERNEL)}
SOLUTION = """
    size, group = k_pool.shape[1], q.shape[1] // k_pool.shape[2]
    top, total, mixed = torch.tensor(-math.inf), 0, 0
    for start in range(0, length, size):
        block = table[start // size]
        k, v = (pool[block][: length - start].float() for pool in (k_pool, v_pool))
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        scores = q.float().transpose(0, 1) @ k.permute(1, 2, 0) / math.sqrt(q.shape[2])
        later = start + torch.arange(len(k)) > torch.arange(length - len(q), length)[:, None]
        scores = scores.masked_fill(later, -math.inf)
        new_top = torch.maximum(top, scores.amax(-1, keepdim=True))
        weights, shrink = (scores - new_top).exp(), (top - new_top).exp()
        total = total * shrink + weights.sum(-1, keepdim=True)
        mixed = mixed * shrink + weights @ v.transpose(0, 1)
        top = new_top
    return (mixed / total).transpose(0, 1).to(q.dtype)
"""
# As in flash-decoding: a partial result for each block, and one reduction over all of them.
PARTIAL_RESULTS = """
    size, group = k_pool.shape[1], q.shape[1] // k_pool.shape[2]
    hidden = torch.arange(length) > torch.arange(length - len(q), length)[:, None]
    outputs, log_totals = [], []
    for start in range(0, length, size):
        block = table[start // size]
        k, v = (pool[block][: length - start].float() for pool in (k_pool, v_pool))
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        scores = q.float().transpose(0, 1) @ k.permute(1, 2, 0) / math.sqrt(q.shape[2])
        scores = scores.masked_fill(hidden[:, start : start + size], -math.inf)
        outputs.append(scores.softmax(-1).nan_to_num() @ v.transpose(0, 1))
        log_totals.append(scores.logsumexp(-1, keepdim=True))
    shares = torch.stack(log_totals).softmax(0)
    return (torch.stack(outputs) * shares).sum(0).transpose(0, 1).to(q.dtype)
"""
LOOP = "    for start in"
BLOCK_TOP = "scores.amax(-1, keepdim=True)"
NEW_TOP = f"torch.maximum(top, {BLOCK_TOP})"
MASK = "        scores = scores.masked_fill(later, -math.inf)\n"
ALSO_RIGHT = {
    "a running maximum": SOLUTION,
    "a partial result for each block": PARTIAL_RESULTS,
    "a view of the whole pool": SOLUTION.replace(
        "pool[block][: length - start]",
        "pool.flatten(0, 1)[block * size :][: min(size, length - start)]",
    ),
    "float64": SOLUTION.replace(".float()", ".double()"),
    "a scaled copy of q": SOLUTION.replace(LOOP, f"    q = q * 1\n{LOOP}"),
}
# The stage that must be the first to fail, words of its report, and the edits: old, new, ...
MISTAKES = {
    "no scaling": (1, "not divided by sqrt(D)", " / math.sqrt(q.shape[2])", ""),
    "no maximum": (1, "subtracted", NEW_TOP, "torch.tensor(0.0)"),
    "float64 for a maximum": (
        1, "subtracted", NEW_TOP, "torch.tensor(0.0)", ".float()", ".double()",
    ),
    "a maximum from 0": (1, "near -200", "tensor(-math.inf)", "tensor(0.0)"),
    "one maximum for all heads": (1, "NaN or infinity. Does each query", BLOCK_TOP, "scores.max()"),
    "q is scaled in place": (
        1, "q to be left as it was",
        LOOP, f"    q /= math.sqrt(q.shape[2])\n{LOOP}", " / math.sqrt(q.shape[2])", "",
    ),
    "a pool is changed": (1, "k_pool to be left", LOOP, f"    k_pool.nan_to_num_()\n{LOOP}"),
    "a position from the physical block": (
        1, "physical and logical", "later = start +", "later = block * size +",
    ),
    "a key from the logical block": (
        1, "physical and logical", "table[start // size]", "start // size",
    ),
    "only the first block": (2, "positions 0 to 3", "range(0, length, size)", "[0]"),
    "not carried": (2, "all blocks so far", NEW_TOP, BLOCK_TOP),
    "the sum is not rescaled": (2, "shrink to match", "total * shrink", "total"),
    "the output is not rescaled": (2, "shrink to match", "mixed * shrink", "mixed"),
    "gathers": (2, "copies many blocks", LOOP, f"    k_pool[table]\n{LOOP}"),
    "gathers by cat": (2, "line ", LOOP, f"    torch.cat([v_pool[b] for b in table])\n{LOOP}"),
    "gathers one head": (2, "copies many", LOOP, f"    k_pool[table, :, 0]\n{LOOP}"),
    "gathers the scores": (
        2, "copies many",
        LOOP, f"    kept = []\n{LOOP}", MASK, f"{MASK}        kept.append(scores)\n",
        "    return", "    torch.cat(kept, -1)\n    return",
    ),
    "the whole pool in float64": (2, "copies many", LOOP, f"    k_pool.double()\n{LOOP}"),
    "gathers in a prefill": (3, "copies many", LOOP, f"    if len(q) > 1: k_pool[table]\n{LOOP}"),
    "empty slots": (3, "Is an empty slot read", "[: length - start]", ""),
    "no mask": (3, "its attention to positions 0 to 9", "fill(later,", "fill(later & False,"),
    "one maximum for all queries": (
        3, "maximum of its own", BLOCK_TOP, "scores.amax((1, 2), keepdim=True)",
    ),
    "the maximum before the mask": (
        3, "before the maximum",
        MASK, "", "        weights, shrink", f"{MASK}        weights, shrink",
    ),
    "heads paired wrongly": (4, "h % G", "repeat_interleave(group, 1)", "repeat(1, group, 1)"),
    "one maximum for a group of heads": (
        4, "maximum of its own",
        BLOCK_TOP, f"{BLOCK_TOP}.unflatten(0, (-1, group)).amax(1).repeat_interleave(group, 0)",
    ),
    "float32 always": (4, "bfloat16", ".to(q.dtype)", ""),
    "the whole pool in float32": (
        4, "copies many blocks", LOOP, f"    k_pool = k_pool.float()\n{LOOP}",
    ),
}  # fmt: skip


@pytest.fixture
def student(tmp_path):
    def save(body, version="today"):
        path = tmp_path / "blockwise.py"
        path.write_text(BLANKS[version].replace("    raise NotImplementedError\n", body), "utf-8")
        return path

    return save


@pytest.mark.parametrize("version", BLANKS)
@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_fails_its_own_stage_first(student, name, version):
    stage, words, *edits = MISTAKES[name]
    body = SOLUTION
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in body
        body = body.replace(old, new)
    got = messages(student(body, version), KERNEL)
    report = got[stage - 1]
    assert not any(got[: stage - 1]) and words in report, got
    assert ("sqrt(D)" in report) == (name == "no scaling")
    assert not re.search(r"\ba's\b", "".join(got))  # the first lab's name for a sequence


@pytest.mark.parametrize("name", ALSO_RIGHT)
def test_any_correct_kernel_passes(student, name):
    assert messages(student(ALSO_RIGHT[name]), KERNEL) == [""] * 4


def test_the_shipped_file_passes_and_a_blank_one_gives_nothing_away(tmp_path):
    assert messages(KERNEL.source, KERNEL) == [""] * 4
    assert command("lab", tmp_path, "--kernel").status == 0
    assert (tmp_path / "blockwise.py").read_text("utf-8") == BLANKS["today"]
    assert "einsum" not in BLANKS["today"]
    assert_one_message(command("lab", tmp_path, "--kernel"), 2, "exists", "--kernel --check")


def test_it_answers_a_request_once_it_passes(student, tmp_path, tiny, monkeypatch):
    grade_in_this_process(monkeypatch)
    flags = ["--model", tiny, "--prompt", "Hi", "--max-new-tokens", 5, "--device", "cpu"]
    flags += ["--ignore-eos", "--json"]
    path = student("    raise NotImplementedError\n")
    checked = command("lab", tmp_path, "--kernel", "--check", "--json")
    assert checked.status == 1 and [s["passed"] for s in checked.json["stages"]] == [False] * 4
    assert_one_message(run_file(path, *flags), 2, "stage 1", "not written yet")

    student("    print('mine', file=__import__('sys').stderr)" + SOLUTION)
    assert "Every stage passes" in command("lab", tmp_path, "--kernel", "--check").out
    result = run_file(path, *flags)
    assert result.answers == [[greedy(tiny, result.json["requests"][0]["prompt_token_ids"], 5)]]
    assert "mine" in result.err and "checking the stages" in result.err
