"""Speculative decoding: give back a table's tail.               python -m paged_llama speculate 4

A step of five tokens costs little more than a step of one, as both wait for the same weights. So
guess how a sequence goes on, and compute the guesses in the same step as its newest token. Each
row of logits then says what really comes next, and so whether the following guess was right:

    computed    sat | on   the   rug  again        the newest token, then four guesses
    chosen      on    the  mat                     three tokens in one step; "rug" was wrong

The guesser is prompt lookup: find the latest few tokens earlier in the sequence, and take what
followed them there. Every token is still chosen by the model, so in float32 the answers are those
of llama3-paged.py. In 16 bits, a larger step rounds differently, which can tip a close choice.

Nothing is erased after a wrong guess. `num_computed` goes back, later tokens overwrite the slots,
and a block that held only wrong guesses returns to the pool.
"""

import argparse
from collections.abc import Iterator
from functools import partial

import numpy as np
from torch import Tensor

from paged_llama import kernels, paged
from paged_llama.cli import driver
from paged_llama.cli.flags import options_from
from paged_llama.extras.flags import DEFAULT_DRAFT
from paged_llama.paged import Sequence, Status, Work
from paged_llama.run import Run, prepare

LONGEST_MATCH = 8  # the most tokens that are looked up
# A step with fewer tokens than this spends its time reading the weights, so guesses are nearly
# free. In a larger step they cost time, and only the longest match is worth a guess.
SMALL_STEP = 8


def look_up(tokens: list[int], max_guesses: int) -> tuple[int, list[int]]:
    """Find the longest ending of `tokens` that also appears earlier in them.

    Returns its length, and the tokens that followed its first appearance.
    """
    ids = np.array(tokens)
    ends = np.arange(len(ids) - 1)  # the positions at which an earlier appearance may end
    matched = 0
    while matched < LONGEST_MATCH:
        # Keep the appearances that also match one token further back.
        longer = ends[ends >= matched]
        longer = longer[ids[longer - matched] == ids[-1 - matched]]
        if len(longer) == 0:
            break
        ends = longer
        matched += 1
    if matched == 0:
        return 0, []
    after = ends[0] + 1
    return matched, tokens[after : after + max_guesses]


