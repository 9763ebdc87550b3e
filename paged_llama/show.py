"""The `__repr__` of llama3-paged.py's `Sequence` and `BlockPool`, kept out of the script."""

from collections.abc import Collection, Iterable
from enum import Enum
from itertools import islice

MAX_ITEMS = 16  # a longer list is cut off with "..."


class AsSequence:
    """The base class of the script's `Sequence`, which sets these attributes."""

    status: Enum
    tokens: list[int]
    num_computed: int
    block_table: list[int]

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__} {self.status.name.lower()}: {self.num_computed} of "
            f"{len(self.tokens)} tokens computed, block table [{_first_few(self.block_table)}]>"
        )


class AsPool:
    """The base class of the script's `BlockPool`, which sets these attributes."""

    num_blocks: int
    block_size: int
    free: Collection[int]
    # Only a `BlockManager` has these two.
    ref_count: list[int]
    hash_of: dict[int, bytes]

    def __repr__(self) -> str:
        text = f"{self.num_blocks} blocks of {self.block_size} slots"
        text += f", {len(self.free)} free: [{_first_few(self.free)}]"
        if hasattr(self, "ref_count"):
            in_use = (f"{block}: {count}" for block, count in enumerate(self.ref_count) if count)
            text += ", ref counts {" + _first_few(in_use) + "}"
            text += f", {len(self.hash_of)} in the prefix cache"
        return f"<{type(self).__name__}: {text}>"


def _first_few(items: Iterable[object]) -> str:
    shown = [str(item) for item in islice(items, MAX_ITEMS + 1)]
    if len(shown) > MAX_ITEMS:
        shown[-1] = "..."
    return ", ".join(shown)


# A lab folder holds a student's copy of the script. Copies made by version 1 of the lab assign
# these two functions to their classes' __repr__, and do not inherit from the classes above.
sequence = AsSequence.__repr__
pool = AsPool.__repr__
