"""The lab's checks catch wrong edits of a solution, and pass those that are merely different."""

import pytest
from support.labs import fill_in, messages, stored, todays

from paged_llama.tools.lab import worker
from paged_llama.tools.lab.checks.table import CHECKS
from paged_llama.tools.lab.stages import PAGED
from paged_llama.tools.lab.student import StudentFile

# The edits are made in a stored solution, so that llama3-paged.py can be reworded freely. Its
# functions are then put into today's blank file as well.
SOLUTION = stored(1, "solved")
TODAYS_BLANK = todays(PAGED)
ATTEND = "out.append(kernels.causal_attention(query, k, v))"
SDPA = (
    "out.append(torch.nn.functional.scaled_dot_product_attention("
    "*(x.transpose(0, 1) for x in (query, k, v)), enable_gqa=True, {}).transpose(0, 1))"
)
MASK = "attn_mask=torch.ones(len(query), len(k)).tril(length - len(query)).bool()"
ROUNDED_UP = "(num_tokens + self.block_size - 1) // self.block_size"
WRITES = """\
        k_pool[batch.blocks, batch.offsets] = k
        v_pool[batch.blocks, batch.offsets] = v
"""
READ = "self.attention(q, k_pool, v_pool, batch)"
PUBLISH = "self.blocks.publish(seq, seq.num_computed, seq.num_computed + count)"
CHILD = "child = Sequence(parent.request, parent.tokens, sample)"
CONTENTS = "(seq.hashes[-1:], seq.tokens[start : start + self.block_size])"

