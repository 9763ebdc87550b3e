"""Printing results, so that neither Ctrl-C nor a full disk loses them."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from paged_llama.base.terminal import tell
from paged_llama.cli import signals

# A table with one rule, of hyphens, under its heading.
_RULED_HEADING = box.Box("    \n    \n -- \n    \n    \n    \n    \n    \n", ascii=True)
_NEVER_WRAP = 10_000  # columns


def deliver(text: str) -> None:
    """Print results whole. If the disk is full, they go to standard error instead."""
    with signals.deferred():
        try:
            print(text, flush=True)
        except BrokenPipeError:  # the reader has seen enough
            raise
        except OSError as error:
            tell(text)
            raise OSError(f"cannot write to standard output: {error.strerror}") from error


def table(rows: list[list[str]]) -> str:
    """Plain text. The first row is the heading, and the first column names the rows."""
    heading, *body = rows
    layout = Table(box=_RULED_HEADING, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for column, title in enumerate(heading):
        layout.add_column(Text(title), justify="right" if column else "left")
    for row in body:
        layout.add_row(*map(Text, row))  # as Text, so that rich reads no markup in a cell
    lines = Console(width=_NEVER_WRAP).render_lines(layout, pad=False)
    return "\n".join("".join(segment.text for segment in line).rstrip() for line in lines)
