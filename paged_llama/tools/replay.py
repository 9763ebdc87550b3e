"""A run as a web page to step through.                    Try it: python -m paged_llama replay

What it teaches: a block table turns a sequence's logical blocks into scattered physical ones, and
all of memory management is five events: allocating, sharing, copying, preempting and freeing. The
naive slab stands beside the pool, in the same memory, to show what they are for.
"""

import json
import re
from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from paged_llama import paged
from paged_llama.base.errors import BadInput
from paged_llama.base.terminal import note, printable
from paged_llama.base.units import counted
from paged_llama.cli import driver, report
from paged_llama.cli.arguments import ReplayOptions
from paged_llama.model import workload
from paged_llama.model.tokenizer import Tokenizer
from paged_llama.run import Run, prepare
from paged_llama.text import AnswerText
from paged_llama.tools.observer import Moment, Observer, letters, observe

TEMPLATE = Path(__file__).parent / "page"
LESSON_OF = {"draft": "speculate", "window_blocks": "window", "sink_blocks": "window"}

# ---- The run that is recorded when no prompts are asked for ------------------------------------

# Text to continue, new tokens and samples. There is no chat template, so every slot holds a word.
DEMOS = {
    None: [
        ("Once upon a time, there was a little robot who", 14, 2),
        ("Once upon a time, there was a dragon", 10, 1),
        ("The sky is blue because", 12, 1),
        ("To make good tea, first", 12, 1),
    ],
    "speculate": [("The cat sat on the mat. The dog sat on the rug.", 18, 1)],
    "window": [("Once upon a time", 28, 1), ("To make tea, first", 24, 1), ("The sky is", 24, 1)],
}


def unless_given(options: ReplayOptions, **values: Any) -> ReplayOptions:
    return replace(options, **{name: values[name] for name in values.keys() - options.given})


