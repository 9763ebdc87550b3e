"""The PagedAttention paper's baselines, in which a request keeps one range of slots to its end.

Like the paged scheduler, they serve first come, first served, and choose their batch anew at every
step. So the way they use memory is the only difference.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from paged_llama.tools.simulate.allocators import Allocator, BuddyAllocator, FirstFit, power_of_two
from paged_llama.tools.simulate.meter import Lengths, Meter, Step, final_slots
from paged_llama.tools.simulate.roofline import Load, pairs


@dataclass(frozen=True)
class Policy:
    slots_for: Callable[[int, int, int], int]  # what a request asks for: (prompt, answer, context)
    allocator: type[Allocator]

    def fits(self, lengths: Lengths, slots: int, context: int) -> bool:
        """Whether every request could start in an empty pool."""
        most = max(self.slots_for(prompt, answer, context) for prompt, answer in lengths)
        return self.allocator(slots).allocate(most) is not None


def whole_context(prompt: int, answer: int, context: int) -> int:
    return context


def answer_rounded_up(prompt: int, answer: int, context: int) -> int:
    return min(prompt + power_of_two(answer), context)


def exact_length(prompt: int, answer: int, context: int) -> int:
    return final_slots(prompt, answer)


CONTIGUOUS = {
    # Its ranges are all alike, as the naive script's rows are, so there is no need to round them.
    "max": Policy(whole_context, FirstFit),
    "pow2": Policy(answer_rounded_up, BuddyAllocator),
    "oracle": Policy(exact_length, BuddyAllocator),
}
ORACLE_FIRST_FIT = Policy(exact_length, FirstFit)


@dataclass(frozen=True)
class Reservation:
    request: int  # its index in the meter's lists
    start: int  # of its range
    prompt: int
    final: int  # the slots that it will have filled at its end
    asked: int  # the slots that it asked for
    given: int  # the slots that the allocator gave it


class ContiguousRun:
    """A request's first step computes its prompt, and every step gives it one token.

    Nothing is ever preempted, so its last step is known when it starts. A step therefore updates a
    few totals, and has no need to visit each running request.
    """

    def __init__(self, meter: Meter, policy: Policy, slots: int, context: int) -> None:
        self.meter = meter
        self.policy = policy
        self.slots = slots
        self.context = context
        self.pool = policy.allocator(slots)
        self.step_number = 0
        self.ending_at: dict[int, list[Reservation]] = defaultdict(list)  # by step number
        # Totals over the running requests. The last three are those of their reservations.
        self.running = 0
        self.tokens = 0
        self.final = 0
        self.asked = 0
        self.given = 0

    def step(self) -> None:
        meter = self.meter
        decoding = self.running
        self.tokens += decoding  # each of them caches one more token
        new_tokens = decoding
        total_pairs = self.tokens

        started = self.admit()
        for reservation in started:
            new_tokens += reservation.prompt
            total_pairs += pairs(0, reservation.prompt)
        has_queue = meter.has_arrival()
        seconds = meter.advance(Load(self.running, new_tokens, self.tokens, total_pairs))
        self.record(seconds, has_queue)

        if decoding:
            meter.longest_gap = max(meter.longest_gap, seconds)
        for reservation in started:
            meter.first_token[reservation.request] = meter.now
        for reservation in self.ending_at.pop(self.step_number, []):
            self.finish(reservation)
        self.step_number += 1

    def admit(self) -> list[Reservation]:
        """Start the requests that have arrived, in order, until one finds no room."""
        meter = self.meter
        started = []
        while meter.has_arrival():
            prompt, answer = meter.lengths[meter.next_request]
            asked = self.policy.slots_for(prompt, answer, self.context)
            start = self.pool.allocate(asked)
            if start is None:
                break
            final = final_slots(prompt, answer)
            given = self.pool.rounded(asked)
            reservation = Reservation(meter.next_request, start, prompt, final, asked, given)
            started.append(reservation)
            self.ending_at[self.step_number + answer - 1].append(reservation)
            meter.next_request += 1
            self.running += 1
            self.tokens += prompt
            self.final += final
            self.asked += asked
            self.given += given
        return started

    def finish(self, reservation: Reservation) -> None:
        self.meter.last_token[reservation.request] = self.meter.now
        self.pool.release(reservation.start)
        self.running -= 1
        self.tokens -= reservation.final
        self.final -= reservation.final
        self.asked -= reservation.asked
        self.given -= reservation.given

    def record(self, seconds: float, has_queue: bool) -> None:
        step = Step(
            running=self.running,
            tokens=self.tokens,
            reserved=self.final - self.tokens,
            never_used=self.asked - self.final,
            rounding=self.given - self.asked,
            free=0 if has_queue else self.slots - self.given,
            lookups=self.running,
            produced=self.running,
            seconds=seconds,
        )
        self.meter.record(step, has_queue)


def run_contiguous(meter: Meter, policy: Policy, slots: int, context: int) -> None:
    """Serve all of the meter's requests."""
    run = ContiguousRun(meter, policy, slots, context)
    while run.running or not meter.all_taken:
        if not run.running:
            meter.wait_for_arrival()
        run.step()
