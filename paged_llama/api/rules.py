"""Check that a user's own scheduler keeps the invariants of llama3-paged.py's `Scheduler`.

engine.py and the tools run such a scheduler through `checked`, which tests every step. A broken
rule would otherwise show much later, as a wrong answer or as an error in a kernel.
"""

import inspect
from collections.abc import Callable, Iterator

from torch import Tensor

from paged_llama import paged
from paged_llama.base.errors import BadInput
from paged_llama.paged import Scheduler, Sequence, Status, Work


def check_scheduler_class(candidate: object) -> type[Scheduler]:
    """Return `candidate` if it is a subclass of Scheduler that takes the same arguments."""
    if not (isinstance(candidate, type) and issubclass(candidate, Scheduler)):
        raise BadInput(
            f"a scheduler must be a subclass of paged_llama.paged.Scheduler, not {candidate!r:.80}",
            field="scheduler_cls",
        )
    try:
        # `bind` raises TypeError unless the class can be called with three positional arguments.
        inspect.signature(candidate).bind("blocks", "max_batch_tokens", "max_running")
    except TypeError as error:
        raise BadInput(
            f"{candidate.__name__} must take (blocks, max_batch_tokens, max_running), as "
            f"Scheduler does: {error}",
            field="scheduler_cls",
        ) from error
    return candidate


def checked(scheduler: Scheduler, compute: Callable[[Work], Tensor]) -> Iterator[Work]:
    """Like `paged.decode`, but a step that breaks a rule raises a BadInput that names the rule."""
    while scheduler.waiting or scheduler.running:
        try:
            work = _checked_step(scheduler, compute)
        except AssertionError as error:  # from an assert below, or from one in llama3-paged.py
            name = type(scheduler).__name__
            step = scheduler.stats.steps + 1
            message = f"{name} breaks a rule: {error} (step {step:,}; see docs/policies.md)"
            raise BadInput(message, field="scheduler_cls") from error
        yield work


def _checked_step(scheduler: Scheduler, compute: Callable[[Work], Tensor]) -> Work:
    """Run one step, with the checks placed between `schedule` and the forward pass."""
    lengths_before = {seq: len(seq.tokens) for seq in scheduler.running}
    num_sequences = len(scheduler.waiting) + len(scheduler.running)

    def check_and_compute(work: Work) -> Tensor:
        _check_queues(scheduler, lengths_before, num_sequences)
        _check_work(scheduler, work)
        return compute(work)

    return next(paged.decode(scheduler, check_and_compute))


def _check_queues(
    scheduler: Scheduler, lengths_before: dict[Sequence, int], num_sequences: int
) -> None:
    """Compare the queues with what they were before `schedule`."""
    running = set(scheduler.running)
    assert len(scheduler.waiting) + len(scheduler.running) == num_sequences, (
        "every unfinished sequence must be in `waiting` or in `running`, exactly once"
    )
    assert len(running) <= scheduler.max_running, "at most `max_running` sequences may run"
    for seq in running:
        assert seq.status is Status.RUNNING and seq.block_table, (
            "a sequence in `running` must have blocks and the status RUNNING, as `admit` gives it"
        )
    for seq, length in lengths_before.items():
        assert len(seq.tokens) == length, "`schedule` may not change a sequence's tokens"
        assert seq in running or not seq.block_table, (
            "a sequence that leaves `running` must give its blocks back, as in `preempt`"
        )


def _check_work(scheduler: Scheduler, work: Work) -> None:
    """Check what `schedule` returned: pairs of (sequence, number of tokens to compute)."""
    running = set(scheduler.running)
    assert len({seq for seq, _ in work}) == len(work), "a step may list a sequence only once"
    assert sum(count for _, count in work) <= scheduler.max_batch_tokens, (
        "a step may compute at most `max_batch_tokens` tokens"
    )
    for seq, count in work:
        assert seq in running, "a sequence that has work in this step must stay in `running`"
        assert 1 <= count <= len(seq.tokens) - seq.num_computed, (
            "a sequence must compute at least one token, and only tokens not yet computed"
        )
        assert scheduler.blocks.blocks_for(seq.num_computed + count) <= len(seq.block_table), (
            "a sequence must have blocks for the tokens that it computes: see `blocks.allocate`"
        )
