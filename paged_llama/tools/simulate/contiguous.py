"""The PagedAttention paper's baselines: a request holds one range of slots until it ends.

    Max     reserves the whole context, as llama3-naive.py does.
    Pow2    reserves the prompt, plus the answer's length rounded up to a power of two.
    Oracle  knows the answer's length in advance, and reserves exactly what is needed.

Like the paged scheduler (paging.py), all three admit requests in order of arrival and form a new
batch at every step, so only their use of memory differs. experiment.py calls `run_contiguous`.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from paged_llama.tools.simulate.allocators import Allocator, BuddyAllocator, FirstFit, power_of_two
from paged_llama.tools.simulate.meter import Lengths, Meter, Step, final_slots
from paged_llama.tools.simulate.roofline import Load, pairs


@dataclass(frozen=True)
class Policy:
    slots_for: Callable[[int, int, int], int]  # (prompt, answer, context) -> slots to reserve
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
    # All of Max's ranges have the same length, so first fit packs them with no gaps between them.
    "max": Policy(whole_context, FirstFit),
    "pow2": Policy(answer_rounded_up, BuddyAllocator),
    "oracle": Policy(exact_length, BuddyAllocator),
}
ORACLE_FIRST_FIT = Policy(exact_length, FirstFit)


@dataclass(frozen=True)
class Reservation:
    request: int  # its index in the meter's lists
    start: int  # the first slot of its range
    prompt: int  # the prompt's length
    final: int  # the slots that it will have filled at its end
    asked: int  # the slots that it asked for
    given: int  # the slots that the allocator gave it


class ContiguousRun:
    """Simulates one policy. A request's first step computes its prompt, and each step adds a token.

    Nothing is preempted, so a request's last step is known when it is admitted. A step therefore
    only updates a few totals, and does not visit each running request.
    """

    def __init__(self, meter: Meter, policy: Policy, slots: int, context: int) -> None:
        self.meter = meter
        self.policy = policy
        self.slots = slots
        self.context = context
        self.pool = policy.allocator(slots)
        self.step_number = 0
        self.ending_at: dict[int, list[Reservation]] = defaultdict(list)  # by step number
        self.running = 0  # requests
        self.tokens = 0  # slots that hold a token
        # Sums of `final`, `asked` and `given` over the running requests' reservations.
        self.total_final = 0
        self.total_asked = 0
        self.total_given = 0

    def step(self) -> None:
        meter = self.meter
        decoding = self.running
        self.tokens += decoding  # each decoding request caches one more token
        new_tokens = decoding
        total_pairs = self.tokens  # a decoded token attends to every cached token of its request

        started = self.admit()
        for reservation in started:
            new_tokens += reservation.prompt
            total_pairs += pairs(computed=0, new=reservation.prompt)
        has_queue = meter.has_arrival()
        load = Load(
            sequences=self.running,
            new_tokens=new_tokens,
            cached_tokens=self.tokens,
            pairs=total_pairs,
        )
        seconds = meter.advance(load)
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
            self.total_final += final
            self.total_asked += asked
            self.total_given += given
        return started

    def finish(self, reservation: Reservation) -> None:
        self.meter.last_token[reservation.request] = self.meter.now
        self.pool.release(reservation.start)
        self.running -= 1
        self.tokens -= reservation.final
        self.total_final -= reservation.final
        self.total_asked -= reservation.asked
        self.total_given -= reservation.given

    def record(self, seconds: float, has_queue: bool) -> None:
        step = Step(
            running=self.running,
            tokens=self.tokens,
            reserved=self.total_final - self.tokens,
            never_used=self.total_asked - self.total_final,
            rounding=self.total_given - self.total_asked,
            free=0 if has_queue else self.slots - self.total_given,
            lookups=self.running,  # one range for each request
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