def prepare_demo(options: ReplayOptions) -> Run:
    """Small enough to read and tight enough to preempt, wherever the user has not chosen."""
    # With no temperature, the samples would all be the same.
    settings = unless_given(options, ignore_eos=True, temperature=0.7, window_blocks=3)
    if options.attention not in ("flash", "varlen"):  # which have a block size of their own
        settings.block_size = options.block_size or 4
    sized = options.num_blocks or options.kv_memory
    if not sized:
        settings.num_blocks = 1  # until the tokenizer has told how long the prompts are
    run = prepare(settings, with_prompts=False)
    maker = workload.RequestMaker(run.tokenizer, run.config, run.max_seq_len)
    for number, (text, new, samples) in enumerate(DEMOS[options.lesson], 1):
        own = unless_given(settings, max_new_tokens=new, samples=samples)
        run.requests.append(maker.make(workload.Text(text), number, own.sampling))
    # The context is the next power of two, and the memory is what holds two naive rows of it.
    longest = max(len(request.prompt) + request.max_tokens for request in run.requests)
    context = min(1 << (longest - 1).bit_length(), run.max_seq_len)
    run.max_seq_len = options.max_seq_len or context
    if not sized:
        blocks = 2 * -(-context // run.block_size)
        run.kv_memory = blocks * run.block_size * run.kv_bytes_per_token
    return run


# ---- Recording ---------------------------------------------------------------------------------


class History(list[list[Any]]):
    """[frame, *values] for each frame in which the values changed: the page holds no snapshots."""

    def set(self, frame: int, *values: object) -> None:
        if not self or self[-1][1:] != list(values):
            self.append([frame, *values])


class Recorder:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.frames: list[dict[str, Any]] = []
        self.indices: dict[paged.Sequence, int] = {}
        # Status, tokens, tokens computed, the length of its table, and the words of its guesses.
        self.states: defaultdict[paged.Sequence, History] = defaultdict(History)
        # Tokens in the block, whose they are, their logical block, and the holders, if any.
        self.blocks: defaultdict[int, History] = defaultdict(History)
        self.queues = History()  # the running, the first of the waiting, and how many wait
        self.held: set[int] = set()  # in the last frame

    def look(self, observer: Observer, moment: Moment) -> None:
        guesses = getattr(observer, "guesses", {})
        if moment == "ended" and not observer.events and not guesses:
            return  # the pool is as it was in the step's first frame
        self.name, frame = observer.name, len(self.frames)
        # Later on, a waiting or finished sequence changes only by an event.
        others = observer.waiting if moment == "start" else [e.seq for e in observer.events]
        for seq in [*others, *observer.running]:
            self.indices.setdefault(seq, len(self.indices))
            sizes = len(seq.tokens), seq.num_computed, len(seq.block_table)
            words = pieces(self.run.tokenizer, guesses.get(seq, []) if moment == "computed" else [])
            self.states[seq].set(frame, seq.status.name.lower(), *sizes, words)
        self.record_blocks(frame, observer)
        running = [self.indices[seq] for seq in observer.running]
        waiting = [self.indices[seq] for seq in islice(observer.waiting, 12)]
        self.queues.set(frame, running, waiting, len(observer.waiting))
        work = describe(observer.work, guesses) if moment == "computed" else ""
        events = [[e.kind, self.indices[e.seq], e.blocks, e.text] for e in observer.events]
        step = observer.stats.steps
        self.frames.append({"step": step, "moment": moment, "work": work, "events": events})

    def record_blocks(self, frame: int, observer: Observer) -> None:
        held = observer.held()
        for number, block in held.items():
            holders = [self.indices[seq] for seq in block.holders]
            self.blocks[number].set(frame, block.filled, holders[0], block.logical, holders)
        for number in self.held - held.keys():
            _, filled, writer, logical, _ = self.blocks[number][-1]
            cached = number in observer.blocks.hash_of
            self.blocks[number].set(frame, filled if cached else 0, writer, logical, [])
        self.held = set(held)


def describe(work: paged.Work, guesses: dict[paged.Sequence, list[int]]) -> str:
    """What a step computed. Decoding is computing the newest token of an answer and no other."""
    work = [(seq, count - len(guesses.get(seq, []))) for seq, count in work]  # the page adds them
    decoding = sum(
        count == 1 and seq.num_computed == len(seq.tokens) > len(seq.request.prompt)
        for seq, count in work
    )
    if decoding == len(work):
        return f"Decode: {counted(decoding, 'sequence')}, 1 token each."
    prefill = f"Prefill: {counted(sum(count for _, count in work) - decoding, 'token')}"
    if decoding:
        return f"{prefill}. Decode: {counted(decoding, 'token')}."
    return f"{prefill} of {counted(len(work), 'sequence')}."


# ---- The page ----------------------------------------------------------------------------------


def pieces(tokenizer: Tokenizer, tokens: list[int]) -> list[str]:
    """Each token's text. A character that is spread over several tokens goes to the last."""
    text, found = AnswerText(tokenizer.joined_bytes), []
    for token in tokens:
        text.add(token)
        found.append(printable(text.take()))
    return found


def page(run: Run, recorder: Recorder) -> str:
    sequences = [
        {
            "name": recorder.name(seq),
            "request": seq.request.arrival,
            "prompt": report.shorten(seq.request.text, 200),
            "promptTokens": len(seq.request.prompt),
            "words": pieces(run.tokenizer, seq.tokens),
            "state": state,
        }
        for seq, state in recorder.states.items()
    ]
    data = {
        "header": report.header(run),
        "numBlocks": run.num_blocks,
        "blockSize": run.block_size,
        "maxSeqLen": run.max_seq_len,
        "refused": [[letters(n), r.error] for n, r in enumerate(run.requests) if not r.arrival],
        "frames": recorder.frames,
        "sequences": sequences,
        "queues": recorder.queues,
        "blocks": [recorder.blocks[n] for n in range(max(recorder.blocks, default=-1) + 1)],
    }
    parts = {path.name: path.read_text("utf-8") for path in TEMPLATE.glob("[a-z]*.*")}
    # With no "<" in it, no prompt can end the element that holds the data.
    parts["data"] = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return re.sub(r"\{\{([\w.]+)\}\}", lambda match: parts[match[1]], parts["replay.html"])


def main(options: ReplayOptions) -> int:
    for name, lesson in LESSON_OF.items():
        if name in options.given and options.lesson != lesson:
            raise BadInput(f"{flag(name)} needs --lesson {lesson}")
    out = options.out or "replay.html"
    options = replace(options, out=out)  # which checks that it can be written
    own_prompts = options.count or options.prompt or options.prompts is not None
    run = prepare(options) if own_prompts else prepare_demo(options)
    recorder = Recorder(run)
    try:
        return driver.answer(run, partial(observe, look=recorder.look, lesson=options.lesson))
    finally:  # after Ctrl-C or a closed pipe, the page has the steps so far
        if recorder.frames:
            with report.replacing(out) as draft:
                draft.write_text(page(run, recorder), "utf-8")
            note(f"wrote {out}: open it in a browser")
