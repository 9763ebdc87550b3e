"""The command line: flags, running a decoder to its end, the printout and the exit status."""

from paged_llama.cli.exits import guard
from paged_llama.cli.scripts import check_arguments, main, naive, paged

__all__ = ["check_arguments", "guard", "main", "naive", "paged"]
