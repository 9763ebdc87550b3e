"""Beam search: what paging is best at.                       python -m paged_llama beam 4 --width 4

Beam search keeps the `width` likeliest answers so far. At every step a good beam may have several
children and a poor one none. With a contiguous cache, each extra child needs a copy of its parent's
whole KV cache. With paging, a child copies only a block table (a fork), and a beam that is dropped
releases its blocks:

    beam A   [7, 2, 5]        blocks 7 and 2 exist once, however many beams use them
    beam B   [7, 2, 9]
    beam C   [7, 4, 1]        if C is dropped, 4 and 1 are free in the same step

`Search` ranks one request's beams, and knows nothing of blocks. Its scoring and its rule for
stopping are those of transformers' `generate`. `BeamScheduler` does the forking and releasing.
"""

import argparse
import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from paged_llama import paged, sampling
from paged_llama.budget import Footprint
from paged_llama.cli import driver
from paged_llama.cli.flags import options_from
from paged_llama.extras.flags import DEFAULT_LENGTH_PENALTY, DEFAULT_WIDTH
from paged_llama.paged import Sequence, Status, Work
from paged_llama.request import Output, Request
from paged_llama.run import Run, prepare

MAX_BEAMS_PER_TOPK = 128  # ranking more rows of logits in one call would take too much memory


class Candidate(NamedTuple):
    """A beam with one more token."""

    logprob: float  # of the whole answer, this token included
    beam: Sequence
    token: int


class Hypothesis(NamedTuple):
    """A finished answer."""

    score: float
    token_ids: list[int]
    finish_reason: str


class Search:
    """The state of one request's search, which adds one token to every beam in each *round*.

    A round may take several steps, because a small pool cannot run all the beams together. Each
    beam calls `propose` once it has run. When all have proposed, `select` picks the winners.
    """

    def __init__(self, first_beam: Sequence, width: int, length_penalty: float) -> None:
        self.request = first_beam.request
        self.width = width
        self.length_penalty = length_penalty
        self.finished: list[Hypothesis] = []  # best first
        self.begin_round({first_beam: 0.0})

    def begin_round(self, logprobs: dict[Sequence, float]) -> None:
        self.logprobs = logprobs  # each live beam, and the log-probability of its answer so far
        self.proposed: set[Sequence] = set()  # the beams that have run in this round
        self.candidates: list[Candidate] = []  # the best proposals so far, best first

    def all_proposed(self) -> bool:
        return len(self.proposed) == len(self.logprobs)

    def propose(self, beams: list[Sequence], logits: Tensor) -> None:
        """Add the best next tokens of these beams, which have a row of `logits` each."""
        logprobs = torch.log_softmax(logits.float(), dim=-1)  # (beams, vocabulary)
        so_far = logprobs.new_tensor([self.logprobs[beam] for beam in beams])
        logprobs += so_far[:, None]
        # Each of the `width` beams may propose every stop token, and those candidates end there.
        # Keeping `width` more leaves enough candidates to continue the search.
        wanted = self.width * (1 + len(self.request.stop_tokens))
        best = logprobs.flatten().topk(min(wanted, logprobs.numel()))
        if not best.values[0].isfinite():  # topk puts NaN first
            raise sampling.not_finite()
        for logprob, index in zip(best.values.tolist(), best.indices.tolist(), strict=True):
            row, token = divmod(index, logprobs.shape[1])
            self.candidates.append(Candidate(logprob, beams[row], token))
        # Ties are settled by beam and token, so that it does not matter which beam ran first.
        order = {beam: index for index, beam in enumerate(self.logprobs)}
        self.candidates.sort(key=lambda each: (-each.logprob, order[each.beam], each.token))
        del self.candidates[wanted:]
        self.proposed.update(beams)

    def select(self) -> list[Candidate]:
        """Record the finished answers. Returns the candidates that go on, or [] to end."""
        unfinished = []
        for rank, candidate in enumerate(self.candidates):
            reason = self.finish_reason(candidate)
            if reason is None:
                unfinished.append(candidate)
            elif rank < self.width:  # as in transformers, lower-ranked endings are discarded
                answer = [*candidate.beam.tokens[len(self.request.prompt) :], candidate.token]
                self.finished.append(Hypothesis(self.score(candidate), answer, reason))
        self.finished.sort(key=lambda hypothesis: -hypothesis.score)
        del self.finished[self.width :]
        if unfinished and self.cannot_improve(unfinished[0]):
            return []
        return unfinished[: self.width]

    def answer_length(self, candidate: Candidate) -> int:
        return len(candidate.beam.tokens) - len(self.request.prompt) + 1

    def finish_reason(self, candidate: Candidate) -> str | None:
        if candidate.token in self.request.stop_tokens:
            return "stop"
        if self.answer_length(candidate) >= self.request.max_tokens:
            return "length"
        return None

    def score(self, candidate: Candidate) -> float:
        """The log-probability, normalised by length. Unnormalised, it favours short answers."""
        return candidate.logprob / math.pow(self.answer_length(candidate), self.length_penalty)

    def cannot_improve(self, candidate: Candidate) -> bool:
        """Whether `width` answers have finished, and all score at least as well as `candidate`."""
        enough = len(self.finished) == self.width
        return enough and self.score(candidate) <= self.finished[-1].score

    def outputs(self) -> dict[int, Output]:
        return {
            rank: Output(hypothesis.token_ids, hypothesis.finish_reason, hypothesis.score)
            for rank, hypothesis in enumerate(self.finished)
        }


