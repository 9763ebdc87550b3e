"""The paged policy: the pool, scheduler and loop of llama3-paged.py, with no model behind them.

It runs the script's own classes, so an edit to the script changes the results. In place of the
forward pass, `PagedRun.compute` advances the meter's clock by the step's modelled time.
experiment.py and scripts.py call `run_paged`.
"""

import math
import sys
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from paged_llama import paged
from paged_llama.api.rules import checked
from paged_llama.base import limits
from paged_llama.base.errors import BadInput
from paged_llama.base.terminal import note_once
from paged_llama.request import Request
from paged_llama.stats import Stats
from paged_llama.tools.simulate.meter import Meter, Step, final_slots
from paged_llama.tools.simulate.roofline import load_of

# Each queued request holds its prompt as a list, so the queue of a huge trace is fed gradually.
MOST_QUEUED_TOKENS = 20_000_000


@dataclass(frozen=True)
class PagedOptions:
    """The flags that change the paged scheduler. flags.py describes each."""

    watermark: float = 0.0
    victim: str | None = None
    max_batch_tokens: int | None = None  # None: a prompt takes one step, as in the other policies
    prefix_cache: bool = True
    scheduler_cls: type[paged.Scheduler] | None = None  # --scheduler; ignores watermark and victim


class UnsharedPool(paged.BlockManager):
    """The script's pool, made faster: simulated sequences share no blocks, so none needs a copy."""

    def allocate(self, seq: paged.Sequence) -> bool:
        has_room = len(seq.tokens) <= len(seq.block_table) * self.block_size
        return has_room or super().allocate(seq)


class DefaultScheduler(paged.Scheduler):
    """The script's scheduler, with `--watermark` and `--victim`."""

    def __init__(
        self,
        blocks: paged.BlockPool,
        max_batch_tokens: int,
        max_running: int,
        options: PagedOptions,
    ) -> None:
        super().__init__(blocks, max_batch_tokens, max_running)
        self.victim_rule = options.victim
        # Round before ceil: in floating point, 0.07 * 100 is a little over 7 and would become 8.
        self.blocks_to_keep_free = math.ceil(round(options.watermark * blocks.num_blocks, 6))

    def admit(self) -> bool:
        # With nothing running, no block will come free, so the watermark must not apply.
        if self.blocks_to_keep_free and self.waiting and self.running:
            needed = self.blocks.blocks_for(len(self.waiting[0].tokens))
            if len(self.blocks.free) - needed < self.blocks_to_keep_free:
                return False
        return super().admit()

    def victim(self, candidates: list[paged.Sequence]) -> paged.Sequence:
        match self.victim_rule:
            case "youngest":
                return max(candidates, key=lambda seq: seq.request.arrival)
            case "oldest":
                return min(candidates, key=lambda seq: seq.request.arrival)
            case "largest":
                return max(candidates, key=lambda seq: len(seq.tokens))
            case "smallest":
                return min(candidates, key=lambda seq: len(seq.tokens))
        return super().victim(candidates)

    def extend(self, ready: dict[paged.Sequence, int], logits: Tensor) -> None:
        """Append token 0 to each sequence. The script's sampling would too, but is much slower."""
        for seq in ready:
            seq.tokens.append(0)
            if len(seq.tokens) == len(seq.request.prompt) + seq.request.max_tokens:
                self.stop(seq)