class Speculator(paged.Scheduler):
    """From `schedule` until `extend`, a sequence's guesses are at the end of its `tokens`."""

    def __init__(
        self, blocks: paged.BlockPool, max_batch_tokens: int, max_running: int, *, draft: int
    ) -> None:
        super().__init__(blocks, max_batch_tokens, max_running)
        self.draft = draft  # the most guesses for one sequence in one step
        self.guesses: dict[Sequence, list[int]] = {}  # those of the current step
        self.drafted_tokens = 0
        self.accepted_tokens = 0
        self.report()

    def schedule(self) -> Work:
        """Guesses come last, and get only the tokens and blocks that nobody else has needed."""
        usual_work = super().schedule()
        step_tokens = sum(count for _, count in usual_work)
        self.guesses = {}
        work: Work = []
        for seq, count in usual_work:
            guesses = self.guess(seq, count, step_tokens)
            if guesses:
                self.append_guesses(seq, guesses)
                step_tokens += len(guesses)
            work.append((seq, count + len(guesses)))
        return work

    def guess(self, seq: Sequence, count: int, step_tokens: int) -> list[int]:
        """How seq may go on, if this step computes its newest token and has room for more."""
        answered = len(seq.tokens) - len(seq.request.prompt)
        reaches_newest_token = seq.num_computed + count == len(seq.tokens)
        if answered == 0 or not reaches_newest_token:
            return []
        available_blocks = len(seq.block_table) + len(self.blocks.free)
        max_guesses = min(
            self.draft,
            seq.request.max_tokens - answered - 1,  # an answer's last token is never computed
            available_blocks * self.blocks.block_size - len(seq.tokens),
            self.max_batch_tokens - step_tokens,
        )
        matched, guesses = look_up(seq.tokens, max_guesses)
        worth_it = step_tokens < SMALL_STEP or matched == LONGEST_MATCH
        return guesses if worth_it else []

    def append_guesses(self, seq: Sequence, guesses: list[int]) -> None:
        """Give the guesses slots. They are not published, as nobody may share a guess."""
        self.guesses[seq] = guesses
        seq.tokens += guesses
        # This must not call `allocate`. Another sequence may by now share a block that seq is
        # about to fill. Copy-on-write would move seq to a copy, and leave that block unfilled.
        while len(seq.block_table) < self.blocks.blocks_for(len(seq.tokens)):
            seq.block_table.append(self.blocks.take())

    def compute(self, cache: paged.KVCache, work: Work) -> Tensor:
        """The usual row of logits for each sequence, and below those a row after each guess."""
        newest_tokens: list[int] = []  # as indices into the step's tokens
        guessed_tokens: list[int] = []
        end = 0
        for seq, count in work:
            end += count
            first_guess = end - len(self.guesses.get(seq, []))
            newest_tokens.append(first_guess - 1)
            guessed_tokens.extend(range(first_guess, end))
        device = cache.keys.device
        batch = paged.Batch(work, self.blocks.block_size, device)
        batch.last = kernels.int32(newest_tokens + guessed_tokens, device)
        return cache.compute(work, batch)

    def extend(self, ready: dict[Sequence, int], logits: Tensor) -> None:
        """Extend the sequences with no guesses together, and then each of the others."""
        counts = [len(guesses) for guesses in self.guesses.values()]
        usual_logits, *guess_logits = logits.split([len(logits) - sum(counts), *counts])
        without_guesses = {seq: row for seq, row in ready.items() if seq not in self.guesses}
        super().extend(without_guesses, usual_logits)
        for seq, after_guesses in zip(self.guesses, guess_logits, strict=True):
            self.verify(seq, usual_logits[ready[seq]], after_guesses)
            self.trim_table(seq)
        self.drafted_tokens += sum(counts)
        self.report()

    def verify(self, seq: Sequence, after_newest: Tensor, after_guesses: Tensor) -> None:
        """Take the guesses off again. Then choose tokens, for as long as each was guessed."""
        guesses = self.guesses[seq]
        del seq.tokens[-len(guesses) :]
        seq.num_computed = len(seq.tokens)
        self.choose_token(seq, after_newest)
        for guess, after_guess in zip(guesses, after_guesses, strict=True):
            if seq.status is Status.FINISHED or seq.tokens[-1] != guess:
                break
            # The guess was right, so its key and value are in the cache already.
            self.blocks.publish(seq, seq.num_computed, seq.num_computed + 1)
            seq.num_computed += 1
            self.accepted_tokens += 1
            self.choose_token(seq, after_guess)

    def choose_token(self, seq: Sequence, row: Tensor) -> None:
        """Append one token in the script's way: sample it, and stop if it ends the answer."""
        super().extend({seq: 0}, row.unsqueeze(0))

    def trim_table(self, seq: Sequence) -> None:
        """Give back the blocks that hold only wrong guesses."""
        while len(seq.block_table) > self.blocks.blocks_for(seq.num_computed):
            self.blocks.give_back(seq.block_table.pop())

    def report(self) -> None:
        """Put the counts in the JSON and the printout."""
        self.stats.extra["drafted_tokens"] = self.drafted_tokens
        self.stats.extra["accepted_tokens"] = self.accepted_tokens
        self.stats.remarks = [
            f"Speculation: {self.accepted_tokens:,} of {self.drafted_tokens:,} guesses were right"
        ]


def generate(run: Run, draft: int = DEFAULT_DRAFT) -> Iterator[Work]:
    cache = paged.KVCache(run)
    scheduler = paged.start(run, cache, partial(Speculator, draft=draft))
    assert isinstance(scheduler, Speculator)
    return paged.decode(scheduler, partial(scheduler.compute, cache))


def main(args: argparse.Namespace) -> int:
    run = prepare(options_from(args))
    return driver.answer(run, partial(generate, draft=args.draft))
