"""When and where `watch` draws a frame."""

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

KINDS = ("allocated", "shared", "copied", "preempted", "freed")  # each has a line for its latest
REDRAW_SECONDS = 0.1
PIPED_EVERY = 32  # steps between plain frames, while the queues do not change


class Screen:
    """Draws each frame over the last on a terminal, and one after another anywhere else."""

    def __init__(self, run: Run, stream: TextIO, delay: float = 0.0) -> None:
        self.run = run
        self.stream = stream
        self.delay = delay
        console = Console(file=stream, force_terminal=stream.isatty())
        cannot_go_back = console.is_dumb_terminal or console.legacy_windows
        self.is_live = console.is_terminal and not cannot_go_back
        self.is_coloured = self.is_live and not console.no_color
        self.console = console if self.is_live else Console(file=stream, width=80, height=24)
        # This is the part of rich's Live that draws in place. Live itself hides the cursor, and
        # would have to be stopped before the answers are printed, however the run ends.
        self.display = LiveRender("")
        self.latest_events = {kind: Text(f"{kind:<10}none yet", "dim") for kind in KINDS}
        self.drawn_queues = (0, 0)  # how many ran and waited in the last frame
        self.next_draw = 0.0

    def look(self, observer: Observer) -> None:
        self.remember_events(observer)
        queues = (len(observer.scheduler.running), len(observer.scheduler.waiting))
        is_last = queues == (0, 0)
        if not is_last and not self.is_due(observer, queues):
            return
        began = time.monotonic()
        self.draw(observer)
        # However large the pool, drawing takes at most a fifth of the time.
        self.next_draw = began + max(REDRAW_SECONDS, 5 * (time.monotonic() - began))
        self.drawn_queues = queues
        if self.delay and not is_last:
            time.sleep(self.delay)

    def remember_events(self, observer: Observer) -> None:
        for event in observer.log.events:
            sentence = f"{observer.log.name(event.seq)} {event.text}"
            # Hits in the prefix cache have one line, whether the blocks were held or free.
            kind = "shared" if event.kind == "reused" else event.kind
            self.latest_events[kind] = Text(f"{event.kind:<10}step {observer.step}: {sentence}")

    def is_due(self, observer: Observer, queues: tuple[int, int]) -> bool:
        if self.delay:
            return observer.moment != "ended" or bool(observer.log.events)
        if self.is_live:
            return time.monotonic() >= self.next_draw
        # A pipe gets frames by steps and not by the clock, so that they are the same every time.
        if observer.moment != "computed":
            return False
        return queues != self.drawn_queues or observer.step % PIPED_EVERY == 0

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
            # Only the frames have lost their reader. The JSON is still wanted.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())

    def reset_colour(self) -> None:
        """At Ctrl-C a terminal may drop the rest of a frame, and so the end of a colour."""
        if self.is_coloured:
            self.write("\x1b[0m")
