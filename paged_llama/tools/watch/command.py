"""The `watch` command: answer the requests, and draw the pool in the terminal as it changes.

    python -m paged_llama watch 8 --num-blocks 40

With a small pool, you can see a sequence give up its blocks, wait, and come back. --delay 1 is
slow enough for a class to follow.

screen.py decides when to draw, frame.py lays out one frame, and pool_map.py draws the blocks.
"""

import argparse
import sys
from functools import partial

from paged_llama.cli import driver, report
from paged_llama.cli.flags import options_from
from paged_llama.run import prepare
from paged_llama.tools.observer import generate_observed
from paged_llama.tools.watch.screen import Screen


def main(args: argparse.Namespace) -> int:
    run = prepare(options_from(args))
    stream = sys.stderr if run.options.json else sys.stdout
    screen = Screen(run, stream, args.delay)
    generate = partial(generate_observed, on_step=screen.on_step)
    try:
        return driver.answer(run, generate, progress=False)
    except KeyboardInterrupt:
        screen.reset_colour()
        raise
    except BrokenPipeError:  # stdout is closed, as by `watch | head`, so the answers go to stderr
        for line in report.answers(run):
            print(line, file=sys.stderr)
        raise
