"""Speculative decoding: several tokens in one step.             python -m paged_llama speculate 4

A step of five tokens costs little more than a step of one, as reading the weights dominates. So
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

LONGEST_MATCH = 8  # the longest suffix of a sequence that `look_up` searches for
# A step with fewer tokens than this spends its time reading the weights, so guesses are nearly
# free. In a larger step they cost time, so they are made only after a match of LONGEST_MATCH.
SMALL_STEP = 8


def look_up(tokens: list[int], max_guesses: int) -> tuple[int, list[int]]:
    """Find the longest suffix of `tokens` that also appears earlier in `tokens`.

    Returns the suffix's length, and the tokens that followed its first appearance.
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
    """A scheduler that adds guesses to each step, and keeps those that the model confirms.

    `schedule` appends a sequence's guesses to its `tokens`, and `extend` removes them again.
    """

    def __init__(
        self, blocks: paged.BlockPool, max_batch_tokens: int, max_running: int, *, draft: int
    ) -> None:
        super().__init__(blocks, max_batch_tokens, max_running)
        self.max_guesses = draft  # for one sequence in one step
        self.guesses: dict[Sequence, list[int]] = {}  # in the current step
        self.drafted_tokens = 0  # all guesses so far
        self.accepted_tokens = 0  # the guesses that were right
        self.report()

    def schedule(self) -> Work:
        """Schedule as usual. Then add guesses, using only the token budget and blocks left over."""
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
        """Guess seq's next tokens. Returns [] during prefill, or if the step has no room."""
        answered = len(seq.tokens) - len(seq.request.prompt)
        reaches_newest_token = seq.num_computed + count == len(seq.tokens)
        if answered == 0 or not reaches_newest_token:
            return []
        available_blocks = len(seq.block_table) + len(self.blocks.free)
        max_guesses = min(
            self.max_guesses,
            seq.request.max_tokens - answered - 1,  # an answer's last token is never computed
            available_blocks * self.blocks.block_size - len(seq.tokens),
            self.max_batch_tokens - step_tokens,
        )
        matched, guesses = look_up(seq.tokens, max_guesses)
        worth_it = step_tokens < SMALL_STEP or matched == LONGEST_MATCH
        return guesses if worth_it else []

    def append_guesses(self, seq: Sequence, guesses: list[int]) -> None:
        """Append the guesses and give them slots. They stay out of the prefix cache for now."""
        self.guesses[seq] = guesses
        seq.tokens += guesses
        # This must not call `allocate`. Another sequence may by now share a block that seq is
        # about to fill. Copy-on-write would move seq to a copy, and leave that block unfilled.
        while len(seq.block_table) < self.blocks.blocks_for(len(seq.tokens)):
            seq.block_table.append(self.blocks.take())

    def compute(self, cache: paged.KVCache, work: Work) -> Tensor:
        """Run the model. Returns a row of logits for each sequence, then a row for each guess."""
        # Both lists index the step's new tokens, which lie end to end in the batch.
        newest_indices: list[int] = []
        guess_indices: list[int] = []
        end = 0
        for seq, count in work:
            end += count
            first_guess = end - len(self.guesses.get(seq, []))
            newest_indices.append(first_guess - 1)
            guess_indices.extend(range(first_guess, end))
        device = cache.keys.device
        batch = paged.Batch(work, self.blocks.block_size, device)
        batch.last = kernels.int32(
            newest_indices + guess_indices, device
        )  # which tokens get logits
        return cache.compute(work, batch)

    def extend(self, ready: dict[Sequence, int], logits: Tensor) -> None:
        """Extend the sequences with no guesses together, and then each of the others."""
        counts = [len(guesses) for guesses in self.guesses.values()]
        usual_logits, *guess_logits_by_seq = logits.split([len(logits) - sum(counts), *counts])
        without_guesses = {seq: row for seq, row in ready.items() if seq not in self.guesses}
        super().extend(without_guesses, usual_logits)
        for seq, guess_logits in zip(self.guesses, guess_logits_by_seq, strict=True):
            self.verify(seq, usual_logits[ready[seq]], guess_logits)
            self.trim_table(seq)
        self.drafted_tokens += sum(counts)
        self.report()

    def verify(self, seq: Sequence, newest_logits: Tensor, guess_logits: Tensor) -> None:
        """Remove the guesses, and append the model's own tokens until one differs from its guess.

        `newest_logits` follow seq's newest real token, and guess_logits[i] follow guess i.
        """
        guesses = self.guesses[seq]
        del seq.tokens[-len(guesses) :]
        seq.num_computed = len(seq.tokens)
        self.choose_token(seq, newest_logits)
        for guess, logits_after_guess in zip(guesses, guess_logits, strict=True):
            if seq.status is Status.FINISHED or seq.tokens[-1] != guess:
                break
            # The guess was right, so its key and value are in the cache already.
            self.blocks.publish(seq, seq.num_computed, seq.num_computed + 1)
            seq.num_computed += 1
            self.accepted_tokens += 1
            self.choose_token(seq, logits_after_guess)

    def choose_token(self, seq: Sequence, row: Tensor) -> None:
        """Sample a token from one row of logits and append it. Stops seq if its answer ends."""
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
