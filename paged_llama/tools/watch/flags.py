"""The command line of `watch`. Nothing here imports torch, so --help is quick."""

from argparse import ArgumentParser

from paged_llama.cli import values
from paged_llama.cli.flags import add_paged_flags


def add_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("watching")
    group.add_argument(
        "--delay",
        type=values.between(0, 60),
        default=0.0,
        metavar="SECONDS",
        help="draw every step, and pause this long after it (default: full speed)",
    )
    add_paged_flags(parser)
