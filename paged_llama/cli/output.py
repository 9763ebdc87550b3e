"""Printing results, so that neither Ctrl-C nor a full disk loses them."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from paged_llama.base.terminal import tell
from paged_llama.cli import signals

# rich describes a table's borders in eight lines. Only the third, under the heading, is drawn here.
_RULED_HEADING = box.Box("    \n    \n -- \n    \n    \n    \n    \n    \n", ascii=True)
_NEVER_WRAP = 10_000  # columns


def deliver(text: str) -> None:
    """Print results before acting on any Ctrl-C. If the disk is full, use standard error."""
    with signals.deferred():
        try:
            print(text, flush=True)
        except BrokenPipeError:  # as in `... | head`, where the rest is not wanted
            raise
        except OSError as error:
            tell(text)
            raise OSError(f"cannot write to standard output: {error.strerror}") from error


def table(rows: list[list[str]]) -> str:
    """Format a plain-text table. The first row is the heading; the first column labels the rows."""
    heading, *body = rows
    layout = Table(box=_RULED_HEADING, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for column, title in enumerate(heading):
        layout.add_column(Text(title), justify="right" if column else "left")
    for row in body:
        layout.add_row(*map(Text, row))  # as Text, so that rich reads no markup in a cell
    lines = Console(width=_NEVER_WRAP).render_lines(layout, pad=False)
    return "\n".join("".join(segment.text for segment in line).rstrip() for line in lines)
