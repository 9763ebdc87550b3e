"""The flags of `compare`."""

from argparse import ArgumentParser

from paged_llama.base import limits
from paged_llama.cli import flags, values

INCLUDABLE = ("reserved", "tight", "int8", "vattention")


def add_flags(parser: ArgumentParser) -> None:
    experiment = parser.add_argument_group("experiment", "By default all N requests come at once.")
    kind = experiment.add_mutually_exclusive_group()
    kind.add_argument(
        "--sweep",
        type=values.whole(1, limits.MAX_SEQUENCES),
        action="extend",
        nargs="+",
        metavar="N",
        help="compare throughput at each of these numbers of requests",
    )
    kind.add_argument(
        "--rate",
        type=values.rate,
        action="extend",
        nargs="+",
        metavar="R",
        help="compare latency when the requests arrive at random, at R requests/s",
    )
    experiment.add_argument(
        "--include",
        choices=INCLUDABLE,
        action="extend",
        nargs="+",
        default=[],
        help="add these decoders",
    )
    experiment.add_argument(
        "--scheduler",
        action="append",
        default=[],
        metavar="FILE.py:Class",
        help="add a subclass of Scheduler, from a file or as MODULE:Class; repeatable",
    )

    flags.add_request_flags(parser)
    flags.add_model_flags(parser)
    flags.add_pool_flags(parser)
    flags.add_sampling_flags(parser)

    output = parser.add_argument_group("output")
    output.add_argument("--brief", action="store_true", help="print one line for each decoder")
    output.add_argument("--plot", metavar="FILE.png", help="also draw the figure")
    output.add_argument("--json", action="store_true", help="print one JSON object, not a table")