# The stage that must be the first to fail, words of its report, and the edits: old, new, ...
MISTAKES = {
    "rounds down": (1, "Got:      1", ROUNDED_UP, "num_tokens // self.block_size"),
    "one block too many": (1, "blocks_for(4)", ROUNDED_UP, "num_tokens // self.block_size + 1"),
    "a float": (1, "Got:      2.0", ROUNDED_UP, "-(-num_tokens // float(self.block_size))"),
    "never the last block": (2, "needs 2", "if missing > len", "if missing >= len"),
    "allocates it all again": (2, "length of a's table", " - len(seq.block_table)\n", "\n"),
    "keeps half an allocation": (
        2, "no change",
        "if missing > len(self.free):\n",
        "if missing > len(self.free):\n"
        "            seq.block_table += [self.take() for _ in list(self.free)]\n",
    ),
    "a remainder test": (
        2, "length of b's table",
        "range(missing))", "range(missing) if len(seq.tokens) % self.block_size)",
    ),
    "a leak": (2, "neither", "self.give_back(seq.block_table.pop())", "seq.block_table.pop()"),
    "a freed table is kept": (
        2, "a's table to be []",
        "while seq.block_table:", "for block in seq.block_table:", "seq.block_table.pop()", "block",
    ),
    "wrong state after recompute": (
        2, "a.num_computed to be 0", "pop())\n        seq.num_computed = 0", "pop())",
    ),
    "logical for physical": (3, "(7, 0)", "block_table[logical], offset", "logical, offset"),
    "no offset": (3, "position=4", "[logical], offset", "[logical], position"),
    "blocks in the pool's order": (4, "out of order", "v_pool[table]", "v_pool[table.sort()[0]]"),
    "junk in unwritten slots is masked": (
        4, "NaN", "[:length]  #", "  #", "[:length]\n", "\n", ATTEND, SDPA.format(MASK),
    ),
    "mask lined up with the first key": (
        4, "its attention to positions 0 to 0", ATTEND, SDPA.format("is_causal=True"),
    ),
    "no mask": (4, "its attention to positions 0 to 5", ATTEND, SDPA.format("")),
    "reads before it writes": (
        4, "NaN", WRITES, f"        out = {READ}\n{WRITES}", f"return {READ}", "return out",
    ),
    "writes in a copy": (
        4, "self.keys[1, ",
        "k_pool[batch.blocks, batch.offsets]",
        "k_pool.flatten(0, 1)[batch.blocks * k_pool.shape[1] + batch.offsets]",
    ),
    "ignores the budget": (5, "at most 3 tokens", "computed, budget)", "computed, 99)"),
    "no chunk after a chunk": (
        5, "over the budget",
        "count = min(len(seq.tokens) - seq.num_computed, budget)",
        "count = 1 if seq.num_computed else min(len(seq.tokens), budget)",
    ),
    "static batching": (5, "in the work too", "< self.max_running\n", "< 1\n"),
    "too many run": (5, "at most 2 running", "< self.max_running\n", "<= self.max_running\n"),
    "overtaking": (5, "arrival", "waiting[0]", "waiting[-1]", "waiting.popleft()", "waiting.pop()"),
    "a victim goes last": (5, "front of the queue", "appendleft(seq)", "append(seq)"),
    "a victim keeps its blocks": (
        5, "which waits", "num_computed)\n        self.blocks.release(seq)", "num_computed)",
    ),
    "a victim loses its answer": (
        5, "b.tokens to be",
        "seq.status = Status.WAITING\n        self.waiting",
        "seq.status, seq.tokens = Status.WAITING, list(seq.request.prompt)\n        self.waiting",
    ),
    "a victim is in the step": (
        5, "twice in the work", "make_room(self.running[len(work) :])", "make_room(self.running)",
    ),
    "nobody gives way": (5, "preemption", "self.make_room(self.running[len(work) :])", "break"),
    "livelock": (5, "endless loop", "self.make_room(self.running[len(work) :])", "pass"),
    "prefixes are not offered": (5, "calls of publish", PUBLISH, "pass"),
    "a fork shares its table": (
        6, "a list of its own",
        "parent.block_table)", "parent.block_table); child.block_table = parent.block_table",
    ),
    "a fork is not counted": (
        6, "ref_count",
        "self.blocks.share(child, parent.block_table)", "child.block_table += parent.block_table",
    ),
    "answers depend on the batch": (6, "random", CHILD, f"{CHILD}; child.random = parent.random"),
    "double free": (6, "both", "if self.ref_count[block] == 0:", "if True:"),
    "writes in a shared block": (6, "get a copy", "        if must_copy:", "        if False:"),
    "copies a full block": (
        6, "full blocks stay shared",
        "logical = seq.num_computed //", "logical = max(seq.num_computed - 1, 0) //",
    ),
    "the last holder copies": (6, "to keep block", "[logical]] > 1", "[logical]] > 0"),
    "copies backwards": (6, "on_copy", "on_copy(shared, own)", "on_copy(own, shared)"),
    "keeps the copy's source": (6, "ref_count", "self.give_back(shared)", "pass"),
    "fork with no room": (6, "no free block for a copy", "missing + must_copy", "missing"),
    "whole prompt cached": (7, "cached whole", "(len(seq.tokens) - 1) //", "len(seq.tokens) //"),
    "stale key": (7, "found until it is taken", "if block in self.hash_of:", "if False:"),
    "key says too little": (7, "key and value", "(seq.hashes[-1:], ", "("),
    "key has only the position": (7, "different beginnings", "(seq.hashes[-1:], ", "(start, "),
    "key runs digits together": (
        7, "same digits", CONTENTS, "''.join(map(str, seq.tokens[: start + self.block_size]))",
    ),
    "hits after a gap": (7, "key and value", "    break\n", "    continue\n"),
    "counted as hits and as free": (
        7, "a free one does", "sum(self.ref_count[block] > 0 for block in hits)", "len(hits)",
    ),
    "hits in use cost a block": (7, "costs no free block", " - in_use\n", "\n"),
    "a hit stays on the free list": (7, "both", "self.free.pop(block, None)", "pass"),
    "offers a block too soon": (
        7, "last token is computed", "end // self.block_size", "len(seq.tokens) // self.block_size",
    ),
    "offers a block too late": (
        7, "from the prefix cache", "end // self.block_size", "(end - 1) // self.block_size",
    ),
    "shared prefix in one step": (
        7, "arrive together",
        PUBLISH, "pass",
        "        return work\n",
        f"        for seq, count in work:\n            {PUBLISH}\n        return work\n",
    ),
    "two blocks under one key": (
        7, "hash_of: {0: h1, 1: h1}", "logical) not in self.block_of", "logical)",
    ),
    "float32 whatever it is given": (4, "bfloat16", "torch.cat(out)", "torch.cat(out).float()"),
    "scales q in place": (
        4, "q to be left as it was", ATTEND, ATTEND.replace("query, k", "query.mul_(2), k / 2"),
    ),
    "ignores self.attention": (4, "self.attention", READ, READ.replace("self.", "torch_")),
    "heads paired wrongly": (
        4, "h % G", ATTEND, ATTEND.replace("k, v", "k.repeat(1, 3, 1), v.repeat(1, 3, 1)"),
    ),
    "a status as text": (
        5, "Got:      'RUNNING'", "seq.status = Status.RUNNING", "seq.status = 'RUNNING'",
    ),
    "block 0 is false": (7, "takes 0 for false", "logical))) is None:", "logical))) in (None, 0):"),
    "hashes grow at every call": (
        7, "hashes [h1, h2, h3",
        "while len(seq.hashes) <= logical:", "for i in range(logical + 1):",
        "start = len(seq.hashes) *", "start = i *",
    ),
    "cannot be turned off": (7, "turned off", "if self.prefix_cache and ", "if "),
}  # fmt: skip

