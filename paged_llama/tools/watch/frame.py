"""Lays out one frame of `watch` as lines of text, which screen.py then prints.

From the top: a status line, the map of the pool (pool_map.py), its legend, the queues, a few
sequences in detail, and the latest events.
"""

from collections.abc import Collection
from itertools import islice

from rich.cells import cell_len
from rich.text import Text

from paged_llama import paged
from paged_llama.base.terminal import shorten
from paged_llama.base.units import counted
from paged_llama.run import Run
from paged_llama.tools.observer import Observer
from paged_llama.tools.watch.pool_map import CACHED, FREE, SHARED, PoolMap, label_of

# The oldest running sequences get a line each, with the ends of their block table and their text.
NUM_SEQUENCE_LINES = 3
TABLE_ENTRIES_SHOWN = 5
TOKENS_SHOWN = 24
LONG_WORD = 12  # characters


class Frame:
    def __init__(self, run: Run, observer: Observer, width: int, ascii_only: bool) -> None:
        self.run = run
        self.observer = observer
        self.width = width
        self.held = observer.held_blocks()
        self.fill_chars = "_-=#" if ascii_only else "▁▂▃▄▅▆▇"  # from an empty block to a full one
        self.dash = "-" if ascii_only else "─"

    def lines(self, height: int, latest_events: list[Text]) -> list[Text]:
        """The whole frame. The map of the pool gets the height that the other parts leave."""
        scheduler = self.observer.scheduler
        below = [
            self.legend(),
            self.heading("Queues"),
            self.queue("running", scheduler.running),
            self.queue("waiting", scheduler.waiting),
            *self.sequence_lines(),
            self.heading("Latest events"),
            *latest_events,
        ]
        map_height = max(1, height - len(below) - 2)  # the status and a heading are above it
        pool_map = PoolMap(self.observer, self.held, self.fill_chars)
        title, map_lines = pool_map.draw(self.width, map_height)
        lines = [self.status(), self.heading(title), *map_lines, *below]
        return [self.fit(line) for line in lines[:height]]

    def fit(self, line: Text) -> Text:
        if line.cell_len <= self.width:
            return line
        start = line.copy()
        start.truncate(max(0, self.width - 3))
        return start.append("...")  # rich's own ellipsis is not ASCII

    def heading(self, title: str) -> Text:
        return Text(f"{self.dash * 2} {title} ".ljust(self.width, self.dash), "bold")

    def status(self) -> Text:
        requests = self.run.requests
        answered = sum(request.finished for request in requests)
        slots = len(self.held) * self.run.block_size
        used = sum(block.filled + block.pending for block in self.held.values())
        parts = [
            f"Step {self.observer.step:,}",
            f"{answered:,} of {len(requests):,} answered",
            counted(self.run.stats.preemptions, "preemption"),
            f"{slots - used:,} of {slots:,} slots empty",
        ]
        return Text(" | ".join(parts))

    def legend(self) -> Text:
        pool = self.observer.pool
        shared = sum(len(block.holders) > 1 for block in self.held.values())
        cached = sum(block not in self.held for block in pool.hash_of)
        parts = [
            f"A owned {len(self.held) - shared:,}",
            f"{SHARED} shared {shared:,}",
            f"{CACHED} cached {cached:,}",
            f"{FREE} free {len(pool.free) - cached:,}",
            f"{self.fill_chars} how full",
        ]
        return Text("   ".join(parts))

    def queue(self, title: str, sequences: Collection[paged.Sequence]) -> Text:
        line = Text(f"{title} {len(sequences):,}:")
        for seq in islice(sequences, self.width):  # there may be thousands
            label = label_of(self.observer, seq)
            line.append(f" {label.text}", label.style)
        return line

    def sequence_lines(self) -> list[Text]:
        """Padded with blank lines, so that the rest of the frame does not move up and down."""
        oldest = self.observer.scheduler.running[:NUM_SEQUENCE_LINES]
        lines = [self.table_and_text(seq) for seq in oldest]
        while len(lines) < NUM_SEQUENCE_LINES:
            lines.append(Text())
        return lines

    def table_and_text(self, seq: paged.Sequence) -> Text:
        """The end of a sequence's block table, and its newest tokens."""
        entries = [str(block) for block in seq.block_table[-TABLE_ENTRIES_SHOWN:]]
        if len(seq.block_table) > TABLE_ENTRIES_SHOWN:
            entries.insert(0, "...")
        table = f" table [{' '.join(entries)}]"
        label = label_of(self.observer, seq)
        line = Text.assemble((label.text, label.style), f"{table:<32} ...")

        decoded = self.run.tokenizer.decode(seq.tokens[-TOKENS_SHOWN:])
        text = shorten(decoded, 1000)  # to one line, with its control characters escaped
        # Leave two columns spare, as terminals disagree about the width of some emoji.
        return line.append(end_of(text, self.width - line.cell_len - 2))


def end_of(text: str, width: int) -> str:
    """The end of `text` that fits in `width` columns. Only a long word is cut in the middle."""
    while text and cell_len(text) > width:
        first_word, space, rest = text.partition(" ")
        text = rest if space and len(first_word) < LONG_WORD else text[1:]
    return text