class PagedRun:
    """Hands a scheduler its requests as they arrive, and reports each of its steps to a meter."""

    def __init__(self, meter: Meter, slots: int, block_size: int, options: PagedOptions) -> None:
        self.meter = meter
        self.options = options
        num_blocks = min(slots // block_size, limits.MAX_BLOCKS)
        self.slots = slots
        self.blocks = UnsharedPool(num_blocks, block_size, options.prefix_cache)
        self.scheduler = self.make_scheduler()
        self.tokens_produced = 0
        mean_prompt = fmean(prompt for prompt, _ in meter.lengths)
        self.most_queued = math.ceil(MOST_QUEUED_TOKENS / mean_prompt)

    def make_scheduler(self) -> paged.Scheduler:
        max_batch_tokens = self.options.max_batch_tokens or sys.maxsize
        max_running = limits.MAX_SEQUENCES
        if self.options.scheduler_cls:
            return self.options.scheduler_cls(self.blocks, max_batch_tokens, max_running)
        return DefaultScheduler(self.blocks, max_batch_tokens, max_running, self.options)

    def serve_all(self) -> None:
        decode = checked if self.options.scheduler_cls else paged.decode
        while not self.meter.all_taken:
            self.meter.wait_for_arrival()
            self.queue_arrivals()
            for _ in decode(self.scheduler, self.compute):
                self.queue_arrivals()

        if self.tokens_produced != sum(answer for _, answer in self.meter.lengths):
            raise BadInput(
                f"{type(self.scheduler).__name__} did not answer every request in full, so its "
                "figures cannot be compared with the other policies'"
            )

    def queue_arrivals(self) -> None:
        meter = self.meter
        while meter.has_arrival():
            if len(self.scheduler.waiting) >= self.most_queued:
                if self.options.scheduler_cls:
                    note_once(f"a scheduler sees only the first {self.most_queued:,} that wait")
                break
            index = meter.next_request
            prompt, answer = meter.lengths[index]
            # A trace has no text, so a prompt is its request's index, repeated. Prompts then share
            # no prefix, and the prefix cache finds only a preempted sequence's own blocks.
            self.scheduler.add(Request(prompt=[index] * prompt, max_tokens=answer))
            meter.next_request += 1

    def compute(self, work: paged.Work) -> Tensor:
        """Stand in for the forward pass. The logits are those of a vocabulary of one token."""
        load = load_of(work)
        seconds = self.meter.advance(load)
        produced = self.record_token_times(work)
        self.tokens_produced += produced
        self.record(load.new_tokens, produced, seconds)
        return torch.zeros(len(work), 1)

    def record_token_times(self, work: paged.Work) -> int:
        """Record the time of each token that this step produces. Returns the number of tokens."""
        meter = self.meter
        produced = 0
        for seq, count in work:
            if seq.num_computed + count < len(seq.tokens):
                continue  # part of its prompt is still to be computed
            index = seq.request.prompt[0]  # queue_arrivals fills a prompt with its request's index
            if not meter.first_token[index]:
                meter.first_token[index] = meter.now
            elif meter.now - meter.last_token[index] > meter.longest_gap:
                meter.longest_gap = meter.now - meter.last_token[index]
            meter.last_token[index] = meter.now
            produced += 1
        return produced

    def record(self, new_tokens: int, produced: int, seconds: float) -> None:
        block_size = self.blocks.block_size
        running = self.scheduler.running
        blocks_in_use = self.blocks.num_blocks - len(self.blocks.free)
        set_aside = blocks_in_use * block_size
        tokens = 0  # as in the script, a prompt that is still being computed counts in full
        never_used = 0
        for seq in running:
            tokens += len(seq.tokens)
            final = final_slots(len(seq.request.prompt), seq.request.max_tokens)
            slots_past_end = len(seq.block_table) * block_size - final
            if slots_past_end > 0:
                never_used += slots_past_end
        step = Step(
            running=len(running),
            tokens=tokens,
            reserved=set_aside - tokens - never_used,
            never_used=never_used,
            rounding=0,
            free=0 if self.waits_for_memory(new_tokens) else self.slots - set_aside,
            lookups=blocks_in_use,
            produced=produced,
            seconds=seconds,
        )
        self.meter.record(step, has_queue=bool(self.scheduler.waiting))

    def waits_for_memory(self, new_tokens: int) -> bool:
        """Whether a request is waiting for blocks, and not merely for the step's token budget."""
        waiting = self.scheduler.waiting
        if not waiting:
            return False
        if new_tokens < self.scheduler.max_batch_tokens:
            return True
        return self.blocks.blocks_for(len(waiting[0].tokens)) > len(self.blocks.free)


def run_paged(meter: Meter, slots: int, block_size: int, options: PagedOptions) -> Stats:
    """Serve all of the meter's requests. Returns the figures that the script would print."""
    run = PagedRun(meter, slots, block_size, options)
    run.serve_all()
    stats = run.scheduler.stats
    meter.preemptions = stats.preemptions
    meter.computed_ratio = stats.computed_ratio
    return stats
