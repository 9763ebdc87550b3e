"""The checks of `blocks_for` (stage 1) and `translate` (stage 3).

A check's docstring is the title that the student sees if the check fails.
"""

import math

from paged_llama.tools.lab.case import Case, Check, expect


def lengths_around_an_edge(case: Case) -> None:
    """Lengths around a block's edge."""
    for size in (4, 1, 16):
        case.calls.clear()
        case.do(f"pool = BlockPool(num_blocks=8, block_size={size})")
        for tokens in (size + 1, size, size - 1, 0, 1, 2 * size, 2 * size + 1, 1000):
            got = case.do(f"pool.blocks_for({tokens})")
            expected = math.ceil(tokens / size)
            expect(type(got) is int and got == expected, expected, case.show(got))


def each_position(case: Case) -> None:
    """Each position of a sequence."""
    table = [7, 3, 9]
    for size in (4, 1, 3, 16):
        slots = [(block, offset) for block in table for offset in range(size)]
        for position, slot in enumerate(slots):
            case.calls.clear()
            got = case.do(f"translate({table}, position={position}, block_size={size})")
            all_ints = isinstance(got, tuple) and all(type(number) is int for number in got)
            expect(all_ints and got == slot, slot, case.show(got))


BLOCKS_NEEDED = [Check(lengths_around_an_edge)]
TRANSLATION = [Check(each_position)]
