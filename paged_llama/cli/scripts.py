"""Running llama3-naive.py or llama3-paged.py from a command line.

    flags -> Options -> prepare -> Run -> the script's generate -> driver -> report

The argument `script` is "naive" or "paged".
"""

import importlib
import sys
from typing import TYPE_CHECKING, NoReturn

from paged_llama.cli import flags, signals
from paged_llama.cli.exits import guard
from paged_llama.options import Options

if TYPE_CHECKING:
    from paged_llama.cli.driver import Generate


def parse_script(script: str, argv: list[str] | None = None) -> Options:
    parser = flags.Parser(allow_abbrev=False)
    if script == "naive":
        parser.description = "Llama 3 batch decoding with one preallocated slab of KV cache"
        flags.add_naive_flags(parser)
    else:
        parser.description = "Llama 3 batch decoding with PagedAttention"
        flags.add_paged_flags(parser)
        flags.add_compile_flag(parser)
    return flags.options_from(parser.parse_args(argv))


def check_arguments(script: str) -> None:
    """Print --help or refuse a bad option. Each script calls this before it imports torch.

    The options themselves are not kept. `main` parses them again, which costs a millisecond.
    """
    signals.install()  # outside `guard`, so that the handlers stay for the script's imports
    with guard():
        parse_script(script)


def main(script: str, generate: "Generate | None" = None) -> NoReturn:
    """Answer the requests that the command line asks for, print the results, and exit.

    A script passes its own `generate`. For an installed command, it is imported from the package.
    """
    with guard():
        options = parse_script(script)
        # These import torch, which takes seconds, so they wait until the flags are accepted.
        from paged_llama.cli import driver
        from paged_llama.run import prepare

        if generate is None:
            generate = importlib.import_module(f"paged_llama.{script}").generate
        run = prepare(options, paged=script == "paged")
        sys.exit(driver.answer(run, generate))


def naive() -> NoReturn:
    """The installed command llama3-naive."""
    main("naive")


def paged() -> NoReturn:
    """The installed command llama3-paged."""
    main("paged")
