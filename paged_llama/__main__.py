"""python -m paged_llama COMMAND: the table of commands."""

import sys
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import NoReturn

from paged_llama.cli.exits import guard
from paged_llama.cli.flags import Parser
from paged_llama.tools.lab.folder import explain_missing_parts


@dataclass(frozen=True)
class Command:
    """A command's two functions are named as text, so that only the one that runs is imported."""

    summary: str
    add_flags: str  # add_flags(parser). Its module does not import torch, so --help is quick.
    main: str  # main(args), which returns the exit status


COMMANDS = {
    "compare": Command(
        "run naive and paged on the same requests",
        add_flags="paged_llama.tools.compare.flags:add_flags",
        main="paged_llama.tools.compare.command:main",
    ),
    "watch": Command(
        "show the pool of blocks live in the terminal",
        add_flags="paged_llama.tools.watch.flags:add_flags",
        main="paged_llama.tools.watch.command:main",
    ),
    "replay": Command(
        "record a run as a web page to step through",
        add_flags="paged_llama.tools.replay.flags:add_flags",
        main="paged_llama.tools.replay.command:main",
    ),
    "lab": Command(
        "write the paged script yourself",
        add_flags="paged_llama.tools.lab.flags:add_flags",
        main="paged_llama.tools.lab.command:main",
    ),
    "simulate": Command(
        "run the scheduler for any model and GPU, without weights",
        add_flags="paged_llama.tools.simulate.flags:add_flags",
        main="paged_llama.tools.simulate.command:main",
    ),
    "serve": Command(
        "serve OpenAI's API",
        add_flags="paged_llama.serve.flags:add_flags",
        main="paged_llama.serve.command:main",
    ),
    "beam": Command(
        "lesson: beam search on shared blocks",
        add_flags="paged_llama.extras.flags:add_beam_flags",
        main="paged_llama.extras.beam:main",
    ),
    "swap": Command(
        "lesson: move preempted blocks to RAM or disk",
        add_flags="paged_llama.extras.flags:add_swap_flags",
        main="paged_llama.extras.swap:main",
    ),
    "speculate": Command(
        "lesson: speculative decoding",
        add_flags="paged_llama.extras.flags:add_speculate_flags",
        main="paged_llama.extras.speculate:main",
    ),
    "window": Command(
        "lesson: a sliding window with attention sinks",
        add_flags="paged_llama.extras.flags:add_window_flags",
        main="paged_llama.extras.window:main",
    ),
    "int8": Command(
        "lesson: blocks of 8-bit keys and values",
        add_flags="paged_llama.cli.flags:add_paged_flags",
        main="paged_llama.extras.int8:main",
    ),
    "vattention": Command(
        "lesson: let the operating system do the paging",
        add_flags="paged_llama.cli.flags:add_naive_flags",
        main="paged_llama.extras.vattention:main",
    ),
    "graphs": Command(
        "lesson: decode from fixed buffers, as CUDA graphs do",
        add_flags="paged_llama.cli.flags:add_paged_flags",
        main="paged_llama.extras.graphs:main",
    ),
    "parallel": Command(
        "lesson: tensor parallelism over several workers",
        add_flags="paged_llama.extras.flags:add_parallel_flags",
        main="paged_llama.extras.parallel:main",
    ),
}


def make_parser(argv: list[str]) -> Parser:
    """A parser that lists every command, and knows the flags of the one that `argv` begins with."""
    parser = Parser(prog="paged-llama", description="Tools and further lessons on paging")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(
            name, help=command.summary, description=command.summary, allow_abbrev=False
        )
        if argv[:1] == [name]:
            add_flags = resolve_name(command.add_flags)
            add_flags(subparser)
    return parser


def main() -> NoReturn:
    with guard():
        args = make_parser(sys.argv[1:]).parse_args()
        # In a student's lab folder, commands import the student's own llama3-paged.py. If that
        # lacks a function which the command needs, this prints one line and no traceback.
        with explain_missing_parts(args):
            command_main = resolve_name(COMMANDS[args.command].main)
            sys.exit(command_main(args))


if __name__ == "__main__":
    main()
