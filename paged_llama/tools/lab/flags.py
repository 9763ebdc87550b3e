"""The flags of the `lab` command."""

import argparse


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", metavar="DIR", help="the folder for your file, which is never overwritten"
    )
    parser.add_argument(
        "--kernel",
        action="store_true",
        help="the second lab: write blockwise.py, the attention algorithm itself",
    )
    checking = parser.add_argument_group("checking")
    checking.add_argument(
        "--check",
        action="store_true",
        help="run your code, and say which stages pass; DIR may also be a .py file of either lab",
    )
    checking.add_argument("--json", action="store_true", help="print the stages as JSON")
