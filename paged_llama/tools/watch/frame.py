"""One frame of `watch`: the pool, the queues and the latest events, as lines of text."""

from collections.abc import Collection
from itertools import islice

from rich.cells import cell_len
from rich.text import Text

from paged_llama import paged
from paged_llama.base.terminal import shorten
from paged_llama.base.units import counted
from paged_llama.run import Run
from paged_llama.tools.observer import Observer
from paged_llama.tools.watch.pool_map import CACHED, FREE, SHARED, PoolMap, mark_of

NUM_FOLLOWED = 3  # sequences whose tables and text are shown
TABLE_TAIL = 5  # the entries that are shown of such a table
TEXT_TAIL = 24  # and the tokens


class Frame:
    def __init__(self, run: Run, observer: Observer, width: int, ascii_only: bool) -> None:
        self.run = run
        self.observer = observer
        self.width = width
        self.held = observer.held_blocks()
        self.levels = "_-=#" if ascii_only else "▁▂▃▄▅▆▇"
        self.dash = "-" if ascii_only else "─"

    def lines(self, height: int, latest_events: list[Text]) -> list[Text]:
        """The pool gets the height that the other parts leave."""
        scheduler = self.observer.scheduler
        below = [
            self.legend(),
            self.heading("Queues"),
            self.queue("running", scheduler.running),
            self.queue("waiting", scheduler.waiting),
            *self.followed(),
            self.heading("Latest events"),
            *latest_events,
        ]
        map_height = max(1, height - len(below) - 2)
        pool_map = PoolMap(self.observer, self.held, self.levels)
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
            f"{self.levels} how full",
        ]
        return Text("   ".join(parts))

    def queue(self, title: str, sequences: Collection[paged.Sequence]) -> Text:
        line = Text(f"{title} {len(sequences):,}:")
        for seq in islice(sequences, self.width):  # no more could fit
            mark = mark_of(self.observer, seq)
            line.append(f" {mark.text}", mark.style)
        return line

    def followed(self) -> list[Text]:
        """Always the same number of lines, so that those below them do not jump."""
        oldest = self.observer.scheduler.running[:NUM_FOLLOWED]
        lines = [self.table_and_text(seq) for seq in oldest]
        while len(lines) < NUM_FOLLOWED:
            lines.append(Text())
        return lines

    def table_and_text(self, seq: paged.Sequence) -> Text:
        """The end of a sequence's block table, and its newest tokens."""
        entries = [str(block) for block in seq.block_table[-TABLE_TAIL:]]
        if len(seq.block_table) > TABLE_TAIL:
            entries.insert(0, "...")
        table = f" table [{' '.join(entries)}]"
        mark = mark_of(self.observer, seq)
        line = Text.assemble((mark.text, mark.style), f"{table:<32} ...")

        text = shorten(self.run.tokenizer.decode(seq.tokens[-TEXT_TAIL:]), 1000)
        # Two columns are spare, as terminals disagree about the width of some emoji.
        return line.append(end_of(text, self.width - line.cell_len - 2))


def end_of(text: str, width: int) -> str:
    """As much of a text's end as fits. Short words are dropped whole."""
    while text and cell_len(text) > width:
        first_word, space, rest = text.partition(" ")
        text = rest if space and len(first_word) < 12 else text[1:]
    return text
