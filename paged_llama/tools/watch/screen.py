"""Decides when `watch` draws a frame, and prints it. frame.py lays the frame out."""

import os
import sys
import time
from typing import TextIO

from rich.console import Console
from rich.live_render import LiveRender
from rich.text import Text

from paged_llama.run import Run
from paged_llama.tools.observer import Observer
from paged_llama.tools.watch.frame import Frame

# A frame shows the latest event of each of these kinds.
KINDS = ("allocated", "shared", "copied", "preempted", "freed")
REDRAW_SECONDS = 0.1  # the least time between frames on a terminal
PIPED_EVERY = 32  # steps between frames in a pipe or a file, while the queues keep their lengths


class Screen:
    """On a terminal each frame replaces the last. In a pipe or a file they follow one another."""

    def __init__(self, run: Run, stream: TextIO, delay: float = 0.0) -> None:
        self.run = run
        self.stream = stream
        self.delay = delay
        console = Console(file=stream, force_terminal=stream.isatty())
        cannot_move_cursor = console.is_dumb_terminal or console.legacy_windows
        self.is_live = console.is_terminal and not cannot_move_cursor
        self.is_coloured = self.is_live and not console.no_color
        self.console = console if self.is_live else Console(file=stream, width=80, height=24)
        # LiveRender is the part of rich's Live that redraws in place. We avoid Live itself, as it
        # hides the cursor and must be stopped before the answers are printed, even after an error.
        self.display = LiveRender("")
        self.latest_events = {kind: Text(f"{kind:<10}none yet", "dim") for kind in KINDS}
        self.drawn_queue_lengths = (0, 0)  # of `running` and `waiting`, in the last frame
        self.next_draw = 0.0  # on the clock of time.monotonic

    def on_step(self, observer: Observer) -> None:
        self.remember_events(observer)
        queue_lengths = (len(observer.scheduler.running), len(observer.scheduler.waiting))
        is_last = queue_lengths == (0, 0)
        if not is_last and not self.is_due(observer, queue_lengths):
            return
        began = time.monotonic()
        self.draw(observer)
        # However large the pool, drawing takes at most a fifth of the time.
        self.next_draw = began + max(REDRAW_SECONDS, 5 * (time.monotonic() - began))
        self.drawn_queue_lengths = queue_lengths
        if self.delay and not is_last:
            time.sleep(self.delay)

    def remember_events(self, observer: Observer) -> None:
        for event in observer.log.events:
            sentence = f"{observer.log.name(event.seq)} {event.text}"
            # "reused" and "shared" both report hits in the prefix cache, so they use the same line.
            kind = "shared" if event.kind == "reused" else event.kind
            self.latest_events[kind] = Text(f"{event.kind:<10}step {observer.step}: {sentence}")

    def is_due(self, observer: Observer, queue_lengths: tuple[int, int]) -> bool:
        if self.delay:  # draw every step, and draw its end too if that has events
            return observer.moment != "ended" or bool(observer.log.events)
        if self.is_live:
            return time.monotonic() >= self.next_draw
        # In a pipe, count steps and not seconds, so that every run prints the same frames.
        if observer.moment != "computed":
            return False
        return queue_lengths != self.drawn_queue_lengths or observer.step % PIPED_EVERY == 0

    def draw(self, observer: Observer) -> None:
        # The last column would wrap in some terminals, and the last line is the cursor's.
        width = max(self.console.width - 1, 1)
        height = max(self.console.height - 1, 1)
        frame = Frame(self.run, observer, width, self.console.options.ascii_only)
        lines = frame.lines(height, list(self.latest_events.values()))
        if not self.is_coloured:
            lines = [Text(line.plain.rstrip()) for line in lines]
        text = Text("\n", no_wrap=True).join([*lines, Text()])
        if self.is_live:
            self.draw_in_place(text)
        else:
            self.write(text.plain + "\n")

    def draw_in_place(self, text: Text) -> None:
        erase_last_frame = self.display.position_cursor()
        self.display.set_renderable(text)
        self.console.print(erase_last_frame, self.display)

    def write(self, text: str) -> None:
        try:
            print(text, end="", file=self.stream, flush=True)
        except BrokenPipeError:
            if self.stream is sys.stdout:
                raise
            # With --json the frames go to stderr. Discard them, and go on to print the JSON.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())

    def reset_colour(self) -> None:
        """Ctrl-C may cut a frame short, and leave the terminal writing in the last colour."""
        if self.is_coloured:
            self.write("\x1b[0m")
