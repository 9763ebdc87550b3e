"""Speculative decoding: give back a table's tail.               python -m paged_llama speculate 4

A step of five tokens costs little more than a step of one, as both wait for the same weights. So
guess how a sequence goes on, and compute the guesses in the same step as its newest token. Each
row of logits then says what really comes next, and so whether the following guess was right:

    computed    sat | on   the   rug  again        the newest token, then four guesses
    chosen      on    the  mat                     three tokens in one step; "rug" was wrong

The guesser is prompt lookup: find the latest few tokens earlier in the sequence, and take what
followed them there. Every token is still chosen by the model, so no answer changes.

Nothing is erased after a wrong guess. `num_computed` goes back, later tokens overwrite the slots,
and a block that held only wrong guesses returns to the pool.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from paged_llama import kernels, paged
from paged_llama.cli import driver
from paged_llama.cli.arguments import SpeculateOptions
from paged_llama.paged import Sequence, Work
from paged_llama.run import Run, prepare

LONGEST = 8  # the most tokens that are looked up
FREE_TOKENS = 8  # a step this small waits for the weights. In a larger one, a guess costs time


def look_up(tokens: list[int], most: int) -> tuple[int, list[int]]:
    """How many of the last tokens came before, and what followed their first appearance."""
    ids, length = np.array(tokens), 0
    ends = np.arange(len(ids) - 1)  # where an earlier appearance may end
    while length < LONGEST:
        longer = ends[(ends >= length) & (ids[ends - length] == ids[-1 - length])]
        if not len(longer):
            break
        ends, length = longer, length + 1
    return length, tokens[ends[0] + 1 :][:most] if length else []


class Speculator(paged.Scheduler):
    """From `schedule` to `extend`, a sequence's guesses are the end of its `tokens`."""

    def __init__(self, *limits: Any, draft: int) -> None:
        super().__init__(*limits)
        self.draft, self.guesses = draft, dict[Sequence, list[int]]()
        self.stats.extra |= {"drafted_tokens": 0, "accepted_tokens": 0}

    def schedule(self) -> Work:
        """Guesses come last, and get only the tokens and blocks that nobody else has needed."""
        work, self.guesses = super().schedule(), {}
        total = sum(count for _, count in work)
        for seq, count in work:
            answered = len(seq.tokens) - len(seq.request.prompt)
            if not answered or seq.num_computed + count < len(seq.tokens):
                continue  # in its prefill
            slots = (len(seq.block_table) + len(self.blocks.free)) * self.blocks.block_size
            room = slots - len(seq.tokens), self.max_batch_tokens - total
            most = min(self.draft, seq.request.max_tokens - answered - 1, *room)
            matched, guesses = look_up(seq.tokens, most)
            if guesses and (total < FREE_TOKENS or matched == LONGEST):
                seq.tokens += guesses
                # Not `allocate` again: another may by now share the block that seq has published,
                # and copy-on-write would move seq to a copy, and leave that block unfilled.
                while len(seq.block_table) < self.blocks.blocks_for(len(seq.tokens)):
                    seq.block_table.append(self.blocks.take())
                self.guesses[seq], total = guesses, total + len(guesses)
        return [(seq, count + len(self.guesses.get(seq, ()))) for seq, count in work]

    def compute(self, cache: paged.KVCache, work: Work) -> Tensor:
        """The usual row of logits for each sequence, and below those a row after each guess."""
        batch = paged.Batch(work, self.blocks.block_size, cache.keys.device)
        usual, extra, end = [], list[int](), 0
        for seq, count in work:
            end += count
            usual.append(end - 1 - len(self.guesses.get(seq, ())))
            extra += range(usual[-1] + 1, end)
        batch.last = kernels.int32(usual + extra, cache.keys.device)
        return cache.compute(work, batch)

    def extend(self, ready: dict[Sequence, int], logits: Tensor) -> None:
        """Take the guesses off again. Then choose tokens, for as long as each was foreseen."""
        drafted, accepted = sum(map(len, self.guesses.values())), 0
        row = len(logits) - drafted
        super().extend({s: r for s, r in ready.items() if s not in self.guesses}, logits[:row])
        for seq, guesses in self.guesses.items():
            del seq.tokens[-len(guesses) :]
            seq.num_computed = len(seq.tokens)
            super().extend({seq: 0}, logits[ready[seq]][None])
            for guess, after_it in zip(guesses, logits[row:], strict=False):
                if seq.status is paged.Status.FINISHED or seq.tokens[-1] != guess:
                    break
                self.blocks.publish(seq, seq.num_computed, seq.num_computed + 1)
                seq.num_computed, accepted = seq.num_computed + 1, accepted + 1
                super().extend({seq: 0}, after_it[None])
            while len(seq.block_table) > self.blocks.blocks_for(seq.num_computed):
                self.blocks.give_back(seq.block_table.pop())
            row += len(guesses)
        totals = self.stats.extra
        totals["drafted_tokens"] += drafted
        totals["accepted_tokens"] += accepted
        line = "Speculation: {accepted_tokens:,} of {drafted_tokens:,} guesses were right"
        self.stats.remarks = [line.format(**totals)]


def generate(run: Run, draft: int = SpeculateOptions.draft) -> Iterator[Work]:
    cache = paged.KVCache(run)
    scheduler: Any = paged.start(run, cache, partial(Speculator, draft=draft))
    return paged.decode(scheduler, partial(scheduler.compute, cache))


def main(options: SpeculateOptions) -> int:
    return driver.answer(prepare(options), partial(generate, draft=options.draft))