TAKE = "self.free.popitem(last=False)[0]"
ALSO_RIGHT = {
    "a fork takes its parent's status": (
        "child.status = Status.RUNNING", "child.status = parent.status",
    ),
    "no figures for the printout": (
        "if seq.request.cached_tokens is None:", "if False:", "self.copies += 1", "pass",
        "self.stats.preemptions += 1", "pass", "max(seq.num_lost, seq.num_computed)", "0",
    ),
    "ordinary habits": (
        f"return {ROUNDED_UP}",
        "import io, sys; sys.stdout.reconfigure(encoding='utf-8'); "
        f"sys.stdout = io.TextIOWrapper(sys.stdout.buffer); return {ROUNDED_UP}",
    ),
    "last freed, first taken": (TAKE, "self.free.popitem()[0]"),
    "any free block": (
        f"return {TAKE}",
        "import random; block = random.Random(len(self.free)).choice(list(self.free)); "
        "del self.free[block]; return block",
    ),
    "another victim, release order, key and attention": (
        "candidates[-1]", "min(candidates, key=lambda seq: len(seq.tokens))",
        "seq.block_table.pop()", "seq.block_table.pop(0)",
        "hashlib.sha256(repr(contents).encode()).digest()", "repr(contents)",
        ATTEND, SDPA.format(MASK),
    ),
    "the newer of two equal blocks is kept": (
        "logical) not in self.block_of:\n",
        "logical):\n                self.hash_of.pop(self.block_of.get(seq.hashes[logical]), 0)\n",
    ),
    "nobody starts after a preemption": (
        "budget = self.max_batch_tokens",
        "budget, before = self.max_batch_tokens, len(self.running)",
        "or self.admit()", "or ((len(self.running) >= before or not work) and self.admit())",
    ),
}  # fmt: skip


def edited(*edits):
    source = SOLUTION
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    return source


def first_failure(path, stages):
    """The stage and the report of the first check that fails, without running any after it."""
    student = StudentFile(str(path))
    student.load()
    for stage in stages:
        for check in CHECKS["paged"][stage - 1]:
            report = worker.run_check(check, student)
            if report:
                return stage, report
    return None, ""


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_fails_its_own_stage_first(tmp_path, name):
    stage, words, *edits = MISTAKES[name]
    old = tmp_path / "version-1.py"
    old.write_text(edited(*edits), "utf-8")
    failed, report = first_failure(old, [stage])
    assert failed == stage and words in report, report

    today = tmp_path / "today.py"
    today.write_text(fill_in(TODAYS_BLANK, edited(*edits)), "utf-8")
    failed, report = first_failure(today, range(1, stage + 1))
    assert failed == stage and words in report, report


@pytest.mark.slow
@pytest.mark.parametrize("name", ALSO_RIGHT)
def test_any_correct_solution_passes(tmp_path, name):
    path = tmp_path / "today.py"
    path.write_text(fill_in(TODAYS_BLANK, edited(*ALSO_RIGHT[name])), "utf-8")
    assert messages(path, PAGED) == [""] * 7