class BeamScheduler(paged.Scheduler):
    """Beams are ordinary sequences. Only the choice of the next token is made jointly."""

    def __init__(
        self,
        blocks: paged.BlockPool,
        max_batch_tokens: int,
        max_running: int,
        *,
        width: int,
        length_penalty: float,
    ) -> None:
        super().__init__(blocks, max_batch_tokens, max_running)
        self.width = width
        self.length_penalty = length_penalty
        self.searches: dict[Request, Search] = {}

    def add(self, request: Request) -> None:
        # The beams share the prompt's full blocks, and each needs one of its own to write in.
        needed = len(request.prompt) // self.blocks.block_size + self.width
        will_fork = request.max_tokens > 1 and not request.error
        if will_fork and needed > self.blocks.num_blocks:
            request.error = (
                f"a width of {self.width} needs at least {needed} blocks for this prompt, "
                f"and the pool has {self.blocks.num_blocks}"
            )
        super().add(request)

    def schedule(self) -> Work:
        """Leave out the beams that have proposed, which have nothing to compute for now."""
        while True:
            work = [(seq, count) for seq, count in super().schedule() if count > 0]
            if work:
                return work
            # Deadlock: every running beam waits for a sibling that has no blocks. Free some.
            self.preempt(self.running.pop())

    def preempt(self, seq: Sequence) -> None:
        super().preempt(seq)
        search = self.searches.get(seq.request)
        if search and seq in search.proposed:
            # The base class has just queued seq. But seq has already run in this round, so take
            # it off the queue. `advance` queues it again if one of its candidates wins.
            self.waiting.popleft()

    def extend(self, ready: dict[Sequence, int], logits: Tensor) -> None:
        """Propose candidates instead of sampling. `ready` maps a beam to its row of `logits`."""
        beams_of: dict[Request, list[Sequence]] = defaultdict(list)
        for seq in ready:
            beams_of[seq.request].append(seq)
        for request, beams in beams_of.items():
            if request not in self.searches:  # its prompt has just been computed
                self.searches[request] = Search(beams[0], self.width, self.length_penalty)
                request.first_token_step = self.stats.steps
            search = self.searches[request]
            for start in range(0, len(beams), MAX_BEAMS_PER_TOPK):
                group = beams[start : start + MAX_BEAMS_PER_TOPK]
                search.propose(group, logits[[ready[beam] for beam in group]])
            if search.all_proposed():
                self.advance(search)

    def advance(self, search: Search) -> None:
        """End a round: give each winning candidate a beam, and append its token."""
        winners = search.select()
        beams = self.fork_and_release(list(search.logprobs), winners)
        logprobs = {}
        for beam, winner in zip(beams, winners, strict=True):
            beam.tokens.append(winner.token)
            logprobs[beam] = winner.logprob
            if not beam.block_table:  # it, or its parent, was preempted after it had proposed
                beam.status = Status.WAITING
                self.waiting.appendleft(beam)
        search.begin_round(logprobs)
        if not winners:
            search.request.outputs = search.outputs()
            del self.searches[search.request]

    def fork_and_release(self, parents: list[Sequence], winners: list[Candidate]) -> list[Sequence]:
        """Return a beam for each winner, and release the parents that have no winner.

        A parent's first winner reuses the parent's sequence. Each further winner gets a fork.
        """
        children = []
        survivors: set[Sequence] = set()
        for winner in winners:
            if winner.beam in survivors:
                children.append(self.fork(winner.beam, sample=0))
            else:
                children.append(winner.beam)
                survivors.add(winner.beam)
        for parent in parents:
            if parent not in survivors:
                # `self.stop` would scan `running` once per beam. Instead, `line_up` removes all the
                # finished beams in one pass at the end of the step.
                self.blocks.release(parent)
                parent.status = Status.FINISHED
        return children


def generate(
    run: Run, width: int = DEFAULT_WIDTH, length_penalty: float = DEFAULT_LENGTH_PENALTY
) -> Iterator[Work]:
    cache = paged.KVCache(run)
    scheduler_cls = partial(BeamScheduler, width=width, length_penalty=length_penalty)
    return paged.decode(paged.start(run, cache, scheduler_cls), cache.compute)


def main(args: argparse.Namespace) -> int:
    run = prepare(options_from(args), footprint=Footprint(sequences_per_sample=args.width))
    search = partial(generate, width=args.width, length_penalty=args.length_penalty)
    return driver.answer(run, search)
