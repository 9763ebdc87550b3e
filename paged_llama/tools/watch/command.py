"""The pool, live in the terminal.          Try it: python -m paged_llama watch 8 --num-blocks 40

What it teaches: a sequence's blocks lie wherever one happened to be free, only its last block has
empty slots, and a freed block stays cached until it is taken again. With a small pool, see a
sequence give up its blocks, wait, and come back. --delay 1 is slow enough for a class to follow.
"""

import argparse
import sys
from collections.abc import Iterator
from functools import partial

from paged_llama import paged
from paged_llama.cli import driver, report
from paged_llama.cli.flags import options_from
from paged_llama.run import Run, prepare
from paged_llama.tools.observer import Look, observe, start_observed
from paged_llama.tools.watch.screen import Screen


def generate(run: Run, look: Look) -> Iterator[paged.Work]:
    cache = paged.KVCache(run)
    scheduler = start_observed(run, cache)
    return observe(run, scheduler, cache.compute, look)


def main(args: argparse.Namespace) -> int:
    run = prepare(options_from(args))
    stream = sys.stderr if run.options.json else sys.stdout
    screen = Screen(run, stream, args.delay)
    try:
        return driver.answer(run, partial(generate, look=screen.look), progress=False)
    except KeyboardInterrupt:
        screen.reset_colour()
        raise
    except BrokenPipeError:  # the reader came for the frames, and left before the answers
        for line in report.answers(run):
            print(line, file=sys.stderr)
        raise
