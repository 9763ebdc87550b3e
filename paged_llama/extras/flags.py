"""The command-line flags of the lessons in this folder. __main__.py lists which command uses which.

They are kept apart from the lessons so that --help does not have to import torch.
"""

from argparse import ArgumentParser

from paged_llama.base import limits
from paged_llama.cli import flags, values

DEFAULT_WIDTH = 4
DEFAULT_LENGTH_PENALTY = 1.0
DEFAULT_DRAFT = 4
DEFAULT_WINDOW_BLOCKS = 8
DEFAULT_SINK_BLOCKS = 1
DEFAULT_WORKERS = 2


def add_beam_flags(parser: ArgumentParser) -> None:
    """Beam search draws no samples, so it has no flags for sampling."""
    group = parser.add_argument_group("beam search")
    group.add_argument(
        "--width",
        type=values.whole(1, limits.MAX_SAMPLES),
        default=DEFAULT_WIDTH,
        metavar="N",
        help=f"beams for each request (default: {DEFAULT_WIDTH})",
    )
    group.add_argument(
        "--length-penalty",
        type=values.between(-10, 10),
        default=DEFAULT_LENGTH_PENALTY,
        metavar="X",
        help=f"score = log-probability / length ** X (default: {DEFAULT_LENGTH_PENALTY:g})",
    )
    flags.add_request_flags(parser)
    flags.add_model_flags(parser)
    flags.add_pool_flags(parser)
    flags.add_output_flags(parser)


def add_swap_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("swapping")
    group.add_argument(
        "--to",
        choices=("ram", "disk"),
        default="ram",
        help="where preempted blocks go (default: ram)",
    )
    group.add_argument(
        "--swap-blocks",
        type=values.whole(0, limits.MAX_BLOCKS),
        metavar="N",
        help="how many blocks fit there (default: as many as in the pool)",
    )
    flags.add_paged_flags(parser)


def add_speculate_flags(parser: ArgumentParser) -> None:
    add_draft_flag(parser)
    flags.add_paged_flags(parser)


def add_draft_flag(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("speculative decoding")
    group.add_argument(
        "--draft",
        type=values.whole(0, 1024),
        default=DEFAULT_DRAFT,
        metavar="N",
        help=f"most tokens guessed for a sequence in a step (default: {DEFAULT_DRAFT})",
    )


def add_window_flags(parser: ArgumentParser) -> None:
    add_window_size_flags(parser)
    flags.add_paged_flags(parser)


def add_window_size_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("sliding window")
    group.add_argument(
        "--window-blocks",
        type=values.whole(1),
        default=DEFAULT_WINDOW_BLOCKS,
        metavar="N",
        help=f"how many of the latest blocks a token sees (default: {DEFAULT_WINDOW_BLOCKS})",
    )
    group.add_argument(
        "--sink-blocks",
        type=values.whole(0),
        default=DEFAULT_SINK_BLOCKS,
        metavar="N",
        help=f"how many of the first blocks it sees too (default: {DEFAULT_SINK_BLOCKS})",
    )


def add_parallel_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("tensor parallelism")
    group.add_argument(
        "--workers",
        type=values.whole(1, 1024),
        metavar="N",
        help=f"processes (default: {DEFAULT_WORKERS}; under torchrun, its world size)",
    )
    flags.add_paged_flags(parser)
