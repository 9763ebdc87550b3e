"""The pool, live in the terminal.          Try it: python -m paged_llama watch 8 --num-blocks 40

What it teaches: a sequence's blocks lie wherever one happened to be free, only its last block has
empty slots, and a freed block stays cached until it is taken again. With a small pool, see a
sequence give up its blocks, wait, and come back. --delay 1 is slow enough for a class to follow.
"""

import math
import os
import sys
import time
from collections import Counter
from functools import partial
from itertools import islice
from typing import TextIO

from rich.console import Console
from rich.text import Text

from paged_llama import paged
from paged_llama.base.units import counted
from paged_llama.cli import driver, report
from paged_llama.cli.arguments import WatchOptions
from paged_llama.run import Run, prepare
from paged_llama.tools.observer import Held, Moment, Observer, observe

KINDS = ("allocated", "shared", "copied", "preempted", "freed")
# The nearest that a terminal has to Okabe and Ito's palette. Colour only repeats the letters.
COLOURS = ("color(32)", "color(214)", "color(36)", "color(175)", "color(74)", "color(166)")
SHARED, CACHED, FREE = "*", "~", "."
BAR = 8  # characters in a block's bar, where there is room for one
FOLLOWED = 3  # sequences whose tables and text are shown
REDRAW_SECONDS = 0.1
PIPED_EVERY = 32  # steps between plain frames, while the queues do not change

# ---- One frame ---------------------------------------------------------------------------------


