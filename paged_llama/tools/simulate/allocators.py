"""Two allocators of contiguous ranges of slots, for the policies in contiguous.py."""

from typing import Protocol


class Allocator(Protocol):
    def __init__(self, slots: int) -> None: ...

    def rounded(self, slots: int) -> int:
        """The length of the range that `allocate(slots)` would take."""

    def allocate(self, slots: int) -> int | None:
        """Take a range of at least `slots` and return its start, or None if there is no room."""

    def release(self, start: int) -> None:
        """Give back the range that begins at `start`."""


def power_of_two(number: int) -> int:
    """The smallest power of two that is at least `number`."""
    return 1 << (number - 1).bit_length()


class BuddyAllocator:
    """Every range is a power of two long, and starts at a multiple of its length.

    A range that is too long is halved until it just fits. A freed range merges with its other
    half, its buddy, if that is free too.
    """

    def __init__(self, slots: int) -> None:
        lengths = [2**bit for bit in range(slots.bit_length())]
        self.free: dict[int, set[int]] = {length: set() for length in lengths}  # length -> starts
        self.in_use: dict[int, int] = {}  # start -> length

        # The pool begins as the longest ranges that it holds: 1,000 slots are 512 + 256 + ... + 8.
        start = 0
        for length in reversed(lengths):
            if start + length <= slots:
                self.free[length].add(start)
                start += length

    def rounded(self, slots: int) -> int:
        return power_of_two(slots)

    def allocate(self, slots: int) -> int | None:
        wanted = self.rounded(slots)
        long_enough = [length for length in self.free if length >= wanted and self.free[length]]
        if not long_enough:
            return None
        length = min(long_enough)
        start = min(self.free[length])
        self.free[length].remove(start)
        while length > wanted:  # keep the first half, and free the second
            length //= 2
            self.free[length].add(start + length)
        self.in_use[start] = length
        return start

    def release(self, start: int) -> None:
        length = self.in_use.pop(start)
        while True:
            buddy = start ^ length  # the starts of two buddies differ only in this one bit
            if buddy not in self.free[length]:
                break
            self.free[length].remove(buddy)
            start = min(start, buddy)
            length *= 2
        self.free[length].add(start)


class FirstFit:
    """No rounding: a request gets its exact length, in the first gap that is long enough."""

    def __init__(self, slots: int) -> None:
        self.gaps = {0: slots}  # start -> end
        self.in_use: dict[int, int] = {}  # start -> length

    def rounded(self, slots: int) -> int:
        return slots

    def allocate(self, slots: int) -> int | None:
        long_enough = [start for start, end in self.gaps.items() if end - start >= slots]
        if not long_enough:
            return None
        start = min(long_enough)
        end = self.gaps.pop(start)
        if start + slots < end:
            self.gaps[start + slots] = end
        self.in_use[start] = slots
        return start

    def release(self, start: int) -> None:
        end = start + self.in_use.pop(start)
        if end in self.gaps:  # merge with the gap that follows
            end = self.gaps.pop(end)
        for gap_start, gap_end in self.gaps.items():
            if gap_end == start:  # merge with the gap that precedes
                start = gap_start
                break
        self.gaps[start] = end
