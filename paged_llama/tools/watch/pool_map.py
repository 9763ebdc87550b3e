"""The pool as lines of text, in as much detail as the terminal has room for."""

import math
from collections import Counter
from dataclasses import dataclass

from rich.text import Text

from paged_llama import paged
from paged_llama.base.units import counted
from paged_llama.tools.observer import HeldBlock, Observer

SHARED = "*"
CACHED = "~"
FREE = "."
BAR_WIDTH = 8
# The nearest that a terminal has to Okabe and Ito's palette. Colour only repeats the letters.
COLOURS = ("color(32)", "color(214)", "color(36)", "color(175)", "color(74)", "color(166)")


@dataclass(frozen=True)
class Mark:
    """Who holds a block: a sequence's name, or one of the three signs above."""

    text: str
    style: str


def mark_of(observer: Observer, seq: paged.Sequence) -> Mark:
    number = observer.log.request_numbers[seq.request] + seq.sample
    return Mark(observer.log.name(seq), COLOURS[number % len(COLOURS)])


def scale(share: float, top: int) -> int:
    """From 0 to `top`, where 0 is kept for the empty and `top` for the full."""
    return top if share == 1 else min(math.ceil(share * top), top - 1)


class PoolMap:
    """A bar for each block if that fits, else a cell for each, else a cell for several."""

    def __init__(self, observer: Observer, held: dict[int, HeldBlock], levels: str) -> None:
        self.observer = observer
        self.pool = observer.pool
        self.held = held
        self.levels = levels  # the characters for how full a block is, from empty to full
        names = [observer.log.name(seq) for seq in observer.scheduler.running]
        self.name_width = max(map(len, names), default=1)
        self.number_width = len(str(self.pool.num_blocks - 1))

    def draw(self, width: int, height: int) -> tuple[str, list[Text]]:
        """The map's title, and its lines."""
        blocks = counted(self.pool.num_blocks, "block")
        title = f"Pool: {blocks} of {counted(self.pool.block_size, 'slot')}"
        bars_per_line = width // self.bar(0).cell_len
        if self.pool.num_blocks <= bars_per_line * height:
            return title, self.bar_lines(bars_per_line)
        remarks, lines = self.cell_lines(width, height)
        return ", ".join([title, *remarks]), lines

    def bar_lines(self, per_line: int) -> list[Text]:
        bars = [self.bar(block) for block in range(self.pool.num_blocks)]
        starts = range(0, len(bars), per_line)
        return [Text.assemble(*bars[start : start + per_line]) for start in starts]

    def cell_lines(self, width: int, height: int) -> tuple[list[str], list[Text]]:
        """Remarks for the title, and the lines. They need cover only the blocks used so far."""
        touched = max(self.pool.num_touched, 1)
        room = width - self.number_width - 1
        cell_width = self.name_width + 1
        if touched <= height * (room // (cell_width + 1)):
            cell_width += 1  # there is room for a space between the cells
        cells_per_line = max(1, room // cell_width)
        blocks_per_cell = math.ceil(touched / (cells_per_line * height))
        blocks_per_line = cells_per_line * blocks_per_cell
        shown = range(min(self.pool.num_blocks, blocks_per_line * height))

        lines = []
        for start in shown[::blocks_per_line]:
            line = Text.assemble((f"{start:>{self.number_width}} ", "dim"))
            for first in shown[start : start + blocks_per_line : blocks_per_cell]:
                line.append(self.cell(shown[first : first + blocks_per_cell], cell_width))
            lines.append(line)

        remarks = []
        if blocks_per_cell > 1:
            remarks.append(f"{blocks_per_cell:,} to a cell")
        if len(shown) < self.pool.num_blocks:
            remarks.append(f"all free from {len(shown):,} on")
        return remarks, lines

    def bar(self, block: int) -> Text:
        """Such as "3 A ▇▇▇▁▁▁▁▁"."""
        mark, share = self.summarise(range(block, block + 1))
        bar = ""
        if share is not None:
            solid = self.levels[-1] * scale(share, BAR_WIDTH)
            bar = solid.ljust(BAR_WIDTH, self.levels[0])
        number = f"{block:>{self.number_width}} "
        rest = f"{mark.text:<{self.name_width}} {bar:<{BAR_WIDTH}}  "
        return Text.assemble((number, "dim"), (rest, mark.style))

    def cell(self, blocks: range, width: int) -> Text:
        """Such as "A▆"."""
        mark, share = self.summarise(blocks)
        level = "" if share is None else self.levels[scale(share, len(self.levels) - 1)]
        text = mark.text.rjust(self.name_width) + level
        return Text(text.ljust(width), mark.style)

    def summarise(self, blocks: range) -> tuple[Mark, float | None]:
        """The commonest mark among some blocks, and how full the held ones are, if any is held."""
        held = [self.held[block] for block in blocks if block in self.held]
        if not held:
            any_cached = any(block in self.pool.hash_of for block in blocks)
            return Mark(CACHED if any_cached else FREE, "dim"), None
        [(mark, _)] = Counter(self.mark(block) for block in held).most_common(1)
        slots = len(held) * self.pool.block_size
        return mark, sum(block.filled for block in held) / slots

    def mark(self, block: HeldBlock) -> Mark:
        if len(block.holders) > 1:
            return Mark(SHARED, "bold")
        return mark_of(self.observer, block.holders[0])