class Frame:
    """The state of the pool and the queues as lines of text."""

    def __init__(self, run: Run, observer: Observer, width: int, ascii_only: bool) -> None:
        self.run, self.observer, self.width = run, observer, width
        self.blocks, self.held = observer.blocks, observer.held()
        self.levels, self.dash = ("_-=#", "-") if ascii_only else ("▁▂▃▄▅▆▇", "─")

    def lines(self, height: int, latest: list[Text]) -> list[Text]:
        below = [self.legend(), self.rule("Queues"), *self.queues(), self.rule("Latest events")]
        below += [line.copy() for line in latest]  # a line may be cut short below
        lines = [self.status(), *self.pool(max(1, height - len(below) - 2)), *below][:height]
        for line in lines:
            if line.cell_len > self.width:
                line.truncate(max(0, self.width - 3))
                line.append("...")
        return lines

    def rule(self, title: str) -> Text:
        return Text(f"{self.dash * 2} {title} ".ljust(self.width, self.dash), "bold")

    def status(self) -> Text:
        stats, requests = self.observer.stats, self.run.requests
        answered = sum(request.finished for request in requests)
        slots = len(self.held) * self.blocks.block_size
        empty = slots - sum(block.filled for block in self.held.values())
        return Text(
            f"Step {stats.steps:,} | {answered:,} of {len(requests):,} answered | "
            f"{counted(stats.preemptions, 'preemption')} | {empty:,} of {slots:,} slots empty"
        )

    def legend(self) -> Text:
        shared = sum(len(block.holders) > 1 for block in self.held.values())
        cached = sum(block not in self.held for block in self.blocks.hash_of)
        return Text(
            f"A owned {len(self.held) - shared:,}   {SHARED} shared {shared:,}   "
            f"{CACHED} cached {cached:,}   {FREE} free {len(self.blocks.free) - cached:,}   "
            f"{self.levels} how full"
        )

    def colour(self, seq: paged.Sequence) -> str:
        return COLOURS[(self.observer.numbers[seq.request] + seq.sample) % len(COLOURS)]

    def mark(self, block: Held) -> tuple[str, str]:
        """Who holds a block, and the style to show it in."""
        if len(block.holders) > 1:
            return SHARED, "bold"
        return self.observer.name(block.holders[0]), self.colour(block.holders[0])

    def summarise(self, blocks: range) -> tuple[str, str, float | None]:
        """The commonest mark among some blocks, its style, and how full the held ones are."""
        if held := [self.held[block] for block in blocks if block in self.held]:
            mark, style = Counter(map(self.mark, held)).most_common(1)[0][0]
            slots = len(held) * self.blocks.block_size
            return mark, style, sum(block.filled for block in held) / slots
        cached = any(block in self.blocks.hash_of for block in blocks)
        return CACHED if cached else FREE, "dim", None

    def pool(self, rows: int) -> list[Text]:
        """As much detail as fits: a bar for each block, else a cell, else a cell for several."""
        total, touched = self.blocks.num_blocks, max(self.blocks.touched, 1)
        names = max((len(self.observer.name(seq)) for seq in self.observer.running), default=1)
        digits = len(str(total - 1))
        across = self.width // (digits + names + BAR + 4)
        if bars := total <= across * rows:
            shown, each = total, 1
            cells = [self.bar(block, digits, names) for block in range(total)]
        else:
            room = self.width - digits - 1
            spaced = touched <= rows * (room // (names + 2))
            across = max(1, room // (names + 1 + spaced))
            each = math.ceil(touched / (across * rows))
            shown = min(total, across * rows * each)
            groups = (range(first, min(first + each, shown)) for first in range(0, shown, each))
            cells = [self.cell(group, names) + " " * spaced for group in groups]
        title = f"Pool: {counted(total, 'block')} of {counted(self.blocks.block_size, 'slot')}"
        title += f", {each:,} to a cell" if each > 1 else ""
        title += f", all free from {shown:,} on" if shown < total else ""
        lines = [self.rule(title)]
        for first in range(0, len(cells), across):
            label = "" if bars else f"{first * each:>{digits}} "
            lines.append(Text.assemble((label, "dim"), *cells[first : first + across]))
        return lines

    def bar(self, block: int, digits: int, names: int) -> Text:
        mark, style, full = self.summarise(range(block, block + 1))
        empty, solid = self.levels[0], self.levels[-1]
        bar = "" if full is None else (solid * _scale(full, BAR)).ljust(BAR, empty)
        number = f"{block:>{digits}} "
        return Text.assemble((number, "dim"), (f"{mark:<{names}} {bar:<{BAR}}  ", style))

    def cell(self, blocks: range, names: int) -> Text:
        mark, style, full = self.summarise(blocks)
        level = " " if full is None else self.levels[_scale(full, len(self.levels) - 1)]
        return Text.assemble((f"{mark:>{names}}{level}", style))

    def queues(self) -> list[Text]:
        running, lines = self.observer.running, []
        for title, queue in (("running", running), ("waiting", self.observer.waiting)):
            lines.append(Text(f"{title} {len(queue):,}:"))
            for seq in islice(queue, self.width):
                lines[-1].append(f" {self.observer.name(seq)}", self.colour(seq))
        followed = [self.follow(seq) for seq in running[:FOLLOWED]]
        return lines + followed + [Text() for _ in range(FOLLOWED - len(followed))]

    def follow(self, seq: paged.Sequence) -> Text:
        """The end of a sequence's block table, and its newest tokens."""
        table = " ".join(map(str, seq.block_table[-5:]))
        table = f" table [{'... ' * (len(seq.block_table) > 5)}{table}]"
        line = Text.assemble((self.observer.name(seq), self.colour(seq)), f"{table:<32} ...")
        text = report.shorten(self.run.tokenizer.decode(seq.tokens[-24:]), 1000)
        # Two columns are spare, as terminals disagree about the width of some emoji.
        while text and line.cell_len + Text(text).cell_len > self.width - 2:
            text = text.partition(" ")[2] if " " in text[:12] else text[1:]
        return line.append(text)


def _scale(share: float, top: int) -> int:
    """From 0 to `top`, where 0 is kept for the empty and `top` for the full."""
    return top if share == 1 else min(math.ceil(share * top), top - 1)


# ---- When and where to draw --------------------------------------------------------------------


class Screen:
    """Draws each frame over the last on a terminal, and one after another anywhere else.

    It never hides the cursor or switches screens, so no way of ending leaves anything to undo.
    """

    def __init__(self, run: Run, stream: TextIO, delay: float = 0.0) -> None:
        self.run, self.stream, self.delay = run, stream, delay
        probe = Console(file=stream, force_terminal=stream.isatty())
        self.live = probe.is_terminal and not (probe.is_dumb_terminal or probe.legacy_windows)
        self.console = probe if self.live else Console(file=stream, width=80, height=24)
        self.coloured = self.live and not probe.no_color
        self.latest = {kind: Text(f"{kind:<10}none yet", "dim") for kind in KINDS}
        self.queued = (0, 0)  # the queues' lengths in the last frame
        self.height = 0  # of the last frame
        self.next_draw = 0.0

    def look(self, observer: Observer, moment: Moment) -> None:
        step = observer.stats.steps
        for event in observer.events:  # a hit in the prefix cache has one line, whoever wrote it
            line = Text(f"{event.kind:<10}step {step}: {event.text}")
            self.latest["shared" if event.kind == "reused" else event.kind] = line
        queued = len(observer.running), len(observer.waiting)
        if self.delay:
            due = moment != "ended" or bool(observer.events)
        elif self.live:
            due = time.monotonic() >= self.next_draw
        else:  # by steps and not by the clock, so that a run prints the same frames every time
            due = moment == "computed" and (queued != self.queued or step % PIPED_EVERY == 0)
        if due or queued == (0, 0):
            began = time.monotonic()
            self.draw(observer)
            # However large the pool, drawing takes at most a fifth of the time.
            self.next_draw = began + max(REDRAW_SECONDS, 5 * (time.monotonic() - began))
            self.queued = queued
            if self.delay and queued != (0, 0):
                time.sleep(self.delay)

    def draw(self, observer: Observer) -> None:
        width, height = self.console.size
        frame = Frame(self.run, observer, max(width - 1, 1), self.console.options.ascii_only)
        lines = frame.lines(max(height - 1, 1), list(self.latest.values()))
        text = "".join(f"{line.plain.rstrip()}\n" for line in lines)
        if self.coloured:
            with self.console.capture() as capture:
                self.console.print(Text("\n").join(lines), soft_wrap=True)
            text = capture.get()
        if self.live:  # go up, then erase what each line and the frame as a whole leave uncovered
            up = f"\r\x1b[{self.height}A" if self.height else ""
            self.write(up + text.replace("\n", "\x1b[K\n") + "\x1b[J")
        else:
            self.write(text + "\n")
        self.height = len(lines)

    def write(self, text: str) -> None:
        try:
            print(text, end="", file=self.stream, flush=True)
        except BrokenPipeError:
            if self.stream is sys.stdout:
                raise
            # Only the frames have lost their reader. The JSON is still wanted.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())


def main(options: WatchOptions) -> int:
    run = prepare(options)
    screen = Screen(run, sys.stderr if options.json else sys.stdout, options.delay)
    try:
        return driver.answer(run, partial(observe, look=screen.look), progress=False)
    except KeyboardInterrupt:
        if screen.coloured:
            screen.write("\x1b[0m")  # a terminal may drop the rest of a frame at Ctrl-C
        raise
    except BrokenPipeError:  # the reader came for frames and left before the answers
        sys.stderr.writelines(f"{line}\n" for line in report.answers(run))
        raise
