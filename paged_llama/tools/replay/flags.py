"""The command line of `replay`. Nothing here imports torch, so --help is quick."""

from argparse import ArgumentParser

from paged_llama.cli.flags import add_paged_flags
from paged_llama.extras.flags import add_draft_flag, add_window_size_flags


def add_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("recording")
    group.add_argument(
        "--out", default="replay.html", metavar="FILE.html", help="default: replay.html"
    )
    what_runs = group.add_mutually_exclusive_group()
    what_runs.add_argument(
        "--lesson", choices=("speculate", "window"), help="record this lesson, with its options"
    )
    what_runs.add_argument(
        "--scheduler",
        metavar="FILE.py:Class",
        help="record your own subclass of Scheduler; MODULE:Class works too",
    )
    add_draft_flag(parser)
    add_window_size_flags(parser)
    # With None as the default, command.py can tell that a flag was given without its lesson.
    parser.set_defaults(draft=None, window_blocks=None, sink_blocks=None)
    add_paged_flags(parser)
