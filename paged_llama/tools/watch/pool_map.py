"""Draws the pool's blocks as lines of text, for frame.py.

If there is room, each block gets a bar with its number, its holder and how full it is. Otherwise
it gets a short cell, and if even that does not fit, neighbouring blocks share a cell.

    a bar:   3 A ▇▇▇▁▁▁▁▁
    a cell:  A▃
"""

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
# The nearest terminal colours to Okabe and Ito's palette, which is safe for colour blindness.
COLOURS = ("color(32)", "color(214)", "color(36)", "color(175)", "color(74)", "color(166)")


@dataclass(frozen=True)
class Label:
    """Who holds a block: a sequence's name, or else SHARED, CACHED or FREE."""

    text: str
    style: str


def label_of(observer: Observer, seq: paged.Sequence) -> Label:
    number = observer.log.request_numbers[seq.request] + seq.sample
    return Label(observer.log.name(seq), COLOURS[number % len(COLOURS)])


def fill_level(fraction: float, top: int) -> int:
    """Scale a fraction to 0..top. Only an empty block gets 0, and only a full one gets `top`."""
    return top if fraction == 1 else min(math.ceil(fraction * top), top - 1)


class PoolMap:
    def __init__(self, observer: Observer, held: dict[int, HeldBlock], fill_chars: str) -> None:
        self.observer = observer
        self.pool = observer.pool
        self.held = held
        self.fill_chars = fill_chars  # from an empty block to a full one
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
        """Remarks to add to the map's title, and the lines of cells.

        The cells cover every block that has ever been used. Later blocks may be left out.
        """
        num_used = max(self.pool.high_water_mark, 1)
        room = width - self.number_width - 1  # each line starts with a block number and a space
        cell_width = self.name_width + 1  # a label and a fill character
        if num_used <= height * (room // (cell_width + 1)):
            cell_width += 1  # there is room for a space between the cells
        cells_per_line = max(1, room // cell_width)
        blocks_per_cell = math.ceil(num_used / (cells_per_line * height))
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
        label, fraction = self.summarise(range(block, block + 1))
        bar = ""
        if fraction is not None:
            solid = self.fill_chars[-1] * fill_level(fraction, BAR_WIDTH)
            bar = solid.ljust(BAR_WIDTH, self.fill_chars[0])
        number = f"{block:>{self.number_width}} "
        rest = f"{label.text:<{self.name_width}} {bar:<{BAR_WIDTH}}  "
        return Text.assemble((number, "dim"), (rest, label.style))

    def cell(self, blocks: range, width: int) -> Text:
        """Such as "A▆"."""
        label, fraction = self.summarise(blocks)
        text = label.text.rjust(self.name_width)
        if fraction is not None:
            text += self.fill_chars[fill_level(fraction, len(self.fill_chars) - 1)]
        return Text(text.ljust(width), label.style)

    def summarise(self, blocks: range) -> tuple[Label, float | None]:
        """The blocks' commonest label, and the filled fraction of the held ones (None if none)."""
        held = [self.held[block] for block in blocks if block in self.held]
        if not held:
            any_cached = any(block in self.pool.hash_of for block in blocks)
            return Label(CACHED if any_cached else FREE, "dim"), None
        [(label, _)] = Counter(self.block_label(block) for block in held).most_common(1)
        slots = len(held) * self.pool.block_size
        return label, sum(block.filled for block in held) / slots

    def block_label(self, block: HeldBlock) -> Label:
        if len(block.holders) > 1:
            return Label(SHARED, "bold")
        return label_of(self.observer, block.holders[0])
