"""Scheduling policies: who starts next?

The scheduler in llama3-paged.py starts the sequence at the front of `waiting`: first come, first
served. A policy is a subclass that reorders that queue. The order changes when a request is
answered and how much is computed, but not the answer. docs/policies.md shows how to write your own.

    python -m paged_llama simulate 300 --rate 8 \\
        --scheduler paged_llama.extras.policies:ShortestFirst
"""

from bisect import insort
from itertools import islice

from paged_llama import paged
from paged_llama.paged import Sequence
from paged_llama.request import Request


class ShortestFirst(paged.Scheduler):
    """Start the shortest prompt first, so that a long prompt does not hold up many short ones.

    Most requests get their first token sooner. The longest prompts wait far longer, and for ever
    if shorter ones keep arriving faster than they are answered.
    """

    def add(self, request: Request) -> None:
        """Keep the queue sorted as requests arrive, so that a step never has to search it."""
        super().add(request)
        if not request.error:  # a refused request has not joined the queue
            newcomer = self.waiting.pop()
            insort(self.waiting, newcomer, key=self.rank)

    def rank(self, seq: Sequence) -> int:
        """The lowest rank starts first. A preempted sequence stays at the front of the queue."""
        was_preempted = seq.num_lost > 0  # the computed tokens that a preemption discarded
        return 0 if was_preempted else len(seq.tokens)


class LongestPrefixFirst(paged.Scheduler):
    """Start the sequence that has the most blocks in the prefix cache, before they are evicted.

    Requests with the same system prompt then run together, and it is computed once. The idea is
    from Zheng et al., "SGLang: Efficient Execution of Structured Language Model Programs" (2024).
    """

    lookahead = 128  # how many waiting sequences are compared, so that a long queue stays cheap

    def admit(self) -> bool:
        if self.waiting and len(self.running) < self.max_running:
            best = max(islice(self.waiting, self.lookahead), key=self.cached_blocks)
            self.waiting.remove(best)
            self.waiting.appendleft(best)
        return super().admit()

    def cached_blocks(self, seq: Sequence) -> int:
        if not isinstance(self.blocks, paged.BlockManager):
            return 0  # the plain pool has no prefix cache
        return len(self.blocks.cached_prefix(seq))
